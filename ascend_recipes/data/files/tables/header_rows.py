"""Joining the rows of a header that has several, such as 客户 above 姓名 and 电话."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from ascend_recipes.data.files.tables.marks import Marks
from ascend_recipes.data.files.tables.splitting import Line, filled, trimmed
from ascend_recipes.data.files.wanted import Wanted

_MOST_ROWS = 4
_LONGEST_NAME = 40  # characters; a longer cell is hardly a column's name
_NOT_IN_A_NAME = re.compile(r"[,\t;|]|[?？!！。]$|.{4}\.$|^[\d\W]+$")  # a separator, a sentence's end, or a number
_REQUIRED = re.compile(r"[(（\[【*]?(非?必填项?|[选可]填项?|required|optional)($|[,，;；:：。.)）\]】(（]| \()", re.I)
_HOW_TO_FILL = re.compile(r"^(在?此处)?填写[^？?。]*$|[(（，,]\s*(非?必填|[选可]填|required|optional)[)）]?$", re.I)
_DESCRIPTION = re.compile(
    r"请(填写|输入|选择)|(单位|例如?|示例|说明|unit|e\.g\.)[:：,]|[(（][^()（）\d]+[)）]$"
    r"|(str(ing)?|text|int(eger)?|float|number|bool(ean)?|date|文本|字符串|整数|数字|日期)$",
    re.I,
)
_UNIT = re.compile(
    r"[万千亿]?元|°[CF]|[$€£¥￥%℃个件次人天年岁米吨秒]|小时|分钟|千克|公斤|[kmc]?[gm]|m?s|min|h|USD|EUR|CNY|RMB"
)


@dataclass(frozen=True)
class Header:
    """A row, or several that belong together, as the header of a table."""

    first: int
    last: int
    rows: tuple[list[str], ...]  # the trimmed cells of each
    columns: Wanted

    @cached_property
    def names(self) -> list[str]:
        """Each column's lowest heading. If another column has the same, the headings above it come first."""
        if len(self.rows) == 1:
            return self.rows[0]
        paths = self.paths()
        groups = Counter(path[0] for path in paths if path)
        names = []
        for path in paths:
            # A second heading that is alone under a known one only describes it.
            is_described = len(path) > 1 and groups[path[0]] == 1 and is_wanted(path[0], self.columns)
            names.append(path[0] if is_described and not is_wanted(path[-1], self.columns) else "".join(path[-1:]))
        uses = Counter(names)
        return [name if uses[name] == 1 else " ".join(path) for name, path in zip(names, paths, strict=True)]

    def paths(self) -> list[list[str]]:
        """Return the headings of each column from the top. A heading stands over the empty cells at its right."""
        paths: list[list[str]] = []
        for cells in zip_longest(*self.rows, fillvalue=""):
            own = [cell for cell in dict.fromkeys(cells) if cell]
            own[1:] = [cell for cell in own[1:] if not _is_description(cell)]
            above = []
            if own and paths and len(paths[-1]) > 1:
                above = paths[-1][:-1][: cells.index(own[0])]
            paths.append(above + own)
        return paths


def candidates(head: list[Line], columns: Wanted, marks: Marks) -> list[Header]:
    """Return the rows that hold text, each as a header. Those that go on from the row above are joined to it."""
    found: list[Header] = []
    for number, raw, _ in head:
        if not (cells := trimmed(raw)):
            continue
        above = found[-1] if found else None
        if above and _adjoins(above, number) and _goes_on(above, cells, marks):
            found[-1] = Header(above.first, number, (*above.rows, cells), columns)
        else:
            found.append(Header(number, number, (cells,), columns))
    return found


def are_names(cells: list[str]) -> bool:
    """Whether all these cells could be the names of columns."""
    return all(len(cell) <= _LONGEST_NAME and not _NOT_IN_A_NAME.search(cell) for cell in filled(cells))


def is_wanted(name: str, columns: Wanted) -> bool:
    """Whether a column of this name may play a part."""
    return 0 < len(name) <= 5 * _LONGEST_NAME and (columns.is_part(name) or columns.is_named(name))


def explains(header: Header, cells: list[str], used: Collection[int]) -> bool:
    """Whether the row under a header gives the columns' units, their descriptions or their names in another language.

    `used` are the positions of the columns that play a part.
    """
    texts = filled(cells)
    in_used = [cells[position] if position < len(cells) else "" for position in used]
    if not all(in_used) and all(_is_description(text) or _is_a_unit(text) for text in texts):
        return len(texts) > 1 or not any(in_used)
    if all(_REQUIRED.match(text) or _HOW_TO_FILL.search(text) for text in in_used):
        return True
    if len(texts) == 1:
        return False
    is_translation = all(
        len(text) > 1 and header.columns.is_part(text) and text.isascii() != header.names[position].isascii()
        for position, text in zip(used, in_used, strict=True)
    )
    return (is_translation and are_names(cells)) or all(map(_is_description, texts))


def _is_a_unit(text: str) -> bool:
    return text in ("-", "—", "/") or bool(_UNIT.fullmatch(text))  # a dash stands under a column that has none


def _is_description(text: str) -> bool:
    return text not in ("text", "date", "文本", "日期") and bool(_REQUIRED.match(text) or _DESCRIPTION.match(text))


def _adjoins(above: Header, number: int) -> bool:
    """Whether a row lies right under a header that has room for it. In CSV, a heading may take several lines."""
    line_breaks = sum(cell.count("\n") for cell in above.rows[-1])
    return len(above.rows) < _MOST_ROWS and number in (above.last + 1, above.last + 1 + line_breaks)


def _goes_on(above: Header, cells: list[str], marks: Marks) -> bool:
    """Whether a row belongs to the header above it.

    Merged cells tell that. Without them, as in CSV, some heading must stand over several new ones, while a column
    beside them gets no new heading.
    """
    upper = [path[-1] if path else "" for path in above.paths()]
    pairs = list(zip_longest(upper, cells, fillvalue=""))
    merged_down = [
        upper[merge.left]
        for merge in marks.merges.get(above.last, ())
        if above.last < merge.bottom < above.first + _MOST_ROWS and merge.top >= above.first and merge.left < len(upper)
    ]
    if len(merged_down) > 1 or any(is_wanted(name, above.columns) for name in merged_down):
        return True
    new = {column for column, (top, cell) in enumerate(pairs) if cell and cell != top}
    if not are_names(upper) or not all(are_names([cells[column]]) or cells[column].isdigit() for column in new):
        return False
    groups = _groups(pairs, new)
    grouped = {column for group in groups for column in group}
    others = [column for column, (top, _) in enumerate(pairs) if top and column not in grouped]
    if any(column in new and is_wanted(upper[column], above.columns) for column in others):  # that is a row of data
        return False
    if not others:  # one heading over all columns is a title
        return len(groups) > 1
    return bool(groups) and any(column not in new for column in others)


def _groups(pairs: list[tuple[str, str]], new: set[int]) -> list[list[int]]:
    """Return the runs of columns that have `new` headings under one upper heading, which is written once or in each."""
    runs: list[list[int]] = []
    heading = None  # of the run that is under way
    for column, (top, _) in enumerate(pairs):
        if top and top != heading:
            heading = top if column in new else None
            runs.append([])
        if heading and column in new:
            runs[-1].append(column)
    return [run for run in runs if len(run) > 1]
