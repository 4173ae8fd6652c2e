"""Telling a closed set of values, such as categories, from an open one, such as names, amounts or dates."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

MOST_VALUES = 10_000
MOST_OTHERS = 0.05  # share of the answers that may be of another kind, such as a remark typed into the column
# The share of values that occur only once estimates how often a new row will bring a value that was never seen.
_MOST_UNSEEN = 0.05
_MOSTLY_COPIED = 0.8  # share of the values that their own question spells out
_MONTHS = "january february march april may june july august september sept october november december"
_MONTH = re.compile(rf"(?i)\b(?:{'|'.join(f'{name}|{name[:3]}' for name in _MONTHS.split())})\b")
_BEGINS_WITH_A_NUMBER = re.compile(r"(?:[A-Z]{3} |\W*)0")  # after a sign or a currency, with each number written as 0


@dataclass
class Values:
    """The values that were seen in one place, such as the whole answer or one field of it."""

    counts: Counter[str] = field(default_factory=Counter)
    total: int = 0
    copied: int = 0  # how many of `total` stood in their question

    def add(self, value: str, question: str) -> None:
        self.total += 1
        if value in self.counts or len(self.counts) <= MOST_VALUES:
            self.counts[value] += 1
        if value.casefold() in question.casefold() and not self._lists_the_choices(question):
            self.copied += 1

    def _lists_the_choices(self, question: str) -> bool:
        """Whether a question names every value so far, as "Is this positive or negative?" does."""
        question = question.casefold()
        return all(value.casefold() in question for value in self.counts)

    def why_open(self) -> str:
        """Return why new rows will probably need other values than these, or "" if the set is closed."""
        if 2 * self._quantities() > self.total:
            return "they are numbers or dates"
        singles = list(self.counts.values()).count(1)
        usual = _MOST_UNSEEN * self.total
        by_chance = 2 * math.sqrt(usual)  # in a small sheet, a few rare classes are a large share
        if len(self.counts) > MOST_VALUES or singles > max(2, usual + by_chance):
            return "many of them occur only once, so new rows will need others"
        if self.copied > _MOSTLY_COPIED * self.total and singles:
            return "they are copied from the question"
        return ""

    def _quantities(self) -> int:
        """Count the numbers, amounts and dates. "3 days" is one beside "5 days", and the code "3-refund" is none."""
        patterns = {value: _pattern_of(value) for value in self.counts}
        values_with = Counter(patterns.values())
        total = 0
        for value, pattern in patterns.items():
            has_words = any(character.isalpha() for character in pattern)
            if _BEGINS_WITH_A_NUMBER.match(pattern) and (not has_words or values_with[pattern] > 1):
                total += self.counts[value]
        return total


def _pattern_of(value: str) -> str:
    """Return the value with 0 in place of each number, and of each month of a date."""
    if not any(character.isdigit() for character in value):
        return value
    return re.sub(r"\d+(?:[.,]\d+)*(?:st|nd|rd|th)?", "0", _MONTH.sub("0", value))
