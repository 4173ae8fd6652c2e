"""The blocks that Word files and web pages are read into, and those blocks as Markdown."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal

from ascend_recipes.data.files.documents import text

PICTURE = "\ufffc"  # holds a picture's place in a line

# What is left out, by the names under which the notice counts it.
UNREAD_PICTURE, UNREAD_FORMULA, UNREAD_OBJECT = "picture", "formula", "embedded object"
HIDDEN, STRUCK, CONTENTS = "hidden passage", "struck-out passage", "table of contents"

_WIDEST = 100  # columns that one cell may span
_MOST_REPETITION = 200  # times that a table may grow, as merged cells are repeated and short rows filled
# In many Chinese documents, a chapter's title is an ordinary paragraph.
_CHAPTER = re.compile(r"第[\d一二三四五六七八九十百]+[章节篇].{0,30}|[一二三四五六七八九十]+、[^。；，：]{1,25}")


@dataclass(frozen=True, slots=True)
class Block:
    kind: Literal["paragraph", "heading", "item", "code", "table"]
    text: str  # an item's starts with its bullet or number
    level: int = 0  # a heading's counts from 1, an item's from 0
    is_bold: bool = False


@dataclass(slots=True)
class Cell:
    blocks: list[Block]
    columns: int = 1
    rows: int = 1


class TooMuchRepetitionError(Exception):
    """A table would grow out of all proportion to the file."""


def labelled(label: str, words: str, level: int, is_bold: bool = False) -> Block:
    """Return a list's item, or a paragraph if Markdown has no such label, as with 第三条 or 1.1."""
    kind: Literal["item", "paragraph"] = "item" if re.match(r"(-|\d+[.)]) ", label) else "paragraph"
    return Block(kind, (label + words).strip(), level, is_bold)


def table(rows: list[list[Cell]]) -> list[Block]:
    """Return a table as one block, or its cells' own blocks if it only lays the page out."""
    cells = [cell for row in rows for cell in row]
    if all(len(row) < 2 for row in rows) or any(map(_holds_a_section, cells)):
        return [block for cell in cells for block in cell.blocks]
    grid = _grid(rows)
    titles: list[Cell] = []
    while _is_one_cell(grid[len(titles)]):  # a title across the top is no header
        titles.append(grid[len(titles)][0])
    body = grid[len(titles) :]
    depth = text.header_depth(body, lambda index: _has_a_lone_heading(body[0], body[index]))
    lines = [[text.column_name(map(_on_one_line, column)) for column in zip(*body[:depth], strict=True)]]
    for row in body[depth:]:
        words = [_on_one_line(cell) for cell in row]
        # What runs across the whole table is a remark, and no value of each column.
        lines.append(words[:1] + [""] * (len(row) - 1) if _is_one_cell(row) else words)
    return [*(block for cell in titles for block in cell.blocks), Block("table", text.table(lines))]


def _has_a_lone_heading(first: list[Cell], row: list[Cell]) -> bool:
    """Whether some column gets no new heading in a row: its cell there is empty, or is that of the first row."""
    return any(top is cell or not _on_one_line(cell) for top, cell in zip(first, row, strict=True))


def _holds_a_section(cell: Cell) -> bool:
    has_a_heading = any(block.kind == "heading" and block.level <= 3 for block in cell.blocks)
    return any(block.kind == "table" for block in cell.blocks) or (has_a_heading and len(cell.blocks) > 1)


def _is_one_cell(row: list[Cell]) -> bool:
    return row[0].rows == 1 and all(cell is row[0] for cell in row)


def _on_one_line(cell: Cell) -> str:
    """Return a cell's lines as one. Lines with a number each are kept apart, or they would read as one number."""
    lines = [" ".join(line.split()) for block in cell.blocks for line in block.text.split("\n") if line.strip()]
    joined = lines[:1]
    for last, line in pairwise(lines):
        are_two_values = re.search(r"\d\w{0,2}%?$", last) and re.search(r"\d", line)
        joined.append(f"; {line}" if are_two_values else f" {line}")
    return "".join(joined)


def _grid(rows: list[list[Cell]]) -> list[list[Cell]]:
    """Return rows of equal length, with a merged cell in each place that it covers."""
    sizes = {id(cell): 1 + sum(len(block.text) for block in cell.blocks) for row in rows for cell in row}
    room = _MOST_REPETITION * (sum(sizes.values()) + len(rows))
    grid: list[dict[int, Cell]] = [{} for _ in rows]
    starts = set()
    for number, row in enumerate(rows):
        column = 0
        for cell in row:
            while column in grid[number]:
                column += 1
            starts.add(column)
            width = min(max(cell.columns, 1), _WIDEST)
            covered = grid[number : number + max(cell.rows, 1)]
            room -= sizes[id(cell)] * width * len(covered)
            if room < len(starts) * len(rows):
                raise TooMuchRepetitionError
            for places in covered:
                places.update(dict.fromkeys(range(column, column + width), cell))
    # A column in which no cell starts has no border of its own, so nobody sees it.
    columns, empty = sorted(starts), Cell([])
    return [[places.get(column, empty) for column in columns] for places in grid]


def markdown(blocks: Iterable[Block], left_out: Counter[str]) -> str:
    """Return the blocks as Markdown, with no emphasis and no escapes."""
    shown = _without_typed_contents([block for block in map(_tidied, blocks) if block.text], left_out)
    if sum(block.kind == "heading" for block in shown) < 2:
        shown = [_as_a_heading(block) for block in shown]
    parts = []
    depth = -1  # of the item before, if there was one
    for block in shown:
        parts.append("\n" if block.kind == "item" and depth >= 0 else "\n\n")
        depth = min(block.level, depth + 1) if block.kind == "item" else -1
        if block.kind == "heading":
            parts.append(f"{'#' * block.level} {text.unwrapped(block.text)}")
        elif block.kind == "item":
            parts.append("  " * depth + block.text.replace("\n", "\n" + "  " * (depth + 1)))
        elif block.kind == "code":
            parts.append(f"```\n{block.text}\n```")
        else:  # once it is indented, a line of the user's starts no heading or block of code
            parts.append(re.sub(r"(?m)^ {0,3}(?=#{1,6}\s|```|~~~)", "    ", block.text))
    lines = "".join(parts).replace(PICTURE, "[picture]").replace("\xa0", " ").split("\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, lines))).strip("\n") + "\n"


def _tidied(block: Block) -> Block:
    """Drop the pictures that stand in no sentence, and take a heading that is a sentence for a paragraph."""
    if block.kind == "code":
        return block
    words = re.sub(rf"(?m)^(- )?{PICTURE}[{PICTURE} ]*", r"\1", block.text).strip()
    if block.kind == "heading":
        words = words.replace(PICTURE, "").strip()
        if len(words) > 120 or words.endswith(tuple("。；：")):  # a numbered clause often has a heading's style
            return Block("paragraph", words)
    return replace(block, text="" if block.kind == "item" and words == "-" else words)


def _without_typed_contents(blocks: list[Block], left_out: Counter[str]) -> list[Block]:
    """Drop each series of lines that lead with dots to a page, if most name a title in the text. A price list stays."""
    titles = {"".join(block.text.split()) for block in blocks}
    kept = []
    for has_dots, series in groupby(blocks, lambda block: bool(_before_dots(block))):
        lines = list(series)
        if has_dots and 2 * sum(_before_dots(line) in titles for line in lines) > len(lines):
            left_out[CONTENTS] = 1
        else:
            kept += lines
    return kept


def _before_dots(block: Block) -> str:
    """Return a line's words, without spaces, if a row of dots follows them, or a chapter's page."""
    line = "".join(block.text.split()).rstrip("0123456789")
    words = line.rstrip(".…·")
    is_a_chapter = _CHAPTER.fullmatch(block.text) and re.search(r"\s\d{1,3}$", block.text)
    return words if len(line) - len(words) >= 5 or is_a_chapter else ""


def _as_a_heading(block: Block) -> Block:
    """Take a short paragraph for a heading if it is all in bold, or is numbered as a chapter."""
    if block.kind != "paragraph":
        return block
    if _CHAPTER.fullmatch(block.text):
        return Block("heading", block.text, 2)
    if block.is_bold and len(block.text) <= 60 and not block.text.endswith(tuple(".。:：;；")):
        return Block("heading", block.text, 3)
    return block
