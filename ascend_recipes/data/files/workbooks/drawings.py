"""Where the floating pictures, charts and text boxes of an .xlsx sheet lie."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.xml.functions import iterparse

from ascend_recipes.data.files.tables.marks import Place
from ascend_recipes.data.files.workbooks.grid import index_of_a_drawing
from ascend_recipes.data.files.workbooks.pictures import Loader, WorkbookPictures

EMU_IN_A_POINT = 12_700  # the unit of a drawing's offsets
_HIDING = 0.95  # of each side
_FARTHEST = 2_000  # rows or columns, that an offset is followed through


@dataclass
class Sizes:
    """The heights of a sheet's rows, or the widths of its columns, in EMU and counted from 0."""

    usual: float
    others: dict[int, float]

    def position(self, index: int, offset: float) -> float:
        """Return the place that lies `offset` beyond the start of a row or column: 2.5 is the middle of the third."""
        for reached in range(index, index + _FARTHEST):
            if offset < (size := self.others.get(reached, self.usual)):
                return reached + max(offset, 0) / size if size else reached
            offset -= size
        return index + _FARTHEST


def parts_of(archive: zipfile.ZipFile, sheet_part: str) -> list[str]:
    """Return the names of the parts that hold a sheet's drawings."""
    names = archive.namelist()
    if (listing := get_rels_path(sheet_part)) not in names:
        return []
    links = get_dependents(archive, listing)
    return [link.target for link in links if link.Type.endswith("/drawing") and link.target in names]


class SheetDrawing(NamedTuple):
    place: Place  # the cell in which it starts
    is_a_picture: bool
    files: list[Loader]
    down: tuple[float, float]  # its top and its bottom: 2.5 is the middle of the third row
    across: tuple[float, float]

    def hides(self, other: "SheetDrawing") -> bool:
        """Whether, lying on top, it would leave no more than an edge of the other to be seen."""
        for (start, end), (other_start, other_end) in ((self.down, other.down), (self.across, other.across)):
            if min(end, other_end) - max(start, other_start) <= _HIDING * (other_end - other_start):
                return False
        return True


def visible(
    archive: zipfile.ZipFile, part: str, heights: Sizes, widths: Sizes, pictures: WorkbookPictures
) -> Iterator[SheetDrawing]:
    """Yield each drawing that is not hidden."""
    with archive.open(part) as source:
        for _, anchor in iterparse(source):
            if not anchor.tag.endswith(("CellAnchor", "absoluteAnchor")):
                continue
            properties = anchor.find(".//{*}cNvPr")
            if properties is None or properties.get("hidden") not in ("1", "true"):
                down, across = _edges(anchor, heights, "row", "y"), _edges(anchor, widths, "col", "x")
                place = Place(index_of_a_drawing(*down) + 1, index_of_a_drawing(*across))
                is_a_picture = any(anchor.find(f".//{{*}}{tag}") is not None for tag in ("pic", "blip"))
                yield SheetDrawing(place, is_a_picture, pictures.in_a_drawing(part, anchor), down, across)
            anchor.clear()


def _edges(anchor: Any, sizes: Sizes, tag: str, axis: str) -> tuple[float, float]:
    """Return where a drawing starts and ends, down the rows or across the columns.

    It starts at a cell or at a point of the sheet, and has either a second cell or a size.
    """
    point, extent = anchor.find("{*}pos"), anchor.find("{*}ext")
    index, offset = _marker(anchor, "from", tag) if point is None else (0, float(point.get(axis, 0)))
    end = _marker(anchor, "to", tag) if extent is None else (index, offset + float(extent.get(f"c{axis}", 0)))
    return sizes.position(index, offset), sizes.position(*end)


def _marker(anchor: Any, corner: str, tag: str) -> tuple[int, float]:
    """Return a corner's row or column, and its offset from there."""
    index, offset = (anchor.findtext(f"{{*}}{corner}/{{*}}{name}") or 0 for name in (tag, f"{tag}Off"))
    return int(index), float(offset)
