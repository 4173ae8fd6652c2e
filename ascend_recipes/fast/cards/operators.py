"""A device's fused operator, which goes into a model only if it is right there, and faster than plain PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ascend_recipes.base.console import say
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.selfcheck import Check, passes_self_check, why_not_offered

TOKENS = 77  # in a check; odd, so that no tile of a kernel divides it


@dataclass(frozen=True)
class Operator:
    """How to check a fused operator, time it, and put it into a model."""

    checks: Callable[[PreTrainedModel], list[Check]]  # at the model's own sizes; none if it has no use for it
    install: Callable[[PreTrainedModel], None]
    # For that many tokens: the operator, and what would run in its place. Without it, being right is enough.
    benchmark: Callable[[PreTrainedModel, int], Check] | None = None


def install_checked(
    model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    operators: Mapping[str, Operator],
    choices: OperatorChoices | None = None,
) -> tuple[str, ...]:
    """Install each operator that passes its checks on every rank, and return their names. All ranks must call this.

    With `choices`, an operator must also be faster than the plain code in its benchmark.
    """
    installed = []
    for name, operator in operators.items():
        checks = operator.checks(model)
        if not checks:
            continue
        if reason := why_not_offered(name, device):
            say(f"{name} is switched off, because {reason}. Plain PyTorch takes its place.")
            continue
        if not passes_self_check(name, checks, device, dtype):
            continue
        if choices and operator.benchmark:
            benchmark = operator.benchmark(model, choices.tokens)
            if not choices.is_faster(name, benchmark, device, dtype):
                say(f"{name} is switched off, because it is slower on this card. Plain PyTorch takes its place.")
                continue
        operator.install(model)
        installed.append(name)
    return tuple(installed)
