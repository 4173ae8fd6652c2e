"""Attention and the norm: in plain operators, and in Ascend's fused ones if they agree with those on this card."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from ascend_recipes.base import tolerance
from ascend_recipes.base.console import first_line
from ascend_recipes.data.batches.packing import Piece

from cluster import Cluster


def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """Return `tensor` cut along its first axis into parts of these sizes.

    MindSpore 2.10's `mint.split` has a wrong gradient for unequal sizes, at least on a CPU.
    """
    return [tensor[start:end] for start, end in pairwise([0, *accumulate(sizes)])]


def softmax(scores: Tensor) -> Tensor:
    """Return the softmax over the last axis.

    On a CPU, the gradient of MindSpore 2.10's own stays wrong for good if its first call has a single key.
    """
    powers = mint.exp(scores - ops.stop_gradient(scores).max(axis=-1, keepdims=True))
    return powers / mint.sum(powers, -1, True)


def plain_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return the RMS norm of `x`, computed in fp32, times `weight`."""
    wide = x.astype(ms.float32)
    return (wide * mint.rsqrt(mint.mean(wide * wide, -1, True) + epsilon)).astype(x.dtype) * weight


def plain_attention(query: Tensor, key: Tensor, value: Tensor, piece: Piece) -> Tensor:
    """Return causal attention over the piece's segments, in plain operators.

    Each tensor is [tokens, heads, size]. The keys and values are every segment's path, end to end.
    """
    (_, heads, size), groups, results = query.shape, key.shape[1], []
    paths = (split(tensor, piece.key_lengths) for tensor in (key, value))
    for queries, keys, values in zip(split(query * size**-0.5, piece.query_lengths), *paths, strict=True):
        tokens, seen = queries.shape[0], keys.shape[0]
        ahead = Tensor(np.triu(np.full((tokens, seen), -1e30, np.float32), seen - tokens + 1))
        scores = mint.bmm(queries.swapaxes(0, 1).reshape(groups, -1, size), keys.permute(1, 2, 0))
        weights = softmax(scores.astype(ms.float32).reshape(heads, tokens, seen) + ahead)
        mixed = mint.bmm(weights.astype(values.dtype).reshape(groups, -1, seen), values.swapaxes(0, 1))
        results.append(mixed.reshape(heads, tokens, size).swapaxes(0, 1))
    return mint.cat(results)


def _fused_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return ops.rms_norm(x, weight, epsilon)[0]


@functools.cache
def _causal_mask() -> Tensor:
    """Return the fused kernel's causal mask, in which True hides a key.

    The kernel takes this one size, and extends the pattern to any length.
    """
    return Tensor(np.triu(np.ones((2048, 2048), bool), 1))


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, piece: Piece) -> Tensor:
    return ops.flash_attention_score(
        query,
        key,
        value,
        query.shape[1],
        attn_mask=_causal_mask(),
        actual_seq_qlen=tuple(accumulate(piece.query_lengths)),
        actual_seq_kvlen=tuple(accumulate(piece.key_lengths)),
        scalar_value=query.shape[2] ** -0.5,
        next_tokens=0,
        input_layout="TND",
        sparse_mode=3,  # causal from the bottom right, so a segment's first token sees the prefix that it shares
    )


@dataclass(frozen=True)
class Operators:
    """The norm and the attention that the model uses: the plain ones by default."""

    norm: Callable[..., Tensor] = plain_norm
    attention: Callable[..., Tensor] = plain_attention
    names: tuple[str, ...] = ()  # of the fused ones


def checked(config: Any, cluster: Cluster) -> Operators:
    """Return the fused operators that agree with the plain ones at the model's own sizes, and plain ones otherwise.

    All ranks must call this.
    """
    heads, groups, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    norms = [([shape, shape[-1:]], config.rms_norm_eps) for shape in ((77, config.hidden_size), (77, heads, size))]
    branching = Piece(query_lengths=[40, 20, 1, 16], key_lengths=[40, 45, 1, 26])
    long = Piece(query_lengths=[2304], key_lengths=[2304])  # longer than the mask
    behind_a_prefix = Piece(query_lengths=[300, 45], key_lengths=[2304, 2145])
    attentions = [
        ([(77, heads, size), *[(112, groups, size)] * 2], branching),
        ([(2304, 2, size), *[(2304, 1, size)] * 2], long),
        ([(345, heads, size), *[(4449, groups, size)] * 2], behind_a_prefix),
    ]
    has_norm = _passes_check("rms_norm", _fused_norm, plain_norm, norms, cluster)
    has_attention = _passes_check("flash_attention_score", _fused_attention, plain_attention, attentions, cluster)
    passed = {"rms_norm": has_norm, "flash_attention_score": has_attention}
    return Operators(
        _fused_norm if has_norm else plain_norm,
        _fused_attention if has_attention else plain_attention,
        tuple(name for name in passed if passed[name]),
    )


def _passes_check(name: str, fast: Any, plain: Any, cases: list[Any], cluster: Cluster) -> bool:
    """Whether `fast` agrees with `plain` in every case, on every rank."""
    faults = (_fault(fast, plain, shapes, more, cluster) for shapes, more in cases)
    return tolerance.on_every_rank(name, lambda: next(filter(None, faults), ""), cluster.total, "MindSpore")


def _fault(fast: Any, plain: Any, shapes: list[tuple[int, ...]], setting: Any, cluster: Cluster) -> str:
    """Return how `fast` differs from `plain` in its result or gradients, or "" if they agree.

    `plain` gets the same numbers, in fp32. The operator's result must have the shape of its first input.
    """
    rng = np.random.default_rng(0)
    drawn = [Tensor(rng.standard_normal(shape, np.float32)).astype(cluster.dtype) for shape in (shapes[0], *shapes)]

    def run(function: Any, upstream: Tensor, *inputs: Tensor) -> list[np.ndarray]:
        result = function(*inputs, setting).astype(ms.float32).asnumpy()  # first: an error under `grad` does harm
        gradients = pull_back(lambda *given: function(*given, setting), inputs, upstream)
        return [result, *(gradient.astype(ms.float32).asnumpy() for gradient in gradients)]

    try:
        got, want = run(fast, *drawn), run(plain, *(tensor.astype(ms.float32) for tensor in drawn))
        return tolerance.mismatch(got, want, cluster.precision, "MindSpore")
    except Exception as error:  # a missing operator, a chip that lacks it, a limit that we don't know of
        return f"it raised {type(error).__name__}: {first_line(error)}"


def pull_back(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], upstream: Tensor) -> tuple[Tensor, ...]:
    """Run `function`, and turn the gradient of its result into those of its inputs."""
    gradients = ms.grad(lambda *given: (function(*given) * upstream).sum(), tuple(range(len(inputs))))(*inputs)
    return gradients if isinstance(gradients, tuple) else (gradients,)
