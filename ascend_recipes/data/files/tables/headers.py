"""Finding a table's header among its first rows, and the delimiter under which a text file has one."""

from collections import Counter

from ascend_recipes.data.files.tables import header_rows, picture_columns
from ascend_recipes.data.files.tables.header_rows import Header, are_names
from ascend_recipes.data.files.tables.marks import Marks
from ascend_recipes.data.files.tables.splitting import Line, filled, split
from ascend_recipes.data.files.wanted import Wanted

HEADER_WITHIN = 30  # rows; a title and notes may stand above it
DELIMITERS = ",\t;|，"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose commas belong to its texts


def find_delimiter(head: list[str], columns: Wanted, may_be_prose: bool) -> str | None:
    """Return the delimiter under which one of the first lines is a header, or None.

    Counting delimiters would fail on cells that hold prose.
    """
    scores, has_a_title = {}, False
    for delimiter in DELIMITERS:
        lines = list(split(head, delimiter))
        if header := find_header(lines, columns):
            names = header.names
            # A sentence may well begin "Text, ...", but hardly "question,answer".
            by_chance = _is_known_by_one_name(header) and not (delimiter == "\t" and names[1:])
            if not (may_be_prose and by_chance and not columns.named):
                width = max(len(cells) for number, cells, _ in lines if header.first <= number <= header.last)
                scores[delimiter] = (width > 1, -header.first, width)
        elif known_title(candidates := _candidates(lines, columns, None), columns, is_sheet=False):
            widths = {_width(one) for one in candidates} - {1}
            has_a_title |= delimiter != "，" or (len(widths) == 1 and min(widths) > 2)  # Chinese sentences hold it too
    if not scores:
        return None
    best = max(scores, key=lambda delimiter: scores[delimiter])
    if scores[best][0]:
        return best
    return None if has_a_title else _NO_DELIMITER


def find_header(head: list[Line], columns: Wanted, marks: Marks | None = None) -> Header | None:
    """Return the table's header, or None if no row has known column names. Only a sheet has `marks`."""
    if columns.takes_pictures:
        columns = columns.with_pictures_under(picture_columns.names(head, columns, marks or Marks()))
    candidates = _candidates(head, columns, marks)
    title = known_title(candidates, columns, is_sheet=marks is not None)
    known = (one for one in candidates if one is not title and columns.recognises(one.names))
    if not (header := next(known, None)):
        return None
    # A title such as "Text" or "对话" is a header of one column; the real one below it has more.
    if _width(header) == 1 and (second := next(known, None)) and _width(second) > 1:
        header = second
    # One such word, below a row that is as wide, is a cell of a table whose header is unknown.
    if not columns.named and _is_known_by_one_name(header) and sum(map(columns.is_part, header.names)) < 2:
        above = [_width(one) for one in candidates if one.first < header.first]
        if max(above, default=0) >= max(2, _width(header)):
            return None
    return header


def known_title(candidates: list[Header], columns: Wanted, is_sheet: bool) -> Header | None:
    """Return the first row with known names if it is only a title, such as 问题 above 编号, 客户留言 and 分类."""
    first = next((one for one in candidates if columns.recognises(one.names)), None)
    if not first or len(first.rows) > 1 or not _is_known_by_one_name(first):
        return None
    below = candidates[candidates.index(first) + 1 :]
    wider = [one for one in below if _width(one) > _width(first)]
    has_one_remark = len(wider) == 1 and _width(wider[0]) == _width(first) + 1
    if 2 * len(wider) <= len(below) or has_one_remark:
        return None
    if _width(first) > 1:  # it may as well be a header, with remarks beside its rows
        return first if wider[0] is below[0] and len(wider) > 1 and are_names(wider[0].names) else None
    # In CSV, the commas of a list of sentences widen its rows too, but not all alike.
    ((_, alike),) = Counter(len(one.names) for one in wider).most_common(1)
    is_regular = alike > 1 and alike >= 0.8 * len(below)
    return first if is_sheet or is_regular or are_names(wider[0].names) else None


def _candidates(head: list[Line], columns: Wanted, marks: Marks | None) -> list[Header]:
    return header_rows.candidates([line for line in head if not line[2]], columns, marks or Marks())


def _is_known_by_one_name(header: Header) -> bool:
    return any(header.columns.recognises([name]) for name in header.names)


def _width(header: Header) -> int:
    return len(filled(header.names))
