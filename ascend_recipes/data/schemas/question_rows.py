"""Turning a row into a question for a model to answer: `{"messages": [...], "tools": ...}`."""

from collections.abc import Mapping
from typing import Any

from ascend_recipes.base.console import some
from ascend_recipes.base.parser import Remembered
from ascend_recipes.data.schemas.column_names import ColumnChoice
from ascend_recipes.data.schemas.columns import OF_THE_ANSWER, Columns
from ascend_recipes.data.schemas.layouts import RowLayout
from ascend_recipes.data.schemas.records import Cleaner, Record
from ascend_recipes.data.schemas.shapes.proposals import how_to_name_the_question


class QuestionColumns(Columns):
    """Finds the columns of rows that are yet to be answered. Any answer or rating that they have plays no part."""

    splits_at_lines = keeps_every_cell = True

    def __init__(self, named: dict[str, str] | None = None) -> None:
        asked = {part: text for part, text in (named or {}).items() if part not in OF_THE_ANSWER}
        super().__init__(Remembered(asked) if isinstance(named, Remembered) else asked)

    def unknown_row(self, row: Mapping[str, Any]) -> str:
        return f"no question among {some(row, 12) or 'no columns'}; {how_to_name_the_question(row)}"

    def unknown_header(self, file: str, seen: str, sample: Mapping[str, str]) -> str:
        return (
            f"{file} has no column that is known to hold the question. {seen} If that is data, add a header such as "
            f"question. Otherwise {how_to_name_the_question(sample)}"
        )

    def hidden_columns_fault(self, file: str, hidden: list[str], has_others: bool) -> str | None:
        return None if has_others else super().hidden_columns_fault(file, hidden, has_others)

    def _match(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        return self._match_a_question(names, leaving_out=OF_THE_ANSWER)


class PredictionColumns(QuestionColumns):
    """Finds the columns of a file that is written back whole, with an answer beside each question."""

    keeps_every_row = True


class QuestionCleaner(Cleaner):
    """Turns rows into questions."""

    text_is_a_question = True

    def _record(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any], notes: list[str]) -> Record:
        return self._question(row, layout, cells)
