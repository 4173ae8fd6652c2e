"""The files of the pictures inside an .xlsx workbook: those that float, those in Excel's cells, and those in WPS's."""

import functools
import re
import zipfile
from collections.abc import Callable
from typing import Any

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.xml.constants import REL_NS
from openpyxl.xml.functions import fromstring

from ascend_recipes.data.files.rows import BadRow, Embedded

NOT_STORED = (
    "the workbook only points to a picture, which is never fetched; insert the picture itself, or give its path"
)
_MOST_BYTES = 256 * 2**20  # of one picture's file
_TRUE = ("1", "true")
_WHOLE, _DEGREE = 100_000, 60_000  # in a drawing's own units

Loader = Callable[[], Embedded]  # reads one picture, when its row is read. It may raise `BadRow`


class WorkbookPictures:
    """Follows the references of one workbook from a cell or a drawing to a picture's file."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._names = {name.lower(): name for name in archive.namelist()}
        self._targets: dict[str, dict[str, str]] = {}

    def in_a_drawing(self, part: str, element: Any) -> list[Loader]:
        """Return the pictures in an element of a drawing, which may be a group, as the sheet shows them."""
        shapes = [one for one in element.iter() if one.find("{*}blipFill") is not None]
        return [self._shown(part, shape) for shape in shapes]

    def in_a_cell_of_wps(self, formula: str) -> list[Loader]:
        """Return the picture that a formula such as DISPIMG("ID_1A",1) names."""
        named = re.search(r'DISPIMG\("([^"]*)"', formula, re.IGNORECASE)
        return self._of_wps.get(named[1] if named else "") or [self._loader(None)]

    def in_a_cell_of_excel(self, metadata_number: int) -> list[Loader]:
        """Return the picture of a cell whose `vm` attribute has this number."""
        return [self._loader(self._of_excel.get(metadata_number))]

    def _shown(self, part: str, shape: Any) -> Loader:
        def attributes(path: str) -> dict[str, str]:
            found = shape.find(path)
            return {} if found is None else dict(found.attrib)

        crop, turn = attributes("{*}blipFill/{*}srcRect"), attributes("{*}spPr/{*}xfrm")
        target = self._target(part, attributes("{*}blipFill/{*}blip").get(f"{{{REL_NS}}}embed"))
        cropped = tuple(_share(crop.get(side, "0")) for side in "ltrb")
        mirrored = tuple(turn.get(name) in _TRUE for name in ("flipH", "flipV"))
        return self._loader(target, cropped=cropped, mirrored=mirrored, degrees=int(turn.get("rot", 0)) / _DEGREE % 360)

    def _loader(self, target: str | None, **changes: Any) -> Loader:
        def load() -> Embedded:
            if target not in self._names:
                raise BadRow(NOT_STORED)
            if self._archive.getinfo(self._names[target]).file_size > _MOST_BYTES:
                raise BadRow(f"a picture's file has over {_MOST_BYTES // 2**20} MiB; save it smaller")
            try:
                return Embedded(self._archive.read(self._names[target]), **changes)
            except zipfile.BadZipFile:
                raise BadRow("a picture inside the workbook is damaged; insert it again") from None

        return load

    @functools.cached_property
    def _of_wps(self) -> dict[str, list[Loader]]:
        part, found = "xl/cellimages.xml", {}
        for image in self._find(part, "{*}cellImage"):
            if (properties := image.find(".//{*}cNvPr")) is not None:
                found[properties.get("name")] = self.in_a_drawing(part, image)
        return found

    @functools.cached_property
    def _of_excel(self) -> dict[int, str | None]:
        """The file for each `vm`, which counts from 1. It leads through five lists, each an index into the next."""
        blocks = self._find("xl/metadata.xml", "{*}futureMetadata[@name='XLRICHVALUE']/{*}bk//{*}rvb")
        values = self._find("xl/richData/rdrichvalue.xml", "{*}rv")
        kinds = self._find("xl/richData/rdrichvaluestructure.xml", "{*}s")
        links, found = self._find("xl/richData/richValueRel.xml", "{*}rel"), {}
        for number, block in enumerate(self._find("xl/metadata.xml", "{*}valueMetadata/{*}bk"), 1):
            try:
                value = values[int(blocks[int(block[0].get("v"))].get("i"))]
                keys = [key.get("n") for key in kinds[int(value.get("s"))]]
                link = links[int(value.findall("{*}v")[keys.index("_rvRel:LocalImageIdentifier")].text)]
            except (IndexError, TypeError, ValueError):  # a value of another kind, such as a picture on the web
                continue
            found[number] = self._target("xl/richData/richValueRel.xml", link.get(f"{{{REL_NS}}}id"))
        return found

    def _find(self, part: str, path: str) -> list[Any]:
        name = self._names.get(part.lower())
        return fromstring(self._archive.read(name)).findall(path) if name else []

    def _target(self, part: str, link: str | None) -> str | None:
        """Return the name, in lower case, of the part that another refers to by this id."""
        if part not in self._targets:
            listing = self._names.get(get_rels_path(part).lower())
            links = get_dependents(self._archive, listing) if listing else []
            self._targets[part] = {one.Id: one.target.lower() for one in links if one.TargetMode != "External"}
        return self._targets[part].get(link or "")


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text) / _WHOLE
