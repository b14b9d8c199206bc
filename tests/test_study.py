"""The study as users run it: through `rbc study` and papermill."""

import subprocess
import sys

import pandas as pd
import pytest
from PIL import Image, ImageOps
from typer.testing import CliRunner

from rbc_nb.cli import app
from rbc_nb.data.datasets import PROJECT
from rbc_nb.errors import InputError
from rbc_nb.study.labs import across_labs, load_labs
from rbc_nb.study.lineup import Lineup
from rbc_nb.study.runner import EXPERIMENTS, run_study
from rbc_nb.study.settings import settings_from
from rbc_nb.study.tasks import THREE_SHAPES, load_cells, simulated_cells


def class_folders(folder, classes, per_class):
    cells = simulated_cells(classes, per_class)
    for number, (image, label) in enumerate(zip(cells.images, cells.labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{number}.png")
    return folder


def study(*words):
    return CliRunner().invoke(app, ["study", *map(str, words)])


def accuracy(predictions):
    return (predictions.label == predictions.predicted).groupby(predictions.model).mean()


def test_the_quick_study_learns_and_says_that_it_is_simulated(tmp_path):
    tables = run_study(out=tmp_path)

    shapes = pd.read_csv(tmp_path / "predictions/three_shapes.csv")
    assert list(shapes)[:5] == ["model", "split", "image", "label", "predicted"]
    assert (shapes.groupby(["model", "image"]).size() == 1).all() and set(shapes.split) == {1, 2}
    assert accuracy(shapes)[["elm", "inception_v3", "cnn_lstm", "best"]].min() > 0.6
    morphologies = pd.read_csv(tmp_path / "predictions/five_morphologies.csv")
    assert set(morphologies.n_images) == {105, 250} and "acanthocyte" in set(morphologies.label)
    assert accuracy(morphologies)[["svm", "alexnet", "best"]].min() > 0.6
    assert len(tables["twelve_classes"]) == 2 and tables["twelve_classes"].accuracy.min() > 30
    labs = pd.read_csv(tmp_path / "predictions/generalisation.csv")
    assert labs.groupby(["model", "trained_on", "tested_on"]).ngroups == 2 * 2 * 2

    assert all(table.data.str.contains("simulated").all() for table in tables.values())
    readme = (tmp_path / "README.md").read_text("utf-8")
    assert "SIMULATED" in readme and "InceptionV3 (frozen, random weights)" in readme
    assert readme.count("![") == 3 and "published" not in readme
    assert all(f"]({path.stem}.md)" in readme for path in EXPERIMENTS.glob("[0-9]*.ipynb"))
    pages = "".join(page.read_text("utf-8") for page in tmp_path.glob("[0-9]*.md"))
    assert all(f"figures/{figure.name}" in pages for figure in (tmp_path / "figures").iterdir())


def test_papermill_runs_a_users_classes_from_any_folder(tmp_path):
    class_folders(tmp_path / "my cells", {"007": ["normal"], "=long $1$": ["sickle"]}, 10)
    papermill = [sys.executable, "-m", "papermill", EXPERIMENTS / "06_feature_ranking.ipynb", "out.ipynb"]
    subprocess.run(
        [*papermill, "-p", "data", "my cells", "-p", "repeats", "2", "-p", "jobs", "1"], cwd=tmp_path, check=True
    )
    predictions = pd.read_csv(tmp_path / "runs/my cells/predictions/feature_ranking.csv", dtype=str)
    assert set(predictions.label) == {"007", "'=long $1$"}
    assert accuracy(predictions).item() > 0.8


MY_MODELS = """
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline


def linear():
    return make_pipeline(PCA(5), LogisticRegression())


def network(n_classes):
    import keras

    layers = [keras.Input((20, 20, 3)), keras.layers.Conv2D(4, 5), keras.layers.GlobalMaxPooling2D()]
    return keras.Sequential([*layers, keras.layers.Dense(n_classes, activation="softmax")])
"""


def test_a_readers_models_join_the_study_and_their_pages_can_be_rewritten(tmp_path, monkeypatch):
    class_folders(tmp_path / "cells", {"round": ["normal"], "long": ["sickle"]}, 10)
    (tmp_path / "mine.py").write_text(MY_MODELS)
    monkeypatch.chdir(tmp_path)
    estimators = ["elm", "sklearn.ensemble:RandomForestClassifier", "sklearn.svm:SVC", "mine:linear"]
    parameters = {"data": "cells", "folds": 2, "epochs": 1, "models": ",".join([*estimators, "mine:network"])}
    tables = run_study(["three_shapes"], parameters)

    predictions = pd.read_csv("runs/cells/predictions/three_shapes.csv")
    assert accuracy(predictions)[estimators].min() > 0.8 and len(tables["three_shapes_accuracy"]) == 5
    assert ((predictions.p_long + predictions.p_round - 1).abs() < 1e-3).all()
    assert (predictions.predicted == "long")[predictions.p_long > 0.5].all()
    paired = tables["three_shapes_paired"]
    assert paired.inputs.notna().tolist() == (paired["first"] == "mine:network").tolist()

    def written():
        return {path: path.read_bytes() for path in tmp_path.glob("runs/cells/**/*.*") if path.suffix != ".ipynb"}

    before = written()
    assert tmp_path / "runs/cells/figures/three_shapes_saliency.png" in before
    for gone in ("mine.py", "runs/cells/03_three_shapes.md", "runs/cells/tables/three_shapes_paired.csv"):
        (tmp_path / gone).unlink()
    run_study(["three_shapes"], parameters, rewrite=True)
    assert written() == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("forest", "no model called 'forest'"),
        ("absent:make", "No module named 'absent'"),
        ("sklearn.svm:Absent", "Cannot load"),
        ("sklearn.svm:", "must be a class"),
        ("sklearn.svm:SVR", "neither a scikit-learn classifier"),
        ("sklearn.metrics:f1_score", "could not be made"),
    ],
)
def test_a_bad_model_is_named(name, message):
    with pytest.raises(InputError, match=message):
        Lineup(settings_from()).entry(name)


@pytest.mark.parametrize(
    ("classes", "per_class", "broken", "message"),
    [
        (["normal"], 6, False, "only one class, 'normal'"),
        (["normal", "sickle"], 3, False, "class 'sickle' has 3 picture(s)"),
        (["normal", "sickle"], 6, True, "torn.png"),
    ],
)
def test_a_bad_folder_is_named_before_any_training(tmp_path, empty_cache, classes, per_class, broken, message):
    folder = class_folders(tmp_path / "cells", {name: [name] for name in classes}, per_class)
    if broken:
        (folder / "sickle/torn.png").write_bytes((folder / "normal/0.png").read_bytes()[:200])
    result = study("-p", "data", folder, "--out", tmp_path / "out")
    assert result.exit_code == 2 and message in result.output and "Traceback" not in result.output
    assert not list(empty_cache.glob("fit_and_predict*"))


def test_light_cells_on_a_dark_ground_are_refused(tmp_path):
    for path in class_folders(tmp_path, {"round": ["spherocyte"], "long": ["sickle"]}, 10).glob("*/*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    with pytest.raises(InputError, match="one dark cell"):
        load_cells(settings_from(tmp_path), THREE_SHAPES)


def test_a_second_lab_is_tested_on_but_never_trained_on(tmp_path):
    classes = {"round": ["normal"], "long": ["sickle"]}
    here, there = (class_folders(tmp_path / lab / "cells", classes, n) for lab, n in [("a", 5), ("b", 10)])
    cells, splits = across_labs(load_labs(settings_from(here), there), train=60, test=50)
    assert len(splits) == 2
    for lab, (train, test) in splits.items():
        assert set(cells.table.source[train]) == {lab} and set(cells.table.source[test]) == set(splits)
        assert set(train).isdisjoint(test)
    class_folders(there, {"drop": ["teardrop"]}, 3)
    with pytest.raises(InputError, match="Only one of the two labs has drop"):
        load_labs(settings_from(here), there)


def test_simulated_results_cannot_replace_the_committed_reports():
    result = study("data", "--out", PROJECT / "reports")
    assert result.exit_code == 2 and "holds results on real cells" in result.output


@pytest.mark.parametrize("page", ["README.md", "01_data.md"])
def test_someone_elses_page_is_not_overwritten(tmp_path, page):
    (tmp_path / page).write_text("mine")
    assert study("data", "--out", tmp_path).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("bad", [{"folds": 1}, {"folds": 2.5}, {"epochs": 0}, {"seed": "x"}, {"quick": "no"}])
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        settings_from(**bad)


@pytest.mark.real
def test_a_short_pass_on_real_cells(tmp_path):
    tables = run_study(["data", "three_shapes"], {"data": "erythrocytes-idb", "quick": True}, tmp_path)
    assert tables["data_counts"].cells.tolist() == [202, 211, 213]
    scores = tables["three_shapes_accuracy"].set_index("classifier").accuracy
    assert scores["ELM"] > 88 and scores.min() > 65
