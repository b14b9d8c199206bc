"""The package must be exactly what the notebooks export."""

import shutil
import subprocess
import sys

from rbc_nb.data.datasets import PROJECT


def modules(root):
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.glob("rbc_nb/**/*.py")}


def test_the_export_is_current(tmp_path):
    shutil.copytree(PROJECT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("runs", ".*"))
    shutil.copy(PROJECT / "settings.ini", tmp_path)
    export = "from nbdev.doclinks import nbdev_export; nbdev_export.__wrapped__()"
    subprocess.run([sys.executable, "-c", export], cwd=tmp_path, check=True)
    exported, committed = modules(tmp_path), modules(PROJECT)
    stale = sorted(name for name in exported.keys() | committed.keys() if exported.get(name) != committed.get(name))
    assert not stale, "run `make export`"
