"""Tables: over-long cells, headers of several rows, titles, totals and unknown headers."""

import io
import random
import re
import shlex

import openpyxl
import pytest
import xlwt

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files import file_rows, tables
from ascend_recipes.data.files.rows import MAX_CHARACTERS, TOO_LONG
from ascend_recipes.data.files.tables import splitting
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.prompt_rows import PromptColumns
from ascend_recipes.data.schemas.question_rows import QuestionColumns
from ascend_recipes.data.schemas.shapes import proposals
from tests.data.files.test_files import CLEAN, GRID, PAIRS, saved, table, workbook
from tests.helpers.support import SHARED, chat, needs_shared, read


def old_workbook(change=lambda book: None, **sheets):
    book, out = xlwt.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.add_sheet(title)
        for number, row in enumerate(rows):
            for column, value in enumerate(row):
                sheet.write(number, column, value)
    change(book)
    book.save(out)
    return out.getvalue()


WRITERS = {"a.csv": table, "a.xlsx": lambda rows: workbook(faq=rows), "a.xls": lambda rows: old_workbook(faq=rows)}


def test_a_quoted_cell_of_very_many_lines_is_one_row_that_is_too_long(tmp_path):
    cell = "a line, of fifty characters, among very many more\n" * 120_000
    records, (bad,), _ = read(saved(tmp_path, "a.csv", table([GRID[0], ("q", cell), *PAIRS])))
    assert (records, bad.line, bad.reason, bad.detail) == (CLEAN, 2, TOO_LONG, "it ends on line 120002")


@pytest.mark.parametrize("delimiter", ",\t|")
@pytest.mark.parametrize(
    "row",
    [
        ("q", "x,y\n" * 99),
        ('say "x",\n' * 99, "a"),
        ("x" * 200 + "\ny", "a"),
        ("x" * 200, "a\nb"),
        ("x\n" * 99, "y\n" * 99),
        ("x\n" * 40, "y\n" * 40),
    ],
    ids=["last", "with quotes", "long first line", "before a short cell", "two", "two that fit alone"],
)
def test_any_row_that_is_too_long_costs_only_itself(row, delimiter, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_CHARACTERS", 100)
    text = table([row, ("next", "row")], delimiter, lineterminator="\n")
    long, following = tables.split(io.StringIO(text), delimiter)
    assert (long[0], long[2].reason) == (1, TOO_LONG)
    assert following == (text.count("\n"), ["next", "row"], None)


@pytest.mark.parametrize("last", ["q,a\n", 'q,"a"\n'])
def test_a_stray_quote_above_very_many_rows_costs_only_its_line(last, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_CHARACTERS", 100)
    stray, *others = tables.split(io.StringIO('q,"a\n' + "q,a\n" * 99 + last), ",")
    assert "quote is not closed" in stray[2].reason
    assert others == [(number, ["q", "a"], None) for number in range(2, 102)]


def test_a_quote_whose_end_is_too_far_to_find_stops_at_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "_LONGEST_CELL", 1_000)
    with pytest.raises(UserError, match=r"a\.csv:43 starts a quote that is not closed, or a cell of over 1,000 char"):
        read(saved(tmp_path, "a.csv", "question,answer\n" + "q,a\n" * 41 + 'q,"a\n' + "q,a\n" * 999))


def test_a_row_of_a_workbook_may_be_too_long(tmp_path):
    row = ["x" * 32_000] * (MAX_CHARACTERS // 32_000 + 1)
    records, (bad,), _ = read(saved(tmp_path, "a.xlsx", workbook(faq=[*GRID, row])))
    assert (records, bad.reason) == (CLEAN, TOO_LONG)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "total", [["合计"], ["总 计：", "共4条"], ["Total", 4], ["", "SUM", "¥1,200.50"], ["Grand total: 4 rows"]], ids=str
)
def test_a_total_under_a_table_is_left_out_with_a_notice(name, total, tmp_path):
    records, bad, notices = read(saved(tmp_path, name, WRITERS[name]([*GRID[:2], *GRID[3:], [], total])))
    assert (records, bad) == ([CLEAN[0], *CLEAN[2:]], [])
    assert f"{tmp_path / name}: left out 1 row of totals or signatures (row 6)." in notices


def test_each_of_two_joined_exports_may_have_totals(tmp_path):
    rows = [*GRID[:3], ["小计", 2], ["合计", 2], GRID[0], *GRID[3:], ["Total", 2]]
    records, bad, (notice,) = read(saved(tmp_path, "a.csv", table(rows)))
    assert (records, bad) == (CLEAN, [])
    assert notice.endswith("left out 3 rows of totals or signatures (row 5, row 6, row 10).")


@pytest.mark.parametrize(
    "pair",
    [("Total cost?", "42"), ("合计多少钱？", "42"), ("Sum 1,2,3", "6"), ("Summer", "7"), ("Total", "The sum of all")],
)
def test_a_last_question_that_starts_like_a_total_stays(pair, tmp_path):
    assert read(saved(tmp_path, "a.csv", table([*GRID, pair]))) == ([*CLEAN, chat(*pair)], [], [])


def test_a_row_like_a_total_stays_in_its_place_inside_a_table(tmp_path):
    assert read(saved(tmp_path, "a.csv", table([GRID[0], ("Sum", "6"), *PAIRS]))) == (
        [chat("Sum", "6"), *CLEAN],
        [],
        [],
    )


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("部门,甲,乙\n园艺,晒吗？,要，每天，朝南，补光，遮阴。\n园艺,何时？,春天。\n", "部门, 甲, 乙"),
        ("甲,乙\n晒吗？,要，每天，朝南\n何时？,春，夏，秋\n", "甲, 乙"),
        ("alpha,beta\nHow?,First, second, third\nWhy?,One, two, three\n", "alpha, beta"),
        ("alpha\tbeta\nHow\tone, two, three\nWhy\tfour, five, six\n", "alpha, beta"),
        ('alpha;beta\nHow?;"a, b\nc, d\ne, f\ng, h"\n', "alpha, beta"),
        ("Report, March\n\nid,alpha,beta\n1,x,y\n2,x,y,z,z\n", "id, alpha, beta"),
        ("Report,\nExported:,2031-04-05\nalpha,beta\nx,y\n", "alpha, beta"),
        (",alpha,beta\n0,x,y\n1,x,y\n", "alpha, beta"),
        ("Survey\nWho are you?,What do you need?\nAnn,Help\n", "Who are you?, What do you need?"),
        ("句子\n今天，很好。\n明天，不好。\n", "句子"),
        ("sentence\nGood\nWell, well!\nBad\n", "sentence"),
    ],
)
def test_an_unknown_header_is_shown_and_never_a_row_in_its_place(content, header, tmp_path, monkeypatch):
    monkeypatch.setattr(proposals, "likely_flag", lambda names: f"a flag for {', '.join(names)}")
    with pytest.raises(UserError) as refused:
        read(saved(tmp_path, "a.csv", content))
    assert f"seems to be: {header}. " in str(refused.value)
    assert str(refused.value).endswith(f"Perhaps: a flag for {header}")


def test_a_row_with_remarks_is_not_taken_for_a_sheets_unknown_header(tmp_path):
    rows = [["Report"], ["alpha", "beta"], ["x", "y", "checked", "twice"], ["x", "y"]]
    with pytest.raises(UserError, match=r"seems to be: alpha, beta\."):
        read(saved(tmp_path, "a.xlsx", workbook(faq=rows)))


@needs_shared
def test_the_header_of_the_collected_table_is_found():
    head = (SHARED / "dialects/ask-answer-header.csv").read_text(encoding="utf-8").split("\n")
    error = tables.unknown_header("it", tables.widest_split(head), Columns())
    assert "seems to be: department, title, ask, answer." in str(error)


def merged_workbook(rows, *merges):
    book, out = openpyxl.load_workbook(io.BytesIO(workbook(faq=rows))), io.BytesIO()
    for merge in merges:
        book.active.merge_cells(merge)
    book.save(out)
    return out.getvalue()


def values(path, columns):
    """The cells of each row of data, by their names."""
    return [row.value for row in file_rows.read(path, columns, None, print)]


def advised_flag(message):
    return shlex.split(re.findall(r"--columns [^ ]+", message)[-1])


# A header's rows, its merged cells, and the names that it gives.
HEADERS = {
    "a group at the end": (
        [["问题", "答案", "客户", ""], ["", "", "姓名", "电话"]],
        ["A1:A2", "B1:B2", "C1:D1"],
        ["问题", "答案", "姓名", "电话"],
    ),
    "the known names below": (
        [["编号", "对话", "", "金额"], ["", "问题", "答案", "(元)"]],
        ["A1:A2", "B1:C1"],
        ["编号", "问题", "答案", "金额"],
    ),
    "only groups": (
        [["对话", "", "客户", ""], ["问题", "答案", "姓名", "电话"]],
        ["A1:B1", "C1:D1"],
        ["问题", "答案", "姓名", "电话"],
    ),
    "three rows under a title": (
        [["Review"], ["question", "answer", "Checks"], ["", "", "First", "", "Second"], ["", "", *["by", "on"] * 2]],
        ["A1:F1", "A2:A4", "B2:B4", "C2:F2", "C3:D3", "E3:F3"],
        ["question", "answer", "Checks First by", "Checks First on", "Checks Second by", "Checks Second on"],
    ),
    "years": (
        [["question", "answer", "Asked", ""], ["", "", "2030", "2031"]],
        ["A1:A2", "B1:B2", "C1:D1"],
        ["question", "answer", "2030", "2031"],
    ),
    "written in each cell": (
        [["问题", "答案", "客户", "客户"], ["问题", "答案", "姓名", "电话"]],
        [],
        ["问题", "答案", "姓名", "电话"],
    ),
}


@pytest.mark.parametrize("columns", [Columns, PromptColumns, QuestionColumns])
@pytest.mark.parametrize("kind", ["csv", "xlsx", "xls"])
@pytest.mark.parametrize("case", HEADERS)
def test_a_header_of_several_rows_names_each_column_and_is_no_data(case, kind, columns, tmp_path):
    header, merges, names = HEADERS[case]
    data = [[f"{column}{row}" for column in "abcdef"[: len(names)]] for row in range(2)]
    rows = [*header, data[0], *header[-2:], data[1]] if len(header) == 2 and kind == "csv" else [*header, *data]

    def merge(book):
        for left, top, right, bottom in map(openpyxl.utils.range_boundaries, merges):
            book.get_sheet(0).merged_ranges.append((top - 1, bottom - 1, left - 1, right - 1))

    if kind == "csv":
        content = table(rows)
    else:
        content = merged_workbook(rows, *merges) if kind == "xlsx" else old_workbook(merge, faq=rows)
    found = values(saved(tmp_path, f"a.{kind}", content), columns())
    assert found == [dict(zip(names, row, strict=True)) for row in data]


def test_a_pair_under_a_header_of_two_rows(tmp_path):
    rows = [["问题", "回答", ""], ["", "好回答", "差回答"], ["几点开门？", "九点。", "不知道。"]]
    expected = read(saved(tmp_path, "plain.csv", table([["问题", *rows[1][1:]], rows[2]])), "--preferences")
    assert read(saved(tmp_path, "a.csv", table(rows)), "--preferences") == expected
    assert read(saved(tmp_path, "a.xlsx", merged_workbook(rows, "A1:A2", "B1:C1")), "--preferences") == expected


@pytest.mark.parametrize("name", WRITERS)
def test_an_answer_with_several_columns_under_it_is_asked_about(name, tmp_path):
    path = saved(tmp_path, name, WRITERS[name]([["问题", "答案", ""], ["", "旧", "新"], ["几点？", "八点", "九点"]]))
    with pytest.raises(UserError, match="seems to be: 问题, 旧, 新"):
        read(path)
    assert read(path, "--columns", "response=新")[0] == [chat("几点？", "九点")]


@pytest.mark.parametrize("first", [["hi", "hello", "checked"], ["hi", "answer"], ["text", "date"], ["米", "m"]])
def test_a_first_row_of_short_words_is_data(first, tmp_path):
    content = merged_workbook([[*GRID[0], "", "A remark"], first, *PAIRS], "D1:D3")
    assert read(saved(tmp_path, "a.xlsx", content))[0] == [chat(*first[:2]), *CLEAN]


@pytest.mark.parametrize(
    "row",
    [
        ["必填，不超过100字", "必填", "选填"],
        ["(what was asked)", "(what to say)", "(kg)"],
        ["请填写用户的问题", "请填写标准答案"],
        ["", "", "元"],
        ["", "", "$"],
        ["string", "string", "int"],
        ["问题", "答案", "金额"],
    ],
    ids=str,
)
def test_a_row_that_explains_the_header_is_no_data(row, tmp_path):
    records, bad, (notice,) = read(saved(tmp_path, "a.csv", table([[*GRID[0], "amount"], row, *PAIRS])))
    assert (records, bad) == (CLEAN, [])
    assert notice.endswith("left out 1 row that explains the header (row 2).")


TITLED = [["问题"], ["编号", "客户留言", "分类"], [1, "怎么退款？", "售后"], [2, "几点开门？", "门店"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(TITLED)),
        ("a.csv", table([["问题", "", ""], [], *TITLED[1:]], ";")),
        ("a.csv", table([["问题", "三月"], *TITLED[1:]])),
        ("a.tsv", table(TITLED, "\t")),
        ("a.csv", table(TITLED, "，")),
        ("a.xlsx", merged_workbook(TITLED, "A1:C1")),
        ("a.xls", old_workbook(faq=TITLED)),
    ],
    ids=["plain", "padded", "with a month", "tabs", "Chinese commas", "merged", "old"],
)
def test_a_title_is_not_taken_for_the_header(name, content, tmp_path):
    path = saved(tmp_path, name, content)
    with pytest.raises(UserError, match=r"taken for a title.* seems to be: 编号, 客户留言, 分类") as refused:
        values(path, QuestionColumns())
    assert advised_flag(str(refused.value)) == ["--columns", "prompt=客户留言"]
    assert [row["客户留言"] for row in values(path, PromptColumns({"prompt": "客户留言"}))] == [
        "怎么退款？",
        "几点开门？",
    ]
    assert read(path, "--columns", "prompt=客户留言,response=分类")[2][0].endswith(
        "left out 1 row above the header (row 1)."
    )


def test_a_title_above_rows_with_no_header_is_refused(tmp_path):
    for name, write in WRITERS.items():
        with pytest.raises(UserError, match="taken for a title"):
            values(saved(tmp_path, name, write([TITLED[0], *TITLED[2:]])), QuestionColumns())


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello, how are you?", "Fine", "One, two,three; four"],
        ["Well, is it?", "Yes, yes, yes", "No, no, no, no"],
        ["你好，在吗", "退款，怎么弄"],
    ],
    ids=str,
)
def test_the_commas_in_a_file_of_one_column_belong_to_its_texts(texts, tmp_path):
    path = saved(tmp_path, "a.csv", "\n".join(["question", *texts, '"Quoted, with ""quotes"""']))
    assert values(path, QuestionColumns()) == [{"question": text} for text in [*texts, 'Quoted, with "quotes"']]


SUMS = [["1+1", "2"], ["2+3", "5"], ["4+4", "8"], ["9+1", "10"]]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "rows",
    [
        [*SUMS[:2], ["小计", 7], *SUMS[2:], ["小计", 18], ["合计", 25], ["负责人：张三", "审核：李四"]],
        [*SUMS[:2], ["East Total", 7], *SUMS[2:], ["西区 汇总", 18], ["Sum", 25], ["Prepared by:", "Ann"]],
        [*SUMS[:2], ["小计", "2条"], ["制表人", "张三"], *SUMS[2:], ["Average", 6.25], ["注：金额含税"]],
        [*SUMS[:2], ["Subtotal"], *SUMS[2:], ["共 4 条记录"], ["合计（元）", "贰拾伍元整"], ["导出时间：2031-04-05"]],
    ],
    ids=["Chinese", "by group", "counted", "bare"],
)
def test_totals_and_signatures_anywhere_are_left_out_with_one_notice(rows, name, tmp_path):
    records, bad, (notice,) = read(saved(tmp_path, name, WRITERS[name]([GRID[0], *rows])))
    assert (records, bad) == ([chat(*pair) for pair in SUMS], [])
    assert "left out 4 rows of totals or signatures (row 4, " in notice


@pytest.mark.parametrize(
    "pair",
    [
        ("Sum", "6"),
        ("汇总", "3"),
        ("What is the total", "3"),
        ("12.50", "合计"),
        ("审核：通过", "1"),
        ("负责人：", "张三"),
    ],
)
def test_a_row_that_neither_adds_up_nor_stands_out_is_data(pair, tmp_path):
    assert read(saved(tmp_path, "a.csv", table([GRID[0], *SUMS, pair]))) == ([chat(*p) for p in [*SUMS, pair]], [], [])


def test_a_ledgers_monthly_and_running_totals_are_left_out(tmp_path):
    rows = [["q", "a", "sum"], ["纸", "办公", 100], ["车", "交通", 50], ["本月合计", "", 150], ["笔", "办公", 20]]
    path = saved(tmp_path, "a.csv", table([*rows, ["本月合计", "", 20], ["本年累计", "", 170]]))
    assert read(path)[:2] == ([chat("纸", "办公"), chat("车", "交通"), chat("笔", "办公")], [])


@pytest.mark.parametrize(
    "row", [("问题（必填）", "答案（必填）"), ("填写用户的问题，必填", "填写标准回答，不超过500字")]
)
def test_a_templates_row_of_instructions_is_no_data(row, tmp_path):
    assert read(saved(tmp_path, "a.csv", table([GRID[0], row, *PAIRS])))[:2] == (CLEAN, [])


def test_a_total_may_have_a_number_of_its_own(tmp_path):
    rows = [["no", *GRID[0]], *([number, *pair] for number, pair in enumerate([*PAIRS, ("合计", 4)], 1))]
    assert read(saved(tmp_path, "a.csv", table(rows)))[:2] == (CLEAN, [])


@pytest.mark.parametrize("place", [0, 4])
def test_a_total_that_does_not_add_up_is_asked_about(place, tmp_path):
    rows = [*SUMS[:place], ["合计", "99"], *SUMS[place:]]
    with pytest.raises(UserError, match=rf'a.csv:{place + 2} reads like a total .* add a last column "note"'):
        read(saved(tmp_path, "a.csv", table([GRID[0], *rows])))
    noted = [[*row, "data"] if row[0] == "合计" else row for row in rows]
    assert read(saved(tmp_path, "a.csv", table([[*GRID[0], "note"], *noted])))[0] == [chat(*row) for row in rows]


@pytest.mark.parametrize("seed", range(20))
def test_a_random_report_gives_just_its_rows(seed, tmp_path):
    rng = random.Random(seed)
    name, number_format = rng.choice(list(WRITERS)), rng.choice(["{:.2f}", "{:,.2f}", "¥{:,.1f}", "{:.0f}元"])
    has_cents = "元" not in number_format
    rows, pairs, total = [["region", "question", "answer"]], [], 0
    for region in ("East", "West", "North")[: rng.randint(1, 3)]:
        amounts = [rng.randint(1, 9999) + (rng.random() if has_cents else 0) for _ in range(rng.randint(2, 20))]
        group = [(rng.choice(["Rent", "Sum insured", "总计划"]), number_format.format(amount)) for amount in amounts]
        label = rng.choice([[region, "小计"], ["", "Sum"], ["", f"{region} Total"], ["Subtotal", ""]])
        rows += [*([region, *pair] for pair in group), [*label, number_format.format(sum(amounts))]]
        pairs, total = pairs + group, total + sum(amounts)
    rows += [["", "总计", number_format.format(total)], [], ["制表人：", "张三", "日期：2031年4月5日"]]
    assert read(saved(tmp_path, name, WRITERS[name](rows)))[:2] == ([chat(*pair) for pair in pairs], [])
