"""Who can reach the server that `serve.sh` starts."""

import os
import runpy
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from ascend_recipes.runs.serving import script
from ascend_recipes.runs.serving.chat_settings import ChatSettings
from common.tokenization.encoder import Tokenization
from tests.helpers import serving, support, tiny


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny.model().config.save_pretrained(folder)
    script.write_for_a_model(folder, script.ServedModel("a", Tokenization(tokenizer), ChatSettings(), 1), is_bf16=True)
    return folder


def variables_of_vllm(folder, home, *more, **env):
    support.script(home / "bin/vllm", "env")
    env = {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", "TMPDIR": str(home), **env}
    printed = subprocess.check_output([folder / "serve.sh", *more], env=env, text=True)
    return dict(line.split("=", 1) for line in printed.splitlines())


def test_an_exported_host_does_not_open_the_server(folder):
    given = dict(pairwise(serving.command(folder, HOST="0.0.0.0", PORT="8080")))
    assert (given["--host"], given["--port"], "--middleware" in given) == ("127.0.0.1", "8080", False)
    assert dict(pairwise(serving.command(folder, SERVE_HOST="::1")))["--host"] == "::1"


@pytest.mark.parametrize(
    ("words", "env"),
    [
        ([], {"SERVE_HOST": "0.0.0.0"}),
        ([], {"SERVE_HOST": "127.0.0.1.example.test", "VLLM_API_KEY": ""}),
        (["--host", "::"], {}),
        (["--hos=0.0.0.0"], {}),
        (["--host", ""], {}),
    ],
)
def test_an_address_beyond_the_loopback_needs_a_key(words, env, folder, tmp_path):
    refused = serving.start(folder, *words, **env)
    assert (refused.returncode, refused.stdout, "Export it as VLLM_API_KEY" in refused.stderr) == (1, "", True)
    command = serving.command(folder, *words, **env | {"VLLM_API_KEY": "secret", "TMPDIR": str(tmp_path)})
    assert "secret" not in " ".join(command)
    assert dict(pairwise(command))["--middleware"] == "require_key.RequireKey"


def test_the_key_guards_the_paths_that_vllm_leaves_open(folder, tmp_path, monkeypatch):
    env = variables_of_vllm(folder, tmp_path, SERVE_HOST="0.0.0.0", VLLM_API_KEY="secret")
    monkeypatch.setenv("VLLM_API_KEY", env["VLLM_API_KEY"])
    app = Starlette(routes=[Route("/{path:path}", lambda _: PlainTextResponse("answer"))])
    app.add_middleware(runpy.run_path(str(Path(env["PYTHONPATH"], "require_key.py")))["RequireKey"])
    with TestClient(app) as client:
        for path in ("/invocations", "/tokenize", "/metrics", "/v1/models"):
            sent = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer secret"}]
            assert [client.get(path, headers=headers).status_code for headers in sent] == [401, 401, 200]
        assert client.get("/health").status_code == 200


def test_vllms_own_processes_meet_on_the_loopback_unless_it_spans_machines(folder, tmp_path):
    env = variables_of_vllm(folder, tmp_path, NCCL_SOCKET_IFNAME="mine")
    assert (env["VLLM_HOST_IP"], env["HCCL_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"]) == ("127.0.0.1", "lo", "mine")
    assert not {"VLLM_HOST_IP", "HCCL_SOCKET_IFNAME"} & variables_of_vllm(folder, tmp_path, "--nnodes", "2").keys()
