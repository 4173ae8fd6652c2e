"""Telling that the answers are labels from a small set, and what may be wrong with them."""

import difflib
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import TYPE_CHECKING

from ascend_recipes.base.console import count, some
from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.preference_rows import conversations
from ascend_recipes.data.schemas.records import trained_turns

if TYPE_CHECKING:
    from ascend_recipes.data.samples.run_data import Samples

_LONGEST_LABEL = 64  # characters, on one line
_MOST_LABELS = 1_000
_MOST_OTHERS = 0.05  # share of the answers that may be no label at all, such as a remark typed into the column
_MOST_SINGLES = 0.15  # share of the answers that occur once. The results of sums repeat too, but not that often
_ENOUGH_ROWS = 100  # held out. With these, an accuracy is known to within 10 points
_SHOWN = 5  # examples of each kind of doubt


def answers_in(records: Iterable[str]) -> Iterator[str]:
    """Yield the visible text of each trained answer. A plain text, or an answer with a tool call, gives ""."""
    for record in records:
        yield from answers_of(record)


def answers_of(line: str) -> list[str]:
    """Return one record's share of `answers_in`. Of preferences, only a chosen or a good answer counts."""
    record = json.loads(line)
    if "messages" not in record:
        return [""]
    if not (record := conversations(record).get(True)):
        return []
    answers = (record["messages"][turn] for turn in trained_turns(record["messages"]))
    return ["" if "tool_calls" in answer else split_reasoning(answer)[1].strip() for answer in answers]


def inherited(earlier: dict[str, int], own: dict[str, int], answers: Iterable[str]) -> dict[str, int]:
    """Return a run's labels with those of the run that it starts from, unless most of its answers are others."""
    if not earlier:
        return own
    are_known = [answer in earlier for answer in answers]
    if 2 * sum(are_known) < len(are_known):
        return own
    return dict((Counter(earlier) + Counter(own)).most_common())


def are_numbers(texts: Iterable[str]) -> bool:
    """Whether each text is one number, as the results of sums are. Those may repeat, and still are no labels."""
    return all(re.fullmatch(r"-?[\d,.]+", text) for text in texts)


def count_labels(answers: Iterable[str]) -> dict[str, int]:
    """Return how often each label occurs, the commonest first, or nothing if these answers are not labels."""
    counts, others = Counter[str](), 0
    for seen, answer in enumerate(answers, 1):
        if 0 < len(answer) <= _LONGEST_LABEL and "\n" not in answer and not answer.startswith(("{", '["', "[{")):
            counts[answer] += 1
        else:
            others += 1
        if len(counts) > _MOST_LABELS or (seen > 1_000 and others > seen / 2):
            return {}
    total, singles = counts.total() + others, list(counts.values()).count(1)
    repeats = 2 <= len(counts) <= total / 2 and singles <= max(2, _MOST_SINGLES * total)
    # Facts that are each asked in a few wordings repeat too, but they are many sentences with few rows each.
    sentences = sum(answer.endswith((".", "。")) for answer in counts)
    if len(counts) >= 10 and sentences > len(counts) / 2 and total < 5 * len(counts):
        return {}
    return dict(counts.most_common()) if repeats and others <= _MOST_OTHERS * total else {}


def doubts(labels: dict[str, int], samples: "Samples", heldout: "Samples") -> list[str]:
    """Return a notice for each thing that will spoil the model or its evaluation. `labels` are those of `samples`."""
    found = []
    if twins := near_twins(labels):
        pairs = [" and ".join(f'"{label}" ({labels[label]:,})' for label in pair) for pair in twins[:_SHOWN]]
        found.append(
            f"These labels are nearly the same, and are trained as different ones: {'; '.join(pairs)}"
            f"{'; ...' if twins[_SHOWN:] else '.'} If they mean one thing, spell them alike."
        )
    if not samples.are_preferences and (conflicts := _conflicts(samples)):
        found.append(f"{count(len(conflicts), 'question')} with more than one label, which can't all be learnt:")
        found += [f"  {places}" for places in conflicts[:_SHOWN]]
    if heldout:
        held = Counter(answers_in(heldout.records()))
        if absent := [f'"{label}"' for label in labels if label not in held]:
            found.append(f"Labels with no held-out row, which evaluation can't judge: {some(absent, 10)}.")
        if (rows := len(heldout.rows())) < _ENOUGH_ROWS:
            found.append(
                f"With {count(rows, 'row')} held out, the accuracy may be off by up to {_margin(rows):.0f} points. "
                f"To judge by it, hold out {_ENOUGH_ROWS} or more, with --eval_fraction or --eval_data."
            )
    return found


def near_twins(labels: Iterable[str]) -> list[tuple[str, str]]:
    """Return the pairs of labels that differ only in case, width, spacing or punctuation, or by a typing slip."""
    plain = {label: re.sub(r"[\s_.。,，、/·'\"-]", "", unicodedata.normalize("NFKC", label)) for label in labels}
    return [pair for pair in combinations(plain, 2) if _are_alike(*(plain[label].casefold() for label in pair))]


def _are_alike(first: str, second: str) -> bool:
    if re.search(r"\d", first + second):  # 1 and -1, or Team 11 and Team 12, are as different as any
        return first == second and not first.isdecimal()
    if first == second:
        return True
    # A slip is one letter. In a short word or in Chinese, one character makes another word.
    if min(len(first), len(second)) < 6 or abs(len(first) - len(second)) > 1 or not (first + second).isascii():
        return False
    if len(set(first) ^ set(second)) > 2:  # which spares most pairs the slow comparison
        return False
    matching = sum(block.size for block in difflib.SequenceMatcher(None, first, second).get_matching_blocks())
    return matching >= max(len(first), len(second)) - 1


def _conflicts(samples: "Samples") -> list[str]:
    """Describe each prompt that has several labels, by the place of each label's first row."""
    rows = samples.rows()
    first_lines: dict[int, dict[str, int]] = defaultdict(dict)
    for line, record in zip(rows.lines.tolist(), rows.records(), strict=True):
        if messages := json.loads(record).get("messages"):
            prompt = hash(tuple(" ".join(message["content"].split()) for message in messages[:-1]))
            first_lines[prompt].setdefault(split_reasoning(messages[-1])[1].strip(), line)
    table = samples.source.table
    return [
        ", ".join(f'{table["file"][line]}:{table["line"][line]} is "{label}"' for label, line in lines.items())
        for lines in first_lines.values()
        if len(lines) > 1
    ]


def _margin(rows: int) -> float:
    """Return half of the widest 95% Wilson interval of a share, in points."""
    return 100 * 0.98 / math.sqrt(rows + 1.96**2)
