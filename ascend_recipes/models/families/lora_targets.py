"""Where LoRA goes. Given a bare `up_proj` or `all-linear`, PEFT would add the routed experts and the router itself."""

import re
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import adapter_config
from ascend_recipes.base.fetching.adapter_config import ROUTED_EXPERTS
from ascend_recipes.fast import model_parts
from ascend_recipes.models.families.known import family_of

AUTO, ALL = "auto", "all-linear"
_ROUTERS = ("gate", "router", "shared_expert_gate")
_OF_AN_EXPERT = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "experts")


@dataclass(frozen=True)
class LoraTargets:
    """What a `LoraConfig` takes as `target_modules`, and as `target_parameters`."""

    layers: str | list[str]
    experts: list[str] | None = None

    @classmethod
    def as_recorded(cls, names: str | list[str]) -> "LoraTargets":
        """Return the targets that a stopped run gave PEFT."""
        if isinstance(names, str):
            return cls(names)
        experts = [name for name in ROUTED_EXPERTS if name in names]
        return cls([name for name in names if name not in experts], experts or None)


def choose(model: PreTrainedModel, wanted: str | list[str], routed_too: bool) -> LoraTargets:
    """Return what `--lora_targets` and `--lora_routed_experts` mean for this model."""
    if not any(".experts." in name and weight.dim() == 3 for name, weight in model.named_parameters()):
        if routed_too:
            raise UserError("--lora_routed_experts is for a mixture of experts, and this model is dense. Leave it out.")
        return LoraTargets(ALL if wanted == AUTO else wanted)
    if isinstance(wanted, str) and wanted not in (AUTO, ALL):  # a pattern, from a script or from --adapter
        return LoraTargets(wanted, list(ROUTED_EXPERTS) if routed_too else None)
    linear, chosen = _linear_layers(model), set(ROUTED_EXPERTS if routed_too else ())
    blocks = family_of(model.config).lora_blocks
    for word in [wanted] if isinstance(wanted, str) else wanted:
        if word in (AUTO, ALL):
            chosen |= {name for name in linear if word == ALL or not blocks or name.partition(".")[0] in blocks}
        elif word in (*ROUTED_EXPERTS, *adapter_config.VOCABULARY_MATRICES):
            chosen.add(word)
        elif found := {name for name in linear if word in (name, *name.split("."))}:
            chosen |= found
        elif not (routed_too and word in _OF_AN_EXPERT):
            routed = " For the routed experts, add --lora_routed_experts." if word in _OF_AN_EXPERT else ""
            raise UserError(
                f"--lora_targets: this model's layers have no {word}. They have {', '.join(sorted(linear))}; either "
                f"half of a name will do.{routed}"
            )
    return LoraTargets.as_recorded(sorted(chosen))


def in_the_text_model(model: PreTrainedModel, targets: LoraTargets) -> LoraTargets:
    """Return the same targets as a pattern. By their names alone, PEFT would find layers in a vision tower too."""
    if isinstance(targets.layers, str) and targets.layers != ALL:
        return targets
    known = _linear_layers(model)
    names = sorted(known) if targets.layers == ALL else targets.layers
    if unknown := [name for name in names if not any(f".{one}".endswith(f".{name}") for one in known)]:
        raise UserError(
            f"--lora_targets: the text model's layers have no {unknown[0]}. They have {', '.join(sorted(known))}."
        )
    layers = rf"model\.(language_model\.|text_model\.)?layers\.\d+\.(.+\.)?({'|'.join(map(re.escape, names))})"
    return LoraTargets(layers, targets.experts)


def _linear_layers(model: PreTrainedModel) -> set[str]:
    """Return the decoder's linear layers but the routers, each as `parent.name`."""
    modules = model_parts.of(model).layers.named_modules()
    paths = (name.split(".") for name, module in modules if isinstance(module, torch.nn.Linear))
    return {".".join(path[-2:]) for path in paths if path[-1] not in _ROUTERS}
