"""Telling a total, or a line such as "Prepared by: Ann", from a row of data."""

import enum
import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_recipes.data.files.rows import Shown

_LONGEST_LABEL = 40  # characters
_ROWS_DESCRIBED = 300  # are enough to tell what a row of data is like
_COUNT_UNIT = r"(?:[条个项行]|rows?|items?|questions?|entries|records?)(?:记录|数据)?"
_FIGURE = re.compile(
    rf"(?:共\s*)?[¥￥$€£]?(?P<sign>[-(]?)[¥￥$€£]?(?P<number>\d[\d,.: ]*)\)?(?:%|万?元|(?P<count>{_COUNT_UNIT}))?"
    r"|(?:人民币|[(（]?大写[)）]?[:：]?)*[零壹贰叁肆伍陆柒捌玖拾佰仟万亿]+[元圆][零壹贰叁肆伍陆柒捌玖角分整正]*",
    re.IGNORECASE,
)
_DASH = re.compile(r"[-—/]*")
# A plain word is seldom anything but a total. A loose one is as often a question, or a label.
_LABEL = re.compile(
    r"(?P<group>.*?)(?:(?P<plain>[合总小共總累]\s*[计計]|总数|\b(?:grand |sub-? ?)?totals?|^(?=共\s*\d+\s*[条行项]))"
    r"|(?P<mean>平均值?|\baverage)|汇总|总和|\bsum)(?:[(（][^()（）]*[)）])?\s*[:：]?\s*(?P<figure>[共\d¥￥$€£-].*)?",
    re.IGNORECASE,
)
_HAS_A_WORD = re.compile("[计計总共]|平均|total|sum|average", re.IGNORECASE)  # far quicker to rule a cell out by
_SIGNER = re.compile(
    r"((制\s*表|填\s*表|填报|编制|审\s*核|复\s*核|审批|批准|经办|导出|打印)(人员?|单位|日期|时间)?|(单位|部门)负责人"
    r"|(prepared|reviewed|approved|checked|signed|exported|printed|generated) (by|on|at)|signature)"
    r"([(（].{2,4}[)）])?\s*([:：]|(?<=人|y)$)",
    re.IGNORECASE,
)
_SIGNER_BELOW_A_TOTAL = re.compile(
    r"(负责人|主管|会计|出纳|联系人|签[字名]|盖章|日期|date|name)\s*[:：]", re.IGNORECASE
)
_FOOTNOTE = re.compile(r"(备?注|说明|填表说明|(数据|资料)来源|notes?|source)\s*[:：]", re.IGNORECASE)


class Verdict(enum.Enum):
    DATA = enum.auto()
    TOTAL = enum.auto()
    FOOTER = enum.auto()  # no data if the table ends with it, or if it follows a total
    DOUBTFUL = enum.auto()  # called a total, but it does not add up, and looks like the other rows


class _Figure(NamedTuple):
    value: float
    rounding: float  # by how much the true value may differ
    is_a_count: bool


@dataclass
class _Sums:
    """The number of some rows, and the sum of each of their columns."""

    rows: int = 0
    by_column: dict[int, float] = field(default_factory=dict)

    def add(self, numbers: dict[int, float]) -> None:
        self.rows += 1
        for column, number in numbers.items():
            if math.isfinite(number):
                self.by_column[column] = self.by_column.get(column, 0) + number

    def copy(self) -> "_Sums":
        return _Sums(self.rows, dict(self.by_column))

    def less(self, other: "_Sums") -> "_Sums":
        sums = {column: total - other.by_column.get(column, 0) for column, total in self.by_column.items()}
        return _Sums(self.rows - other.rows, sums)

    def add_up_to(self, column: int, figure: _Figure, as_a_mean: bool) -> bool:
        total, tolerance = self.by_column.get(column, math.nan), figure.rounding * (self.rows + 1)
        return math.isclose(total, figure.value * (self.rows if as_a_mean else 1), abs_tol=tolerance)


class Totals:
    """Judges the rows of one table in their order. `used` are the positions of the columns that play a part.

    A row is a total if it has a word such as "Total" or 合计, and either adds up or is unlike the other rows.
    """

    def __init__(self, used: Collection[int], first_rows: list[list[str]]) -> None:
        self._used = used
        self._rows, self._filled, self._figures = 0, Counter[int](), Counter[int]()  # what the rows of data are like
        self._previous: list[str] = []
        self.start_again()
        for cells in first_rows:
            if cells and not _label_in(cells) and not _SIGNER.match(next(filter(None, cells))):
                self._describe(cells, _numbers_in(cells, cells))

    def start_again(self) -> None:
        """Begin the sums anew, as under a second header."""
        self.is_below_a_total = False  # with no data in between
        self._all, self._hidden = _Sums(), _Sums()  # SUM adds the hidden rows, and SUBTOTAL does not
        self._at_totals: dict[
            str, tuple[_Sums, _Sums]
        ] = {}  # as they were at the last total, and the last of each word

    def judge(self, cells: list[str], raw: list[str], is_hidden: bool) -> Verdict:
        """Say what a row is, given its trimmed cells and those with their values. A row of data joins the sums."""
        numbers, verdict = _numbers_in(cells, raw), Verdict.DATA
        if label := _label_in(cells):
            figures = {column: _figure(cells[column], number) for column, number in numbers.items()}
            verdict = self._judge_labelled(cells, figures, *label)
        if verdict is Verdict.DATA and self._is_a_footer(cells):
            verdict = Verdict.FOOTER
        if label and verdict is Verdict.TOTAL:
            self.is_below_a_total = True
            word = label[1]["plain"] or ""
            self._at_totals[word.casefold()[:2]] = self._at_totals["last"] = self._all.copy(), self._hidden.copy()
        elif verdict is Verdict.DATA:
            if self._rows < _ROWS_DESCRIBED:
                self._describe(cells, numbers)
            self._previous, self.is_below_a_total = cells, False
            self._all.add(numbers)
            if is_hidden:
                self._hidden.add(numbers)
        return verdict

    def _describe(self, cells: list[str], figures: Collection[int]) -> None:
        self._rows += 1
        for column, cell in enumerate(cells):
            if cell:
                self._filled[column] += 1
                self._figures[column] += column in figures

    def _judge_labelled(
        self, cells: list[str], figures: dict[int, _Figure], place: int, label: re.Match[str]
    ) -> Verdict:
        after = {column: figure for column, figure in figures.items() if column > place}
        others = [column for column, cell in enumerate(cells) if column != place and not _DASH.fullmatch(cell)]
        if any(column > place and column in self._used and column not in after for column in others):
            return Verdict.DATA  # it has an answer in words
        if label["figure"] and after:  # a question and its answer, such as "Sum 1,2,3" and "6"
            return Verdict.DATA
        # The name of a group, as in a cell that is merged down beside its subtotal, is not the row's own text.
        of_the_group = {column for column, cell in enumerate(self._previous[:place]) if cell == cells[column]}
        own = [column for column in others if column not in after and column not in of_the_group]
        adding_up = [column for column, figure in after.items() if self._adds_up(column, figure, label, bool(own))]
        if label["group"] or own:  # "East total" may be one, and "What is the total" is none
            is_counted = any(figure.is_a_count and self._counts(figure) for figure in after.values())
            has_nothing_to_ask = all(column >= len(cells) or not cells[column] for column in self._used)
            is_only_numbered = bool(label["plain"]) and not label["group"] and all(column in figures for column in own)
            is_total = (after and len(adding_up) == len(after)) or is_counted or (has_nothing_to_ask and not own)
            lacks_its_answer = any(column >= len(cells) or not cells[column] for column in self._used)
            is_total = is_total or (bool(label["plain"] and after) and lacks_its_answer and not own)
            is_total = is_total or (is_only_numbered and self._has_a_figure_among_words(after))
            return Verdict.TOTAL if is_total else Verdict.DATA
        if adding_up or self._is_unlike_the_others(cells, place, after, bool(label["plain"])):
            return Verdict.TOTAL
        if not label["plain"]:
            return Verdict.DATA
        if not after:
            return Verdict.DATA if others else Verdict.FOOTER
        return Verdict.TOTAL if any(map(self._counts, after.values())) else Verdict.DOUBTFUL

    def _stretches(self) -> list[_Sums]:
        """Return the sums of each run of rows that a total in this place may be of."""
        stretches = []
        for all_before, hidden_before in [(_Sums(), _Sums()), *self._at_totals.values()]:
            since = self._all.less(all_before)
            stretches += [since, since.less(self._hidden.less(hidden_before))]
        return [sums for sums in stretches if sums.rows]

    def _adds_up(self, column: int, figure: _Figure, label: re.Match[str], has_own_text: bool) -> bool:
        # That a number equals the one above it, or that zeros add up to zero, proves little.
        needs_proof = has_own_text or not label["plain"] or bool(label["group"])
        stretches = [sums for sums in self._stretches() if not needs_proof or (sums.rows > 1 and figure.value)]
        return any(sums.add_up_to(column, figure, bool(label["mean"])) for sums in stretches)

    def _counts(self, figure: _Figure) -> bool:
        return any(sums.rows == figure.value for sums in self._stretches())

    def _is_unlike_the_others(self, cells: list[str], place: int, after: Collection[int], is_plain: bool) -> bool:
        """Whether a row has a word among figures, a figure among words, or a gap in a column that others fill."""
        is_spelt_out = any(cells[column].isalpha() for column in after)  # as 贰拾伍元整
        if is_spelt_out or self._figures[place] > 0.8 * self._filled[place]:
            return True
        if (is_plain or self._all.rows) and self._has_a_figure_among_words(after):
            return True
        gaps = {column for column in (*self._used, *self._filled) if column >= len(cells) or not cells[column]}
        return gaps.issuperset(self._used) or any(self._filled[column] > 0.9 * self._rows for column in gaps)

    def _has_a_figure_among_words(self, columns: Collection[int]) -> bool:
        return any(self._figures[column] < 0.5 * self._filled[column] for column in columns)

    def _is_a_footer(self, cells: list[str]) -> bool:
        """Whether a row says who made the table and when, or is a footnote that stands alone in its row."""
        first = cells[0] or next(filter(None, cells))
        is_signed = _SIGNER.match(first) or (self.is_below_a_total and _SIGNER_BELOW_A_TOTAL.match(first))
        is_a_note = _FOOTNOTE.match(first)
        if not (is_signed or is_a_note):
            return False
        texts = [cell for cell in cells if cell]
        if is_a_note:
            return len(texts) == 1 and self._filled.total() > 1.5 * self._rows
        # Each text is a label, with or without its value, or the value of the label before it.
        is_bare = [text.endswith((":", "：")) or bool(_SIGNER.fullmatch(text)) for text in texts]
        for position, text in enumerate(texts):
            is_a_value = position > 0 and is_bare[position - 1]
            if text.endswith(("?", "？")) or not (is_bare[position] or is_a_value or re.match(r".{1,15}[:：]", text)):
                return False
        return True


def _label_in(cells: list[str]) -> tuple[int, re.Match[str]] | None:
    """Return the first cell that ends with a word for a total, and perhaps its figure, with the cell's position."""
    for place, cell in enumerate(cells):
        if len(cell) > _LONGEST_LABEL or not _HAS_A_WORD.search(cell):
            continue
        label = _LABEL.fullmatch(cell)
        if label and (not label["figure"] or _FIGURE.fullmatch(label["figure"])):
            return place, label
    return None


def _numbers_in(cells: list[str], raw: list[str]) -> dict[int, float]:
    """Return the number in each cell that holds a figure. It is NaN for one that we can't add, such as 3:30."""
    numbers = {}
    for column, cell in enumerate(cells):
        if not 0 < len(cell) <= _LONGEST_LABEL:
            continue
        stored = raw[column]
        if isinstance(stored, Shown) and type(stored.value) in (int, float):
            numbers[column] = stored.value
        elif found := _FIGURE.fullmatch(cell):
            try:
                numbers[column] = float((found["number"] or "").replace(",", "").replace(" ", ""))
            except ValueError:
                numbers[column] = math.nan
            if found["sign"]:
                numbers[column] *= -1
    return numbers


def _figure(cell: str, number: float) -> _Figure:
    decimals = re.search(r"\.(\d+)", cell)
    rounding = 0.5 * 10 ** -len(decimals[1]) if decimals and not cell.endswith("%") else 0
    found = _FIGURE.fullmatch(cell)
    return _Figure(number, rounding, bool(found and found["count"]))
