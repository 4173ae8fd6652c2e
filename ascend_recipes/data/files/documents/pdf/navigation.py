"""Removing what only helps to find a page: running headers and footers, page numbers, and the table of contents."""

import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby, pairwise

from ascend_recipes.data.files.documents.pdf.layout import PageContent
from ascend_recipes.data.files.documents.pdf.lines import Line
from ascend_recipes.data.files.documents.pdf.paragraphs import CONTENTS_TITLE, bare_letters, is_short
from ascend_recipes.data.files.documents.pdf.tables.table import PdfTable, lines_in

_MARGIN = 0.18  # of the page's height: no header or footer is further from its edge
_NEAR = 4  # points, by which a header may move from page to page
_ROMAN = "(?=[ivx])x{0,3}(?:ix|iv|v?i{0,3})|[Ⅰ-ⅻ]"
_CONTENTS = re.compile(f"{CONTENTS_TITLE}|contents", re.IGNORECASE)
_LEADER = re.compile(r"(?:[.…·⋯] ?){6,}|…{3,}")
_ENTRY = re.compile(rf"(?:[.…·⋯]|\s)[(（]?(\d{{1,4}}|{_ROMAN})[)）]?$", re.IGNORECASE)
_PAGE_NUMBER = re.compile(
    rf"[-—–·\s]*(?:page |第 ?)?(?P<number>\d{{1,4}}|{_ROMAN})(?: ?(?:/|of) ?\d+| ?页[\s/,，共\d页]*)?[-—–·\s]*",
    re.IGNORECASE,
)


@dataclass
class _Candidate:
    """A line or a small table near the top or the foot of a page."""

    item: Line | PdfTable
    page: int
    text: str
    distance: float  # from the page's edge
    repeats: bool = False


def remove_running_lines(pages: list[PageContent]) -> list[str]:
    """Remove headers, footers and page numbers. Return the text of each that is more than a page number.

    They repeat on nearby pages with no change but the page's number, and are set apart from the body.
    """
    removed: list[str] = []
    for is_top in (True, False):
        margins = [_candidates(page, is_top) for page in pages]
        for place, margin in enumerate(margins):
            nearby = defaultdict[str, list[_Candidate]](list)
            for other in (one for near in margins[max(0, place - 2) : place + 3] if near is not margin for one in near):
                nearby[re.sub(r"\d+", "#", other.text)].append(other)
            for one in margin:
                others = nearby[re.sub(r"\d+", "#", one.text)]
                one.repeats = _is_a_page_number(one, len(pages)) or any(_is_alike(one, other) for other in others)
        bands = _bands(margins)
        for page, margin in zip(pages, margins, strict=True):
            running = _running(page, margin, bands, is_top)
            gone = {id(one.item) for one in running}
            page.items = [item for item in page.items if id(item) not in gone]
            removed += [one.text for one in running if not _PAGE_NUMBER.fullmatch(one.text)]
    return removed


def _distance(item: Line | PdfTable, page: PageContent, is_top: bool) -> float:
    """Return how far from the page's edge an item reaches."""
    top, bottom = (item.baseline, item.baseline) if isinstance(item, Line) else (item.top, item.bottom)
    return bottom if is_top else page.heights[item.turn % 2] - top


def _candidates(page: PageContent, is_top: bool) -> list[_Candidate]:
    found = []
    for item in page.items:
        if (distance := _distance(item, page, is_top)) < _MARGIN * page.heights[item.turn % 2]:
            text = " ".join(line.text for line in lines_in(item))
            found.append(_Candidate(item, page.number, text, distance))
    return sorted(found, key=lambda one: (one.item.turn, one.distance))


def _is_a_page_number(one: _Candidate, pages: int) -> bool:
    found = _PAGE_NUMBER.fullmatch(one.text)
    return bool(found and (not one.text.isdecimal() or int(one.text) <= max(pages, one.page)))


def _is_alike(one: _Candidate, other: _Candidate) -> bool:
    """Whether two lines with the same words stand in the same place, and differ at most in the page's number."""
    if abs(one.distance - other.distance) > _NEAR:
        return False
    numbers = zip(re.findall(r"\d+", one.text), re.findall(r"\d+", other.text), strict=False)
    steps = [int(mine[-9:]) - int(theirs[-9:]) for mine, theirs in numbers if mine != theirs]
    if not steps:
        return True
    if steps != [one.page - other.page] or one.text.endswith(tuple(".。")):
        return False
    # "Question 2" on the second page is a heading. A page's number stands apart, or is called one.
    has_cells = isinstance(one.item, PdfTable) or bool(one.item.cells)
    is_called_one = re.search(
        r"page|页|\d ?(/|of) ?\d|[-—–|·•]\s*\d+\W*$|^\W*\d+\s*($|[-—–|·•])", one.text, re.IGNORECASE
    )
    return has_cells or bool(is_called_one) or one.distance < 50


def _bands(margins: list[list[_Candidate]]) -> set[tuple[int, float]]:
    """Return each distance from the edge, with a size of type, at which most lines repeat."""
    lines = [(one, one.item) for margin in margins for one in margin if isinstance(one.item, Line)]
    seen = Counter((round(one.distance), line.size) for one, line in lines)
    repeating = Counter((round(one.distance), line.size) for one, line in lines if one.repeats)
    return {band for band, times in repeating.items() if times >= 2 and times > 0.6 * seen[band]}


def _running(
    page: PageContent, margin: list[_Candidate], bands: set[tuple[int, float]], is_top: bool
) -> list[_Candidate]:
    """Return the outermost items, as far as they repeat and a gap parts them from the rest."""
    running = []
    for turn, group in groupby(margin, lambda one: one.item.turn):
        outermost: list[_Candidate] = []
        for one in group:
            is_in_a_band = isinstance(one.item, Line) and (round(one.distance), one.item.size) in bands
            if not (one.repeats or (is_in_a_band and not outermost and not one.text.endswith(tuple(".。")))):
                break
            outermost.append(one)
        items = sorted((item for item in page.items if item.turn == turn), key=lambda i: _distance(i, page, is_top))
        while outermost:
            body = items[len(outermost) :]
            if _is_set_apart(outermost[-1], body, page, is_top) and not _cuts_a_title(outermost, body):
                break
            outermost.pop()
        running += outermost
    return running


def _cuts_a_title(outermost: list[_Candidate], body: list[Line | PdfTable]) -> bool:
    """Whether one of these lines is in large type, and has more of that type next to it in the body."""
    lines = [item for item in body if isinstance(item, Line)]
    usual = statistics.median([line.size for line in lines] or [0])
    large = [one.item for one in outermost if isinstance(one.item, Line) and one.item.size > 1.2 * usual]
    return any(
        line.size == title.size and (line is body[0] or abs(line.baseline - title.baseline) < 2 * line.size)
        for title in large
        for line in lines
    )


def _is_set_apart(one: _Candidate, body: list[Line | PdfTable], page: PageContent, is_top: bool) -> bool:
    line, nearest = one.item, body[0] if body else None
    if isinstance(line, PdfTable):  # one that starts or ends a longer table holds no page number
        return bool(re.search(r"page|页|\d ?(/|of) ?\d", one.text, re.IGNORECASE)) and nearest is not None
    if not isinstance(nearest, Line):
        return True
    if len(line.cells) > 1 and len(nearest.cells) == len(line.cells) and not re.search(r"\d", line.text):
        return False  # the header of a table without lines
    distances = [_distance(item, page, is_top) for item in body if isinstance(item, Line)]
    pitches = [b - a for a, b in pairwise(distances) if b - a > nearest.size / 2]
    pitch = min(statistics.median(pitches or [0]), 2 * nearest.size) or 1.5 * nearest.size
    gap = distances[0] - one.distance
    if _PAGE_NUMBER.fullmatch(line.text) and abs(line.left - nearest.left) > 2 * line.size and gap > line.size:
        return True
    return gap > 1.25 * pitch or line.size < 0.9 * nearest.size


def remove_contents(pages: list[PageContent]) -> None:
    """Remove the table of contents with its title. Other lines with a row of dots, as in a price list, stay."""
    goes_on = False
    rest: list[Line] = []  # what follows the entries on the page before
    last_pages = {
        bare_letters(item.text): page.number
        for page in pages
        for item in page.items
        if isinstance(item, Line) and is_short(item.text)
    }
    for before, page in zip([None, *pages], pages, strict=False):
        lines = page.lines
        title = next((place for place, line in enumerate(lines) if _CONTENTS.fullmatch(line.text)), None)
        come_again = {
            id(line) for line in lines if title is not None and last_pages.get(bare_letters(line.text), 0) > page.number
        }
        entries = _entries(lines, 0 if title is None else title + 1, title is not None or goes_on, come_again)
        is_titled = title is not None and len(entries) > 1
        goes_on = is_titled or (goes_on and _are_entries(entries, 1, 2 * len(pages)))
        goes_on = goes_on or (_are_entries(entries, 5, pages[-1].number) and page.number <= 10 + len(pages) / 10)
        if goes_on:
            gone = {id(line) for line in entries + (lines[title : title + 1] if title is not None else [])}
            page.items = [item for item in page.items if id(item) not in gone]
            if before and len(rest) == 1 and title is None:  # an entry that the end of the page has cut
                before.items = [item for item in before.items if item is not rest[0]]
        rest = lines[lines.index(entries[-1]) + 1 :] if goes_on else []
        goes_on = goes_on and len(rest) <= 1
        for line in lines:
            line.text = _LEADER.sub(" ... ", line.text).replace("  ", " ").strip()


def _entries(lines: list[Line], start: int, is_expected: bool, come_again: set[int]) -> list[Line]:
    """Return the first run of lines that end in a page's number or come again later, with few others in between."""
    places: list[int] = []
    for place in range(start, len(lines)):
        line = lines[place]
        has_dots = bool(_LEADER.search(line.text))
        if (places or is_expected) and place - (places[-1] if places else start - 1) > 3:
            break
        has_a_number = _ENTRY.search(line.text) and (has_dots or (is_expected and line.cells))
        if has_a_number or (has_dots and is_expected) or id(line) in come_again:
            places.append(place)
    return lines[start if is_expected else places[0] : places[-1] + 1] if places else []


def _are_entries(lines: list[Line], fewest: int, last_page: int) -> bool:
    """Whether lines with no title above them lead to pages, whose numbers never fall."""
    found = [_ENTRY.search(line.text) for line in lines]
    numbers = [int(one[1]) for one in found if one and one[1].isdecimal()]
    return len(numbers) >= fewest and numbers == sorted(numbers) and numbers[-1] <= last_page
