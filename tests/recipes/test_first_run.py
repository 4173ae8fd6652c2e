"""A new user's first run: real data, weights through a mirror that has no Xet, and no variable of ours set."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.host import free_port
from tests.helpers import ascend, tiny
from tests.helpers.support import PORTABLE, RECIPE, SHARED, needs_shared, read_jsonl
from tests.recipes.test_real_model import MODEL
from tests.stand_ins.hub_servers import HuggingFaceMirror, files_of, serving, users_environment

pytestmark = [pytest.mark.slow, needs_shared]
DATA = SHARED / "data/gsm8k_train_1000.jsonl"


def first_run(name, model_folder, home, *flags, **variables):
    flags = ["--model", name, "--data", DATA, "--output_dir", home / "out", "--max_steps", 3, *flags]
    with serving(HuggingFaceMirror, {name: files_of(model_folder)}) as mirror:
        env = users_environment(home, HF_ENDPOINT=mirror.address, PYTHON=sys.executable) | variables
        command = ["bash", RECIPE / "run.sh", *map(str, flags)]
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, check=False)
    assert ended.returncode == 0, ended.stderr
    assert mirror.asked.count(f"/storage/{name}/model.safetensors") == 1
    summary = json.loads((home / "out/summary.json").read_text())
    assert summary["eval_loss_after"] < summary["eval_loss_before"]
    return summary, ended.stderr


def test_on_the_cpu_with_real_weights(tmp_path):
    flags = ["--use_cpu", "--eval_fraction", 0.004, "--learning_rate", 1e-3, "--gradient_accumulation_steps", 2]
    flags += ["--eval_steps", 3]
    summary, _ = first_run(MODEL, Path(model_files.fetch(MODEL)), tmp_path, *flags, OMP_NUM_THREADS="1")
    assert summary["fast_paths"] == PORTABLE


@pytest.mark.simulated_npu
def test_on_two_910b4_of_a_notebook_that_has_four(tmp_path):
    table = tmp_path / "hccl.json"
    table.write_text(json.dumps({"server_list": [{"device": [{"rank_id": str(rank)} for rank in range(4)]}]}))
    machine = ascend.machine(tmp_path, cards=4, chip="Ascend910B4") | {"RANK_TABLE_FILE": str(table)}
    machine |= {"NPROC": "2", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    flags = ["--eval_fraction", 0.01, "--learning_rate", 1e-3]
    summary, said = first_run("acme/tiny", tiny.save_model(tmp_path / "model"), tmp_path, *flags, **machine)
    assert (summary["device"], summary["world_size"], summary["dtype"]) == ("npu", 2, "bf16")
    assert summary["fast_paths"] == [*PORTABLE, *ascend.FUSED, "fused_adamw"]
    assert (said.count("RANK_TABLE_FILE is ignored"), "switched off" in said) == (1, False)
    for rank in (0, 1):
        ledger = read_jsonl(tmp_path / f"ledger/{rank}.jsonl")
        assert {line["what"] for line in ledger if line["kind"] == "memory"} == {f"npu:{rank}"}
