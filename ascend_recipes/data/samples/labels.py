"""Telling that the answers are labels from a small set."""

import re
from collections import Counter
from collections.abc import Iterable

from ascend_recipes.data.answer_sets.closed_sets import MOST_OTHERS, MOST_VALUES
from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.records import Record, trained_turns

_LONGEST_LABEL = 64  # characters, on one line
_MOST_SINGLES = 0.15  # share of the answers that occur once. The results of sums repeat too, but not that often


def answers_in(record: Record) -> list[str]:
    """Return the visible text of each trained answer. A plain text, or an answer with a tool call, gives ""."""
    return [text.strip() for text in answers_as_written(record)]


def answers_as_written(record: Record) -> list[str]:
    """Return those texts with any spaces around them, which are trained too."""
    if "messages" not in record:
        return [""]
    answers = (record["messages"][turn] for turn in trained_turns(record["messages"]))
    return ["" if "tool_calls" in answer else split_reasoning(answer)[1] for answer in answers]


def questions_in(record: Record) -> list[str]:
    """Return the text of the message before each trained answer. A plain text gives ""."""
    if "messages" not in record:
        return [""]
    return [record["messages"][turn - 1]["content"] for turn in trained_turns(record["messages"])]


def inherited(earlier: dict[str, int], own: dict[str, int], answers: Iterable[str]) -> dict[str, int]:
    """Return a run's labels with those of the run that it starts from, unless its answers are of another task."""
    if not earlier:
        return own
    given = Counter(answers)
    are_mostly_known = 2 * sum(times for answer, times in given.items() if answer in earlier) >= given.total()
    if not (are_mostly_known or own.keys() & earlier.keys()):
        return own
    # A few corrections may be too few to show by themselves that they are labels.
    added = own or {answer: times for answer, times in given.items() if _could_be_a_label(answer)}
    return dict((Counter(earlier) + Counter(added)).most_common())


def _could_be_a_label(answer: str) -> bool:
    return 0 < len(answer) <= _LONGEST_LABEL and "\n" not in answer and not answer.startswith(("{", '["', "[{"))


def are_numbers(texts: Iterable[str]) -> bool:
    """Whether each text is one number, as the results of sums are. Those may repeat, and still are no labels."""
    return all(re.fullmatch(r"-?[\d,.]+", text) for text in texts)


def count_labels(answers: Iterable[str]) -> dict[str, int]:
    """Return how often each label occurs, the commonest first, or nothing if these answers are not labels."""
    counts, of_the_others, others = Counter[str](), Counter[str](), 0
    for seen, answer in enumerate(answers, 1):
        if _could_be_a_label(answer):
            counts[answer] += 1
        else:
            of_the_others[answer] += 1
            others += 1
        if len(counts) > MOST_VALUES or (seen > 1_000 and others > seen / 2):
            return {}
    total, singles = counts.total() + others, list(counts.values()).count(1)
    repeats = 2 <= len(counts) <= total / 2 and singles <= max(2, _MOST_SINGLES * total)
    # Facts that are each asked in a few wordings repeat too, but they are many sentences with few rows each.
    sentences = sum(answer.endswith((".", "。")) for answer in counts)
    if len(counts) >= 10 and sentences > len(counts) / 2 and total < 5 * len(counts):
        return {}
    if not repeats or others > MOST_OTHERS * total:
        return {}
    counts.update({answer: times for answer, times in of_the_others.items() if answer and times > 1})  # a long name
    return dict(counts.most_common())
