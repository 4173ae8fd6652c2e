"""Word and HTML files, as the text that is trained."""

import random

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files import sources
from ascend_recipes.data.files.documents import text
from tests.helpers import documents, support
from tests.helpers.documents import paragraph, word

TABLE = "| Plan | Days |\n| --- | --- |\n| Basic | 007 |"


def blocks(path):
    records, rejected, _ = support.read(path)
    assert not rejected
    return "".join(record["text"] for record in records).strip().split("\n\n")


def test_word_keeps_headings_lists_and_tables(tmp_path):
    parts = [paragraph("Returns", "h"), paragraph("a_b * <i> & 2"), paragraph("退货", "own")]
    parts += [paragraph("本条有标题的样式，却是正文。", "own"), paragraph("one", "item"), paragraph("two", "item")]
    parts.append(documents.table(["Plan", "Days"], ["Basic", "007"]))
    want = ["# Returns", "a_b * <i> & 2", "## 退货", "本条有标题的样式，却是正文。", "- one\n- two", TABLE]
    assert blocks(word(tmp_path / "a.docx", *parts)) == want


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030", "utf-16"])
def test_a_web_page_is_its_content(encoding, tmp_path):
    page = """<!DOCTYPE html><html><head><title>x</title><style>p {}</style></head><body><nav>Home</nav>
    <table><tr><td><h1>退货</h1><p>七天之内
       可以<b>退货</b>，
       见 <a href="/x">the
       rules</a>。<script>alert(1)</script><!-- a
       remark --></p><p><b>Plans</b></p>
    <table><tr><td>Plan</td><td>Days</td></tr><tr><td rowspan=2>Basic</td><td>007</td></tr><tr><td>a|b</td></tr></table>
    </td></tr></table><footer>Copyright</footer></body></html>"""
    (tmp_path / "a.html").write_text(page, encoding)
    want = ["# 退货", "七天之内可以退货，见 the rules。", "### Plans", TABLE + "\n| Basic | a\\|b |"]
    assert blocks(tmp_path / "a.html") == want


def test_wrapping_a_text_anywhere_changes_nothing():
    rng = random.Random(0)
    for _ in range(200):
        chinese = "".join(rng.choices("退货七天，。", k=12))
        assert (
            text.unwrapped("".join(one + rng.choice(["", "\n", "\n  "]) for one in chinese[:-1]) + chinese[-1])
            == chinese
        )
        english = rng.choices(["late", "refund,", "007", "é"], k=8)
        assert text.unwrapped("".join(one + rng.choice([" ", "\n", " \n "]) for one in english)).split() == english


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda folder: word(folder / "a.docx", paragraph("")), "Word document with no text"),
        (lambda folder: word(folder / "a.docx", "<w:p>"), "damaged Word document"),
    ],
)
def test_what_has_no_text_is_named(make, words, tmp_path):
    with pytest.raises(UserError, match=words):
        support.read(make(tmp_path))


def test_a_missing_library_gets_its_command(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"needs selectolax.*pip install .*'selectolax>="):
        (tmp_path / "a.html").write_text("<p>a")
        support.read(tmp_path / "a.html")


def test_a_folder_gives_its_documents_only_if_it_has_no_other_data(tmp_path, capsys):
    document = word(tmp_path / "a.docx", paragraph("a"))
    assert sources.find([str(tmp_path)]) == [document]
    rows = support.write_jsonl(tmp_path / "b.jsonl", [{"text": "b"}])
    assert sources.find([str(tmp_path)]) == [rows]
    assert f"name them after it: {tmp_path} {tmp_path}/*.docx" in capsys.readouterr().err
