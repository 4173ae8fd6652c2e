"""Seeing an overflow on a chip where it gives fp16's largest number, and not infinity."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

LARGEST = torch.finfo(torch.float16).max


@functools.cache
def _can_overflow(operator: Any) -> bool:
    """Whether the operator makes new numbers. Fills and views don't, and a mask holds the lowest one on purpose."""
    return bool(re.search(r"mm|matmul|linear|mul|add|sub|sum|div|exp$|copy|cast|dropout|backward|npu", operator.name()))


class Watch(TorchDispatchMode):
    """Keeps the largest magnitude of the fp16 results inside its block, on the card."""

    def __init__(self) -> None:
        super().__init__()
        self._extremes: list[Tensor] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operator(*args, **kwargs or {})
        if not _can_overflow(operator):
            return results
        for result in results if isinstance(results, tuple) else [results]:
            if isinstance(result, Tensor) and result.dtype == torch.float16 and result.numel() and not result.is_cpu:
                # With four axes it may be stock attention's scores, to which a mask was added.
                self._extremes += [result.amax(), result.amin()] if result.dim() < 4 else [result.amax()]
        if len(self._extremes) > 256:
            self._extremes = [self.take()]
        return results

    def take(self) -> Tensor:
        """Return the largest magnitude since the last call."""
        extremes, self._extremes = self._extremes, []
        return torch.stack(extremes).abs().amax()


def watch_each_pass(model: torch.nn.Module, on_overflow: Callable[[], None]) -> None:
    """From now on, call `on_overflow` after each forward pass of the model in which a number has overflowed."""
    forward = model.forward

    @functools.wraps(forward)  # `generate` reads its signature
    def watched(*args: Any, **kwargs: Any) -> Any:
        with Watch() as watch:
            output = forward(*args, **kwargs)
        if not watch.take() < LARGEST:
            on_overflow()
        return output

    model.forward = watched
