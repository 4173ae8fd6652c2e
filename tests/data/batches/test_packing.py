import random
from collections import Counter

import pytest

from ascend_recipes.data.batches.packing import IGNORE, pack
from ascend_recipes.data.batches.sampler import StepSampler
from ascend_recipes.fast.fast_path import FastPath
from common.training.steps import StepBuilder
from tests.helpers.reference import random_step, sequence


def predictions(piece):
    """Each target with all the tokens that its source can see, worked out from the layout alone."""
    seen, start = {}, 0
    for queries, keys in zip(piece.query_lengths, piece.key_lengths, strict=True):
        path, start = piece.key_index[start : start + keys], start + keys
        assert path[keys - queries :] == list(range(len(seen), len(seen) + queries))
        for depth in range(keys - queries, keys):
            assert piece.position_ids[path[depth]] == depth
            seen[path[depth]] = tuple(piece.input_ids[i] for i in path[: depth + 1])
    assert len(seen) == len(piece.input_ids)
    return [(seen[source], target) for source, target in zip(piece.sources, piece.targets, strict=True)]


@pytest.mark.parametrize("seed", range(100))
def test_every_label_is_predicted_once_from_exactly_its_own_prefix(seed):
    rng = random.Random(seed)
    sequences, limit = random_step(rng, vocabulary=rng.choice([2, 500])), rng.choice([1, 8, 50, 200, 10_000])
    pieces = pack(sequences, limit)
    wanted = [
        (tuple(s.input_ids[:i]), s.labels[i]) for s in sequences for i in range(1, len(s)) if s.labels[i] != IGNORE
    ]
    assert Counter(pair for piece in pieces for pair in predictions(piece)) == Counter(wanted)
    assert all(len(piece.input_ids) <= limit or len(piece.query_lengths) == 1 for piece in pieces)


@pytest.mark.parametrize("seed", range(50))
def test_a_piece_computes_each_distinct_prefix_once(seed):
    sequences = random_step(random.Random(seed), vocabulary=3)
    (piece,) = pack(sequences, 100_000)
    assert len(piece.input_ids) == len({tuple(s.input_ids[:i]) for s in sequences for i in range(1, len(s))})


def test_short_samples_behind_a_long_prefix_do_not_multiply_the_keys_without_limit():
    pieces = pack([sequence([*range(90), i, 0], {91}) for i in range(100, 200)], 200)
    assert max(len(piece.key_index) for piece in pieces) <= 8 * 200
    assert len(pieces) == 6


def test_an_epoch_has_every_sample_once_and_a_resumed_one_has_the_rest():
    first, second = (list(StepSampler(11, 4, seed=7, epoch=epoch)) for epoch in (0, 1))
    assert [len(step) for step in first] == [4, 4, 3]
    assert sorted(index for step in first for index in step) == list(range(11))
    assert first != second
    assert list(StepSampler(11, 4, seed=7, epoch=1, skip=1)) == second[1:]
    assert list(StepSampler(5, 2, drop_last=True)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("seed", range(30))
def test_ranks_share_a_step_without_loss_or_repeat(seed):
    rng = random.Random(seed)
    samples, ranks = [[s] for s in random_step(rng)], rng.randint(2, 8)
    steps = [StepBuilder(FastPath(True, True), 64, rank, ranks)(samples) for rank in range(ranks)]
    assert all(step.walk.passes and step.counts == steps[0].counts for step in steps)
    trained = [
        t for step in steps for one in step.walk.passes if one.supervised for t in one.inputs["targets"].tolist()
    ]
    assert Counter(trained) == Counter(label for (s,) in samples for label in s.labels if label != IGNORE)


def test_tokens_count_a_shared_prefix_for_each_sample_and_computed_tokens_once():
    samples = [[sequence([1, 2, 3, 4, 5], {3, 4})], [sequence([1, 2, 3, 6, 7, 8], {5})]]
    counts = StepBuilder(FastPath(True, True), 64)(samples).counts
    assert counts == {
        "samples": 2,
        "tokens": 11,
        "computed_tokens": 6,
        "supervised_tokens": 3,
        "attended_pairs": 10 + 9,
    }
