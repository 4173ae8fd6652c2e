"""Workbooks: which sheets are read, and what their cells show."""

import datetime
import io
import struct

import openpyxl
import pytest
import xlwt
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from ascend_recipes.base.console import UserError
from ascend_recipes.data.schemas.prompt_rows import PromptColumns
from tests.data.files.test_files import CLEAN, GRID, PAIRS, saved, workbook
from tests.data.files.test_tables import advised_flag, merged_workbook, old_workbook, values
from tests.helpers.support import chat, read

DAY = datetime.datetime(2031, 4, 5, 15, 4)


SHOWN = [
    (42, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (13800138000, "General", "13800138000"),
    (7, "000", "007"),
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (0.125, "0.0%", "12.5%"),
    (1234.5, '"¥"#,##0.00', "¥1,234.50"),
    (1234567, '#,##0,"K"', "1,235K"),
    (1234567, '0.0,,"M"', "1.2M"),
    (500, '[>=1000]0.0,"k";0', "500"),
    (-3, "0_);[Red]\\(0\\)", "(3)"),
    (-3, '0"元"', "-3元"),
    (1.5, "# ?/?", "1 1/2"),
    (True, "General", "TRUE"),
    (datetime.date(2031, 4, 5), "yyyy-mm-dd", "2031-04-05"),
    (datetime.date(2031, 4, 5), "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2031-04-05"),
    (datetime.date(2031, 4, 5), "yyyy/m/d;@", "2031/4/5"),
    (datetime.date(2031, 4, 5), "DD.MM.YY", "05.04.31"),
    (datetime.date(2031, 4, 5), "d-mmm-yy", "5-Apr-31"),
    (datetime.date(2031, 4, 5), 'yyyy"年"m"月"d"日"', "2031年4月5日"),
    (datetime.datetime(2031, 4, 5, 9, 7), "yyyy-mm-dd hh:mm", "2031-04-05 09:07"),
    (datetime.time(15, 4), "h:mm AM/PM", "3:04 PM"),
    (datetime.timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
    (1234567, '#,##0,"千元"', "1,235千元"),
    (30, '[>=60]"及格"0;"不及格"0', "不及格30"),
    (0, '0;-0;"零"', "零"),
    (0, '_ * #,##0.00_ ;_ * \\-#,##0.00_ ;_ * "-"??_ ;_ @_ ', "-"),
    ("text", '_ * #,##0.00_ ;_ * \\-#,##0.00_ ;_ * "-"??_ ;_ @_ ', "text"),
    ("A7", '0;0;0;"No. "@', "No. A7"),
    (1234567, "0.00E+00", "1.23E+06"),
    (9.99, "0.0E+0", "1.0E+1"),
    (12345, "##0.0E+0", "12.3E+3"),
    (0.375, "?/8", "3/8"),
    (-1234.5, '[>=1000]0.0,"k";0', "-1235"),
    (-0.004, "0.00", "0.00"),
    (-2, "General;-General;", "-2"),
    (0.5, "#,###.0#", ".5"),
    (13800138000, "000-0000-0000", "138-0013-8000"),
    (12345, '0\\.0,"万"', "1.2万"),
    (5, "[$-804]0.0", "5.0"),
    (5, "[$€-407]0.0", "€5.0"),
    (100105, "[DBNum1][$-804]General", "一十万〇一百〇五"),
    (1230.5, '[DBNum2][$-804]General"元"', "壹仟贰佰叁拾.伍元"),
    (DAY, '[DBNum1][$-804]yyyy"年"m"月"d"日"', "二〇三一年四月五日"),
    (DAY, '[$-804]aaaa 上午/下午h"时"mm"分"', "星期六 下午3时04分"),
    (datetime.timedelta(seconds=62.26), "mm:ss.0", "01:02.3"),
]


def with_answers(kind, cells):
    """A workbook whose answers are these values, each with its number format."""
    if kind == "xls":

        def add_answers(book):
            for number, (value, pattern) in enumerate(cells, 1):
                days = value / datetime.timedelta(days=1) if isinstance(value, datetime.timedelta) else value
                book.get_sheet(0).write(number, 1, days, xlwt.easyxf(num_format_str=pattern))

        return old_workbook(add_answers, faq=[GRID[0], *[["q"]] * len(cells)])

    def add_formats(sheet):
        for number, (_, pattern) in enumerate(cells, 2):
            sheet.cell(number, 2).number_format = pattern

    return changed([GRID[0], *(["q", value] for value, _ in cells)], add_formats)


def changed(rows, change):
    book, out = openpyxl.load_workbook(io.BytesIO(workbook(faq=rows))), io.BytesIO()
    change(book.active)
    book.save(out)
    return out.getvalue()


def with_hidden(kind, rows, hidden_rows=(), hidden_columns=()):
    """A workbook with hidden rows and columns, which count from 0."""

    def hide(sheet):
        for row in hidden_rows:
            sheet.row_dimensions[row + 1].hidden = True
        for column in hidden_columns:
            sheet.column_dimensions["ABCD"[column]].hidden = True

    def hide_in_old(book):
        for line in (*map(book.get_sheet(0).row, hidden_rows), *map(book.get_sheet(0).col, hidden_columns)):
            line.hidden = True

    return changed(rows, hide) if kind == "xlsx" else old_workbook(hide_in_old, faq=rows)


both_kinds = pytest.mark.parametrize("kind", ["xlsx", "xls"])


@both_kinds
def test_a_cell_is_the_text_that_excel_shows(kind, tmp_path):
    records, bad, notices = read(saved(tmp_path, f"a.{kind}", with_answers(kind, [cell[:2] for cell in SHOWN])))
    assert ([record["messages"][1]["content"] for record in records], bad, notices) == ([c[2] for c in SHOWN], [], [])


def test_built_in_formats_escapes_and_the_dates_of_a_mac(tmp_path):
    def change(sheet):
        sheet.parent.epoch = openpyxl.utils.datetime.MAC_EPOCH
        for cell, built_in in ((sheet["B2"], 31), (sheet["B3"], 44)):
            cell.number_format = "0"
            cell._style.numFmtId = built_in

    content = changed([GRID[0], ["q", 47943 - 1462], ["q", -5], ["q", "a_x000D_\nb"]], change)
    assert read(saved(tmp_path, "a.xlsx", content))[0] == [chat("q", a) for a in ("2031年4月5日", "$(5.00)", "a\nb")]


@both_kinds
def test_a_format_that_we_can_not_show_gives_the_plain_value_and_a_notice(kind, tmp_path):
    cells = [(0.375, "[>1]0.0"), (DAY.date(), '[$-411]ggge"年"'), (DAY, "[$-407]d. mmmm"), (5, "0kg"), (7, "[DBNum3]0")]
    records, _, (notice,) = read(saved(tmp_path, f"a.{kind}", with_answers(kind, cells)))
    assert records == [chat("q", text) for text in ("0.375", "2031-04-05", "2031-04-05 15:04:00", "5", "7")]
    assert "read 5 cells as the plain number or date, since we can't show the number format (B2, B3," in notice


@both_kinds
def test_what_a_format_hides_is_not_read(kind, tmp_path):
    content = with_answers(kind, [(5, ";;;"), ("secret", ";;;"), (0, "0;-0;"), (1, "0;-0;")])
    records, bad, (notice,) = read(saved(tmp_path, f"a.{kind}", content))
    assert (records, [entry.reason for entry in bad]) == ([chat("q", "1")], ["the answer is empty"] * 3)
    assert notice.endswith("read 3 cells as empty, since the number format shows nothing (B2, B3, B4).")


@both_kinds
def test_hidden_rows_are_left_out_and_counted(kind, tmp_path):
    rows = [GRID[0], ["a", 1], ["old", 20], ["b", 2], ["小计", 3], ["合计", 23]]
    records, bad, notices = read(saved(tmp_path, f"a.{kind}", with_hidden(kind, rows, hidden_rows=[2])))
    assert (records, bad) == ([chat("a", "1"), chat("b", "2")], [])
    assert "left out 1 hidden row (row 3). To have them read, unhide them" in notices[0]
    with pytest.raises(UserError, match=r"shows no row of data.* 4 hidden rows"):
        read(saved(tmp_path, f"a.{kind}", with_hidden(kind, GRID, hidden_rows=range(1, 5))))


@both_kinds
def test_a_hidden_column_is_read_only_if_it_is_named(kind, tmp_path):
    rows = [["question", "context", "answer"], ["q", "secret", "a"]]
    path = saved(tmp_path, f"a.{kind}", with_hidden(kind, rows, hidden_columns=[1]))
    records, _, (notice,) = read(path)
    assert (records, "left out 1 hidden column (context)" in notice) == ([chat("q", "a")], True)
    assert "secret" not in str(values(path, PromptColumns()))
    assert read(path, "--columns", "response=context")[0] == [chat("q", "secret")]
    with pytest.raises(UserError, match=r"no known columns but hidden ones: answer\. Unhide"):
        read(saved(tmp_path, f"a.{kind}", with_hidden(kind, rows, hidden_columns=[2])))


def test_a_hidden_rating_is_asked_about(tmp_path):
    rows = [["question", "answer", "rating"], ["q", "right", "good"], ["q", "wrong", "bad"]]
    path = saved(tmp_path, "a.xlsx", with_hidden("xlsx", rows, hidden_columns=[2]))
    with pytest.raises(UserError, match='hidden column "rating" may say which answers are bad') as refused:
        read(path)
    assert read(path, *advised_flag(str(refused.value))) == ([chat("q", "right"), chat("q", "wrong")], [], [])
    assert read(path, "--columns", "rating=rating")[0] == [chat("q", "right")]


@both_kinds
def test_struck_text_is_left_out_and_raised_text_stays_raised(kind, tmp_path):
    def change(sheet):
        sheet["B2"] = CellRichText("😀 in ", TextBlock(InlineFont(strike=True), "7"), TextBlock(InlineFont(), "3 days"))
        sheet["B3"] = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
        sheet["A4"].font = sheet["B5"].font = Font(strike=True)

    def change_old(book):
        sheet, struck = book.get_sheet(0), xlwt.easyxf("font: struck_out on")
        sheet._cell_overwrite_ok = True
        sheet.write_rich_text(1, 1, ["in ", ("7", struck.font), ("3 days", xlwt.Font())])
        sheet.write_rich_text(2, 1, ["10", ("6", xlwt.easyfont("escapement superscript"))])
        sheet.write(3, 0, "old", struck)
        sheet.write(4, 1, 5, struck)

    rows = [GRID[0], ["when"], ["many"], ["old", "a"], ["price", 5]]
    content = changed(rows, change) if kind == "xlsx" else old_workbook(change_old, faq=rows)
    records, bad, notices = read(saved(tmp_path, f"a.{kind}", content))
    assert (records, bad) == (
        [chat("when", "😀 in 3 days" if kind == "xlsx" else "in 3 days"), chat("many", "10^6")],
        [],
    )
    assert [notice.partition(": ")[2] for notice in notices] == [
        "left out the struck-through text of 1 cell (B2).",
        "left out 2 struck-through rows (row 4, row 5).",
    ]


def test_a_cell_that_is_merged_across_columns(tmp_path):
    rows = [
        ["id", "question", "summary", "answer"],
        ["Refunds"],
        [1, "q", "Not offered"],
        [2, "Both"],
        ["", "r", "", "a"],
    ]
    records, (bad,), notices = read(saved(tmp_path, "a.xlsx", merged_workbook(rows, "A2:D2", "C3:D3", "B4:D4")))
    assert (records, bad.line, bad.reason) == ([chat("q", "Not offered"), chat("r", "a")], 4, "the answer is empty")
    assert notices[0].endswith("left out 1 heading merged across the table (row 2).")


def test_columns_that_are_merged_in_every_row_only_lay_the_sheet_out(tmp_path):
    rows = [[question, None, answer] for question, answer in GRID]
    content = merged_workbook(rows, *(f"{a}{n}:{b}{n}" for a, b in ("AB", "CE") for n in range(1, len(PAIRS) + 2)))
    assert read(saved(tmp_path, "a.xlsx", content)) == (CLEAN, [], [])


def test_sheets_that_are_left_out_are_named(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook(faq=GRID, old=GRID, notes=[["Read me"]])))
    book["old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    records, _, notices = read(tmp_path / "a.xlsx")
    assert records == CLEAN
    assert "[old] is hidden" in notices[0]
    assert "[notes] has no known columns" in notices[1]


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook(faq=[GRID[0], ["q", "a"], ["r"], ["s", "b"]])))
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx")[0] == [chat("q", "a"), chat("r", "a"), chat("s", "b")]


def test_an_old_workbook_is_read_as_a_new_one_is(tmp_path):
    def hide_and_merge(book):
        book.get_sheet("old").visibility = 1
        book.get_sheet("two").write_merge(1, 2, 1, 1, "a")

    sheets = {"one": [[], ["FAQ"], *(["", *row] for row in GRID)], "old": GRID, "two": [GRID[0], ["q"], ["r"]]}
    records, bad, (notice, title) = read(saved(tmp_path, "a.xls", old_workbook(hide_and_merge, **sheets, empty=[])))
    assert (records, bad) == ([*CLEAN, chat("q", "a"), chat("r", "a")], [])
    assert "[old] is hidden" in notice
    assert title.endswith("left out 1 row above the header ([one] row 2).")


def with_stream_named(name):
    entry = "Workbook".encode("utf-16-le").ljust(64, b"\0")
    return old_workbook(faq=GRID).replace(entry, name.encode("utf-16-le").ljust(64, b"\0"))


def with_a_password():
    """An .xls file whose second record, which xlwt writes for the interface, is Excel's FILEPASS instead."""
    return old_workbook(faq=GRID).replace(struct.pack("<3H", 0xE1, 2, 0x4B0), struct.pack("<3H", 0x2F, 2, 1), 1)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.doc", with_stream_named("WordDocument"), "is an old-style Word document"),
        ("a.xlsx", with_stream_named("EncryptedPackage"), "is a password-protected Office file"),
        ("a.xls", with_a_password(), "is a password-protected Office file"),
        ("a.xls", old_workbook(faq=GRID)[:2_000], "damaged"),
        ("a.xls", old_workbook(faq=GRID).replace(b"\x09\x08\x10\x00", b"\x09\x08\xff\xff"), "damaged"),
    ],
    ids=["Word", "protected .xlsx", "protected .xls", "cut", "damaged"],
)
def test_another_office_file_is_named_for_what_it_is(name, content, said, tmp_path):
    with pytest.raises(UserError, match=f"{name} .*{said}"):
        read(saved(tmp_path, name, content))
