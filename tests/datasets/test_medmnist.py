import hashlib
import http.server
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from keras_fanl import InputError, datasets
from keras_fanl.augmentation import MODALITIES
from keras_fanl.datasets import medmnist
from keras_fanl.datasets.medmnist import CATALOG, URL, get_cache_path
from tests.helpers import write_npz

TASKS = {"multi-label, binary-class": "multi-label", "binary-class": "binary"}


def test_catalog_matches_medmnist_package():
    info = pytest.importorskip("medmnist").INFO
    expected = {}
    for name, row in info.items():
        task = TASKS.get(row["task"], row["task"].removesuffix("-regression"))
        for key in (key for key in row if key.startswith("MD5")):
            size_suffix = key.removeprefix("MD5")
            assert URL.format(name=name + size_suffix) == row[f"url{size_suffix}"]
            expected[name + size_suffix] = task, tuple(row["label"].values()), row[key]
    assert len(info) == 18
    assert {name: (row.task, row.classes, row.md5) for name, row in CATALOG.items()} == expected
    assert {entry.modality for entry in CATALOG.values()} <= set(MODALITIES)


def test_from_medmnist_sets_task_modality_and_shape(tmp_path):
    medmnist = pytest.importorskip("medmnist")
    write_npz("breastmnist.npz", shape=(28, 28), train_labels=np.zeros((500, 1), int))
    part = medmnist.BreastMNIST("train", root=str(tmp_path))
    data = datasets.from_medmnist(part)
    assert (data.task, data.modality, data.input_shape) == ("binary", "ultrasound", (28, 28, 1))


@pytest.fixture
def server(monkeypatch):
    """Serve `server.body` as pathmnist on the loopback address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.request_count += 1
            self.send_response(self.server.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(self.server.body)

    content = write_npz(Path("source.npz"), (9, 6, 3)).read_bytes()
    entry = replace(CATALOG["pathmnist"], md5=hashlib.md5(content).hexdigest())
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.body, http_server.status, http_server.request_count = content, 200, 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(medmnist, "URL", f"http://127.0.0.1:{http_server.server_port}/{{name}}")
        monkeypatch.setitem(CATALOG, "pathmnist", entry)
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield http_server
        http_server.shutdown()


def test_load_downloads_once_and_verifies_every_time(server):
    assert datasets.load("PathMNIST").class_names[0] == "adipose"
    assert datasets.load("pathmnist").modality == "histology"
    assert server.request_count == 1
    get_cache_path("pathmnist").write_bytes(server.body[:-1])
    with pytest.raises(InputError, match="MD5 differs"):
        datasets.load("pathmnist")


@pytest.mark.parametrize("fault", ["missing", "truncated", "modified"])
def test_failed_download_names_the_cache_path(server, fault):
    server.status = 404 if fault == "missing" else 200
    server.body = server.body[:100] if fault == "truncated" else server.body[::-1]
    with pytest.raises(InputError, match=r"manually and save it as .*\.medmnist/pathmnist\.npz"):
        datasets.load("pathmnist")
    assert not list(Path(".medmnist").iterdir())
