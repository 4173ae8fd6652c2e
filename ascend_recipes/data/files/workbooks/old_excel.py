"""The cells of an Excel 97-2003 file as Excel shows them, with what it hides and where it has pictures."""

import io
import re
import struct
from collections.abc import Iterator
from typing import Any

import xlrd
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from ascend_recipes.data.files.rows import WPS_PICTURE
from ascend_recipes.data.files.tables.marks import Merge, Place
from ascend_recipes.data.files.workbooks import number_formats, shown
from ascend_recipes.data.files.workbooks.grid import Grid, Sheet, Texts, index_of_a_drawing
from ascend_recipes.data.files.workbooks.shown import CellStyle, StyledText

_BEGIN, _END, _DRAWING, _CONTINUE, _OBJECT = 0x809, 0x0A, 0xEC, 0x3C, 0x5D  # types of record
_ANCHOR = re.compile(rb"\x00\x00\x10\xf0\x12\x00\x00\x00..(.{16})", re.DOTALL)  # in a drawing's record
_NEW_OBJECT = b"\x15\x00\x12\x00"  # begins an object's record since Excel 97
_PICTURE, _CHART, _TEXT_BOX = 8, 5, 6  # types of object
_POSITIONS = {1: "superscript", 2: "subscript"}


class PasswordError(Exception):
    """The workbook is encrypted."""


def sheets(data: bytes) -> Iterator[Sheet]:
    """Yield each sheet of an .xls file: its title, whether it is hidden, and its rows."""
    try:
        book = xlrd.open_workbook(
            file_contents=data,
            logfile=io.StringIO(),
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
            ignore_workbook_corruption=True,  # a flaw in the container that many exports have, and that Excel accepts
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise PasswordError from None
        raise
    styles = [_style(book, style) for style in book.xf_list]
    for index in range(book.nsheets):
        sheet, grid = book.sheet_by_index(index), Grid()
        grid.merges = [Merge(top + 1, bottom, left, right - 1) for top, bottom, left, right in sheet.merged_cells]
        grid.marks.hidden_rows = {row + 1 for row, about in sheet.rowinfo_map.items() if about.hidden}
        grid.marks.hidden_columns = {at for at, about in sheet.colinfo_map.items() if about.hidden or not about.width}
        for place, kind in _objects(book.mem, book._sh_abs_posn[index]):
            if kind == _PICTURE:
                grid.add_picture(place)
            elif kind in (_CHART, _TEXT_BOX):
                grid.marks.drawings.append(place)
        grid.rows = _texts(sheet, styles, grid)
        yield Sheet(sheet.name, bool(sheet.visibility), grid)


def _style(book: Any, style: Any) -> CellStyle:
    stored = book.format_map.get(style.format_key)
    pattern = (stored and stored.format_str) or number_formats.GENERAL
    if style.format_key != 44:  # a workbook spells that one out, with its own currency
        pattern = number_formats.BUILT_IN.get(style.format_key, pattern)
    return CellStyle(pattern, any(font.struck_out for font in book.font_list[style.font_index : style.font_index + 1]))


def _texts(sheet: Any, styles: list[CellStyle], grid: Grid) -> Iterator[Texts]:
    epoch = MAC_EPOCH if sheet.book.datemode else WINDOWS_EPOCH
    for row in range(sheet.nrows):
        texts: dict[int, str] = {}
        for column, (kind, value) in enumerate(zip(sheet.row_types(row), sheet.row_values(row), strict=True)):
            if value == "":
                continue
            style = styles[sheet.cell_xf_index(row, column)]
            if kind == xlrd.XL_CELL_TEXT and WPS_PICTURE.match(value):
                grid.add_picture(Place(row + 1, column))
                texts[column] = shown.without_text(value)
            elif kind == xlrd.XL_CELL_TEXT:
                fonts = sheet.rich_text_runlist_map.get((row, column))
                texts[column] = shown.text(_runs(sheet.book, value, fonts) if fonts else value, style)
            elif kind == xlrd.XL_CELL_BOOLEAN:
                texts[column] = shown.truth(bool(value), style)
            elif kind == xlrd.XL_CELL_ERROR:
                texts[column] = shown.without_text(xlrd.error_text_from_code.get(value, "#N/A"))
            else:
                is_whole = value.is_integer() and abs(value) < 10**15
                texts[column] = shown.number(int(value) if is_whole else value, style, epoch)
        yield row + 1, texts


def _runs(book: Any, text: str, fonts: list[tuple[int, int]]) -> list[StyledText]:
    """Cut a text where its font changes. `fonts` has each font's number, after its start in UTF-16 units."""
    encoded = text.encode("utf-16-le", "surrogatepass")
    starts = [0, *(2 * start for start, _ in fonts)]
    ends = [*starts[1:], len(encoded)]
    first, *others = (
        encoded[start:end].decode("utf-16-le", "surrogatepass") for start, end in zip(starts, ends, strict=True)
    )
    runs = [StyledText(first)]
    for piece, (_, number) in zip(others, fonts, strict=True):
        font = book.font_list[number]
        runs.append(StyledText(piece, bool(font.struck_out), _POSITIONS.get(font.escapement, "")))
    return runs


def _objects(stream: bytes, position: int) -> Iterator[tuple[Place, int]]:
    """Yield the cell in which each object of a sheet starts, and its type. xlrd passes over their records."""
    depth, anchor = 0, bytes(16)
    while position + 4 <= len(stream):
        record, length = struct.unpack_from("<HH", stream, position)
        start, position = position + 4, position + 4 + length
        if record in (_BEGIN, _END):  # a chart lies between a pair of its own
            depth += 1 if record == _BEGIN else -1
            if depth <= 0:
                return
        elif record in (_DRAWING, _CONTINUE) and depth == 1:
            anchor = [anchor, *_ANCHOR.findall(stream[start:position])][-1]  # those in a group share the group's
        elif record == _OBJECT and depth == 1 and length >= 26:
            body = stream[start:position]
            corners = struct.unpack("<8H", anchor if body.startswith(_NEW_OBJECT) else body[10:26])
            # Each row or column comes with an offset, in 256ths of its height or 1024ths of its width.
            left, top, right, bottom = (
                corners[at] + corners[at + 1] / (256 if at % 4 else 1024) for at in (0, 2, 4, 6)
            )
            place = Place(index_of_a_drawing(top, bottom) + 1, index_of_a_drawing(left, right))
            yield place, int.from_bytes(body[4:6], "little")
