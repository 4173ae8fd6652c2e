import random
from collections import Counter

import pytest

from ascend_recipes.data.batches.packing import pack
from ascend_recipes.fast.fast_path import FastPath
from common.training.steps import StepBuilder
from tests.helpers.reference import random_step, sequence
from tests.helpers.support import assign_to_ranks


def computed(share):
    return sum(len(piece.input_ids) for piece in pack(share, 10**6))


@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_is_assigned_once(seed):
    rng = random.Random(seed)
    step, ranks = [s for _ in range(rng.randint(1, 6)) for s in random_step(rng)], rng.randint(1, 9)
    shares = assign_to_ranks(step, ranks, sharing=seed % 2)
    assert len(shares) == ranks
    assert Counter(id(s) for share in shares for s in share) == Counter(map(id, step))


@pytest.mark.parametrize("seed", range(20))
def test_work_is_even_with_lengths_as_unequal_as_real_ones(seed):
    rng = random.Random(seed)
    step = [sequence([1, 2, i + 3, *[7] * int(rng.lognormvariate(5, 0.9))], {2}) for i in range(64)]
    loads = list(map(computed, assign_to_ranks(step, 8)))
    assert max(loads) <= 1.1 * max(sum(loads) / 8, *map(len, step))


def test_samples_behind_one_long_prompt_stay_together():
    step = [sequence([*[prompt] * 500, i, *[9] * 10], {505}) for i in range(8) for prompt in range(4)]
    assert sorted(sorted({s.input_ids[0] for s in share}) for share in assign_to_ranks(step, 4)) == [[0], [1], [2], [3]]
    assert list(map(computed, assign_to_ranks(step, 4))) == [580] * 4


@pytest.mark.parametrize("fast", [FastPath(), FastPath(True, True)], ids=["plain", "packed"])
@pytest.mark.parametrize("seed", range(10))
def test_under_zero_all_ranks_make_as_many_passes_and_the_fillers_weigh_nothing(fast, seed):
    samples = [[s] for s in random_step(random.Random(seed))]
    built = [StepBuilder(fast, 50, rank, 4, even=True)(samples) for rank in range(4)]
    assert len({len(step.walk.passes) for step in built}) == 1
    assert sum(one.supervised for step in built for one in step.walk.passes) == sum(s.supervised for (s,) in samples)
