"""Joining lines with a space or, in Chinese, without one; and writing a table in Markdown."""

import re
from collections.abc import Iterable

HAN = "\u3400-\u9fff\uf900-\ufaff"
WIDE = f"{HAN}\u3000-\u30ff\uff00-\uffef"  # with kana and full-width punctuation
_BREAK = re.compile(r"[ \t]*\n\s*")


def unwrapped(text: str) -> str:
    """Return the text on one line. A break becomes a space, except inside Chinese."""

    def joint(found: re.Match[str]) -> str:
        around = text[max(0, found.start() - 1) : found.start()] + text[found.end() : found.end() + 1]
        is_chinese = re.search(f"[{WIDE}]", around) and not re.search("[A-Za-z]", around)
        return "" if is_chinese else " "

    return _BREAK.sub(joint, text)


def table(rows: Iterable[Iterable[str]]) -> str:
    """Return the rows that hold anything as a table, whose header is the first of them."""
    cells = [[unwrapped(cell.strip()).replace("|", r"\|") for cell in row] for row in rows]
    lines = [row for row in cells if any(row)]
    lines[1:1] = [["---"] * max(map(len, lines))] if lines else []
    return "\n".join(f"| {' | '.join(row)} |" for row in lines)
