"""A file that expands beyond reason is refused quickly, and one that is merely large is read."""

import collections
import functools
import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files import file_rows, json_rows, limits, opening
from ascend_recipes.data.files.workbooks import excel
from ascend_recipes.data.schemas.columns import Columns
from tests.data.files.test_files import CLEAN, FORMS, GRID, ROWS, lines, parquet, saved, workbook
from tests.helpers.support import ROOT, chat, read

MIB = 2**20
SHEET = "xl/worksheets/sheet1.xml"
COUNT_ROWS_IN_2_GB = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from pathlib import Path
from ascend_recipes.base import console
from ascend_recipes.data.files import file_rows
from ascend_recipes.data.schemas import columns
console.run(lambda: print(sum(1 for _ in file_rows.read(Path(sys.argv[1]), columns.Columns(), None, print))))
"""


def count_rows_in_2_gb(path, timeout):
    command = [sys.executable, "-c", COUNT_ROWS_IN_2_GB, path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout, check=False)


def gzip_of_repeats(mib):
    return gzip.compress(b'{"q": "a", "a": "b"}'.ljust(MIB - 1) + b"\n") * mib


def with_more_rows(content, rows_xml):
    """The workbook, with these pieces of XML after its last row."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            before, end, after = old.read(name).partition(b"</sheetData>")
            with new.open(name, "w") as part:
                part.writelines([before, *(rows_xml if name == SHEET else []), end, after])
    return out.getvalue()


def workbook_of_padding(mib):
    return with_more_rows(workbook(faq=GRID), [b"<row/>" * (MIB // 6)] * mib)


def workbook_of_one_merged_text(mib):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.active.append(GRID[0])
    book.active.append(["q", "x" * 2**14])
    book.active.merged_cells.add(f"B2:B{mib * 64}")
    book.active.cell(mib * 64, 1, "q")
    book.save(out)
    return out.getvalue()


def parquet_of_repeats(mib, **options):
    out, batch = io.BytesIO(), pa.table({"text": ["x" * 2**14] * 64})
    pyarrow.parquet.write_table(pa.concat_tables([batch] * mib), out, compression="zstd", **options)
    return out.getvalue()


def parquet_of_one_category(mib):
    out, column = io.BytesIO(), pa.DictionaryArray.from_arrays([0] * (64 * mib), ["x" * 2**14])
    pyarrow.parquet.write_table(pa.table({"text": column}), out, compression="zstd")
    return out.getvalue()


EXPANDING = {
    "a.jsonl.gz": gzip_of_repeats,
    "padded.xlsx": workbook_of_padding,
    "merged.xlsx": workbook_of_one_merged_text,
    "packed.parquet": lambda mib: parquet_of_repeats(mib, use_dictionary=False),
    "dictionary.parquet": parquet_of_repeats,
    "category.parquet": parquet_of_one_category,
    "a.parquet.gz": lambda mib: gzip.compress(parquet_of_repeats(mib)),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_file_that_expands_too_far_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", MIB)
    with pytest.raises(UserError, match=f"{name} expands to .* more than 300 times its size.*plain JSONL"):
        read(saved(tmp_path, name, EXPANDING[name](4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPANDING)
def test_gigabytes_are_refused_in_ten_seconds_and_little_memory(name, tmp_path):
    content = EXPANDING[name](10_240 if name == "a.jsonl.gz" else 1_024)
    ended = count_rows_in_2_gb(saved(tmp_path, name, content), timeout=10)
    assert ended.stderr.startswith(f"Error: {tmp_path / name} expands to")


@pytest.mark.slow
def test_a_line_that_does_not_fit_in_memory_is_refused(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write(lines([{"q": "q" * 5_000, "a": "a"}] * 60).encode())
        file.truncate(3 * 2**30)
    ended = count_rows_in_2_gb(tmp_path / "a.jsonl", timeout=60)
    assert ended.stderr.startswith(f"Error: {tmp_path / 'a.jsonl'} does not fit in this machine's memory. Split it")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_hundreds_of_megabytes_of_ordinary_rows_are_read(name, tmp_path):
    rng = random.Random(0)
    rows = [{"system": "Be brief. " * 800, "q": rng.randbytes(150).hex(), "a": "b"} for _ in range(35_000)]
    assert sum(len(row["system"]) for row in rows) > limits.ALWAYS_ALLOWED_BYTES
    content = parquet(rows) if name == "a.parquet" else gzip.compress(lines(rows).encode())
    assert count_rows_in_2_gb(saved(tmp_path, name, content), timeout=120).stdout == "35000\n"


@pytest.mark.parametrize("name", ["packed.jsonl.gz", "book.xlsx", "rows.parquet"])
def test_ordinary_expansion_is_allowed_at_any_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 0)
    assert read(saved(tmp_path, name, FORMS[name]))[0] == CLEAN


WRAPPED = json.dumps({"data": ROWS})


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("STREAMED", "a.jsonl", FORMS["lines.jsonl"]),
        ("GZIPPED", "a.jsonl.gz", FORMS["packed.jsonl.gz"]),
        ("SHEETS", "a.xlsx", FORMS["book.xlsx"]),
        ("PACKAGE", "a.xlsx", FORMS["book.xlsx"]),
        ("PACKAGE", "a.pdf", b"%PDF-1.4" + b" " * 100),
        ("OLD_WORKBOOK", "a.xls", b"\xd0\xcf\x11\xe0" + b" " * 100),
        ("WEB_PAGE", "a.html", "<p>Returns are free.</p>" * 5),
        ("WHOLE_JSON", "a.json", WRAPPED),
    ],
    ids=lambda value: value if str(value).isupper() else "",
)
def test_a_file_over_the_limit_of_its_kind_is_refused(kind, name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, kind, replace(getattr(limits, kind), most_bytes=50))
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 20)
    with pytest.raises(
        UserError, match=f"{name} has .* the limit for {getattr(limits, kind).described}.*(Split|Save) it"
    ):
        read(saved(tmp_path, name, content))


def test_a_small_word_file_of_too_much_text_is_refused_before_it_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", b"<w:p/>" * (limits.WORD_TEXT.most_bytes // 6 + 1))
    with pytest.raises(UserError, match="the limit for a Word file's XML is 64"):
        read(tmp_path / "a.docx")


LARGE = {
    "a.jsonl": lambda row, count: f"{json.dumps(row)}\n" * count,
    "a.jsonl.gz": lambda row, count: gzip.compress(f"{json.dumps(row)}\n".encode() * count, 1),
    "a.json": lambda row, count: json.dumps([row] * count),
    "indented.json": lambda row, count: json.dumps([row] * count, indent=2),
    "a.csv": lambda row, count: "question,answer\n" + f"{row['question']},{row['answer']}\n" * count,
    "a.txt": lambda row, count: f"{row['question']}\n\n{row['answer']}\n\n" * count,
}


@pytest.mark.parametrize("name", LARGE)
def test_a_text_file_is_not_held_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 20_000)
    monkeypatch.setattr(opening, "_CHUNK_BYTES", 2**14)
    monkeypatch.setattr(limits, "_CHUNK_BYTES", 2**14)
    path = saved(tmp_path, name, LARGE[name]({"question": "Where is it? " * 300, "answer": "At the door."}, 1_500))
    rows_of = functools.partial(file_rows.read, path, Columns(), None, print)
    assert sum(1 for _ in rows_of()) >= 700  # which also imports what it needs
    tracemalloc.start()
    try:
        collections.deque(rows_of(), maxlen=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1_500 * 3_900 / 3


@pytest.mark.parametrize("seed", range(30))
def test_json_that_is_read_in_parts_gives_the_rows_and_lines_that_it_gives_whole(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    rows = [{"q": f"问{number}" * rng.randint(1, 9), "a": "a]}"} for number in range(60)]
    texts = [json.dumps(row, indent=2, ensure_ascii=False) for row in rows]
    if seed % 2:
        texts[rng.randrange(55)] = rng.choice(['{\n  "q": "a",\n  "a": "b",\n}', '{\n  "q": oops\n}'])
    form = rng.choice(["[\n%s\n]", "%s", "// rows\n[\n%s\n]\n", "%s" if seed % 2 else '{"data": [%s]}'])
    path = saved(tmp_path, "a.json", form % ",\n".join(texts))

    def found():
        return [(row.line, row.value, str(row.fault)) for row in file_rows.read(path, Columns(), None, print)]

    whole = found()
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", rng.randint(100, 400))
    assert len(whole) == 60
    assert found() == whole


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030", "utf-16"])
@pytest.mark.parametrize("padding", range(4))
def test_the_encoding_is_found_however_late_it_shows(encoding, padding, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_CHUNK_BYTES", 128)
    rows = [("q" * (padding + 1), "a")] * 90 + [("七天之内可以退货吗😀", "可以退货，不需要说明理由")] * 30
    text = "question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in rows)
    assert read(saved(tmp_path, "a.csv", text.encode(encoding)))[0] == [chat(*row) for row in rows]


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    path = saved(tmp_path, "a.jsonl", lines(ROWS))
    rows = file_rows.read(path, Columns(), None, print)
    next(rows)
    path.write_text(lines(ROWS[::-1] * 2))
    with pytest.raises(UserError, match="changed while it was read"):
        list(rows)


def test_a_styled_empty_cell_far_away_adds_no_cells_and_no_rows():
    book, out = openpyxl.load_workbook(io.BytesIO(workbook(faq=GRID))), io.BytesIO()
    for place in ("XFD1", "XFD3", "XFD1048576"):
        book.active[place].number_format = "0.00"
    book.active.merged_cells.add("XFD1:XFD1048576")
    book.save(out)
    ((_, _, rows),) = excel.sheets(out)
    assert [tuple(cells) for _, cells, _ in rows] == GRID
