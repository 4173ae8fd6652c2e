"""What kind of answers some rows have, and so which scores tell whether a model is good at them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ascend_recipes.data.answer_sets.answer_set import are_mostly_json
from ascend_recipes.data.samples.labels import count_labels

LABELS, JSON, TEXT = "labels", "json", "text"
_TELLING = {
    LABELS: ("accuracy", "macro_f1", "tool_name", "loss"),
    JSON: ("valid_json", "all_fields", "field_accuracy", "tool_name", "tool_arguments", "loss"),
    TEXT: (
        *("loss", "perplexity", "exact_match", "chrf", "final_number", "tool_name", "tool_arguments", "stopped"),
        *("valid_json", "all_fields", "field_accuracy"),
    ),
}


@dataclass(frozen=True)
class Task:
    kind: str = TEXT
    labels: tuple[str, ...] = ()  # all that are known, also from training
    has_tools: bool = False  # whether any row offers a tool or expects a call

    @classmethod
    def of(cls, expected: list[str], trained_labels: Mapping[str, int]) -> "Task":
        """Tell the task from the expected answers. A few rows of many classes can't show it; the training rows can."""
        if are_mostly_json(expected):
            return cls(JSON)
        are_the_trained_ones = 2 * sum(text in trained_labels for text in expected) > len(expected)
        if are_the_trained_ones or count_labels(expected):
            commonest_first = [label for label, _ in Counter(expected).most_common()]
            others = trained_labels if are_the_trained_ones else ()
            return cls(LABELS, tuple(dict.fromkeys([*commonest_first, *others])))
        return cls()

    @property
    def telling_scores(self) -> tuple[str, ...]:
        """The scores that mean something here, and so are shown and judged by."""
        return _TELLING[self.kind]


def fields_of(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return an object's values by field. Those of an object inside it are named as in `address.city`."""
    fields: dict[str, Any] = {}
    for name, inner in value.items() if isinstance(value, dict) else ():
        is_nested = isinstance(inner, dict) and inner
        fields |= fields_of(inner, f"{prefix}{name}.") if is_nested else {prefix + name: inner}
    return fields
