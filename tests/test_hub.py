"""The real hub client against a stand-in server on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from common import hub, sources
from common.console import UserError
from tests.support import RECIPE, chat, read, recipe_flags, refusal, train

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/models").removeprefix("/datasets")
        _, owner, name, *rest = path.split("/", 5)
        self.server.asked.append(path)
        files, status, headers = self.server.repositories.get(f"{owner}/{name}"), 200, {"X-Repo-Commit": COMMIT}
        if files is None:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        elif rest[:1] == ["resolve"]:
            body = files[rest[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": p, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for p, b in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT}).encode()
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(model_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.repositories = {"acme/tiny": {path.name: path.read_bytes() for path in model_folder.iterdir()}}
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def test_weights_come_only_after_the_checks_and_only_once(server, chats, tmp_path):
    refusal(RECIPE / "train.py", *recipe_flags("acme/tiny", chats, tmp_path / "out", "--max_length", 8))
    assert any(path.endswith("tokenizer.json") for path in server.asked)
    assert not any(path.endswith("safetensors") for path in server.asked)
    hub.fetch("acme/tiny")
    server.asked.clear()
    train("acme/tiny", chats, tmp_path / "out", "--max_steps", 1)
    assert server.asked == []
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == "acme/tiny"


def test_an_unknown_model_and_a_hub_out_of_reach(server, chats, tmp_path, monkeypatch):
    assert "no such model" in refusal(RECIPE / "train.py", *recipe_flags("acme/tinny", chats, tmp_path / "out"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_ENDPOINT" in refusal(RECIPE / "train.py", *recipe_flags("acme/tiny", chats, tmp_path / "out"))


def test_a_data_set_is_its_training_files_as_text_and_works_offline_later(server, monkeypatch):
    rows = b"question,answer\nPad 7,007\n"
    server.repositories["acme/faq.v2"] = {"README.md": b"# FAQ", "data/train-0.csv": rows, "data/test-0.csv": b"no"}
    (path,) = sources.find(["acme/faq.v2"])
    assert read(path)[0] == [chat("Pad 7", "007")]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sources.find(["acme/faq.v2"]) == [path]


def test_subsets_are_not_mixed_unasked(server):
    server.repositories["acme/sums"] = {f"{subset}/train.csv": subset.encode() for subset in ("main", "socratic")}
    with pytest.raises(UserError, match="Name one: acme/sums:main/"):
        sources.find(["acme/sums"])
    assert [path.read_bytes() for path in sources.find(["acme/sums:main/"])] == [b"main"]
    with pytest.raises(UserError, match="no such data set"):
        sources.find(["acme/nothing"])
