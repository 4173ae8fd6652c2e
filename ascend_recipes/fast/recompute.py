"""Trading time for memory: which layers forget their activations, and compute them again in the backward pass."""

from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ascend_recipes.base.console import UserError, say


def layer_count(model: PreTrainedModel, setting: str, device_type: str) -> int:
    """Read `--recompute` as a number of layers. A model without weights will do."""
    total = len(layers(model))
    if setting == "auto":
        setting = "none" if device_type == "cpu" else "all"
    wanted = int({"none": 0, "all": total}.get(setting, setting))
    if wanted > total:
        raise UserError(f"--recompute {wanted} is more than this model's {total} layers. Use --recompute all.")
    return wanted


def enable(model: PreTrainedModel, count: int) -> None:
    """Recompute the first `count` layers. Their backward pass comes last, when the others' memory is free again."""
    if count:
        model.activation_checkpointing_enable({"use_reentrant": False})
        for layer in layers(model)[count:]:
            layer.gradient_checkpointing = False
    say(f"Recomputing {count} of {len(layers(model))} layers.")


def layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
