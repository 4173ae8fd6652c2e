"""Optimizer steps as Trainer loads them: each is the tensors of this rank's forward passes."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ascend_recipes.data.batches import schedule, tree
from ascend_recipes.data.batches.assignment import filler_for, split_step
from ascend_recipes.data.batches.packing import KEYS_FOR_EACH_TOKEN, Piece, Sample, Sequence, pack
from ascend_recipes.data.batches.sampler import StepSampler
from ascend_recipes.data.batches.schedule import Action, Visit
from ascend_recipes.data.batches.targets import Targets
from ascend_recipes.data.batches.tree import TreePiece
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.fast.piece_forward import model_inputs
from ascend_recipes.fast.trunk import Past, TrunkStore, writes_behind
from ascend_recipes.fast.walk import Walk, passes_of
from common.objectives import NextToken, Objective

_HELD_SHARE = 4  # a held trunk takes room from its leaves' pieces: at most a quarter


class StepLoader(torch.utils.data.DataLoader):
    """A loader whose every item is one optimizer step."""

    batch_sampler: StepSampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch = epoch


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

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        """Return the step as `split_step` does, with each pass as the model's keywords.

        It also has the `denominator` of the loss, and each pass's `targets`, which are None for a filler.
        """
        whole = self.objective.couples_sequences
        step = split_step(samples, self.passes, self.rank, self.ranks, self.fast.packing, self.even, whole)
        return step | {
            "pieces": [(self.inputs(one), supervised) for one, supervised in step["pieces"]],
            "targets": [Targets.of(one) if supervised else None for one, supervised in step["pieces"]],
            "denominator": self.objective.denominator(samples),
        }

    def passes(self, sequences: list[Sequence]) -> list[Any]:
        """Cut one rank's sequences into forward passes: pieces or, for the stock loss, the sequences as they are."""
        if not self.fast.chunked_loss:
            return sequences
        return pack(sequences, self.max_tokens if self.fast.packing else 0)

    def inputs(self, one: Piece | Sequence) -> dict[str, Any]:
        """Return the model's keywords for one forward pass."""
        if isinstance(one, Piece):
            return dict(model_inputs(one, self.fast.packing))
        ids, labels = torch.tensor([list(one.input_ids)]), torch.tensor([list(one.labels)])
        return {"input_ids": ids, "labels": labels, "use_cache": False}


class TreeSteps(StepBuilder):
    """Cuts a step as a tree, in which a piece may continue another. Without packing, it is a `StepBuilder`."""

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        """Return the step as `StepBuilder` does. If any rank has a trunk, it also has a `walk`.

        `pieces` and `targets` then list a trunk twice, first with no targets. So a loop that runs each of them forward
        and backward still gets the step's gradient; the walk gets it sooner.
        """
        step = super().__call__(samples)
        by_rank = step.pop("by_rank")
        trunks = [piece for pieces in by_rank for piece in pieces if isinstance(piece, TreePiece) and piece.is_trunk]
        if not trunks:
            return step
        own = by_rank[self.rank]
        visits = schedule.in_step(by_rank)[self.rank] if self.even else schedule.visits(own)
        store = _store_for(own)
        for piece, (inputs, _) in zip(own, step["pieces"], strict=False):  # fillers follow
            if piece.stored or piece.is_trunk:
                inputs["past"] = Past(store, piece.stored, piece.pasts, piece.is_trunk)
        filler = self.inputs(self.passes([filler_for(samples)])[0])
        walk = Walk(passes_of(step), visits or [Visit(Action.TRAIN, 0)], filler, store)
        step["counts"]["forward_only_tokens"] = sum(len(piece.input_ids) for piece in trunks if not piece.is_held)
        listed = [walk.pass_for(visit) for visit in walk.visits]
        pieces = [(one.inputs, one.supervised) for one in listed]
        return step | {"walk": walk, "pieces": pieces, "targets": [one.targets for one in listed]}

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


def _store_for(pieces: list[TreePiece]) -> TrunkStore:
    sizes = [(piece.stored, len(piece.input_ids), piece.is_trunk) for piece in pieces]
    ends = [stored + tokens for stored, tokens, is_trunk in sizes if writes_behind(stored, tokens, is_trunk)]
    return TrunkStore(max((piece.stored for piece in pieces), default=0), max(ends, default=0))
