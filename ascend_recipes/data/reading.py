"""Reading files into clean records, and accounting for the rows that can't be used."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from ascend_recipes import HOME
from ascend_recipes.base import private
from ascend_recipes.base.console import UserError, count, printable, say, some
from ascend_recipes.data.files import file_rows, passages
from ascend_recipes.data.files.rows import ONLY_TEXT, BadRow, Row
from ascend_recipes.data.files.wanted import HeaderError
from ascend_recipes.data.pictures.store import OutsideTheFolder, PictureStore
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.schemas.picture_rows import PictureCleaner
from ascend_recipes.data.schemas.preference_rows import PreferenceColumns
from ascend_recipes.data.schemas.records import Cleaner, Doubt, Record
from ascend_recipes.data.schemas.shapes.paths import without
from ascend_recipes.data.schemas.shapes.values import NO_PREFERENCE, NOT_PREFERRED

READ_AS = "Read as"  # begins the line that says which columns were used
_ODD_SPACES = "no-break spaces, or spaces around the text, which are trained as they are"
_EXCERPT = 2_000  # characters of a rejected row that are kept to show
_NOT_KEPT = "(not kept, since it may hold an ignored column)"
_OTHERS, _IN_ANOTHER = 30, 300  # the unused columns that are kept to trace a row by, and the characters of each
_dumps = json.JSONEncoder(ensure_ascii=False, default=str).encode  # `json.dumps` would make an encoder for each row


@dataclass
class Entry:
    """One row of a file: its record as a line of JSON or, if `reason` is set, why it was rejected."""

    file: str
    line: int
    record: str
    notes: list[str] = field(default_factory=list)
    reason: str = ""
    detail: str = ""
    source: str = ""  # as JSON, the row's `sheet` and its other `columns`, if it has either

    def origin(self) -> dict[str, Any]:
        """Return the row's `file`, `sheet`, `line` and other `columns`, by which its owner knows it."""
        known = {"sheet": "", "columns": {}} | json.loads(self.source or "{}")
        return {"file": self.file.removesuffix(f" [{known['sheet']}]"), "line": self.line, **known}


def entries(
    paths: list[Path], options: ReadOptions, notify: file_rows.Notify, pictures: PictureStore | None = None
) -> Iterator[Entry]:
    """Yield an entry for each row of the files: its clean record, or why it was rejected. `pictures` keeps its own."""
    cleaner = options.kind.make_cleaner(options.columns, options.system, options.tools, options.data_version)
    if isinstance(cleaner, PictureCleaner):
        cleaner.store, cleaner.question = pictures or PictureStore(options.image_dir), options.picture_question
    rows: Iterator[Row] = (row for path in paths for row in rows_of(path, cleaner, options.encoding, notify))
    if options.data_version > 1:
        rows = passages.shorter_if_few(rows)
    for row in rows:
        try:
            yield from _entries_of(row, cleaner)
        except OutsideTheFolder as refusal:
            raise _with_its_place(refusal, row) from None
        except Doubt as doubt:
            if doubt.restated:
                _look_through(rows, cleaner)
            restated = Doubt(doubt.restated(), cleaner.columns) if doubt.restated else doubt
            raise _with_its_place(restated, row) from None
    require_named_columns(cleaner)
    if how := cleaner.layouts.describe():
        notify(printable(f"{READ_AS} {how}."))
    if unused := cleaner.layouts.unused_columns():
        notify(printable(f"Columns that are not used: {some(unused, 20)}."))


def record_of(row: Row, cleaner: Cleaner) -> Record:
    """Return the one record of a file's row. Raise `BadRow` if it can't be used, and stop at a doubt."""
    if row.fault:
        raise row.fault
    cleaner.folder = row.folder
    try:
        record, _ = cleaner.clean(row.value)
    except (Doubt, OutsideTheFolder) as doubt:
        raise _with_its_place(doubt, row) from None
    _as_a_line(record)  # which refuses a broken character
    return record


def _with_its_place(doubt: UserError, row: Row) -> UserError:
    return UserError(printable(f"{row.file}:{row.line}: {doubt}"))


def require_named_columns(cleaner: Cleaner) -> None:
    """Refuse a `--columns` that names what none of the cleaned rows had."""
    if missing := cleaner.layouts.missing_columns() + cleaner.layouts.missing_rating():
        others = f"The columns are {some(cleaner.layouts.columns_met(), 20)}."
        raise UserError(printable(f"--columns names {some(missing)}, which no row has. Check the spelling. {others}"))


def _entries_of(row: Row, cleaner: Cleaner) -> list[Entry]:
    """Return the entries of one row of a file: as a rule, one."""
    ignored, cleaner.folder = cleaner.columns.ignored, row.folder
    try:
        if row.fault:
            raise row.fault
        values = cleaner.plain_rows(row.value)
    except BadRow as fault:
        return [_rejected(row, fault, ignored)]
    found = []
    for value in values:
        try:
            record, notes = cleaner.clean(value)
            line = _as_a_line(record)
            if _has_odd_spaces(line):
                notes.append(_ODD_SPACES)
            others = cleaner.other_columns(value)
            source = _source(row, without(ignored, others) if ignored else others)
            found.append(Entry(row.file, row.line, line, notes, source=source))
        except BadRow as fault:
            found.append(_rejected(replace(row, value=value), fault, ignored))
    return found


def _look_through(rows: Iterator[Row], cleaner: Cleaner) -> None:
    """Show the cleaner the remaining rows, so that its advice holds for all of them."""
    with contextlib.suppress(UserError):  # of a later file
        for row in rows:
            with contextlib.suppress(Doubt):
                _entries_of(row, cleaner)


def _rejected(row: Row, fault: BadRow, ignored: set[str]) -> Entry:
    text, detail = _excerpt(row, fault, ignored)
    return Entry(row.file, row.line, printable(text), [], printable(fault.reason), printable(detail))


def rows_of(
    path: Path, cleaner: Cleaner, encoding: str | None, notify: file_rows.Notify, copy: BinaryIO | None = None
) -> Iterator[Row]:
    """Yield the rows of a file or of its `copy`. If no header is found, say first which named column is absent."""
    try:
        rows = file_rows.read(path, cleaner.columns, encoding, notify, copy)
        yield from (replace(row, folder=path.parent) for row in rows) if cleaner.columns.takes_pictures else rows
    except UserError as error:
        headers = error.headers if isinstance(error, HeaderError) else []
        if missing := cleaner.layouts.missing_columns(headers):
            raise UserError(printable(f"--columns names {some(missing)}, which no row has. {error}")) from None
        raise


def describe(rejected: Iterable[Entry]) -> str:
    """Summarise rejected rows: a line for each reason, with its count, and then its first places."""
    by_reason = defaultdict(list)
    for entry in rejected:
        by_reason[entry.reason].append(entry)
    lines = []
    for reason, found in sorted(by_reason.items(), key=lambda item: -len(item[1]))[:10]:
        lines.append(f"  {count(len(found), 'row')}: {reason}")
        lines += [f"    {entry.file}:{entry.line}  {entry.detail}".rstrip() for entry in found[:3]]
        if len(found) > 3:
            lines.append("    ...")
    if len(by_reason) > 10:
        lines.append(f"  and {len(by_reason) - 10} more reasons")
    return "\n".join(lines)


def say_changes(notes: Mapping[str, int], rejected: list[Entry]) -> None:
    """Print how many rows each note applies to, and which rows were skipped."""
    for note, rows in notes.items():
        say(f"  {count(rows, 'row')}: {note}")
    if rejected:
        say(f"Skipped {count(len(rejected), 'row')}:\n{describe(rejected)}")


def require_usable(bad: list[Entry], rows: int, max_bad_fraction: float, notices: list[str]) -> None:
    """Refuse the data if all its rows are bad, or more of them than `max_bad_fraction` allows.

    Before a refusal, `notices` are printed, because a wrong encoding is often the cause.
    """
    if len(bad) < rows:
        bad = [entry for entry in bad if entry.reason not in (NOT_PREFERRED, NO_PREFERENCE)]  # which are sound
    if len(bad) < rows and len(bad) / rows <= max_bad_fraction:
        return
    for notice in notices:
        say(notice)
    if any(entry.reason.startswith(ONLY_TEXT) for entry in bad):
        say("To learn from pictures, use the recipe qwen3-vl-4b-lora. To preview them, pass --pictures.")
    if len(bad) == rows and any(entry.reason == NO_PREFERENCE for entry in bad):
        raise UserError(
            f"The data holds no preferences:\n{describe(bad)}\nA row needs a chosen and a rejected answer, or one "
            f"answer and its rating. If the columns are there, {PreferenceColumns.how_to_name}. To train on answers "
            "alone, use a supervised recipe, such as qwen2.5-7b-lora."
        )
    if len(bad) == rows:
        manual = HOME / "docs/data.md"
        raise UserError(f"No row can be used:\n{describe(bad)}\nMend these rows. {manual} shows the formats.")
    enough = -(-100 * len(bad) // rows) / 100  # the bad fraction, rounded up to a whole percent
    raise UserError(
        f"{len(bad):,} of {count(rows, 'row')} can't be used, which is more than --max_bad_fraction "
        f"{max_bad_fraction:g} allows:\n{describe(bad)}\nMend them, or skip them with --max_bad_fraction {enough:g}."
    )


def write_rejected(path: Path, rejected: Iterable[Entry]) -> None:
    """Write the rejected rows as JSONL, each with its file, line and reason."""
    with private.open_for_writing(path) as out:
        for entry in rejected:
            reason = f"{entry.reason} ({entry.detail})" if entry.detail else entry.reason
            print(_dumps({"file": entry.file, "line": entry.line, "reason": reason, "row": entry.record}), file=out)


def without_ignored(entry: Entry, ignored: set[str]) -> Entry:
    """Return an entry of a prepared folder of version 1 or 2, which kept the `ignored` columns, without them."""
    if entry.reason:
        return replace(entry, record=_NOT_KEPT, detail="")
    source = json.loads(entry.source or "{}")
    return replace(entry, source=json.dumps(source | {"columns": without(ignored, source.get("columns", {}))}))


def _excerpt(row: Row, fault: BadRow, ignored: set[str]) -> tuple[str, str]:
    """Return the start of a rejected row and the detail of its fault, with nothing of an ignored column in them."""
    if not row.fault:
        return _dumps(without(ignored, row.value) if ignored else row.value)[:_EXCERPT], fault.detail
    return (_NOT_KEPT, "") if ignored else (row.value[:_EXCERPT], fault.detail)  # its cells can't be told apart


def _source(row: Row, others: dict[str, Any]) -> str:
    if not (row.sheet or others):
        return ""
    texts = {name: cell if isinstance(cell, str) else _dumps(cell) for name, cell in islice(others.items(), _OTHERS)}
    return json.dumps({"sheet": row.sheet, "columns": {name: text[:_IN_ANOTHER] for name, text in texts.items()}})


def _has_odd_spaces(line: str) -> bool:
    return any(mark in line for mark in ("\u00a0", '"content": " ', '"text": " ', ' "}'))


def _as_a_line(record: Record) -> str:
    """Return a record as a line of JSON. Raise `BadRow` if no tokenizer could take its text."""
    text = _dumps(record)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("holds a broken character, such as half an emoji or a byte of another encoding") from None
    return text
