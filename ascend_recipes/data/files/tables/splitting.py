"""Splitting CSV and TSV into cells. Every cell is text."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files.rows import MAX_CHARACTERS, TOO_LONG, BadRow

Line = tuple[int, list[str], BadRow | None]  # a row's number, its cells, and why they can't be trusted
_LONGEST_CELL = 4 * MAX_CHARACTERS  # the end of a cell is looked for no further, since all of it is held in memory


def split(lines: Iterable[str], delimiter: str, keeps_spaces: bool = False, name: str = "") -> Iterator[Line]:
    """Yield each row's line number, cells and fault.

    Unlike with `csv.reader` alone, a quote that never closes costs one line, and does not swallow those after it.
    The spaces before a cell are dropped, unless `keeps_spaces`. `name` is the file's, for an error.
    """
    csv.field_size_limit(_LONGEST_CELL)
    source = iter(lines)
    pending = deque[str]()  # lines to read again
    taken = list[str]()  # the lines of the current row

    def feed() -> Iterator[str]:
        while (line := pending.popleft() if pending else next(source, None)) is not None:
            taken.append(line)
            yield line

    number = 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if keeps_spaces:
                    cells = _with_their_spaces(cells, taken, delimiter)
                fault = None
                if sum(map(len, taken)) > MAX_CHARACTERS:
                    fault = BadRow(TOO_LONG, f"it ends on line {number + len(taken) - 1}" if len(taken) > 1 else "")
                yield number, cells, fault
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            if sum(map(len, taken)) > _LONGEST_CELL:
                raise UserError(
                    f"{name}:{number} starts a quote that is not closed, or a cell of over {_LONGEST_CELL:,} "
                    "characters. Mend it there, or export the file again."
                ) from None
            tidied = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', taken[-1])
            if tidied != taken[-1]:
                pending.extendleft([tidied, *reversed(taken[:-1])])  # only spaces after a closing quote: read it again
                taken.clear()
                continue
            line, used = taken[0], 1
            if line.count('"') % 2:  # the next unpaired quote, if it ends a cell, is where this row ends
                deque(islice(feed(), max(0, 50 - len(taken))), maxlen=0)  # read ahead until `taken` has 50 lines
                unpaired = next((i for i, later in enumerate(taken) if i and later.count('"') % 2), 0)
                before, _, after = taken[unpaired].rstrip("\n").rpartition('"')
                if after[:1] in ("", delimiter) and before[-1:] != delimiter:
                    used += unpaired
            pending.extendleft(reversed(taken[used:]))
            text = "".join(taken[:used])
            taken.clear()
            if len(line) > MAX_CHARACTERS:
                yield number, [line], BadRow(TOO_LONG)
            elif line.count('"') % 2:
                yield number, [text.rstrip("\n")], BadRow('a quote is not closed; inside a quoted cell, write " as ""')
            else:  # typed text that merely starts with a quotation
                yield number, line.rstrip("\n").split(delimiter), None
            number += used


def _with_their_spaces(cells: list[str], lines: list[str], delimiter: str) -> list[str]:
    """Return a row's cells with the spaces before them, unless a space stands before an opening quote."""
    spaced = next(csv.reader(lines, delimiter=delimiter))
    return spaced if [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells] else cells


def trimmed(raw: list[str]) -> list[str]:
    """Strip the cells, and drop empty ones at the end. A cell of several lines keeps the indent of its first."""
    cells = [cell.rstrip().lstrip("\n") if "\n" in cell.strip() else cell.strip() for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def filled(cells: list[str]) -> list[str]:
    """Return the cells that hold text, stripped."""
    return [cell.strip() for cell in cells if cell.strip()]
