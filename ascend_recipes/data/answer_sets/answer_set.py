"""The answers that a run's model may give, and the choice of them from its rows."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import jsonschema

from ascend_recipes.base.console import count
from ascend_recipes.data.answer_sets.closed_sets import MOST_OTHERS, Values
from ascend_recipes.data.answer_sets.json_schema import JsonShape, Schema, parse_json

Exchanges = Callable[[], Iterator[tuple[str, str]]]  # yields each question's text, and its answer's

ANY_JSON: Schema = {"type": ["array", "object"]}
_MOST_OUTSIDE = 0.02  # share of held-out answers. Up to that, they are taken for slips in the data
_ROWS_THAT_TELL = 1_000  # whether the answers are JSON at all


@dataclass(frozen=True)
class AnswerSet:
    """The `labels` or the `schema` that answers are held to. With neither, they are free."""

    labels: tuple[str, ...] = ()
    schema: Schema | None = None
    why_free: str = ""  # if the answers look like labels or JSON, and still are not held
    spellings: dict[str, str] = field(default_factory=dict)  # of the labels that were trained with spaces around them

    def __bool__(self) -> bool:
        return bool(self.labels or self.schema)

    @property
    def name(self) -> str | None:
        """What the answers are held to, as `summary.json` and `scores.json` call it."""
        if self.labels:
            return "labels"
        return "schema" if self.schema else None

    @property
    def has_keys(self) -> bool:
        """Whether the schema names the keys of the answer, or of each item in it."""
        return self.schema is not None and "properties" in self.schema.get("items", self.schema)

    def allows(self, text: str) -> bool:
        if self.labels:
            return text in self._label_set
        if not self.schema:
            return True
        value = parse_json(text)
        return value is not None and jsonschema.Draft202012Validator(self.schema).is_valid(value)

    @functools.cached_property
    def _label_set(self) -> frozenset[str]:
        return frozenset(self.labels)

    def as_trained(self, label: str) -> str:
        return self.spellings.get(label, label)

    def spelt_as_in(self, written: Iterable[str], earlier: "AnswerSet | None" = None) -> "AnswerSet":
        """Return this set, with the spaces that each label mostly has around it in these answers.

        A label that is not among them keeps its `earlier` spelling, or else gets the commonest spaces.
        """
        counts = Counter(text for text in written if text.strip() in self._label_set) if self.labels else Counter()
        if not counts:
            return replace(self, spellings=earlier.spellings) if earlier and self.labels else self
        rarest_first = [text for text, _ in reversed(counts.most_common())]
        before, _, after = rarest_first[-1].partition(rarest_first[-1].strip())
        found = {label: before + label + after for label in self.labels}
        found |= {label: earlier.as_trained(label) for label in earlier.labels if label in found} if earlier else {}
        found |= {text.strip(): text for text in rarest_first}
        return replace(self, spellings={label: text for label, text in found.items() if text != label})

    def grammar(self) -> str:
        """Return the labels as a grammar for llama.cpp, whose strings are escaped as JSON's are."""
        return "root ::= " + " | ".join(json.dumps(self.as_trained(label), ensure_ascii=False) for label in self.labels)

    def fitted_to(self, expected: list[str]) -> "AnswerSet":
        """Return this set or, if these held-out answers fall outside it, the tightest one that holds them."""
        outside = sum(not self.allows(text) for text in expected)
        if outside <= _MOST_OUTSIDE * len(expected):
            return self
        if self.schema and self.schema != ANY_JSON:
            return AnswerSet(schema=ANY_JSON).fitted_to(expected)
        what = "none of the labels" if self.labels else "no JSON"
        return AnswerSet(why_free=f"{outside:,} of the {len(expected):,} held-out answers are {what}")

    def sentence(self) -> str:
        """Return what was chosen, for the user, or "" for answers that were never anything but free text."""
        if self.labels:
            return f"Answers are held to the {count(len(self.labels), 'label')}. --free_answers turns that off."
        if self.has_keys:
            return "Answers are held to the JSON schema of the training rows. --free_answers turns that off."
        if self.schema:
            return "Answers are held to valid JSON, with any keys. --free_answers turns that off."
        return f"Answers are not held to a set, since {self.why_free}." if self.why_free else ""

    def describe(self) -> dict[str, Any]:
        """Return the entry `answer_set` of a summary's `training_rows`, which has the labels beside it."""
        return {"held_to": self.name, "schema": self.schema, "why_free": self.why_free, "spellings": self.spellings}

    @classmethod
    def of_a_summary(cls, training_rows: Mapping[str, Any]) -> "AnswerSet":
        """Read a summary's `training_rows`. An earlier release recorded its labels, but no schema."""
        labels = training_rows.get("labels") or {}
        if described := training_rows.get("answer_set"):
            held_labels = tuple(labels) if described["held_to"] == "labels" else ()
            return cls(held_labels, described["schema"], described["why_free"], described.get("spellings", {}))
        return of_labels(labels, lambda: iter(())) if labels and not training_rows.get("has_tools") else cls()


def of_labels(labels: Mapping[str, int], exchanges: Exchanges) -> AnswerSet:
    """Return the set of these labels, if it is closed. Their counts may include an earlier run's."""
    seen = Values()
    for question, answer in islice(exchanges(), _ROWS_THAT_TELL):
        seen.add(answer, question)
    others = sum(times for answer, times in seen.counts.items() if answer not in labels)
    if others > MOST_OTHERS * seen.total:
        return AnswerSet(why_free="some of the trained answers are no labels")
    values = Values(total=sum(labels.values()))
    values.counts.update(labels)
    values.copied = values.total * seen.copied // max(seen.total, 1)
    why = values.why_open()
    return AnswerSet(why_free=why) if why else AnswerSet(tuple(labels))


def of_json(exchanges: Exchanges) -> AnswerSet:
    """Return the schema that these answers share. If most are no JSON, they are free."""
    if not are_mostly_json(answer for _, answer in islice(exchanges(), _ROWS_THAT_TELL)):
        return AnswerSet()
    shape, total, others = JsonShape(), 0, 0
    for question, answer in exchanges():
        total += 1
        if (value := parse_json(answer)) is None:
            others += 1
        else:
            shape.add(value, question)
    if others > MOST_OTHERS * total:
        return AnswerSet(why_free=f"{others:,} of the {total:,} trained answers are no JSON")
    return AnswerSet(schema=shape.schema())


def are_mostly_json(answers: Iterable[str]) -> bool:
    are_json = [parse_json(answer) is not None for answer in answers]
    return 2 * sum(are_json) > len(are_json)
