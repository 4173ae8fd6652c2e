"""The real clients of both hubs against stand-in servers on this machine."""

import hashlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest

from common import hub, hubs, sources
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
        elif self.server.refusal:
            (status, headers), body = self.server.refusal, b"{}"
        elif rest[:1] == ["resolve"]:
            status, body = (200, files[rest[2]]) if rest[2] in files else (404, b"")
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


class ModelScopeHandler(Handler):
    """`server.breaks` downloads of the weights end halfway, and the files in `server.withheld` are refused."""

    def do_GET(self):
        url = urlsplit(self.path)
        _, owner, name, *rest = url.path.removeprefix("/api/v1/").split("/")
        files, file = self.server.repositories.get(f"{owner}/{name}"), parse_qs(url.query).get("FilePath", [""])[0]
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        self.server.asked.append((file, start))
        status, body, headers = 200, b"{}", {}
        if files is None:
            status = 404
        elif file in self.server.withheld:
            status = 403
        elif file:
            status, body, whole = 206 if start else 200, files[file][start:], len(files[file])
            headers = {"Content-Range": f"bytes {start}-{whole - 1}/{whole}"} if start else {}
        elif rest:
            listed = [{"Path": p, "Size": len(b), "Sha256": hashlib.sha256(b).hexdigest()} for p, b in files.items()]
            body = json.dumps({"Code": 200, "Data": {"Files": listed}}).encode()
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body), "ETag": f'"{file}"'}.items():
            self.send_header(header, value)
        self.end_headers()
        if file.endswith("safetensors") and self.server.breaks:
            self.server.breaks, body = self.server.breaks - 1, body[: len(body) // 2]
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def modelscope(server, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelScopeHandler) as other:
        other.asked, other.breaks, other.withheld, other.repositories = [], 0, [], dict(server.repositories)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{other.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
        threading.Thread(target=other.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield other
        other.shutdown()


@pytest.fixture
def blocked(server, monkeypatch):
    """Hugging Face takes the request, and never answers."""
    released = threading.Event()
    monkeypatch.setattr(Handler, "do_HEAD", lambda _: released.wait())
    monkeypatch.setattr(hubs, "PATIENCE", 1)
    yield
    released.set()


@pytest.fixture
def server(model_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.refusal = [], None
        monkeypatch.setattr(hubs, "wanted", "auto")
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
    assert "base_model: acme/tiny\n" in (tmp_path / "out/README.md").read_text()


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


def test_with_hugging_face_blocked_a_run_takes_modelscope_and_resumes_offline(
    modelscope, blocked, chats, tmp_path, capsys, monkeypatch
):
    train("acme/tiny", chats, tmp_path / "out", "--max_steps", 1)
    assert "Fetching acme/tiny from ModelScope." in capsys.readouterr().err
    assert hub.fetch("acme/tiny").startswith(str(tmp_path / "modelscope"))
    modelscope.asked.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert train("acme/tiny", chats, tmp_path / "out", "--max_steps", 2)["steps"] == 2
    assert "OFFLINE is set" in refusal(RECIPE / "train.py", *recipe_flags("acme/other", chats, tmp_path / "new"))
    assert modelscope.asked == []


def test_a_config_from_one_hub_and_weights_from_the_other_still_resume(modelscope, chats, tmp_path, request):
    hub.fetch("acme/tiny", weights=False)
    assert modelscope.asked == []
    request.getfixturevalue("blocked")
    train("acme/tiny", chats, tmp_path / "out", "--max_steps", 1)
    assert train("acme/tiny", chats, tmp_path / "out", "--max_steps", 2)["steps"] == 2


def test_the_flag_names_the_hub(server, modelscope, chats, tmp_path):
    flags = recipe_flags("acme/tinny", chats, tmp_path / "out", "--hub", "modelscope")
    assert "ModelScope has no such model. Check the spelling, or try --hub huggingface" in refusal(
        RECIPE / "train.py", *flags
    )
    assert server.asked == []


def test_one_of_many_downloads_and_goes_on_after_a_break(modelscope, monkeypatch):
    monkeypatch.setattr(hubs, "wanted", "modelscope")
    weights = modelscope.repositories["acme/tiny"]["model.safetensors"] = random.Random(0).randbytes(2**23)
    modelscope.breaks = 1
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(hub.fetch, ["acme/tiny"] * 3))
    assert Path(folder, "model.safetensors").read_bytes() == weights
    first, again = (start for file, start in modelscope.asked if file == "model.safetensors")
    assert 0 == first < again <= len(weights) // 2


def test_a_data_set_from_modelscope_works_offline_later(modelscope, blocked, monkeypatch):
    modelscope.repositories["acme/faq"] = {"README.md": b"# FAQ", "train.csv": b"question,answer\nPad 7,007\n"}
    (path,) = sources.find(["acme/faq"])
    assert read(path)[0] == [chat("Pad 7", "007")]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sources.find(["acme/faq"]) == [path]


def test_half_of_a_models_small_files_are_not_taken_for_all(modelscope, monkeypatch):
    monkeypatch.setattr(hubs, "wanted", "modelscope")
    modelscope.withheld = ["generation_config.json"]
    with pytest.raises(UserError, match="MODELSCOPE_API_TOKEN"):
        hub.fetch("acme/tiny")
    modelscope.withheld = []
    assert Path(hub.fetch("acme/tiny"), "generation_config.json").is_file()


@pytest.mark.parametrize("name", list(hubs.HUBS))
def test_half_of_a_data_set_is_not_taken_for_all(name, server, modelscope, monkeypatch):
    monkeypatch.setattr(hubs, "wanted", name)
    server.repositories["acme/faq"] = modelscope.repositories["acme/faq"] = {"train-0.csv": b"0", "train-1.csv": b"1"}
    sources.find(["acme/faq"])[1].unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="could not be downloaded"):
        sources.find(["acme/faq"])


@pytest.mark.parametrize("status", [401, 403, 429])
def test_a_cached_data_set_comes_before_the_other_hubs(status, server, modelscope, capsys):
    server.repositories["acme/faq"], modelscope.repositories["acme/faq"] = {"train.csv": b"1"}, {"train.csv": b"2"}
    first = sources.find(["acme/faq"])
    server.refusal = status, {}
    assert (sources.find(["acme/faq"]), modelscope.asked) == (first, [])
    assert "acme/faq comes from the cache" in capsys.readouterr().err


def test_a_data_set_that_changed_on_modelscope_is_fetched_again(modelscope, monkeypatch):
    monkeypatch.setattr(hubs, "wanted", "modelscope")
    for content in (b"old", b"new"):
        modelscope.repositories["acme/faq"] = {"train.csv": content}
        assert sources.find(["acme/faq"])[0].read_bytes() == content


def test_a_gated_model_is_not_sought_on_the_other_hub(server, modelscope):
    server.refusal = 403, {"X-Error-Code": "GatedRepo"}
    with pytest.raises(UserError, match=r"is gated.*HF_TOKEN"):
        hub.fetch("acme/tiny")
    assert modelscope.asked == []


@pytest.mark.parametrize("find", [hub.fetch, lambda name: sources.find([name])])
def test_an_id_that_no_hub_allows(find, server):
    with pytest.raises(UserError, match="Check the spelling"):
        find("acme/a--b")
