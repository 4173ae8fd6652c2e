"""Reading one cell as text, a list or JSON, and stopping at what is not understood."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ascend_recipes.data.files.json_rows import JsonNumber, check_limits, loads
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import normalise

NOT_PREFERRED = "rated as bad or marked as not for training"  # such a row is sound, and is left out on purpose
NO_PREFERENCE = "has neither a rejected answer nor a rating"  # likewise: in a log, most answers have none
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_NOTHING = {"/", "\\", "-", "--", "—", "——", "n/a", "null", "none", "nan", "nil", "无", "暂无", "没有", "空", "未提及"}
# An item's end, and the space before the next one: NumPy, and so pandas, writes an array without commas.
_END_OF_AN_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""")


class Unclear(Exception):
    """A row could be read in several ways. Unlike a bad row, which is skipped, this stops the run.

    Each of `ways_on` pairs a case with the parts of `--columns` that settle it. An empty one takes that part away.
    """

    def __init__(self, doubt: str, *ways_on: tuple[str, dict[str, str]]) -> None:
        super().__init__(doubt)
        self.ways_on = ways_on


class UnclearColumn(Unclear):
    """A column's values are unclear, and the ways on depend on all of them. So the other rows are read first."""

    def __init__(self, restated: Callable[[], Unclear]) -> None:
        so_far = restated()
        super().__init__(str(so_far), *so_far.ways_on)
        self.restated = restated  # returns the doubt, by all the values that have been met by then


def is_empty(value: Any) -> bool:
    return value is None or value == "" or value == [] or value == {} or value != value  # NaN is pandas' empty cell


def means_nothing(value: Any) -> bool:
    """Whether a cell is one of the ways in which people write that there is nothing to fill in."""
    return isinstance(value, str) and len(value) < 10 and unicodedata.normalize("NFKC", value).lower() in _NOTHING


def truth_of(value: Any) -> bool | None:
    """Read 1, 0, true or false, as a JSON value or as text. Anything else is None."""
    return None if isinstance(value, dict | list) else _TRUTH.get(str(value).lower())


def require_known(item: Mapping[str, Any], known: Collection[str], what: str, ignored: Collection[str]) -> None:
    """Stop at a key that holds something and is neither `known` nor `ignored`: it may say what is to be trained."""
    unknown = [key for key, value in item.items() if not (key in known or is_empty(value) or normalise(key) in ignored)]
    if unknown:
        names = " and ".join(f'"{key[:40]}"' for key in unknown[:5])
        raise Unclear(
            f"{what} has {names}, which is not understood and could change what should be trained. If it marks an "
            'answer that must not be learnt, write "weight": 0 in that message instead.',
            ("If it is only a note", {"ignore": "+".join(unknown)}),
        )


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)  # as Qwen's tokenizer does; a Mac may store é as two characters
    if value in (None, [], {}) or value != value:
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow("a list, an object or a picture stands where text belongs")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def shown_as_bad(value: Any) -> str:
    """Return the start of a bad rating, to show in a message. A list or an object may hold ignored keys."""
    return "negative" if isinstance(structure_in(value), dict | list) else text_of(value)[:40]


def list_of(value: Any, what: str) -> list[Any]:
    """Return the value as a list. A string is parsed first: table cells and ShareGPT rows hold lists as JSON text."""
    value = structure_in(value)
    if isinstance(value, str):
        value = loads(value, what) if value.strip() else None
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def structure_in(cell: Any) -> Any:
    """Return the list or object that a text holds, in JSON or as Python prints it. Any other cell stays."""
    if not (isinstance(cell, str) and cell.startswith(("[", "{")) and cell.rstrip().endswith(("]", "}"))):
        return cell
    try:
        return loads(cell, "a cell")
    except BadRow:
        if not re.match(r"[\[{\s]*\{'|\['", cell):
            return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in the user's text
            value = ast.literal_eval(_END_OF_AN_ITEM.sub(lambda end: f"{end[1]}, " if end[2] else end[1], cell))
        check_limits(value, cell)
        return json.loads(json.dumps(value))  # which refuses a set or bytes
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, BadRow):
        return cell


def json_text(value: Any, convert: Callable[[Any], Any] | None = None) -> str:
    """Write a value as JSON, with keys in their order, Chinese unescaped, and numbers as they were typed.

    `convert` is applied first to each value that is neither an object nor a list.
    """
    if isinstance(value, dict):
        members = (f"{json_text(str(key))}: {json_text(inner, convert)}" for key, inner in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(json_text(inner, convert) for inner in value) + "]"
    if convert:
        value = convert(value)
    if isinstance(value, bytes):
        raise BadRow("a picture or another file stands where text belongs")
    return str(value) if isinstance(value, JsonNumber) else json.dumps(value, ensure_ascii=False, default=str)
