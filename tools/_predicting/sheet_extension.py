"""Adding cells at the right of a sheet's XML as it streams past. Everything else in it goes through unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import TextIOBase
from typing import Any
from xml.sax.saxutils import XMLGenerator, escape
from xml.sax.xmlreader import AttributesImpl

from openpyxl.utils.cell import get_column_letter, range_boundaries

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files.writing import cells

from _predicting.workbook_parts import Attributes, column_of, local_name

NewCells = tuple[int, list[str | float | None]]  # a row's number, and its cell in each new column
_WIDTH = "20"  # of a new column, in characters
_OUT_OF_ORDER = "The workbook stores its rows out of order. Open and save it in Excel or LibreOffice, and ask again."


@dataclass(frozen=True)
class NewColumns:
    """Where a sheet gets the new columns. Rows and columns count from 1."""

    header_row: int
    first: int
    names: list[str]

    @property
    def last(self) -> int:
        return self.first + len(self.names) - 1

    def widened(self, area: str) -> str:
        """Return an area such as A1:C9 with the new columns in it."""
        left, top, right, bottom = range_boundaries(area)
        if not (top and right):  # whole rows or columns
            return area
        return f"{get_column_letter(left)}{top}:{get_column_letter(max(right, self.last))}{bottom}"

    def belong_to(self, area: str) -> bool:
        """Whether an area reaches down to the header, as the filter of the answered table does."""
        return (range_boundaries(area)[3] or 0) >= self.header_row


class SheetExtension(XMLGenerator):
    """Writes the XML that is parsed into it to `out`, with the new cells. `rows` come in the order of their numbers."""

    def __init__(self, out: TextIOBase, columns: NewColumns, rows: Iterator[NewCells], text_style: str) -> None:
        super().__init__(out, "utf-8", short_empty_elements=True)
        self._columns, self._rows, self._text_style = columns, rows, text_style
        self._next = next(rows, None)  # the new cells that are still to be written
        self._prefix = ""  # of the tags, such as "x:"
        self._open: list[str] = []  # the tags that enclose the present one
        self._dropped_at: int | None = None  # the depth of an element that is being left out
        self._widths: list[Attributes] = []
        self._row = self._column = 0
        self._header_style = "0"

    def startElement(self, name: str, attrs: Any) -> None:
        tag, attributes = local_name(name), dict(attrs)
        if not self._open:
            self._prefix = name.removesuffix(tag)
        parent = self._open[-1] if self._open else ""
        if not self._prepare(parent, tag, attributes) and self._dropped_at is None:
            self._dropped_at = len(self._open)
        self._open.append(tag)
        if self._dropped_at is None:
            super().startElement(name, AttributesImpl(attributes))

    def endElement(self, name: str) -> None:
        tag = self._open.pop()
        if self._dropped_at is None:
            if tag == "row" and self._open[-1] == "sheetData":
                self._write_new_cells()
            super().endElement(name)
        elif self._dropped_at == len(self._open):
            self._dropped_at = None

    def characters(self, content: str) -> None:
        if self._dropped_at is None:
            # This writes text as it is. A carriage return that is not escaped would be read as a line feed.
            self.ignorableWhitespace(escape(content, {"\r": "&#13;"}))

    def _prepare(self, parent: str, tag: str, attributes: Attributes) -> bool:
        """Write what belongs before an element, and adjust its attributes. Return whether it stays."""
        match parent, tag:
            case "row", "c":
                return self._prepare_cell(attributes)
            case "sheetData", "row":
                self._prepare_row(attributes)
            case "worksheet", "cols":
                return False
            case "cols", "col":
                self._widths.append(attributes)
            case "worksheet", "sheetData":
                self._write_widths()
            case "worksheet", "dimension":
                attributes["ref"] = self._columns.widened(attributes["ref"])
            case "worksheet", "autoFilter" if "ref" in attributes and self._columns.belong_to(attributes["ref"]):
                attributes["ref"] = self._columns.widened(attributes["ref"])  # or a sort would leave the answers behind
        return True

    def _prepare_row(self, attributes: Attributes) -> None:
        number = int(float(attributes.get("r", self._row + 1)))
        if number <= self._row:
            raise UserError(_OUT_OF_ORDER)
        while self._next and self._next[0] < number:  # a row whose only cell is merged down from above is not stored
            self._row = self._next[0]
            self._start("row", {"r": str(self._row)})
            self._write_new_cells()
            self._end("row")
        self._row, self._column = number, 0
        attributes["r"] = str(number)
        attributes.pop("spans", None)  # an optional hint at the row's columns

    def _prepare_cell(self, attributes: Attributes) -> bool:
        self._column = column_of(attributes, self._column)
        if self._column < self._columns.first:
            if self._row == self._columns.header_row:
                self._header_style = attributes.get("s", "0")
            return True
        if self._column <= self._columns.last:  # it has only a style, and gives way
            return False
        self._write_new_cells()
        attributes["r"] = f"{get_column_letter(self._column)}{self._row}"
        return True

    def _write_new_cells(self) -> None:
        if not self._next or self._next[0] != self._row:
            return
        style = self._header_style if self._row == self._columns.header_row else self._text_style
        for column, value in enumerate(self._next[1], self._columns.first):
            place = {"r": f"{get_column_letter(column)}{self._row}"}
            if isinstance(value, str):
                tags = [("c", place | {"s": style, "t": "inlineStr"}), ("is", {}), ("t", {"xml:space": "preserve"})]
                self._write_nested(tags, cells.workbook_text(value))
            elif value is not None:
                self._write_nested([("c", place), ("v", {})], repr(value))
        self._next = next(self._rows, None)

    def _write_widths(self) -> None:
        """Write the columns' widths and styles, with ours cut out of them: the user may have hidden all empty ones."""
        first, last = self._columns.first, self._columns.last
        before = [
            one | {"max": str(min(int(one["max"]), first - 1))} for one in self._widths if int(one["min"]) < first
        ]
        after = [one | {"min": str(max(int(one["min"]), last + 1))} for one in self._widths if int(one["max"]) > last]
        ours = {"min": str(first), "max": str(last), "width": _WIDTH, "customWidth": "1"}
        self._start("cols", {})
        for one in (*before, ours, *after):
            self._write_nested([("col", one)])
        self._end("cols")

    def _write_nested(self, nested: list[tuple[str, Attributes]], text: str = "") -> None:
        """Write elements inside one another, with a text in the innermost."""
        for tag, attributes in nested:
            self._start(tag, attributes)
        super().characters(text)
        for tag, _ in reversed(nested):
            self._end(tag)

    def _start(self, tag: str, attributes: Attributes) -> None:
        super().startElement(self._prefix + tag, AttributesImpl(attributes))

    def _end(self, tag: str) -> None:
        super().endElement(self._prefix + tag)
