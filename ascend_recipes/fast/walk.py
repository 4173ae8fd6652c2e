"""One rank's passes over a step, as tensors, and the order in which the trainer visits them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ascend_recipes.data.batches.schedule import Action, Visit
from ascend_recipes.data.batches.targets import Targets
from ascend_recipes.fast.trunk import TrunkStore


@dataclass(frozen=True)
class ForwardPass:
    """One call of the model."""

    inputs: dict[str, Any]  # the model's keywords
    supervised: int = 0  # its number of targets
    targets: Targets | None = None  # None if it has none


@dataclass(frozen=True)
class Walk:
    """One rank's forward passes over a step, and the order in which they are trained."""

    passes: list[ForwardPass]  # each piece once, after those that it continues: the order of a pass without gradients
    visits: list[Visit]  # the order of training
    filler: dict[str, Any] = field(default_factory=dict)
    store: TrunkStore | None = None
    # A trunk's first pass has no use for its targets, unless it must draw the random numbers of an earlier scoring.
    scores_trunks_twice: bool = False

    def pass_for(self, visit: Visit) -> ForwardPass:
        if visit.piece is None:
            return ForwardPass(self.filler)
        one = self.passes[visit.piece]
        if visit.action is Action.TRAIN:
            return one
        fewer = {} if self.scores_trunks_twice else {name: one.inputs[name][:1] for name in ("sources", "targets")}
        return ForwardPass(one.inputs | fewer | {"runs_again": True})

    def on(self, device: torch.device) -> "Walk":
        """Return the walk with its token ids and indices on the device.

        They go in one copy, since each copy makes the host wait until the card has finished all earlier work.
        """
        leaves, structure = tree_flatten([self.filler, *(one.inputs for one in self.passes)])
        places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        for dtype in {leaves[place].dtype for place in places}:
            alike = [place for place in places if leaves[place].dtype == dtype]
            together = torch.cat([leaves[place].flatten() for place in alike]).to(device)
            for place, sent in zip(alike, together.split([leaves[place].numel() for place in alike]), strict=True):
                leaves[place] = sent.view(leaves[place].shape)
        filler, *inputs = tree_unflatten(leaves, structure)
        passes = [replace(one, inputs=own) for one, own in zip(self.passes, inputs, strict=True)]
        return replace(self, passes=passes, filler=filler)

    @contextlib.contextmanager
    def freeing_its_store(self) -> Iterator[None]:
        """Free the stored keys and values as the block ends. Trainer keeps a step until it has loaded the next."""
        try:
            yield
        finally:
            if self.store:
                self.store.clear()
