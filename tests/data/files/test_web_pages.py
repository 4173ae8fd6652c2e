"""What a person sees on a web page is read or counted, and nothing else is read."""

import random
import re

import pytest

from ascend_recipes.base.console import UserError
from tests.helpers.documents import read


@pytest.fixture
def seen(tmp_path):
    def of(body, style=""):
        (tmp_path / "a.html").write_text(f"<!doctype html><style>{style}</style><body>{body}", "utf-8")
        return read(tmp_path / "a.html")

    return of


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("10<sup>6</sup> for $40<sup>2</sup>. H<sub>2</sub>O", "10^6 for $40^2. H₂O"),
        ('¥19<span style="vertical-align: top; font-size: 9px">99</span>', "¥19^99"),
        ('10<sup style="vertical-align: baseline; top: -.5em">6</sup>', "10^6"),
        ('<div style="display: flex"><span>10</span><span>20</span></div>', "10 20"),
        ("<label><input type=checkbox checked>Yes</label><label><input type=radio>No</label>", "☑ Yes ☐ No"),
        ("<select><option>cash<option selected>card</select><input value=25><input type=hidden value=9>", "card 25"),
        ("“a_b” – *c* &lt;i&gt; &amp; 1…2<br>\n next", "“a_b” – *c* <i> & 1…2\nnext"),
        ("<pre>if a:\n    b</pre>", "```\nif a:\n    b\n```"),
        ("<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>", "1/(x^2)"),
        ("<ol start=3><li>a<ul><li><p>b</ul><li hidden>x<li>c<li value=9>d</ol>", "3. a\n  - b\n4. c\n9. d"),
        ("<ol reversed><li>a<li>b</ol>", "2. a\n1. b"),
        ("<ol type=A start=2><li>a</ol>", "B. a"),
        ('<ol style="list-style: cjk-ideographic inside" start=12><li>退货。</ol>', "十二、退货。"),
    ],
)
def test_text_is_read_as_it_is_shown(body, want, seen):
    assert seen(body)[0] == [want]


def test_a_heading_that_is_never_closed_ends_at_its_first_paragraph(seen):
    assert seen("<h1><div>1</div><div>Terms</div><p>One</p><div>Two</div>")[0] == ["# 1 Terms", "One", "Two"]


def test_numbers_that_a_style_adds_are_read(seen):
    style = """ol { list-style: none; counter-reset: n } li::before { counter-increment: n; content: counters(n, ".") }
    body { counter-reset: c 2 } p:before { counter-increment: c; content: "第" counter(c, cjk-ideographic) "条" }
    p::after { content: "▼" }"""
    assert seen("<ol><li>a<ol><li>b</ol><li>c</ol><p>退货", style)[0] == ["1 a", "1.1 b", "2 c", "第三条 退货"]


@pytest.mark.parametrize(
    "body",
    [
        "<h3><button>Q?</button></h3><div class='accordion-collapse collapse' style='display: none'>A</div>",
        "<details><summary>Q?</summary>A</details>",
        "<button aria-controls=a>Q?</button><div id=a hidden>A</div>",
        "<a href=#a>Q?</a><div id=a class=off>A</div>",
        "<p>Q?</p><div role=tabpanel hidden>A</div>",
        "<p>Q?</p><div class=text>A</div>",
        "<p>Q?</p><div class=off>A</div><script src=a.js></script>",
    ],
)
def test_what_a_click_shows_is_read(body, seen):
    blocks, notice = seen(body, ".off, .text { display: none } .open .text { display: block }")
    assert ([block.lstrip("# ") for block in blocks], notice) == (["Q?", "A"], "")


@pytest.mark.parametrize(
    ("element", "kind"),
    [
        ("<span style='DISPLAY : None'>300</span>", "hidden"),
        ("<span style='visibility:hidden'>300</span>", "hidden"),
        ("<span style='font-size:0'>300</span>", "hidden"),
        ("<span hidden class=flex>300</span>", "hidden"),
        ("<span class=old style='display:inline'>300</span>", "hidden"),
        ("<span class=phone>300</span>", "hidden"),
        ("<i></i><b></b><u>300</u>", "hidden"),
        ("<span class=sr-only>300</span>", "hidden"),
        ("<div class=accordion-item></div><p hidden>300</p><script></script>", "hidden"),
        ("<s><p>300</p></s>", "struck-out"),
        ("<del>300</del>", "struck-out"),
        ("<span class=was>300</span>", "struck-out"),
    ],
)
def test_hidden_and_struck_text_is_counted_and_not_read(element, kind, seen):
    style = """.old { display: none !important } body .was { text-decoration: red line-through } i ~ u { display: none }
    .phone { display: none } @media (max-width: 600px) { .phone { display: inline } .now { display: none } }
    @media print { .now { display: none } } .now:unknown { display: none }"""
    assert seen(f"{element}<span class=now>450</span>", style) == (["450"], f"1 {kind} passage")


def test_what_is_seen_and_not_read_is_counted(seen):
    main = "<img src=a.png><p>Press <img src=b.png> for <math><mtable></mtable></math></p><iframe src=c></iframe>"
    blocks, notice = seen(f"<nav>Home</nav><p>Sale</p><main>{main}<div role=main>End</div></main>")
    assert blocks == ["Press [picture] for [formula]", "End"]
    assert notice == "2 pictures, 1 navigation block, 1 formula, 1 embedded object, 1 part around the main content"


def test_any_merged_cells_stand_in_each_place(seen):
    rng = random.Random(0)
    for _ in range(20):
        grid = {(0, column): f"h{column}" for column in range(4)}
        rows = ["<th>h0<th>h1<th>h2<th>h3"]
        for row in range(1, 5):
            rows.append("")
            for column in range(4):
                if (row, column) not in grid:
                    width = rng.randint(1, 2) if column < 3 and (row, column + 1) not in grid else 1
                    height, name = rng.randint(1, 3), f"c{row}{column}"
                    rows[-1] += f"<td colspan={width} rowspan={height}>{name}"
                    grid |= {(row + down, column + right): name for down in range(height) for right in range(width)}
        (table,), _ = seen(f"<table><tr>{'<tr>'.join(rows)}</table>")
        assert re.findall(r"\w+", table) == [grid[row, column] for row in range(5) for column in range(4)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("<div>a" * 2000, "nests its parts hundreds deep"),
        (f"<table><tr><td>a<td colspan=99 rowspan=99>{'long ' * 999}{'<tr>' * 99}</table>", "merged cells"),
    ],
    ids=["deep", "merged"],
)
def test_what_would_cost_out_of_all_proportion_is_refused(body, words, seen):
    with pytest.raises(UserError, match=words):
        seen(body)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("<p>a<span style='color: #FFF'>x</span><font color=white>y</font>", "a"),
        ("<p style='background: black'><i style='color: #000'>x</i><i style='color: white'>a</i>", "a"),
        ("<p style='background: url(sky.png); color: white'>a", "a"),
        ("<link rel=stylesheet href=dark.css><p style='color: white'>a", "a"),
    ],
)
def test_text_in_the_colour_of_its_background_is_hidden(body, want, seen):
    assert seen(body)[0] == [want]


def test_an_article_that_a_script_unveils_is_read(seen):
    page = "<h1>T</h1><div style='visibility: hidden'><p>Returns are free.</div><p style='visibility: hidden'>Old"
    assert seen(f"{page}<script>show()</script>") == (["# T", "Returns are free."], "1 hidden passage")


def test_cells_keep_their_icons_and_their_numbers_apart(seen):
    cells = ["<i class='fa fa-check'></i>", "<i class='bi bi-x'></i>", "<svg></svg>", "5<br>10", "per<br>night"]
    (table,), _ = seen(f"<table><tr>{'<th>h' * 5}<tr><td>{'<td>'.join(cells)}</table>")
    assert table.splitlines()[-1] == "| ✓ | ✗ | [picture] | 5; 10 | per night |"


def test_a_header_of_two_rows_is_one(seen):
    rows = "<tr><th rowspan=2>型号<th colspan=2>零售价<tr><th>含税<th>不含税<tr><td>A<td>113<td>100"
    assert seen(f"<table>{rows}</table>")[0][0].splitlines()[::2] == [
        "| 型号 | 零售价 / 含税 | 零售价 / 不含税 |",
        "| A | 113 | 100 |",
    ]
