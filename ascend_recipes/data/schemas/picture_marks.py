"""Where a row's pictures stand in its text, in the dialects of other trainers and of the chat APIs.

While a row is cleaned, each place is a mark in its text. `placed` then takes the marks out again.
"""

import re
from collections.abc import Callable
from typing import Any

from ascend_recipes.data.files.rows import BadRow, Embedded
from ascend_recipes.data.pictures.store import Source, Stored
from ascend_recipes.data.schemas.shapes.values import is_empty, structure_in

_EDGE = "\ufdd2"  # a Unicode noncharacter, on each side of a mark's number
NO_TEXT = _EDGE * 2  # stands for the question of a row that has only pictures
_MARK = re.compile(f"{_EDGE}(\\d*){_EDGE}")
_TYPED = re.compile(r"<image>|<img>([^<>]{1,1000})</img>")  # the second is the first Qwen-VL's
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image_url", "image", "url", "path", "source", "data", "base64")
_NO_PICTURE = "a cell of pictures holds neither paths nor pictures"


def sources_in(value: Any) -> list[Source]:
    """Return the pictures in a cell or a part: paths, base64 or bytes, in any lists and objects."""
    if isinstance(value, Embedded | bytes):
        return [value] if value else []
    value = structure_in(value.strip() if isinstance(value, str) else value)
    if is_empty(value):
        return []
    if isinstance(value, list):
        return [source for item in value for source in sources_in(item)]
    if isinstance(value, dict):
        return next((sources_in(value[key]) for key in _SOURCE_KEYS if not is_empty(value.get(key))), [])
    if not isinstance(value, str):
        raise BadRow(_NO_PICTURE)
    return [value]


class PictureMarks:
    """The marks of one row. Each has the source that its part names, or None if that is in a column."""

    def __init__(self) -> None:
        self.sources: list[Source | None] = []

    def in_place_of_parts(self, value: Any) -> Any:
        """Return a cell with a marked text in place of each part of a message that is a picture."""
        if isinstance(value, str) and '"image' not in value and "'image" not in value and "_image" not in value:
            return value
        inner = structure_in(value)
        marks_before = len(self.sources)
        changed = self._without_parts(inner)
        return changed if len(self.sources) > marks_before else value

    def _without_parts(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._without_parts, value))
        if not isinstance(value, dict):
            return value
        is_a_bare_part = "type" not in value and value.keys() == {"image"}  # as DashScope and Qwen's examples have it
        if value.get("type") in _PART_TYPES or is_a_bare_part:
            return {"type": "text", "text": "".join(map(self._new, sources_in(value))) or self._new(None)}
        if value.get("type") == "text":  # in Parquet, it has the keys of a picture's part too, but empty
            return {key: inner for key, inner in value.items() if inner is not None}
        return {key: self._without_parts(inner) for key, inner in value.items()}

    def in_place_of_typed(self, text: str) -> str:
        """Return a question with a mark in place of each `<image>`."""
        return _TYPED.sub(lambda found: self._new(found[1]), text)

    def at_the_start(self, text: str, pictures: int) -> str:
        return "".join(self._new(None) for _ in range(pictures)) + text

    def _new(self, source: Source | None) -> str:
        self.sources.append(source)
        return f"{_EDGE}{len(self.sources) - 1}{_EDGE}"

    def in_order(self, text: str) -> list[Source | None]:
        """Return the source of each mark in a text."""
        numbers = [int(number) for number in _MARK.findall(text) if number]
        if any(number >= len(self.sources) for number in numbers):
            raise BadRow("holds the character U+FDD2, which is no text")
        return [self.sources[number] for number in numbers]

    def placed(self, text: str, pictures_of: Callable[[Source | None], list[Stored]]) -> tuple[str, list[Stored]]:
        """Return a text without its marks, and their pictures, each with the offset `at` which it stands."""
        parts = _MARK.split(text)
        plain, pictures = parts[0], []
        for number, following in zip(parts[1::2], parts[2::2], strict=True):
            if number:
                pictures += [one | {"at": len(plain)} for one in pictures_of(self.sources[int(number)])]
            plain += following
        return plain, pictures
