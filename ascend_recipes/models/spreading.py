"""A model for inference that is larger than one card: its layers lie on several, and one process runs them in turn."""

import functools
import math
from typing import Any

import torch
from transformers import PreTrainedModel

from ascend_recipes.base import host
from ascend_recipes.base.console import UserError, count, say, size
from ascend_recipes.devices import selfcheck
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import recompute
from ascend_recipes.memory.formulas import ModelShape

_USUAL_SHARE, _MOST_SHARE = 0.8, 0.9  # of a card, for the weights. The key-value cache needs the rest


def cards_needed(weightless: PreTrainedModel, device: Device, quantization: str) -> int:
    """Return how many of this machine's cards the model should lie on. Refuse one that is too large for them all."""
    shape = ModelShape.of(weightless.requires_grad_(False))
    needed = shape.frozen_bytes(device.dtype.itemsize, quantization) + shape.tower_bytes(device.dtype.itemsize)
    if device.type == "cpu":
        cards, each, where = 1, host.host_memory(), "this CPU's"
    else:
        backend = torch.get_device_module(device.type)
        cards, each = backend.device_count(), backend.get_device_properties(device.own.index).total_memory
        where = f"{count(cards, 'card')} of"
    if needed > _MOST_SHARE * each * cards:
        can_quantize = quantization == "none" and not shape.experts
        remedy = "Pass --quantize nf4, or use" if can_quantize else "Use"
        raise UserError(
            f"The weights take {size(needed)}, too much for {where} {size(each)}. {remedy} a machine with more cards. "
            "To predict, you can also give a server's --endpoint."
        )
    return min(cards, math.ceil(needed / (_USUAL_SHARE * each)))


def device_map(weightless: PreTrainedModel, device: Device, cards: int) -> dict[str, torch.device]:
    """Return where `from_pretrained` puts each part, so that the cards hold about as much.

    All that is no decoder layer lies on this process's own card, where the inputs are made and the logits are read.
    """
    if cards == 1:
        return {"": device.own}
    others = range(torch.get_device_module(device.type).device_count())
    places = [device.own, *(torch.device(device.type, index) for index in others if index != device.own.index)][:cards]
    _require_sound_copies(places, device)
    say(f"The model is spread over {cards} cards.")
    layers = recompute.layers(weightless)
    total = _weights_in(weightless)
    placed, found = total - sum(map(_weights_in, layers)), {}
    for name, module in weightless.named_modules():
        if module in layers:
            found[name] = places[min(cards - 1, int((placed + _weights_in(module) / 2) * cards / total))]
            placed += _weights_in(module)
    tensors = [*weightless.named_parameters(remove_duplicate=False), *weightless.named_buffers()]
    owners = {name.rpartition(".")[0] for name, _ in tensors if not name.startswith(tuple(f"{one}." for one in found))}
    return dict.fromkeys(sorted(owners), device.own) | found


def return_to_the_first_card(model: PreTrainedModel, device: Device) -> None:
    """Send the last layer's result back. accelerate's own hooks would, but the fast path replaces some forwards."""

    def send(layer: Any, inputs: Any, hidden: Any) -> Any:
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device.own), hidden)

    recompute.layers(model)[-1].register_forward_hook(send)


def _weights_in(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _require_sound_copies(places: list[torch.device], device: Device) -> None:
    """Refuse cards between which a tensor does not arrive as it was sent."""

    def doubled_on(place: torch.device, x: torch.Tensor) -> torch.Tensor:
        return (2 * x.to(place)).to(device.own)

    for place in places[1:]:
        check = selfcheck.Check(functools.partial(doubled_on, place), lambda x: 2 * x, [(64, 64)], differentiable=False)
        if fault := check.fault(device.own, device.dtype):
            raise UserError(
                f"The model needs several cards, and a copy to {place} and back went wrong: {fault}. Leave that card "
                "out of the visible ones, or serve the model and give its --endpoint."
            )
