"""A few steps of each objective, by the recipes themselves, on a tiny model. Nothing is downloaded."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ascend_recipes.base.host import free_port
from common import FOLDER, HOME

from _diagnosing import processes
from _diagnosing.machine import Finding

_LORA, _DPO, _GRPO = "qwen2.5-7b-lora", "qwen2.5-7b-dpo", "qwen2.5-1.5b-grpo"
# Each step has all eight rows, on any number of cards, so the loss must fall.
_FLAGS = "--model model --max_steps 4 --learning_rate 1e-3 --lr_scheduler_type constant --eval_fraction 0"
_FLAGS += " --warmup_steps 0 --save_steps 4 --report_to none --disable_tqdm true"
_FROM_THE_SUMMARY = "device_name dtype world_size fast_paths skipped_steps tokens_per_second peak_memory_bytes"


@dataclass(frozen=True)
class Case:
    name: str
    recipe: str
    flags: str
    needs: str = "peft"  # a package
    cards: int = 1


CASES = (
    Case("LoRA", _LORA, "--data answers.jsonl"),
    Case("QLoRA", _LORA, "--data answers.jsonl --quantize nf4", "bitsandbytes"),
    *(Case(name, _DPO, f"--data pairs.jsonl --method {name}") for name in ("DPO", "SimPO", "ORPO")),
    Case("KTO", _DPO, "--data ratings.jsonl"),
    Case("GRPO", _GRPO, "--data answers.jsonl --reward chrf --num_generations 4 --max_new_tokens 8 --beta 0.1"),
    Case("LoRA on two cards", _LORA, "--data answers.jsonl", cards=2),
    Case("full tuning on two cards", "qwen2-7b-full", "--data answers.jsonl --deepspeed zero3", "deepspeed", cards=2),
)


def examine(cards: int) -> Iterator[Finding]:
    """Yield a finding for each case that a machine with this many cards can run."""
    with tempfile.TemporaryDirectory(prefix="doctor-") as folder:
        ended = processes.run([sys.executable, str(Path(__file__).with_name("tiny.py")), folder])
        if ended.status != 0:
            yield ended.as_a_fault("tiny model")
            return
        for number, case in enumerate(CASES):
            if case.cards <= max(cards, 1) and importlib.util.find_spec(case.needs):
                yield _run(case, Path(folder), f"run-{number}")


def _run(case: Case, folder: Path, output: str) -> Finding:
    name, script = f"run of {case.name}", HOME / "recipes" / case.recipe / "train.py"
    launch = ["bash", "-c", 'source "$0" && launch "$@"', str(FOLDER / "env.sh"), str(script)]
    variables = {"PYTHON": sys.executable, **os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder)}
    variables.update(NPROC=str(case.cards), NNODES="1", NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    flags = f"{_FLAGS} {case.flags} --output_dir {output}".split()
    ended = processes.run([*launch, *flags], cwd=folder, env=variables)
    if ended.status != 0:
        return ended.as_a_fault(name)

    summary = json.loads((folder / output / "summary.json").read_bytes())
    steps = [json.loads(line) for line in (folder / output / "metrics.jsonl").read_bytes().splitlines()]
    losses, norms = ([step[key] for step in steps] for key in ("loss", "grad_norm"))
    facts = {key: summary.get(key) for key in _FROM_THE_SUMMARY.split()}
    facts.update(losses=losses, gradient_norms=norms, log=ended.log[-4000:])
    if not any(norms):
        return Finding(name, "fault", "No step had a finite gradient above zero.", "Send us this report.", facts)
    known = [loss for loss in losses if loss is not None]  # under fp16, a step may overflow
    detail = f"loss {known[0]:.4f}, then {known[-1]:.4f}"
    if case.recipe != _GRPO and known[-1] >= known[0]:  # GRPO's loss stays near zero
        return Finding(
            name, "fault", detail, "The loss should fall. Train with --plain, and send us this report.", facts
        )
    return Finding(name, "ok", detail, "", facts)
