"""HTML as Markdown, and Word by way of HTML. Pictures and the addresses of links are left out."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from bs4 import BeautifulSoup, NavigableString
from markdownify import MarkdownConverter

from common.readers.documents import text

_NOT_CONTENT = """head, script, style, noscript, template, svg, nav, button, select, body > header, body > footer,
    [hidden], [role=navigation], [aria-hidden=true], a.headerlink, a.anchor, header ul, sup.reference"""
_WORD_STYLES = "\n".join(
    ["p[style-name='Title'] => h1:fresh", "strike => !", *(f"p[style-name='toc {n}'] => !" for n in range(1, 10))]
)
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_WIDEST = 100  # cells that one may span
# In many Chinese documents, a chapter's title is an ordinary paragraph.
_CHAPTER = re.compile(r"第[\d一二三四五六七八九十百]+[章节篇].{0,30}|[一二三四五六七八九十]+、[^。；，：]{1,25}")


def of_word(data: bytes) -> str:
    import mammoth

    def without_its_bytes(_: Any) -> list[Any]:
        return []

    styles = "\n".join([_WORD_STYLES, *_own_heading_styles(data)])
    converted = mammoth.convert_to_html(io.BytesIO(data), style_map=styles, convert_image=without_its_bytes)
    return of_html(converted.value)


def _own_heading_styles(data: bytes) -> Iterator[str]:
    """Yield mammoth's rule for each style that has a level in the outline. It knows only Word's own headings."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "word/styles.xml" not in archive.namelist():
            return
        styles = ElementTree.fromstring(archive.read("word/styles.xml"))
    for style in styles.iterfind("{*}style"):
        level, name = (style.find(path) for path in ("{*}pPr/{*}outlineLvl", "{*}name"))
        if level is not None and name is not None and (number := int(*level.attrib.values()) + 1) <= 6:
            quoted = "".join(name.attrib.values()).replace("\\", "\\\\").replace("'", "\\'")
            yield f"p[style-name='{quoted}'] => h{number}:fresh"


def of_html(source: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # about XHTML, and about text that looks like a file's name
        page = BeautifulSoup(source, "html.parser")
    for part in page.select(_NOT_CONTENT):
        part.extract()
    content = page.select_one("main, [role=main]") or page
    for string in content.find_all(string=re.compile("\n")):
        if type(string) is NavigableString and not string.find_parent("pre"):
            string.replace_with(text.unwrapped(string))
    _undo_layout_tables(content)
    for heading in content.select(_HEADINGS):  # a numbered clause often has a heading's style
        if len(words := heading.get_text().strip()) > 120 or words.endswith(tuple("。；：")):
            heading.name = "p"
    if len(content.select(_HEADINGS)) < 2:
        _mark_headings(content)
    for link in content.find_all("a"):
        link.unwrap()
    converter = _Converter(heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False)
    lines = converter.convert_soup(content).replace("\xa0", " ").splitlines()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, lines))).strip() + "\n"


def _rows(table: Any) -> list[list[Any]]:
    return [row.find_all(["td", "th"], recursive=False) for row in table.find_all("tr")]


def _undo_layout_tables(content: Any) -> None:
    """Turn a table into plain blocks if it only lays the page out: it has one column, headings or other tables."""
    for table in content.find_all("table"):
        if table.select_one("table, h1, h2, h3") or max(map(len, _rows(table)), default=0) < 2:
            parts = table.find_all(["thead", "tbody", "tr", "td", "th"])
            for part in [table, *(part for part in parts if part.find_parent("table") is table)]:
                part.name = "div"


def _mark_headings(content: Any) -> None:
    """Take a short paragraph for a heading if it is all in bold, or is numbered as a chapter."""
    for paragraph in content.find_all("p"):
        words = paragraph.get_text().strip()
        bold = "".join(part.get_text() for part in paragraph.find_all(["strong", "b"])).strip()
        is_a_title = words == bold and 0 < len(words) <= 60 and not words.endswith(tuple(".。:：;；"))
        if (is_a_title or _CHAPTER.fullmatch(words)) and not paragraph.find_parent(["table", "li"]):
            paragraph.name = "h2" if _CHAPTER.fullmatch(words) else "h3"


class _Converter(MarkdownConverter):
    """Writes no emphasis and no pictures, and repeats a merged cell in each row that it spans."""

    def convert_b(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return text

    convert_strong = convert_i = convert_em = convert_b

    def convert_img(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return ""

    def process_tag(self, node: Any, parent_tags: Any = None) -> str:
        if node.name != "table":
            return super().process_tag(node, parent_tags)  # type: ignore[misc]
        rows = _rows(node)
        caption = node.caption.get_text().strip() if node.caption else ""
        return f"\n\n{caption}\n\n{text.table(self._grid(rows))}\n\n"

    def _grid(self, rows: list[list[Any]]) -> list[list[str]]:
        grid: list[dict[int, str]] = [{} for _ in rows]
        for number, row in enumerate(rows):
            column = 0
            for cell in row:
                while column in grid[number]:
                    column += 1
                cell.name = "div"
                words = re.sub(r"\s*\n\s*", " ", self.process_tag(cell).strip())
                width = _span(cell, "colspan")
                for spanned in grid[number : number + _span(cell, "rowspan")]:
                    spanned |= {column + offset: "" if offset else words for offset in range(width)}
        width = max(max(row, default=0) for row in grid) + 1
        return [[row.get(column, "") for column in range(width)] for row in grid]


def _span(cell: Any, name: str) -> int:
    given = str(cell.get(name, "")).strip()
    return min(max(int(given), 1), _WIDEST) if given.isdecimal() else 1
