"""Downloads, from a hub on loopback."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import GatedRepoError
from safetensors.numpy import save

from jaxrl.errors import UserError
from jaxrl.models.checkpoints import files
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.checkpoints.room import room_for
from tests import tiny

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "a.safetensors": b"a" * 3000, "b.safetensors": b"b" * 5000, "model.bin": b"c" * 9000}
WEIGHTS = ("*.safetensors",)
SPARE = 2**30


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if self.server.is_down:
            body = b""
        elif "/resolve/" in path:
            body = FILES[name]
            self.server.downloads += [name] * (self.command == "GET")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": name} for name in FILES]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "someone/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(403 if self.server.is_down else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The cache is on a disk of `hub.capacity` bytes, which holds nothing else."""

    def usage(_):
        return Mock(free=server.capacity - sum(len(FILES[name]) for name in server.downloads))

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, server.is_down, server.capacity = [], False, 2 * SPARE
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "not made yet"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert HfApi().endpoint == url and hf_hub_url("a/b", "c").startswith(url)
        monkeypatch.setattr(files, "_download", files._download.__wrapped__)
        monkeypatch.setattr(shutil, "disk_usage", usage)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_that_does_not_fit_is_refused_before_its_download(hub):
    hub.capacity = SPARE + 7999
    with pytest.raises(UserError, match=r"^The model 'someone/model' needs .*not made yet.*gs://.*HF_HUB_CACHE"):
        files.locate("someone/model", WEIGHTS)
    assert not hub.downloads


def test_only_what_is_not_cached_needs_room(hub):
    hub.capacity = SPARE + 8000
    files.locate("someone/model", ("a.safetensors",))
    folder = files.locate("someone/model", WEIGHTS)
    assert (folder / "b.safetensors").read_bytes() == FILES["b.safetensors"]
    hub.capacity = 8000
    assert files.locate("someone/model", WEIGHTS) == folder
    hub.is_down = True
    assert files.locate("someone/model", WEIGHTS) == folder
    assert hub.downloads == ["a.safetensors", "b.safetensors"]


def test_a_download_that_another_process_has_begun_is_not_counted_twice(hub, tmp_path):
    def wait_for_room():
        with room_for("someone/model", {file: 5000}, tmp_path, ""):
            return file.exists()

    file = tmp_path / "b.safetensors"
    hub.capacity = SPARE + 5000
    with ThreadPoolExecutor(1) as thread:
        with room_for("someone/model", {file: 5000}, tmp_path, ""):
            hub.downloads.append(file.name)  # its bytes are on the disk, and not yet under its name
            second = thread.submit(wait_for_room)
            assert not wait([second], 0.1).done
            file.touch()
        assert second.result()


def test_an_adapter_on_the_hub_goes_on_the_model_that_it_names(hub, tiny_folder, monkeypatch):
    prefix = "base_model.model.model.layers.1.mlp.up_proj"
    factors = {f"{prefix}.lora_A.weight": np.ones((8, 32), "f"), f"{prefix}.lora_B.weight": np.ones((64, 8), "f")}
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tiny_folder)}
    monkeypatch.setitem(FILES, "adapter_config.json", json.dumps(config).encode())
    monkeypatch.setitem(FILES, "adapter_model.safetensors", save(factors))
    name = "layers.mlp.up_proj.weight"
    adapted, plain = (
        HFCheckpoint(path).read(name, tiny.model().weights[name], np.s_[:, :, :], np.float32)
        for path in ("someone/model", str(tiny_folder))
    )
    np.testing.assert_allclose((adapted - plain).mean((1, 2)), [0, 8], atol=1e-5)
    assert "a.safetensors" not in hub.downloads


def test_a_gated_model_is_not_reported_as_missing(monkeypatch):
    monkeypatch.setattr(files, "snapshot_download", Mock(side_effect=GatedRepoError("403", response=Mock(headers={}))))
    with pytest.raises(UserError, match=r"is gated.*HF_TOKEN"):
        files.small_files("someone/gated")
