"""Working out the JSON schema that some answers share."""

import json
from collections import Counter, defaultdict
from typing import Any

from ascend_recipes.data.answer_sets.closed_sets import Values

Schema = dict[str, Any]

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_MOST_KEYS = 200  # of one object. More are data, and no field names
_DEEPEST = 12  # levels, below which anything is allowed
_MOST_CHOICES = 500  # values of one field
_ROWS_FOR_A_CHOICE = 5  # on average, before a field's values count as all that there are
_FEWEST_FOR_CHOICES = 20  # values seen in all


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or list that is all of `text`, or else None."""
    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


class JsonShape:
    """All that was seen at one place in the answers, and below it."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._types = Counter[str]()
        self._texts, self._keys = Values(), Values()
        self._fields: dict[str, JsonShape] = {}
        self._items: JsonShape | None = None
        self._first_keys: list[str] | None = None
        self._has_fixed_keys = True  # every object has the first one's keys, in its order
        self._summed_places = defaultdict[str, float](float)  # of each key in its objects, from 0 to 1

    def add(self, value: Any, question: str) -> None:
        self._types[_TYPES.get(type(value), "null")] += 1
        if self._depth >= _DEEPEST:
            return
        if isinstance(value, str):
            self._texts.add(value, question)
        elif isinstance(value, dict):
            self._add_object(value, question)
        elif isinstance(value, list):
            for item in value:
                self._items = self._items or JsonShape(self._depth + 1)
                self._items.add(item, question)

    def _add_object(self, value: dict[str, Any], question: str) -> None:
        if self._first_keys is None:
            self._first_keys = list(value)
        self._has_fixed_keys &= list(value) == self._first_keys
        for place, (key, inner) in enumerate(value.items()):
            self._keys.add(key, question)
            if key not in self._fields and len(self._fields) < _MOST_KEYS:
                self._fields[key] = JsonShape(self._depth + 1)
            if key in self._fields:
                self._fields[key].add(inner, question)
                self._summed_places[key] += place / len(value)

    def schema(self) -> Schema:
        """Return the schema of what was seen. Only an object whose keys never vary has `required`."""
        types = sorted(self._types)
        if types == ["null"]:  # which tells nothing of what a filled value is
            return {}
        schema: Schema = {"type": types[0] if len(types) == 1 else types}
        if self._items:
            schema["items"] = self._items.schema()
        if self._has_field_names():
            in_order = sorted(self._fields, key=lambda key: self._summed_places[key] / self._keys.counts[key])
            schema["properties"] = {key: self._fields[key].schema() for key in in_order}
            schema |= {"required": in_order} if self._has_fixed_keys else {}
            schema["additionalProperties"] = False
        if self._is_a_choice():
            choices: list[str | None] = [text for text, _ in self._texts.counts.most_common()]
            schema["enum"] = [*choices, None] if "null" in types else choices
        return schema

    def _has_field_names(self) -> bool:
        """Whether the objects' keys are names of fields, and not data, as the products in {"tea": 2} are."""
        if not 0 < len(self._keys.counts) <= _MOST_KEYS:
            return False
        if self._types["object"] == 1:  # one inner object can't show which they are
            return False
        is_copied = 2 * self._keys.copied > self._keys.total
        return self._has_fixed_keys or not (is_copied or self._keys.why_open())

    def _is_a_choice(self) -> bool:
        """Whether this place holds one of a few texts, as a category does.

        The test is stricter than that of labels, since nobody reads a list of each field's values.
        """
        texts = self._texts
        if self._types.keys() - {"string", "null"} or not 2 <= len(texts.counts) <= _MOST_CHOICES:
            return False
        has_enough = texts.total >= max(_FEWEST_FOR_CHOICES, _ROWS_FOR_A_CHOICE * len(texts.counts))
        is_copied = 2 * texts.copied > texts.total
        return has_enough and min(texts.counts.values()) > 1 and not (is_copied or texts.why_open())


def without_choices(schema: Schema) -> Schema:
    """Return a schema in which each text may be any text."""
    free = {key: value for key, value in schema.items() if key != "enum"}
    if "items" in free:
        free["items"] = without_choices(free["items"])
    if "properties" in free:
        free["properties"] = {key: without_choices(inner) for key, inner in free["properties"].items()}
    return free
