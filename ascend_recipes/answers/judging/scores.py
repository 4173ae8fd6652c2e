"""One model's scores over all rows."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.classes import Classified
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.metrics import as_a_label, metrics, right_fields
from ascend_recipes.answers.judging.ranking import Ranking
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.answers.judging.task import LABELS
from ascend_recipes.base.score_names import OF_PREFERENCES, REWARD, TITLES

_MOST_FIELDS = 100  # where the keys are data themselves, there is no end of them


@dataclass
class Results:
    """One model's losses and answers on an `EvalSet`."""

    losses: list[float] = field(default_factory=list)  # summed over each row's tokens; a server gives none
    answers: list[Answer] = field(default_factory=list)
    precision: str = ""
    dispreferred_losses: list[float] = field(default_factory=list)  # of rejected answers, and those rated as bad


class Scores:
    """One model's metrics for each answer, and their totals for each row.

    Most scores are a sum over a count, and `tallies` keeps both for each row. Duplicate rows count as one, and so
    do preferences on one prompt.
    """

    def __init__(self, eval_set: EvalSet, results: Results, rewards: Rewards | None = None) -> None:
        self.results, self._expected = results, [question.expected for question in eval_set.questions]
        pairs = zip(results.answers, self._expected, strict=True)
        self.metrics = [metrics(answer, expected, eval_set.task) for answer, expected in pairs]
        if rewards:
            rewarded = rewards.score(eval_set.prompts, [rewards.ids_of(answer) for answer in results.answers])
            for given, one in zip(self.metrics, rewarded, strict=True):
                given |= {} if one.total is None else {REWARD: one.total}
        group = np.unique(eval_set.keys, return_inverse=True)[1]
        self.groups = group[[question.row for question in eval_set.questions]]  # each answer's place in a tally
        self.tallies: dict[str, np.ndarray] = {}
        if results.losses and eval_set.tokens.any():
            self.tallies["loss"] = np.stack([np.bincount(group, results.losses), np.bincount(group, eval_set.tokens)])
        for place, given in zip(self.groups, self.metrics, strict=True):
            for name, value in given.items():
                if name not in self.tallies:
                    self.tallies[name] = np.zeros((2, group.max() + 1))
                self.tallies[name][:, place] += value, 1
        self.row_groups, self.ranking = group, None
        if eval_set.answer_tokens is not None and results.losses:
            self.logprobs = -np.stack([results.losses, results.dispreferred_losses], axis=1)
            ranking = Ranking.by_likelihood(self.logprobs, eval_set.answer_tokens)
            self.ranking = ranking if ranking.is_defined else None
        self.classified = None
        if eval_set.task.kind == LABELS:
            predicted = list(map(as_a_label, results.answers, self._expected))
            self.classified = Classified(eval_set.task.labels, [answer.text for answer in self._expected], predicted)

    @property
    def means(self) -> dict[str, float | None]:
        """Each score over all rows, or None for one that applies to no row."""
        means = {name: float(sums.sum() / counts.sum()) for name, (sums, counts) in self.tallies.items()}
        if "loss" in means:
            means["perplexity"] = math.exp(min(means["loss"], 700))
        if self.classified:
            means["macro_f1"] = self.classified.macro_f1()
        if self.ranking:
            means[OF_PREFERENCES] = self.ranking.accuracy()
        return {name: means.get(name) for name in TITLES}

    def details(self) -> dict[str, Any]:
        """Return the scores by class and by JSON field, each None unless the rows call for it."""
        asked, right = Counter[str](), Counter[str]()
        for answer, expected in zip(self.results.answers, self._expected, strict=True):
            verdicts = right_fields(answer, expected)
            asked.update(verdicts.keys())
            right.update(name for name, is_right in verdicts.items() if is_right)
        return {
            "classes": self.classified.by_class() if self.classified else None,
            "fields": {name: right[name] / rows for name, rows in asked.most_common(_MOST_FIELDS)} or None,
        }
