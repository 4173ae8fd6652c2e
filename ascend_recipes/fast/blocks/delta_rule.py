"""Linear attention's gated delta rule, in matrix products alone or, where that is installed, by fla-core.

transformers solves a triangular system for each chunk, which Ascend chips can do only on their slow AI CPU.
"""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus
from transformers import PreTrainedModel

from ascend_recipes.base import patches, upstream
from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import model_parts
from ascend_recipes.fast.cards.operators import TOKENS, Operator

_CHUNK = 64  # tokens that are solved together; the state is handed on between chunks
_STOCK_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
# Takes the queries, keys and values, the rate of decay, and the strength before its sigmoid.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
    """Return the delta rule's output, computed a chunk of tokens at a time.

    Each argument is [rows, tokens, heads, size], in fp32. The last two have a size of 1.
    """
    tokens = query.shape[1]
    query, key, value, log_decay, strength = (
        pad(tensor, (0, 0, 0, 0, 0, -tokens % _CHUNK)).unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()
        for tensor in (query, key, value, log_decay, strength)
    )
    since_start, causal = log_decay.cumsum(-2), query.new_ones(_CHUNK, _CHUNK).tril()
    between = ((since_start - since_start.mT) * causal).exp() * causal
    solved = _Inverse.apply(key @ key.mT * between * strength) * strength.mT
    left, whole = since_start.exp(), since_start[..., -1:, :]
    parts = (query * left, key * left, value, solved, query @ key.mT * between, key * (whole - since_start).exp())
    state, results = query.new_zeros(*key.shape[1:3], key.shape[-1], value.shape[-1]), []
    for queries, keys, values, solve, scores, written, kept in zip(*parts, whole.exp(), strict=True):
        updates = solve @ (values - keys @ state)
        results.append(queries @ state + scores @ updates)
        state = state * kept + written.mT @ updates
    return torch.cat(results, 2).transpose(1, 2)[:, :tokens]


class _Inverse(torch.autograd.Function):
    """Inverts the identity plus what a matrix has below its diagonal. Each round joins pairs of inverted blocks."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        places = torch.arange(_CHUNK, dtype=torch.int32, device=matrix.device)
        inverse, below = (places == places.unsqueeze(1)).float(), matrix.tril(-1)
        for size in (2**power for power in range(_CHUNK.bit_length() - 1)):
            pair, block = places // (2 * size), places // size
            joins = (pair == pair.unsqueeze(1)).float() - (block == block.unsqueeze(1)).float()
            inverse = inverse - inverse @ (below * joins) @ inverse
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ gradient @ inverse.mT).tril(-1)


def _token_by_token(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
    """Return the delta rule's output by its plain recurrence, as the reference for `_in_chunks`."""
    state, results = query.new_zeros(len(key), *key.shape[2:], value.shape[-1]), []
    by_token = [tensor[..., None].unbind(1) for tensor in (query, key, value, log_decay, strength)]
    for q, k, v, g, beta in zip(*by_token, strict=True):
        state = state * g.exp()
        state = state + beta * k * (v.mT - (k * state).sum(2, keepdim=True))
        results.append((q * state).sum(2))
    return torch.stack(results, 1)


def _apply(rule: Any, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, strength: Tensor) -> Tensor:
    """Normalise the queries and keys, form the gates, and return the output of `rule`.

    It runs in fp32 even under autocast, because the state is a long sum.
    """
    with torch.autocast(value.device.type, enabled=False):
        query, key = (t * torch.rsqrt((t * t).sum(-1, keepdim=True) + 1e-6) for t in (query.float(), key.float()))
        copies = value.shape[2] // key.shape[2]
        if copies > 1:
            query, key = (tensor.repeat_interleave(copies, 2) for tensor in (query, key))
        gates = -rate.float().unsqueeze(-1), strength.float().sigmoid().unsqueeze(-1)
        return rule(query * query.shape[-1] ** -0.5, key, value.float(), *gates).to(value.dtype)


def _by_fla(query: Tensor, key: Tensor, value: Tensor, rate: Tensor, strength: Tensor) -> Tensor:
    """Do as `_apply` does, with fla-core's kernel, which is called as transformers calls it."""
    if (copies := value.shape[2] // key.shape[2]) > 1:
        query, key = (tensor.repeat_interleave(copies, 2) for tensor in (query, key))
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return kernel(query, key, value, g=-rate.float(), beta=strength.sigmoid(), use_qk_l2norm_in_kernel=True)[0]


_IN_PRODUCTS, _BY_RECURRENCE = functools.partial(_apply, _in_chunks), functools.partial(_apply, _token_by_token)


def _forward(block: Any, hidden_states: Tensor, *, rule: Rule, **options: Any) -> Tensor:
    """Run a linear-attention block through `rule`. A cache, a mask or packing gets the stock forward."""
    if any(options.get(name) is not None for name in ("cache", "attention_mask", "cu_seq_lens_q", "seq_idx")):
        return _stock_forward(block, hidden_states, **options)
    x = hidden_states
    mixed = block.conv1d(block.in_proj_qkv(x).mT)[..., : x.shape[1]].mT
    query, key, value = torch.nn.functional.silu(mixed).split([block.key_dim, block.key_dim, block.value_dim], -1)
    query, key = (tensor.unflatten(-1, (-1, block.head_k_dim)) for tensor in (query, key))
    value, gate = (tensor.unflatten(-1, (-1, block.head_v_dim)) for tensor in (value, block.in_proj_z(x)))
    rate = block.A_log.float().exp() * softplus(block.in_proj_a(x).float() + block.dt_bias)
    return block.out_proj(block.norm(rule(query, key, value, rate, block.in_proj_b(x)), gate).flatten(2))


def _stock_forward(block: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    """Run transformers' forward. On an NPU it gets its plain rules, since it would use fla-core's without a check."""
    source = sys.modules[type(block).__module__]
    with contextlib.ExitStack() as stack:
        for name in _STOCK_RULES if hidden_states.device.type == "npu" else ():
            stack.enter_context(upstream.replaced(source, name, inspect.unwrap(getattr(source, name))))
        return patches.earlier_forward(block)(hidden_states, **options)


def _blocks_of(model: PreTrainedModel) -> list[Any]:
    return [layer.linear_attn for layer in model_parts.of(model).layers if hasattr(layer, "linear_attn")]


def _install(rule: Rule, model: PreTrainedModel) -> None:
    for block in _blocks_of(model):
        patches.replace_forward(block, functools.partial(_forward, rule=rule))


def keep_unchecked_kernels_out(model: PreTrainedModel) -> None:
    """Give `_stock_forward` to each block that no operator has served."""
    for block in _blocks_of(model):
        if getattr(patches.forward_function(block), "func", None) is not _forward:
            patches.replace_forward(block, _stock_forward)


def _comparison(rule: Rule, other: Rule, config: Any, tokens: int, key_heads: int, heads: int) -> Check:
    def run(chosen: Rule, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, strength: Tensor) -> Tensor:
        return chosen(query, key, value, rate.float().square() / 32, strength)  # slow, so that the state matters

    keys, gates = (1, tokens, key_heads, config.linear_key_head_dim), (1, tokens, heads)
    shapes: list[tuple[int, ...]] = [keys, keys, (*gates, config.linear_value_head_dim), gates, gates]
    return Check(functools.partial(run, rule), functools.partial(run, other), shapes)


def _checks(rule: Rule, model: PreTrainedModel) -> list[Check]:
    """Return the self-check against the plain recurrence, or none for a model that has no use for the rule."""
    has_a_use = model_parts.config_of(model).hidden_act == "silu" and _blocks_of(model)
    return [_comparison(rule, _BY_RECURRENCE, model_parts.config_of(model), TOKENS, 2, 2)] if has_a_use else []


def _benchmark_of_fla(model: PreTrainedModel, tokens: int) -> Check:
    config = model_parts.config_of(model)
    return _comparison(
        _by_fla, _IN_PRODUCTS, config, tokens, config.linear_num_key_heads, config.linear_num_value_heads
    )


OPERATOR = Operator(functools.partial(_checks, _IN_PRODUCTS), functools.partial(_install, _IN_PRODUCTS))
_OF_FLA = Operator(functools.partial(_checks, _by_fla), functools.partial(_install, _by_fla), _benchmark_of_fla)


def operators_for(device: Device) -> dict[str, Operator]:
    """Return our rule and then, if that is installed, fla-core's, which takes its place if it is right and faster."""
    has_fla = device.type != "cpu" and device.dtype.itemsize == 2 and importlib.util.find_spec("fla")
    return {"delta_rule": OPERATOR, "fla_delta_rule": _OF_FLA} if has_fla else {"delta_rule": OPERATOR}
