"""A decoder layer's forward pass over a packed piece, with fewer passes over memory and less kept for backward."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ascend_recipes.base import patches
from ascend_recipes.fast import kernels, model_parts
from ascend_recipes.fast.attention import SegmentLayout, attend
from ascend_recipes.fast.families import WITH_LEAN_LAYER
from ascend_recipes.fast.functions import plain_joined_swiglu, plain_rms_norm, plain_swiglu, rotated
from ascend_recipes.fast.lora import has_hooks, join_weights, project, project_joined


def use_lean_layers(model: PreTrainedModel) -> None:
    """Give each decoder layer the forward below. Without a `SegmentLayout`, as in generation, a layer runs as stock."""
    *others, last = model_parts.of(model).layers
    for layer in others:
        patches.replace_forward(layer, _forward)
    patches.replace_forward(last, functools.partial(_forward, is_last=True))


def join_projections(model: PreTrainedModel) -> None:
    """Let each lean layer compute q, k and v as one product, and gate and up as another, where they are frozen."""
    if model_parts.config_of(model).model_type in WITH_LEAN_LAYER:
        for layer in model_parts.of(model).layers:
            join_weights(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
            join_weights(layer.mlp.gate_proj, layer.mlp.up_proj)


def _forward(layer: Any, hidden: Tensor, *args: Any, is_last: bool = False, **kwargs: Any) -> Tensor:
    if "layout" not in kwargs:
        return patches.earlier_forward(layer)(hidden, *args, **kwargs)
    if layer.self_attn.config.model_type not in WITH_LEAN_LAYER or not _is_stock(layer):
        hidden, read = patches.earlier_forward(layer)(hidden, *args, **kwargs), kwargs["layout"].read
        return hidden.index_select(1, read) if is_last and read is not None else hidden
    run = functools.partial(_layer, layer, is_last, kwargs["layout"], kwargs["position_embeddings"])
    is_recomputed = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    return layer._gradient_checkpointing_func(run, hidden) if is_recomputed else run(hidden)


def _is_stock(layer: Any) -> bool:
    """Whether no part has a user's hook, wrapper or `forward`. The lean layer would miss it: it calls no part."""
    head_norms = [getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name)]
    for part in (*layer.children(), *head_norms):
        is_transformers = type(part).__module__.startswith("transformers.")
        if not is_transformers or patches.forward_function(part) not in (None, *kernels.FORWARDS):
            return False
    return not any(has_hooks(part) for child in layer.children() for part in child.modules())


def _layer(layer: Any, is_last: bool, layout: SegmentLayout, angles: tuple[Tensor, Tensor], hidden: Tensor) -> Tensor:
    """Run attention and the MLP. The last layer returns only the positions that predict a target."""
    x = hidden.squeeze(0)
    mixed = _attention(layer.self_attn, _norm(layer.input_layernorm, x), layout, *angles)
    read = layout.read if is_last else None
    if read is not None and can_skip_positions(layer):
        x, mixed, read = x.index_select(0, read), mixed.index_select(0, read), None
    x = x + project(mixed, layer.self_attn.o_proj)[0]
    x = x + _mlp(layer.mlp, _norm(layer.post_attention_layernorm, x))
    return (x if read is None else x.index_select(0, read)).unsqueeze(0)


def can_skip_positions(layer: Any) -> bool:
    """Whether the layer's second half may run at fewer positions: with dropout, that would draw other masks."""
    parts = (*layer.self_attn.o_proj.modules(), *layer.mlp.modules())
    return not any(isinstance(part, torch.nn.Dropout) and part.p for part in parts)


def _attention(attention: Any, x: Tensor, layout: SegmentLayout, cos: Tensor, sin: Tensor) -> Tensor:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    if (joined := project_joined(x, *projections)) is None:
        projected = project(x, *projections)
    else:
        projected = list(joined.split([projection.out_features for projection in projections], 1))
        projected[2] = projected[2].contiguous()  # or the values would keep the queries and keys alive
    query, key, value = (tensor.unflatten(1, (-1, attention.head_dim)) for tensor in projected)
    if hasattr(attention, "q_norm"):
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    kernel = kernels.of(attention).rotate
    query, key = (rotated(tensor, cos.transpose(0, 1), sin.transpose(0, 1), kernel) for tensor in (query, key))
    return attend(attention, query, key, value, layout).flatten(1)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    own, joined = kernels.of(mlp), project_joined(x, mlp.gate_proj, mlp.up_proj)
    gate, up = project(x, mlp.gate_proj, mlp.up_proj) if joined is None else joined.chunk(2, 1)
    if mlp.config.hidden_act != "silu":
        return mlp.down_proj(mlp.act_fn(gate) * up)
    if joined is None or (own.swiglu and not own.joined_swiglu):
        return project((own.swiglu or plain_swiglu)(gate, up), mlp.down_proj)[0]
    return project((own.joined_swiglu or plain_joined_swiglu)(joined), mlp.down_proj)[0]


def _norm(norm: Any, x: Tensor) -> Tensor:
    rms_norm = kernels.of(norm).rms_norm or plain_rms_norm
    return rms_norm(x, norm.weight, norm.variance_epsilon)
