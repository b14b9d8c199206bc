import subprocess
import sys
from dataclasses import replace

import imageio.v3 as iio
import numpy as np
import pytest

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.train import train
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.finetune.network_training import network_head
from rbc_nb.finetune.paper_training import FEATURE_CLASSIFIERS, fit_feature_classifier
from rbc_nb.inference.paper_models import PAPERS, paper_probabilities
from rbc_nb.models.alexnet import AlexNetClassifier
from rbc_nb.models.cnn_lstm import CNNLSTMClassifier
from rbc_nb.models.encoding import INPUTS, PAPER_INPUTS, silhouettes
from rbc_nb.models.inception import InceptionClassifier
from rbc_nb.models.network import keras

LABELS = np.array(["normal", "sickle"] * 6)
TINY = {"epochs": 2, "min_epoch_size": 1, "learning_rate": 0.01}


def small_halves(*_):
    frozen = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(4, 9, 9)])
    return frozen, keras.Sequential([keras.layers.Conv2D(4, 1), keras.layers.GlobalMaxPooling2D()])


@pytest.mark.parametrize("method", PAPERS)
def test_a_stored_classifier_answers_as_the_study_s_does(method, monkeypatch):
    monkeypatch.setattr("rbc_nb.models.inception.inception_halves", small_halves)
    estimator = {
        "alexnet": lambda: AlexNetClassifier(width=1 / 32, **TINY),
        "inception_v3": lambda: InceptionClassifier(copies=0, **TINY),
        "cnn_lstm": lambda: CNNLSTMClassifier(size=8, epochs=1, min_epoch_size=1),
        **FEATURE_CLASSIFIERS,
    }[method]()
    squares = simulate_cells(LABELS.tolist(), diameter=36)[0]
    crops = INPUTS[PAPER_INPUTS[method]](squares)
    expected = estimator.fit(crops[:8], LABELS[:8]).predict_proba(crops[8:])
    if method in FEATURE_CLASSIFIERS:
        head = fit_feature_classifier(method, squares[:8], LABELS[:8])
    else:
        head = network_head(method, estimator, crops[0])
    found = paper_probabilities(head, squares[8:])
    assert np.abs(found - expected).max() < 0.05 * np.ptp(expected[:, 0])


def test_a_head_that_names_no_input_gets_silhouettes():
    squares = simulate_cells(LABELS.tolist(), diameter=36)[0]
    head = fit_feature_classifier("svm", squares, LABELS)
    released = replace(head, arrays={name: x for name, x in head.arrays.items() if name != "input"})
    assert np.array_equal(paper_probabilities(released, squares), paper_probabilities(head, silhouettes(squares)))
    assert not np.allclose(paper_probabilities(released, squares), paper_probabilities(head, squares))


def test_the_elm_tells_classes_that_differ_only_inside():
    labels = np.array(["normal", "target", "spherocyte"] * 30)
    squares = simulate_cells(labels.tolist(), diameter=36, look=Look())[0]
    head = fit_feature_classifier("elm", squares[:60], labels[:60])
    assert np.mean(np.array(head.classes)[paper_probabilities(head, squares[60:]).argmax(axis=1)] == labels[60:]) > 0.7


@pytest.fixture
def folders(tmp_path):
    for number, crop in enumerate(simulate_cells(LABELS.tolist() * 2, look=Look())[0]):
        (folder := tmp_path / "crops" / ["round", "long"][number % 2]).mkdir(parents=True, exist_ok=True)
        iio.imwrite(folder / f"{number}.png", crop)
    return tmp_path / "crops"


def test_the_elm_and_the_svm_train_without_tensorflow(folders, tmp_path):
    script = """
import sys, rbc_nb
sys.modules.update(keras=None, tensorflow=None, safetensors=None)
from rbc_nb.finetune import rates
rates._NORMAL = rates._OF_EACH_KIND = 1  # for speed
for method in ("elm", "svm"):
    print(rbc_nb.train(*sys.argv[1:], model=method).card["method"])
"""
    assert subprocess.check_output([sys.executable, "-c", script, folders, tmp_path / "model"]).split() == [
        b"elm",
        b"svm",
    ]


def test_a_paper_s_model_names_fields_and_crops(folders, tmp_path):
    training = train(folders, tmp_path / "model", model="svm")
    assert training.scores.trained[0] > 85 and set(training.card["misses"]) == {"round", "long"}
    assert training.card["prevalence"]["round"] > 0.5 and set(training.card["false_calls"]) == {"long", "hypochromic"}
    crops = simulate_cells(LABELS.tolist(), seed=1, size=120, look=Look())[0]
    cells = analyze(crops, crops=True, model=training.folder, quiet=True).cells
    assert (cells.morphology == ["round", "long"] * 6).mean() > 0.8
    field = simulate_field(seed=1, mix={"normal": 3, "sickle": 1}, crowding=0.12, look=Look())
    result = analyze([field.image, np.full((64, 64, 3), 230, np.uint8)], model=training.folder, quiet=True)
    sickle = (field.cells.query("status == 'counted'").morphology == "sickle").mean()
    assert result.failed.empty and abs(result.images.pct_long[0] - 100 * sickle) < 15
