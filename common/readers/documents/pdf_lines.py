"""From the letters on a PDF's page to Markdown. A PDF has only their places and fonts, so the rest is inferred.

Letters are taken in the order in which the file draws them, which as a rule follows the columns.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from common.readers.documents.text import WIDE, table, unwrapped

Letter = dict[str, Any]  # as pdfplumber gives it

_BULLET = re.compile(r"[•◦▪■●○·\uf000-\uf8ff]\s*|[-–*]\s+")
_NUMBERED = re.compile(
    r"\d{1,2}([.)]\s|[、．])|[(（][\d一二三四五六七八九十a-z]{1,3}[)）]|第[\d一二三四五六七八九十百]+[条章节]"
)
# Ligatures, and the radicals that some programs write in place of the characters that look the same.
_LOOK_ALIKES = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5]")
_RADICALS = str.maketrans(  # those that Unicode's normal form leaves, or turns into a traditional character
    "⺟⺠⻁⻄⻅⻆⻉⻋⻑⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻬⻮⻰⻳⼾",
    "母民虎西见角贝车長长门青韦页风飞食马骨鬼鱼鸟卤麦黄齐齿龙龟户",
)
_CONTENTS_ENTRY = re.compile(r"[.…·] ?(?:[.…·] ?){5,}\s*\w{0,4}$")
_IS_WIDE = re.compile(f"[{WIDE}]")


@dataclass(frozen=True)
class Line:
    text: str
    left: float = 0
    right: float = 0
    top: float = 0
    size: float = 0  # of most of its letters; a table has none
    is_bold: bool = False
    cells: tuple[tuple[float, str], ...] = ()  # where wide gaps part it: each part's middle, and its text


def lines_of(letters: Iterable[Letter]) -> Iterator[Line]:
    row: list[Letter] = []
    for letter in letters:
        if row and _starts_a_line(letter, row[-1]):
            yield from _line(row)
            row = []
        row.append(letter)
    yield from _line(row)


def _starts_a_line(letter: Letter, last: Letter) -> bool:
    size = max(letter["size"], last["size"])
    return abs(letter["bottom"] - last["bottom"]) > 0.7 * size or letter["x1"] < last["x0"] - 2 * size


def _line(row: list[Letter]) -> Iterator[Line]:
    if not (visible := [letter for letter in row if letter["text"].strip()]):
        return
    text = _text(row)
    if _CONTENTS_ENTRY.search(text):
        return
    size = Counter(round(letter["size"], 1) for letter in visible).most_common(1)[0][0]
    is_bold = all(re.search("bold|black|medi|cmbx", letter["fontname"], re.IGNORECASE) for letter in visible)
    yield Line(text, visible[0]["x0"], visible[-1]["x1"], visible[0]["top"], size, is_bold, _cells(row))


def _text(row: list[Letter]) -> str:
    text = row[0]["text"]
    for last, letter in pairwise(row):
        is_wide = _IS_WIDE.match(last["text"]) or _IS_WIDE.match(letter["text"])  # justified Chinese has gaps
        has_a_gap = letter["x0"] - last["x1"] > (0.8 if is_wide else 0.15) * letter["size"]
        text += " " + letter["text"] if has_a_gap else letter["text"]
    text = " ".join(text.translate(_RADICALS).split())
    return _LOOK_ALIKES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)


def _cells(row: list[Letter]) -> tuple[tuple[float, str], ...]:
    places = [place for place, letter in enumerate(row) if letter["text"].strip()]
    starts = [b for a, b in pairwise(places) if row[b]["x0"] - row[a]["x1"] > 1.5 * row[b]["size"]]
    parts = [row[start:end] for start, end in pairwise([places[0], *starts, len(row)])] if starts else []
    cells = tuple(((part[0]["x0"] + part[-1]["x1"]) / 2, _text(part)) for part in parts)
    is_an_item = len(cells) == 2 and re.fullmatch(r"\W|\(?\w{1,2}[.)、）]|第.{1,4}[条章节]", cells[0][1])
    return () if is_an_item else cells


def _with_tables(lines: list[Line]) -> Iterator[Line]:
    """Turn each run of lines that have cells into a table. Its fullest line tells where the columns are."""
    for has_cells, run in groupby(lines, lambda line: bool(line.cells)):
        rows = list(run)
        if not has_cells or len(rows) < 2:
            yield from rows
            continue
        columns = [middle for middle, _ in max((row.cells for row in rows), key=len)]
        yield Line(table(_in_columns(row, columns) for row in rows))


def _in_columns(row: Line, columns: list[float]) -> list[str]:
    if len(row.cells) == len(columns):
        return [text for _, text in row.cells]
    texts = [""] * len(columns)
    for middle, text in row.cells:
        distances = [abs(column - middle) for column in columns]
        texts[distances.index(min(distances))] += f" {text}"
    return texts


def markdown(lines: list[Line], body_size: float) -> str:
    """Return a page's lines as headings, paragraphs and lists. `body_size` is that of the document's usual text."""
    blocks: list[list[Line]] = []
    lines = list(_with_tables(lines))
    for place, line in enumerate(lines):
        if blocks and _continues(line, blocks[-1][-1], lines[max(0, place - 4) : place + 4], body_size):
            blocks[-1].append(line)
        else:
            blocks.append([line])
    page = " ".join(line.text for line in lines)
    return "".join(f"{_block(block, body_size, page)}\n\n" for block in blocks)


def _continues(line: Line, last: Line, nearby: list[Line], body_size: float) -> bool:
    """Whether a line goes on with the paragraph of the one before: it follows closely, and that one was full."""
    if not line.size or abs(line.size - last.size) > 0.12 * line.size or line.is_bold != last.is_bold:
        return False
    if _BULLET.match(line.text) or _NUMBERED.match(line.text) or line.top - last.top > 2.2 * line.size:
        return False
    ends_a_sentence = last.text.endswith(tuple(".!?:。！？：；"))
    if ends_a_sentence and (line.top < last.top or line.left > last.left + 0.8 * line.size):  # a column, or an indent
        return False
    if last.size > 1.15 * body_size:
        return line.top > last.top and line.size == last.size
    edge = max(one.right for one in nearby if one.size and abs(one.left - last.left) < 3 * last.size)
    first_word = 1 if _IS_WIDE.match(line.text) else 0.55 * len(line.text.split()[0])
    is_full = last.right + (first_word + 2) * line.size >= edge
    return (is_full and last.right - last.left > 12 * line.size) or (line.text[0].islower() and not ends_a_sentence)


def _block(lines: list[Line], body_size: float, page: str) -> str:
    first = lines[0]
    if not first.size:
        return first.text

    text = joined("\n".join(line.text for line in lines), page)
    if bullet := _BULLET.match(text):
        return f"- {text[bullet.end() :]}"
    larger = first.size / body_size
    stands_out = larger > 1.12 or (first.is_bold and larger > 0.95 and len(lines) == 1)
    if stands_out and len(text) <= 100 and re.search(r"[^\W\d]{2}", text) and not text.endswith(tuple(".。,，;；")):
        return f"{'#' if larger > 1.6 else '##' if larger > 1.12 else '###'} {text}"
    return text


def joined(lines: str, page: str) -> str:
    """Return the lines as one. A word that was divided keeps its hyphen only if the page has it so elsewhere."""

    def whole(found: re.Match[str]) -> str:
        return f"{found[1]}-{found[2]}" if f"{found[1]}-{found[2]}" in page else found[1] + found[2]

    return unwrapped(re.sub(r"([A-Za-z]+)[-\xad]\n([a-z]+)", whole, lines))


def across_pages(pages: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Give a page the rest of the paragraph that it breaks off in the middle of a sentence."""
    number, text = 0, ""
    for next_number, following in pages:
        last, (first, _, rest) = text.rstrip().rpartition("\n")[2], following.partition("\n\n")
        breaks_off = len(last) > 25 and re.search(r"[\w,，、-]$", last) and not last.startswith("#")
        if breaks_off and (first[:1].islower() or _IS_WIDE.match(first)) and not _NUMBERED.match(first):
            text, following = text.rstrip().removesuffix(last) + joined(f"{last}\n{first}", text) + "\n\n", rest
        if text:
            yield number, text
        number, text = next_number, following
    yield number, text
