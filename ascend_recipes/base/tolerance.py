"""Checking that a fast operator agrees with the plain one, on torch's tensors or NumPy's arrays."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from ascend_recipes.base.console import say

# Relative error. Rounding stays several times below these; a wrong formula is far above them.
_TOLERANCE = {"fp32": 1e-3, "fp16": 5e-3, "bf16": 3e-2}


def mismatch(got: Sequence[Any], want: Sequence[Any], precision: str, framework: str = "PyTorch") -> str:
    """Return how a fast operator's outputs differ from the plain ones, or "" if they agree.

    `got` and `want` each hold a result and then its gradients, all in fp32 on the host.
    """
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        error = float(((ours - theirs) ** 2).sum() / (theirs**2).sum()) ** 0.5 if ours.shape == theirs.shape else 1.0
        if not error <= _TOLERANCE[precision]:
            how = f"differs from plain {framework}'s by {error:.1%}" if error < math.inf else "is not a number"
            return f"its {'gradient' if number else 'result'} {how}"
    return ""


def is_skipped(name: str) -> bool:
    """Whether the user has switched this operator off."""
    return name in os.environ.get("SKIP_OPERATORS", "").replace(",", " ").split()


def on_every_rank(
    name: str, find_fault: Callable[[], str], total: Callable[[int], int], framework: str = "PyTorch"
) -> bool:
    """Whether an operator passes its check on every rank. If it does not, print why it is switched off.

    `find_fault` returns this rank's fault, or "". `total` sums a number over the ranks.
    """
    fault = "SKIP_OPERATORS names it" if is_skipped(name) else find_fault()
    if failures := total(bool(fault)):
        why = fault or "it failed its check on another card"
        say(f"{name} is switched off, because {why}. Plain {framework} takes its place.")
    return not failures
