"""The passages that the teacher is shown, and the outline that the user is shown."""

import random

from ascend_recipes.data.files import file_rows
from ascend_recipes.data.files.documents.formats import Page
from tests.helpers import documents
from tests.helpers.support import tool_module

outline, passages = (tool_module(f"_pairing.{name}") for name in ("outline", "passages"))


def cut(text, longest=200):
    return list(passages.cut("a.md", [Page(text)], longest))


def test_a_heading_with_nothing_below_it_is_text_under_the_heading_above():
    found = cut("# Leave\n## Ask 3 days ahead\n## Bring a note\n## Other\nAsk your manager.\n## None in May")
    assert [(one.headings, one.lines) for one in found] == [
        (["Leave"], ["Ask 3 days ahead", "Bring a note"]),
        (["Leave", "Other"], ["Ask your manager."]),
        (["Leave"], ["None in May"]),
    ]


def test_each_line_reaches_the_teacher_however_the_headings_nest():
    rng = random.Random(0)
    for _ in range(200):
        lines = [f"line {number} {'x' * rng.randint(1, 80)}" for number in range(rng.randint(1, 12))]
        marks = [rng.choice(["", "", "# ", "## ", "### ", "| "]) for _ in lines]
        found = cut("\n".join(mark + line for mark, line in zip(marks, lines, strict=True)))
        assert {text.removeprefix("| ") for one in found for text in one.headings + one.lines} == set(lines)


def test_a_heading_keeps_its_own_hash_sign():
    assert cut("# From C#\n## From F# ##\nCall it.")[0].headings == ["From C#", "From F#"]


def test_a_table_in_html_has_its_header_in_each_passage_but_code_stays():
    rows = "".join(f"<tr><td>Bolt M{n}</td>\n<td>10<sup>{n}</sup></td></tr>" for n in range(30))
    code = "<table><tr><td>an example</td></tr></table>"
    *parts, last = cut(f"<table><tr><td>Part</td><td>Price</td></tr>{rows}</table>\n# Code\n```\n{code}\n```")
    assert len(parts) > 1 and {one.lines[0] for one in parts} == {"| Part | Price |"}
    assert [line for one in parts for line in one.lines[2:]] == [f"| Bolt M{n} | 10^{n} |" for n in range(30)]
    assert code in last.lines


def test_neither_a_long_row_nor_one_of_dashes_costs_a_table_its_header():
    found = cut("| Part | Note |\n|---|---|\n" + f"| Bolt | {'Keep it dry. ' * 70}|\n| - | - |\n" * 2)
    assert len(found) > 2 and {one.lines[0] for one in found} == {"| Part | Note |"}


def test_the_outline_shows_the_levels_that_fit():
    def book(chapters):
        return cut(
            "".join(f"# Part {a}\n" + "".join(f"## Rule {b}\nText.\n" for b in range(9)) for a in range(chapters))
        )

    assert outline.of(book(2)).split("\n")[1:4] == ["  a.md (18)", "    Part 0 (9)", "      Rule 0 (1)"]
    assert outline.of(book(8)).split("\n")[-2:] == ["    Part 7 (9)", "  and 72 more"]
    assert len(outline.of(book(500)).split("\n")) == 32
    assert "No headings were found" in outline.of(cut("Text."))


def test_a_documents_own_text_starts_no_heading_and_a_tables_unit_is_in_each_passage(tmp_path):
    texts = [("安装", "h"), ("# 重启服务", ""), ("```", ""), ("价格", "h"), ("（单位：万元）", "")]
    prices = documents.table(["型号", "价格"], *([f"M{number}", str(number)] for number in range(40)))
    path = documents.word(tmp_path / "a.docx", *(documents.paragraph(*one) for one in texts), prices)
    first, *others = passages.cut("a", file_rows.document(path, None, print), 200)
    assert (first.headings, [line.strip() for line in first.lines]) == (["安装"], ["# 重启服务", "```"])
    assert len(others) > 1
    assert {(*one.headings, *one.lines[:2]) for one in others} == {("价格", "（单位：万元）", "| 型号 | 价格 |")}
