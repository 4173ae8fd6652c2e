"""Turning a row into a record of a prompt, which the model answers and a reward scores.

The record is `{"messages": [the prompt, and perhaps its expected answer], "reward_columns": {...}}`, and may have
`tools`. The columns are the row's own cells, under the names that the file has for them.
"""

import functools
from dataclasses import replace
from typing import Any

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import ColumnChoice, normalise
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.layouts import RowLayout
from ascend_recipes.data.schemas.preference_rows import as_context
from ascend_recipes.data.schemas.records import Cleaner, Record, without_weights
from ascend_recipes.data.schemas.shapes import exchanges, written
from ascend_recipes.data.schemas.shapes.cells import ground_truth_in
from ascend_recipes.data.schemas.shapes.messages import Conversation, is_message, only_item
from ascend_recipes.data.schemas.shapes.values import is_empty

COLUMNS = "reward_columns"
# Beside a prompt with no answer, these hold what is expected. The first is verl's, and `label` is OpenRLHF's.
_EXPECTED = ("rewardmodel", "groundtruth", "label", "gold", "goldanswer", "reference", "expected", "标签")


class PromptColumns(Columns):
    """Finds the columns of prompts, which may have an expected answer."""

    splits_at_lines = True
    how_to_name = "name them with --columns prompt=NAME, or --columns prompt=NAME,response=NAME"

    def __init__(self, named: dict[str, str] | None = None, finds_expected: bool = True) -> None:
        super().__init__(named)
        self.expected_names = _EXPECTED if finds_expected else ()

    def is_part(self, name: str) -> bool:
        return super().is_part(name) or normalise(name) in self.expected_names

    def _match(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        is_of_verl = self.expected_names and {"prompt", "reward_model"} <= set(names)
        return self._match_a_question(self._as_verl_reads(names) if is_of_verl else names, leaving_out=())

    def _as_verl_reads(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Drop columns such as `question` and `answer`, which verl's rows keep and verl never reads, unless named."""
        named = {column for choice in self._named_among(names).values() for column in choice.columns}
        return tuple(name for name in names if name in ("prompt", "tools", *named) or not Columns.is_part(self, name))


class PromptCleaner(Cleaner):
    """Turns rows into prompts. An answer is read as a supervised recipe reads it, and only the last one counts."""

    columns: PromptColumns
    text_is_a_question = True

    def _clean(self, row: Any) -> tuple[Record, list[str]]:
        record, notes = super()._clean(row)
        return record | {COLUMNS: _columns_of(row)}, notes

    def _record(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any], notes: list[str]) -> Record:
        if not (layout.choices.keys() & {"response", "chosen", "candidates"} or self._has_an_answer(cells)):
            layout, cells = self._with_what_is_expected(row, layout, cells)
        cells = self._with_one_prompt(row, layout, cells)
        if self._has_an_answer(cells):
            record = super()._record(row, layout, cells, notes)
        else:
            record = self._question(row, layout, cells)
        if "messages" not in record:
            raise BadRow("the question is empty")
        *earlier, last = record["messages"]
        tools = {"tools": record["tools"]} if record.get("tools") else {}
        return {"messages": as_context(earlier) + without_weights([last]), **tools}

    def _with_what_is_expected(
        self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any]
    ) -> tuple[RowLayout, dict[str, Any]]:
        """Take a column such as `ground_truth` for the answer. A list or an object there is for the user's reward."""
        expecting = _with_expected_column(layout, self.columns.expected_names)
        if not expecting or written.transcript(cells.get("text")):
            return layout, cells
        expected = only_item(ground_truth_in(row[expecting.choices["response"].columns[0]]))
        if is_empty(expected) or isinstance(expected, dict | list):
            return layout, cells
        self.layouts.used[tuple(row)] = expecting
        return expecting, cells | {"response": expected}

    def _with_one_prompt(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any]) -> dict[str, Any]:
        """Return the cells of a conversation, or of a question with perhaps an answer, but not of a mixture."""
        if isinstance(prompt := cells.get("prompt"), list) and prompt and is_message(prompt[-1]):
            if self._has_an_answer({"messages": prompt}):
                raise BadRow("the prompt ends with the start of an answer, and an answer can't be continued")
            return cells
        if turns := written.transcript(cells.get("text")):
            cells = {part: cell for part, cell in cells.items() if part != "text"} | {"messages": turns}
        if "messages" in cells and not self._prefers_the_answers_column(layout, cells):
            return {part: cell for part, cell in cells.items() if part != "response"}
        if cells.keys() & {"text", "messages"}:
            asked = self._question(row, layout, cells)
            return {"prompt": asked["messages"], "tools": asked["tools"], "response": cells.get("response")}
        return cells

    def _prefers_the_answers_column(self, layout: RowLayout, cells: dict[str, Any]) -> bool:
        """Whether a column beside a conversation is its expected answer. ms-swift's `solution` always is."""
        if is_empty(cells.get("response")):
            return False
        is_meant = "response" in self.columns.named or normalise(layout.choices["response"].columns[0]) == "solution"
        return is_meant or not self._has_an_answer({"messages": cells["messages"]})

    def _has_an_answer(self, cells: dict[str, Any]) -> bool:
        if not (is_empty(cells.get("response")) and is_empty(cells.get("chosen"))):
            return True
        if "messages" not in cells:
            return False
        messages = Conversation(exchanges.turns_of(cells, self.columns.ignored), self.columns.ignored).messages
        return bool(messages) and messages[-1]["role"] == "assistant"

    def _require_no_reasoning(self, row: dict[str, Any], layout: RowLayout) -> None:
        """Allow a column of reasoning, which a reward does not need."""

    def _note_unused(self, row: dict[str, Any], names: list[str]) -> None:
        """Note nothing: every column reaches the reward."""

    def other_columns(self, row: Any) -> dict[str, Any]:
        return {name: cell for name, cell in super().other_columns(row).items() if name != COLUMNS}


@functools.lru_cache(maxsize=256)
def _with_expected_column(layout: RowLayout, usual_names: tuple[str, ...]) -> RowLayout | None:
    """Return the layout in which the first other column with one of these names is the answer, if there is one."""
    column = next((name for usual in usual_names for name in layout.others if normalise(name) == usual), None)
    if not column:
        return None
    return replace(
        layout,
        choices=layout.choices | {"response": ColumnChoice((column,))},
        others=[name for name in layout.others if name != column],
        rules=[rule for rule in layout.rules if rule.column != column],
    )


def _columns_of(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row's cells. A row that is a record already, as a run's held-out ones are, has kept its own."""
    return row[COLUMNS] if isinstance(row.get(COLUMNS), dict) else row
