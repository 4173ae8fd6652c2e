"""PDF files, as the text that is trained."""

import ctypes
import random
import re

import pypdfium2.raw as pdfium
import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files import file_rows
from ascend_recipes.data.files.documents.pdf import document, fonts
from ascend_recipes.data.files.documents.pdf.drawing import Box, Glyph, TextStyle
from tests.data.files import pdfs
from tests.data.files.pdfs import box, drawn, pdf, table
from tests.helpers import support

TABLE = "| Plan | Days |\n| --- | --- |\n| Basic | 007 |"
RULE = "Hotels are paid up to 500 yuan."


@pytest.fixture(scope="module", autouse=True)
def without_system_fonts():
    """Start pdfium with no folder of fonts, as in a bare container, so that no test depends on this machine's."""

    def restart(**settings):
        pdfium.FPDF_DestroyLibrary()
        pdfium.FPDF_InitLibraryWithConfig(pdfium.FPDF_LIBRARY_CONFIG(version=2, **settings))

    no_folders = (ctypes.POINTER(ctypes.c_char) * 1)()
    restart(m_pUserFontPaths=no_folders)
    yield
    restart()


def blocks(path):
    records, rejected, _ = support.read(path)
    assert not rejected
    return "".join(record["text"] for record in records).strip().split("\n\n")


def read(folder, *pages, **options):
    """Return the text of a file with these pages, and its notices."""
    notices = []
    found = file_rows.document(pdf(folder / "a.pdf", *pages, **options), None, notices.append)
    return "".join(page.markdown for page in found).strip(), " ".join(notices)


def rows_of(text):
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.split("\n") if re.match(r"\| (?!---)", line)
    ]


def test_a_pdf_keeps_its_structure_and_loses_its_margins(tmp_path):
    def page(number, *parts):
        return drawn("Company handbook", 50, 30) + "".join(parts) + drawn(f"- {number} -", 290, 770)

    chinese = "客户在收到商品之后的七天之内都可以申请退货而且不需要说明任何理由"
    ruled = [box(50 + 100 * column, 300 + 20 * row, 100, 20) for row in (0, 1) for column in (0, 1)]
    cells = [("Plan", 0, 0), ("Days", 1, 0), ("Basic", 0, 1), ("007", 1, 1)]
    first = [drawn("Returns", 50, 120, 18), drawn("Returns", 50.3, 120, 18)]
    first += [drawn(chinese[:22], 50, 150), drawn(chinese[22:] + "。", 50, 163)]
    first += [drawn("• unopened", 50, 200), drawn("• with a receipt", 50, 213), *ruled]
    first += [drawn(cell, 55 + 100 * column, 314 + 20 * row) for cell, column, row in cells]
    first += [
        drawn("A refund is paid to the card that the cus-", 50, 680),
        drawn("tomer has used, and it takes", 50, 693),
    ]
    second = [drawn("six days.", 50, 120), *(drawn(cell, 55 + 100 * x, 214 + 14 * y) for cell, x, y in cells)]
    path = pdf(tmp_path / "a.pdf", page(1, *first), page(2, *second), pdfs.PICTURE)
    refund = "A refund is paid to the card that the customer has used, and it takes six days."
    assert blocks(path) == ["# Returns", chinese + "。", "- unopened", "- with a receipt", TABLE, refund, TABLE]
    pictures = "1 picture (page 3); 1 page with no text to read (page 3)"
    headers = '2 lines of running headers or footers, such as "Company handbook"'
    assert support.read(path)[2] == [f"Left out of {path}: {pictures}; {headers}."]


@pytest.mark.parametrize(
    ("page", "trailer", "words"),
    [(pdfs.PICTURE, "", "is a scan"), (drawn("a", 9, 99), pdfs.LOCKED, "is an encrypted PDF")],
)
def test_what_has_no_text_is_named(page, trailer, words, tmp_path):
    with pytest.raises(UserError, match=words):
        support.read(pdf(tmp_path / "a.pdf", page, trailer=trailer))


@pytest.mark.parametrize(
    "mark",
    [
        drawn("机密资料", 100, 320, 40, angle=30),
        drawn("Li Ming 2024", 100, 500, angle=-15),
        drawn("DRAFT", 100, 500, 60, state="0.85 g"),
        drawn("Li Ming 2024", 100, 500, state="/Sheer gs"),
        "q /Sheer gs /Group Do Q\n",
        drawn("WWW", 50, 330, 90, state="1 0 0 rg"),
        f"/Artifact << /Type /Pagination /Subtype /Watermark >> BDC {drawn('Internal', 100, 500)} EMC\n",
    ],
)
def test_a_watermark_is_counted_and_not_read(mark, tmp_path):
    text, notice = read(tmp_path, mark + drawn(RULE, 50, 300), group=drawn("Li Ming 2024", 100, 500))
    assert text == RULE
    assert "watermark" in notice


@pytest.mark.parametrize("words", ["Floor price 610", "内部底价"])
@pytest.mark.parametrize("top", [300, 400])  # in the place of the text that is seen, and elsewhere
@pytest.mark.parametrize(
    "hide",
    [
        lambda words, top: drawn(words, 50, top, state="3 Tr"),
        lambda words, top: drawn(words, 50, top, state="1 g"),
        lambda words, top: drawn(words, 700, top),
        lambda words, top: drawn(words, 50, top, size=0.5),
        lambda words, top: f"{drawn(words, 50, top)} q 1 g {box(40, top - 15, 200, 25, 'f')} Q\n",
    ],
)
def test_what_nobody_sees_is_not_read(hide, top, words, tmp_path):
    assert read(tmp_path, hide(words, top) + drawn(RULE, 50, 300)) == (RULE, "")


@pytest.mark.parametrize("words", ["Floor price 610", "内部底价"])
@pytest.mark.parametrize(
    ("around", "is_seen"),
    [
        (f"q {box(0, 0, 10, 10, 'W n')} {{}} Q", False),
        (f"q {box(40, 380, 200, 30, 'W n')} {{}} Q", True),
        ("/OC /Layer BDC {} EMC", False),
        ("/OC /Shown BDC {} EMC", True),
    ],
)
@pytest.mark.parametrize("is_in_a_group", [False, True])
def test_clipped_text_and_a_hidden_layer_are_not_read(is_in_a_group, around, is_seen, words, tmp_path):
    line = drawn(words, 50, 400)
    page = drawn(RULE, 50, 300) + around.format("/Group Do" if is_in_a_group else line)
    assert read(tmp_path, page, page, group=line)[0].split("\n\n") == ([RULE, words] if is_seen else [RULE]) * 2


@pytest.mark.parametrize(("entries", "expected"), [("/OC 4 0 R", RULE), ("", f"{RULE}\n\nOld price")])
def test_a_group_that_is_a_hidden_layer_is_not_read(entries, expected, tmp_path):
    group = drawn("Old price", 50, 400, state="/F5 10 Tf")
    assert read(tmp_path, drawn(RULE, 50, 300) + "/Group Do", group=group, group_entries=entries)[0] == expected


@pytest.mark.parametrize(("angle", "across", "up"), [(0, 10, 0), (90, 0, 10)])
def test_chinese_is_read_letter_by_letter_though_no_font_paints_it(angle, across, up, tmp_path):
    words = "谢谢一一核对。"
    letters = [drawn(letter, 50 + across * n, 300 - up * n, angle=angle) for n, letter in enumerate(words)]
    assert read(tmp_path, "".join(letters)) == (words, "")


def test_white_on_black_is_read(tmp_path):
    assert read(tmp_path, box(40, 285, 200, 25, "f") + drawn(RULE, 50, 300, state="1 g"))[0] == RULE


@pytest.mark.parametrize("state", ["3 Tr", ""])
def test_the_text_that_ocr_has_added_to_a_scan_is_read(state, tmp_path):
    scan = f"q 600 0 0 800 0 0 cm BI /W 600 /H 1 /BPC 8 /CS /G ID {'!~' * 300} EI Q\n"
    text, notice = read(tmp_path, drawn(RULE, 50, 300, state=state) + scan)
    assert (text, "OCR" in notice) == (RULE, True)


def test_struck_out_and_unnamed_letters_are_counted(tmp_path):
    price = drawn("Now", 50, 300) + drawn("300", 75, 300) + "75 503 m 92 503 l S\n" + drawn("450 yuan", 92, 300)
    unnamed = (
        drawn("from 5", 50, 400) + drawn("aa", 82, 400, state="/F3 10 Tf") + drawn("m", 100, 400, state="/F4 10 Tf")
    )
    text, notice = read(tmp_path, price + drawn(RULE, 50, 350) + unnamed)
    assert text.split("\n\n") == ["Now 450 yuan", RULE, "from 5 [?] µ"]
    assert "2 letters whose font hides their meaning (page 1); 3 struck-out letters (page 1)" in notice


def test_a_forms_values_stand_after_their_labels_and_comments_are_counted(tmp_path):
    field = "<< /Subtype /Widget /FT /Tx /T ({0}) /V ({0}) /F {1} /Rect [100 {2} 200 {3}] >>"
    notes = [field.format("Li Ming", 4, 496, 510), field.format("Secret", 2, 396, 410)]
    notes.append("<< /Subtype /Text /Contents (Check this) /Rect [300 300 320 320] >>")
    text, notice = read(tmp_path, drawn("Name:", 50, 300) + drawn(RULE, 50, 350), annotations=notes)
    assert text == f"Name: Li Ming\n\n{RULE}"
    assert "1 comment or stamp (page 1)" in notice


@pytest.mark.parametrize(
    ("base", "small", "rise", "after", "expected"),
    [
        ("10", "4", 4, " cycles", "10^4 cycles"),
        ("10", "-12", 4, "", "10^-12"),
        ("10", "n+1", 4, "", "10^(n+1)"),
        ("10", "2", 4, "5", "10^(2)5"),
        ("CO", "2", -2, " gas", "CO₂ gas"),
        ("1", "st", 4, " May", "1st May"),
    ],
)
def test_what_is_raised_or_lowered_stays_apart(base, small, rise, after, expected, tmp_path):
    line = f"BT /F1 10 Tf 50 500 Td ({base}) Tj /F1 6 Tf {rise} Ts ({small}) Tj /F1 10 Tf 0 Ts ({after}) Tj ET"
    assert read(tmp_path, line)[0] == expected


def test_no_line_of_the_body_is_taken_for_a_header(tmp_path):
    rng = random.Random(0)
    for _ in range(6):
        pitch, step = rng.choice([60, 75]), rng.choice([1, 37])
        tops = [*range(50, 100, 13), *range(110, 700, pitch), *range(715, 760, 13)]
        lines = [
            [f"Part A{1000 + step * page + line} costs {line} yuan." for line in range(len(tops))] for page in range(3)
        ]
        pages = [
            drawn(f"Price list | {page + 11}", 50, 20)
            + "".join(drawn(line, 50, top) for line, top in zip(lines[page], tops, strict=True))
            + drawn(str(page + 11), 300, 785)
            for page in range(3)
        ]
        assert read(tmp_path, *pages)[0].split() == " ".join(line for page in lines for line in page).split()


@pytest.mark.parametrize("turn", ["0 1 -1 0 800 0", "0 -1 1 0 -200 800", "-1 0 0 -1 600 800"])
def test_a_sideways_page_is_read_as_if_it_were_turned(turn, tmp_path):
    content = drawn(RULE, 50, 280) + table([["Plan", "Days"], ["Basic", "007"]], 300)
    assert read(tmp_path, f"{turn} cm {content}") == (f"{RULE}\n\n{TABLE}", "")


def test_a_turned_heading_is_read_in_its_cell(tmp_path):
    content = table([["Plan", ""], ["Basic", "007"]], height=40) + drawn("Days", 180, 135, angle=90)
    assert read(tmp_path, content)[0] == TABLE


def test_a_merged_cell_stands_in_each_place_that_it_spans(tmp_path):
    rows = [["Grade", "Hotel", "<"], ["^", "Beijing", "Wuhan"], ["Staff", "350", "<"], ["^", "400", "300"]]
    expected = [["Grade", "Hotel / Beijing", "Hotel / Wuhan"], ["Staff", "350", "350"], ["Staff", "400", "300"]]
    assert rows_of(read(tmp_path, table(rows))[0]) == expected


@pytest.mark.parametrize(
    ("cell", "width", "expected"),
    [
        ("70011122\n233", 58, "70011122233"),
        ("1,200,30\n0.50", 55, "1,200,300.50"),
        ("2024-03-\n05", 58, "2024-03-05"),
        ("100\n200", 100, "100; 200"),
        ("13800138000\n13900139000", 75, "13800138000; 13900139000"),
        ("-\n12,345.00", 55, "-12,345.00"),
        ("6222 0212\n3456 7890", 60, "6222 0212 3456 7890"),
        ("12000\nyuan", 42, "12000 yuan"),
    ],
)
def test_a_number_that_wraps_stays_whole_and_two_stay_two(cell, width, expected, tmp_path):
    text, _ = read(tmp_path, table([["Team", "Code"], ["Shop", cell]], width=width, height=32))
    assert rows_of(text)[1] == ["Shop", expected]


HEADER = ["Name", "Desk", "Phone"]


@pytest.mark.parametrize(
    ("second_page", "expected"),
    [
        ([["Wu", "9", "55"]], [["Li", "7", "70011122"], HEADER, ["Wu", "9", "55"]]),
        ([HEADER, ["Wu", "9", "55"]], [["Li", "7", "70011122"], HEADER, ["Wu", "9", "55"]]),
        ([["", "", "233"], ["Wu", "9", "55"]], [["Li", "7", "70011122233"], HEADER, ["Wu", "9", "55"]]),
        ([["", "", "233"]], [["Li", "7", "70011122233"]]),
        ([["", "8", "44"], ["^", "9", "55"]], [["Li", "7", "70011122"], HEADER, ["Li", "8", "44"], ["Li", "9", "55"]]),
        (
            [["Town", "Days", "Fee"], ["Wuxi", "2", "8"]],
            [["Li", "7", "70011122"], ["Town", "Days", "Fee"], ["Wuxi", "2", "8"]],
        ),
    ],
)
def test_a_table_goes_on_over_pages(second_page, expected, tmp_path):
    pages = table([HEADER, ["Li", "7", "70011122"]], 700, width=58), table(second_page, 60, width=58)
    assert rows_of(read(tmp_path, *pages)[0]) == [HEADER, *expected]


def test_a_header_alone_at_the_foot_of_a_page_heads_the_rows_on_the_next(tmp_path):
    text, _ = read(tmp_path, table([HEADER], 720), table([["Li", "7", "11"], ["Wu", "9", "55"]], 60))
    assert rows_of(text)[-3:] == [HEADER, ["Li", "7", "11"], ["Wu", "9", "55"]]


def test_a_table_without_lines_goes_on_too_however_it_is_drawn(tmp_path):
    def by_columns(rows):
        return "".join(drawn(row[x], 50 + 120 * x, 300 + 14 * y) for x in (0, 1) for y, row in enumerate(rows))

    first = drawn("Part", 50, 286) + drawn("Price", 170, 286) + by_columns([["Bolt", "10"], ["Nut", "20"]])
    text, _ = read(tmp_path, first, by_columns([["Pin", "30"], ["Cap", "40"]]))
    header = ["Part", "Price"]
    assert rows_of(text) == [header, ["Bolt", "10"], ["Nut", "20"], header, ["Pin", "30"], ["Cap", "40"]]


def test_rows_with_no_lines_between_them_stay_apart(tmp_path):
    text, _ = read(tmp_path, table([["Part", "Price"], ["Bolt\nNut\nPin", "10\n20\n30"]], height=44))
    assert rows_of(text)[1:] == [["Bolt", "10"], ["Nut", "20"], ["Pin", "30"]]


def test_lines_are_read_from_the_top_whenever_they_are_drawn(tmp_path):
    late = (
        drawn("Second, pay.", 50, 350)
        + drawn("First,", 50, 300)
        + drawn("Last, go.", 50, 400)
        + drawn("order.", 76, 300)
    )
    assert read(tmp_path, late)[0] == "First, order.\n\nSecond, pay.\n\nLast, go."


@pytest.mark.parametrize("has_bookmarks", [True, False])
def test_headings_are_the_sections_and_neither_the_contents_nor_a_rule(has_bookmarks, tmp_path):
    contents = (
        drawn("目录", 50, 100, 24)
        + drawn("一、编程规约" + "." * 20 + "2", 50, 150)
        + drawn("（一）命名" + "." * 20 + "2", 50, 170)
    )
    body = drawn("一、编程规约", 50, 100, 16) + drawn("（一）命名", 50, 140, 13 if not has_bookmarks else 9)
    for number, rule in enumerate(["命名不得使用拼音。", "常量全部大写", "包名统一使用小写。"]):
        body += drawn(f"{number + 1}.【强制】{rule}", 50, 200 + 60 * number, 11)
        body += drawn("说明：正确的拼写和语法可以让阅读者易于理解，避免歧义。", 50, 225 + 60 * number, 9)
    bookmarks = [("目录", 1, []), ("编程规约", 2, [("(一) 命名", 2, []), ("_Toc123", 2, [])])]
    text, _ = read(tmp_path, contents, body, bookmarks=bookmarks if has_bookmarks else ())
    assert re.findall("(?m)^#.*", text) == ["# 一、编程规约", "## （一）命名"]
    assert "目录" not in text


def test_a_price_list_with_rows_of_dots_is_no_table_of_contents(tmp_path):
    lines = [drawn(f"Coffee no. {n} {'.' * 30} {12 + n}", 50, 200 + 30 * n) for n in range(6)]
    assert read(tmp_path, "".join(lines))[0].split("\n\n") == [f"Coffee no. {n} ... {12 + n}" for n in range(6)]


def test_a_file_whose_fonts_hide_most_letters_is_refused(tmp_path):
    with pytest.raises(UserError, match="its fonts hide their letters"):
        read(tmp_path, drawn("a" * 50, 50, 300, state="/F3 10 Tf"), drawn(RULE, 50, 300))


def test_a_chinese_paragraph_with_wide_spacing_stays_whole_below_a_thickened_heading(tmp_path):
    words = "本手册以开发者为中心视角划分为编程规约异常日志" * 3 + "。"
    lines = [drawn(words[24 * n : 24 * n + 24], 50, 330 + 26 * n) for n in range(3)]
    assert (
        read(tmp_path, drawn("1.1 公司介绍", 50, 290, state="2 Tr") + "".join(lines))[0] == f"# 1.1 公司介绍\n\n{words}"
    )


def test_tables_that_share_a_frame_keep_their_own_headers(tmp_path):
    rows = [["Holders", "79,053", "<"], ["The largest", "<", "<"], HEADER, ["Li", "7", "11"], ["Wu", "9", "55"]]
    text, _ = read(tmp_path, table(rows))
    assert rows_of(text) == [["", ""], ["Holders", "79,053"], *rows[2:]]
    assert "\n\nThe largest\n\n" in text


def test_a_caption_is_no_heading_and_a_raised_bullet_no_superscript(tmp_path):
    item = drawn("•", 50, 347, 6) + drawn(RULE, 55, 350)
    assert read(tmp_path, drawn("Table 7 Hotels", 50, 300, 14) + item)[0] == f"Table 7 Hotels\n\n- {RULE}"


def test_a_number_that_ends_a_paragraph_stays_in_its_column(tmp_path):
    left = drawn("The left column has three lines,", 50, 300) + drawn("and each of them is about", 50, 313)
    right = drawn("The right one ends with the code", 300, 300) + drawn("0686", 300, 313)
    text, _ = read(tmp_path, left + drawn("as long as the others.", 50, 326) + right)
    assert " ".join(text.split()).endswith("as the others. The right one ends with the code 0686")


def test_a_thin_sign_is_read_wherever_it_falls_among_the_pixels(tmp_path):
    lines = [drawn("9-12 a_b.", 50, 200 + 20.05 * n, size=6) for n in range(20)]
    assert read(tmp_path, "".join(lines))[0].split("\n\n") == ["9-12 a_b."] * 20


def test_a_rupee_fonts_backtick_is_its_sign(tmp_path):
    assert read(tmp_path, "BT /F5 10 Tf 50 500 Td (`) Tj /F1 10 Tf (245 for `a`) Tj ET")[0] == "₹245 for `a`"


def test_a_file_with_too_many_pages_is_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "MOST_PAGES", 2)
    assert read(tmp_path, *[drawn(RULE, 50, 300)] * 2)[0].count(RULE) == 2
    monkeypatch.delattr(document, "drawing_of")
    with pytest.raises(UserError, match="has 3 pages, and the limit for a PDF is 2"):
        read(tmp_path, "", "", "")


def flow_chart():
    nodes = [(60 + 130 * column, 300 + 60 * row) for row in (0, 1) for column in (0, 1, 2)]
    parts = [box(left, top, 80, 24, "f") + drawn("Sign", left + 9, top + 15, state="1 g") for left, top in nodes]
    parts += [f"{left + 80} {788 - top} m {left + 130} {788 - top} l S\n" for left, top in nodes if left < 300]
    return "".join(parts)


def bar_chart():
    bars = [box(100 + 60 * n, 400 - 30 * n - 20, 30, 30 * n + 20, "f") for n in range(3)]
    rows = [drawn(f"{year + n}", 105 + 60 * n, top) for year, top in [(2021, 412), (10, 424)] for n in range(3)]
    return "".join(bars + rows) + "90 400 m 300 400 l S\n"


def stacked_bars():
    return "".join(
        f"q 1 0 0 1 {170 * n} 0 cm {table([['Na', 'A 10'], ['^', 'Cl']], 300, 50, 60)} Q\n" for n in range(3)
    )


@pytest.mark.parametrize(("figure", "letters"), [(flow_chart, 24), (bar_chart, 18), (stacked_bars, 21)])
def test_a_figures_labels_are_counted_and_make_no_table(figure, letters, tmp_path):
    caption = "Figure 1. The gap" if figure is stacked_bars else "It is signed."
    page = drawn(RULE, 50, 200) + figure() + drawn(caption, 200, 450) + table([["Plan", "Days"], ["Basic", "007"]], 500)
    text, notice = read(tmp_path, page)
    assert text == f"{RULE}\n\n{caption}\n\n{TABLE}"
    assert f"{letters} letters in diagrams or charts (page 1)" in notice


def test_a_shaded_table_and_a_framed_listing_are_no_figures(tmp_path):
    rng = random.Random(0)
    for _ in range(8):
        rows = [HEADER, *([rng.choice(["Li", "^"]) if n else "Wu", str(n), "55"] for n in range(5))]
        shades = [
            box(50 + 100 * x, 100 + 20 * y, 100, 20, "f") for x in range(3) for y in range(6) if rng.random() < 0.4
        ]
        page = f"q 0.9 g {''.join(shades)} Q {table(rows)} {drawn('Figure 1. Desks', 150, 240)}"
        page += box(50, 300, 300, 40) + drawn("x = 1", 60, 320) + drawn("Figure 2. Code", 150, 355)
        text, notice = read(tmp_path, page)
        assert ([row[1:] for row in rows_of(text)], "x = 1" in text, notice) == ([row[1:] for row in rows], True, "")


@pytest.mark.parametrize(
    ("other", "end", "start", "is_one_row"),
    [
        (["Wu", "Sales"], ["Head of the shop", "Handles the new"], ["floor", "orders"], True),
        (["吴明", "销售。"], ["负责客户订单退款处", "每周盘点北方地区仓"], ["理", "库。"], True),
        (["Wu", "Sales"], ["Head of the shop", "Orders"], ["floor", "refunds"], False),  # there was room
        (["Wu", "Sales"], ["Head of the shop", "Handles the new"], ["Clerk", "Orders"], False),  # nothing tells
        (["head of the shop", "handles the new"], ["head of the shop", "handles the new"], ["floor", "orders"], False),
    ],
)
def test_a_row_that_a_page_cuts_in_every_cell_is_one(other, end, start, is_one_row, tmp_path):
    text, _ = read(tmp_path, table([["Post", "Duty"], other, end], 700), table([start, other], 60))
    joint = " " if end[0].isascii() else ""
    expected = [[joint.join(parts) for parts in zip(end, start, strict=True)]] if is_one_row else [end, start]
    assert [row for row in rows_of(text) if row != ["Post", "Duty"]] == [other, *expected, other]


def test_a_header_of_groups_only_has_two_rows_and_a_cells_items_stay_apart(tmp_path):
    rows = [["Old", "<", "New", "<"], ["Mark", "Step", "Mark", "Step"], ["90", "1.注册\n2.登录", "80", "4"]]
    expected = [["Old / Mark", "Old / Step", "New / Mark", "New / Step"], ["90", "1.注册 2.登录", "80", "4"]]
    assert rows_of(read(tmp_path, table(rows, height=32))[0]) == expected


def test_a_drawn_dot_starts_an_item(tmp_path):
    items = [
        box(50, 295 + 13 * n, 3, 3, "f") + drawn(item, 60, 300 + 13 * n) for n, item in enumerate(["adzes", "axes"])
    ]
    assert read(tmp_path, "".join(items))[0] == "- adzes\n\n- axes"


def test_a_caption_that_is_drawn_first_does_not_part_a_paragraph(tmp_path):
    caption = drawn("Camels", 300, 400) + drawn("in Mongolia", 300, 413)
    wide = drawn("The range parts the basin from the desert, which is low and sandy and", 50, 300)
    text, _ = read(tmp_path, caption + wide + drawn("includes the lake.", 50, 313) + drawn(RULE, 50, 400))
    assert "sandy and includes the lake." in text


def test_the_first_line_of_a_title_is_no_running_header(tmp_path):
    body = "".join(drawn(RULE, 50, 200 + 13 * n) for n in range(5))
    pages = [drawn("Acme College", 50, 80, 16) + drawn(title, 50, 108, 16) + body for title in ("Travel", "Leave")]
    assert re.findall("(?m)^#.*", read(tmp_path, *pages)[0]) == ["# Acme College Travel", "# Acme College Leave"]


def test_an_entry_of_the_contents_that_a_page_cuts_goes_with_them(tmp_path):
    def entries(*titles):
        return "".join(drawn(f"{title} {'.' * 20} 3", 50, 300 + 20 * n) for n, title in enumerate(titles))

    first = drawn("Contents", 50, 200) + entries("Pay", "Leave") + drawn("Rules for", 50, 340)
    assert read(tmp_path, first, entries("travel", "Index"), drawn(RULE, 50, 300))[0] == RULE


@pytest.mark.parametrize(
    ("ink", "expected"), [(Box(50.6, 93, 51.7, 95), "’"), (Box(50.4, 93, 52.5, 100), ""), (Box(50, 100, 53, 100), " ")]
)
def test_a_space_that_has_ink_is_a_sign(ink, expected):
    style = TextStyle(None, (), 0, False, size=10, font=b"Segoe", is_embedded=True)
    assert fonts.as_shown_if_inked(Glyph(" ", 50, 100, Box(50, 92, 53, 102), ink, style, False)) == expected


def test_a_line_that_only_touches_a_table_repeats_no_row(tmp_path):
    page = table([["Plan", "Days"], ["Basic", "007"]], height=40) + "250 640 m 270 640 l S"
    assert read(tmp_path, page)[0] == TABLE


LEFT = ["We ship every order from our own", "warehouse within two days and", "Acme pays for the postage."]
RIGHT = ["You may send back any unopened", "parcel within thirty days and get", "all of your money back."]


def paragraph(lines, left, top):
    return "".join(drawn(line, left, top + 12 * n) for n, line in enumerate(lines))


def row_by_row(columns, lefts, top):
    rows = enumerate(zip(*columns, strict=True))
    return "".join(drawn(text, x, top + 12 * n) for n, row in rows for text, x in zip(row, lefts, strict=True))


CHINESE = ["客户在收到商品之后的七天之内", "都可以申请退货而且不需要说明", "任何理由。"]


@pytest.mark.parametrize("columns", [[LEFT, RIGHT], [RIGHT, LEFT, RIGHT], [CHINESE, CHINESE]])
@pytest.mark.parametrize("step", [166, 185])
def test_columns_that_are_drawn_row_by_row_are_read_one_by_one(columns, step, tmp_path):
    lefts, titles = [30 + step * n for n in range(len(columns))], ["Shipping", "Returns", "Repairs"]
    page = drawn(f"{RULE} {RULE} {RULE}", 30, 260)
    page += "".join(drawn(title, left, 282, 14) for title, left in zip(titles, lefts, strict=False))
    page += row_by_row(columns, lefts, 300) + drawn(f"{RULE} {RULE} {RULE}", 30, 360)
    joint = " " if columns[0][0].isascii() else ""
    expected = [f"# {title}\n\n{joint.join(lines)}" for title, lines in zip(titles, columns, strict=False)]
    assert read(tmp_path, page)[0].split("\n\n")[1:-1] == "\n\n".join(expected).split("\n\n")


def test_sentences_in_a_table_without_lines_stay_in_their_rows(tmp_path):
    page = row_by_row([["Basic", "Plus", "Pro"], LEFT, RIGHT], [30, 100, 300], 300)
    assert ["Plus", LEFT[1], RIGHT[1]] in rows_of(read(tmp_path, page)[0])


def test_a_number_in_a_circle_stays_out_of_the_sentence_beside_it(tmp_path):
    def badge(number, x, top):
        circle = "-11 0 m -11 6 -6 11 0 11 c 6 11 11 6 11 0 c 11 -6 6 -11 0 -11 c -6 -11 -11 -6 -11 0 c S"
        return f"q 1 0 0 1 {x} {803 - top} cm {circle} Q\n" + drawn(number, x - 3, top)

    page = paragraph(LEFT, 50, 300) + badge("1", 225, 312) + badge("3", 255, 312)
    page += drawn("Pack", 70, 400, 14) + paragraph(LEFT, 70, 418) + drawn("Return", 320, 400, 14)
    page += paragraph(RIGHT, 320, 418) + badge("4", 52, 402) + badge("5", 302, 402)
    left, right = " ".join(LEFT), " ".join(RIGHT)
    assert read(tmp_path, page)[0].split("\n\n") == [left, "1 3", "# 4 Pack", left, "# 5 Return", right]


def test_cards_that_a_line_links_are_no_table(tmp_path):
    def card(title, lines, left):
        frame = box(left, 280, 180, 25) + box(left, 305, 180, 60)
        return frame + paragraph(lines, left + 5, 320) + drawn(title, left + 5, 298, 14)

    page = card("Shipping", LEFT, 50) + card("Returns", RIGHT, 270) + "230 465 m 270 465 l S"
    assert read(tmp_path, page)[0].split("\n\n") == ["# Shipping", " ".join(LEFT), "# Returns", " ".join(RIGHT)]


def test_what_is_drawn_late_stays_in_its_section_and_its_column(tmp_path):
    page = drawn("Orders", 50, 200, 14) + paragraph(LEFT, 50, 220) + "40 520 m 560 520 l S\n"
    page += drawn("Shipping", 50, 300, 14) + paragraph(LEFT, 50, 320) + drawn("Returns", 300, 300, 14)
    page += paragraph(RIGHT, 300, 320) + drawn("See the rates.", 50, 375) + drawn("A side note.", 480, 220)
    left, right = " ".join(LEFT), " ".join(RIGHT)
    expected = ["# Orders", left, "A side note.", "# Shipping", left, "See the rates.", "# Returns", right]
    assert read(tmp_path, page)[0].split("\n\n") == expected


def test_a_title_comes_before_a_box_that_is_drawn_first(tmp_path):
    page = paragraph(RIGHT, 350, 240) + drawn("Orders", 50, 200, 20) + paragraph(LEFT, 50, 240)
    assert read(tmp_path, page)[0].startswith("# Orders\n\n")


def test_a_word_that_wraps_at_its_hyphen_stays_whole_in_a_cell(tmp_path):
    text, _ = read(tmp_path, table([["Area", "Care"], ["sub-\nregions", "pre-\nand post-sale"]], height=32))
    assert rows_of(text)[1] == ["sub-regions", "pre- and post-sale"]


def test_a_repeated_title_with_text_beside_it_is_not_cut(tmp_path):
    title = "".join(drawn(words, 50, 70 + 45 * n, 40) for n, words in enumerate(["Acme in", "the", "Cloud"]))
    pages = [
        drawn("A guide", 400, 120, 14) + title + drawn(f"{topic} is the topic.", 400, 150) + paragraph(LEFT, 50, 300)
        for topic in ("Mail", "Storage")
    ]
    assert read(tmp_path, *pages)[0].count("# Acme in the Cloud\n") == 2


def test_a_sideways_word_stays_in_its_sentence_and_is_no_heading(tmp_path):
    page = drawn("It is written", 50, 300) + drawn("Gobi", 108, 292, 14, angle=-90) + drawn(", from the top.", 122, 300)
    text, _ = read(tmp_path, page + drawn("Draft", 20, 500, 14, angle=90))
    assert text == "It is written Gobi, from the top.\n\nDraft"


def test_text_that_is_covered_and_drawn_again_is_read_once(tmp_path):
    card = f"q 0.8 g {box(40, 285, 200, 25, 'f')} Q {drawn(RULE, 50, 300)}"
    assert read(tmp_path, card * 2) == (RULE, "")


@pytest.mark.parametrize(("card", "note"), [(50, 350), (350, 50)])
def test_a_note_beside_a_card_is_not_under_the_cards_heading(card, note, tmp_path):
    page = box(card, 280, 180, 25) + box(card, 305, 180, 60) + drawn("Shipping", card + 5, 298, 14)
    page += paragraph(LEFT, card + 5, 320) + paragraph(RIGHT, note, 295)
    assert read(tmp_path, page)[0].split("\n\n") == [" ".join(RIGHT), "# Shipping", " ".join(LEFT)]


@pytest.mark.parametrize("has_a_title", [True, False])
def test_a_caption_does_not_part_the_paragraph_that_flows_around_it(has_a_title, tmp_path):
    lines = [*LEFT[:2], RIGHT[1], RIGHT[1], f"{RIGHT[2]} {RULE} {RULE}"]
    page = drawn("Camels", 300, 324) + drawn("Orders", 50, 270, 20) * has_a_title + paragraph(lines, 50, 300)
    assert " ".join(lines[:4]) + " all of" in read(tmp_path, page)[0]


def test_nothing_comes_between_a_heading_and_its_text(tmp_path):
    page = drawn("Shipping", 50, 300, 14) + paragraph(LEFT, 50, 318) + drawn("See the rates.", 150, 270)
    text, _ = read(tmp_path, page + paragraph(RIGHT, 350, 270))
    assert f"# Shipping\n\n{' '.join(LEFT)}" in text


@pytest.mark.parametrize(
    ("code", "width", "height", "expected"),
    [("R", 7.8, 7.6, "☑"), ("£", 7.2, 7.2, "☐"), ("£", 5.8, 5.8, "≤"), ("m", 4.8, 6.5, "μ"), ("R", 7.1, 7, "")],
)
def test_a_font_that_stands_in_for_signs_gives_no_letters(code, width, height, expected):
    style = TextStyle(None, (), 0, False, size=10, font=b"GAAAAA+OpenSymbol", is_embedded=True)
    ink = Box(50, 100 - height, 50 + width, 100)
    assert fonts.as_shown(Glyph(code, 50, 100, ink, ink, style, False), None, None) == expected


def test_drawn_boxes_to_tick_are_read(tmp_path):
    def tick_box(left, top, is_ticked):
        square = "1 0 m 9 0 l 10 1 l 10 9 l 9 10 l 1 10 l 0 9 l 0 1 l h"
        tick = "2 5 m 4 2 l 8 8 l S" * is_ticked
        return f"q 1 0 0 1 {left} {799 - top} cm 1 g {square} f .96 0 0 .96 .2 .2 cm {square} S {tick} Q\n"

    page = table([["Plan", "Export"], ["Basic", ""]]) + tick_box(160, 133, False)
    page += tick_box(50, 300, True) + drawn("Yes", 63, 300) + tick_box(84, 300, False) + drawn("No", 97, 300)
    text, _ = read(tmp_path, page)
    assert (rows_of(text)[1], text.split("\n")[-1]) == (["Basic", "☐"], "☑ Yes ☐ No")


def test_a_page_that_gives_nothing_is_counted(tmp_path):
    text, notice = read(tmp_path, "<< \0\0 damaged", drawn(RULE, 50, 300))
    assert (text, "1 page that is blank or damaged (page 1)" in notice) == (RULE, True)


def test_rows_of_data_get_no_header_that_is_not_theirs(tmp_path):
    rows, staff = [["Wuxi", "400", "80"], ["Xian", "500", "90"]], [["Li", "Sales", "11"], ["Wu", "Shop", "55"]]
    text, _ = read(tmp_path, table([["Town", "Hotel", "Meals"], *rows], 400), table(staff, 60))
    assert rows_of(text)[1:] == [*rows, ["", "", ""], *staff]
    text, _ = read(tmp_path, table(staff, 700), table(staff[::-1], 60))
    assert [row for row in rows_of(text) if any(row)] == staff + staff[::-1]


@pytest.mark.parametrize(("one", "other", "joint"), [(LEFT, RIGHT, " "), (CHINESE, CHINESE, "")])
@pytest.mark.parametrize("is_centred", [False, True])
def test_wrapped_cells_without_lines_stay_in_their_rows(is_centred, one, other, joint, tmp_path):
    rows, page = [(one, other), (one[2:], other), (one, other[2:]), (other, one)], drawn(RULE, 50, 270)
    for number, row in enumerate(rows):
        for lines, left in zip(row, (50, 250), strict=True):
            page += paragraph(lines, left, 300 + 40 * number + 6 * (3 - len(lines)) * is_centred)
    assert rows_of(read(tmp_path, page)[0])[1:] == [[joint.join(lines) for lines in row] for row in rows]


def test_questions_in_larger_type_stay_before_their_answers(tmp_path):
    page = ""
    for top, question in [(300, LEFT), (340, LEFT[1:2]), (380, LEFT)]:
        page += "".join(drawn(line, 50, top + 13 * n, 12) for n, line in enumerate(question))
        page += paragraph(RIGHT, 280, top)
    text = " ".join(read(tmp_path, page)[0].replace("|", " ").split())
    assert re.findall("warehouse|parcel", text) == ["warehouse", "parcel"] * 3


def test_a_paragraph_goes_on_past_the_footnotes(tmp_path):
    first = paragraph(LEFT[:2], 50, 700) + drawn("1 Without the tax that is due on it", 50, 750, 9)
    text, _ = read(tmp_path, first, drawn("pay the postage.", 50, 100))
    assert text.split("\n\n") == [f"{LEFT[0]} {LEFT[1]} pay the postage.", "1 Without the tax that is due on it"]


def test_close_lines_of_a_price_list_stay_apart(tmp_path):
    prices = [("挂号费", 5), ("诊查费", 20)]
    page = paragraph([f"{name}{'.' * 30}{price}" for name, price in prices], 50, 300)
    assert read(tmp_path, page)[0].split("\n\n") == [f"{name} ... {price}" for name, price in prices]


@pytest.mark.parametrize("lines", [["It is state-of-", "the-art work."], ["It is state-", "of-the-art work."]])
def test_a_phrase_keeps_its_hyphens(lines, tmp_path):
    assert read(tmp_path, paragraph(lines, 50, 300))[0] == "It is state-of-the-art work."


@pytest.mark.parametrize("left", [50, 50.3, 50.6])
def test_black_on_a_black_box_that_just_fits_is_not_read(left, tmp_path):
    page = box(left, 389, 17.2, 14, "f") + drawn("HID", left, 400) + drawn(RULE, 50, 300)
    assert read(tmp_path, page)[0] == RULE
