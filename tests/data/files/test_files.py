"""A file as people really save it gives the same rows as a clean one."""

import csv
import gzip
import io
import json
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data import reading
from ascend_recipes.data.files.rows import MAX_CHARACTERS, MAX_DEPTH, MAX_MESSAGES
from tests.helpers.support import SHARED, chat, needs_shared, read, read_options, write_jsonl

PAIRS = [
    ("天空是什么颜色？", "蓝色，有时是灰色。"),
    ('Say "hi"; twice', "hi,\nhi | hi"),
    ("Pad 7", "007"),
    ("Null?", "None"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CLEAN = [chat(*pair) for pair in PAIRS]


def lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def table(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **options).writerows(rows)
    return out.getvalue()


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), out)
    return out.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


GRID = [("question", "answer"), *PAIRS]
FORMS = {
    "lines.jsonl": lines(ROWS),
    "lines.json": lines(CLEAN),
    "lines.txt": "\n\n" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "commas-and-comments.jsonl": "// exported\n" + lines(ROWS).replace("}\n", "},\n"),
    "joined.jsonl": "\ufeff" + lines(ROWS[:2]) + "\ufeff" + lines(ROWS[2:]).rstrip(),
    "bare-lists.jsonl": lines(record["messages"] for record in CLEAN),
    "array.jsonl": json.dumps(ROWS),
    "array-by-line.json": "[\n" + lines(ROWS).replace("}\n", "},\n") + "]",
    "indented.json": json.dumps(CLEAN, indent=2),
    "objects.json": lines(CLEAN, indent=1),
    "messages-by-line.json": "".join(
        '{"messages": [\n' + ",\n".join(map(json.dumps, r["messages"])) + "\n]}\n" for r in CLEAN
    ),
    "folded.json": lines(CLEAN).replace("}, {", "},\n  {"),
    "from.json": json.dumps([{"from": "web", **row} for row in ROWS]),
    "last-commas.json": json.dumps(ROWS, indent=1).replace('"\n }', '",\n }'),
    "wrapped.json": json.dumps({"tags": ["a"], "数据": ROWS, "total": 4}, indent=2),
    "packed.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "packed-in-secret.csv": gzip.compress(table(GRID).encode()),
    "plain.csv": table(GRID),
    "quoted.csv": table(GRID, quoting=csv.QUOTE_ALL),
    "padded.csv": "question , answer \n"
    + table(PAIRS, quoting=csv.QUOTE_ALL).replace('","', '" , "').replace('"\r', '" \r'),
    "fenced.csv": f"```csv\n{table(GRID)}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "tabs.tsv": table(GRID, "\t"),
    "pipes.txt": table(GRID, "|"),
    "title.csv": "sep=;\n"
    + table([["FAQ, March", ""], [], [" QUESTION ", "Answer"], *PAIRS[:2], ["", ""], *PAIRS[2:]], ";"),
    "titled-text.csv": table([["对话"], *GRID]),
    "two-exports.csv": table([*GRID[:3], GRID[0], *GRID[3:]]),
    "chinese.csv": table([["序号", "问题", "答案"], *([n, *pair] for n, pair in enumerate(PAIRS))]).encode("gb18030"),
    "bom.csv": table(GRID).encode("utf-8-sig"),
    "unicode.txt": table(GRID, "\t").encode("utf-16"),
    "gbk.jsonl": lines(ROWS).encode("gbk"),
    "book.xlsx": workbook(notes=[["Read me"]], one=[["FAQ"], [], *GRID[:3]], two=[GRID[0], [], *GRID[3:]]),
    "book.csv": workbook(only=[[None, *row] for row in GRID]),
    "rows.parquet": parquet(CLEAN),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name, tmp_path):
    assert read(saved(tmp_path, name, FORMS[name]))[:2] == (CLEAN, [])


@pytest.mark.parametrize("seed", range(40))
def test_random_cells_come_back_from_any_table_or_json(seed, tmp_path):
    rng = random.Random(seed)
    bits = [",", ";", "\t", "|", '"', "\n", " ", "，", "{", "]", "#", "\\", "é", "退款", "😀", "\u2028", "1.50", "N/A"]
    pairs = [
        tuple("x" + "".join(rng.choices(bits, k=rng.randint(0, 9))) + "x" for _ in "qa")
        for _ in range(rng.randint(1, 60))
    ]
    rows = [{"prompt": question, "response": answer} for question, answer in pairs]
    texts = [
        table([GRID[0], *pairs], rng.choice(",;\t|")),
        lines(rows),
        json.dumps({"rows": rows}, indent=rng.choice([None, 2])),
    ]
    for text in texts:
        path = saved(tmp_path, "rows.txt", text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert read(path)[:2] == ([chat(*pair) for pair in pairs], [])


def test_encodings_are_announced_and_can_be_named(tmp_path):
    text = table([GRID[0], ("Où est le café ?", "À gauche, près du pont.")])
    records, _, notices = read(saved(tmp_path, "a.csv", text.encode("cp1252")))
    assert records == [chat("Où est le café ?", "À gauche, près du pont.")]
    assert "read as cp1252" in notices[0]
    big5 = saved(tmp_path, "b.csv", "question,answer\n顏色,藍色\n".encode("big5"))
    assert read(big5, "--encoding", "big5") == ([chat("顏色", "藍色")], [], [])
    assert "broken character" in read(big5, "--encoding", "utf-8")[1][0].reason


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("shift_jis", ("返品はできますか", "はい、七日以内であれば返品できます。送料は無料です。")),
        ("big5", ("可以退貨嗎", "七天之內可以申請退貨，不需要說明理由。我們不收任何運費。")),
    ],
)
def test_japanese_and_traditional_chinese_are_not_read_as_gb18030(encoding, pair, tmp_path):
    text = f"question,answer\n{','.join(pair)}\n"
    assert read(saved(tmp_path, "a.csv", text.encode(encoding)))[0] == [chat(*pair)]


@pytest.mark.parametrize("text", ["€ déjà,é", "¿qué?,é", "meta charset=gb18030,你好"])
def test_valid_utf8_is_never_taken_for_another_encoding(text, tmp_path):
    assert read(saved(tmp_path, "a.csv", f"question,answer\n{text}\n")) == ([chat(*text.split(","))], [], [])


def test_json_values_stay_as_typed(tmp_path):
    typed = ['"seven"', "8", '"9"', '"2031-04-05"', "1.50", "1e3", "0", "false", "12345678901234567890"]
    records = read(saved(tmp_path, "a.jsonl", "".join(f'{{"prompt": "q", "output": {t}}}\n' for t in typed)))[0]
    assert records == [chat("q", text.strip('"')) for text in typed]


@pytest.mark.parametrize(
    ("name", "content", "line", "reason"),
    [
        ("a.jsonl", '{"q": "a", "a": \n' + lines(ROWS), 1, "not valid JSON"),
        ("a.jsonl", lines(ROWS) + '\n{"question": "cut', 6, "not valid JSON"),
        ("a.jsonl", lines(ROWS) + '{"q": "a", "a": "b", "a": "c"}', 5, "appears twice"),
        ("a.jsonl", lines(ROWS) + '{"q": "a", "a": "\\ud83d"}', 5, "broken character"),
        ("a.jsonl", lines(ROWS) + '"text"', 5, "not a JSON object"),
        ("a.json", json.dumps([{"q": 0, "a": 0}, *ROWS], indent=2).replace("0,", "0"), 2, "not valid JSON"),
        ("a.json", json.dumps({"data": [ROWS[0], {"q": "a", "a": None}, *ROWS[1:]]}, indent=1), 7, "answer is empty"),
        ("a.csv", table(GRID) + "Where?,Left, then right\n", 7, "more cells than the header"),
        ("a.csv", 'question,answer\nWhere?,"Left\n' + table(PAIRS), 2, "quote is not closed"),
        (
            "a.csv",
            'q,a\nHow?,"First\nClick "Save", then wait\nDone, thanks"\n' + table(PAIRS),
            2,
            "quote is not closed",
        ),
        ("a.csv", "q,a,\nWhere?,Left, then right\n" + table(PAIRS), 2, "more cells than the header"),
        ("a.xlsx", workbook(one=[*GRID, ["q", "#N/A"]]), 6, "answer is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_row_costs_only_itself_and_is_found_by_line(name, content, line, reason, tmp_path):
    records, (bad,), _ = read(saved(tmp_path, name, content))
    assert records == CLEAN
    assert bad.line == line
    assert reason in bad.reason


@pytest.mark.parametrize(
    ("content", "pair"),
    [
        ('q\ta\n"Hi" means?\tHello\n', ('"Hi" means?', "Hello")),
        ("q\ta\nContact?\tBy phone, chat, or email\n", ("Contact?", "By phone, chat, or email")),
        ("问题,答案\n格式？,图片，文本，视频\n", ("格式？", "图片，文本，视频")),
        ('q,a\nCode? ,"  x = 1\n  y = 2"\n', ("Code?", "  x = 1\n  y = 2")),
    ],
)
def test_cells_that_could_mislead(content, pair, tmp_path):
    assert read(saved(tmp_path, "a.csv", content))[0] == [chat(*pair)]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", " [\n]\n", "is empty"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("a.jsonl", "\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        ("a.txt", b"%PDF-1.7", "a damaged PDF"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as .xlsx"),
        ("a.docx", b"PK\x03\x04word/document.xml", "a damaged Word document"),
        ("a.pptx", b"PK\x03\x04ppt/presentation.xml", "zip archive or a document"),
        ("a.gz", gzip.compress(b"text" * 99)[:-9], "damaged gzip"),
        ("a.parquet", parquet(CLEAN)[:-20], "damaged Parquet"),
        ("a.json", json.dumps(ROWS)[:-30], "and what follows can't be read"),
        ("a.csv", "Report\nalpha;beta\nx;y\n", "seems to be: alpha, beta"),
        ("a.csv", "类型,提问内容,回复内容\n文本,怎么退款,点击退款\n文本,多久,三天\n", "seems to be: 类型, 提问内容"),
        ("a.csv", "role,content\nuser,hi\n", "--columns"),
        ("a.txt", "alpha\tbeta\nx\ty\n", "--columns"),
        ("a.csv", "question,answer,reply\nx,y,z\n", "answer or reply could be the response"),
        ("a.csv", "question,answer,answer\nx,y,z\n", "rename one"),
        ("a.csv", "question,answer\nx,y\n".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.py", "print(1)\n", "name it .txt"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_is_not_data_is_named_for_what_it_is(name, content, said, tmp_path):
    with pytest.raises(UserError, match=said) as refused:
        read(saved(tmp_path, name, content))
    assert name in str(refused.value)


def test_the_limits_on_one_row(tmp_path):
    def nested(depth):
        return '{"q": "a", "a": "b", "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n"

    rows = [{"text": "x" * MAX_CHARACTERS}, chat(*["x"] * (MAX_MESSAGES + 2)), chat(*["x"] * MAX_MESSAGES)]
    content = lines(rows) + nested(MAX_DEPTH) + nested(MAX_DEPTH + 1) + nested(100_000)
    records, bad, _ = read(saved(tmp_path, "a.jsonl", content))
    assert len(records) == 2
    assert [(entry.line, entry.reason.split()[0]) for entry in bad] == [
        (1, "longer"),
        (2, "more"),
        (5, "nested"),
        (6, "nested"),
    ]
    assert "longer than" in read(saved(tmp_path, "a.csv", "q,a\nx," + "y" * (MAX_CHARACTERS + 1)))[1][0].reason


@pytest.mark.parametrize(
    "text",
    ["[1] A note.\n\nText, with commas.\n", "段落。\n\n" * 3_000 + "完\n", "a line\n" * 9_000, "x" * 450_000 + "\n"],
    ids=len,
)
def test_plain_text_is_cut_into_rows_with_nothing_lost(text, tmp_path):
    records, bad, _ = read(saved(tmp_path, "book.txt", text))
    assert ("".join(record["text"] for record in records), bad) == (text, [])
    assert (len(records) > 1) == (len(text) > 5_000)


def test_invisible_differences_are_removed_or_reported(tmp_path):
    assert read(saved(tmp_path, "a.txt", "cafe\u0301 \r\n  b\r\n \r\n"))[0] == [{"text": "café\n  b\n"}]
    rows = [chat("a\u00a0b", "c"), chat("a", "c "), chat("a", 'a", }')]
    entries = list(reading.entries([write_jsonl(tmp_path / "a.jsonl", rows)], read_options(), print))
    assert [(json.loads(entry.record), len(entry.notes)) for entry in entries] == list(
        zip(rows, [1, 1, 0], strict=True)
    )


def test_parquet_does_not_lend_one_tool_the_parameters_of_another(tmp_path):
    def row(parameter):
        function = {"name": "f", "parameters": {"properties": {parameter: {"type": "string"}}}}
        return {**chat("q", "a"), "tools": [{"type": "function", "function": function}]}

    rows = [row("city"), row("n")]
    assert (
        read(saved(tmp_path, "a.parquet", parquet(rows)))[0] == read(write_jsonl(tmp_path / "a.jsonl", rows))[0] == rows
    )


@needs_shared
def test_the_collected_cases(tmp_path):
    for name, expected in json.loads((SHARED / "inputs/expected.json").read_bytes()).items():
        if expected.get("refused"):
            with pytest.raises(UserError):
                read(SHARED / "inputs" / name)
        else:
            assert read(SHARED / "inputs" / name)[0] == expected["rows"], name
