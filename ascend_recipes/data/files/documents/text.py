"""Joining lines with a space or, in Chinese, without one; and a table's header and Markdown."""

import re
from collections.abc import Callable, Iterable, Sequence

HAN = "\u3400-\u9fff\uf900-\ufaff"
WIDE = f"{HAN}\u3000-\u30ff\uff00-\uffef"  # with kana and full-width punctuation
_DEEPEST_HEADER = 4  # rows
_BREAK = re.compile(r"[ \t]*\n\s*")


def unwrapped(text: str) -> str:
    """Return the text on one line. A break becomes a space, except inside Chinese."""

    def joint(found: re.Match[str]) -> str:
        around = text[max(0, found.start() - 1) : found.start()] + text[found.end() : found.end() + 1]
        is_chinese = re.search(f"[{WIDE}]", around) and not re.search("[A-Za-z]", around)
        return "" if is_chinese else " "

    return _BREAK.sub(joint, text)


def header_depth(rows: Sequence[Sequence[object]], may_be_headings: Callable[[int], bool]) -> int:
    """Return how many rows a table's header takes. It goes on where a heading spans columns that are named below it.

    A merged cell is one object in all its places. `may_be_headings` has the last word on the row of that index.
    """
    depth = 1
    while depth < min(len(rows) - 1, _DEEPEST_HEADER):
        above, row = rows[depth - 1], rows[depth]
        divides_a_heading = any(above[a] is above[a + 1] and row[a] is not row[a + 1] for a in range(len(row) - 1))
        if not (divides_a_heading and may_be_headings(depth)):
            break
        depth += 1
    return depth


def column_name(headings: Iterable[str]) -> str:
    """Return a column's headings, from the top, as one."""
    return " / ".join(dict.fromkeys(filter(None, headings)))


def table(rows: Iterable[Iterable[str]]) -> str:
    """Return the rows that hold anything as a table, whose header is the first of them."""
    cells = [[unwrapped(cell.strip()).replace("|", r"\|") for cell in row] for row in rows]
    lines = [row for row in cells if any(row)]
    lines[1:1] = [["---"] * max(map(len, lines))] if lines else []
    return "\n".join(f"| {' | '.join(row)} |" for row in lines)
