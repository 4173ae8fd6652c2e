"""The card decides: whole runs on the simulated NPU, whose clock a planted fault can slow."""

import shutil
from unittest import mock

import pytest
import torch

from ascend_recipes.devices import choices
from ascend_recipes.devices.selfcheck import Check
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


def test_a_timing_on_a_full_card_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda _: "card", raising=False)
    monkeypatch.setattr(choices, "milliseconds", mock.Mock(side_effect=[RuntimeError("out of memory"), 2, 1, 2]))
    benchmark, cpu = Check(torch.neg, torch.neg, [(1,)]), torch.device("cpu")
    runs = [choices.OperatorChoices().is_faster("operator", benchmark, cpu, torch.float32) for _ in range(3)]
    assert runs == [False, True, True]
