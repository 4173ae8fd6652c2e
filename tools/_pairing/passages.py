"""Cutting a document into passages: at its headings, and where a section is too long, between its paragraphs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from ascend_recipes.base.console import say
from ascend_recipes.data.files.documents import formats
from ascend_recipes.data.files.documents.formats import Page
from ascend_recipes.data.files.documents.text import HAN

_HEADING = re.compile(r" {0,3}(#{1,6})\s(.*)")
_STARTS_A_TABLE = re.compile(r"\s*(?:<(?!table)\w[^<>]*>\s*){0,4}<table\b", re.IGNORECASE)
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


class _Line(NamedTuple):
    text: str
    page: int | None
    level: int = 0  # as a heading


def length(text: str) -> int:
    """Return a text's length in English letters. A Chinese character says as much as three."""
    return len(text) + 2 * len(_IS_HAN.findall(text))


def cut(file: str, pages: Iterable[Page], longest: int) -> Iterator[Passage]:
    """Yield passages of about `longest` in length at most. Each part of a table has its caption and header.

    A heading with nothing below it, such as a rule that is written as one, is text under the headings above it.
    """
    headings: list[_Line] = []
    held: list[_Line] = []
    header: list[_Line] = []
    total = repeated = 0  # the length of `held`, and how many of its lines an earlier passage had

    def passage() -> Iterator[Passage]:
        if re.search(r"\w", "".join(line.text for line in held[repeated:])):
            yield Passage(file, [one.text for one in headings], [one.text for one in held], [one.page for one in held])

    for line, following in pairwise(chain(_lines(file, pages, longest), [_Line("", None, level=1)])):
        is_a_row = line.text.startswith("|") and not line.level
        is_a_rule = bool(header) and line is header[-1]
        if is_a_row and _TABLE_RULE.fullmatch(following.text) and (not header or "---" in following.text):
            caption = [one for one in held[-1:] if _is_a_caption(one.text)]
            header = [*caption, line, following]
        elif not is_a_row:
            header = []
        above = [one for one in headings if one.level < line.level] if line.level else headings
        opens_a_section = line.level > 0 and not 0 < following.level <= line.level
        is_full = total >= _SHORTEST and total + length(line.text) > longest and not is_a_rule
        if opens_a_section or above != headings or is_full:
            yield from passage()
            held = header[: header.index(line)] if line in header else list(header)
            total, repeated = sum(length(one.text) for one in held), len(held)
        if opens_a_section:
            headings = [*above, line]
        else:
            headings = above
            held.append(line)
            total += length(line.text)
    yield from passage()


def _is_a_caption(line: str) -> bool:
    """Whether a line above a table may name it, or give its unit."""
    return length(line) < 3 * _SHORTEST and not line.startswith("|") and not line.endswith(("。", "."))


def _lines(file: str, pages: Iterable[Page], longest: int) -> Iterator[_Line]:
    """Yield the lines that hold anything. One that is too long comes in parts."""
    is_code = False
    for page in pages:
        text = re.sub(r"(?m)\A---\n(?:\w.*:.*\n)+---\n|^(\w.*)\n(=|-)\2{2,}$", _as_a_heading, page.markdown)
        for line in filter(str.strip, _without_html_tables(file, text.split("\n"))):
            is_code ^= _is_a_fence(line)
            if not is_code and (heading := _HEADING.fullmatch(line)):
                if title := re.sub(r"(?<!\S)#+$", "", heading[2].strip()).strip():  # the # of C# stays
                    yield _Line(title, page.number, len(heading[1]))
            elif line.startswith("|"):  # a row is cut only if it is far too long, and each part stays in its table
                parts = _parts(line.rstrip(), 3 * longest)
                yield from (_Line(part if part.startswith("|") else f"| {part}", page.number) for part in parts)
            else:
                yield from (_Line(part, page.number) for part in _parts(line.rstrip(), longest))


def _is_a_fence(line: str) -> bool:
    """Whether a line starts or ends a block of code."""
    bare = line.strip()
    has_the_mark = bare.startswith("~~~") or (bare.startswith("```") and "`" not in bare.lstrip("`"))
    return has_the_mark and not line.startswith("    ")


def _without_html_tables(file: str, lines: list[str]) -> Iterator[str]:
    """Yield the lines, with each table that is written in HTML read as one on a web page is."""
    table: list[str] = []
    is_code, depth = False, 0
    for line in lines:
        is_code ^= _is_a_fence(line) and not table
        if not table and (is_code or not _STARTS_A_TABLE.match(line)):
            yield line
            continue
        table.append(line)
        depth += line.lower().count("<table") - line.lower().count("</table")
        if depth <= 0:
            html, table, depth = "\n".join(table), [], 0
            if re.search(r"\w", re.sub(r"<[^<>]*>|&\w+;", "", html)):
                for page in formats.pages(f"A table in {file}", formats.HTML, html, say):
                    yield from page.markdown.split("\n")
    yield from table  # which was never closed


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
