import os
import subprocess
import sys
from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder

from rbc_nb.data.datasets import PROJECT

# One process, for speed. None in sys.modules makes an import fail, as if the package were not installed.
AS_A_USER = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.modules.update(dict.fromkeys(
    "keras tensorflow onnx papermill seaborn safetensors huggingface_hub IPython anywidget dask distributed".split()
))
from pathlib import Path
from typer.testing import CliRunner
from rbc_nb.cli import app

def rbc(words, status=0):
    result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output

rbc("--help")
assert "numpy" not in sys.modules

from rbc_nb import analyze  # as __init__.pyi names it
assert "site" in Path(analyze.__code__.co_filename).parts and Path("site/rbc_nb/py.typed").is_file()

from rbc_nb.data.datasets import PROJECT, WORKSPACE
from rbc_nb.data.labels import erythrocytes_idb, uganda_photos
site = Path("site").resolve()
assert PROJECT.is_relative_to(site) and not WORKSPACE.is_relative_to(site)
assert len(erythrocytes_idb()) and len(uganda_photos()) and (PROJECT / "nbs/experiments/01_data.ipynb").is_file()

rbc("data simulate smears --fields 1")
picture = sorted(Path("smears").glob("*/*"))[0].as_posix()
rbc(f"analyze {picture} --out results")
import pandas as pd
pd.read_csv("results/cells.csv").groupby("morphology").head(5).to_csv("points.csv")
rbc(f"train points.csv --source {picture} --out model")
rbc(f"analyze {picture} --out results --model model")
rbc("export results imagej --out rois")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert "needs the study extra" in rbc("study", 2)
"""


def test_the_wheel_works_outside_the_checkout_without_any_extra(tmp_path):
    with ZipFile(next(WheelBuilder(str(PROJECT)).build(directory=str(tmp_path), versions=["standard"]))) as wheel:
        wheel.extractall(tmp_path / "site")
    installed = set((tmp_path / "site").rglob("*"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", AS_A_USER], cwd=tmp_path, env=environment, check=True)
    assert set((tmp_path / "site").rglob("*")) == installed
