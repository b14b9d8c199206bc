"""`--scheduler`, with a real scheduler and worker processes on loopback."""

import json
import os
import pickle
import shutil
import socket
import sys

import pytest
from PIL import Image
from slide_formats import plain_pyramid

from rbc_nb.analysis import cluster
from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.pipeline import RunSettings, examine
from rbc_nb.analysis.workers import examine_all
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.errors import InputError

distributed = pytest.importorskip("distributed")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **LOOPBACK) as running,
        distributed.Client(running, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def smears(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smears")
    for seed in range(14):
        Image.fromarray(simulate_field(seed=seed, shape=(110, 130), look=Look()).image).save(folder / f"{seed}.jpg")
    (folder / "notes.jpg").write_text("not a picture")
    return folder


def written(folder):
    return {path.name: path.read_bytes() for path in [*folder.glob("*.csv"), *folder.glob("masks/*")]}


def test_a_cluster_writes_what_a_local_run_does(client, smears, tmp_path):
    analyze(smears, tmp_path / "here", jobs=1)
    result = analyze(smears, tmp_path / "there", scheduler=client.scheduler.address)
    assert written(tmp_path / "there") == written(tmp_path / "here")
    assert len(written(tmp_path / "there")) == 18 and result.failed.image.tolist() == ["notes.jpg"]


def test_crops_in_arrays_are_sent_too(client):
    crops, _ = simulate_cells(["normal", "sickle", "target"])
    there = analyze(crops, crops=True, scheduler=client.scheduler.address)
    assert there.cells.equals(analyze(crops, crops=True).cells)


def test_a_slides_fields_are_sent(client, tmp_path):
    plain_pyramid(simulate_field(shape=(300, 700), look=Look()).image, path := tmp_path / "slide.tif")
    there = analyze(path, scheduler=client.scheduler.address)
    assert there.images.fields[0] == 2 and there.cells.equals(analyze(path).cells)


def test_workers_need_not_see_the_files(client, smears, monkeypatch):
    monkeypatch.chdir(smears)  # the workers stay where they were
    pictures = [path.relative_to(smears) for path in sorted(smears.iterdir())[:2]]
    assert list(examine_all(pictures, RunSettings(), None, client.scheduler.address)) == examine(
        pictures, RunSettings()
    )


def test_no_path_object_is_sent(client, smears, monkeypatch):
    """A path of one system cannot be unpickled on another."""
    tasks, submit = [], distributed.Client.submit
    monkeypatch.setattr(distributed.Client, "submit", lambda *a, **options: tasks.append(a[1]) or submit(*a, **options))
    pictures = [smears / "0.jpg", smears / "notes.jpg", smears / "missing.jpg"]
    found = list(examine_all(pictures, RunSettings(), None, client.scheduler.address))
    assert len(tasks) == 3 and b"pathlib" not in pickle.dumps([tasks, found])
    assert found[2] == "No such file or directory."


def test_a_worker_with_another_model_stops_the_run(client, smears, tmp_path, monkeypatch):
    model = shutil.copytree(SHIPPED / "cellnet", tmp_path / "model")
    ours = cluster.provenance(RunSettings(str(model)))
    monkeypatch.setattr(cluster, "provenance", lambda settings: ours)
    (model / "card.json").write_text(
        json.dumps(json.loads((model / "card.json").read_text()) | {"colour_mix": [0, 1, 0]})
    )
    with pytest.raises(InputError, match="differs from this machine in its classifier"):
        list(examine_all([smears / "0.jpg"], RunSettings(str(model)), None, client.scheduler.address))
    shutil.rmtree(model)
    with pytest.raises(InputError, match="A worker cannot load the model"):
        list(examine_all([smears / "0.jpg"], RunSettings(str(model)), None, client.scheduler.address))


def test_a_killed_worker_loses_and_doubles_nothing(client, smears):
    pictures, pids = sorted(smears.iterdir()), client.run(os.getpid)
    results = examine_all(pictures, RunSettings(), None, client.scheduler.address)
    found = [next(results)]
    holdings = {worker: [*keys, *client.processing()[worker]] for worker, keys in client.has_what().items()}
    assert 0 < sum(map(len, holdings.values())) < len(pictures) - 1  # some are under way, and some are not yet sent
    os.kill(pids[max(holdings, key=lambda worker: len(holdings[worker]))], 9)
    assert [*found, *results] == examine(pictures, RunSettings())


def test_an_address_that_nobody_answers_is_named(smears, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach a Dask scheduler at {address}"):
            analyze(smears, scheduler=address)


def test_without_dask_the_extra_is_named(client, smears, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"rbc_nb\[cluster\]"):
        analyze(smears, scheduler=client.scheduler.address)
