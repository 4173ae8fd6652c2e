"""What an .xlsx file's parts say of a sheet, beyond its values: where it is stored, its links and its free columns."""

import zipfile
from dataclasses import dataclass
from typing import BinaryIO
from xml.parsers import expat

from openpyxl.packaging.relationship import Relationship, get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

LAST_COLUMN = 16_384  # XFD

Attributes = dict[str, str]


class Package:
    """An .xlsx file, which is a zip archive of XML parts."""

    def __init__(self, stream: BinaryIO) -> None:
        reader = ExcelReader(stream, read_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        self.archive: zipfile.ZipFile = reader.archive
        self.workbook_part: str = reader.parser.workbook_part_name
        self.sheet_parts: dict[str, str] = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}

    def related(self, part: str, kind: str) -> list[Relationship]:
        """Return what a part refers to, of one kind: "table", "hyperlink", "styles", ..."""
        if (listing := get_rels_path(part)) not in self.archive.namelist():
            return []
        return [one for one in get_dependents(self.archive, listing) if one.Type.endswith(f"/{kind}")]

    def links(self, title: str, last_row: int) -> dict[tuple[int, int], str]:
        """Return the addresses that a sheet's cells link to, by row and column."""
        addresses = {one.Id: one.Target for one in self.related(self.sheet_parts[title], "hyperlink")}
        found: dict[tuple[int, int], str] = {}
        for link in self._scan(title).links if addresses else ():
            address = next((addresses.get(value) for name, value in link.items() if name.endswith(":id")), None)
            if address:
                address += f"#{link['location']}" if "location" in link else ""
                left, top, _, bottom = range_boundaries(link["ref"])
                found |= {(row, left): address for row in range(top, min(bottom, last_row) + 1)}
        return found

    def first_free_column(self, title: str, header_row: int) -> int:
        """Return the column after the last one that holds anything, or that a merged cell of the table covers."""
        scan = self._scan(title)
        merges = map(range_boundaries, scan.merges)
        covered = [right for _, _, right, bottom in merges if bottom and bottom >= header_row and right]
        return max([scan.last_filled, *(right for right in covered if right < LAST_COLUMN)]) + 1

    def _scan(self, title: str) -> "_Scan":
        scan, parser = _Scan([], []), expat.ParserCreate()
        parser.StartElementHandler = scan.start
        with self.archive.open(self.sheet_parts[title]) as source:
            parser.ParseFile(source)
        return scan


@dataclass
class _Scan:
    """What one pass over a sheet's XML has found so far."""

    merges: list[str]
    links: list[Attributes]
    last_filled: int = 0  # the last column with a value or a formula
    column: int = 0

    def start(self, tag: str, attributes: Attributes) -> None:
        match local_name(tag):
            case "row":
                self.column = 0
            case "c":
                self.column = column_of(attributes, self.column)
            case "v" | "f" | "is":
                self.last_filled = max(self.last_filled, self.column)
            case "mergeCell":
                self.merges.append(attributes["ref"])
            case "hyperlink":
                self.links.append(attributes)


def local_name(tag: str) -> str:
    """Return a tag without its prefix: some programs write `x:row`."""
    return tag.rpartition(":")[2]


def column_of(cell: Attributes, previous: int) -> int:
    """Return a cell's column, counted from 1. One that states no place follows the previous one."""
    return coordinate_to_tuple(cell["r"])[1] if "r" in cell else previous + 1
