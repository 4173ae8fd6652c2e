"""Pieces in which each sample has a row of its own, and the memory that they take.

The padding follows a row's last token. Every layer is causal, so no real token sees it, and no mask is needed.
"""

from array import array
from dataclasses import replace
from typing import Any

from ascend_recipes.data.batches.packing import IGNORE, Piece, Sequence
from ascend_recipes.memory.formulas import Layer, MemoryFormula, Setup
from ascend_recipes.memory.workload import PassSize
from common.training.steps import StepBuilder

_MOST_PADDING = 0.25  # of a piece; a second pass costs less than more


class PaddedSteps(StepBuilder):
    """Pads instead of packing: end to end, one sample's state would run on into the next."""

    def passes(self, sequences: list[Sequence]) -> list[Any]:
        if not self.fast.chunked_loss:
            return super().passes(sequences)
        return [_padded(rows) for rows in by_length(sequences, self.max_tokens)]

    def inputs(self, one: Piece | Sequence) -> dict[str, Any]:
        inputs = super().inputs(one)
        if isinstance(one, Piece):
            inputs |= {name: inputs[name].view(len(one.query_lengths), -1) for name in ("input_ids", "position_ids")}
            inputs["attention_mask"] = {"full_attention": None, "linear_attention": None}
        return inputs


def by_length(sequences: list[Sequence], max_tokens: int) -> list[list[Sequence]]:
    """Return groups of at most `max_tokens` once padded, each with its longest first. A longer one goes alone."""
    groups: list[list[Sequence]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if groups and _fits([*groups[-1], sequence], max_tokens):
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return groups


def _fits(rows: list[Sequence], max_tokens: int) -> bool:
    padded, real = len(rows) * (len(rows[0]) - 1), sum(len(row) - 1 for row in rows)
    return padded <= max_tokens and padded - real <= _MOST_PADDING * padded


def _padded(rows: list[Sequence]) -> Piece:
    piece = Piece()
    for row in rows:
        spare = len(rows[0]) - len(row)
        input_ids, labels = row.input_ids + row.input_ids[-1:] * spare, row.labels + array("i", [IGNORE]) * spare
        piece.add(replace(row, input_ids=input_ids, labels=labels))
    return piece


class PaddedMemory(MemoryFormula):
    families = ("qwen3_5_text",)

    def largest_pass(self, setup: Setup) -> PassSize:
        most, alone = self.workload.per_card_max, min(self.workload.longest, setup.max_length)
        piece = 0 if setup.plain else setup.micro_batch_tokens
        computed = max(alone, min(piece, int(most.keys / (1 - _MOST_PADDING))))
        return PassSize(computed, computed, min(most.supervised, most.supervised * computed // most.keys))

    def layer(self, setup: Setup) -> Layer:
        """Return the mean of both kinds of layer. The delta rule works in fp32, with a state for each 64 tokens."""
        config, usual, width = self.shape.config, super().layer(setup), self.device.dtype.itemsize
        heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        convolved = 2 * config.linear_num_key_heads * key + heads * value
        # Fitted to traced steps: transformers' own rule keeps about twice as much as ours.
        rule = 4 * heads * ((4 * key + value + 4 * 64) * (2.2 if setup.plain else 1) + key * value / 64)
        tokens, (_, query, keys, _) = self.largest_pass(setup).computed, self.shape.widths
        linear = tokens * (rule + 2 * width * convolved + 16 * heads * value)
        full = tokens * (width * 2 * (query + keys) + 4 * (query + keys)) + self.score_bytes(setup)[0]
        more = config.layer_types.count("linear_attention") / self.shape.layers * (linear - full)
        return replace(usual, kept=usual.kept + more, spare=usual.spare + linear / (2 if setup.plain else 4))
