"""Rows from JSON in any arrangement: lines, an array, an array inside a wrapper, or objects one after another."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

from ascend_recipes.base.console import UserError, some
from ascend_recipes.data.files import limits
from ascend_recipes.data.files.rows import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, TOO_LONG, BadRow, Row
from ascend_recipes.data.files.wanted import Wanted

_BETWEEN_ROWS = re.compile(r"[\s,\]\ufeff\x1a]*")  # files joined by `cat` or `copy` bring the last two
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_KEY = r'\s*"(?:role|content|from|value)"\s*:\s*'
_ARRAY_OF_ROWS = re.compile(rf"\[(?!\s*\{{{_KEY}{_STRING}\s*,{_KEY})")  # not a bare list of messages
_COMMENT = re.compile(r"(#|//|```).*")  # or the fence of text copied from a chat
# Where JSONL has an array on each line, these keys make it one conversation. Any other array is a list of rows.
_TURN_KEYS = ({"prompt", "response"}, {"context", "target"}, {"user", "chosen"}, {"user", "rejected"}, {"role"})
_MOST_TURNS_IN_A_LINE = 200  # a longer array is a whole file of rows that was joined to others
_LINES_SURVEYED = 50
_MAX_BREAKS = 100  # outside JSONL, finding the row after a broken one is a guess


@dataclass
class _Place:
    """How far a text has been read."""

    line: int = 1
    position: int = 0
    in_array: bool = False
    is_stuck: bool = False  # at a value that is broken, or that does not end within the part that is held


class JsonNumber(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):  # Python would keep the last, and lose a message whose braces were forgotten
        raise BadRow("a key appears twice in one JSON object")
    return found


def _parse_nan_or_infinity(text: str) -> JsonNumber | None:
    """Return None for NaN, which pandas writes for an empty cell, and a number for Infinity or -Infinity."""
    return None if text == "NaN" else JsonNumber(text)


# Not strict, because people paste tabs into strings.
_DECODER = json.JSONDecoder(
    parse_float=JsonNumber, parse_constant=_parse_nan_or_infinity, object_pairs_hook=_object, strict=False
)


def loads(text: str, what: str) -> Any:
    """Parse the JSON that a cell or a string holds. `what` names it in the reason of a `BadRow`."""
    try:
        value, end = _decode(text.strip(), 0)
    except BadRow as fault:
        raise BadRow(f"{what} is {fault.reason}" if fault.detail else fault.reason, fault.detail) from None
    if end < len(text.strip()):
        raise BadRow(f"{what} is not valid JSON", "text follows the value")
    check_limits(value, text)
    return value


def check_limits(value: Any, text: str) -> None:
    """Raise `BadRow` if a value, whose source is `text`, is too long or too deeply nested."""
    if len(text) > MAX_CHARACTERS:
        raise BadRow(TOO_LONG)
    if isinstance(value, dict | list) and text.count("{") + text.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for item in chain.from_iterable(inner) if isinstance(item, dict | list)]
        if level:
            raise BadRow(TOO_DEEP)


def read(name: str, stream: TextIO, columns: Wanted) -> Iterator[Row]:
    """Yield the rows of a JSON or JSONL file. A row that can't be parsed is yielded with its fault."""
    is_jsonl = _is_one_row_a_line(list(islice(_first_lines(stream), _LINES_SURVEYED)))
    stream.seek(0)
    if not is_jsonl:
        yield from _streamed(name, stream, columns)
        return
    for number, line in enumerate(stream, 1):
        if line.startswith("[") and (turns := _conversation(line)):
            yield Row(name, number, turns)
        else:
            yield from _scan(name, line.rstrip(), _Place(number), columns)


def _first_lines(stream: TextIO) -> Iterator[str]:
    """Yield lines, up to one that is far too long for a row. A whole file may stand on one."""
    while 0 < len(line := stream.readline(2 * MAX_CHARACTERS)) < 2 * MAX_CHARACTERS:
        yield line


def _streamed(name: str, stream: TextIO, columns: Wanted) -> Iterator[Row]:
    """Yield the rows of an array, or of objects one after another, holding only a part of the file at a time.

    Unwrapping rows, and finding the next one after a fault, take the whole text. From there on, that is read.
    """
    text, place, dropped = "", _Place(), 0
    while more := stream.read(2 * MAX_CHARACTERS):
        text += more
        if len(more) < 2 * MAX_CHARACTERS:
            break
        yield from _scan(name, text, place, columns, until=len(text) - MAX_CHARACTERS)
        if place.is_stuck:
            break
        text, dropped, place.position = text[place.position :], dropped + place.position, 0
    if dropped and not place.is_stuck:
        yield from _scan(name, text, place, columns, until=len(text))
        if not place.is_stuck:
            return
    if place.is_stuck:
        limits.WHOLE_JSON.require_size(name, stream.buffer.seek(0, os.SEEK_END))
        stream.seek(0)
        text, place.position = stream.read(), dropped + place.position
    yield from _scan(name, text, place, columns, whole_file=True)


def _conversation(line: str) -> list[Any]:
    """Return the turns of a line that is an array of them, as Qianfan and ModelArts write a conversation."""
    try:
        turns = loads(line, "the line")
    except BadRow:
        return []
    if not 0 < len(turns) <= _MOST_TURNS_IN_A_LINE or not isinstance(turns[-1], dict):
        return []
    return turns if any(keys <= turns[-1].keys() for keys in _TURN_KEYS) else []


def _is_one_row_a_line(head: list[str]) -> bool:
    lines = [line.strip() for line in head if line.strip()]
    bare = [re.sub(_STRING, "", line) for line in lines]
    whole = sum(bool(re.fullmatch(r"\[?\{.*\}\]?", line)) and line.count("[") == line.count("]") for line in bare)
    return len(lines) > 1 and whole * 2 >= len(lines) and not any(line.startswith("]") for line in lines)


def _scan(
    name: str, text: str, place: _Place, columns: Wanted, whole_file: bool = False, until: int | None = None
) -> Iterator[Row]:
    """Yield the rows of a text from `place` on.

    With `until`, the text is only a part of its file. Then stop there, or before whatever needs the whole, and leave
    in `place` where to go on.
    """
    position = counted = place.position
    line, in_array, breaks, tidied = place.line, place.in_array, 0, False
    while gap := _BETWEEN_ROWS.match(text, position):
        start = gap.end()
        if until is not None:
            place.line, place.position, place.in_array = line + text.count("\n", counted, position), position, in_array
        if start >= (len(text) if until is None else until):
            return
        in_array = in_array and "]" not in gap[0]
        line, counted = line + text.count("\n", counted, start), start
        skipped = _COMMENT.match(text, start) or (not in_array and _ARRAY_OF_ROWS.match(text, start))
        if skipped:
            position, in_array = skipped.end(), in_array or skipped[0] == "["
            continue
        position = start
        try:
            value, position = _decode(text, start, line)
            if not in_array and (inner := _wrapped_array(value, text, start, columns)):
                yield from _scan(name, text[inner], _Place(line + text.count("\n", start, inner.start)), columns)
                continue
            check_limits(value, text[start:position])
        except BadRow as fault:
            if position == start and until is not None:
                place.is_stuck = True
                return
            if position == start and not tidied:  # blank out commas after a last item, and try again
                text, tidied = re.sub(rf"({_STRING})|,(?=\s*[]}}])", lambda found: found[1] or " ", text), True
                continue
            if position == start:
                position, breaks = _next_row(text, start), breaks + 1
                # Where no later row can be found, there is no telling how many rows the break has cost.
                if breaks > _MAX_BREAKS or (whole_file and position == len(text)):
                    raise UserError(
                        f"{name}:{line} and what follows can't be read: {fault}. Mend it there, or export it again."
                    ) from None
            yield Row(name, line, text[start:position], fault)
        else:
            yield Row(name, line, value)


def _decode(text: str, start: int, line: int = 1) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        below = text.count("\n", start, error.pos)
        where = f"line {line + below}, column {error.colno}" if below else f"column {error.colno}"
        raise BadRow("not valid JSON", f"{error.msg.removesuffix(' at')} at {where}") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        raise BadRow("a number has thousands of digits; put it in quotes") from None


def _next_row(text: str, start: int) -> int:
    """Return the position of the next object that is indented like the broken one, or else the text's end."""
    before = text[text.rfind("\n", 0, start) + 1 : start]
    found = re.compile(rf"\n(?={before}\{{)").search(text, start) if not before.strip(" \t") else None
    return found.end() if found else len(text)


def _wrapped_array(value: Any, text: str, start: int, columns: Wanted) -> slice | None:
    """Return the slice of the text that holds the rows of `{"data": [...]}`, or None if `value` is no such wrapper.

    The rows are read from the text again, so that each keeps its own line number.
    """
    if not isinstance(value, dict) or columns.recognises(value) or value.keys() >= {"instruction", "instances"}:
        return None
    lists = {key: inner for key, inner in value.items() if isinstance(inner, list)}
    keys = [key for key in lists if any(isinstance(row, dict) and columns.recognises(row) for row in lists[key][:100])]
    if not keys:
        return None
    if keys[0].lower() in ("turns", "rounds"):
        raise BadRow(f"the items of {keys[0]} seem to be one conversation; if so, pass --columns messages={keys[0]}")
    if others := [key for key in value if key != keys[0] and (key in keys or columns.is_part(key))]:
        raise BadRow(f"unwrapping the rows of {keys[0]} would lose {some(others)}; move that into the rows")
    spellings = "|".join(re.escape(json.dumps(keys[0], ensure_ascii=escaped)) for escaped in (True, False))
    for found in re.compile(rf"(?:{spellings})\s*:\s*(?=\[)").finditer(text, start):
        inner, end = _decode(text, found.end())
        if inner == lists[keys[0]]:
            return slice(found.end(), end)
    return None
