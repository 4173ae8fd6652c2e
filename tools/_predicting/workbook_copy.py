"""The user's own workbook with new columns in it.

No library edits a workbook row by row, and openpyxl drops what it does not know, such as the values of formulas. So
the archive's parts are copied, and only those are edited that must know of the new columns.
"""

import re
import shutil
import tempfile
import xml.sax
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.dom import minidom

from openpyxl.packaging.relationship import get_rels_path
from openpyxl.utils.cell import absolute_coordinate, range_boundaries
from openpyxl.xml.constants import ARC_CONTENT_TYPES, ARC_STYLE, XLSX

from ascend_recipes.data.files.writing import cells

from _predicting.sheet_extension import NewCells, NewColumns, SheetExtension
from _predicting.workbook_parts import Package

_TEXT_FORMAT = "49"  # the built-in "@": a cell with it is no formula even when someone edits it
_MACROS = re.compile(r"(.*/)?vba\w*\.(bin|xml)(\.rels)?", re.IGNORECASE)  # Excel refuses an .xlsx file that has them


def write(path: Path, package: Package, sheets: Iterable[tuple[str, NewColumns, Iterator[NewCells]]]) -> list[str]:
    """Copy the workbook to `path`. Each of `sheets` is a title, the columns that this sheet gains, and their cells.

    Return the titles of the sheets whose answers stand outside the Excel table that holds their questions.
    """
    parts, apart = _Parts(package), list[str]()
    text_style = _add_text_style(parts)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out, tempfile.TemporaryDirectory(dir=path.parent) as spool:
        drafts: dict[str, Path] = {}
        for title, columns, rows in sheets:
            part = package.sheet_parts[title]
            drafts[part] = Path(spool, str(len(drafts)))
            with package.archive.open(part) as source, drafts[part].open("w", encoding="utf-8", newline="") as draft:
                xml.sax.parse(source, SheetExtension(draft, columns, rows, text_style))
            _widen_filter_name(parts, title, columns)
            tables = [parts.edit(table.target) for table in package.related(part, "table")]
            for table in (one for one in tables if columns.belong_to(one.getAttribute("ref"))):
                if not _widen_table(table, columns):
                    apart.append(title)
        _forget_macros(parts)
        for name in dict.fromkeys(package.archive.namelist()):
            if name in drafts:
                out.write(drafts[name], name)
            elif name in parts.edited:
                out.writestr(name, parts.edited[name].toxml("utf-8"))
            elif not _MACROS.fullmatch(name):
                _copy_part(package.archive, name, out)
    return list(dict.fromkeys(apart))


class _Parts:
    """The small parts of a workbook that are being edited."""

    def __init__(self, package: Package) -> None:
        self.package = package
        self.edited: dict[str, minidom.Document] = {}

    def edit(self, name: str) -> Any:
        """Return a part's root element, which is saved with any changes."""
        if name not in self.edited:
            self.edited[name] = minidom.parseString(self.package.archive.read(name))
        return self.edited[name].documentElement


def _copy_part(source: zipfile.ZipFile, name: str, out: zipfile.ZipFile) -> None:
    is_large = source.getinfo(name).file_size > zipfile.ZIP64_LIMIT // 2
    with source.open(name) as part, out.open(name, "w", force_zip64=is_large) as copy:
        shutil.copyfileobj(part, copy)


def _add_text_style(parts: _Parts) -> str:
    """Add a style like the default one, but for text, and return its number."""
    if ARC_STYLE not in parts.package.archive.namelist():
        return "0"
    for styles in _all(parts.edit(ARC_STYLE), "cellXfs"):
        if existing := _all(styles, "xf"):
            text = styles.appendChild(existing[0].cloneNode(deep=True))
            text.setAttribute("numFmtId", _TEXT_FORMAT)
            text.setAttribute("applyNumberFormat", "1")
            styles.setAttribute("count", str(len(existing) + 1))
            return str(len(existing))
    return "0"


def _widen_filter_name(parts: _Parts, title: str, columns: NewColumns) -> None:
    """Widen the hidden name under which a workbook repeats the area of a sheet's filter."""
    workbook = parts.edit(parts.package.workbook_part)
    number = [sheet.getAttribute("name") for sheet in _all(workbook, "sheet")].index(title)
    for name in _all(workbook, "definedName"):
        is_the_filter = name.getAttribute("name") == "_xlnm._FilterDatabase" and name.firstChild
        if is_the_filter and name.getAttribute("localSheetId") == str(number):
            sheet, _, area = name.firstChild.data.rpartition("!")
            if re.fullmatch(r"\$[A-Z]+\$\d+(:\$[A-Z]+\$\d+)?", area) and columns.belong_to(area):
                name.firstChild.data = f"{sheet}!{absolute_coordinate(columns.widened(area))}"


def _widen_table(table: Any, columns: NewColumns) -> bool:
    """Make the new columns part of an Excel table, so that sorting it takes them along. Return whether that can be."""
    area = table.getAttribute("ref")
    _, top, right, _ = range_boundaries(area)
    adjoins = right == columns.first - 1 and top == columns.header_row
    is_plain = table.getAttribute("tableType") in ("", "worksheet") and table.getAttribute("headerRowCount") != "0"
    if not (adjoins and is_plain):
        return False
    for element in (table, *_all(table, "autoFilter")):
        element.setAttribute("ref", columns.widened(element.getAttribute("ref") or area))
    existing = _all(table, "tableColumn")
    listing, last_id = existing[0].parentNode, max(int(column.getAttribute("id")) for column in existing)
    for number, name in enumerate(columns.names, last_id + 1):
        column = listing.appendChild(table.ownerDocument.createElement(existing[0].tagName))
        column.setAttribute("id", str(number))
        column.setAttribute("name", cells.workbook_text(name).replace("\n", "_x000a_").replace("\t", "_x0009_"))
    listing.setAttribute("count", str(len(existing) + len(columns.names)))
    return True


def _forget_macros(parts: _Parts) -> None:
    """Declare the copy a plain workbook, though the input may be an .xlsm file, and remove the mentions of macros."""
    package = parts.package
    for part in _all(parts.edit(ARC_CONTENT_TYPES), "Override"):
        if part.getAttribute("PartName") == f"/{package.workbook_part}":
            part.setAttribute("ContentType", XLSX)
        elif _MACROS.fullmatch(part.getAttribute("PartName")):
            part.parentNode.removeChild(part)
    for link in _all(parts.edit(get_rels_path(package.workbook_part)), "Relationship"):
        if _MACROS.fullmatch(link.getAttribute("Target")):
            link.parentNode.removeChild(link)


def _all(element: Any, tag: str) -> list[Any]:
    return element.getElementsByTagNameNS("*", tag)
