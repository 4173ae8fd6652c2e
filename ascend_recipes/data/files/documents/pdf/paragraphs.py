"""From lines to paragraphs and the items of lists, and their Markdown."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from ascend_recipes.data.files.documents.pdf.layout import PageContent
from ascend_recipes.data.files.documents.pdf.lines import IS_WIDE, SENTENCE_ENDS, Line
from ascend_recipes.data.files.documents.pdf.tables import table
from ascend_recipes.data.files.documents.pdf.tables.table import PdfTable
from ascend_recipes.data.files.documents.text import WIDE, unwrapped

HAN_NUMBER = r"[\d一二三四五六七八九十百零〇]"
BULLET = re.compile(r"[•◦▪■●○·⚫◆➢❍⬧⧫❖⬥]\s*|[-–]\s+")
NUMBERED = re.compile(
    rf"\d{{1,2}}(\.\s|\.(?=[^\x00-\x7f])|[)）、．])|[(（](?:{HAN_NUMBER}{{1,3}}|[a-z]{{1,3}})[)）](?![,.;])|[a-z][)）]"
    rf"|[一二三四五六七八九十]{{1,3}}、|第{HAN_NUMBER}+[条章节](\s|$)"
)
CHAPTER = re.compile(rf"第 ?{HAN_NUMBER}+ ?(?:(?P<part>[编篇]|部分)|(?P<chapter>章)|节)(\s|$)")
SECTION_NUMBER = re.compile(r"(?:\d{1,2}|[A-Z](?=\.\d))(?:\.\d{1,2})*(?=\.?\s|\.?[^\x00-\x7f])")
CONTENTS_TITLE = r"目\s*[录次錄]|table\s*of\s*contents"
_NEEDS_A_WORD = re.compile(r" (the|an|than|of|for|to|with)$")
_WRAPPED = re.compile(rf" [a-z]+,?\n[a-z]{{2,}} [a-z]|[{WIDE}]{{12}}(?<![。！？：；])\n[{WIDE}]")
_ENDS_AFTER_DOTS = re.compile(r" \.\.\. \D{0,4}\d[\d,.]*\D{0,6}$")  # as a line of a price list does
_STARTS_A_FOOTNOTE = re.compile(r"[\^\[(]*[\d*†①-⑳]")
_LINKING_WORDS = {"a", "and", "by", "for", "in", "of", "on", "the", "to"}  # as in state-of-the-art
_LONGEST_HEADING = 100  # letters, of which a Chinese one counts as two
_DEEPEST = 6


@dataclass(frozen=True, eq=False)
class Bookmark:
    level: int  # from 1
    title: str
    page: int


@dataclass
class TextBlock:
    """A paragraph or a heading."""

    lines: list[Line]
    text: str = ""
    level: int = 0
    is_bookmarked: bool = False


def blocks_of(page: PageContent, bookmarked: dict[int, Bookmark]) -> list[TextBlock | PdfTable]:
    """Return a page's paragraphs and tables. `bookmarked` has by its `id` each line that a bookmark names."""
    content: list[TextBlock | PdfTable] = []
    lines = page.lines
    at_height = Counter(round(line.baseline) for line in lines)
    page_edge = max((line.right for line in lines), default=0)
    last_start = max((line.left for line in lines if line.right - line.left > 10 * line.size), default=0)
    for place, item in enumerate(page.items):
        if isinstance(item, PdfTable):
            content.append(item)
            continue
        last, mark = content[-1] if content else None, bookmarked.get(id(item))
        nearby = [line for line in page.items[max(0, place - 6) : place + 5] if isinstance(line, Line)]
        if isinstance(last, TextBlock):
            start = last.lines[-1]
            edge = max(line.right for line in [start, *nearby] if abs(line.left - start.left) < 5 * start.size)
            if IS_WIDE.search(start.text) and last_start < edge - 10 * start.size:  # there is no other column
                edge = page_edge
            may_be_a_column = at_height[round(start.baseline)] > 1 or not IS_WIDE.search(start.text)
            if may_be_a_column and not start.text.endswith((*SENTENCE_ENDS, "]")):  # or with a reference
                edge = _edge_of_the_column(start, nearby) or edge
        is_alike = isinstance(last, TextBlock) and bookmarked.get(id(last.lines[-1])) == mark
        if isinstance(last, TextBlock) and is_alike and (mark or _continues(item, last.lines[-1], edge)):
            last.lines.append(item)
        else:
            content.append(TextBlock([item], level=mark.level if mark else 0, is_bookmarked=bool(mark)))
    blocks = [block for block in content if isinstance(block, TextBlock)]
    hyphenated = _hyphenated_words(line for block in blocks for line in block.lines)
    for block in blocks:
        block.text = _joined("\n".join(line.text for line in block.lines), hyphenated)
    return content


def _edge_of_the_column(line: Line, nearby: list[Line]) -> float | None:
    """Return where the lines that stand close together with this one end, if they show that they were wrapped."""
    for pitch in (1.6, 2.6):  # its paragraph, or else with those next to it
        runs = [nearby[:1]]
        for above, below in pairwise(nearby):
            if above.size != below.size or not 0 < below.baseline - above.baseline < pitch * below.size:
                runs.append([])
            runs[-1].append(below)
        run = next((run for run in runs if line in run), [])
        if any(_WRAPPED.search(f"{above.text}\n{below.text}") for above, below in pairwise(run)):
            return max(one.right for one in run)
    return None


def _continues(line: Line, last: Line, edge: float) -> bool:
    """Whether a line goes on with the paragraph of the one before: it follows closely, and that one was full."""
    if line.turn != last.turn or abs(line.size - last.size) > 0.12 * line.size or line.is_bold != last.is_bold:
        return False
    ends_a_sentence = last.text.endswith(SENTENCE_ENDS)
    if line.baseline - last.baseline > (2.2 if ends_a_sentence or line.text.isascii() else 3) * line.size:
        return False
    if (
        BULLET.match(line.text)
        or NUMBERED.match(line.text)
        or _ENDS_AFTER_DOTS.search(last.text)
        or (ends_a_sentence and SECTION_NUMBER.match(f"{line.text} "))
    ):
        return False
    is_in_another_column = line.baseline < last.baseline
    if ends_a_sentence and (is_in_another_column or line.left > last.left + 0.8 * line.size):
        return False
    if _NEEDS_A_WORD.search(last.text) and abs(line.left - last.left) < 1 and not is_in_another_column:
        return True
    first_word = 1 if IS_WIDE.match(line.text) else 0.55 * len(re.split(f"[ {WIDE}]", line.text)[0])
    is_full = last.right + (first_word + 2) * line.size >= edge
    return (is_full and last.right - last.left > 12 * line.size) or (line.text[0].islower() and not ends_a_sentence)


def _hyphenated_words(lines: Iterable[Line]) -> set[str]:
    return {word for line in lines for word in re.findall(r"(?=\b([A-Za-z]+-[a-z]+))", line.text)}


def _joined(lines: str, hyphenated: set[str]) -> str:
    """Return the lines as one. A word that was divided keeps its hyphen in a phrase, or if the page has it so."""

    def whole(found: re.Match[str]) -> str:
        has_more_hyphens = "-" in (lines[found.start() - 1 : found.start()], lines[found.end() : found.end() + 1])
        is_a_phrase = has_more_hyphens and not _LINKING_WORDS.isdisjoint(found.groups())
        word = f"{found[1]}-{found[2]}"
        return word if is_a_phrase or word in hyphenated else found[1] + found[2]

    lines = re.sub(r"(?<![^\W\d])([^\W\d]+)[-\xad]\n([a-zß-ÿ]+)", whole, lines)
    return unwrapped(re.sub(r"(?<=[^\s-][-–/@])\n(?=\w)", "", lines))


def finish_the_last(page: list[TextBlock | PdfTable], following: list[TextBlock | PdfTable]) -> None:
    """Give a page the rest of the paragraph that it breaks off in the middle of a sentence."""
    first = following[0] if following else None
    last = _last_above_the_footnotes(page, first.lines[0].size) if page and isinstance(first, TextBlock) else None
    if not (isinstance(last, TextBlock) and isinstance(first, TextBlock)) or last.level or first.level:
        return
    breaks_off = len(last.text) > 25 and re.search(r"[\w,，、-]$", last.text)
    goes_on = (first.text[0].islower() or IS_WIDE.match(first.text)) and not NUMBERED.match(first.text)
    if breaks_off and goes_on and abs(last.lines[-1].size - first.lines[0].size) < 0.6:
        start, rest = first.text[:100], first.text[100:]  # the rest may have come from many more pages
        last.text = _joined(f"{last.text}\n{start}", _hyphenated_words(last.lines + first.lines)) + rest
        del following[0]


def _last_above_the_footnotes(page: list[TextBlock | PdfTable], size: float) -> TextBlock | PdfTable:
    """Return what ends a page's text of this size. Footnotes are smaller, and the first starts with its mark."""
    notes: list[TextBlock] = []
    for block in reversed(page):
        if isinstance(block, PdfTable) or block.lines[0].size > size - 0.25:
            return block if notes and _STARTS_A_FOOTNOTE.match(notes[-1].text) else page[-1]
        notes.append(block)
    return page[-1]


def markdown(block: TextBlock | PdfTable) -> str:
    if isinstance(block, PdfTable):
        return table.markdown(block)
    if block.level and not re.fullmatch(CONTENTS_TITLE, block.text, re.IGNORECASE):
        return f"{'#' * min(block.level, _DEEPEST)} {block.text}"
    if bullet := BULLET.match(block.text):
        return f"- {block.text[bullet.end() :]}"
    return re.sub(r"^(?=#+\s)", r"\\", block.text)  # a comment in a script is no heading


def bare_letters(text: str) -> str:
    """Return only the letters and digits, for comparing titles."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def is_short(text: str) -> bool:
    """Whether a text is short enough for a heading."""
    return len(text) + len(IS_WIDE.findall(text)) <= _LONGEST_HEADING
