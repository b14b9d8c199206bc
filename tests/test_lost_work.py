"""A lab's work is never lost, misplaced or leaked."""

# ruff: noqa: F811 (fixtures are imported)

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_analyze import RBC, contents, examined, field, rbc, results, save  # noqa: F401
from test_corrections import HEADER, analysed, cells, correct, out, row, smears  # noqa: F401

from rbc_nb import InputError, analyze, export, open_analysis
from rbc_nb.analysis import pipeline
from rbc_nb.analysis.sample_names import name_sample
from rbc_nb.data import sheets
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells
from rbc_nb.results import folder as folders
from rbc_nb.results.apply_corrections import Correction
from rbc_nb.results.history import MISSING, PRESENT, follow
from rbc_nb.results.results_store import open_store
from rbc_nb.results.review_session import ReviewSession

ELSEWHERE = "it was made on another picture of this name"


def review(folder, cell, morphology):
    """Correct a cell as the review does. With "", take its correction back."""
    with open_store(folder, editing=True) as stored:
        stored.correct({(cell.image, cell.cell): (cell.x, cell.y, morphology)})


def named(result):
    return result.cells.query("corrected").morphology.tolist()


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".rbc")}


def hidden(folder):
    return b"".join(name.encode() + content for name, content in contents(folder / ".rbc").items())


def run_read_only(folder, script, *arguments):
    """What a script prints in a process that cannot write to a folder, which must stay as it is."""
    before, paths = contents(folder), [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    as_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)  # root could write all the same
    script = f"import sys, rbc_nb\nfolder, *others = sys.argv[1:]\n{script}"
    run = subprocess.run([*as_user, sys.executable, "-c", script, folder, *arguments], capture_output=True, text=True)
    for path in paths:
        path.chmod(0o755)
    assert run.returncode == 0, run.stderr
    assert contents(folder) == before
    return run.stdout + run.stderr


# Rows that vanish


@pytest.mark.parametrize("from_shell", [False, True])
def test_what_a_stale_sheet_wipes_out_is_offered_back(from_shell, out, cells):
    path = out / "corrections.csv"
    review(out, cells[0], "target")
    in_the_spreadsheet = path.read_text().replace(",", ";")
    result = open_analysis(out)
    for cell in cells[:4]:
        review(out, cell, "teardrop")
    path.write_text(in_the_spreadsheet + row(cells[4], "other").replace(",", ";"))

    assert named(result) == ["target", "other"] and "Missing from corrections.csv: 4 corrections" in str(result)
    lost = [{"image": cell.image, "x": cell.x, "y": cell.y, "morphology": "teardrop"} for cell in cells[:4]]
    assert json.loads((out / "run.json").read_text())["corrections"]["missing"] == lost
    if from_shell:
        assert rbc("corrections", out).output.count("Missing: p1/a.png at") == 4
        assert rbc("corrections", out, "--restore").output.count("Restored: ") == 4
    else:
        assert result.restore_corrections().to_dict("records") == lost
    assert named(result) == pd.read_csv(out / "cells.csv").query("corrected").morphology.tolist()
    assert named(result) == ["teardrop"] * 4 + ["other"] and "," not in path.read_text()
    assert result.missing_corrections.empty and result.unused_corrections.empty


def test_a_loss_is_noticed_though_the_file_is_as_the_tables_last_saw_it(smears, out, cells):
    correct(out)
    result = open_analysis(out)
    review(out, cells[0], "target")
    correct(out)
    assert len(result.missing_corrections) == 1
    assert "Missing from corrections.csv: 1 correction" in rbc("analyze", smears, "--out", out).output
    assert (out / "corrections.csv").read_text() == HEADER


def test_rows_that_vanish_during_their_first_run_are_told_by_it_and_by_exports(smears, out, cells, monkeypatch, caplog):
    correct(out, row(cells[0], "target"))
    real = pipeline.measure
    monkeypatch.setattr(pipeline, "measure", lambda *arguments: correct(out) or real(*arguments))
    assert analyze(save(smears, {"p3/c.png": 2}), out, quiet=True).missing_corrections.x.tolist() == [cells[0].x]
    export(out, "coco", out / "coco")
    assert "Missing from corrections.csv: 1 correction" in caplog.text


def test_a_row_can_be_deleted_on_purpose(out, cells):
    correct(out, *(row(cell, "target") for cell in cells[:4]), "a.png,-1,0,target\n")
    result = open_analysis(out)
    review(out, cells[0], "")
    moved = f"p1/a.png,{cells[2].x + 1},{cells[2].y},target\n"
    correct(out, row(cells[1], "teardrop"), moved)
    assert named(result) == ["teardrop", "target"] and result.missing_corrections.x.tolist() == [cells[3].x]
    assert rbc("corrections", out, "--restore", "--dismiss").exit_code == 2
    assert rbc("corrections", out, "--dismiss").exit_code == 0
    assert "Missing" not in str(result) and result.restore_corrections().empty
    assert (out / "corrections.csv").read_text() == HEADER + row(cells[1], "teardrop") + moved


def test_a_stale_sheet_cannot_quietly_bring_back_what_was_taken_back(out, cells):
    review(out, cells[0], "sickle")
    path, result = out / "corrections.csv", open_analysis(out)
    in_the_spreadsheet = path.read_text()
    review(out, cells[0], "")
    assert result.missing_corrections.empty
    for _ in range(2):
        path.write_text(in_the_spreadsheet)
        assert result.restore_corrections().morphology.tolist() == ["taken back"] and named(result) == []
    path.write_text(in_the_spreadsheet)
    assert len(result.dismiss_corrections()) == 1 and result.missing_corrections.empty and named(result) == ["sickle"]


def test_a_key_parses_only_its_own_row_and_knows_what_a_new_reading_would(out, cells, monkeypatch):
    lines = [f"{row(cell, 'target').strip()},{'mine' * (at % 2)}\n" for at, cell in enumerate(cells[:4] + cells[:2])]
    (out / "corrections.csv").write_text("Ward 3\nimage,x,y,morphology,note\n" + "\n".join(lines))
    session, real, parsed = ReviewSession(out, open_analysis(out).fingerprint), sheets.decode, []
    monkeypatch.setattr(session.updater, "start", lambda: None)
    monkeypatch.setattr(sheets, "decode", lambda content: parsed.append(content) or real(content))
    rng = np.random.default_rng(0)
    for place, kind in zip(
        rng.choice([cell.Index for cell in cells[:6]], 40).tolist(), rng.integers(3, size=40), strict=True
    ):
        parsed.clear()
        session.correct(place, int(kind) or None, *session.galleries.given_to([place]))
        assert all(content.count(b"\n") <= 2 for content in parsed)
        with session.open() as kept, open_store(out) as fresh:
            assert kept.sheet == fresh.sheet and kept.text == fresh.text and not fresh.missing


def test_restoring_never_overrules_a_later_judgement(out, cells):
    review(out, cells[0], "target")
    (out / "corrections.csv").unlink()
    review(out, cells[0], "teardrop")
    result = open_analysis(out)
    assert result.restore_corrections().empty and named(result) == ["teardrop"]


def test_a_change_is_not_saved_over_one_that_was_made_meanwhile(out, cells):
    with open_store(out, editing=True) as stored, pytest.raises(InputError, match="Not saved"):
        assert not stored.sheet.rows
        correct(out, row(cells[1], "other"))
        stored.correct({(cells[0].image, cells[0].cell): (cells[0].x, cells[0].y, "target")})
    assert named(open_analysis(out)) == ["other"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=5), st.sampled_from("AB")), max_size=6))
def test_however_the_file_is_edited_a_row_keeps_its_first_picture(versions):
    history, first = [], {}
    for points, picture in versions:
        rows = [Correction(number, "a", x, 0, "sickle", "a") for number, x in enumerate(points)]
        history, own = follow(history, rows, lambda _, picture=picture: picture)
        assert [entry.picture for entry in own] == [first.setdefault(x, picture) for x in points]
        assert sorted(entry.x for entry in history if entry.state == PRESENT) == sorted(points)
        assert {entry.x for entry in history if entry.state == MISSING} >= first.keys() - set(points)
        assert follow(history, rows, lambda _: "C") == (history, own)


# Corrections belong to their pictures


@pytest.mark.parametrize("read_first", [False, True])
def test_corrections_do_not_land_on_another_patient(read_first, smears, out, cells):
    correct(out, *(row(cell, "teardrop") for cell in cells))
    theirs = (out / "corrections.csv").read_bytes()
    if read_first:
        open_analysis(out)
    other = analyze(save(smears, {"p1/a.png": 2}), out, quiet=True)
    assert named(other) == [] and other.unused_corrections.reason.tolist() == [ELSEWHERE] * len(cells)

    new = next(other.cells.query("status == 'counted' and image == 'p1/a.png'").itertuples())
    correct(out, row(new, "target"))  # the others are cleared away, and are not asked for
    assert named(other) == ["target"] and other.missing_corrections.empty
    (out / "corrections.csv").write_bytes(theirs.replace(b"teardrop", b"Teardrop") + row(new, "target").encode())
    assert named(other) == ["target"]
    (out / "corrections.csv").write_bytes(theirs.replace(b"teardrop", b"other") + row(new, "target").encode())
    assert named(other) == ["target"]

    back = analyze(save(smears, {"p1/a.png": 0}), out, quiet=True)
    assert named(back) == ["other"] * len(cells) and back.unused_corrections.reason.tolist() == [ELSEWHERE]


@pytest.mark.parametrize("removed_first", [False, True])
def test_nor_do_they_when_the_history_is_lost(removed_first, smears, out, cells):
    correct(out, *(row(cell, "teardrop") for cell in cells))
    (smears / "p1/a.png").unlink()
    analyze(smears if removed_first else save(smears, {"p1/a.png": 2}), out, quiet=True)
    (out / ".rbc/history.json").unlink()
    assert named(analyze(save(smears, {"p1/a.png": 2}), out, quiet=True)) == named(open_analysis(out)) == []


def test_a_short_name_does_not_pass_to_another_patient(smears, out, cells):
    correct(out, *(f"a,{cell.x},{cell.y},teardrop\n" for cell in cells))
    assert len(named(open_analysis(out))) == len(cells)
    shutil.rmtree(smears / "p1")
    assert set(analyze(smears, out, quiet=True).unused_corrections.reason) == {"the picture is no longer in the input"}
    other = analyze(save(smears, {"p3/a.png": 2}), out, quiet=True)
    assert named(other) == [] and set(other.unused_corrections.reason) == {ELSEWHERE}


def test_two_crops_of_one_name_each_keep_their_own_correction(tmp_path):
    first, second = simulate_cells(["normal"] * 2, look=Look())[0]

    def run(crop):
        return analyze({"a": crop}, tmp_path, crops=True, quiet=True)

    cell = next(run(first).cells.itertuples())
    review(tmp_path, cell, "sickle")
    assert named(result := run(second)) == []
    review(tmp_path, cell, "sickle")
    assert named(result) == named(result := run(first)) == ["sickle"]
    review(tmp_path, cell, "")
    assert named(result) == [] and named(run(second)) == ["sickle"]


def test_a_copied_file_holds_in_a_new_folder(smears, cells, tmp_path):
    (tmp_path / "new").mkdir()
    correct(tmp_path / "new", row(cells[0], "target"))
    assert named(analyze(smears, tmp_path / "new", quiet=True)) == ["target"]


# Sharing a folder


def test_two_processes_correct_one_folder_at_once(out, cells):
    script = (
        "import sys, pathlib; from rbc_nb import open_analysis\n"
        "from rbc_nb.results.results_store import open_store\n"
        "for point in sys.argv[2:]:\n"
        "    with open_store(pathlib.Path(sys.argv[1]), editing=True) as stored:\n"
        "        cell, x, y = map(int, point.split())\n"
        "        stored.correct({('p1/a.png', cell): (x, y, 'target')})\n"
        "    open_analysis(sys.argv[1])\n"
    )
    points = [f"{cell.cell} {cell.x} {cell.y}" for cell in cells]
    kernels = [subprocess.Popen([sys.executable, "-c", script, out, *points[start::2]]) for start in (0, 1)]
    assert [kernel.wait(120) for kernel in kernels] == [0, 0]
    assert pd.read_csv(out / "cells.csv").corrected.sum() == len(cells) and open_analysis(out).missing_corrections.empty


def test_a_thread_that_waits_for_the_corrections_does_not_stop_the_one_that_has_them(out, monkeypatch):
    waiting, had_its_turn = threading.Event(), threading.Event()

    @contextmanager
    def locked(*arguments):
        waiting.set()
        with folders.locked(*arguments):
            had_its_turn.set()
            yield

    def read():
        with open_store(out) as other:
            assert not other.missing

    with open_store(out, editing=True) as stored:
        assert not stored.sheet.rows
        monkeypatch.setattr("rbc_nb.results.stored_cells.locked", locked)
        (thread := threading.Thread(target=read)).start()
        assert waiting.wait(60) and not stored.missing
    thread.join()
    assert had_its_turn.is_set()


def test_results_can_be_read_and_corrected_during_a_run(analysed, smears, out, cells, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folders, "WAIT_SECONDS", 0.05)
    real, seen = pipeline.measure, []

    def meanwhile():
        review(out, cells[0], "teardrop")
        seen.extend([len(open_analysis(out).cells), export(out, "coco", tmp_path / "coco").cells.sum()])
        seen.append(rbc("analyze", smears, "--out", out).output)

    def measure(*arguments):
        (thread := threading.Thread(target=meanwhile)).start()
        thread.join()
        return real(*arguments)

    monkeypatch.setattr(pipeline, "measure", measure)
    result = analyze(save(smears, {"p3/c.png": 2}), out, quiet=True)
    assert seen[:2] == [len(analysed.cells)] * 2 and "Another run is writing" in seen[2] and "--out" not in seen[2]
    assert named(result) == ["teardrop"] and "do not follow the corrections" in caplog.text


# Runs that fail


def test_a_failed_run_leaves_the_last_results(analysed, smears, out, monkeypatch):
    shutil.rmtree(save(smears, {"p1/a.png": 2, "p3/c.png": 3}) / "=p2")
    monkeypatch.setattr("rbc_nb.results.results_store.write_listing", lambda *_: bytes(2**62))  # its last step
    with pytest.raises(MemoryError):
        analyze(smears, out, quiet=True)
    assert open_analysis(out).cells.equals(analysed.cells) and visible(out) == visible(analysed.folder)


@pytest.mark.parametrize("at", ["images.csv", "a.png.tif", "run.json"])
def test_a_run_that_is_killed_while_it_replaces_the_files_is_taken_back(at, analysed, smears, out):
    shutil.rmtree(save(smears, {"p1/a.png": 2, "p3/c.png": 3}) / "=p2")
    kill = f"os.kill(os.getpid(), 9) if event == 'os.rename' and str(words[1]).endswith({at!r}) else None"
    script = f"import os, sys; sys.addaudithook(lambda event, words: {kill}); {RBC[-1]}"
    run = subprocess.run([sys.executable, "-c", script, "analyze", smears, "--out", out], capture_output=True)
    assert run.returncode == -signal.SIGKILL
    assert open_analysis(out).cells.equals(analysed.cells) and visible(out) == visible(analysed.folder)
    assert results(analyze(smears, out, quiet=True).folder) == results(analyze(smears, quiet=True).folder)


def test_thousands_of_corrections_on_a_large_photo_take_little_memory(tmp_path):
    image = np.tile(field(0, (640, 800)).image[:150, :200].repeat(4, 0).repeat(4, 1), (5, 5, 1))
    result = analyze(save(tmp_path / "in", {"a.bmp": image}), tmp_path / "out", quiet=True)
    rows = result.cells[["image", "x", "y"]].sample(5000, replace=True, random_state=0)
    rows.assign(x=rows.x + np.arange(5000) % 9, morphology="not_a_cell").to_csv(tmp_path / "out/corrections.csv")
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [sys.executable, "-c", f"{peak}; {RBC[-1]}", "analyze", tmp_path / "in", "--out", tmp_path / "out"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert image.size == 3 * 12_000_000 and int(printed.split("VmHWM:")[1].split()[0]) < 500_000  # kB
    assert result.images.cells_removed[0] > 400


def test_masks_outlive_a_change_of_case_on_a_disk_that_ignores_it(analysed, smears, out):
    (out / "masks/P1").symlink_to("p1")  # two spellings of one folder
    (out / "masks/p1/.DS_Store").touch()  # keeps the folder, without which the link would lead nowhere
    (smears / "p1").rename(smears / "P1")
    for _ in range(2):
        analyze(smears, out, quiet=True)
        assert (out / "masks/P1/a.png.tif").read_bytes() == (analysed.folder / "masks/p1/a.png.tif").read_bytes()


# Folders that are not as they were written


@pytest.mark.parametrize("behind", [False, True])
def test_read_only_results_open_and_export(behind, analysed, out, cells, tmp_path):
    correct(out, row(cells[0], "not_a_cell"))
    if not behind:
        open_analysis(out)
    script = (
        "result = rbc_nb.open_analysis(folder)\n"
        "print(len(result.cells), len(set(result.mask('p1/a.png').flat)), '<img' in result._repr_html_())\n"
        "print(rbc_nb.export(folder, 'qupath', others[0]).cells.sum())"
    )
    printed, left = run_read_only(out, script, tmp_path / "qupath"), len(analysed.cells) - 1
    assert printed.split()[:4] == [str(left), str((analysed.cells.image == "p1/a.png").sum()), "True", str(left)]
    assert ("do not follow the corrections" in printed) == behind


@pytest.mark.parametrize("lost", ["state.db", "pictures-*"])
def test_a_lost_state_file_is_named_and_a_rerun_mends_it(lost, analysed, smears, out, tmp_path):
    next((out / ".rbc").glob(lost)).unlink()
    for call in (lambda: open_analysis(out), lambda: export(out, "coco", tmp_path / "coco")):
        with pytest.raises(InputError, match="has lost files"):
            call()
    assert results(analyze(smears, out, quiet=True).folder) == results(analysed.folder)


@pytest.mark.parametrize("changed", ["samples.csv", ".rbc/written.jsonl"])
def test_results_open_with_their_corrections_though_a_table_cannot_be_replaced(changed, out, cells, caplog):
    (out / changed).write_text("5\n[1]")
    correct(out, row(cells[0], "target"))
    before = visible(out)
    assert named(open_analysis(out)) == ["target"] and "in the way" in caplog.text and visible(out) == before


def test_results_without_their_hidden_folder_get_advice_that_works(out):
    shutil.rmtree(out / ".rbc")
    with pytest.raises(InputError, match="analyse again into a new folder"):
        open_analysis(out)


def test_a_review_does_not_go_on_with_samples_that_were_regrouped(tmp_path):
    session = ReviewSession(tmp_path, analyze({"p1/a": field(0).image}, tmp_path, quiet=True).fingerprint)
    analyze({"p1/a": field(0).image}, tmp_path, one_sample=True, quiet=True)
    with pytest.raises(InputError, match="no longer holds"):
        session.refresh([], 0)


@pytest.mark.parametrize("text", ['{"format": 1}', '{"format": "csv", "fingerprint": 7}', "[]", "[1]", "null", "lr: 3"])
def test_another_programs_run_json_is_a_wrong_call(text, smears, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "run.json").write_text(text)
    for words in (["export", theirs, "coco", "--out", tmp_path / "coco"], ["analyze", smears, "--out", theirs]):
        assert rbc(*words).exit_code == 2
    with pytest.raises(InputError):
        open_analysis(theirs)
    assert contents(theirs) == {"run.json": text.encode()}


# Leaks


def test_a_removed_patient_leaves_no_name_or_picture_behind(tmp_path):
    smears, out = save(tmp_path / "in", {"Jane Roe/a.png": 0, "p2/a.png": 1}), tmp_path / "out"
    result = analyze(smears, out, quiet=True)
    review(out, next(result.cells.itertuples()), "not_a_cell")
    with result.stored() as stored:
        photo = stored.found("Jane Roe/a.png", "jpeg")[-1000:-900]
    for format in ("qupath", "crops"):
        export(out, format, tmp_path / "export")
    assert b"Jane" in hidden(out) and b"Jane" in hidden(tmp_path / "export")

    shutil.rmtree(smears / "Jane Roe")
    result = analyze(smears, out, quiet=True)
    for format in ("qupath", "crops"):
        export(out, format, tmp_path / "export")
    assert b"Jane" not in hidden(out) + hidden(tmp_path / "export") and photo not in hidden(out)
    assert not [*tmp_path.rglob("*Jane*")]
    assert result.unused_corrections.reason.tolist() == ["the picture is no longer in the input"]
    assert analyze(save(smears, {"Jane Roe/a.png": 0}), out, quiet=True).images.cells_removed.sum() == 1


@pytest.mark.parametrize("at", ["/.rbc/pictures-", "/cells.csv"])
def test_nor_does_a_run_that_was_killed(at, smears, out, monkeypatch):
    def kill(draft, place, real=Path.replace):
        if at in place.as_posix():
            monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)  # a process that is killed tidies nothing
            raise KeyboardInterrupt
        return real(draft, place)

    analyze(save(smears, {"Jane Roe/a.png": 0, "Jane Doe/a.png": 0}), out, quiet=True)
    shutil.rmtree(smears / "Jane Roe")
    monkeypatch.setattr(Path, "replace", kill)
    with pytest.raises(KeyboardInterrupt):
        analyze(smears, out, quiet=True)
    monkeypatch.undo()
    shutil.rmtree(smears / "Jane Doe")
    analyze(smears, out, quiet=True)
    assert b"Jane" not in hidden(out) and not [*out.rglob("*Jane*")]


def test_no_error_shows_where_the_pictures_lie(tmp_path, monkeypatch):
    smears = save(tmp_path / "Dr Who's disk", {"p1/a.png": 0})
    for name in ("p1/text.jpg", "p2/text.jpg"):
        (smears / name).parent.mkdir(exist_ok=True)
        (smears / name).write_text("not a picture")
    monkeypatch.setattr(pipeline, "measure", lambda *_: ctypes.CDLL(tmp_path / "missing.so"))
    result = analyze(smears, tmp_path / "out", quiet=True)
    assert len(result.failed) == 3 and "not a picture" in result.failed.error[1] and "p1" not in result.failed.error[2]
    for name, content in visible(tmp_path / "out").items():
        assert name == "run.json" or not (tmp_path.name.encode() in content or b"Who" in content), name


# Names are given a sample at a time


def test_regrouping_renames_without_analysing_and_opening_never_does(smears, out, examined, monkeypatch):
    def by_company(pictures, card, settings):
        for names in name_sample(pictures, card, settings):
            names["morphology"] = card["classes"][len(pictures)]
            yield names

    shutil.copy(smears / "=p2/b.png", smears / "p1/b.png")
    with monkeypatch.context() as patch:
        patch.setattr("rbc_nb.analysis.batch.name_sample", by_company)
        apart = analyze(smears, out, quiet=True).cells.groupby("image").morphology.first()
        analyze(smears, out, one_sample=True, quiet=True)
    assert apart.to_dict() == {"=p2/b.png": "sickle", "p1/a.png": "acanthocyte", "p1/b.png": "acanthocyte"}
    correct(out)
    assert set(open_analysis(out).cells.morphology) == {"acanthocyte"} and not examined
