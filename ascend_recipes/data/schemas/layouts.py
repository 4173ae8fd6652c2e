"""How rows with each set of columns are read, and the account of the columns that were met."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ascend_recipes.base.console import some
from ascend_recipes.base.parser import Remembered
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import ColumnChoice, normalise
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.shapes import paths, pictures, ratings

_TITLES = {
    "image": "picture",
    "prompt": "question",
    "response": "answer",
    "messages": "conversation",
    "chosen": "preferred answer",
}


@dataclass(frozen=True, eq=False)
class RowLayout:
    """How rows with one set of columns are read."""

    choices: dict[str, ColumnChoice]
    others: list[str]  # the columns that play no part, and that the user has not said to ignore
    rules: list[ratings.Rule]  # for those of them that may rate a row
    of_pictures: list[str]  # those of them that are named for pictures, sounds or films


class Layouts:
    """Finds the layout of each row, and remembers which columns the rows so far have had."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.used: dict[tuple[str, ...], RowLayout] = {}  # by which some row was read
        self.named_parts: set[str] = set()  # those of `--columns` that some row had
        self.ratings: dict[str, None] = {}  # the columns that rated some row
        self.unused: dict[str, None] = {}  # and those that held something that was not read
        self._layouts: dict[tuple[str, ...], RowLayout] = {}
        self._rating_values: ratings.Met = {}
        self._refusals: dict[tuple[str, ...], str] = {}

    def of_row(self, row: dict[str, Any]) -> RowLayout:
        """Return the layout by which a row is read. Raise `BadRow` if its columns fit no schema."""
        names = tuple(row)
        layout = self.of_names(names)
        # In a table or a Parquet file of mixed schemas, a row has the other schemas' columns too, but empty.
        values = (row[choice.columns[0]] for choice in layout.choices.values())
        if layout.choices.keys() & {"messages", "text"} or all(value in (None, "") for value in values):
            filled = tuple(name for name, cell in row.items() if cell not in (None, ""))
            if len(filled) < len(names) and self.of_names(filled).choices:
                names, layout = filled, self.of_names(filled)
        if not layout.choices:
            if names not in self._refusals:  # the first such row decides the advice, so that all have one reason
                self._refusals[names] = self._columns.unknown_row(row)
            raise BadRow(self._refusals[names])
        self.used[names] = layout
        return layout

    def of_names(self, names: tuple[str, ...]) -> RowLayout:
        if names not in self._layouts:
            self.named_parts |= self._columns.named_parts_in(names)
            choices = self._columns.choices(names)
            taken = {column for choice in choices.values() for column in choice.columns}
            others = [name for name in names if name not in taken and not paths.is_ignored(name, self._columns.ignored)]
            rules = ratings.rules_for(others, self._columns.named.get("rating"), self._rating_values)
            self._layouts[names] = RowLayout(choices, others, rules, list(filter(pictures.is_named_for_them, others)))
        return self._layouts[names]

    def describe(self) -> str:
        """Say in one line which columns the rows so far were read from, as in "question: 留言, answer: 分类"."""
        lines = dict.fromkeys(_describe(layout.choices) for layout in self.used.values())
        rating = f", rating: {some(self.ratings)}" if self.ratings else ""
        return "; or ".join(list(lines)[:4]) + rating

    def unused_columns(self) -> list[str]:
        """Return the columns that held something and played no part in any row, in the order met."""
        return [name for name in self.unused if name not in self.ratings]

    def columns_met(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._layouts for name in names))

    def missing_columns(self, headers: Sequence[list[str]] = ()) -> list[str]:
        """Return what `--columns` names, and neither a row so far nor one of these headers has had."""
        if isinstance(self._columns.named, Remembered) or not (self._layouts or headers):
            return []
        found = self.named_parts.union(*(self._columns.named_parts_in(tuple(names)) for names in headers))
        return [text for part, text in self._columns.named_columns.items() if part not in found]

    def missing_rating(self) -> list[str]:
        """Return the column that `--columns rating=` names, or its good words, if no row has had any."""
        if "rating" not in self._columns.named or isinstance(self._columns.named, Remembered) or not self.used:
            return []
        rule = ratings.Rule.parse(self._columns.named["rating"])
        if normalise(rule.column) not in map(normalise, self.columns_met()):
            return [rule.column]
        values = (value for met in self._rating_values.values() for value in met)
        return [] if any(ratings.is_among(value, rule.words) for value in values) else list(rule.words)


def _describe(choices: dict[str, ColumnChoice]) -> str:
    titles = _TITLES if "prompt" in choices else _TITLES | {"input": "question"}
    return ", ".join(f"{titles.get(part, part)}: {'+'.join(choice.columns)}" for part, choice in choices.items())
