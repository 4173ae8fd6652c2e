"""Finding a prompt's likeliest labels, without computing the branches that can't matter.

The labels' tokens form a tree, and each label ends in the token that ends an answer, so none is the start of another.
The probability of entering a branch is an upper bound on that of all its labels together. A branch is opened only while
that bound could change the result.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from scipy.special import logsumexp

from ascend_recipes.answers.holding.next_tokens import Ids, Lookup

# How far the unopened branches could lower a confidence. Half of them is counted, so it is off by half that at most.
_NEGLIGIBLE = 1.9e-3
_MOST_LEFT_OUT = 0.01  # of all labels' probability, however low the confidence, or the runner-up could be among them
_CLOSE_BEHIND = math.log(3)  # such a branch is opened along with the leader, which saves a forward pass
_TRIES_FOR_A_RUNNER_UP = 1  # negligible branches that are opened for it. Each takes a forward pass
# Only a model that has not learnt its labels spreads its probability so widely. These bound its cost for one prompt.
_MOST_TOKENS_FOR_CONFIDENCE, _MOST_TOKENS_FOR_THE_BEST = 8_192, 512


class Detail(IntEnum):
    """How much a search finds out. Each level includes the ones before it, and costs more."""

    CHOICE = 0  # the best by its start alone, for a model that has not learnt how the labels are spelt or ended
    BEST = 1
    CONFIDENCE = 2
    RUNNER_UP = 3


@dataclass(frozen=True)
class Branch:
    """Tokens that some labels have in common, up to where those part."""

    path: Ids  # from the start of the answer to the end of this branch
    start: int  # where in `path` this branch begins
    children: tuple["Branch", ...] = ()
    label: str = ""  # of a branch without children

    @classmethod
    def tree_of(cls, labels: Mapping[Ids, str], start: int = 0) -> "Branch":
        """Return the branch of these labels, whose first `start` tokens are equal."""
        first, last = min(labels), max(labels)
        if first == last:
            return cls(first, start, label=labels[first])
        end = next(place for place in range(start, len(first)) if first[place] != last[place])
        groups = defaultdict[int, dict[Ids, str]](dict)
        for ids, label in labels.items():
            groups[ids[end]][ids] = label
        return cls(first[:end], start, tuple(cls.tree_of(group, end) for group in groups.values()))

    def up_to_the_choice(self) -> "Branch":
        """Return this branch with each label cut after the token that tells it from all others."""
        if not self.children:
            return replace(self, path=self.path[: self.start + 1])
        return replace(self, children=tuple(child.up_to_the_choice() for child in self.children))


class LabelSearch:
    """The search for one prompt. Call `next_lookups` and `take`, until the first returns nothing.

    The label with the tokens `expected` is scored in any case.
    """

    def __init__(self, prompt: Ids, tree: Branch, detail: Detail, expected: Ids = ()) -> None:
        self._prompt, self._tree = prompt, tree
        self._detail, self._expected = detail, expected
        self.logprobs: dict[str, float] = {}  # of each label that has been scored to its end
        self._unopened = [(0.0, tree)]  # each with its bound, the highest first
        self._opening: list[tuple[float, Branch]] = []
        self._tries_left = _TRIES_FOR_A_RUNNER_UP
        self._tokens_left = _MOST_TOKENS_FOR_THE_BEST if detail <= Detail.BEST else _MOST_TOKENS_FOR_CONFIDENCE

    def next_lookups(self) -> list[Lookup]:
        """Choose the branches to open now, and return what the model must tell of them."""
        needed = self._branches_for_the_best()
        if self._detail >= Detail.CONFIDENCE:
            needed = max(needed, self._branches_for_the_total())
        if self._detail is Detail.RUNNER_UP and not needed and self._should_open_one_for_the_runner_up():
            needed = 1
            if self.runner_up():  # the search for a first one is never cut short
                self._tries_left -= 1
        self._opening, waiting = [], []
        for place, (bound, branch) in enumerate(self._unopened):
            is_affordable = self._tokens_left > 0 or not (self.logprobs or place)
            if (place < needed and is_affordable) or self._leads_to_the_expected(branch):
                self._opening.append((bound, branch))
                self._tokens_left -= len(branch.path) - branch.start
            else:
                waiting.append((bound, branch))
        self._unopened = waiting
        return [self._lookup_for(branch) for _, branch in self._opening]

    def take(self, results: list[list[float]]) -> None:
        """Take in the log-probabilities of the lookups that `next_lookups` gave last."""
        for (bound, branch), logprobs in zip(self._opening, results, strict=True):
            own = len(logprobs) - len(branch.children)
            at_its_end = bound + sum(logprobs[:own])
            if not branch.children:
                self.logprobs[branch.label] = at_its_end
            for child, logprob in zip(branch.children, logprobs[own:], strict=True):
                if not child.children and len(child.path) == child.start + 1:  # that token was all of it
                    self.logprobs[child.label] = at_its_end + logprob
                else:
                    self._unopened.append((at_its_end + logprob, child))
        self._unopened.sort(key=lambda pair: -pair[0])

    def best(self) -> str:
        return max(self.logprobs, key=self.logprobs.__getitem__)

    def runner_up(self) -> str:
        """Return the second likeliest label. If all others are negligible, the one with the highest bound serves.

        To put those in their exact order would take nearly every branch, of a model that is sure.
        """
        known = self.logprobs | {branch.label: bound for bound, branch in self._unopened if not branch.children}
        del known[self.best()]
        return max(known, key=known.__getitem__, default="")

    def _should_open_one_for_the_runner_up(self) -> bool:
        """Whether the first unopened branch has several labels, of which one may be a better runner-up than so far."""
        if not (self.logprobs and self._unopened and self._unopened[0][1].children):
            return False
        if not (runner_up := self.runner_up()):
            return True
        return self._tries_left > 0 and self._unopened[0][0] > self.logprobs.get(runner_up, -math.inf)

    def confidence(self) -> float:
        """Return the best label's share of all labels' probability. If the search was cut, it is a lower bound."""
        scored = list(self.logprobs.values())
        counted = 1 if self._tokens_left <= 0 else 0.5
        unopened = [bound + math.log(counted) for bound, _ in self._unopened]
        return math.exp(max(scored) - logsumexp(scored + unopened))

    def _branches_for_the_best(self) -> int:
        """Return how many of the first unopened branches to open, in order to settle the best label."""
        to_beat = max(self.logprobs.values()) if self.logprobs else self._unopened[0][0] - _CLOSE_BEHIND
        return sum(bound > to_beat for bound, _ in self._unopened)

    def _branches_for_the_total(self) -> int:
        """Return how many of the first unopened branches to open, so that the others are negligible together."""
        bounds = [bound for bound, _ in self._unopened]
        if not bounds:
            return 0
        at_best = [*self.logprobs.values(), *bounds]
        total = logsumexp(at_best)
        confidence = math.exp(max(at_best) - total)
        needed, left_out = len(bounds), 0.0
        while needed:
            left_out += math.exp(bounds[needed - 1] - total)
            if left_out > _MOST_LEFT_OUT or confidence * left_out / (1 - left_out) ** 2 > _NEGLIGIBLE:
                break
            needed -= 1
        return needed

    def _leads_to_the_expected(self, branch: Branch) -> bool:
        return bool(self._expected) and self._expected[: len(branch.path)] == branch.path

    def _lookup_for(self, branch: Branch) -> Lookup:
        """Ask for the branch's own tokens, and for each child's first. A child's first is in its bound already."""
        first = 0 if branch is self._tree else branch.start + 1
        wanted = [(place, branch.path[place]) for place in range(first, len(branch.path))]
        wanted += [(child.start, child.path[child.start]) for child in branch.children]
        return Lookup(self._prompt, branch.path if branch.children else branch.path[:-1], wanted)
