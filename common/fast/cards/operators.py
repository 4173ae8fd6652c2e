"""A device's fused operator, which goes into a model only if it is right there, and faster than plain PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from common.base.console import say
from common.devices.choices import Choices
from common.devices.selfcheck import Check, proves_itself, why_not_offered

TOKENS = 77  # in a check; odd, so that no tile of a kernel divides it


@dataclass(frozen=True)
class Operator:
    checks: Callable[[PreTrainedModel], list[Check]]  # at the model's own sizes; none if it has no use for it
    install: Callable[[PreTrainedModel], None]
    # For that many tokens: the operator, and what would run in its place. Without it, being right is enough.
    race: Callable[[PreTrainedModel, int], Check] | None = None


def install_checked(
    model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    operators: Mapping[str, Operator],
    choices: Choices | None = None,
) -> tuple[str, ...]:
    """Install each operator that passes its checks on every rank, and return their names. All ranks must call this.

    With `choices`, an operator must also win its race.
    """
    installed = []
    for name, operator in operators.items():
        checks = operator.checks(model)
        if not checks:
            continue
        if reason := why_not_offered(name, device):
            say(f"{name} is switched off, because {reason}. Plain PyTorch takes its place.")
            continue
        if not proves_itself(name, checks, device, dtype):
            continue
        race = operator.race(model, choices.tokens) if choices and operator.race else None
        if choices and race and not choices.is_faster(name, race, device, dtype):
            say(f"{name} is switched off, because it is slower on this card. Plain PyTorch takes its place.")
            continue
        operator.install(model)
        installed.append(name)
    return tuple(installed)
