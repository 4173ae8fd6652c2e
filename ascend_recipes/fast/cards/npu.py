"""Ascend's fused operators, each with the plain version that it is checked against."""

import functools
import importlib
from collections.abc import Mapping
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedModel

from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import attention, functions, kernels, lora, model_parts
from ascend_recipes.fast.attention import SegmentLayout
from ascend_recipes.fast.cards import attention_check
from ascend_recipes.fast.cards.operators import TOKENS, Operator
from ascend_recipes.fast.families import WITH_LEAN_LAYER


def operators_for(model: PreTrainedModel) -> Mapping[str, Operator]:
    """Return the operators to try for a model whose family brings none of its own."""
    return OPERATORS if model_parts.config_of(model).model_type in WITH_LEAN_LAYER else {}


def _torch_npu() -> ModuleType:
    return importlib.import_module("torch_npu")


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """Return the mask, where True hides a key. The kernel takes this one size, and extends it to any length."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _attention(query: Tensor, key: Tensor, value: Tensor, layout: SegmentLayout, scale: float) -> Tensor:
    """Attend over all segments in one call. Each tensor is [tokens, heads, size]."""
    return _torch_npu().npu_fusion_attention(
        query.contiguous(),
        layout.paths(key).contiguous(),
        layout.paths(value).contiguous(),
        query.shape[1],
        "TND",
        atten_mask=_causal_mask(query.device),
        scale=scale,
        actual_seq_qlen=list(accumulate(layout.query_lengths)),
        actual_seq_kvlen=list(accumulate(layout.key_lengths)),
        sparse_mode=3,  # causal from the bottom right, so a segment's first token sees the prefix that it shares
    )[0]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _torch_npu().npu_rms_norm(x, weight.to(x.dtype), epsilon)[0]


def _rms_norm_checks(model: PreTrainedModel) -> list[Check]:
    config = model_parts.config_of(model)
    epsilon = config.rms_norm_eps
    layer = model_parts.of(model).layers[0].self_attn

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon) * weight

    shapes: list[tuple[int, ...]] = [(1, TOKENS, config.hidden_size)]
    if hasattr(layer, "q_norm"):
        shapes.append((1, TOKENS, config.num_attention_heads, layer.head_dim))
    return [Check(functools.partial(rms_norm, epsilon=epsilon), plain, [shape, shape[-1:]]) for shape in shapes]


def _rms_norm_benchmark(model: PreTrainedModel, tokens: int) -> Check:
    def with_a_frozen_weight(norm: kernels.Kernel) -> kernels.Kernel:
        return lambda x: norm(x, x.detach()[0], model_parts.config_of(model).rms_norm_eps)

    shape = (tokens, model_parts.config_of(model).hidden_size)
    return Check(with_a_frozen_weight(rms_norm), with_a_frozen_weight(functions.plain_rms_norm), [shape])


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to `x` [batch, heads, tokens, size]. The angles have no axis for heads."""
    return _torch_npu().npu_rotary_mul(x, cos.unsqueeze(1).to(x.dtype), sin.unsqueeze(1).to(x.dtype))


def _rotary_checks(model: PreTrainedModel) -> list[Check]:
    size = model_parts.of(model).layers[0].self_attn.head_dim
    angles = torch.arange(TOKENS * size).view(1, TOKENS, size)

    def fast(x: Tensor) -> Tensor:
        return rotary(x.transpose(1, 2), angles.cos().to(x.device), angles.sin().to(x.device))

    def plain(x: Tensor) -> Tensor:
        first, second = x.transpose(1, 2).chunk(2, -1)
        cos, sin = angles.cos().to(x.device), angles.sin().to(x.device)
        return x.transpose(1, 2) * cos + torch.cat([-second, first], -1) * sin

    def fast_with_tokens_first(x: Tensor) -> Tensor:
        cos, sin = (part.transpose(0, 1).to(x.device) for part in (angles.cos(), angles.sin()))
        return _rotate_tokens_first(x[0], cos, sin).transpose(0, 1)[None]

    config = model_parts.config_of(model)
    heads = sorted({config.num_attention_heads, config.num_key_value_heads})
    return [Check(way, plain, [(1, TOKENS, count, size)]) for way in (fast, fast_with_tokens_first) for count in heads]


def _rotary_benchmark(model: PreTrainedModel, tokens: int) -> Check:
    def with_kernel(kernel: kernels.Kernel | None) -> kernels.Kernel:
        def rotate(x: Tensor) -> Tensor:
            angles = x.new_ones(tokens, 1, x.shape[-1])
            return functions.rotated(x, angles, angles, kernel)

        return rotate

    shape = (
        tokens,
        model_parts.config_of(model).num_attention_heads,
        model_parts.of(model).layers[0].self_attn.head_dim,
    )
    return Check(with_kernel(_rotate_tokens_first), with_kernel(None), [shape])


def _rotate_tokens_first(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x` [tokens, heads, size] as it lies. Given the heads first, the operator would copy it."""
    return _torch_npu().npu_rotary_mul(x[None], cos[None].to(x.dtype), sin[None].to(x.dtype)).squeeze(0)


def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotary(query, cos, sin), rotary(key, cos, sin)


def _install_rotary(model: PreTrainedModel) -> None:
    kernels.attach(model).rotate = _rotate_tokens_first
    kernels.use_stock_rotary(model, "apply_rotary_pos_emb", _rotate_both)


def _joined_swiglu(joined: Tensor) -> Tensor:
    return _torch_npu().npu_swiglu(joined, dim=-1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _joined_swiglu(_SideBySide.apply(gate, up))


class _SideBySide(torch.autograd.Function):
    """Concatenates, and copies the gradient's halves apart once. Each product that reads a half would copy it anew."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        return torch.cat([gate, up], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(half.contiguous() for half in gradient.chunk(2, -1))


def _swiglu_benchmark(model: PreTrainedModel, tokens: int) -> Check:
    mlp = _first_mlp(model)
    width = mlp.gate_proj.out_features
    if lora.are_joined(mlp.gate_proj, mlp.up_proj):
        return Check(_joined_swiglu, functions.plain_joined_swiglu, [(tokens, 2 * width)])
    return Check(_swiglu, functions.plain_swiglu, [(tokens, width)] * 2)


def _first_mlp(model: PreTrainedModel) -> Any:
    """Return the first dense MLP, which may be a shared expert."""
    return next(module for module in model.modules() if hasattr(module, "gate_proj"))


def _install_swiglu(model: PreTrainedModel) -> None:
    kernels.use_swiglu(model, _swiglu)
    kernels.of(model).joined_swiglu = _joined_swiglu


def _swiglu_checks(model: PreTrainedModel) -> list[Check]:
    shape = (1, TOKENS, _first_mlp(model).gate_proj.out_features)
    check = Check(_swiglu, lambda gate, up: silu(gate) * up, [shape, shape])
    return [check] if model_parts.config_of(model).hidden_act == "silu" else []


def _adamw_update(weight: Tensor, *gradients: Tensor, fused: bool) -> Tensor:
    trained = weight.clone()
    optimizer = torch.optim.AdamW([trained], lr=0.1, betas=(0.8, 0.9), weight_decay=0.5, fused=fused, foreach=False)
    for trained.grad in gradients:
        optimizer.step()
    return trained - weight


def adamw_benchmark(shapes: list[tuple[int, ...]]) -> Check:
    """Return the fused update of weights of these shapes, beside torch's usual one."""

    def update(*weights: Tensor, fused: bool) -> Tensor:
        for weight in weights:
            weight.grad = weight.detach()
        if fused not in optimizers:  # made once, so that the timings leave out its state's first filling
            optimizers[fused] = torch.optim.AdamW(weights, fused=fused or None)
        optimizers[fused].step()
        return weights[0]

    optimizers: dict[bool, torch.optim.AdamW] = {}
    fast, plain = functools.partial(update, fused=True), functools.partial(update, fused=False)
    return Check(fast, plain, shapes, differentiable=False)


OPERATORS = {
    "npu_fusion_attention": Operator(
        functools.partial(attention_check.checks, _attention),
        lambda model: attention.use_kernel(model, _attention),
        functools.partial(attention_check.benchmark, _attention),
    ),
    "npu_rms_norm": Operator(
        _rms_norm_checks, lambda model: kernels.use_rms_norm(model, rms_norm), _rms_norm_benchmark
    ),
    "npu_rotary_mul": Operator(_rotary_checks, _install_rotary, _rotary_benchmark),
    "npu_swiglu": Operator(_swiglu_checks, _install_swiglu, _swiglu_benchmark),
}
FUSED_ADAMW = Check(  # in fp32, as trained weights are
    functools.partial(_adamw_update, fused=True),
    functools.partial(_adamw_update, fused=False),
    [(16, TOKENS)] * 4,
    differentiable=False,
)
