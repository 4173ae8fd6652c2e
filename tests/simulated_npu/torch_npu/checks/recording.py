"""The recording of each operator that reaches the card, with its arguments' shapes and types and who called it.

Each process adds a file to the folder SIMULATED_NPU_RECORD. A line holds `operator`, `arguments`, `chip`, `cann`,
`caller` and `unread`, and stands for all calls that are the same in those. While it is on, an unread operator does not
stop the product. `tests/listings/npu_operators.py` sums the files up.
"""

import json
import os
import sys
from pathlib import Path

import torch

from .. import chip

_VARIABLE = "SIMULATED_NPU_RECORD"
_SIMULATOR = str(Path(__file__).parents[1]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_CALLERS_IN_TORCH = tuple(_TORCH + part for part in ("optim", "amp", "nn/utils", "nn/parallel", "autograd/graph.py"))
_LONGEST_LIST = 4
_written = set()


def is_on():
    return _VARIABLE in os.environ


def add(name, arguments, is_unread=False):
    """Record a call. It is written at once, since a rank may end without running its exit handlers."""
    described = {key: _described(value) for key, value in arguments.items()}
    machine = {"chip": chip.CHIP.name, "cann": ".".join(map(str, chip.CANN))}
    line = json.dumps({"operator": name, "arguments": described, **machine, "caller": _caller(), "unread": is_unread})
    if line not in _written:
        _written.add(line)
        with Path(os.environ[_VARIABLE], f"{os.getpid()}.jsonl").open("a") as file:
            print(line, file=file)


def _described(value):
    if isinstance(value, torch.Tensor):
        is_expanded = any(length > 1 and not stride for length, stride in zip(value.shape, value.stride(), strict=True))
        layout = "expanded" if is_expanded else "contiguous" if value.is_contiguous() else "strided"
        dtype = str(value.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": list(value.shape), "layout": "on the host" if value.is_cpu else layout}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value[:_LONGEST_LIST]] + ["..."] * (len(value) > _LONGEST_LIST)
    if isinstance(value, float):
        return "float"  # or each learning rate would make a line
    return value if isinstance(value, int | None) else str(value).removeprefix("torch.")


def _caller():
    frame = sys._getframe()
    while frame.f_back:
        file = frame.f_code.co_filename
        if file.startswith(_CALLERS_IN_TORCH) or not file.startswith((_SIMULATOR, _TORCH)):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
