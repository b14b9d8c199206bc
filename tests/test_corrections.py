"""corrections.csv: how it is read, applied and changed."""

import io
import json
import multiprocessing
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tifffile
from test_analyze import contents, examined, field, rbc, results, save  # noqa: F401

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.result import open_analysis
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells
from rbc_nb.errors import InputError
from rbc_nb.finetune.reviewed import reviewed_cells
from rbc_nb.results.corrections import edited, join_rows, split_rows
from rbc_nb.results.folder import locked
from rbc_nb.results.galleries import CORRECTED
from rbc_nb.results.masks import Mask, encode_mask, erase_cells
from rbc_nb.results.records import RESULTS_FORMAT
from rbc_nb.results.review_session import ReviewSession
from rbc_nb.results.schema import COLUMNS

HEADER = "image,x,y,morphology\n"


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    return analyze(save(folder / "in", {"p1/a.png": 0, "=p2/b.png": 1}), folder / "out", quiet=True)


@pytest.fixture
def out(analysed, tmp_path):
    return shutil.copytree(analysed.folder, tmp_path / "out")


@pytest.fixture
def smears(analysed, tmp_path):
    return shutil.copytree(analysed.run["input"], tmp_path / "in")


@pytest.fixture
def cells(analysed):
    """The counted cells of p1/a.png."""
    return list(analysed.cells.query("status == 'counted' and image == 'p1/a.png'").itertuples())


@pytest.fixture
def session(analysed, out):
    session = ReviewSession(out, analysed.fingerprint)
    yield session
    session.updater.wait()


def row(cell, morphology):
    return f"{cell.image},{cell.x},{cell.y},{morphology}\n"


def correct(folder, *rows):
    (folder / "corrections.csv").write_text(HEADER + "".join(rows))


def other_than(cell):
    return "elliptocyte" if cell.morphology != "elliptocyte" else "sickle"


def test_a_run_applies_corrections_without_analysing_again(analysed, smears, out, cells, examined):  # noqa: F811
    named, removed, name = *cells[:2], other_than(cells[0])
    correct(out, row(named, name), row(removed, "not_a_cell"))
    theirs = (out / "corrections.csv").read_bytes()
    run = rbc("analyze", smears, "--out", out, "--jobs", 1)
    assert run.exit_code == 0 and "1 cell named, 1 removed" in run.output and not examined
    assert (out / "corrections.csv").read_bytes() == theirs

    table, samples = pd.read_csv(out / "cells.csv"), pd.read_csv(out / "samples.csv").set_index("sample")
    [changed] = table[table.corrected].itertuples()
    assert (changed.cell, changed.morphology, changed.shape, changed.morphology_confidence) == (
        named.cell,
        name,
        "elongated",
        1,
    )
    rows, mask = table[table.image == "p1/a.png"], tifffile.imread(out / "masks/p1/a.png.tif")
    assert len(table) == len(analysed.cells) - 1 and np.unique(mask)[1:].tolist() == rows.cell.tolist()
    assert np.array_equal(mask[rows.y, rows.x], rows.cell) and not mask[removed.y, removed.x]
    before = analysed.samples.set_index("sample").loc["p1"]
    assert samples.loc["p1", ["cells", "cells_corrected", "cells_removed"]].tolist() == [before.cells - 1, 1, 1]
    assert samples.loc["p1", f"count_{name}"] == (rows.query("status == 'counted'").morphology == name).sum()
    assert "1 cell named and 1 removed" in (out / "report.html").read_text("utf-8")

    by_run = results(out)
    (out / "corrections.csv").unlink()
    shutil.rmtree(smears)
    assert results(open_analysis(out).folder) == results(analysed.folder)
    (out / "corrections.csv").write_bytes(theirs)
    assert results(open_analysis(out).folder) == by_run


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "Checked on Monday;;;\r\n;;;\r\nMorphology;IMAGE; X ;Y\r\nNot a cell;p1\\A.png;{x},4;{y},0\r\n;;;\r\n",
            "utf-8-sig",
        ),
        ("image\tx\ty\tmorphology\twho\na\t{x}.9\t{y}\tnot_a_cell\tme\na\t\t\t\tto do\n", "utf-16"),
    ],
)
def test_the_file_is_read_as_people_save_it(text, encoding, analysed, out, cells):
    (out / "corrections.csv").write_bytes(text.format(x=cells[0].x, y=cells[0].y).encode(encoding))
    assert open_analysis(out).cells.equals(analysed.cells.drop(cells[0].Index).reset_index(drop=True))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png,5,5,sickel", "row 3: there is no class 'sickel'"),
        ("c.png,5,5,sickle", "row 3: 'c.png' matches no picture"),
        ("a.png,five,5,sickle", "row 3: x is 'five'"),
        ("a.png,5,nan,sickle", "row 3: y is 'nan'"),
        ("a.png,,,sickle", "row 3: x is ''"),
        ('a.png,"1,234",5,sickle', "could be 1 or 1234"),
    ],
)
def test_a_slip_stops_the_run_before_it_changes_anything(line, message, smears, out, cells):
    correct(out, row(cells[0], "sickle"), line)
    before = contents(out)
    run = rbc("analyze", smears, "--out", out)
    assert run.exit_code == 2 and message in " ".join(run.output.split()) and contents(out) == before


def test_rows_without_effect_are_reported_and_the_last_on_a_cell_holds(analysed, out, cells):
    y, x = np.argwhere(analysed.mask("p1/a.png") == 0)[0]
    correct(out, row(cells[0], "target"), f"a,{x},{y},sickle\na,-1,5,sickle\n", row(cells[0], "teardrop"))
    result = open_analysis(out)
    reasons = ["row 5 calls the same cell teardrop", "no cell lies at that point", "the point lies outside the picture"]
    assert result.unused_corrections.set_index("row").reason.to_dict() == dict(enumerate(reasons, 2))
    assert result.cells.query("corrected").morphology.tolist() == ["teardrop"]
    for text in (str(result), result._repr_html_(), (out / "report.html").read_text("utf-8")):
        assert all(reason in text for reason in reasons)


def test_a_cell_that_is_not_counted_stays_so(analysed, out):
    correct(out, row(next(analysed.cells.query("status == 'border'").itertuples()), "sickle"))
    result = open_analysis(out)
    assert result.cells.query("corrected").status.tolist() == ["border"] and result.samples.sickle_uncounted.sum() == 1
    unbiased = analysed.samples.filter(regex="^(pct|count|grade|cells)").columns
    assert result.samples[unbiased].equals(analysed.samples[unbiased])


def test_corrections_outlive_another_model_and_a_smaller_input(smears, out, cells, tmp_path):
    model = shutil.copytree(SHIPPED / "cellnet", tmp_path / "model")
    (model / "card.json").write_text((model / "card.json").read_text().replace('"teardrop"', '"dacrocyte"'))
    correct(
        out, row(cells[0], "teardrop"), row(cells[1], "dacrocyte"), row(cells[2], "target"), "'=p2/b.png,0,-1,other"
    )

    def rerun(**options):
        result = analyze(smears, out, quiet=True, **options)
        return result.cells.query("corrected").morphology.tolist(), result.unused_corrections.reason.tolist()

    given, unused = rerun(model=model)
    assert given == ["dacrocyte", "target"] and unused[0] == "this model has no class teardrop"
    shutil.rmtree(smears / "=p2")
    gone = ["this model has no class dacrocyte", "the picture is no longer in the input"]
    assert rerun() == rerun(segmenter="watershed") == (["teardrop", "target"], gone)


def test_a_crop_is_corrected_by_its_name_alone(tmp_path):
    crops = dict(zip("abc", simulate_cells(["normal"] * 3, look=Look())[0], strict=True))
    correct(tmp_path, "a,,,sickle\nb,1,1,not_a_cell\n")
    result = analyze(crops, tmp_path, crops=True, quiet=True)
    assert result.cells[["image", "corrected"]].to_numpy().tolist() == [["a", True], ["c", False]]
    assert result.samples[["cells", "sickle_cells"]].to_numpy().tolist() == [[2, "present"]]
    assert [rows.correction[0] for _, _, rows in reviewed_cells(tmp_path, source=crops)] == ["sickle", "not_a_cell"]
    assert not (tmp_path / "masks").exists()


def test_training_gets_the_cells_as_they_were_found(analysed, smears, out, cells, tmp_path, monkeypatch):
    correct(out, row(cells[0], other_than(cells[0])), row(cells[1], "not_a_cell"))
    monkeypatch.chdir(tmp_path)
    analyze("in", "out", quiet=True)
    monkeypatch.chdir(out)
    [(picture, diameter, rows)] = reviewed_cells(".")
    assert np.array_equal(picture, field(0).image) and diameter == pytest.approx(26, rel=0.2)
    assert rows.morphology.tolist() == analysed.cells.query("image == 'p1/a.png'").morphology.tolist()
    assert rows.correction[rows.correction != ""].tolist() == [other_than(cells[0]), "not_a_cell"]
    moved = smears.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--source"):
        list(reviewed_cells(out))
    assert len(list(reviewed_cells(out, source=moved))) == 1


def test_a_folder_states_its_format(smears, out):
    assert (RESULTS_FORMAT, len(COLUMNS), COLUMNS[7]) == (3, 33, "status"), "other stored columns need a new format"
    record = json.loads((out / "run.json").read_text())
    for name in ("run.json", ".rbc/seen.json"):
        (out / name).write_text(json.dumps(record | {"format": RESULTS_FORMAT + 1}))
    for call in (lambda: open_analysis(out), lambda: analyze(smears, out)):
        with pytest.raises(InputError, match="Upgrade rbc_nb"):
            call()
    with pytest.raises(InputError, match="no finished results"):
        open_analysis(smears)


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}, {}])
def test_a_part_of_a_packed_mask_is_read(layout):
    labels, file = np.arange(50 * 70, dtype=np.uint16).reshape(50, 70), io.BytesIO()
    tifffile.imwrite(file, labels, compression="zlib", **layout)
    for left, top, right, bottom in [(0, 0, 70, 50), (69, 49, 70, 50), (31, 15, 65, 33)]:
        assert np.array_equal(Mask(file.getvalue())[top:bottom, left:right], labels[top:bottom, left:right])


@pytest.mark.parametrize("highest", [900, 70_000])
def test_cells_are_erased_from_a_scan_a_few_tiles_at_a_time(highest, monkeypatch):
    monkeypatch.setattr("rbc_nb.data.tiles.PHOTO_PIXELS", 0)
    labels = np.zeros((5000, 5100), np.min_scalar_type(highest))
    labels[1000:1050, 1000:1050], labels[5, :800], labels[-3:, -3:] = 850, np.arange(800), highest
    mask = encode_mask(labels)
    tracemalloc.start()
    erased = erase_cells(mask, [*range(2, 800), 850])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    labels[1000:1050, 1000:1050] = labels[5, 2:] = 0
    assert erased == encode_mask(labels) and peak < labels.nbytes / 2


@pytest.mark.parametrize(("name", "encoding"), [("Müller", "cp1252"), ("Łódź", "utf-8-sig"), ("e\u0301", "utf-8-sig")])
def test_no_name_is_lost_to_the_files_encoding(name, encoding):
    text = HEADER + "frottis é.jpg,1,2,sickle\n"
    ours, _ = edited(split_rows(text.encode("cp1252")), {}, [(name, 3, 4, "target")])
    assert join_rows(ours) == f"{text}{name},3,4,target\n".encode(encoding)


@pytest.mark.parametrize(
    ("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")]
)
def test_a_change_keeps_the_rest_of_the_file(separator, encoding):
    text = 'Ward 3\r\nnote|Y|X|Image|Morphology\r\n"two\nlines"| 1|2|"é.jpg"|Sickle\r\n\r\n'
    text += "mine|3|4|a|target\r\n|5|6|a|other"
    after = text.replace("a|target", "a|").replace("|5|6|a|other", "|8|7|b|normal\r\n")
    ours, gone = edited(
        split_rows(text.replace("|", separator).encode(encoding)), {5: "", 6: ""}, [("b", 7, 8, "normal")]
    )
    assert join_rows(ours) == after.replace("|", separator).encode(encoding) and gone == [6]


def test_the_session_saves_each_change_and_takes_it_back(analysed, out, session):
    kind, removed = int(np.argmax(session.tally()["counts"])), session.galleries.classes.index("not_a_cell")
    first, second, *_ = order = session.gallery(kind)
    assert len(order) == analysed.samples[f"count_{session.galleries.classes[kind]}"].sum()
    assert session.galleries.cells.morphology_confidence[order].is_monotonic_increasing
    for cell, given, seen in ((first, 3, None), (first, kind, 3), (second, removed, None)):
        assert session.correct(cell, given, seen)["given"] == given
    assert len((out / "corrections.csv").read_text().splitlines()) == 3
    assert (
        session.gallery(kind) == [*order[2:], first]
        and ReviewSession(out, analysed.fingerprint).tally()["corrected"] == 2
    )
    assert sorted(session.gallery(CORRECTED)) == sorted([first, second]) and session.gallery(removed) == [second]
    session.updater.wait()
    assert len(pd.read_csv(out / "cells.csv")) == len(analysed.cells) - 1
    assert [session.undo()["given"] for _ in range(3)] == [None, 3, None] and session.undo() is None
    session.updater.wait()
    assert results(out) == results(analysed.folder) and (out / "corrections.csv").read_text() == HEADER


def test_the_session_can_correct_a_picture_of_any_name(tmp_path):
    names = [" a", "-1", 'b,"c";d', "e\u0301", "p/e\u0301", "007", "NA"]
    result = analyze(dict.fromkeys(names, field(0).image), tmp_path, quiet=True)
    session = ReviewSession(result.folder, result.fingerprint)
    for cell in session.galleries.cells.drop_duplicates("image").index:
        session.correct(cell, 3)
    session.updater.wait()
    assert result.cells.query("corrected").image.tolist() == names


def test_the_session_loses_nothing_that_is_typed_meanwhile(out, cells, session):
    path = out / "corrections.csv"
    session.correct(0, 3)
    session.correct(1, 3)
    typed = path.read_text().replace(session.galleries.classes[3], "Target", 1).replace(",", ";") + row(
        cells[0], "other"
    ).replace(",", ";")
    path.write_text(typed)
    assert session.undo()["given"] is None and session.undo()["given"] == session.galleries.classes.index("target")
    assert path.read_text().splitlines() == [typed.splitlines()[line] for line in (0, 1, 3)]
    path.write_text(typed + "a.png;1;1;sickel")
    with pytest.raises(InputError, match="row 5"):
        session.correct(2, 3)
    assert path.read_text().endswith("sickel")


def correct_cells(folder, fingerprint, cells, kind, start):
    session = ReviewSession(folder, fingerprint)
    start.wait()
    for cell in cells:
        session.correct(cell, kind)
    session.updater.wait()
    return [change.cell for change in session.changes]


def test_of_two_processes_exactly_one_names_each_cell_and_no_row_is_lost(analysed, out):
    context, cells = multiprocessing.get_context("spawn"), list(range(12))
    with context.Manager() as manager, context.Pool(2) as pool:
        start = manager.Barrier(2)
        jobs = [(out, analysed.fingerprint, order, kind, start) for order, kind in ((cells, 3), (cells[::-1], 4))]
        first, second = pool.starmap(correct_cells, jobs)
    assert sorted(first + second) == cells
    after = ReviewSession(out, analysed.fingerprint)
    assert after.galleries.given_to(cells) == [3 if cell in first else 4 for cell in cells] and not after.vanished
    assert len(pd.read_csv(out / "corrections.csv")) == pd.read_csv(out / "cells.csv").corrected.sum() == len(cells)


def test_a_cell_is_saved_while_another_writer_has_the_tables(out, session):
    with locked(out, "files"):
        assert session.correct(0, 3)["given"] == 3


def test_only_the_vanished_rows_that_were_seen_are_let_go(out, session):
    session.correct(0, 3)
    session.correct(1, 3)
    lines = (path := out / "corrections.csv").read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:2]))
    session.refresh([], 0)
    seen = session.tally()["vanished"]
    path.write_text(lines[0])
    with pytest.raises(InputError, match="Look at it again"):
        session.settle(False, seen)
    assert (len(seen), len(session.tally()["vanished"])) == (1, 2)


def test_an_edited_table_is_not_overwritten_but_the_correction_is_saved(out, session):
    (out / "samples.csv").write_text("mine")
    session.correct(0, 3)
    session.updater.wait()
    assert "in the way" in session.tally()["failure"] and (out / "samples.csv").read_text() == "mine"
    (out / "samples.csv").unlink()
    assert open_analysis(out).cells.corrected.sum() == 1


def test_writing_that_was_cut_short_is_made_good(analysed, out, cells, monkeypatch):
    correct(out, row(cells[0], "not_a_cell"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rbc_nb.results.folder.Ledger.save", lambda _: 1 / 0)
        open_analysis(out)
    (out / "corrections.csv").unlink()
    assert results(open_analysis(out).folder) == results(analysed.folder)
