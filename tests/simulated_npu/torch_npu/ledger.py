"""Counts of what ran, by optimizer step. A line holds `step`, `kind`, `what`, `caller` and `count`.

kind: `aten` (an operator that needs a kernel), `fused`, `host read`, `ai cpu`, `collective`, `card` (a setting), or
`memory` (the card that an operator ran on).
"""

import atexit
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_VARIABLE = "SIMULATED_NPU_LEDGER"
_NOT_CALLERS = (str(Path(__file__).parent) + os.sep, str(Path(torch.__file__).parent) + os.sep)
_counts = Counter()
_step = 0


def note(kind, what):
    if _VARIABLE in os.environ:
        _counts[_step, kind, what, "" if kind in ("aten", "memory") else _caller()] += 1


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_code.co_name}"


def _next_step(*_):
    global _step
    _step += "fast/cards/npu.py:" not in _caller()  # the updates that check and time AdamW are no steps of the run


def _write():
    names = ("step", "kind", "what", "caller")
    lines = [json.dumps({**dict(zip(names, key, strict=True)), "count": count}) for key, count in _counts.items()]
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", 0)  # a card's process in `predict.py` has no RANK
    Path(os.environ[_VARIABLE], f"{rank}.jsonl").write_text("\n".join(lines))


register_optimizer_step_post_hook(_next_step)
atexit.register(lambda: _counts and _write())
