"""Attention for a chip with no fused kernel: a block of queries at a time, so that no square matrix exists."""

import functools

import torch
from peft import PeftModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import attention, fast_path
from ascend_recipes.fast.attention import SegmentLayout
from ascend_recipes.fast.cards import attention_check, npu
from ascend_recipes.fast.cards.operators import Operator
from ascend_recipes.fast.families import WITH_LEAN_LAYER
from ascend_recipes.memory.formulas import MemoryFormula, Setup

BLOCK = 256  # queries; with 28 heads and 8,192 keys, 224 MiB for each fp32 copy of the scores
NAME = "attention_in_blocks"


def enable(
    model: PeftModel, longest: int, plain: bool, device: Device, choices: OperatorChoices | None = None
) -> fast_path.FastPath:
    """Switch the fast path on, with attention in blocks and the two operators that these chips may have."""
    checks = functools.partial(attention_check.checks, attend)
    own = {NAME: Operator(checks, lambda model: attention.use_kernel(model, attend))}
    if device.type == "npu" and model.config.model_type in WITH_LEAN_LAYER:
        own |= {name: npu.OPERATORS[name] for name in ("npu_rms_norm", "npu_swiglu")}
    return fast_path.enable(model, longest, plain, device, choices, own)


def attend(query: Tensor, key: Tensor, value: Tensor, layout: SegmentLayout, scale: float) -> Tensor:
    """Compute attention over a piece. Each tensor is [tokens, heads, size]."""
    keys, values = (layout.paths(tensor).split(layout.key_lengths) for tensor in (key, value))
    results = []
    for queries, path, contents in zip((query * scale).split(layout.query_lengths), keys, values, strict=True):
        # Softmax ignores what all keys have in common. In Qwen2 that is large, and would take all of fp16's digits.
        path = path - path.detach().float().mean(0).to(path.dtype)
        end = len(path) - len(queries)
        for block in queries.split(BLOCK):
            end += len(block)
            results.append(
                checkpoint(_block, block, path, contents, end, use_reentrant=False, preserve_rng_state=False)
            )
    return torch.cat(results)


def _block(query: Tensor, key: Tensor, value: Tensor, end: int) -> Tensor:
    """Attend for one block, whose last query sees the keys up to `end`. Heads that share a key make one product."""
    (tokens, heads, size), groups = query.shape, key.shape[1]
    scores = query.transpose(0, 1).reshape(groups, -1, size) @ key[:end].permute(1, 2, 0)
    places = torch.arange(end, dtype=torch.int32, device=query.device)
    ahead = places > places[end - tokens :].unsqueeze(1)
    weights = scores.float().view(heads, tokens, end).masked_fill(ahead, -1e30).softmax(-1).to(value.dtype)
    return (weights.view(groups, -1, end) @ value[:end].transpose(0, 1)).view(heads, tokens, -1).transpose(0, 1)


class BlockMemory(MemoryFormula):
    takes_deepspeed = False

    def score_bytes(self, setup: Setup) -> tuple[float, float]:
        if not self.path(setup).packing:
            return super().score_bytes(setup)
        keys = min(self.workload.longest, setup.max_length)
        # Each layer keeps a copy of a trunk's keys, less their mean.
        centred = self.largest_pass(setup).trunk * self.shape.widths[2] * self.device.dtype.itemsize
        return centred, 12 * self.shape.config.num_attention_heads * min(BLOCK, keys) * keys
