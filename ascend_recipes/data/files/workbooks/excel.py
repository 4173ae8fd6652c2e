"""The cells of an .xlsx file as Excel shows them, with what it hides and where it has pictures."""

import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, INLINE_STRING, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from ascend_recipes.data.files.rows import WPS_PICTURE
from ascend_recipes.data.files.tables.marks import Merge, Place
from ascend_recipes.data.files.workbooks import drawings, floating, number_formats, shown
from ascend_recipes.data.files.workbooks.drawings import EMU_IN_A_POINT, Sizes
from ascend_recipes.data.files.workbooks.grid import Grid, Sheet, Texts
from ascend_recipes.data.files.workbooks.pictures import Loader, WorkbookPictures
from ascend_recipes.data.files.workbooks.shown import CellStyle, StyledText

_STRING, _TEXT, _RUN, _FONT, _STRIKE, _POSITION = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("si", "t", "r", "rPr", "strike", "vertAlign")
)
_PICTURE_FORMULA = re.compile(r"\b(DISPIMG|IMAGE)\(", re.IGNORECASE)
_RICH_VALUE_KINDS = "xl/richData/rdrichvaluestructure.xml"
_TRUE = ("1", "true")
_LAST_COLUMN = 16_384
_POINTS_IN_A_CHARACTER = 5.25  # the unit of a column's width


def sheets(stream: BinaryIO) -> Iterator[Sheet]:
    """Yield each sheet of an .xlsx file: its title, whether it is hidden, and its rows."""
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no text
    workbook = _Workbook(stream, read_only=True, data_only=True)
    workbook.read()
    for sheet in workbook.wb.worksheets:
        grid = _layout(workbook, sheet._worksheet_path)
        grid.rows = _texts(workbook, sheet._worksheet_path, grid)
        yield Sheet(sheet.title, sheet.sheet_state != "visible", grid)


class _Workbook(ExcelReader):
    """Keeps the runs of a text that has several fonts."""

    def read_strings(self) -> None:
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        with self.archive.open(part.PartName[1:]) as source:
            for _, element in iterparse(source):
                if element.tag == _STRING:
                    self.shared_strings.append(_content(element))
                    element.clear()

    @functools.cached_property
    def styles(self) -> dict[int, CellStyle]:
        book, styles = self.wb, {}
        formats = BUILTIN_FORMATS | number_formats.BUILT_IN
        formats.update(enumerate(book._number_formats, BUILTIN_FORMATS_MAX_SIZE))
        struck = {number for number, font in enumerate(book._fonts) if font.strike}
        for number, style in enumerate(book._cell_styles):
            styles[number] = CellStyle(formats.get(style.numFmtId) or number_formats.GENERAL, style.fontId in struck)
        return styles

    @functools.cached_property
    def pictures(self) -> WorkbookPictures:
        return WorkbookPictures(self.archive)

    @functools.cached_property
    def has_pictures_in_cells(self) -> bool:
        """Whether its rich values include pictures. Others are such as stocks and places."""
        kinds = [name for name in self.valid_files if name.lower() == _RICH_VALUE_KINDS.lower()]
        return any(re.search(rb't="_(local|web)Image', self.archive.read(name)) for name in kinds)


def _content(element: Any) -> str | list[StyledText]:
    """Return a stored text, or its runs if it has several fonts."""
    if element.find(_RUN) is None:
        return _unescaped(element.findtext(_TEXT))
    runs = [StyledText(_unescaped(element.findtext(_TEXT)))]
    for run in element.findall(_RUN):
        text, font = _unescaped(run.findtext(_TEXT)), run.find(_FONT)
        if font is None:
            runs.append(StyledText(text))
            continue
        strike, position = font.find(_STRIKE), font.find(_POSITION)
        is_struck = strike is not None and strike.get("val", "1") in _TRUE
        runs.append(StyledText(text, is_struck, "" if position is None else position.get("val", "")))
    return runs


def _unescaped(text: str | None) -> str:
    return unescape(text) if text and "_x" in text else text or ""


def _layout(workbook: _Workbook, part: str) -> Grid:
    """Return a grid with a sheet's merged cells, hidden columns and drawings, which it stores apart from its rows."""
    grid, xml = Grid(), workbook.archive.read(part)
    for merge in _elements(xml, b"mergeCell"):
        left, top, right, bottom = range_boundaries(merge["ref"])
        if left and top:
            grid.merges.append(Merge(top, bottom, left - 1, right - 1))
    defaults = next(_elements(xml, b"sheetFormatPr"), {})
    emu_in_a_character = _POINTS_IN_A_CHARACTER * EMU_IN_A_POINT
    widths, next_column = Sizes(float(defaults.get("defaultColWidth", 9)) * emu_in_a_character, {}), 0
    for columns in sorted(_elements(xml, b"col"), key=lambda columns: int(columns["min"])):
        first = max(int(columns["min"]) - 1, next_column)
        next_column = max(first, min(int(columns.get("max", columns["min"])), _LAST_COLUMN))
        if _is_hidden(columns, "width"):
            grid.marks.hidden_columns.update(range(first, next_column))
        elif "width" in columns:
            widths.others |= dict.fromkeys(range(first, next_column), float(columns["width"]) * emu_in_a_character)
    for drawing in drawings.parts_of(workbook.archive, part):
        heights = Sizes(float(defaults.get("defaultRowHeight", 15)) * EMU_IN_A_POINT, {})
        for row in _elements(xml, b"row"):
            if "ht" in row and "r" in row:
                heights.others[int(float(row["r"])) - 1] = float(row["ht"]) * EMU_IN_A_POINT
        found = drawings.visible(workbook.archive, drawing, heights, widths, workbook.pictures)
        floating.mark(grid, list(found))
    return grid


def _elements(xml: bytes, tag: bytes) -> Iterator[dict[str, str]]:
    """Yield the attributes of each element with this tag. That is far quicker than parsing the sheet twice."""
    root = re.search(rb"<(\w+:)?worksheet\b", xml)
    prefix = root[1] if root and root[1] else b""
    for element in re.finditer(rb"<%s%s\s([^<>]*)>" % (prefix, tag), xml):
        yield dict(re.findall(r"""(\w+)\s*=\s*["']([^"']*)""", element[1].decode()))


def _is_hidden(attributes: Any, size: str) -> bool:
    return attributes.get("hidden") in _TRUE or float(attributes.get(size, 1)) == 0


def _texts(workbook: _Workbook, part: str, grid: Grid) -> Iterator[Texts]:
    """Yield the rows that a sheet stores.

    `iter_rows` is not used, because it makes up every cell and row before a styled one, which may be in column XFD.
    """
    with workbook.archive.open(part) as source:
        for number, cells in _Parser(source, workbook, grid).parse():
            yield number, {column: text for column, text in cells if text is not None}


class _Parser(WorkSheetParser):
    """Gives each cell as its column and the text that it shows, and marks hidden rows and pictures in the grid."""

    def __init__(self, source: Any, workbook: _Workbook, grid: Grid) -> None:
        super().__init__(source, workbook.shared_strings, data_only=True)
        self._workbook, self._grid = workbook, grid

    def parse_row(self, row: Any) -> tuple[int, list[Any]]:
        number, cells = super().parse_row(row)
        self.row_dimensions.clear()  # which would keep the attributes of every row
        if _is_hidden(row, "ht"):
            self._grid.marks.hidden_rows.add(number)
        return number, cells

    def parse_cell(self, element: Any) -> tuple[int, str | None]:
        inline = element.find(INLINE_STRING)
        if inline is not None:
            element.remove(inline)  # openpyxl would join its runs
        cell = super().parse_cell(element)
        column = cell["column"] - 1
        value: Any = cell["value"] if inline is None else _content(inline)
        formula = element.find(FORMULA_TAG)
        if self._is_a_picture(element, formula, value):
            self._grid.add_picture(Place(self.row_counter, column), self._files_of(element, formula, value))
            return column, shown.without_text(value if formula is None else f"={formula.text or ''}")
        # A script stores no value with its formulas. One whose result is an empty text has the type "str".
        if value is None and formula is not None and cell["data_type"] != "str":
            written = self.parse_formula(element)
            return column, shown.without_text(written if isinstance(written, str) else getattr(written, "text", "="))
        if value in (None, ""):
            return column, None
        if element.get("t") == "str":
            value = _unescaped(value)
        return column, self._shown(value, cell["data_type"], self._workbook.styles.get(cell["style_id"], CellStyle()))

    def _is_a_picture(self, element: Any, formula: Any, value: Any) -> bool:
        """Whether a cell holds one of Excel's pictures, which are stored as the error #VALUE!, or one of WPS's."""
        if value == "#VALUE!" and element.get("vm"):
            return self._workbook.has_pictures_in_cells
        if isinstance(value, str) and WPS_PICTURE.match(value):
            return True
        has_no_text = value in (None, 0) or element.get("t") == "e"
        return formula is not None and has_no_text and bool(_PICTURE_FORMULA.search(formula.text or ""))

    def _files_of(self, element: Any, formula: Any, value: Any) -> list[Loader]:
        if (number := element.get("vm", "")).isdecimal():
            return self._workbook.pictures.in_a_cell_of_excel(int(number))
        return self._workbook.pictures.in_a_cell_of_wps(str(value if formula is None else formula.text))

    def _shown(self, value: Any, data_type: str, style: CellStyle) -> str:
        if data_type == "e" and value.startswith("#"):
            return shown.without_text(value)
        if isinstance(value, str | list):
            return shown.text(value, style)
        if isinstance(value, bool):
            return shown.truth(value, style)
        epoch = self._workbook.wb.epoch
        if data_type == "d":  # a date that is stored in ISO's notation
            value = to_excel(value, epoch)
            if not number_formats.parse(style.number_format).is_for_dates:
                style = style._replace(number_format=number_formats.BUILT_IN[22 if value % 1 else 14])
        return shown.number(value, style, epoch)
