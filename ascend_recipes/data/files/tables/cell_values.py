"""What a person sees in each column of a row of data, and why such a row can't be used."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ascend_recipes.data.files.rows import ONLY_TEXT, PICTURE_SUFFIX, WPS_PICTURE, BadRow, PictureCell, Shown
from ascend_recipes.data.files.tables import omissions
from ascend_recipes.data.files.tables.marks import Blanked, Marks, Place, Struck, Unformatted
from ascend_recipes.data.files.tables.omissions import Omissions
from ascend_recipes.data.files.wanted import HeaderError, Wanted

_NOT_CALCULATED = "is a formula with no stored value; open the workbook in Excel or LibreOffice, and save it"
_NOT_READ = "the file holds no picture that can be read from it; save it as .xlsx, or give the pictures' paths"
_NOTICES = {Struck: omissions.STRUCK_TEXT, Blanked: omissions.BLANKED, Unformatted: omissions.UNFORMATTED}


class CellReader:
    """Reads the cells of one table's rows. A hidden column is read only if `--columns` names it."""

    def __init__(self, file: str, all_names: list[str], columns: Wanted, marks: Marks, left_out: Omissions) -> None:
        self._columns, self._marks, self._left_out = columns, marks, left_out
        named = {position for position, name in enumerate(all_names) if columns.is_named(name)}
        self._hidden = marks.hidden_columns - named
        self.names = self.visible(all_names)
        hidden_names = [name for name, shown in zip(all_names, self.names, strict=True) if name != shown]
        try:
            parts = columns.parts_by_column(self.names)
        except BadRow as conflict:
            raise HeaderError(f"In {file}, {conflict.reason}.", [all_names]) from None
        if fault := columns.hidden_columns_fault(file, hidden_names, has_others=bool(parts)):
            raise HeaderError(fault, [all_names])
        for name in hidden_names:
            if not columns.is_ignored(name):
                left_out.add(omissions.HIDDEN_COLUMN, name)
        self.used = {self.names.index(name): part for name, part in parts.items()}  # by the column's position
        self._met_pictures: set[Place] = set()
        self._of_pictures = [position for position, part in self.used.items() if part == "image"]

    def visible(self, cells: list[str]) -> list[str]:
        """Return a row with its hidden columns empty."""
        if not self._hidden:
            return cells
        return ["" if position in self._hidden else cell for position, cell in enumerate(cells)]

    def by_name(self, line: int, cells: list[str]) -> dict[str, str]:
        """Return a row's trimmed cells by the names of their columns."""
        cells = self._with_merged_cells_spread(line, cells)
        if self._columns.keeps_every_cell:
            return by_column(self.names, cells)
        return {name: cell for name, cell in zip_longest(self.names, cells, fillvalue="") if name}

    def fault(self, line: int, raw: list[str]) -> BadRow | None:
        """Return why a row can't be used: it has a picture, or needs a value that the workbook lacks."""
        if not self._columns.takes_pictures:
            return self._refusal_of_a_picture(line, raw) or self._lacking_value(raw)
        with_pictures = {place.column for place in self._places_of_pictures(line, raw)}
        return self._lacking_value(["" if position in with_pictures else cell for position, cell in enumerate(raw)])

    def pictures(self, line: int, raw: list[str]) -> dict[str, Any]:
        """Return the row's cells of pictures, by column. Raise `BadRow` for a picture that the file does not hold."""
        if not self._columns.takes_pictures:
            return {}
        inside: dict[int, PictureCell] = {}
        for place in sorted(set(self._own_pictures(line, raw)), key=lambda place: place[::-1]):
            try:
                if place not in self._marks.files:
                    raise BadRow(_NOT_READ)
                found = [replace(read(), cell=str(place)) for read in self._marks.files[place]]
            except BadRow as fault:
                raise BadRow(fault.reason, f"cell {place}") from None
            inside.setdefault(place.column, PictureCell()).extend(found)
        cells: dict[str, Any] = {}
        for position in sorted({*inside, *self._of_pictures}):
            text, name = "".join(raw[position : position + 1]).strip(), self._name_of(position)
            if position in self._of_pictures:  # beside a picture, a text is only its name
                cells[name] = inside.get(position) or PictureCell([text] if text else [])
            else:
                cells[name + PICTURE_SUFFIX] = inside[position]
        return cells

    def overlapping_picture(self, line: int, cells: dict[str, Any]) -> Place | None:
        """Return another row's picture that reaches into this one, if the row's own `cells` of pictures are empty."""
        place = self._marks.overlapping.get(line)
        return place if place and place.column in self._of_pictures and not any(cells.values()) else None

    def _own_pictures(self, line: int, raw: list[str]) -> list[Place]:
        """Return where the pictures are that belong to a row, and count the others that it has."""
        places = self._places_of_pictures(line, raw)
        places = places or [one for one in self._marks.spanning.get(line, ()) if one.column in self._of_pictures]
        has_one_in_place = any(place.column in self._of_pictures for place in places)
        own = []
        for place in places:
            is_in_the_table = any(self.names[place.column : place.column + 1])
            is_over_text = any(raw[place.column : place.column + 1])
            if place.column in self._of_pictures:
                own.append(place)
            elif "image" in self._columns.named or not is_in_the_table or (is_over_text and has_one_in_place):
                self._left_out.add(omissions.STRAY, place)
            else:  # it has slipped out of its column, or is in one that few rows fill
                own.append(place)
        return own

    def is_struck_out(self, raw: list[str]) -> bool:
        """Whether all the text of a cell that plays a part is struck through."""
        cells = (raw[position] for position in self.used if position < len(raw))
        return any(isinstance(cell, Struck) and not cell.strip() for cell in cells)

    def is_a_heading(self, line: int, cells: list[str]) -> bool:
        """Whether a row's only text is merged across several columns, as the heading of a section is."""
        merges = self._marks.merges.get(line)
        if not merges or sum(map(bool, cells)) != 1:
            return False
        return any(sum(map(bool, self.names[merge.left : merge.right + 1])) > 1 for merge in merges)

    def count_changed_cells(self, line: int, raw: list[str]) -> None:
        """Count the cells that are not read as they are stored, for a notice."""
        for position, cell in enumerate(raw):
            if (kind := _NOTICES.get(type(cell))) and not self._is_ignored(position):
                self._left_out.add(kind, Place(line, position))

    def count_what_lies_outside(self) -> None:
        """Count the drawings, and the pictures that no row of data has met."""
        pictures = {place for places in self._marks.pictures.values() for place in places}
        for place in sorted(pictures - self._met_pictures):
            if place.row not in self._marks.hidden_rows and place.column not in self._hidden:
                self._left_out.add(omissions.PICTURE, place)
        for place in self._marks.covered if self._columns.takes_pictures else ():
            self._left_out.add(omissions.COVERED, place)
        for place in self._marks.drawings:
            self._left_out.add(omissions.DRAWING, place)

    def _with_merged_cells_spread(self, line: int, cells: list[str]) -> list[str]:
        """Put a text that is merged across columns into those of the first part that it covers.

        It is never two parts at once, such as a question and its own answer.
        """
        for merge in self._marks.merges.get(line, ()):
            covered = sorted(position for position in self.used if merge.left <= position <= merge.right)
            if covered and merge.left < covered[-1] and merge.left < len(cells):
                cells = cells + [""] * (covered[-1] + 1 - len(cells))
                for position in covered:
                    if self.used[position] == self.used[covered[0]]:
                        cells[position] = cells[merge.left]
        return cells

    def _places_of_pictures(self, line: int, raw: list[str]) -> list[Place]:
        """Return where the row has pictures that are neither hidden nor ignored."""
        places = self._marks.pictures.get(line, [])
        if "DISPIMG" in "".join(raw):
            places = places + [Place(line, position) for position, cell in enumerate(raw) if WPS_PICTURE.match(cell)]
        self._met_pictures.update(places)
        return [place for place in places if place.column not in self._hidden and not self._is_ignored(place.column)]

    def _refusal_of_a_picture(self, line: int, raw: list[str]) -> BadRow | None:
        if not (places := self._places_of_pictures(line, raw)):
            return None
        detail = f"a picture in cell {places[0]}"
        if any(place.column in self.used for place in places):
            return BadRow(ONLY_TEXT, detail)
        names = "+".join(dict.fromkeys(self._name_of(place.column) for place in places))
        return BadRow(f"{ONLY_TEXT}. If the pictures don't matter: {self._columns.flag_with(ignore=names)}", detail)

    def _name_of(self, position: int) -> str:
        return "".join(self.names[position : position + 1]) or f"(column {position + 1})"

    def _is_ignored(self, position: int) -> bool:
        return self._columns.is_ignored(self._name_of(position))

    def _lacking_value(self, raw: list[str]) -> BadRow | None:
        """Return the fault of a row that needs a formula's value, where the workbook has none or only an error."""
        cells = {self.names[position]: raw[position] for position in self.used if position < len(raw)}
        for name, cell in cells.items():
            if isinstance(cell, Shown) and not cell:
                if type(cell) is Shown and cell.is_uncalculated:
                    return BadRow(f'"{name}" {_NOT_CALCULATED}')
                if self._columns.keeps_every_cell and not any(cells.values()):
                    return BadRow(f'"{name}" {_why_empty(cell)}')
        return None


def _why_empty(cell: Shown) -> str:
    if isinstance(cell, Struck):
        return "is struck through"
    return "has a number format that shows nothing" if isinstance(cell, Blanked) else f"holds the error {cell.value}"


def by_column(names: list[str], cells: list[str]) -> dict[str, str]:
    """Return a row's cells by column. A column with no name, or with an earlier one's, is known by its number."""
    row: dict[str, str] = {}
    for number, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
        row[name if name and name not in row else f"{name} (column {number})".lstrip()] = cell
    return row
