"""The card decides: whole runs on the simulated NPU, whose clock a planted fault can slow."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.devices import choices
from ascend_recipes.devices.selfcheck import Check
from common.training import task_queue
from tests.devices.test_npu import FLAGS
from tests.helpers import ascend, results, support
from tests.helpers.reference import assert_close

pytestmark = pytest.mark.simulated_npu


@pytest.fixture
def run(model_folder, chats, tmp_path):
    """Trains into one folder on one machine, and returns what was said and the summary."""
    env = ascend.machine(tmp_path, cards=2) | ascend.warm_simulator()

    def train(*flags, out="out", faults="", **more):
        argv = support.recipe_flags(model_folder, chats, tmp_path / out, *FLAGS, *flags)
        argv.remove("--use_cpu")
        ended = support.launch(argv, **env | {"SIMULATED_NPU_FAULTS": faults} | more)
        assert ended.returncode == 0, ended.stderr
        return ended.stderr, results.read(tmp_path / out / "summary.json")

    return train


@pytest.mark.slow
def test_what_is_slow_on_one_card_is_off_on_all(run):
    flags = ["--optim", "adamw_torch_fused", "--dtype", "bf16", "--learning_rate", 1e-3]
    said, summary = run(*flags, faults="npu_rms_norm=slow@1,fused_adamw=slow@1", NPROC="2")
    assert summary["fast_paths"] == support.PORTABLE + [name for name in ascend.FUSED if name != "npu_rms_norm"]
    for name in ("npu_rms_norm", "fused_adamw"):
        assert said.count(f"{name} is switched off, because it is slower") == 1


@pytest.mark.slow
def test_timings_are_cached_and_a_resumed_run_keeps_its_choices_bit_for_bit(run, tmp_path):
    flags = ["--lora_dropout", 0.3, "--micro_batch_tokens", 40, "--lr_scheduler_type", "constant"]
    flags += ["--save_strategy", "steps", "--save_steps", 1]
    _, first = run(*flags, "--max_steps", 1, faults="npu_swiglu=slow")
    _, cached = run(*flags, "--max_steps", 2, out="unbroken")
    shutil.rmtree(tmp_path / ".cache/ascend-recipes")
    _, resumed = run(*flags, "--max_steps", 2)
    _, fresh = run(*flags, "--max_steps", 1, out="fresh")
    assert ["npu_swiglu" in one["fast_paths"] for one in (first, cached, resumed, fresh)] == [False, False, False, True]
    assert resumed["forward_only_tokens"] > 0
    assert_close(support.adapter(tmp_path / "out"), support.adapter(tmp_path / "unbroken"), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "verdict"),
    [("", "TASK_QUEUE_ENABLE=2, which is faster"), ("npu_swiglu=exception", "the trial of level 2 failed")],
)
def test_the_task_queues_second_level_is_tried_where_it_can_do_no_harm(faults, verdict, run):
    for out in ("first", "second"):
        said, _ = run("--max_steps", 1, out=out, faults=faults, TASK_QUEUE_ENABLE="")
        assert (verdict in said, "Trying TASK_QUEUE_ENABLE" in said) == (True, out == "first" or bool(faults)), said


def test_a_trial_that_did_not_end_is_shared_by_the_ranks_and_not_kept(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(task_queue, "is_torch_npu_available", lambda: True)
    tried, too_slow = [], ["2"]

    def trial(command, env, timeout, **_):
        level = env[task_queue.VARIABLE]
        tried.append((level, timeout))
        if level in too_slow:
            raise subprocess.TimeoutExpired(command, timeout)
        result = {"loss": 1, "gradient_norm": 2, "fast_paths": [], "milliseconds": 100 / int(level), "peak_bytes": 1}
        Path(command[4]).write_text(json.dumps(result))

    def level_chosen():
        monkeypatch.setenv(task_queue.VARIABLE, "")
        task_queue.choose(ModelSource(str(model_folder)), "bf16", "none")
        return os.environ[task_queue.VARIABLE]

    monkeypatch.setattr(task_queue.subprocess, "run", trial)
    assert (level_chosen(), level_chosen(), tried) == ("", "", [("1", 50), ("2", 50)])
    too_slow.clear()
    monkeypatch.setattr(task_queue, "_STARTED", time.time())  # the next run
    assert (level_chosen(), level_chosen(), len(tried)) == ("2", "2", 4)


def test_a_timing_on_a_full_card_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda _: "card", raising=False)
    monkeypatch.setattr(choices, "milliseconds", mock.Mock(side_effect=[RuntimeError("out of memory"), 2, 1, 2]))
    benchmark, cpu = Check(torch.neg, torch.neg, [(1,)]), torch.device("cpu")
    runs = [choices.OperatorChoices().is_faster("operator", benchmark, cpu, torch.float32) for _ in range(3)]
    assert runs == [False, True, True]


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        ({}, ""),
        ({"loss": float("nan")}, "other results"),
        ({"gradient_norm": 2.1}, "other results"),
        ({"fast_paths": []}, "other results"),
        ({"milliseconds": 99}, "no faster"),
        ({"peak_bytes": 110}, "more memory"),
    ],
)
def test_the_second_level_must_be_right_faster_and_no_larger(change, objection):
    usual = {"loss": 1, "gradient_norm": 2, "fast_paths": ["packing"], "milliseconds": 100, "peak_bytes": 100}
    found = task_queue._objection(usual, usual | {"milliseconds": 90} | change)
    assert (objection in found, bool(found)) == (True, bool(objection))
