"""What a person sees in a Word file is read or counted, and nothing else is read."""

import random
from collections import Counter

import pytest

from ascend_recipes.data.files.documents.markup import numbering
from tests.helpers.documents import cell, in_list, line, paragraph, read, run, table, word

RAISED, LOWERED = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
PICTURE = "<w:r><w:drawing><wp:inline><a:blip/></wp:inline></w:drawing></w:r>"


@pytest.fixture
def seen(tmp_path):
    return lambda *parts, **others: read(word(tmp_path / "a.docx", *parts, **others))


def level(depth, style, pattern, more=""):
    settings = f'<w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{pattern}"/>{more}'
    return f'<w:lvl w:ilvl="{depth}">{settings}</w:lvl>'


def lists(levels, override=""):
    """The lists 2, 3 and 4, with one definition. List 3 has the override."""
    numbers = (
        f'<w:num w:numId="{n}"><w:abstractNumId w:val="7"/>{override if n == 3 else ""}</w:num>' for n in (2, 3, 4)
    )
    return f'<w:abstractNum w:abstractNumId="7">{levels}</w:abstractNum>{"".join(numbers)}'


def item(text, number=2, depth=0):
    return line(text, properties=in_list(number, depth))


def mark(kind, data=""):
    return f'<w:r><w:fldChar w:fldCharType="{kind}">{data}</w:fldChar></w:r>'


def instruction(text):
    return f"<w:r><w:instrText>{text}</w:instrText></w:r>"


def symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def math(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


def test_clauses_go_on_over_chapters_and_their_items_restart(seen):
    levels = level(0, "chineseCountingThousand", "第%1章", '<w:pStyle w:val="chapter"/>')
    levels += level(1, "chineseCounting", "第%2条", '<w:lvlRestart w:val="0"/>')
    levels += level(2, "japaneseCounting", "（%3）", '<w:suff w:val="nothing"/>')
    styles = f"""<w:style w:styleId="base"><w:basedOn w:val="h"/><w:pPr>{in_list(2)}</w:pPr></w:style>
    <w:style w:styleId="chapter"><w:basedOn w:val="base"/></w:style>"""
    parts = [paragraph("总则", "chapter"), item("甲", 2, 1), item("乙", 2, 2), item("丙", 2, 2)]
    parts += [paragraph("报销", "chapter"), item("丁", 2, 1), item("戊", 2, 2)]
    parts.append(line("附则", properties='<w:pStyle w:val="chapter"/>' + in_list(0)))
    want = ["# 第一章 总则", "第一条 甲", "（一）乙", "（二）丙", "# 第二章 报销", "第二条 丁", "（一）戊", "# 附则"]
    assert seen(*parts, styles=styles, numbering=lists(levels)) == (want, "")


def test_a_list_resumes_unless_it_is_restarted(seen):
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>'
    deleted = line(f"<w:del>{run('gone')}</w:del>", properties=in_list(2) + "<w:rPr><w:del/></w:rPr>")
    hidden = line(run("secret", "<w:vanish/>"), properties=in_list(2) + "<w:rPr><w:vanish/></w:rPr>")
    struck = item(run("void", "<w:strike/>"))
    parts = [
        item("a"),
        paragraph("remark"),
        deleted,
        hidden,
        item("b", 4),
        struck,
        item("c"),
        item("d", 3),
        item("e", 3),
    ]
    blocks, _ = seen(*parts, numbering=lists(level(0, "decimal", "%1."), restart))
    assert blocks == ["1. a", "remark", "2. b\n4. c\n7. d\n8. e"]


def test_a_label_has_its_levels_own_styles_and_stands_even_without_text(seen):
    levels = level(0, "upperRoman", "%1") + level(1, "decimal", "%1.%2", '<w:isLgl/><w:suff w:val="nothing"/>')
    override = f'<w:lvlOverride w:ilvl="1">{level(1, "lowerLetter", "%1(%2)")}</w:lvlOverride>'
    row = [f"<w:tc>{item('')}</w:tc>", "x"]
    blocks, _ = seen(item("5 days", 2, 1), item("b", 3, 1), table(row), numbering=lists(levels, override))
    assert blocks == ["1.1 5 days", "I(b) b", "| II | x |\n| --- | --- |"]


def test_any_outline_is_numbered_as_one_would_count_it(seen):
    rng = random.Random(0)
    path, parts, want = [], [], []
    for _ in range(300):
        depth = rng.randint(0, min(len(path), 2))
        path = [*path[:depth], path[depth] + 1 if depth < len(path) else 1]
        parts.append(item("x", rng.choice([2, 4]), depth))
        want.append(".".join(map(str, path)) + " x")
    levels = "".join(level(depth, "decimal", pattern) for depth, pattern in enumerate(["%1", "%1.%2", "%1.%2.%3"]))
    assert seen(*parts, numbering=lists(levels))[0] == want


@pytest.mark.parametrize(
    ("style", "want"),
    [
        (
            "chineseCountingThousand",
            {10: "十", 12: "十二", 20: "二十", 101: "一百零一", 110: "一百一十", 1005: "一千零五"},
        ),
        ("chineseLegalSimplified", {3: "叁", 21: "贰拾壹"}),
        ("decimalEnclosedCircle", {2: "②", 21: "21"}),
        ("lowerLetter", {26: "z", 28: "bb", 999_999_999: "999999999"}),
        ("upperRoman", {49: "XLIX"}),
        ("ordinal", {2: "2nd", 12: "12th"}),
    ],
)
def test_numbers_are_spelled(style, want):
    assert {number: numbering.spelled(number, style, Counter()) for number in want} == want


def test_a_field_is_its_result(seen):
    simple = f'<w:fldSimple w:instr="REF a">{run("5.2")}</w:fldSimple>'
    inner = mark("begin") + instruction("REF b") + mark("separate") + run("operand") + mark("end")
    nested = mark("begin") + instruction("IF ") + inner + mark("separate") + run("25") + mark("end")
    entries = '<w:result w:val="1"/><w:listEntry w:val="cash"/><w:listEntry w:val="card"/>'
    choice = mark("begin", f"<w:ffData><w:ddList>{entries}</w:ddList></w:ffData>") + mark("end")
    parts = [line("By ", simple, " pay ", nested, " by ", choice), line("broken", mark("begin")), line("next")]
    assert seen(*parts) == (["By 5.2 pay 25 by card", "broken", "next"], "")


def test_each_kind_of_tick_box_shows_its_state(seen):
    def control(state):
        settings = f'<w:sdtPr><w14:checkbox><w14:checked w14:val="{state}"/></w14:checkbox></w:sdtPr>'
        return f"<w:sdt>{settings}<w:sdtContent>{run('R')}</w:sdtContent></w:sdt>"

    def legacy(state):
        box = f'<w:ffData><w:checkBox><w:default w:val="1"/>{state}</w:checkBox></w:ffData>'
        return mark("begin", box) + instruction("FORMCHECKBOX") + mark("separate") + mark("end")

    pairs = [(control(1), control(0)), (legacy(""), legacy('<w:checked w:val="0"/>'))]
    pairs += [(symbol("Wingdings", "F0FE"), symbol("Wingdings", "00A8"))]
    pairs += [(run("R", '<w:rFonts w:ascii="Wingdings 2"/>'), symbol("Wingdings 2", "00A3"))]
    assert seen(*(line(yes, "是 ", no, "否") for yes, no in pairs)) == (["☑是 ☐否"] * 4, "")


@pytest.mark.parametrize(
    ("parts", "want"),
    [
        (["10", run("1", RAISED), run("2", RAISED), " cycles"], "10^12 cycles"),
        (["10", run("6", '<w:position w:val="8"/>'), "次"], "10^6次"),
        (["x", run("2", RAISED), "5 and 1", run("st", RAISED)], "x^(2)5 and 1st"),
        (["CO", run("2", LOWERED), " and 101", run("2", LOWERED)], "CO₂ and 101_2"),
        ([symbol("Symbol", "F0B3"), "5 ", run("m", '<w:rFonts w:ascii="Symbol"/>'), "m"], "≥5 μm"),
        (["400", "<w:r><w:noBreakHyphen/></w:r>", "800", "<w:r><w:tab/></w:r>", "9"], "400-800 9"),
    ],
)
def test_signs_are_kept_and_numbers_stay_apart(parts, want, seen):
    assert seen(line(*parts)) == ([want], "")


def test_a_note_follows_its_paragraph(seen):
    notes = f'<w:footnote w:id="5">{line("With tax.")}</w:footnote><w:footnote w:id="6">{line("No")}</w:footnote>'
    cited = line("¥500", '<w:r><w:footnoteReference w:id="5"/></w:r>')
    assert seen(cited, line("Next"), footnotes=notes)[0] == ["¥500[^1]", "[^1]: With tax.", "Next"]


def test_a_text_box_is_read_once(seen):
    box = f"<w:txbxContent>{line('Inside')}</w:txbxContent>"
    forms = f"<mc:Choice><w:drawing>{box}</w:drawing></mc:Choice><mc:Fallback><w:pict>{box}</w:pict></mc:Fallback>"
    assert seen(line("Out", f"<w:r><mc:AlternateContent>{forms}</mc:AlternateContent></w:r>", "side")) == (
        ["Outside", "Inside"],
        "",
    )


def test_hidden_and_struck_text_is_counted_and_not_read(seen):
    styles = """<w:style w:styleId="secret"><w:rPr><w:vanish/></w:rPr></w:style>
    <w:style w:styleId="draft"><w:basedOn w:val="secret"/></w:style>"""
    ways = ["<w:strike/>", "<w:dstrike/>", "<w:vanish/>", '<w:rStyle w:val="draft"/>', '<w:color w:val="FFFFFF"/>']
    parts = [line(run("3", way), run("00", way), "450") for way in ways]
    parts.append(line(run("300"), run("450", '<w:vanish w:val="0"/>'), properties='<w:pStyle w:val="draft"/>'))
    parts.append(line(f"<w:moveFrom>{run('300')}</w:moveFrom>", f"<w:moveTo>{run('450')}</w:moveTo>"))
    parts.append(line(run("450", '<w:color w:val="FFFFFF"/><w:shd w:fill="000000"/>')))
    assert seen(*parts, styles=styles) == (["450"] * 8, "4 hidden passages, 3 struck-out passages")


def test_a_merged_cell_stands_in_each_place(seen):
    wide, down = '<w:gridSpan w:val="2"/>', '<w:vMerge w:val="restart"/>'
    rows = [[cell("Rates", '<w:gridSpan w:val="3"/>')], ["Grade", "A", "B"], ["Staff", cell("350", wide + down)]]
    rows += [["Intern", cell("", wide + "<w:vMerge/>")]]
    want = "| Grade | A | B |\n| --- | --- | --- |\n| Staff | 350 | 350 |\n| Intern | 350 | 350 |"
    assert seen(table(*rows)) == (["Rates", want], "")


def test_a_formula_is_read_or_leaves_a_mark(seen):
    half = f"<m:f><m:num>{math('1')}</m:num><m:den>{math('2n')}</m:den></m:f>"
    square = f"<m:sSup><m:e><m:d><m:e>{math('a+b')}</m:e></m:d></m:e><m:sup>{math('2')}</m:sup></m:sSup>"
    old = '<w:r><w:object><o:OLEObject ProgID="Equation.DSMT4"/></w:object></w:r>'
    formulas = [f"<m:oMath>{math('3')}{half}{math('+')}{square}</m:oMath>", "<m:oMath><m:sPre/></m:oMath>", old]
    want = ["Pay 3 1/(2n)+(a+b)^2 now", "Pay [formula] now", "Pay [formula] now"]
    assert seen(*(line("Pay ", formula, " now") for formula in formulas)) == (want, "2 formulas")


def test_what_is_seen_and_not_read_is_counted(seen):
    chart = "<w:r><w:drawing><wp:inline><c:chart/></wp:inline></w:drawing></w:r>"
    entry = line("Scope", "<w:r><w:tab/></w:r>", instruction("PAGEREF _Toc1"), "3")
    parts = [entry, line("Fees……………4"), line("Fees"), line("Tea……………4"), line(PICTURE), line(chart)]
    parts.append(line("Press ", PICTURE, " or ", symbol("Webdings", "F0E0")))
    blocks, notice = seen(*parts, header1=line("Acme"), footer1=line("第 1 页"), comments="<w:comment/>")
    assert blocks == ["Fees", "Tea……………4", "Press [picture] or [symbol]"]
    assert notice == "2 pictures, 1 table of contents, 1 chart, 1 symbol, 1 comment, 1 page header"


def test_a_placeholder_and_blacked_out_text_are_not_read(seen):
    control = f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('单击此处')}</w:sdtContent></w:sdt>"
    blacked_out = run("610", '<w:highlight w:val="black"/>')
    assert seen(line("姓名：", control), line("底价", blacked_out, "元")) == (
        ["姓名：", "底价元"],
        "1 unfilled form field, 1 hidden passage",
    )


def test_a_typed_line_of_the_contents_is_no_chapter(seen):
    texts = ["第一章 总则 1", "第一章 总则", "正文。"]
    assert seen(*map(paragraph, texts)) == (["## 第一章 总则", "正文。"], "1 table of contents")
