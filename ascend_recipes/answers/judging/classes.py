"""The scores of a model that answers with labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Classified:
    """Expected and predicted labels, as indices into `labels`. An answer that is no label has the next index."""

    def __init__(self, labels: Sequence[str], expected: list[str], predicted: list[str]) -> None:
        self.labels, index = list(labels), {label: number for number, label in enumerate(labels)}
        self.expected = np.array([index[label] for label in expected])
        self.predicted = np.array([index.get(text, len(labels)) for text in predicted])

    def macro_f1(self, weights: np.ndarray | None = None) -> float:
        """Return the mean F1 of the classes that some row has. A row counts as often as its weight says."""
        right, expected, predicted = self._counts(weights)
        present = expected > 0
        return float((2 * right[present] / (expected + predicted)[present]).mean())

    def by_class(self) -> dict[str, dict[str, Any]]:
        """Return each expected label's precision, recall, F1 and rows. One that is never predicted has precision 0."""
        return {
            label: {
                "precision": right / predicted if predicted else 0.0,
                "recall": right / rows,
                "f1": 2 * right / (rows + predicted),
                "rows": int(rows),
            }
            for label, right, rows, predicted in zip(self.labels, *self._counts(None).tolist(), strict=True)
            if rows
        }

    def confusion(self) -> np.ndarray:
        """Return the counts by expected and predicted label. The last column is of answers that are no label."""
        counts = np.zeros((len(self.labels), len(self.labels) + 1), int)
        np.add.at(counts, (self.expected, self.predicted), 1)
        return counts

    def _counts(self, weights: np.ndarray | None) -> np.ndarray:
        """Return, for each label, how often it was rightly predicted, expected and predicted."""
        weights, size = np.ones(len(self.expected)) if weights is None else weights, len(self.labels)
        right = np.bincount(self.expected, weights * (self.expected == self.predicted), size)
        predicted = np.bincount(self.predicted, weights, size)[:size]
        return np.stack([right, np.bincount(self.expected, weights, size), predicted])
