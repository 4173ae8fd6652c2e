"""The input's rows with their answers, and the columns that those need."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.task import fields_of
from ascend_recipes.data.answer_sets.json_schema import parse_json
from ascend_recipes.data.files import json_rows
from ascend_recipes.data.files.rows import BadRow, Role
from ascend_recipes.data.files.writing import cells

from _predicting.questions import AskedRows, InputSheet, cells_of

CUT = "the answer was cut at --max_new_tokens"
EMPTY = "the answer is empty"
MOST_FIELDS = 100  # where the keys of JSON answers are data themselves, there is no end of them


@dataclass(frozen=True)
class InputRow:
    """One row of the input."""

    sheet: InputSheet
    number: int  # as a spreadsheet or an editor shows it
    role: Role
    own: dict[str, Any]  # the user's cells, by column
    added: dict[str, Any]  # ours, by the names in `OutputTable.added`. A row that is no data has no answer


class OutputTable:
    """The input with the added columns: `prediction`, `confidence`, those that some answer calls for, and `row`."""

    def __init__(self, questions: AskedRows, answers: Iterable[Answer]) -> None:
        self.questions, self._answers = questions, answers
        self.sheets = list(questions.sheets.values())
        self.own_columns = list(dict.fromkeys(name for sheet in self.sheets for name in sheet.columns))
        self.notes: list[str] = []  # what the writer has to tell the user
        self.reasons, fields = Counter[str](), Counter[str]()
        self.has_confidences = has_runners_up = False
        for answer in answers:
            self.has_confidences |= answer.confidence is not None
            has_runners_up |= bool(answer.runner_up)
            fields.update(_fields(answer).keys())
            self.reasons.update(filter(None, [_reason(answer)]))
        commonest = {name for name, _ in fields.most_common(MOST_FIELDS)}
        self.added: dict[str, str] = {}  # and what each is called, since the input may have that name
        self._add("prediction", "confidence")
        if has_runners_up:
            self._add("runner_up")
        self._add(*(f"prediction.{name}" for name in fields if name in commonest))
        if self.reasons:
            self._add("reason")
        if len(self.sheets) > 1:
            self._add("source")
        self._add("row")
        self._links: dict[tuple[InputSheet, int], dict[str, str]] = {}  # by a row's number, and then by column

    def add_links(self) -> None:
        """Give the addresses of a workbook's hyperlinks columns of their own, for an output that is not its copy."""
        for path in self.questions.copy.paths:
            if not (package := self.questions.package(path)):
                continue
            for sheet in (sheet for sheet in self.sheets if sheet.path == path):
                names = dict(enumerate(sheet.columns, 1))
                for (row, column), address in package.links(sheet.title, sheet.rows).items():
                    name = f"{names.get(column, f'(column {column})')}.link"
                    self._add(name)
                    self._links.setdefault((sheet, row), {})[name] = address

    def lines(self) -> Iterator[InputRow]:
        """Yield every row of the input, in its order. One is held at a time."""
        answers = iter(self._answers)
        for sheet, number, row in self.questions.numbered_rows():
            added: dict[str, Any] = dict(self._links.get((sheet, number), {}))
            if row.role is Role.DATA:
                added |= _cells_of_answer(next(answers)) | {"source": sheet.name, "row": number}
            yield InputRow(sheet, number, row.role, cells_of(row), added)

    def _add(self, *names: str) -> None:
        for name in names:
            if name not in self.added:
                self.added[name] = cells.free_name(name, [*self.own_columns, *self.added.values()])


def _cells_of_answer(answer: Answer) -> dict[str, Any]:
    fields = {f"prediction.{name}": value for name, value in _fields(answer).items()}
    confidence = None if answer.confidence is None or not str(answer) else float(f"{answer.confidence:.6g}")
    own = {"prediction": str(answer), "confidence": confidence, "runner_up": answer.runner_up}
    return fields | own | {"reason": _reason(answer)}


def _fields(answer: Answer) -> dict[str, Any]:
    """Return the fields of a JSON answer, with numbers as the model wrote them."""
    try:
        return fields_of(json_rows.loads(answer.text, "it")) if parse_json(answer.text) else {}
    except BadRow:
        return {}


def _reason(answer: Answer) -> str:
    if not answer.stopped:
        return answer.problem or CUT
    return answer.problem or ("" if str(answer) else EMPTY)
