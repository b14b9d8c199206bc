"""What users stored with an earlier release opens whole. `released/make.py` wrote the samples."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

from rbc_nb import analyze, export, load_model, name_crops, open_analysis, read_image, train
from rbc_nb.analysis.export import FORMATS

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
    for name in ("cells.csv", "images.csv", "samples.csv"):
        assert_holds(results / name, stored / name)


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
