"""What may be wrong with a set of labels, or with the rows that are held out to judge them."""

import difflib
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import combinations

from ascend_recipes.base.console import count, some
from ascend_recipes.data.pictures.in_messages import pictures_in
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.schemas.answer_text import split_reasoning

_ENOUGH_ROWS = 100  # held out. With these, an accuracy is known to within 10 points
_SHOWN = 5  # examples of each kind of doubt


def find(labels: dict[str, int], samples: Samples, heldout: Samples) -> list[str]:
    """Return a notice for each thing that will spoil the model or its evaluation. `labels` are those of `samples`."""
    found = []
    if twins := near_twins(labels):
        pairs = [" and ".join(f'"{label}" ({labels[label]:,})' for label in pair) for pair in twins[:_SHOWN]]
        found.append(
            f"These labels are nearly the same, and are trained as different ones: {'; '.join(pairs)}"
            f"{'; ...' if twins[_SHOWN:] else '.'} If they mean one thing, spell them alike."
        )
    if samples.kind.one_answer_is_right and (conflicts := _conflicts(samples)):
        found.append(f"{count(len(conflicts), 'question')} with more than one label, which can't all be learnt:")
        found += [f"  {places}" for places in conflicts[:_SHOWN]]
    if heldout:
        held = Counter(heldout.answers())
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
    # Two labels that are alike become equal once each loses at most one letter, so only those are compared.
    names, with_the_rest = list(plain), defaultdict[str, list[int]](list)
    for number, text in enumerate(plain[label].casefold() for label in names):
        gaps = range(len(text) if _may_have_a_slip(text) else 0)
        for rest in {text, *(text[:gap] + text[gap + 1 :] for gap in gaps)}:
            with_the_rest[rest].append(number)
    candidates = sorted({pair for numbers in with_the_rest.values() for pair in combinations(numbers, 2)})
    pairs = [(names[first], names[second]) for first, second in candidates]
    return [pair for pair in pairs if _are_alike(*(plain[label].casefold() for label in pair))]


def _may_have_a_slip(text: str) -> bool:
    """Whether one other character would be a slip. In a short word, Chinese or a number, it makes a new label."""
    return len(text) >= 6 and text.isascii() and not re.search(r"\d", text)


def _are_alike(first: str, second: str) -> bool:
    if first == second:
        return not first.isdecimal()  # 1 and -1 are as different as any
    if not (_may_have_a_slip(first) and _may_have_a_slip(second)):
        return False
    matching = sum(block.size for block in difflib.SequenceMatcher(None, first, second).get_matching_blocks())
    return matching >= max(len(first), len(second)) - 1


def _conflicts(samples: Samples) -> list[str]:
    """Describe each prompt that has several labels, by the place of each label's first row."""
    rows = samples.rows()
    first_lines: dict[int, dict[str, int]] = defaultdict(dict)
    for line, record in zip(rows.lines.tolist(), rows.records(), strict=True):
        if messages := json.loads(record).get("messages"):
            prompt = hash(tuple(" ".join(message["content"].split()) for message in messages[:-1]))
            prompt ^= hash(str(pictures_in(messages)))
            first_lines[prompt].setdefault(split_reasoning(messages[-1])[1].strip(), line)

    def place(line: int) -> str:
        return "{file}:{line}".format(**samples.source.table.line(line, ["file", "line"]))

    return [
        ", ".join(f'{place(line)} is "{label}"' for label, line in lines.items())
        for lines in first_lines.values()
        if len(lines) > 1
    ]


def _margin(rows: int) -> float:
    """Return half of the widest 95% Wilson interval of a share, in points."""
    return 100 * 0.98 / math.sqrt(rows + 1.96**2)
