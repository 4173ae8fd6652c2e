"""The value of each part of a row, from the columns that play it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ascend_recipes.data.schemas.column_names import ColumnChoice, normalise
from ascend_recipes.data.schemas.shapes import candidates, written
from ascend_recipes.data.schemas.shapes.messages import is_conversation, only_item
from ascend_recipes.data.schemas.shapes.values import Unclear, is_empty, json_text, structure_in, text_of

RANKED = "more than two ranked answers, of which the best and the worst count"
_OF_A_RANKING = ("candidates", "winner")


class Several(list):
    """An answer column's list of values, which only a list of as many questions can explain."""

    def __init__(self, values: list[Any], part: str, column: str) -> None:
        super().__init__(values)
        self.doubt = Unclear(
            f'The answer in "{column}" is a list.',
            ("To train the list itself, as JSON", {part: f"json({column})"}),
            ("If it holds several answers, the best one first", {part: f"first({column})"}),
        )


@dataclass(frozen=True)
class Parts:
    """A row's parts. Beside those of `--columns`, `cells` may have `worst`, of ranked answers, and ERNIE's `masks`."""

    cells: dict[str, Any]
    also_read: tuple[str, ...]  # the columns that gave those two
    notes: list[str]


def parts_of(row: dict[str, Any], choices: dict[str, ColumnChoice], blanks: Sequence[str]) -> Parts:
    """Return a row's parts. In an answer of several fields, a field that is one of the `blanks` is empty."""
    cells = {part: _cell(row, part, choice, blanks) for part, choice in choices.items() if part not in _OF_A_RANKING}
    notes = []
    if turns := written.as_turns(cells, choices):
        cells |= turns
        notes.append(written.RENDERED)
    if ranking := candidates.in_a_row(row, choices):
        best, worst = ("chosen", "rejected") if "messages" in cells else ("response", "worst")
        ranked = {best: ranking.best} if ranking.worst is None else {best: ranking.best, worst: ranking.worst}
        return Parts(cells | ranked, ranking.columns, [*notes, RANKED] if ranking.count > 2 else notes)
    answers = row[choices["response"].columns[0]] if "response" in choices else None
    if not isinstance(answers, list | dict):
        return Parts(cells, (), notes)
    masks = row.get("label")
    if isinstance(masks, list) and len(masks) == len(answers) and isinstance(cells.get("prompt"), list):
        several = Several(list(answers), "response", choices["response"].columns[0])
        return Parts(cells | {"response": several, "masks": masks}, ("label",), notes)
    if cells["response"] in ([], {}) and _may_be_an_empty_list(cells, choices["response"]):
        cells["response"] = json_text(answers)
    return Parts(cells, (), notes)


def _may_be_an_empty_list(cells: dict[str, Any], choice: ColumnChoice) -> bool:
    """Whether an empty list says that there is nothing to find. A list of messages or of answers is only empty."""
    has_another_answer = not (is_empty(cells.get("chosen")) and is_empty(cells.get("messages")))
    lists_answers = choice.function == "first" or normalise(choice.columns[0]) == "answers"
    return not (has_another_answer or lists_answers or is_conversation(cells.get("prompt")))


def _cell(row: dict[str, Any], part: str, choice: ColumnChoice, blanks: Sequence[str]) -> Any:
    """Return the value of one part of a row. Several columns make a prompt of named lines, or an answer in JSON."""
    value = row[choice.columns[0]]
    if choice.is_unopened:
        return None
    if choice.function == "json":
        return value if isinstance(value, str) or value is None else json_text(value)
    if choice.function == "first":
        return value[0] if isinstance(value, list) and value else value
    if len(choice.columns) == 1:
        return _answer_cell(value, part, choice.columns[0]) if part in ("response", "chosen") else value
    if all(is_empty(row[name]) and not isinstance(row[name], list) for name in choice.columns):
        return None
    if part in ("response", "chosen"):
        fields = {name: "" if row[name] in blanks else structure_in(row[name]) for name in choice.columns}
        return json_text(fields)
    filled = {name: row[name] for name in choice.columns if not is_empty(row[name])}
    return "\n".join(
        f"{name}: {json_text(v) if isinstance(v, dict | list) else text_of(v)}" for name, v in filled.items()
    )


def _answer_cell(value: Any, part: str, column: str) -> Any:
    """Stop at a list of several texts, which may be candidates or one answer, and take SQuAD's span as its text."""
    if normalise(column) == "rewardmodel":
        value = ground_truth_in(value)
    if not isinstance(value, dict | list):
        return value
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and first.keys() == {"text", "answer_start"}:
        spans = first["text"]
        return next(iter(spans), None) if isinstance(spans, list) else spans
    is_plain_list = (
        isinstance(value, list) and not candidates.has_candidates(value) and not any(isinstance(v, dict) for v in value)
    )
    if is_plain_list and not all(map(is_empty, value)) and only_item(value) is value:
        return Several(value, part, column)
    return candidates.best_candidate(value)


def ground_truth_in(cell: Any) -> Any:
    """Return the expected answer in verl's `reward_model`. Any other cell stays."""
    value = structure_in(cell)
    return value["ground_truth"] if isinstance(value, dict) and "ground_truth" in value else cell
