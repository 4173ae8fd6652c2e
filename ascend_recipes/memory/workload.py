"""How large a run's forward passes get, found from its own samples."""

import math
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from ascend_recipes.data.batches.packing import KEYS_FOR_EACH_TOKEN, Sample
from ascend_recipes.data.batches.sampler import StepSampler
from ascend_recipes.data.batches.tree import Tree
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.memory.pictures import PictureCounts

_SURVEYED = 512  # samples, beside the longest ones
_SURVEYED_TOKENS = 2**22  # or long samples would keep the user waiting


@dataclass(frozen=True)
class PassSize:
    """One forward pass, in tokens."""

    computed: int
    keys: int  # the length of every segment's path, end to end
    supervised: int
    segments: int = 1
    trunk: int = 0  # tokens before it whose keys, values and their gradients are stored

    @classmethod
    def of(cls, samples: list[Sample]) -> "PassSize":
        """Return the sizes of one piece that holds all these samples."""
        sequences = [sequence for sample in samples for sequence in sample]
        keys = sum(len(sequence) - 1 for sequence in sequences)
        return cls(Tree(sequences).tokens, keys, sum(sequence.supervised for sequence in sequences), len(sequences))


@dataclass(frozen=True)
class Workload:
    longest: int  # tokens of the longest sequence
    per_card_max: PassSize  # the largest counts of tokens, keys and targets that one card gets in a step
    longest_shared: int = 0  # prefix of two sequences of a step
    longest_prompt: int = 0  # tokens before a sample's first target
    longest_answer: int = 0  # the most targets of one sequence
    pictures: PictureCounts = field(default_factory=PictureCounts)

    @classmethod
    def of(cls, steps: list[list[Sample]], longest: int) -> "Workload":
        """Measure some steps of one card."""
        passes = [PassSize.of(step) for step in steps]
        most = {name: max(getattr(one, name) for one in passes) for name in vars(passes[0])}
        trees = [Tree(sequence for sample in step for sequence in sample) for step in steps]
        return cls(
            longest,
            PassSize(**most),
            longest_shared=max(max(tree.shared) for tree in trees),
            longest_prompt=max(min(sample[0].target_offsets(), default=0) for step in steps for sample in step),
            longest_answer=max(sequence.supervised for tree in trees for sequence in tree.sequences),
        )

    def largest_pass(self, piece: int, max_length: int) -> PassSize:
        """Return the largest pass under that piece size. With a `piece` of 0, sequences run one at a time."""
        most, alone = self.per_card_max, min(self.longest, max_length)
        if not piece:
            return PassSize(alone, alone, int(most.supervised * alone / most.computed))
        if most.computed <= piece:
            computed = max(most.computed, min(alone, piece))
            keys = max(computed, min(most.keys, KEYS_FOR_EACH_TOKEN * piece))
            return PassSize(computed, keys, most.supervised, most.segments)
        shared = min(self.longest_shared, alone - 1)
        share = min(1.0, piece / max(1, most.computed - shared))  # of a step's leaves, in one piece
        keys = max(piece, min(int(most.keys * share), KEYS_FOR_EACH_TOKEN * piece))
        if shared > KEYS_FOR_EACH_TOKEN * piece:  # attention then keeps no copy of a path
            keys = piece
        supervised = max(int(most.supervised * share), min(piece, self.longest_answer))
        return PassSize(piece, keys, supervised, math.ceil(most.segments * share), max(shared, alone - 1 - piece))


def survey(data: Data, samples_for_each_card: int) -> Workload:
    """Measure the worst step and some usual ones."""
    steps = [longest_step(data.train, samples_for_each_card)]
    most = min(_SURVEYED, _SURVEYED_TOKENS // data.longest) // samples_for_each_card + 1
    steps += usual_steps(data.train, samples_for_each_card, most)
    found = Workload.of([[data.train[index] for index in step] for step in steps], data.longest)
    return replace(found, pictures=PictureCounts.of(data))


def longest_step(samples: Samples, size: int) -> list[int]:
    """Return a step of the samples with the most tokens, and the one with the longest sequence."""
    tokens = samples.tokens()
    tokens[samples.column("length").argmax()] = np.inf
    return np.argsort(tokens, kind="stable")[-size:].tolist()


def usual_steps(samples: Samples, size: int, most: int) -> list[list[int]]:
    """Return up to `most` randomly drawn steps."""
    return list(islice(StepSampler(len(samples), size, seed=0, drop_last=len(samples) >= size), most))
