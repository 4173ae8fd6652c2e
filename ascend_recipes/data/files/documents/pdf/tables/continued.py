"""Tables that go on over pages: each later part gets the header, and a row that was cut becomes whole."""

import re
from bisect import bisect_left
from itertools import pairwise

from ascend_recipes.data.files.documents.pdf.layout import PageContent
from ascend_recipes.data.files.documents.pdf.lines import IS_WIDE, SENTENCE_ENDS, Line
from ascend_recipes.data.files.documents.pdf.tables import unruled
from ascend_recipes.data.files.documents.pdf.tables.table import (
    PdfCell,
    PdfTable,
    body_of,
    header_of,
    is_a_number,
    is_bold,
    text_of,
    texts_of,
    titles_of,
)

_NEAR = 4  # points, by which a column may move from page to page
_CAPTION = re.compile(r"附?表|table|[(（]?[\d一二三四五六七八九十]+[.、)）]|.*[:：]$", re.IGNORECASE)
_SAYS_CONTINUED = re.compile(r"续上?表|[(（]续[)）]|\bcontinued\b|\bcont[.']?d?\b", re.IGNORECASE)


def join(pages: list[PageContent]) -> None:
    """Join each table at the top of a page with its part on the page before."""
    for page, following in pairwise(pages):
        earlier, later = _last_table(page), _first_table(following)
        if earlier and later and _goes_on(earlier, later) and not _is_another(earlier, later, page):
            _join(earlier, later)
            if not later.rows:  # it only ended the row, so the next page goes on from the earlier part
                later.rows, later.columns, later.is_only_an_end = earlier.rows[-1:], earlier.columns, True
                later.header = header_of(earlier)


def _last_table(page: PageContent) -> PdfTable | None:
    """Return the table that ends a page. Only notes may follow it: in smaller type, or a line or two."""
    for place in reversed(range(len(page.items))):
        table = page.items[place]
        if isinstance(table, PdfTable) and (table.is_ruled or len(table.rows) > 1 or table.header):
            size = max(line.size for row in table.rows for cell in row for line in cell.lines)
            below = [line for line in page.items[place + 1 :] if isinstance(line, Line) and line.turn == table.turn]
            others = [line for line in below if line.size >= 0.9 * size and not _SAYS_CONTINUED.search(line.text)]
            is_at_the_foot = table.is_ruled and table.bottom > 0.8 * page.heights[table.turn % 2]
            are_notes = is_at_the_foot and len(others) < 3 and not any(_CAPTION.match(line.text) for line in others)
            return table if are_notes or not others else None
    return None


def _first_table(page: PageContent) -> PdfTable | None:
    for item in page.items:
        if isinstance(item, PdfTable):
            return item
        if not _SAYS_CONTINUED.search(item.text):
            break
    return None


def _goes_on(earlier: PdfTable, later: PdfTable) -> bool:
    """Whether a table at the top of a page is the rest of the one that ends the page before."""
    if earlier.turn != later.turn or earlier.is_ruled != later.is_ruled or not _have_the_same_columns(earlier, later):
        return False
    if not (earlier.holds_data or later.holds_data):
        return False
    header, (first, last) = header_of(earlier), (list(dict.fromkeys(row)) for row in (later.rows[0], earlier.rows[-1]))
    if header and texts_of(first) == texts_of(list(dict.fromkeys(header[0]))):
        return True
    if not all(texts_of(first)) or len(later.rows) < 2:
        return True
    if is_bold(first) and not is_bold(last) and not is_bold(later.rows[1]):
        return False
    # A new header has words above the numbers of a column, where a row of data has a number.
    over_numbers = [text_of(one) for one, below in zip(*later.rows[:2], strict=True) if is_a_number(below)]
    return not over_numbers or not all(re.search(r"[^\W\d]{2}", words) for words in over_numbers)


def _is_another(earlier: PdfTable, later: PdfTable, page: PageContent) -> bool:
    """Whether a table has only words below a column of numbers, and its first row had room on the page before."""
    body, row_height = body_of(earlier), (later.bottom - later.top) / len(later.rows)
    had_room = earlier.bottom + 2 * row_height < page.heights[earlier.turn % 2] - later.top
    if not had_room or min(len(body), len(later.rows)) < 2 or len(body[0]) != len(later.rows[0]):
        return False
    return any(
        all(is_a_number(row[place]) for row in body)
        and all(re.fullmatch(r"\D*[^\W\d]\D*", text_of(row[place])) for row in later.rows)
        for place in range(len(body[0]))
    )


def _have_the_same_columns(earlier: PdfTable, later: PdfTable) -> bool:
    if not later.is_ruled:
        return unruled.are_aligned(earlier, later)
    ends, later_ends = _ends(earlier), _ends(later)
    first = later.rows[0]
    drawn = [end for end, pair in zip(later_ends, pairwise(first), strict=False) if pair[0] is not pair[1]]
    are_shared = all(any(abs(end - other) <= _NEAR for other in ends) for end in drawn)
    return abs(ends[-1] - later_ends[-1]) <= _NEAR and are_shared


def _ends(table: PdfTable) -> list[float]:
    """Return where each column ends, from the table's left side, since facing pages have other margins."""
    return [right - table.columns[0][0] for _, right in table.columns]


def _in_columns(rows: list[list[PdfCell]], own_ends: list[float], ends: list[float]) -> list[list[PdfCell]]:
    """Return the rows with a cell for each of the columns that have these ends."""
    places = [bisect_left(own_ends[:-1], end - _NEAR) for end in ends]
    return [[row[place] for place in places] for row in rows]


def _join(earlier: PdfTable, later: PdfTable) -> None:
    """Give a table's later part its header, and the cells that the end of the page has cut."""
    earlier.is_certain = True
    titles, header, body, rows = titles_of(earlier), header_of(earlier), body_of(earlier), later.rows
    if later.is_ruled:  # either part may have columns that the other lacks
        own, later_ends = _ends(earlier), _ends(later)
        ends = sorted(own + [end for end in later_ends if all(abs(end - other) > _NEAR for other in own)])
        titles, header, body = (_in_columns(part, own, ends) for part in (titles, header, body))
        rows, later.columns = _in_columns(rows, later_ends, ends), list(pairwise([0, *ends]))
    for repeated in [*titles, *header]:
        if rows and texts_of(rows[0]) == texts_of(repeated):
            del rows[0]
    later.rows, later.header = rows, header
    if not rows or not body or not later.is_ruled:
        return
    last, first = body[-1], rows[0]
    merged = {
        place for part in (body, rows) for a, b in pairwise(part) for place in range(len(a)) if a[place] is b[place]
    }
    always_filled = {place for place in range(len(last)) if all(row[place].lines for row in body + rows[1:])}
    empty = {place for place, cell in enumerate(first) if not cell.lines}
    cut = {cell: above for above, cell in zip(last, first, strict=True) if cell.lines}
    is_one_row = bool((empty & always_filled) - merged) and all(_may_go_on(*pair) for pair in cut.items())
    if is_one_row or not cut or _is_cut_in_every_cell(body, rows):
        for cell, above in cut.items():
            above.lines += cell.lines
        same = dict(zip(first, last, strict=True))
        del rows[0]
    else:
        same = {first[place]: last[place] for place in empty if place in merged or {place} == {0} & always_filled}
    later.rows = [[same.get(cell, cell) for cell in row] for row in rows]


def _may_go_on(cell: PdfCell, above: PdfCell) -> bool:
    """Whether a cell's text may be the rest of that on the page before, since it would not have fitted there."""
    if len(above.lines) != 1 or len(cell.lines) > 1:
        return True
    return _had_no_room(above, cell)


def _had_no_room(above: PdfCell, cell: PdfCell) -> bool:
    """Whether the first word of a cell would not have fitted on the last line of the cell above it."""
    words = cell.lines[0].text
    return above.is_filled_by(above.lines[-1], words[:2] if IS_WIDE.match(words) else " " + words.split()[0])


def _is_cut_in_every_cell(before: list[list[PdfCell]], after: list[list[PdfCell]]) -> bool:
    """Whether the rows at both sides of a page's end are one: they show a sign of it that no other two rows show."""
    others = [*pairwise(before), *pairwise(after)]
    signs = _signs_of_a_cut(before[-1], after[0])
    return bool(others and signs.difference(*(_signs_of_a_cut(*pair) for pair in others)))


def _signs_of_a_cut(row: list[PdfCell], following: list[PdfCell]) -> set[str]:
    """Return what suggests that each cell's text goes on below. There is none unless each fills the last line."""
    pairs = [(above, cell) for above, cell in zip(row, following, strict=True) if cell.lines]
    if not pairs or not all(above.lines and _had_no_room(above, cell) for above, cell in pairs):
        return set()
    ends, starts = [above.lines[-1] for above, _ in pairs], [cell.lines[0] for _, cell in pairs]
    foot = max(line.baseline for cell in row for line in cell.lines)
    stops_early = any(end.baseline < foot - 2 * end.size for end in ends)  # one line may be held back, to not be alone
    if stops_early or any(is_a_number(above) for above, _ in pairs):
        return set()
    are_finished = [end.text.endswith(SENTENCE_ENDS) for end in ends]
    signs = {
        "long lines": not any(are_finished) and sum(end.right - end.left > 8 * end.size for end in ends) > 1,
        "spaces at the ends": all(end.ends_with_a_space for end in ends),
        "small letters": not any(are_finished) and all(start.text[0].islower() for start in starts),
        "sentences": not any(are_finished) and all(text_of(cell).endswith(SENTENCE_ENDS) for _, cell in pairs),
    }
    return {sign for sign, is_shown in signs.items() if is_shown}
