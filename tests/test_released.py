"""What users stored with an earlier release opens whole. `released/make.py` wrote the samples."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from test_lost_work import ELSEWHERE, hidden, run_read_only, visible

from rbc_nb import InputError, analyze, export, load_model, name_crops, open_analysis, read_image, train
from rbc_nb.analysis.export import FORMATS
from rbc_nb.data.inputs import checksum
from rbc_nb.results import migration
from rbc_nb.results.records import RESULTS_FORMAT

RELEASED = Path(__file__).parent / "released"


def each(pattern):
    folders = sorted(RELEASED.glob(pattern))
    return pytest.mark.parametrize("stored", folders, ids=[str(path.relative_to(RELEASED)) for path in folders])


def pictures_of(stored, kind):
    folder = stored.parents[1] / "pictures" / kind
    return {path.relative_to(folder).as_posix(): read_image(path) for path in sorted(folder.rglob("*.png"))}


def assert_holds(table, written):
    """Every column of a stored CSV file is still there, with the same values."""
    now, then = (pd.read_csv(path) for path in (table, written))
    pd.testing.assert_frame_equal(now[then.columns], then)


@pytest.fixture
def results(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "results")


@each("*/results/*")
def test_results_open_as_they_were_stored(stored, results):
    result, cells = open_analysis(results), pd.read_csv(stored / "cells.csv")
    assert result.cells.morphology.tolist() == cells.morphology.tolist() and result.cells.corrected.sum() == 3
    assert result.samples.cells.tolist() == pd.read_csv(stored / "samples.csv").cells.tolist()
    assert result.unused_corrections.x.tolist() == [5000] and "<img" in result._repr_html_()
    for mask in stored.glob("masks/*/*.tif"):
        image = mask.relative_to(stored / "masks").with_suffix("").as_posix()
        assert np.array_equal(result.mask(image), tifffile.imread(mask))


@each("*/results/*")
def test_their_tables_are_written_again_unchanged(stored, results):
    with (results / "corrections.csv").open("a") as file:
        file.write("\n")
    open_analysis(results)
    for table in (path for path in stored.glob("*.csv") if path.name != "corrections.csv"):
        assert_holds(results / table.name, table)


@each("format-[12]/results/*")
def test_what_their_release_did_not_look_for_is_not_assessed(results):
    with (results / "corrections.csv").open("a") as file:
        file.write("\n")
    result, counts = open_analysis(results), ["white_cells", "nucleated_red_cells", "platelets_per_1000"]
    samples = pd.read_csv(results / "samples.csv")
    assert samples[["parasites", "pct_parasite", *counts]].isna().all(axis=None) and result.others.empty
    assert result.cells[["inclusion", "inclusion_confidence"]].isna().all(axis=None)
    assert "analysed by an earlier release" in (results / "report.html").read_text("utf-8")


@pytest.mark.parametrize("step", ["_with_inclusions", "note_seen", "_replace_run"])
@each("format-2/results/fields")
def test_an_upgrade_of_format_2_that_is_cut_short_loses_nothing(step, stored, results, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises((ZeroDivisionError, InputError)):
        patch.setattr(migration, step, lambda *_: 1 / 0)
        open_analysis(results)
    assert open_analysis(results).cells.corrected.sum() == 3
    seen, then = (json.loads((folder / ".rbc/seen.json").read_text()) for folder in (results, stored))
    assert seen == then | {"format": RESULTS_FORMAT}


@each("*/results/*")
def test_they_take_a_new_correction(results):
    cell = open_analysis(results).cells.query("status == 'counted' and not corrected").iloc[0]
    with (results / "corrections.csv").open("a") as file:
        file.write(f"{cell.image},{cell.x},{cell.y},stomatocyte,\n")
    corrected = open_analysis(results).cells.query("corrected").set_index(["image", "cell"])
    assert len(corrected) == 4 and corrected.morphology[cell.image, cell.cell] == "stomatocyte"


@pytest.mark.parametrize("format", FORMATS)
@each("*/results/*")
def test_they_export(stored, results, format, tmp_path):
    written = export(results, format, tmp_path / "out", source=pictures_of(stored, stored.name))
    cells = pd.read_csv(stored / "cells.csv")
    assert written.cells.sum() == (len(cells) if format != "crops" else (cells.status == "counted").sum())
    assert all((tmp_path / "out" / name).stat().st_size for name in written.file)


@each("*/results/*")
def test_a_rerun_keeps_their_corrections(stored, results):
    result = analyze(pictures_of(stored, stored.name), results, crops=stored.name == "crops", quiet=True)
    then = pd.read_csv(stored / "cells.csv").query("corrected")
    assert sorted(result.cells.query("corrected").morphology) == sorted(then.morphology)
    assert result.images.cells_removed.sum() == 1 and result.failed.empty
    assert (results / "corrections.csv").read_bytes() == (stored / "corrections.csv").read_bytes()


@each("*/results/*")
def test_opening_them_changes_no_table_mask_or_report(stored, results):
    result, then = open_analysis(results), json.loads((stored / "run.json").read_text())
    cells = pd.read_csv(stored / "cells.csv").drop(columns=["image", "hypochromic", "size"])
    pd.testing.assert_frame_equal(result.cells[cells.columns], cells)
    assert visible(results) | {"run.json": b""} == visible(stored) | {"run.json": b""}
    assert result.run["grading"]["false_calls"] == then["grading"]["false_calls"]
    assert result.run["grading"]["thresholds"]["sickle"]["3+"] == {"percent": 2, "above": True}


@each("*/results/*")
def test_they_open_and_export_from_a_read_only_archive(stored, results, tmp_path):
    script = (
        "result = rbc_nb.open_analysis(folder)\n"
        "print(len(result.cells), result.cells.corrected.sum(), rbc_nb.export(folder, 'coco', others[0]).cells.sum())"
    )
    cells = str(len(pd.read_csv(stored / "cells.csv")))
    assert run_read_only(results, script, tmp_path / "coco").split() == [cells, "3", cells]


@each("*/results/fields")
def test_their_corrections_stay_with_their_pictures_and_no_name_stays_behind(stored, results):
    pictures = pictures_of(stored, "fields")
    own = (pd.read_csv(stored / "corrections.csv").image == "simulated-1/a.png").sum()
    result = analyze({"simulated-1/a.png": pictures["simulated-1/b.png"]}, results, quiet=True)
    assert not result.cells.corrected.any() and (result.unused_corrections.reason == ELSEWHERE).sum() == own
    assert b"simulated 2" not in hidden(results) and [path.name for path in results.glob("masks/*/*")] == ["a.png.tif"]


@each("*/results/*")
def test_a_row_that_vanishes_from_them_is_offered_back(stored, results):
    result = open_analysis(results)
    (results / "corrections.csv").unlink()
    assert len(result.restore_corrections()) == len(pd.read_csv(stored / "corrections.csv")) - 1
    assert_holds(results / "cells.csv", stored / "cells.csv")


@pytest.mark.parametrize("step", ["note_seen", "_bind_corrections", "write_listing", "checksum"])
@each("format-1/results/fields")
def test_an_upgrade_that_is_cut_short_is_finished_by_the_next_reader(step, stored, results, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(migration, step, lambda *_: 1 / 0)
        open_analysis(results)
    with (results / "corrections.csv").open("a") as file:
        file.write("\n")
    assert open_analysis(results).cells.corrected.sum() == 3
    assert_holds(results / "cells.csv", stored / "cells.csv")


@each("format-1/results/fields")
def test_what_a_killed_process_left_in_the_write_ahead_log_is_upgraded_too(stored, results, tmp_path):
    with closing(sqlite3.connect(results / ".rbc/state.db", isolation_level=None)) as database:
        database.execute("UPDATE findings SET cells = replace(cells, ',normal,', ',other,')")
        killed = shutil.copytree(results, tmp_path / "killed")
    assert (killed / ".rbc/state.db-wal").stat().st_size
    assert "normal" not in set(open_analysis(killed).cells.query("not corrected").morphology)
    assert not [*killed.glob(".rbc/state.db-*")]


@pytest.mark.parametrize("lost", ["state.db", "pictures.json"])
@each("format-1/results/fields")
def test_a_lost_state_file_is_named(lost, stored, results):
    (results / ".rbc" / lost).unlink()
    with pytest.raises(InputError, match="has lost files"):
        open_analysis(results)


@each("format-1/results/fields")
def test_an_export_of_format_1_is_replaced(stored, results, tmp_path):
    (out := tmp_path / "out").joinpath(".rbc").mkdir(parents=True)
    files = {"qupath": "Jane Roe.geojson", "coco": "coco.json"}
    with closing(sqlite3.connect(out / ".rbc/state.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE written (checksum TEXT, name TEXT)")
        for format, name in files.items():
            (out / name).write_text(format)
            (out / f".rbc/export-{format}.json").write_text(json.dumps([name]))
            database.execute("INSERT INTO written VALUES (?, ?)", [checksum(out / name), name])
    written = export(results, "qupath", out)
    assert set(visible(out)) == {*written.file, "coco.json"} and b"Jane" not in hidden(out)


@each("*/results/fields")
def test_their_corrections_train_a_model(stored, results, tmp_path):
    training = train(results, tmp_path / "model", source=pictures_of(stored, "fields"))
    assert sum(training.card["training_data"]["cells"].values()) == 3


@each("*/models/*")
def test_a_model_names_cells_as_it_did(stored):
    crops = pictures_of(stored, "crops")
    then = pd.read_csv(stored.parents[1] / "names.csv").query("model == @stored.name").set_index("image")
    now = name_crops(list(crops.values()), load_model(stored)).set_axis(list(crops))
    assert now.morphology.to_dict() == then.morphology.to_dict() and now["shape"].to_dict() == then["shape"].to_dict()
    assert (now.morphology_confidence - then.morphology_confidence).abs().max() < 0.02  # processors round differently


@each("*/models/*")
def test_a_model_analyses_fields(stored):
    result = analyze(pictures_of(stored, "fields"), model=stored, quiet=True)
    assert result.failed.empty and {"normal", "sickle"} <= set(result.cells.morphology)
