"""The error for a table with no known columns, which shows the row that is its header by its shape."""

import statistics

from ascend_recipes.data.files.tables import header_rows, headers
from ascend_recipes.data.files.tables.header_rows import are_names
from ascend_recipes.data.files.tables.marks import Marks
from ascend_recipes.data.files.tables.splitting import Line, filled, split, trimmed
from ascend_recipes.data.files.wanted import HeaderError, Wanted


def widest_split(head: list[str]) -> list[Line]:
    """Split the first lines at their likeliest delimiter, to show an unknown header in an error.

    A table's own delimiter is in its header and in every row, while the commas of prose are only in some rows.
    """

    def likelihood(lines: list[Line]) -> tuple[bool, int, int]:
        header = _likely_header([cells for _, cells, _ in lines])
        widths = [len(cells) for _, cells, _ in lines if any(cells)]
        return len(header) > 1 and are_names(header), -widths.count(1), widths.count(len(header))

    return max((list(split(head, delimiter)) for delimiter in headers.DELIMITERS), key=likelihood)


def unknown_header(name: str, head: list[Line], columns: Wanted, marks: Marks | None = None) -> HeaderError:
    """Return the error for a table with no known columns, which shows what seems to be its header."""
    candidates = header_rows.candidates(head, columns, marks or Marks())
    title = headers.known_title(candidates, columns, is_sheet=marks is not None)
    below_title = candidates[candidates.index(title) + 1 :] if title else candidates
    header = _likely_header([candidate.names for candidate in below_title])
    names, sample = filled(header), _longest_cells(header, head)
    seems = f"Its header seems to be: {', '.join(cell[:200] for cell in names[:30])}."
    if title:
        quotes = "" if marks else ", or put quotes around the texts that hold the separator"
        seems = (
            f"Row {title.first} ({', '.join(filled(title.names))}) was taken for a title, since the rows below it have "
            f"more columns. If it is the header, give each of those a name in it{quotes}. {seems}"
        )
    return HeaderError(columns.unknown_header(name, seems, sample), (candidate.names for candidate in candidates))


def _longest_cells(header: list[str], head: list[Line]) -> dict[str, str]:
    """Return each column's longest cell among the first rows, which shows whether it holds prose."""
    rows = [cells for _, cells, _ in head if cells != header and len(filled(cells)) > 1]
    return {
        name.strip(): max((cells[position] for cells in rows if position < len(cells)), key=len, default="")
        for position, name in enumerate(header)
        if name.strip()
    }


def _likely_header(head: list[list[str]]) -> list[str]:
    """Return the cells of the row that is the header by its shape: the first that is as wide as most rows are.

    Narrower rows above it are titles, unless it reads like data. Then unquoted commas have widened the rows.
    """
    rows = [cells for cells in head if filled(cells)]
    # A row such as "Exported:,5 March" is a note.
    wide = [cells for cells in rows if len(filled(cells)) > 1 and not _is_note(cells)]
    if not wide:
        return rows[0] if rows else []
    rows_from_first_wide = len(rows) - rows.index(wide[0])
    if 2 * len(wide) <= rows_from_first_wide and not are_names(wide[0]):  # one column, with a comma here and there
        return rows[0]
    usual_width = statistics.median_low(len(trimmed(cells)) for cells in wide)
    first = next(cells for cells in wide if len(trimmed(cells)) >= usual_width)
    if are_names(first):
        return first
    names_above = [cells for cells in rows[: rows.index(first)] if are_names(cells)]
    if not filled(first)[-1].endswith((".", "。")):  # a survey's header has questions, and may be below a title
        names_above = [cells for cells in names_above if cells in wide]
    return names_above[-1] if names_above else first


def _is_note(cells: list[str]) -> bool:
    label, *_, value = filled(cells)
    return label.endswith((":", "：")) and not value.endswith((":", "：")) and not are_names([value])
