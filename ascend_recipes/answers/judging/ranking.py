"""Preference accuracy: how often a measure of answers puts the preferred one above the other."""

import numpy as np


class Ranking:
    """Some rows' answers, each with a value. A tie counts half.

    `values` and `tokens` are [rows, 2]: of the preferred and the dispreferred answer. An absent one has no tokens.
    A pair's answers are compared with each other. Rated answers have no partner, so each good one meets every bad one.
    """

    def __init__(self, values: np.ndarray, tokens: np.ndarray) -> None:
        has_good, has_bad = (tokens > 0).T
        self._is_pair, self._is_good, self._is_bad = has_good & has_bad, has_good & ~has_bad, has_bad & ~has_good
        self.wins = (1 + np.sign(values[:, 0] - values[:, 1])) / 2  # of the rows that are pairs
        self._places = np.unique(np.where(has_good, values[:, 0], values[:, 1]), return_inverse=True)[1]

    @classmethod
    def by_likelihood(cls, logprobs: np.ndarray, tokens: np.ndarray) -> "Ranking":
        """Rank by the mean log-probability of a token. The sum would favour short answers."""
        return cls(logprobs / np.maximum(tokens, 1), tokens)

    @property
    def has_pairs(self) -> bool:
        return bool(self._is_pair.any())

    @property
    def is_defined(self) -> bool:
        return self.has_pairs or bool(self._is_good.any() and self._is_bad.any())

    def differs_from(self, other: "Ranking") -> np.ndarray:
        """Return whether each row is ranked otherwise there."""
        return self.wins != other.wins if self.has_pairs else self._places != other._places

    def cases(self, groups: np.ndarray) -> int:
        """Return how many independent comparisons the accuracy rests on. Rows that share a group count once.

        For rated answers that is the number with the rarer rating, which never understates the accuracy's variance.
        """
        kinds = [self._is_pair] if self.has_pairs else [self._is_good, self._is_bad]
        return min(len(np.unique(groups[rows])) for rows in kinds)

    def accuracy(self, weights: np.ndarray | None = None) -> float:
        """Return the share of comparisons that come out right, with each row counted `weights` times."""
        weights = np.ones(len(self.wins)) if weights is None else weights
        if self.has_pairs:
            right, compared = (weights * self.wins)[self._is_pair].sum(), weights[self._is_pair].sum()
        else:
            good, bad = (np.bincount(self._places, weights * rows) for rows in (self._is_good, self._is_bad))
            right, compared = (good * (np.cumsum(bad) - bad / 2)).sum(), good.sum() * bad.sum()
        return float(right / compared) if compared else 0.5  # a bootstrap may draw only one kind
