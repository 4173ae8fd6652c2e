"""The input's rows, each with its request or the reason why it has none. Each pass reads their copy anew."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ascend_recipes.answers.generation.answers import Request
from ascend_recipes.base.console import UserError, count, printable, say, some
from ascend_recipes.data import reading
from ascend_recipes.data.files import opening
from ascend_recipes.data.files.rows import BadRow, Role, Row
from ascend_recipes.data.pictures import in_messages, store
from ascend_recipes.data.pictures.store import PictureStore
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.schemas.picture_rows import PicturePredictionColumns, PictureQuestionCleaner
from ascend_recipes.data.schemas.question_rows import PredictionColumns, QuestionCleaner
from ascend_recipes.data.schemas.records import Cleaner, Record
from ascend_recipes.runs.results.finished_run import FinishedRun
from common.tokenization.encoder import Encoder

from _predicting.input_copy import InputCopy
from _predicting.workbook_parts import Package

UNREAD = "unread"  # the column for the text of a row that has no columns, such as a broken line of JSON


@dataclass(eq=False)
class InputSheet:
    """One sheet of a workbook, or the whole of any other file."""

    path: Path
    title: str  # only a workbook's sheets have one
    name: str  # for messages, and for the column `source`
    columns: dict[str, None] = field(default_factory=dict)  # in their order
    header_row: int = 0  # only tables have one; of a header of several rows, the last
    rows: int = 0  # with those that are no data
    last_line: int = 0
    shares_lines: bool = False  # whether several rows stand on one line, as in JSON without line breaks

    @property
    def is_csv(self) -> bool:
        return bool(self.header_row and not self.title)

    def take_in(self, row: Row) -> None:
        self.columns.update(dict.fromkeys(cells_of(row)))
        self.rows += 1
        self.shares_lines |= row.line == self.last_line
        self.last_line = row.line
        if row.role is Role.HEADER:
            self.header_row = row.number


class AskedRows:
    """The rows of some files, as a run's model is asked them. `positions` is the most tokens that it reads."""

    def __init__(self, copy: InputCopy, options: ReadOptions, run: FinishedRun, positions: int, scratch: Path) -> None:
        """Read the files once, to say how they are read, and to refuse them before any model is loaded.

        Their pictures are kept in `scratch`.
        """
        self._picture_format, self._picture_folder = run.picture_format, scratch.resolve() / store.FOLDER
        self._pictures = PictureStore(options.image_dir, self._picture_folder)
        self.copy, self._options, self._positions = copy, options, positions
        tokenizer = run.tokenizer()
        self._encoder = Encoder(tokenizer, sys.maxsize, closes_reasoning=run.chat_settings.closes_reasoning)
        self._reasons = run.reasons
        self._continues_text = not (tokenizer.chat_template and run.training_rows_fact("has_chats", True))
        self.sheets: dict[tuple[Path, str], InputSheet] = {}
        self._has_a_row_without_text = False
        self._passed_over = 0  # the rows that are no data, and not blank either
        self.count = self._survey()

    def numbered_rows(self) -> Iterator[tuple[InputSheet, int, Row]]:
        """Yield every row, also those that are no data, with its sheet and the number by which its owner knows it."""
        for path in self.copy.paths:
            for position, row in enumerate(self._rows_of(path, self._cleaner(), _be_silent), 1):
                sheet = self.sheets[path, row.sheet]
                yield sheet, row.number or (position if sheet.shares_lines else row.line), row

    def package(self, path: Path) -> Package | None:
        """Return an input's parts if it is an .xlsx workbook."""
        if not any(sheet.title for sheet in self.sheets.values() if sheet.path == path):
            return None
        with opening.opened(path, self.copy.open(path)) as content:
            return Package(content.stream) if content.start.startswith(b"PK") else None  # the copy stays open

    def requests(self, refuse: Callable[[int, str], None]) -> Iterator[Request]:
        """Yield a request for each row. `refuse` gets the number of a bad one, and its fault."""
        cleaner = self._cleaner()
        rows = (row for path in self.copy.paths for row in self._rows_of(path, cleaner, _be_silent))
        for number, row in enumerate(row for row in rows if row.role is Role.DATA):
            try:
                yield self._request(number, reading.record_of(row, cleaner))
            except BadRow as fault:
                refuse(number, printable(str(fault)))

    def fingerprint(self) -> list[Any]:
        """Return what the prompts depend on, beside the run."""
        return [
            list(self.copy.digests.values()),
            # Kept answers of format 1 go by their numbers, which passed over a row that held only errors or formulas.
            None if self._has_a_row_without_text else self.count,
            *(getattr(self._options, name) for name in ("columns", "encoding", "system", "tools")),
        ]

    def _survey(self) -> int:
        cleaner, rows, faults = self._cleaner(), 0, list[reading.Entry]()
        for row in self._surveyed_data(cleaner):
            try:
                reading.record_of(row, cleaner)
            except BadRow as fault:
                if len(faults) == rows:  # they are shown only if there is nothing else
                    faults.append(reading.Entry(row.file, row.line, "", reason=printable(fault.reason)))
            rows += 1
        reading.require_named_columns(cleaner)
        if not rows:
            names = printable(some(self.copy.paths))
            raise UserError(f"There is no row to answer below the header of {names}. Check that it was saved whole.")
        if len(faults) == rows:
            raise UserError(f"No row can be answered:\n{reading.describe(faults)}")
        say(f"{reading.READ_AS} {cleaner.layouts.describe()}. {count(rows, 'row')} to answer.")
        if self._passed_over:
            say(f"Not asked, as a title, a total or the header again: {count(self._passed_over, 'row')}.")
        return rows

    def _surveyed_data(self, cleaner: Cleaner) -> Iterator[Row]:
        """Yield the rows that are data, and note the sheets of all rows."""
        for path in self.copy.paths:
            for row in self._rows_of(path, cleaner, say):
                if (path, row.sheet) not in self.sheets:
                    self.sheets[path, row.sheet] = InputSheet(path, row.sheet, Path(row.file).name)
                self.sheets[path, row.sheet].take_in(row)
                if row.role is Role.NO_DATA and any(cell.strip() for cell in cells_of(row).values()):
                    self._passed_over += 1
                elif row.role is Role.DATA:
                    self._has_a_row_without_text |= row.stored is not None and not any(row.value.values())
                    yield row

    def _cleaner(self) -> Cleaner:
        options = self._options
        if not self._picture_format:
            return QuestionCleaner(PredictionColumns(options.columns), options.system, options.tools)
        cleaner = PictureQuestionCleaner(PicturePredictionColumns(options.columns), options.system, options.tools)
        cleaner.store, cleaner.question = self._pictures, options.picture_question
        return cleaner

    def _rows_of(self, path: Path, cleaner: Cleaner, notify: Callable[[str], None]) -> Iterator[Row]:
        return reading.rows_of(path, cleaner, self._options.encoding, notify, self.copy.open(path))

    def _request(self, number: int, record: Record) -> Request:
        messages, tools = record["messages"], record["tools"]
        if self._picture_format:
            messages = in_messages.located(messages, self._picture_folder, self._picture_format)
        if self._continues_text:
            ids, thinking = self._encoder.prompt({"text": messages[-1]["content"]}), None
        else:
            ids = self._encoder.prompt(record | {"messages": messages}, self._reasons)
            thinking = self._encoder.template.thinking_switch(self._reasons)
        if len(ids) >= self._positions:
            raise BadRow(f"longer than the {self._positions:,} tokens that the model reads")
        return Request(number, ids, messages, tools, thinking)


def cells_of(row: Row) -> dict[str, Any]:
    """Return a row's cells by column, whatever the row is."""
    if row.stored is not None:
        return row.stored
    if isinstance(row.value, dict):
        return row.value
    return {"messages" if isinstance(row.value, list) else UNREAD: row.value}


def _be_silent(notice: str) -> None:
    """Drop a notice, which the first pass has given."""
