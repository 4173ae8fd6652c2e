"""Writing CSV and JSONL row by row. A broken character, such as half an emoji, is written as its escape."""

import csv
from collections.abc import Iterable
from pathlib import Path


def write_csv(path: Path, rows: Iterable[Iterable[str]]) -> None:
    """Write rows of cells as CSV with a BOM, without which Excel guesses a local code page."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as out:
        csv.writer(out).writerows(rows)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as out:
        out.writelines(f"{line}\n" for line in lines)
