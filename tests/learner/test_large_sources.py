"""A model that is larger than the host's memory, and a download that fails."""

import errno
import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download

from p2pd.core.errors import P2pdError
from p2pd.learner import host_memory
from p2pd.learner.builtin.source import ModelSource
from p2pd.learner.mapping import mapped_tensors, spilled, spilling_to
from tests.learner import architectures, zoo
from tests.learner.support import bits, first_model, saved


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return " ".join(line.split()[5:])
    return None


def test_a_file_larger_than_all_memory_is_opened_and_no_write_reaches_it(tmp_path):
    size_bytes, file = 1 << 40, tmp_path / "model.safetensors"
    table = {"weight": {"dtype": "U8", "shape": [size_bytes], "data_offsets": [0, size_bytes]}}
    file.write_bytes((120).to_bytes(8, "little") + json.dumps(table).encode().ljust(120))
    with file.open("r+b") as holes:
        holes.truncate(128 + size_bytes)
    try:
        weight = mapped_tensors(file)["weight"]
        weight[-1] = 7
        assert (int(weight[-1]), int(mapped_tensors(file)["weight"][-1])) == (7, 0)
    finally:
        file.unlink()


def test_what_is_spilled_lies_in_a_file_that_has_no_name(tmp_path):
    tensor = torch.randn(300, 200).bfloat16().T
    with spilling_to(tmp_path):
        copy = spilled(tensor)
    assert torch.equal(copy, tensor)
    assert file_behind(copy).startswith(str(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "protocol"),
    [(name, 2) for name in (zoo.SETTINGS if zoo.TAKE_ALL else ("llama", "qwen3_moe", "llava"))]
    + [("qwen3_5", 1)],
)
def test_a_large_source_gives_the_same_base_and_stays_on_disk(tmp_path, monkeypatch, name, protocol):
    source = zoo.checkpoint(name, tmp_path / "source")
    first_model(source, tmp_path / "small", protocol=protocol)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 0)
    first_model(source, tmp_path / "large", protocol=protocol)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "large" / file).read_bytes() == (tmp_path / "small" / file).read_bytes()
    with spilling_to(tmp_path):
        large = [each for each in ModelSource(source).dense_model().parameters() if each.nbytes >= 1 << 16]
    assert large
    assert all(file_behind(each).startswith(str(tmp_path)) for each in large)


class Hub(BaseHTTPRequestHandler):
    """Serves its server's `folder`, and answers for the weights with its `fault`."""

    def do_GET(self):
        file = self.server.folder / self.path.partition("?")[0].rpartition("/")[2]
        fault = self.server.fault if file.suffix == ".safetensors" else None
        data = file.read_bytes() if file.is_file() else b""
        status, code = fault if isinstance(fault, tuple) else (200, None) if data else (404, "EntryNotFound")
        self.send_response(status)
        headers = {
            "ETag": sha256(data).hexdigest(),
            "X-Repo-Commit": "0" * 40,
            "Content-Length": len(data),
            "X-Error-Code": code,
        }
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and fault != "drop":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fault = Path(saved(architectures.llama(), tmp_path / "served")), None
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client's own retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "reason", "exit_code", "words"),
    [
        ("drop", "hub_unreachable", 1, "The learner tries again"),
        ((503, None), "hub_unreachable", 1, "The learner tries again"),
        ((429, None), "hub_unreachable", 1, "raises the limit"),
        ((403, "GatedRepo"), "unknown_model", 2, "Accept its terms"),
        ("full", "disk_full", 1, "set $HF_HOME"),
    ],
)
def test_a_failed_download_is_explained_and_works_at_the_next_try(hub, fault, reason, exit_code, words):
    def write_to_a_full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, hub.fault = ModelSource("somebody/model"), fault
    source.settings()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(P2pdError) as raised:
        if fault == "full":
            patch.setattr(file_download, "http_get", write_to_a_full_disk)
        source.dense_model()
    assert (raised.value.reason, raised.value.exit_code) == (reason, exit_code)
    assert words in raised.value.remedy
    hub.fault = None
    assert bits(source.dense_model()) == bits(ModelSource(str(hub.folder)).dense_model())
