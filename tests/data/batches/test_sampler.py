"""Steps that are sized in tokens."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ascend_recipes.data.batches.sampler import TokenSampler


@pytest.mark.parametrize("seed", range(40))
def test_each_epoch_has_every_sample_once_in_as_many_steps_of_nearly_equal_tokens(seed):
    rng = random.Random(seed)
    tokens = np.array([rng.choice([2, 40, rng.randint(2, 2048)]) for _ in range(rng.randint(1, 300))], float)
    first = TokenSampler(len(tokens), rng.choice([1, 500, 4096, 10**7]), seed, tokens=tokens)
    for epoch in range(3):
        steps = list(replace(first, epoch=epoch))
        assert len(steps) == len(first) and all(steps)
        assert sorted(index for step in steps for index in step) == list(range(len(tokens)))
        assert list(replace(first, epoch=epoch, skip=len(steps) // 2)) == steps[len(steps) // 2 :]
        mean = tokens.sum() / len(steps)
        if mean >= tokens.max():
            assert all(abs(tokens[step].sum() - mean) <= tokens.max() for step in steps)
            assert abs(len(steps) - tokens.sum() / first.step_size) <= 1
