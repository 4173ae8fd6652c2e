"""Optimizer steps as Trainer loads them: each is the tensors of this rank's forward passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ascend_recipes.data.batches import padding, schedule, tree
from ascend_recipes.data.batches.assignment import SplitStep, filler_for, split_step
from ascend_recipes.data.batches.packing import KEYS_FOR_EACH_TOKEN, Piece, Sample, Sequence, pack
from ascend_recipes.data.batches.sampler import StepSampler
from ascend_recipes.data.batches.schedule import Action, Visit
from ascend_recipes.data.batches.targets import Targets
from ascend_recipes.data.batches.tree import TreePiece
from ascend_recipes.fast.blocks import pictures
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.fast.piece_forward import model_inputs, padded_inputs
from ascend_recipes.fast.trunk import Past, TrunkStore, writes_behind
from ascend_recipes.fast.walk import ForwardPass, Walk
from common.objectives import NextToken, Objective

_HELD_SHARE = 4  # a held trunk takes room from its leaves' pieces: at most a quarter


class StepLoader(torch.utils.data.DataLoader):
    """A loader whose every item is one optimizer step."""

    batch_sampler: StepSampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch = epoch


@dataclass(frozen=True)
class Step:
    """One optimizer step, as one rank runs it. All but `walk` is the same on every rank."""

    walk: Walk
    objective: Objective
    denominator: float  # what the summed loss of all ranks is divided by
    counts: Mapping[str, int]  # of samples, tokens and attended pairs, for the speed and the summary
    # Whether the objective must see several passes at once, so that they are scored once before they are trained.
    needs_joint_scoring: bool


@dataclass(frozen=True)
class StepBuilder:
    """Turns a step's samples into forward passes that each stand alone. A recipe may override `passes` and `inputs`."""

    fast: FastPath
    max_tokens: int
    rank: int = 0
    ranks: int = 1
    even: bool = False  # under ZeRO, each pass is a collective, so all ranks must make as many
    objective: Objective = field(default_factory=NextToken, kw_only=True)
    held_tokens: int = field(default=0, kw_only=True)  # of a trunk, whose activations fit beside a full piece's

    def __call__(self, samples: list[Sample]) -> Step:
        objective = self.objective
        split = split_step(
            samples, self.passes, self.rank, self.ranks, self.fast.packing, self.even, objective.couples_sequences
        )
        if objective.couples_sequences:
            needs_joint_scoring = split.splits_samples
        else:
            needs_joint_scoring = split.splits_sequences and not objective.sums_over_targets
        counts = split.counts | {"attended_pairs": split.attended_pairs}
        if run_twice := sum(len(piece.input_ids) for piece in _trunks_in(split) if not piece.is_held):
            counts["forward_only_tokens"] = run_twice
        walk = replace(self._walk(split, samples), scores_trunks_twice=needs_joint_scoring)
        return Step(walk, objective, objective.denominator(samples), counts, needs_joint_scoring)

    def _walk(self, split: SplitStep, samples: list[Sample]) -> Walk:
        """Return this rank's passes, with one visit to each."""
        passes = [
            ForwardPass(self.inputs(one), supervised, Targets.of(one) if supervised else None)
            for one, supervised in split.own
        ]
        return Walk(passes, [Visit(Action.TRAIN, number) for number in range(len(passes))])

    def passes(self, sequences: list[Sequence]) -> list[Any]:
        """Cut one rank's sequences into forward passes: pieces or, for the stock loss, the sequences as they are."""
        if not self.fast.chunked_loss:
            return sequences
        if self.fast.padded_pieces:
            return padding.pad(sequences, self.max_tokens)
        return pack(sequences, self.max_tokens if self.fast.packing else 0)

    def inputs(self, one: Piece | Sequence) -> dict[str, Any]:
        """Return the model's keywords for one forward pass."""
        if isinstance(one, Piece):
            return dict(padded_inputs(one) if self.fast.padded_pieces else model_inputs(one, self.fast.packing))
        inputs = pictures.model_inputs([list(one.input_ids)], list(one.positions(0, len(one))))
        labels = torch.tensor([list(one.labels)])
        return pictures.without_default_positions(inputs) | {"labels": labels, "use_cache": False}


class TreeSteps(StepBuilder):
    """Cuts a step as a tree, in which a piece may continue another. Without packing, it is a `StepBuilder`."""

    def _walk(self, split: SplitStep, samples: list[Sample]) -> Walk:
        """Return this rank's passes, in an order in which a trunk's keys and values are there for its leaves."""
        walk = super()._walk(split, samples)
        if not _trunks_in(split):
            return walk
        own = split.by_rank[self.rank]
        visits = schedule.in_step(split.by_rank)[self.rank] if self.even else schedule.visits(own)
        store = _store_for(own)
        for piece, one in zip(own, walk.passes, strict=False):  # fillers follow
            if piece.stored or piece.is_trunk:
                one.inputs["past"] = Past(store, piece.stored, piece.pasts, piece.is_trunk)
        filler = self.inputs(self.passes([filler_for(samples)])[0])
        return Walk(walk.passes, visits or [Visit(Action.TRAIN, 0)], filler, store)

    def passes(self, sequences: list[Sequence]) -> list[Any]:
        if not self.fast.packing:
            return super().passes(sequences)
        if self.ranks > 1 or self.even:  # DDP and ZeRO need each forward pass to be followed by its own backward pass
            return tree.cut(sequences, self.max_tokens)
        return tree.cut(sequences, self.max_tokens, self.max_tokens // _HELD_SHARE, self.held_tokens)

    def inputs(self, one: Piece | Sequence) -> dict[str, Any]:
        inputs = super().inputs(one)
        if isinstance(one, TreePiece):
            if calls := one.attention_calls(KEYS_FOR_EACH_TOKEN * self.max_tokens):
                inputs["calls"] = calls
            if not one.targets:  # one that counts for nothing, since some of a card's operators take no empty tensor
                inputs["sources"] = inputs["targets"] = torch.zeros(1, dtype=torch.long)
        return inputs


def _trunks_in(split: SplitStep) -> list[TreePiece]:
    """Return the pieces, of all ranks, that others continue."""
    return [piece for pieces in split.by_rank for piece in pieces if isinstance(piece, TreePiece) and piece.is_trunk]


def _store_for(pieces: list[TreePiece]) -> TrunkStore:
    sizes = [(piece.stored, len(piece.input_ids), piece.is_trunk) for piece in pieces]
    ends = [stored + tokens for stored, tokens, is_trunk in sizes if writes_behind(stored, tokens, is_trunk)]
    return TrunkStore(max((piece.stored for piece in pieces), default=0), max(ends, default=0))
