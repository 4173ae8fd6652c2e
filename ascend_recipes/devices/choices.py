"""Letting the card decide: a fused operator or a variant is used only if it is faster there than the plain way."""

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
MOST_TOKENS = 2048  # of a timing; past it, the launches no longer count
_REPEATS = 3
_NEVER = 1e6  # milliseconds, for what raises


@dataclass
class OperatorChoices:
    """What one run has timed and decided. All ranks must ask the same questions, in the same order."""

    tokens: int = MOST_TOKENS  # of a forward pass
    made: dict[str, bool] = field(default_factory=dict)
    takes_all: bool = False  # without timing, as release 0.1 did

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
            conditions = [
                name,
                benchmark.shapes,
                str(dtype),
                torch.get_device_module(device).get_device_name(device.index),
            ]
            fast, plain = cached(
                conditions, lambda: _time_both(benchmark, device, dtype), lambda both: _NEVER not in both
            )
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
            return _NEVER

    return [timed(benchmark.fast), timed(benchmark.plain)]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ascend-recipes")


def cached(conditions: list[Any], measure: Callable[[], Any], is_finished: Callable[[Any], bool]) -> Any:
    """Return what `measure` gave earlier under these conditions and with this software, or else measure.

    Only a result that `is_finished` is kept, since what made a measurement fail may have passed by the next run.
    """
    software = [
        torch.__version__,
        getattr(sys.modules.get("torch_npu"), "__version__", ""),
        os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/")),  # its link leads to one version of CANN
        os.environ.get("TASK_QUEUE_ENABLE"),
    ]
    key = hashlib.sha256(json.dumps([_CACHE_VERSION, conditions, software]).encode()).hexdigest()
    path = cache_folder() / f"{key[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    result = measure()
    if is_finished(result):
        with contextlib.suppress(OSError):  # without a cache, the next run measures again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result))
    return result
