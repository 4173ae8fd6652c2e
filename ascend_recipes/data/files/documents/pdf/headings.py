"""Which paragraphs are headings, and how deep: by the bookmarks, and else by their type and their numbers."""

import re
from collections import Counter, defaultdict

from ascend_recipes.data.files.documents.pdf.layout import PageContent
from ascend_recipes.data.files.documents.pdf.lines import LARGER, SENTENCE_ENDS, Line
from ascend_recipes.data.files.documents.pdf.paragraphs import (
    BULLET,
    CHAPTER,
    CONTENTS_TITLE,
    HAN_NUMBER,
    NUMBERED,
    SECTION_NUMBER,
    Bookmark,
    TextBlock,
    bare_letters,
    blocks_of,
    is_short,
)
from ascend_recipes.data.files.documents.pdf.tables.table import PdfTable, lines_in
from ascend_recipes.data.files.documents.text import unwrapped

_APPENDIX = re.compile(rf"附 ?录 ?(?:[A-Z]|{HAN_NUMBER}+)$")
_CAPTION = re.compile(r"(附?[表图]|table|figure|fig\.) ?[A-Z]?[\d.]", re.IGNORECASE)


def blocks_with_headings(pages: list[PageContent], bookmarks: list[Bookmark]) -> list[list[TextBlock | PdfTable]]:
    """Return each page's paragraphs and tables, where the headings have their levels."""
    bookmarked, usual_size = _bookmarked_lines(pages, bookmarks), _usual_size(pages)
    contents = [_with_whole_titles(blocks_of(page, bookmarked), usual_size) for page in pages]
    blocks = [[block for block in content if isinstance(block, TextBlock)] for content in contents]
    blocks = [_without_lone_turned_ones(page) for page in blocks]
    if len(blocks) > 2 and not any(map(_reads_as_a_sentence, blocks[0])):  # a cover, whose only heading is its title
        blocks[0] = sorted(blocks[0], key=lambda block: -block.lines[0].size)[:1]
    _find_headings([block for page in blocks for block in page], usual_size)
    return contents


def _without_lone_turned_ones(page: list[TextBlock]) -> list[TextBlock]:
    """Leave out each block that alone is turned another way than the page's text, since it heads nothing."""
    turns = Counter(block.lines[0].turn for block in page)
    return page[:1] + [block for block in page[1:] if turns[block.lines[0].turn] > 1]


def _usual_size(pages: list[PageContent]) -> float:
    """Return the size of most text. Tables count for less, since they often have smaller type."""
    sizes = defaultdict[float, float](float)
    for item in (item for page in pages for item in page.items):
        for line in lines_in(item):
            sizes[line.size] += len(line.text) * (1 if line is item else 0.1)
    return max(sizes, key=sizes.__getitem__, default=10)


def _bookmarked_lines(pages: list[PageContent], bookmarks: list[Bookmark]) -> dict[int, Bookmark]:
    """Return by its `id` each line that a bookmark names, with that bookmark."""
    by_page = defaultdict[int, list[Bookmark]](list)
    for bookmark in bookmarks:
        by_page[bookmark.page].append(bookmark)
    found: dict[int, Bookmark] = {}
    for page in (page for page in pages if page.number in by_page):
        lines = page.lines
        runs = defaultdict[str, list[list[Line]]](list)  # a heading may take up to three lines
        for run in (lines[start : start + length] for length in (3, 2, 1) for start in range(len(lines) - length + 1)):
            words = " ".join(line.text for line in run)
            if is_short(words) and not words.endswith(("。", "；")) and all(bare_letters(line.text) for line in run):
                for key in {bare_letters(words), bare_letters(_without_its_number(words))}:
                    runs[key].append(run)
        for bookmark in by_page[page.number]:
            whole, unnumbered = bare_letters(bookmark.title), bare_letters(_without_its_number(bookmark.title))
            named = runs.get(whole) or runs.get(unnumbered, [])
            free = [run for run in named if not any(id(line) in found for line in run)]
            best = max(free, key=lambda run: (min(line.size for line in run), run[0].is_bold), default=[])
            found |= {id(line): bookmark for line in best}
    return found


def _without_its_number(title: str) -> str:
    number = CHAPTER.match(title) or SECTION_NUMBER.match(title) or NUMBERED.match(title)
    number = number or re.match(r"(chapter|part|section|appendix) \w{1,4}\b", title, re.IGNORECASE)
    return (title[number.end() :] if number else title).strip() or title


def _with_whole_titles(content: list[TextBlock | PdfTable], usual_size: float) -> list[TextBlock | PdfTable]:
    """Join the lines of a title in large type, which need not fill the page's width."""
    whole = content[:1]
    for block in content[1:]:
        last = whole[-1]
        if isinstance(block, TextBlock) and isinstance(last, TextBlock) and not (block.level or last.level):
            line, above = block.lines[0], last.lines[-1]
            follows = line.size == above.size > 1.3 * usual_size and 0 < line.baseline - above.baseline < 2 * line.size
            if follows and _without_its_number(block.text) == block.text and _reads_as_a_title(last):
                last.lines, last.text = last.lines + block.lines, unwrapped(f"{last.text}\n{block.text}")
                continue
        whole.append(block)
    return whole


def _find_headings(blocks: list[TextBlock], usual_size: float) -> None:
    """Give a level to each heading that has no bookmark. It is told by a look that sentences seldom have."""
    fonts = Counter(line.font for block in blocks for line in block.lines if line.text.endswith(SENTENCE_ENDS))
    text_fonts = {font for font, times in fonts.items() if times >= fonts.total() / 20}
    looks = [(block.lines[0].size, block.lines[0].is_bold, block.lines[0].font not in text_fonts) for block in blocks]
    titles = Counter(look for look, block in zip(looks, blocks, strict=True) if _reads_as_a_title(block))
    sentences = Counter(look for look, block in zip(looks, blocks, strict=True) if _reads_as_a_sentence(block))
    bookmarked = {look: block.level for look, block in zip(looks[::-1], blocks[::-1], strict=True) if block.level}
    bold = sum(len(block.text) for block in blocks if block.lines[0].is_bold)
    is_mostly_bold = bold > sum(len(block.text) for block in blocks) / 2
    ranks: dict[int, tuple[float, int]] = {}
    for place, (look, block) in enumerate(zip(looks, blocks, strict=True)):
        size, is_bold, has_its_own_font = look
        is_numbered = SECTION_NUMBER.match(block.text) or re.match("[一二三四五六七八九十]+、", block.text)
        has_other_type = (is_bold and not is_mostly_bold) or (has_its_own_font and is_numbered)
        is_set_off = size > 0.95 * usual_size and len(block.lines) == 1 and has_other_type
        stands_out = (size > LARGER * usual_size or is_set_off) and titles[look] > sentences[look]
        is_a_chapter = CHAPTER.match(block.text) or _APPENDIX.match(block.text)
        may_be_one = not block.level and _reads_as_a_title(block) and not _CAPTION.match(block.text)
        if may_be_one and (stands_out or is_a_chapter):
            ranks[place] = (-round(size), _depth(block.text))
    section, open_ranks = 0, list[tuple[float, int]]()
    for place, (look, block) in enumerate(zip(looks, blocks, strict=True)):
        if block.is_bookmarked:
            section, open_ranks = block.level, []
        elif place in ranks:
            open_ranks = [*(rank for rank in open_ranks if rank < ranks[place]), ranks[place]]
            block.level = section + len(open_ranks)
            if look in bookmarked and look[0] > LARGER * usual_size and bookmarked[look] <= section:
                block.level = section = bookmarked[look]  # it looks as the bookmarked ones do
                open_ranks = []


def _depth(title: str) -> int:
    """Return how deep a heading's number puts it among headings of the same size."""
    if chapter := CHAPTER.match(title):
        return -3 if chapter["part"] else -2 if chapter["chapter"] else -1
    if _APPENDIX.match(title):
        return -2
    if number := SECTION_NUMBER.match(title):
        return 2 + number[0].count(".")
    return 0 if re.match("[一二三四五六七八九十]+、", title) else 1 if re.match("[(（]", title) else 9


def _reads_as_a_sentence(block: TextBlock) -> bool:
    return not is_short(block.text) or block.text.endswith(tuple(".。,，;；")) or "。" in block.text


def _reads_as_a_title(block: TextBlock) -> bool:
    has_a_word = re.search(r"[^\W\d] ?[^\W\d]", block.text)
    is_something_else = BULLET.match(block.text) or re.fullmatch(CONTENTS_TITLE, block.text, re.IGNORECASE)
    return bool(has_a_word) and not _reads_as_a_sentence(block) and not is_something_else
