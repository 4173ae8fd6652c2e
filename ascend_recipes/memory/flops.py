"""Model FLOPs utilisation, counted for the products that a step needs and really computes."""

from collections.abc import Mapping
from typing import Any

import torch

from ascend_recipes.base import chips
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import layers, model_parts
from ascend_recipes.fast.families import WITH_LEAN_LAYER
from ascend_recipes.fast.fast_path import FastPath


def utilisation(work: int | None, card_seconds: float, device: Device, peak_tflops: float | None) -> dict[str, Any]:
    """Return the summary's entries for that many FLOPs in that time. What is not known is None."""
    if not peak_tflops and device.dtype.itemsize == 2:  # the chips' peaks are for 16 bits
        peak_tflops = chips.peak_tflops(device.name)
    share = work / (card_seconds * peak_tflops * 1e12) if work and peak_tflops else None
    return {"model_flops": work, "peak_tflops": peak_tflops, "model_flops_utilization": share}


def model_flops(model: Any, fast: FastPath, counts: Mapping[str, int]) -> int | None:
    """Count the FLOPs behind a meter's `counts`, or return None for a family whose layers we don't know.

    A frozen weight gets no gradient, a shared prefix counts once, and recomputing counts for nothing.
    """
    parts = model_parts.of(model)
    if model_parts.config_of(model).model_type not in WITH_LEAN_LAYER:
        return None
    computed, read = counts["computed_tokens"], counts["supervised_tokens"]
    first, last = parts.layers[0].self_attn, parts.layers[-1]
    total = computed * _for_each_token(parts.layers)
    total += (read if fast.chunked_loss else computed) * _for_each_token(parts.head)
    if fast.packing and layers.can_skip_positions(last):
        total -= (computed - read) * _for_each_token(last.self_attn.o_proj, last.mlp)
    # With frozen embeddings, the first layer's q, k and v need no input gradient.
    if not any(weight.requires_grad for weight in model.get_input_embeddings().parameters()):
        total -= computed * sum(2 * p.in_features * p.out_features for p in (first.q_proj, first.k_proj, first.v_proj))
    # Two products forward and four backward, for each pair of a query and a key that it sees.
    return total + 12 * first.q_proj.out_features * len(parts.layers) * counts.get("attended_pairs", 0)


def _for_each_token(*modules: torch.nn.Module) -> int:
    """Count the linear layers' FLOPs: one product forward, one for the input's gradient, and one if it is trained."""
    linears = [part for module in modules for part in module.modules() if isinstance(part, torch.nn.Linear)]
    return sum(2 * part.in_features * part.out_features * (3 if part.weight.requires_grad else 2) for part in linears)
