"""A table: its titles, header and body, the text of its cells, and its Markdown."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from ascend_recipes.data.files.documents import text
from ascend_recipes.data.files.documents.pdf.lines import IS_WIDE, NUMBER, Line

_PADDING = 6  # points between a cell's side and its text, at most
_MOST_REPEATED = 20_000  # letters, in all the places of a merged cell. A longer text stands once, after its table
_STARTS_AN_ITEM = re.compile(r"\d{1,2}[.、)）](?!\d)")
YEAR = re.compile(r"(19|20)\d\d")


@dataclass(eq=False)
class PdfCell:
    """A merged cell is one object, which stands in each row and column that it spans."""

    lines: list[Line]
    width: float = 0

    def is_filled_by(self, line: Line, following: str) -> bool:
        """Whether one of the cell's lines has no room left for this text."""
        needed = sum(1 if IS_WIDE.match(letter) else 0.62 for letter in following) * line.size
        return line.right - line.left + needed > self.width - 2 * _PADDING


@dataclass
class PdfTable:
    rows: list[list[PdfCell]]
    columns: list[tuple[float, float]]  # the left and right of each
    top: float
    bottom: float
    turn: int
    order: float  # of drawing
    is_ruled: bool = True
    lines: list[Line] = field(default_factory=list)  # its text, for the case that it is only a frame
    header: list[list[PdfCell]] | None = None  # of the table on an earlier page that this one goes on with
    is_certain: bool = False  # a table however few its rows, since it is a part of a larger one
    is_only_an_end: bool = False  # all its text has gone to the last row of the page before

    @property
    def holds_data(self) -> bool:
        """Whether this is a table, and no frame around a text or a figure."""
        filled = (len({cell for cell in row if cell.lines}) for row in self.rows)
        return self.is_certain or self.header is not None or sum(cells > 1 for cells in filled) > 1


def titles_of(table: PdfTable) -> list[list[PdfCell]]:
    """Return the first rows, as far as each is a single cell across the whole table."""
    if table.header is not None:
        return []
    count = next((place for place, row in enumerate(table.rows) if len(set(row)) > 1 and any(texts_of(row))), 0)
    return table.rows[:count]


def header_of(table: PdfTable) -> list[list[PdfCell]]:
    """Return the rows of the header. It has several if a heading spans columns that are named below it.

    A table whose first row holds amounts, sentences or a form's labels has none.
    """
    if table.header is not None:
        return table.header
    rows = table.rows[len(titles_of(table)) :]
    is_data = any(re.search(r"[a-z]{4}\.$|。$|^\W?\d+[,.]\d[\d,.]*$", words) for words in texts_of(rows[0]))
    if not table.is_ruled:  # such lines are often a list of terms, or a form
        is_a_list = len(rows[0]) == 2 and not any(is_a_number(row[1]) for row in rows[1:3])
        is_data |= is_a_list or any(is_a_number(cell) and not YEAR.match(text_of(cell)) for cell in rows[0])
        is_data |= any(re.search(r"[:：] ?\w", words) for words in texts_of(rows[0]))
    is_data |= _is_like_the_next_rows(rows)
    has_labels = all(text_of(row[0]).endswith((":", "：")) for row in rows[:2])
    if (is_data and not is_bold(rows[0])) or has_labels:
        return []
    return rows[: text.header_depth(rows, lambda index: _may_be_headings(rows, index))]


def _may_be_headings(rows: list[list[PdfCell]], index: int) -> bool:
    """Whether some column gets no new heading in a row, or the row divides every heading of the first."""
    row, columns = rows[index], list(zip(rows[0], rows[index], strict=True))
    if any(top is cell for top, cell in columns):
        return True
    are_all_groups = index == 1 and min(Counter(rows[0]).values()) > 1 and len(set(row)) == len(row)
    has_an_empty_cell = any(not (top.lines and cell.lines) for top, cell in columns)
    return (are_all_groups or has_an_empty_cell) and not any(map(is_a_number, row))


def _is_like_the_next_rows(rows: list[list[PdfCell]]) -> bool:
    """Whether the first row has numbers just where the next two have them. Years or many numbers may be headings."""
    first, *others = ([is_a_number(cell) for cell in row] for row in rows[:3])
    has_years = any(YEAR.match(words) for words in texts_of(rows[0]))
    are_alike = bool(others) and all(other == first for other in others)
    return are_alike and 0 < sum(first) <= len(first) / 2 and not has_years


def body_of(table: PdfTable) -> list[list[PdfCell]]:
    return table.rows if table.header is not None else table.rows[len(titles_of(table)) + len(header_of(table)) :]


def is_bold(row: list[PdfCell]) -> bool:
    return all(line.is_bold for cell in row for line in cell.lines)


def is_a_number(cell: PdfCell) -> bool:
    return bool(re.fullmatch(r"\W*\d[\W\d]*", text_of(cell)))


def texts_of(row: list[PdfCell]) -> list[str]:
    return [text_of(cell) for cell in row]


def text_of(cell: PdfCell) -> str:
    joints = [_joint(line, following, cell) for line, following in pairwise(cell.lines)]
    return text.unwrapped("".join(line.text + joint for line, joint in zip(cell.lines, [*joints, ""], strict=False)))


def _joint(line: Line, following: Line, cell: PdfCell) -> str:
    is_hyphenated = re.search(r"[A-Za-z]-$", line.text) and re.match(r"(?!(and|or|to)\b)[A-Za-z]", following.text)
    is_a_minus = line.text in "-−" and NUMBER.fullmatch(following.text) and cell.is_filled_by(line, following.text)
    if is_hyphenated or is_a_minus or _is_one_value(line, following, cell):
        return ""
    if _are_two_values(line, following, cell):
        return "; "
    return " " if _STARTS_AN_ITEM.match(following.text) else "\n"  # which is nothing in Chinese


def _are_two_values(line: Line, following: Line, cell: PdfCell) -> bool:
    """Whether a number ends a line and another starts the next, unless the line wraps at a space between them."""
    if not (line.text[-1].isdigit() and following.text[0].isdigit()) or _STARTS_AN_ITEM.match(following.text):
        return False
    had_room = not cell.is_filled_by(line, f" {following.text.split()[0]}")
    if NUMBER.fullmatch(line.text) and NUMBER.fullmatch(following.text):
        return had_room or not line.ends_with_a_space
    return had_room and math.isfinite(cell.width)


def _is_one_value(line: Line, following: Line, cell: PdfCell) -> bool:
    """Whether a number, a code or an address was broken at the end of this line, for want of room."""
    end, start = line.text.split()[-1], following.text.split()[0]
    if line.ends_with_a_space or not re.search(r"[\d@]", end + start) or not (end + start).isascii():
        return False
    if re.search(r"\w[-/]$", end):
        return True
    are_two_numbers = re.fullmatch(r"\D*[\d,]+\.\d+\D* \D*[\d,]+\.\d+\D*|(\d{10,}) \d{10,}", f"{end} {start}")
    is_a_value = re.search(r"[\d@]", end) and not re.fullmatch(r"[\d,.]+ [A-Za-z(]\D+", f"{end} {start}")
    is_alone = end == line.text or (end.isdigit() and not line.text.isascii() and start[0].isdigit())
    return bool(is_a_value and is_alone and not are_two_numbers and cell.is_filled_by(line, start[0]))


def markdown(table: PdfTable) -> str:
    """Return a table with one row as its header. A merged cell's text stands in each place that it spans."""
    if table.is_only_an_end:
        return ""
    titles, header, body = titles_of(table), header_of(table), body_of(table)
    # A line that only touches a table makes a row with no text of its own.
    body = [next(alike) for _, alike in groupby(body, lambda row: [cell for cell in row if cell.lines])]
    spans = Counter(cell for row in [*titles, *header, *body] for cell in row)
    texts = {cell: text_of(cell) for cell in spans}
    notes = [texts[cell] for cell in spans if spans[cell] > 1 and spans[cell] * len(texts[cell]) > _MOST_REPEATED]
    texts |= {cell: f"{words[:40]}..." for cell, words in texts.items() if words in notes}
    columns = list(zip(*header, *body, strict=True))
    kept = [  # without those that repeat the column before, where the lines don't quite meet
        column
        for before, column in zip([(), *columns], columns, strict=False)
        if any(texts[cell] and (not before or cell is not before[place]) for place, cell in enumerate(column))
    ]
    names = [text.column_name(texts[cell] for cell in column[: len(header)]) for column in kept]
    rows = zip(*([texts[cell] for cell in column[len(header) :]] for column in kept), strict=True)
    above = [texts[row[0]] for row in titles if texts[row[0]]]
    if any(names):
        return "\n\n".join([*above, text.table([names, *rows]), *notes])
    without_header = text.table([["?"] * len(names), *rows]).replace("?", "", len(names))  # Markdown needs the row
    return "\n\n".join([*above, without_header, *notes])


def lines_in(item: Line | PdfTable) -> list[Line]:
    return [item] if isinstance(item, Line) else item.lines
