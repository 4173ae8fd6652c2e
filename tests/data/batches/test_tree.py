"""Properties of a tree's pieces and of their order, on seeded random steps."""

import random

import pytest

from ascend_recipes.data.batches import schedule, tree
from ascend_recipes.data.batches.schedule import Action
from tests.helpers.reference import random_step, sequence


def prefixes(sequences):
    return {tuple(one.input_ids[:end]) for one in sequences for end in range(1, len(one))}


def replayed(pieces):
    """Each token's whole prefix, as a store of keys by position would give it, in the order of training."""
    store, first_seen = [], {}
    for action, number in schedule.visits(pieces):
        piece, found, start = pieces[number], [], 0
        for past, queries, keys in zip(piece.pasts, piece.query_lengths, piece.key_lengths, strict=True):
            path = store[:past] + [piece.input_ids[index] for index in piece.key_index[start : start + keys]]
            found += [tuple(path[:end]) for end in range(len(path) - queries + 1, len(path) + 1)]
            start += keys
        if piece.stored or piece.is_trunk:
            store[piece.stored : piece.stored + len(piece.input_ids)] = piece.input_ids
        assert first_seen.setdefault(number, found) == found
        if action is Action.TRAIN:
            yield piece, found


@pytest.mark.parametrize("seed", range(200))
def test_each_token_is_trained_once_behind_its_own_prefix_and_each_target_is_scored_once(seed):
    rng = random.Random(seed)
    sequences = [one for _ in range(rng.randint(1, 3)) for one in random_step(rng, rng.choice([2, 500]))]
    limit = rng.choice([1, 2, 7, 16, 64, 200, 9999])
    spare = rng.choice([0, limit // 2, limit])
    pieces, seen, scored = tree.cut(sequences, limit, limit // 4, spare), [], []
    for piece, found in replayed(pieces):
        assert 0 < len(piece.input_ids) <= limit
        assert [len(prefix) - 1 for prefix in found] == piece.position_ids
        for source, target, owner, offset in zip(
            piece.sources, piece.targets, piece.owners, piece.offsets, strict=True
        ):
            own = piece.sequences[owner]
            assert (found[source], target) == (tuple(own.input_ids[:offset]), own.labels[offset])
            scored.append((id(own), offset))
        seen += found
    assert sorted(seen) == sorted(prefixes(sequences))
    assert len(seen) == tree.Tree(sequences).tokens
    assert sorted(scored) == sorted((id(one), offset) for one in sequences for offset in one.target_offsets())

    held = 0
    for action, number in schedule.visits(pieces):
        if pieces[number].is_held:
            held = len(pieces[number].input_ids) if action is Action.HOLD else 0
        else:
            assert held + len(pieces[number].input_ids) <= limit + spare


def behind(prefix, leaves, length):
    return [sequence([*[1] * prefix, *[2 + i] * (length + 1)], {prefix + length}) for i in range(leaves)]


def test_siblings_share_a_pass_however_long_their_prefix():
    pieces = tree.cut(behind(5000, 12, 20), 100)
    assert [len(piece.pasts) for piece in pieces if not piece.is_trunk] == [5, 5, 2]
    assert [piece.attention_calls(11_000) for piece in pieces[-4:]] == [[], [2, 2, 1], [2, 2, 1], []]


def test_a_sample_just_longer_than_a_piece_runs_only_its_excess_twice():
    assert [(len(piece.input_ids), piece.is_trunk) for piece in tree.cut(behind(0, 1, 110), 100)] == [
        (10, True),
        (100, False),
    ]


def test_a_long_conversation_whose_turns_are_rewritten_fills_its_pieces():
    turns = [sequence([*range(30 * turn), *[9000 + turn] * 31], {30 * turn + 30}) for turn in range(1, 21)]
    assert len(tree.cut(turns, 300)) == 5  # for 1,200 tokens


def test_a_thousand_nested_branches_need_no_recursion_and_no_more_segments_than_a_call_takes():
    sequences = [sequence([*[1] * depth, 2, 3], {depth + 1}) for depth in range(1, 1200)]
    assert sum(len(piece.input_ids) for piece in tree.cut(sequences, 4)) == tree.Tree(sequences).tokens
    (piece,) = tree.cut(sequences, 9999)
    assert piece.attention_calls(10**9) == [1000, 199]


@pytest.mark.parametrize("seed", range(50))
def test_under_zero_all_ranks_take_the_same_actions_and_each_keeps_its_order(seed):
    rng = random.Random(seed)
    by_rank = [tree.cut(random_step(rng), 20) for _ in range(rng.randint(1, 4))] + [[]]
    aligned = schedule.in_step(by_rank)
    assert len({tuple(visit.action for visit in order) for order in aligned}) == 1
    for order, pieces in zip(aligned, by_rank, strict=True):
        assert [visit for visit in order if visit.piece is not None] == schedule.visits(pieces)
    assert all(any(visit.piece is not None for visit in together) for together in zip(*aligned, strict=True))
