"""A stored result is reused exactly when its settings, data and code are the same."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from rbc_nb.data.cache import fingerprint
from rbc_nb.data.splits import cross_validation
from rbc_nb.models.elm import ELMClassifier
from rbc_nb.models.measured import FeatureClassifier
from rbc_nb.study.evaluate import run_trials, trials_of
from rbc_nb.study.tasks import THREE_SHAPES, simulated_cells

PACKAGE = {
    "__init__.py": "",
    "steps.py": "GAIN = 2\ndef used(x):\n    'Doubles.'\n    return GAIN * x\ndef unused(x):\n    return -x\n",
    "model.py": "from .steps import used\nclass Model:\n    def fit(self):\n        return used(1)\n",
}


def fingerprint_after(folder, old, new):
    (folder / "lab").mkdir(parents=True)
    for name, code in PACKAGE.items():
        (folder / "lab" / name).write_text(code.replace(old, new))
    show = "from rbc_nb.data.cache import fingerprint; from lab.model import Model; print(fingerprint(Model))"
    return subprocess.check_output([sys.executable, "-c", show], cwd=folder)


def test_only_the_code_that_a_model_runs_counts(tmp_path):
    original = fingerprint_after(tmp_path / "a", "", "")
    assert fingerprint_after(tmp_path / "b", "-x", "+x") == original
    assert fingerprint_after(tmp_path / "c", "Doubles.'", "Twice.'  # so it is") == original
    assert fingerprint_after(tmp_path / "d", "GAIN = 2", "GAIN = 3") != original


@pytest.mark.parametrize(
    "code",
    [
        "import steps\ndef make():\n    return steps.used(1)\n",
        "from steps import *\ndef make():\n    return used(1)\n",
        "def make():\n    from steps import used\n    return used(1)\n",
        "try:\n    import absent\nexcept ImportError:\n    from steps import used\ndef make():\n    return used(1)\n",
    ],
)
def test_a_users_other_module_counts_however_it_is_imported(tmp_path, code):
    (tmp_path / "mine.py").write_text(code)
    show = "from rbc_nb.data.code_trace import trace_code; from mine import make; print(trace_code(make))"
    traces = []
    for gain in ("GAIN = 2", "GAIN = 2", "GAIN = 33"):
        (tmp_path / "steps.py").write_text(PACKAGE["steps.py"].replace("GAIN = 2", gain))
        traces.append(subprocess.check_output([sys.executable, "-c", show], cwd=tmp_path))
    assert traces[0] == traces[1] != traces[2]


def test_a_librarys_estimator_counts_by_its_kind_and_settings():
    def models():
        return [RandomForestClassifier(), SVC(), SVC(C=2), make_pipeline(PCA(), LogisticRegression())]

    prints = [*map(fingerprint, models())]
    assert len(set(prints)) == 4 and prints == [*map(fingerprint, models())]


def test_a_file_counts_by_its_contents(tmp_path):
    (weights := tmp_path / "weights").write_bytes(b"first")
    first = fingerprint({"weights": weights})
    assert fingerprint({"weights": str(weights)}) == first
    weights.write_bytes(b"other")
    assert fingerprint({"weights": weights}) != first


def test_a_class_that_cannot_be_traced_is_never_reused():
    class Scratch(DummyClassifier):
        pass

    assert fingerprint(Scratch()) != fingerprint(Scratch())


@pytest.mark.parametrize("change", ["nothing", "stopped", "setting", "pixel", "label"])
def test_only_what_changed_is_recomputed(change, empty_cache):
    cells = simulated_cells(THREE_SHAPES, 6)
    splits = cross_validation(cells, 3)
    model = FeatureClassifier(ELMClassifier(), ("area", "circularity"))
    run_trials(trials_of(model, cells, splits[:1] if change == "stopped" else splits, model="elm"), jobs=1)
    before = {path: path.stat().st_mtime_ns for path in empty_cache.iterdir()}

    if change == "setting":
        model.set_params(classifier__n_hidden=7)
    if change == "pixel":
        cells.images[0, 0, 0] += np.uint8(1)
    if change == "label":
        cells.table.loc[0, "label"] = "other"  # the cell trains two of the three folds
    run_trials(trials_of(model, cells, splits, model="elm"), jobs=1)

    assert all(path.stat().st_mtime_ns == modified for path, modified in before.items())
    recomputed = len(list(empty_cache.iterdir())) - len(before)
    assert recomputed == {"nothing": 0, "stopped": 2, "setting": 3, "pixel": 3, "label": 2}[change]
