"""On one machine, nothing listens beyond the loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.devices import rendezvous
from tests.helpers import warm
from tests.helpers.support import ROOT

PROGRAM = ROOT / "tests/programs/listening.py"
ONLY_THE_LOOPBACK = {"addresses": ["127.0.0.1"], "has_the_store": True, "hccl": "lo"}


def users_variables(**more):
    ours = ("MASTER_", "GLOO_", "HCCL_", "NCCL_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | more


@pytest.mark.slow
@pytest.mark.lowest_torch
def test_two_ranks_and_their_launcher(tmp_path):
    env = users_variables(PYTHON=sys.executable, NPROC="2", MASTER_ADDR="localhost")
    shell = 'source common/env.sh && export LAUNCHER=$$ && launch "$@"'
    subprocess.run(["bash", "-c", shell, "-", PROGRAM, tmp_path], env=env, cwd=ROOT, check=True, timeout=120)
    for rank in "01":
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {"ranks": 2, **ONLY_THE_LOOPBACK}


@pytest.mark.slow
def test_deepspeed_without_a_launcher(tmp_path):
    command = [warm.variables()["PYTHON"], PROGRAM, tmp_path, "deepspeed"]
    subprocess.run(command, env=users_variables(), check=True, timeout=120)
    assert json.loads((tmp_path / "0.json").read_text()) == {"ranks": 1, **ONLY_THE_LOOPBACK}


def test_a_port_that_is_taken_names_the_way_out(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Unset MASTER_PORT"):
        rendezvous.listen_on_the_loopback(taken.getsockname()[1])
