"""Timing a fast operator on the user's card, so that it is used only if it beats the plain one there."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.devices import collectives
from ascend_recipes.devices.selfcheck import Check

FORMAT_VERSION = 1  # of a run's choices.json
_CACHE_VERSION = 2  # version 1 kept failures too
FILE = "choices.json"
MOST_TOKENS = 2048  # in a timing. With more, the cost of launching a kernel no longer shows
_REPEATS = 3
_FAILED = 1e6  # the milliseconds that stand for an operator that raises


@dataclass
class OperatorChoices:
    """Which operators one run has found faster. All ranks must call `is_faster` for the same ones, in one order."""

    tokens: int = MOST_TOKENS  # of a forward pass
    made: dict[str, bool] = field(default_factory=dict)  # by the operator's name
    takes_all: bool = False  # every operator counts as faster, untimed: a run of release 0.1 began that way

    @classmethod
    def of_run(cls, folder: Path, tokens: int) -> "OperatorChoices":
        """Return the choices of the run in `folder`, which a resumed run must keep to, or else none yet."""
        tokens = min(MOST_TOKENS, max(8, 2 ** (tokens - 1).bit_length()))  # rounded, so that the cache serves again
        if not any(folder.glob("checkpoint-*")):
            return cls(tokens)
        try:
            recorded = json.loads((folder / FILE).read_bytes())
            if recorded["format_version"] > FORMAT_VERSION:
                raise UserError(f"{folder} was written by a newer Ascend Recipes. Upgrade.")
            return cls(tokens, dict(recorded["faster"]))
        except FileNotFoundError:
            return cls(tokens, takes_all=True)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder / FILE} is damaged ({first_line(error)}). Delete it, and run again.") from None

    def write(self, folder: Path) -> None:
        if self.made:
            partial = folder / "choices.tmp"
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "faster": self.made}, indent=2) + "\n")
            partial.replace(folder / FILE)

    def is_faster(self, name: str, benchmark: Check, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the fast way takes no longer than the plain one, forward and backward, summed over all ranks."""
        if name not in self.made and self.takes_all:
            self.made[name] = True
        if name not in self.made:
            fast, plain = _cached_timings(name, benchmark, device, dtype)
            self.made[name] = collectives.total(round(1000 * (plain - fast)), device=device) >= 0
        return self.made[name]


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the shortest of a few runs of `work` on a card, after one that warms up."""
    backend, times = torch.get_device_module(device), []
    for _ in range(1 + _REPEATS):
        start, end = backend.Event(enable_timing=True), backend.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        backend.synchronize()
        times.append(start.elapsed_time(end))
    return min(times[1:])


def _time_both(benchmark: Check, device: torch.device, dtype: torch.dtype) -> list[float]:
    """Return the milliseconds of the fast function and of the plain one."""

    def timed(function: Callable[..., torch.Tensor]) -> float:
        def forward_and_backward() -> None:
            result = function(*inputs)
            if benchmark.differentiable:
                torch.autograd.grad(result, inputs, result.detach())

        try:
            inputs = [torch.full(shape, 0.01, dtype=dtype, device=device) for shape in benchmark.shapes]
            for tensor in inputs:
                tensor.requires_grad_(benchmark.differentiable)
            return milliseconds(forward_and_backward, device)
        except RuntimeError:  # such as plain attention that does not fit the card, or a card that another job fills
            return _FAILED

    return [timed(benchmark.fast), timed(benchmark.plain)]


def _cached_timings(name: str, benchmark: Check, device: torch.device, dtype: torch.dtype) -> list[float]:
    """Return both timings from the cache, or else measure them. A failure is not cached, since its cause may pass."""
    card = torch.get_device_module(device).get_device_name(device.index)
    path = _cache_file([name, benchmark.shapes, str(dtype), card])
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    timings = _time_both(benchmark, device, dtype)
    if _FAILED not in timings:
        with contextlib.suppress(OSError):  # without a cache, the next run measures again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(timings))
    return timings


def _cache_file(conditions: list[Any]) -> Path:
    """Return the file for what is measured under these conditions, with the software that is installed."""
    software = [
        torch.__version__,
        getattr(sys.modules.get("torch_npu"), "__version__", ""),
        os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/")),  # its link leads to one version of CANN
        os.environ.get("TASK_QUEUE_ENABLE"),
    ]
    key = hashlib.sha256(json.dumps([_CACHE_VERSION, conditions, software]).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ascend-recipes", f"{key[:32]}.json")
