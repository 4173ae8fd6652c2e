"""Where LoRA goes. Given a bare `up_proj` or `all-linear`, PEFT would add the routed experts and the router itself."""

import torch
from transformers import PreTrainedModel

from ascend_recipes.base.fetching.adapter_config import ROUTED_EXPERTS
from ascend_recipes.fast import model_parts
from common.recipe import Parser, UserError


def add_flag(parser: Parser) -> None:
    parser.add_argument("--lora_routed_experts", action="store_true", help="put LoRA on every routed expert too")


def choose(
    model: PreTrainedModel, wanted: str | list[str], routed_too: bool, dropout: float
) -> tuple[list[str], list[str]]:
    """Return the linear layers and the stacked weights that `--lora_targets` means, each as `parent.name`."""
    linear = {
        ".".join(name.split(".")[-2:])
        for name, module in model_parts.of(model).layers.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    chosen = set(ROUTED_EXPERTS if routed_too else ())
    for word in [wanted] if isinstance(wanted, str) else wanted:
        if word == "auto":
            chosen |= {name for name in linear if name.startswith(("self_attn.", "shared_experts."))}
        elif word == "all-linear":
            chosen |= linear
        elif found := {name for name in linear if word in (name, *name.split("."))} or {word} & {*ROUTED_EXPERTS}:
            chosen |= found
        else:
            raise UserError(
                f"--lora_targets: this model's layers have no {word}. They have {', '.join(sorted(linear))}; either "
                "half of a name will do. For the routed experts, add --lora_routed_experts."
            )
    routed = [name for name in ROUTED_EXPERTS if name in chosen]
    if routed and dropout:
        raise UserError("PEFT has no dropout for LoRA on routed experts. Leave out --lora_dropout.")
    return sorted(chosen & linear), routed
