"""Cutting a document into passages: at its headings, and where a section is too long, between its paragraphs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from common.readers.documents.formats import Page
from common.readers.documents.text import HAN

_HEADING = re.compile(r"(#{1,6})\s+(.*?)[\s#]*")
_SENTENCE_END = re.compile(r"(?<=[。！？；])|(?<=[.!?;] )")
_TABLE_RULE = re.compile(r"\|[-:| ]+")
_IS_HAN = re.compile(f"[{HAN}]")
_SHORTEST = 30  # below this length, a line is a caption, which stays with what follows


@dataclass(frozen=True)
class Passage:
    file: str
    headings: list[str]  # from the outermost
    lines: list[str]
    pages: list[int | None]  # of each line

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def source(self, offset: int = 0) -> str:
        """Return the file, and the page or the headings, of this place in `text`."""
        page = self.pages[self.text.count("\n", 0, offset)]
        place = f"page {page}" if page else " > ".join(self.headings)
        return f"{self.file}, {place}" if place else self.file


def length(text: str) -> int:
    """Return a text's length in English letters. A Chinese character says as much as three."""
    return len(text) + 2 * len(_IS_HAN.findall(text))


def cut(file: str, pages: Iterable[Page], longest: int) -> Iterator[Passage]:
    """Yield passages of about `longest` in length at most. Each part of a table has the table's header."""
    headings: list[tuple[int, str]] = []
    held: list[tuple[str, int | None]] = []
    header: list[tuple[str, int | None]] = []
    total = repeated = 0  # the length of `held`, and how many of its lines an earlier passage had

    def passage() -> Iterator[Passage]:
        if re.search(r"\w", "".join(line for line, _ in held[repeated:])):
            yield Passage(
                file, [title for _, title in headings], [line for line, _ in held], [page for _, page in held]
            )

    for level, line, page in _lines(pages, longest):
        if _TABLE_RULE.fullmatch(line):
            header = [*held[-1:], (line, page)]
        elif not line.startswith("|"):
            header = []
        if level or (total >= _SHORTEST and total + length(line) > longest and not _TABLE_RULE.fullmatch(line)):
            yield from passage()
            held, total, repeated = list(header), sum(length(text) for text, _ in header), len(header)
        if level:
            headings = [*(one for one in headings if one[0] < level), (level, line)]
        else:
            held.append((line, page))
            total += length(line)
    yield from passage()


def _lines(pages: Iterable[Page], longest: int) -> Iterator[tuple[int, str, int | None]]:
    """Yield each line's level as a heading or 0, its text and its page. A line that is too long comes in parts."""
    is_code = False
    for page in pages:
        underlined = re.sub(r"(?m)\A---\n(?:\w.*:.*\n)+---\n|^(\w.*)\n(=|-)\2{2,}$", _as_a_heading, page.markdown)
        for line in filter(str.strip, underlined.split("\n")):
            is_code ^= line.lstrip().startswith(("```", "~~~"))
            if not is_code and (heading := _HEADING.fullmatch(line)):
                yield len(heading[1]), heading[2], page.number
            else:
                yield from ((0, part, page.number) for part in _parts(line.rstrip(), longest))


def _as_a_heading(found: re.Match[str]) -> str:
    """Rewrite an underlined heading with #, and drop the settings at the top of a Markdown file."""
    return f"{'#' if found[2] == '=' else '##'} {found[1]}" if found[1] else ""


def _parts(line: str, longest: int) -> Iterator[str]:
    if length(line) <= longest:
        yield line
        return
    part = ""
    for sentence in _SENTENCE_END.split(line):
        step = max(1, longest * len(sentence) // max(1, length(sentence)))
        for piece in (sentence[start : start + step] for start in range(0, len(sentence), step)):
            if part and length(part + piece) > longest:
                yield part
                part = ""
            part += piece
    yield part
