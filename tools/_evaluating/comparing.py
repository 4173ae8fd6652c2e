"""Telling a real difference between two models from chance."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.stats import binomtest, bootstrap

from ascend_recipes.answers.judging.ranking import Ranking
from ascend_recipes.answers.judging.scores import Scores
from ascend_recipes.base.score_names import OF_PREFERENCES, REWARD, TITLES

UNCLEAR = "too few rows to tell"
ONLY_GUESSING = "not above guessing"  # the verdict on a model that would otherwise be called better
VERDICTS = ("better", "worse", UNCLEAR, "no change")
_FEWEST_CHANGED = 6  # rows. Five that all move one way are still chance one time in sixteen, whatever a bootstrap says
_RESAMPLES_FOR_F1 = 2_000


def compare(first: Scores, second: Scores, names: Iterable[str] = TITLES) -> dict[str, dict[str, Any]]:
    """Return each score's change, second minus first, with a 95% interval from drawing the same rows for both."""
    changes = {}
    for name in (name for name in names if name in first.tallies and name in second.tallies):
        (old, counts), (new, new_counts) = first.tallies[name], second.tallies[name]
        is_paired = (counts > 0) & (counts == new_counts)  # a reward may judge one model's answer, and not the other's
        if not is_paired.any():
            continue
        rows = tuple(column[is_paired] for column in (old, new, counts))
        is_a_share = _is_a_share(name, old, counts) and _is_a_share(name, new, new_counts)
        changes[name] = _change(rows, _difference, -1 if name == "loss" else 1, is_a_share)
        if name == "loss":  # perplexity says nothing new, so the verdict is the loss's
            changes["perplexity"] = _change(rows, _in_perplexity, -1) | {"verdict": changes[name]["verdict"]}
    if (before := first.classified) and (after := second.classified):
        interval = interval_by_weights(first.groups, lambda drawn: after.macro_f1(drawn) - before.macro_f1(drawn))
        changed = len(np.unique(first.groups[before.predicted != after.predicted]))
        difference = after.macro_f1() - before.macro_f1()
        cases = len(np.unique(first.groups))
        changes["macro_f1"] = _judged(difference, _with_width(interval, cases, lowest=-1), cases, changed, 1)
    if first.ranking and second.ranking:
        changes[OF_PREFERENCES] = _change_of_ranking(first.ranking, second.ranking, first.row_groups)
    return changes


def against_an_even_chance(points: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Return how far the mean of some points, each from 0 to 1, is from a half. Those of a group are drawn together."""
    counts = np.bincount(groups)
    rows = counts[counts > 0] / 2, np.bincount(groups, points)[counts > 0], counts[counts > 0]
    change = _change(rows, _difference, 1)
    return change | {"interval": _with_width(change["interval"], len(rows[0]), lowest=-0.5, highest=0.5)}


def _change_of_ranking(before: Ranking, after: Ranking, groups: np.ndarray) -> dict[str, Any]:
    interval = interval_by_weights(groups, lambda drawn: after.accuracy(drawn) - before.accuracy(drawn))
    interval = _with_width(interval, after.cases(groups), lowest=-1)
    changed = len(np.unique(groups[after.differs_from(before)]))
    return _judged(after.accuracy() - before.accuracy(), interval, len(np.unique(groups)), changed, 1)


def intervals(scores: Scores) -> dict[str, list[float] | None]:
    """Return the 95% intervals of one model's reward, preference accuracy, accuracy and macro-F1, if it has them."""
    found: dict[str, list[float] | None] = {}
    if scores.ranking:
        found[OF_PREFERENCES] = interval_of_ranking(scores.ranking, scores.row_groups)
    if REWARD in scores.tallies:
        found[REWARD] = _interval_of_reward(*scores.tallies[REWARD])
    if scores.classified:
        sums, counts = scores.tallies["accuracy"]
        cases = int(np.count_nonzero(counts))
        found["accuracy"] = _wilson(sums.sum() / counts.sum(), cases)
        found["macro_f1"] = _with_width(interval_by_weights(scores.groups, scores.classified.macro_f1), cases)
    return found


def interval_of_ranking(ranking: Ranking, groups: np.ndarray) -> list[float]:
    return _wilson(ranking.accuracy(), ranking.cases(groups))


def _interval_of_reward(sums: np.ndarray, counts: np.ndarray) -> list[float] | None:
    """Return the interval of a mean reward, or None if all rows have one value, whose range is not known."""
    rewarded = np.flatnonzero(counts)
    if _is_a_share(REWARD, sums, counts):
        return _wilson(sums.sum() / counts.sum(), len(rewarded))
    interval = interval_by_weights(rewarded, lambda drawn: drawn @ sums[rewarded] / (drawn @ counts[rewarded]))
    return None if interval and np.isclose(interval[0], interval[1]) else interval


def _is_a_share(name: str, sums: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a score is a share, and each row is either wholly right or wholly wrong."""
    return name not in ("loss", "chrf") and bool(((sums == 0) | (sums == counts)).all())


def _wilson(share: float, cases: int) -> list[float]:
    """Return Wilson's interval. A bootstrap of rows that are all right would promise 100% to 100%."""
    return [float(edge) for edge in binomtest(round(cases * share), int(cases)).proportion_ci(method="wilson")]


def _with_width(interval: list[float] | None, cases: int, lowest: float = 0, highest: float = 1) -> list[float] | None:
    """Return a bootstrap's interval for a figure from `lowest` to `highest`, or Wilson's if all rows agree.

    Wilson's says what share of rows may differ although none here does. Those may lie at either end of the range.
    """
    if not (interval and np.isclose(interval[0], interval[1])):
        return interval
    value, unseen = interval[0], _wilson(0, cases)[1]
    return [value - unseen * (value - lowest), value + unseen * (highest - value)]


def sort_by_verdict(changes: dict[str, dict[str, Any]], judged_by: Iterable[str]) -> dict[str, list[str]]:
    """Return the names of the scores that have each verdict, for the verdicts that some score has."""
    names = [name for name in judged_by if name in changes and name != "perplexity"]
    found = {kind: [name for name in names if changes[name]["verdict"] == kind] for kind in VERDICTS}
    return {kind: names for kind, names in found.items() if names}


def overall(by_verdict: dict[str, list[str]]) -> str:
    return "mixed" if by_verdict.keys() >= {"better", "worse"} else next(iter(by_verdict))


def _difference(old: np.ndarray, new: np.ndarray, counts: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the change in a score's mean."""
    return (new - old).sum(axis) / counts.sum(axis)


def _in_perplexity(old: np.ndarray, new: np.ndarray, counts: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the change in perplexity, given the summed losses."""
    before, after = (np.exp(np.minimum(sums.sum(axis) / counts.sum(axis), 700)) for sums in (old, new))
    return after - before


def _change(rows: tuple[np.ndarray, ...], statistic: Any, good_sign: int, is_a_share: bool = False) -> dict[str, Any]:
    """Return one score's difference, its bootstrap interval and a verdict. `good_sign` is -1 if lower is better."""
    changed, interval = int((~np.isclose(rows[0], rows[1], rtol=1e-6)).sum()), None
    if len(rows[0]) > 1:
        drawn = bootstrap(rows, statistic, paired=True, batch=100, method="percentile", rng=np.random.default_rng(0))
        interval = [float(edge) for edge in drawn.confidence_interval]
    if is_a_share:
        interval = _with_width(interval, len(rows[0]), lowest=-1)
    return _judged(float(statistic(*rows)), interval, len(rows[0]), changed, good_sign)


def _judged(difference: float, interval: list[float] | None, rows: int, changed: int, good_sign: int) -> dict[str, Any]:
    verdict = UNCLEAR
    if interval and changed >= _FEWEST_CHANGED and interval[0] * interval[1] > 0:
        verdict = "better" if interval[0] * good_sign > 0 else "worse"
    elif not changed and rows >= _FEWEST_CHANGED:
        verdict = "no change"
    return {"difference": difference, "interval": interval, "rows": rows, "verdict": verdict}


def interval_by_weights(groups: np.ndarray, statistic: Callable[[np.ndarray], float]) -> list[float] | None:
    """Return the bootstrap interval of a score that is no mean.

    Answers that have one number in `groups` are drawn together. `statistic` gets how often each answer was drawn.
    """
    rows, row_of_answer = np.unique(groups, return_inverse=True)
    if len(rows) < 2:
        return None
    drawn = bootstrap(
        [np.arange(len(rows))],
        lambda draw: statistic(np.bincount(draw, minlength=len(rows))[row_of_answer]),
        n_resamples=_RESAMPLES_FOR_F1,
        vectorized=False,
        batch=100,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return [float(edge) for edge in drawn.confidence_interval]
