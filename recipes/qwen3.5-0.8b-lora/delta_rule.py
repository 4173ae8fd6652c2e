"""Linear attention's gated delta rule, in matrix products alone.

transformers solves a triangular system for each chunk, which Ascend chips can do only on their slow AI CPU.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus
from transformers import PreTrainedModel

from ascend_recipes.base import patches
from ascend_recipes.devices.selfcheck import Check
from ascend_recipes.fast import model_parts
from ascend_recipes.fast.cards.operators import TOKENS, Operator

_CHUNK = 64  # tokens that are solved together; the state is handed on between chunks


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


def _forward(block: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    """Run a linear-attention block through `_in_chunks`. A cache, a mask or packing gets the stock forward."""
    if any(options.get(name) is not None for name in ("cache", "attention_mask", "cu_seq_lens_q", "seq_idx")):
        return type(block).forward(block, hidden_states, **options)
    x = hidden_states
    mixed = block.conv1d(block.in_proj_qkv(x).mT)[..., : x.shape[1]].mT
    query, key, value = torch.nn.functional.silu(mixed).split([block.key_dim, block.key_dim, block.value_dim], -1)
    query, key = (tensor.unflatten(-1, (-1, block.head_k_dim)) for tensor in (query, key))
    value, gate = (tensor.unflatten(-1, (-1, block.head_v_dim)) for tensor in (value, block.in_proj_z(x)))
    rate = block.A_log.float().exp() * softplus(block.in_proj_a(x).float() + block.dt_bias)
    attended = _apply(_in_chunks, query, key, value, rate, block.in_proj_b(x))
    return block.out_proj(block.norm(attended, gate).flatten(2))


def _checks(model: PreTrainedModel) -> list[Check]:
    """Return the self-check of `_in_chunks` against `_token_by_token`, or none if the activation is not SiLU."""

    def run(rule: Any, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, strength: Tensor) -> Tensor:
        return _apply(rule, query, key, value, rate.float().square() / 32, strength)  # slow, so that the state matters

    config, rows = model.config, (1, TOKENS, 2)
    shapes = [*[(*rows, config.linear_key_head_dim)] * 2, (*rows, config.linear_value_head_dim), rows, rows]
    check = Check(functools.partial(run, _in_chunks), functools.partial(run, _token_by_token), shapes)
    return [check] if config.hidden_act == "silu" else []


def _install(model: PreTrainedModel) -> None:
    """Replace the forward of every linear-attention block."""
    for block in (layer.linear_attn for layer in model_parts.of(model).layers if hasattr(layer, "linear_attn")):
        patches.replace_forward(block, _forward)


OPERATOR = Operator(_checks, _install)
