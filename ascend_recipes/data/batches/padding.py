"""Pieces in which each sequence has a row of its own, for a model whose state would run on into a packed neighbour.

The padding follows a row's last token. Every layer is causal, so no real token sees it, and no mask is needed.
"""

from array import array
from dataclasses import replace

from ascend_recipes.data.batches.packing import IGNORE, Piece, Sequence

MOST_PADDING = 0.25  # of a piece; a second pass costs less than more


def pad(sequences: list[Sequence], max_tokens: int) -> list[Piece]:
    """Return pieces whose sequences have one length, and lie end to end."""
    return [_padded(rows) for rows in _by_length(sequences, max_tokens)]


def _by_length(sequences: list[Sequence], max_tokens: int) -> list[list[Sequence]]:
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
    return padded <= max_tokens and padded - real <= MOST_PADDING * padded


def _padded(rows: list[Sequence]) -> Piece:
    piece = Piece()
    for row in rows:
        spare = len(rows[0]) - len(row)
        input_ids, labels = row.input_ids + row.input_ids[-1:] * spare, row.labels + array("i", [IGNORE]) * spare
        piece.add(replace(row, input_ids=input_ids, labels=labels))
    piece.sequences = rows  # an objective must not see the padding
    return piece
