"""The key that decides a rerun changes with all that decides the findings, and with nothing else."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from rbc_nb.analysis import provenance
from rbc_nb.analysis.pipeline import examine
from rbc_nb.data.code_trace import trace_code
from rbc_nb.data.files import SHIPPED
from rbc_nb.results.schema import RunSettings

PRINT_KEY = """
from rbc_nb.analysis.provenance import RunSettings, provenance, rerun_key
print(rerun_key(provenance(RunSettings())), end="")
"""


def key(**settings):
    return provenance.rerun_key(provenance.provenance(RunSettings(**settings)))


def key_after(edits, folder):
    """The key of a copy of the package, with text appended to some of its modules."""
    package = shutil.copytree(SHIPPED.parent, folder / "rbc_nb")
    for pattern, text in edits.items():
        assert (paths := list(package.glob(pattern)))
        for path in paths:
            path.write_text(path.read_text("utf-8") + f"\n{text}\n", "utf-8")
    return subprocess.check_output([sys.executable, "-c", PRINT_KEY], cwd=folder, text=True)


def test_code_that_examines_no_picture_does_not_count(tmp_path):
    elsewhere = ["study/*.py", "pretraining/*.py", "finetune/*.py", "results/report.py", "analysis/train.py", "cli.py"]
    edits = dict.fromkeys(elsewhere, "print('changed')") | {"inference/*.py": "# A remark.\ndef never_called(): pass"}
    assert key_after(edits, tmp_path) == key()


@pytest.mark.parametrize(
    "edit",
    [{"inference/views.py": "SIDE = 50"}, {"data/images.py": "pillow_heif.register_heif_opener(thumbnails=False)"}],
)
def test_code_that_does_counts(edit, tmp_path):
    assert key_after(edit, tmp_path) != key()


def test_every_library_that_examines_a_picture_is_listed():
    assert trace_code(examine).libraries <= {*provenance.LIBRARIES, "cv2", "onnxruntime"}


@pytest.mark.parametrize("package", ["imagecodecs", "pillow-heif", "scikit-learn", "numpy", "matplotlib"])
def test_a_library_counts_if_it_is_used(package, monkeypatch):
    before = key()
    monkeypatch.setattr(provenance, "version", lambda name: "0" if name == package else version(name))
    assert (key() == before) == (package == "matplotlib")


@pytest.mark.parametrize(
    ("change", "counts"), [({}, False), ({"false_calls": {}, "scores": []}, False), ({"colour_mix": [0, 1, 0]}, True)]
)
def test_a_model_counts_by_what_decides_its_answers(change, counts, tmp_path):
    card = shutil.copytree(SHIPPED / "cellnet", tmp_path / "model") / "card.json"
    card.write_text(json.dumps(json.loads(card.read_bytes()) | change))
    assert (key(model=str(card.parent)) != key()) == counts


def test_each_setting_counts():
    changes = [
        {},
        {"segmenter": "watershed"},
        {"crops": True},
        {"crops": True, "crop_diameter": 9},
    ]
    assert len({key(**change) for change in changes}) == len(changes)
