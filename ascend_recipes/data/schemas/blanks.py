"""The ways in which an answer's fields say "nothing". A model can't learn which of several to write."""

import re
from typing import Any

from ascend_recipes.base.console import some
from ascend_recipes.base.parser import Remembered
from ascend_recipes.data.schemas.column_names import ColumnChoice
from ascend_recipes.data.schemas.shapes.values import Unclear, UnclearColumn, means_nothing

_ONLY_BLANK = "blank"  # as `--columns nothing=`: every other cell is trained as it is typed


class Blanks:
    """The `texts` that `--columns nothing=` reads as empty. Without it, a field must spell nothing in one way."""

    def __init__(self, named: dict[str, str]) -> None:
        given = named.get("nothing", _ONLY_BLANK)
        self.texts = [] if given == _ONLY_BLANK else re.split("[+＋]", given)
        self._is_settled = "nothing" in named or isinstance(named, Remembered)
        self._spellings: dict[str, dict[str, None]] = {}

    def require_one_spelling(self, row: dict[str, Any], answer: ColumnChoice | None) -> None:
        if self._is_settled or not answer or len(answer.columns) < 2:
            return
        if all(row[name] in ("", None) for name in answer.columns):  # the row has no answer yet
            return
        empty = [name for name in answer.columns if row[name] == "" or means_nothing(row[name])]
        for name in empty:
            self._spellings.setdefault(name, {})[row[name]] = None
        if any(len(self._spellings[name]) > 1 for name in empty):
            raise UnclearColumn(self._doubt)

    def _doubt(self) -> Unclear:
        mixed = {name: texts for name, texts in self._spellings.items() if len(texts) > 1}
        fields = (f"{name} as {' and '.join(text or 'a blank' for text in texts)}" for name, texts in mixed.items())
        marks = dict.fromkeys(text for texts in mixed.values() for text in texts if text)
        return Unclear(
            f'The answer says "nothing" in several ways: {some(fields, 5)}. The model could only guess which to write.',
            ("To read them all as empty", {"nothing": "+".join(marks)}),
            ("If they mean different things", {"nothing": _ONLY_BLANK}),
        )
