"""Choosing torch-npu's `TASK_QUEUE_ENABLE`, by a trial on the user's card.

Level 2 takes work off the host's main thread, but an operator that fails there stops the card's queue for good. And a
process keeps the level with which it first uses the card. So each level is tried in a process of its own: this module.
"""

import contextlib
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import is_torch_npu_available

import common
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.data.batches.packing import Sequence
from ascend_recipes.devices import choices, hardware, quantize
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.selfcheck import first_fault, why_not_offered
from ascend_recipes.fast import fast_path
from ascend_recipes.fast.cards import npu
from ascend_recipes.fast.families import WITH_LEAN_LAYER
from ascend_recipes.fast.walk import Walk
from common.training.steps import TreeSteps

VARIABLE = "TASK_QUEUE_ENABLE"
_SECONDS = 50  # for each trial
_STARTED = time.time()
_LEAST_GAIN = 1.02
_MOST_MEMORY = 1.05  # of level 1's; the plan has no room for more


def choose(model: ModelSource, precision: str, quantization: str) -> None:
    """Set the level to 2 if that is right and faster for this model, unless the user has set it.

    Call it before the card is first used. The ranks of a machine share one trial, which is cached if it ends.
    """
    if os.environ.get(VARIABLE) or os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1" or not is_torch_npu_available():
        return
    try:
        folder = model.folder()
        config = json.loads((folder / "config.json").read_bytes())
        if config["model_type"] not in WITH_LEAN_LAYER:
            return
        choices.cache_folder().mkdir(parents=True, exist_ok=True)
    except (UserError, OSError, ValueError, KeyError, TypeError):  # a later stage says what is wrong with the model
        return
    conditions = [VARIABLE, socket.gethostname(), config, precision, quantization, os.environ.get("SKIP_OPERATORS")]
    arguments = [str(folder), precision, quantization]
    with FileLock(choices.cache_folder() / "task-queue.lock"):
        objection = _objection(*choices.cached(conditions, lambda: _trials_unless_just_failed(arguments), all))
    if not objection:
        os.environ[VARIABLE] = "2"
    say(f"{VARIABLE} stays at 1, because {objection}." if objection else f"{VARIABLE}=2, which is faster on this card.")


def _objection(usual: dict[str, Any] | None, pipelined: dict[str, Any] | None) -> str:
    """Return why level 2 is not to be used, from the results of both trials, or nothing."""
    if not usual or not pipelined:
        return (
            f"the trial of level {2 if usual else 1} failed or took too long. Each run tries again, unless you set it"
        )
    agrees = all(math.isclose(usual[name], pipelined[name], rel_tol=0.01) for name in ("loss", "gradient_norm"))
    if not agrees or usual["fast_paths"] != pipelined["fast_paths"]:
        return "level 2 gave other results"
    if pipelined["milliseconds"] * _LEAST_GAIN > usual["milliseconds"]:
        return "level 2 is no faster on this card"
    return "level 2 takes more memory" if pipelined["peak_bytes"] > _MOST_MEMORY * usual["peak_bytes"] else ""


def _trials_unless_just_failed(arguments: list[str]) -> list[dict[str, Any] | None]:
    """Return the results of both levels' trials. After a failure, the ranks that waited for it don't each try again."""
    note = choices.cache_folder() / f"task-queue-{socket.gethostname()}.failed"
    with contextlib.suppress(OSError, ValueError):
        failed_at, results = json.loads(note.read_bytes())
        if _STARTED < failed_at <= time.time():
            return results
    say(f"Trying {VARIABLE}=2 on this card. That takes up to {2 * _SECONDS} seconds.")
    usual = _trial_in_a_process("1", arguments)
    results = [usual, _trial_in_a_process("2", arguments) if usual else None]
    if not all(results):
        with contextlib.suppress(OSError):
            note.write_text(json.dumps([time.time(), results]))
    return results


def _trial_in_a_process(level: str, arguments: list[str]) -> dict[str, Any] | None:
    """Return the result of one level's trial, or None if that fails or takes too long."""
    paths = [str(Path(common.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {VARIABLE: level, "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, "-P", "-m", __name__, result.name, *arguments]
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            subprocess.run(command, env=env, timeout=_SECONDS, check=True, **silent)
        except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
            return None
        return json.loads(Path(result.name).read_bytes())


def _trial(folder: str, precision: str, quantization: str) -> dict[str, Any]:
    """Run every self-check, and then time a LoRA step on two layers of the model's shape, with random weights."""
    device = hardware.choose_device(precision).with_choices(OperatorChoices(takes_all=True))
    quantize.choose_kernels(quantization, device.own, device.dtype)
    if not why_not_offered("fused_adamw", device.own):
        first_fault("fused_adamw", [npu.FUSED_ADAMW], device.own, torch.float32)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.num_hidden_layers = min(2, config.num_hidden_layers)
    torch.manual_seed(0)
    with device.own:
        model = AutoModelForCausalLM.from_config(config, dtype=device.dtype, trust_remote_code=False)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05)).train()
    length = choices.MOST_TOKENS // 8
    rows = [array("i", row) for row in torch.randint(config.vocab_size, (8, length)).tolist()]
    fast = fast_path.enable(model, length, device=device)
    walk = Walk.of(TreeSteps(fast, choices.MOST_TOKENS)([[Sequence(row, row)] for row in rows])).on(device.own)
    losses = []

    def step() -> None:
        model.zero_grad()
        with torch.autocast("npu", device.dtype, enabled=device.precision != "fp32"):
            losses.append(model(**walk.passes[0].inputs).loss)
        losses[-1].backward()

    backend = torch.get_device_module("npu")
    backend.reset_peak_memory_stats()
    time_of_a_step = choices.milliseconds(step, device.own)
    norms = [weight.grad.norm() for weight in model.parameters() if weight.grad is not None]
    return {
        "fast_paths": fast.names,
        "loss": losses[-1].item(),
        "gradient_norm": torch.stack(norms).norm().item(),
        "milliseconds": time_of_a_step,
        "peak_bytes": backend.max_memory_reserved(),
    }


if __name__ == "__main__":
    result_file, *trial_arguments = sys.argv[1:]
    Path(result_file).write_text(json.dumps(_trial(*trial_arguments)))
