"""Putting a checkpoint's weights back into the model that is being trained."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from transformers.integrations import deepspeed as integration

from ascend_recipes.base import upstream
from ascend_recipes.models import adapters, loading


def load(model: Any, folder: str) -> None:
    """Load the weights in `folder` on this rank, which holds the model whole."""
    if isinstance(model, PeftModel):
        adapters.load(model, folder)
    else:
        model.load_state_dict(_weights_of_a_whole_model(folder, model))


@torch.no_grad()
def load_from_the_first_rank(model: Any, folder: str, engine: Any = None) -> None:
    """Load the weights in `folder`, which only the first rank needs to have. All ranks must call this."""
    is_the_first = not dist.is_initialized() or dist.get_rank() == 0
    if engine and engine.zero_optimization_stage() == 3:
        engine.empty_partition_cache()
        _load_into_shards(model, folder, is_the_first)
        return
    if is_the_first:
        load(model, folder)
    if dist.is_initialized() and dist.get_world_size() > 1:
        for weight in _trained(model).values():
            own = weight.data.clone()  # under ZeRO it is a view into a larger tensor
            dist.broadcast(own, 0)
            weight.data.copy_(own)


def gathered(weights: list[torch.nn.Parameter], engine: Any) -> contextlib.AbstractContextManager:
    """Make these weights whole for the block, if ZeRO-3 has spread them, and keep the first rank's changes."""
    if not (engine and engine.zero_optimization_stage() == 3):
        return contextlib.nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    engine.empty_partition_cache()
    return GatheredParameters(weights, modifier_rank=0)


def _load_into_shards(model: Any, folder: str, is_the_first: bool) -> None:
    from deepspeed.runtime.zero import GatheredParameters

    if isinstance(model, PeftModel):
        # PEFT's file has the embedding and the head too, if LoRA is on them.
        vocabulary = [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]
        with GatheredParameters(list(dict.fromkeys([*_trained(model).values(), *vocabulary])), modifier_rank=0):
            if is_the_first:
                adapters.load(model, folder)
        return
    saved = _weights_of_a_whole_model(folder, model) if is_the_first else {}
    for name, weight in _trained(model).items():  # one at a time, since no card has room for all
        with GatheredParameters(weight, modifier_rank=0):
            if is_the_first:
                weight.data.copy_(saved[name])


def _trained(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _weights_of_a_whole_model(folder: str, model: Any) -> dict[str, torch.Tensor]:
    """Return them on the host, by the model's own names. Its files have others for some, such as the experts."""
    with upstream.replaced(integration, "_hf_deepspeed_config_weak_ref", None):  # or ZeRO-3 would spread them
        return loading.from_folder(Path(folder), model.dtype).state_dict()
