import hashlib
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

from rbc_nb.data import datasets, labels
from rbc_nb.data.datasets import DATASETS, fetch, manifest
from rbc_nb.errors import InputError
from rbc_nb.models import hub

FILES = {"LICENSE": b"free", "pictures/1.jpg": b"one", "pictures/2.jpg": b"two"}
UPSTREAM = f"/{DATASETS['bccd'].repository}/{DATASETS['bccd'].commit}/upstream/"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.removeprefix(UPSTREAM)
        self.server.asked.append(path)
        if fault := self.server.fault(path):
            self.send_response(fault[0])
            self.send_header(*fault[1:])
            self.end_headers()
            return
        self.send_response(200 if path in self.server.files else 404)
        self.end_headers()
        self.wfile.write(self.server.files.get(path, b""))

    def do_HEAD(self):
        self.send_response(self.server.refusal)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A project whose `bccd` is three small files on a loopback server."""
    (tmp_path / "data").mkdir()
    pd.DataFrame(
        [
            ("bccd", path, f"upstream/{path}", len(data), hashlib.sha256(data).hexdigest())
            for path, data in FILES.items()
        ],
        columns=["dataset", "path", "upstream_path", "bytes", "sha256"],
    ).to_csv(tmp_path / "data/manifest.csv", index=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.fault, server.pauses = dict(FILES), [], lambda path: None, []
        monkeypatch.setattr(datasets, "sleep", server.pauses.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(datasets, "PROJECT", tmp_path)
        monkeypatch.setattr(datasets, "WORKSPACE", tmp_path)
        monkeypatch.setattr(datasets, "SERVER", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("RBC_DATA", raising=False)
        yield server
        server.shutdown()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_set_is_downloaded_once(server, tmp_path, capsys):
    assert fetch("bccd") == fetch("bccd") == tmp_path / "data/bccd"
    assert contents(tmp_path / "data/bccd") == FILES
    assert sorted(server.asked) == sorted(FILES)
    assert "bccd: 100%" in capsys.readouterr().err


def test_a_stopped_download_goes_on_and_mends_damage(server, tmp_path):
    del server.files["pictures/2.jpg"]
    with pytest.raises(InputError, match="404"):
        fetch("bccd")
    (tmp_path / "data/bccd/LICENSE").write_bytes(b"damaged")
    server.files, server.asked = FILES, []
    assert contents(fetch("bccd")) == FILES
    assert sorted(server.asked) == ["LICENSE", "pictures/2.jpg"]


@pytest.mark.parametrize(
    ("fault", "pauses"),
    [
        ((429, "Retry-After", "7"), [7, 7, 7]),
        ((403, "Retry-After", "60"), [60, 60, 60]),
        ((429, "Retry-After", "Fri, 01 Jan 2021 00:00:00 GMT"), [1, 2, 4]),
        ((503, "Server", "busy"), [1, 2, 4]),
        ((200, "Content-Length", "3"), [1, 2, 4]),  # the connection breaks before the file comes
    ],
)
def test_a_host_that_throttles_is_waited_for(server, fault, pauses):
    server.fault = lambda path: path == "pictures/2.jpg" and len(server.pauses) < 3 and fault
    assert contents(fetch("bccd")) == FILES and server.pauses == pauses
    assert sorted(server.asked) == ["LICENSE", "pictures/1.jpg", *["pictures/2.jpg"] * 4]


@pytest.mark.parametrize(("retry_after", "pauses"), [("", 10), ("86400", 0)])
def test_a_host_that_never_relents_leaves_what_has_arrived(server, retry_after, pauses):
    server.fault = lambda path: path == "pictures/2.jpg" and (429, "Retry-After", retry_after)
    with pytest.raises(InputError, match="(?s)what has arrived is kept.*429"):
        fetch("bccd")
    server.fault, server.asked = lambda path: None, []
    assert contents(fetch("bccd")) == FILES and server.asked == ["pictures/2.jpg"] and len(server.pauses) == pauses


def test_a_wrong_download_is_not_kept(server, tmp_path):
    server.files["LICENSE"] = b"something else"
    with pytest.raises(InputError, match="SHA256"):
        fetch("bccd")
    assert contents(tmp_path / "data/bccd").items() < FILES.items()


def test_without_a_server_the_error_says_what_to_set(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match="set RBC_DATA"):
        fetch("bccd")
    assert server.pauses == []


def test_a_mirror_is_checked_and_left_alone(server, tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    monkeypatch.setenv("RBC_DATA", str(mirror))
    shutil.move(fetch("bccd"), mirror / "bccd")  # the mirror lacks the set, so it is downloaded
    server.asked.clear()
    assert fetch("bccd") == mirror / "bccd"

    (mirror / "bccd/LICENSE").unlink()
    (mirror / "bccd/pictures/1.jpg").write_bytes(b"damaged")
    with pytest.raises(InputError, match="LICENSE, pictures/1.jpg"):
        fetch("bccd")
    assert contents(mirror / "bccd") == {"pictures/1.jpg": b"damaged", "pictures/2.jpg": b"two"}
    assert server.asked == []


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_by_the_model_hub_is_a_clear_error(server, tmp_path, monkeypatch, status):
    server.refusal = status
    local = partial(hub.hf_hub_download, endpoint=datasets.SERVER, cache_dir=tmp_path, token=False)
    monkeypatch.setattr(hub, "hf_hub_download", local)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with pytest.raises(InputError, match="Could not download the weights lab/net") as refusal:
        hub.hub_weights("lab/net", "0" * 40)
    assert isinstance(refusal.value.__cause__, OSError)


def test_an_unknown_set_lists_the_known(server):
    with pytest.raises(InputError, match="chula-rbc12"):
        fetch("chula")


def test_the_committed_tables_name_files_of_the_manifest():
    assert set(labels.erythrocytes_idb().image) == set(manifest("erythrocytes-idb").path)
    assert set(labels.uganda_photos().image) < set(manifest("uganda-sickle").path)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "read", "counts"),
    [
        ("chula-rbc12", labels.chula_points, {"normal": 6330, "teardrop": 307, "burr": 785, "elliptocyte": 1052}),
        ("aslan-bcd", labels.aslan_boxes, {"red": 2236, "white": 103}),
        ("bccd", labels.bccd_boxes, {"red": 4153, "white": 372, "platelet": 361}),
    ],
)
def test_real_labels_have_the_known_counts(name, read, counts):
    table = read()
    assert counts.items() <= table.label.value_counts().to_dict().items()
    assert set(table.image) <= set(manifest(name).path)
