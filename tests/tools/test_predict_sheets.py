"""What `predict.py` gives back of the user's own file, and how our CSV files read back."""

import csv
import datetime
import errno
import gc
import gzip
import io
import json
import random
import re
import sys
import tempfile
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow.parquet
import pytest
import xlwt
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from ascend_recipes.data.files.rows import ONLY_TEXT
from tests.data.files.test_tables import merged_workbook
from tests.data.files.test_workbooks import changed
from tests.data.files.test_workbooks_pictures import floating
from tests.helpers import support, tickets
from tests.helpers.results import PREDICT
from tests.helpers.support import chat, file_size_limit, read_jsonl, refusal, run_script, tool_module, write_jsonl
from tests.stand_ins.chat_servers import completion, stand_in

DAY = datetime.datetime(2026, 3, 5)
LONGEST = "长" * 32_766 + "x"
PHONE = "+86 138 0013 8000"
# A row of each kind. The numbers are those of the rows that are asked.
GRID = [
    ["Tickets of March"],
    [],
    ["row", "question", None, "phone"],
    ["r1", "first", "unnamed", PHONE],
    [],
    ["r2", "- second", None, None, None, "a remark"],
    ["小计", None, "2"],
    ["row", "question", None, "phone"],
    ["r3", "two\nlines"],
    ["```"],
    ["合计", None, "3"],
]
ASKED = {4: "first", 6: "- second", 9: "two\nlines"}


@pytest.fixture
def predict(labeller, tmp_path):
    """Predicts with a server that answers with the question, and calls `predict.on_request` first."""

    def reply(_, body):
        if body["max_tokens"] > 1:
            run.on_request()
        return completion(content=body["messages"][-1]["content"])

    def run(data, name, *more, script=run_script):
        said = script(PREDICT, labeller, data, *more, "--output", tmp_path / name, *flags)
        return said or tmp_path / name

    run.on_request = lambda: None
    with stand_in(reply) as address:
        flags = ["--endpoint", address, "--endpoint_model", "m", "--free_answers"]
        yield run


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as out:
        csv.writer(out, **dialect).writerows(rows)
    return path


def write_xls(path, rows):
    book = xlwt.Workbook()
    sheet = book.add_sheet("March")
    for number, row in enumerate(rows):
        for column, value in enumerate(row):
            sheet.write(number, column, value, xlwt.easyxf(num_format_str="yyyy-mm-dd" if value == DAY else "General"))
    book.save(path)
    return path


def grid_of(path):
    """A CSV file's or a first sheet's cells, with None for an empty one."""
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).worksheets[0].values]
    with path.open(encoding="utf-8-sig", newline="") as lines:
        return [[cell or None for cell in row] for row in csv.reader(lines)]


def parts_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_part(path, name, change):
    parts = parts_of(path)
    parts[name] = change(parts.get(name, b"").decode()).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for part, data in parts.items():
            archive.writestr(part, data)


def typed_workbook(path):
    """A workbook with a cell of each type, and with what only a copy can keep."""
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(["question", "value"])
    values = [123456789012, True, DAY, "#N/A", "=1+2", "=2+3", "site", LONGEST, 7, "=typed"]
    for number, value in enumerate(values, 2):
        sheet.append([f"q{number}", value])
    sheet["B2"].number_format, sheet["B10"].number_format, sheet["B11"].data_type = "#,##0", "000", "s"
    sheet["B8"].hyperlink, sheet["B8"].comment = "https://example.com/a?b=1&c=2", Comment("checked", "Ann")
    sheet["B1"].font, sheet.column_dimensions["A"].width = Font(bold=True), 44
    book.create_sheet("Notes")["A1"] = "=Sheet!B2"
    book.save(path)
    edit_part(path, "xl/worksheets/sheet1.xml", lambda xml: re.sub(r"(<f>1\+2</f>)<v ?(/>|></v>)", r"\1<v>3</v>", xml))
    return path


@pytest.mark.parametrize("output", [".xlsx", ".csv", ".jsonl"])
@pytest.mark.parametrize("kind", [".xlsx", ".xls", ".csv", ".tsv"])
def test_every_row_of_a_table_comes_back_in_its_place(kind, output, predict, tmp_path, capsys):
    data, rows = tmp_path / f"in{kind}", GRID
    if kind == ".xlsx":
        tickets.write_workbook(data, March=rows)
    elif kind == ".xls":
        write_xls(data, rows)
    else:
        rows = [row[:4] for row in GRID]  # in CSV, a cell beyond the header makes a row doubtful
        write_csv(data, rows, delimiter="," if kind == ".csv" else "\t")
    out, width = predict(data, f"out{output}"), max(map(len, rows))
    expected = [[*row, *[None] * (width - len(row))] for row in rows]
    if output == ".jsonl":
        lines = read_jsonl(out)
        assert [[cell or None for cell in line.values()][:width] for line in lines] == expected[:2] + expected[3:]
        assert [(line["row_2"], line["prediction"]) for line in lines] == [
            (number, ASKED.get(number)) for number in range(1, 12) if number != 3
        ]
    else:
        for number, row in enumerate(expected, 1):
            if output == ".csv" and kind.startswith(".xls"):  # text that was no CSV cell must not become a formula
                row[:] = [f"'{cell}" if cell in (PHONE, "- second") else cell for cell in row]
            answer = "'- second" if (number, output) == (6, ".csv") else ASKED.get(number)
            row += [answer, None, str(number) if output == ".csv" else number] if answer else [None] * 3
        expected[2][width:] = ["prediction", "confidence", "row_2"]
        assert grid_of(out) == expected
    said = capsys.readouterr().err
    assert ("3 rows to answer" in said, "header again: 5 rows" in said, "no whole answer" in said) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("output", [".xlsx", ".csv", ".jsonl"])
def test_the_rows_of_other_files_have_the_numbers_that_an_editor_shows(output, predict, tmp_path):
    rows = [{"question": "a"}, {"question": "b"}]
    (tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "line.json").write_text(json.dumps(rows))
    (tmp_path / "indented.json").write_text(json.dumps(rows, indent=1))
    (tmp_path / "in.txt.gz").write_bytes(gzip.compress(b"a\n\nb\n"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    numbers = {
        "in.jsonl": [1, 3],
        "line.json": [1, 2],
        "indented.json": [2, 5],
        "in.txt.gz": [1, 3],
        "in.parquet": [1, 2],
    }
    out = predict(tmp_path / "in.jsonl", f"out{output}", *(tmp_path / name for name in list(numbers)[1:]))
    if output == ".jsonl":
        lines = read_jsonl(out)
    else:
        grids = [grid_of(out)] if output == ".csv" else [list(sheet.values) for sheet in openpyxl.load_workbook(out)]
        lines = [dict(zip(grid[0], row, strict=False)) for grid in grids for row in grid[1:]]
    assert len(lines) == 11  # with the text file's blank line
    assert [(line["prediction"], int(line["row"])) for line in lines if line.get("prediction")] == [
        pair for of_a_file in numbers.values() for pair in zip("ab", of_a_file, strict=True)
    ]


def test_a_workbook_comes_back_as_a_copy_of_itself(predict, tmp_path, capsys):
    data = typed_workbook(tmp_path / "in.xlsx")
    out = predict(data, "out.xlsx")
    for values_only in (False, True):
        before, after = (openpyxl.load_workbook(path, data_only=values_only).active for path in (data, out))
        for cell in (cell for row in before for cell in row):
            kept = after[cell.coordinate]
            assert (kept.value, kept.data_type, kept.number_format) == (cell.value, cell.data_type, cell.number_format)
    assert (after["B6"].value, after["B9"].value, after["B8"].hyperlink.target[-7:]) == (3, LONGEST, "b=1&c=2")
    assert (after.column_dimensions["A"].width, after["C1"].font.bold, after["C2"].number_format) == (44, True, "@")
    edited = {name for name, part in parts_of(out).items() if part != parts_of(data)[name]}
    assert not edited & {"xl/worksheets/sheet2.xml", "xl/comments/comment1.xml", "xl/sharedStrings.xml"}
    assert list(parts_of(out)) == list(parts_of(data))
    assert "even if hidden: Notes." in capsys.readouterr().err


def test_a_workbooks_cells_keep_their_types_in_the_other_outputs(predict, tmp_path):
    data, link = typed_workbook(tmp_path / "in.xlsx"), "https://example.com/a?b=1&c=2"
    lines = read_jsonl(predict(data, "out.jsonl"))
    assert [line["value"] for line in lines] == [
        *(123456789012, True, "2026-03-05 00:00:00", "#N/A", 3, "=2+3", "site", LONGEST, "007", "=typed")
    ]
    assert [line["value.link"] for line in lines] == [*[None] * 6, link, *[None] * 3]
    assert [row[1] for row in grid_of(predict(data, "out.csv"))[1:]] == [
        *("123,456,789,012", "TRUE", "2026-03-05 0:00:00", "#N/A", "3", "'=2+3", "site", LONGEST, "007", "'=typed")
    ]
    old = write_xls(tmp_path / "old.xls", [["question", "yes", "day"], ["q", False, DAY]])
    first, second = openpyxl.load_workbook(predict(data, "out.xlsx", old))
    assert [(cell.value, cell.data_type) for cell in first["B"][1:]] == [
        *((123456789012, "n"), (True, "b"), (DAY, "d"), ("#N/A", "e"), (3, "n"), ("=2+3", "s"), ("site", "s")),
        *((LONGEST, "s"), (7, "n"), ("=typed", "s")),
    ]
    assert (first["B2"].number_format, first["B10"].number_format, first["F8"].value) == ("#,##0", "000", link)
    assert [cell.value for cell in second[2][:3]] == ["q", False, DAY]


def test_values_of_parquet_keep_their_types_in_a_workbook(predict, tmp_path):
    row = {"question": "q", "yes": True, "day": DAY, "sum": Decimal("1.50"), "big": 10**12, "id": 10**17 + 1}
    row |= {"zoned": DAY.replace(tzinfo=datetime.UTC), "tags": ["a"]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "in.parquet")
    cells = openpyxl.load_workbook(predict(tmp_path / "in.parquet", "out.xlsx")).active[2]
    as_text = [str(row["id"]), "2026-03-05 00:00:00+00:00", '["a"]']
    assert [cell.value for cell in cells[:8]] == ["q", True, DAY, 1.5, 10**12, *as_text]
    assert [cell.number_format for cell in cells[3:5]] == ["0.00", "0"]


def test_a_question_with_no_value_gets_the_true_reason(predict, tmp_path):
    rows = [["question", "answer"], ['="a"&"b"', "x"], ["#N/A", "x"], ['=""'], ["fine", "=A2"]]
    data = tickets.write_workbook(tmp_path / "in.xlsx", March=rows)
    edit_part(data, "xl/worksheets/sheet1.xml", lambda xml: xml.replace('<c r="A4"', '<c r="A4" t="str"'))
    reasons = [(line["reason"] or "").partition(";")[0] for line in read_jsonl(predict(data, "out.jsonl"))]
    assert reasons == ['"question" is a formula with no stored value', '"question" holds the error #N/A', "", ""]
    assert [entry.line for entry in support.read(data)[1] if "no stored value" in entry.reason] == [2, 5]  # in training


def test_the_new_columns_are_free_visible_and_sorted_with_the_rest(predict, tmp_path):
    book = openpyxl.Workbook()
    filtered, listed = book.active, book.create_sheet("Listed")
    for sheet in book:
        for row in (["question", "note"], ["a", "x"], ["b"], ["c"]):
            sheet.append(row)
    filtered.auto_filter.ref = "A1:B4"
    filtered.merge_cells("B2:C2")
    filtered["E3"].font = filtered["Z3"].font = Font(bold=True)
    filtered.column_dimensions.group("D", "XFD", hidden=True)
    listed.add_table(Table(displayName="Tickets", ref="A1:B4"))
    book.save(tmp_path / "in.xlsx")
    filtered, listed = openpyxl.load_workbook(predict(tmp_path / "in.xlsx", "out.xlsx"))
    assert [cell.value for cell in filtered["D"]] == ["prediction", "a", "b", "c"]
    assert (filtered.auto_filter.ref, str(filtered.merged_cells), filtered["Z3"].font.bold) == ("A1:F4", "B2:C2", True)
    assert [(one.min, one.max, one.hidden) for one in filtered.column_dimensions.values()] == [
        *((4, 6, False), (7, 16_384, True))
    ]
    assert b"$A$1:$F$4" in parts_of(tmp_path / "out.xlsx")["xl/workbook.xml"]
    table = listed.tables["Tickets"]
    assert (table.ref, table.autoFilter.ref, table.column_names) == ("A1:E4", "A1:E4", [c.value for c in listed[1]])


def test_a_sheet_as_other_programs_store_it(predict, tmp_path):
    """Its tags have a prefix, no cell states its place, a merged row is not stored, and the workbook has macros."""
    data = tickets.write_workbook(tmp_path / "in.xlsm", March=[["x"]])
    first, second, third = (
        f'<x:c t="inlineStr"><x:is><x:t>{t}</x:t></x:is></x:c>' for t in ("question", "a", "b&#13;c")
    )
    sheet = (
        '<x:worksheet xmlns:x="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><x:sheetData>'
        f'<x:row spans="1:1">{first}</x:row><x:row>{second}</x:row><x:row r="4">{third}</x:row></x:sheetData>'
        '<x:mergeCells><x:mergeCell ref="A2:A3"/></x:mergeCells></x:worksheet>'
    )
    edit_part(data, "xl/worksheets/sheet1.xml", lambda _: sheet)
    edit_part(data, "xl/vbaProject.bin", lambda _: "macros")
    plain, with_macros = "openxmlformats-officedocument.spreadsheetml.sheet.main", "ms-excel.sheet.macroEnabled.main"
    edit_part(data, "[Content_Types].xml", lambda xml: xml.replace(plain, with_macros))
    out = predict(data, "out.xlsx")
    assert grid_of(out)[1:] == [["a", "a", None, 2], [None, "a", None, 3], ["b\rc", "b_x000D_c", None, 4]]
    assert (plain.encode() in parts_of(out)["[Content_Types].xml"], "xl/vbaProject.bin" in parts_of(out)) == (
        True,
        False,
    )


def test_a_workbook_with_no_free_columns_is_refused_before_any_request(predict, tmp_path):
    data = tickets.write_workbook(tmp_path / "in.xlsx", March=[["question"], ["a", *[None] * 16_382, "stray"]])
    asked = []
    predict.on_request = lambda: asked.append(1)
    assert ("no columns are left" in predict(data, "out.xlsx", script=refusal), asked) == (True, [])


def test_a_header_with_no_row_below_it_is_refused(predict, tmp_path):
    data = write_csv(tmp_path / "in.csv", [["question"], [], ["Total"]])
    assert f"no row to answer below the header of {data}" in predict(data, "out.csv", script=refusal)
    assert list(tmp_path.iterdir()) == [data]


def test_the_users_csv_cells_stay_as_they_were_unless_they_could_do_harm(predict, tmp_path):
    harmless = [PHONE, "+1 (555) 010-0000", "-5 °C", "- step one", "@ann", " padded ", "007", "'+86 138", "'tis"]
    harmful = [
        "=1+1",
        " =A1",
        "＝1",
        "=cmd|' /C calc'!A0",
        "-2+3+cmd|' /C calc'!A0",
        "@SUM(1)",
        "+LOG10(9)",
        "-[a]b!A1",
    ]
    data = write_csv(tmp_path / "in.csv", [["question", "cell"], *(["q", cell] for cell in harmless + harmful)])
    expected = [*harmless, *(f"'{cell}" for cell in harmful)]
    assert [row[1] for row in grid_of(predict(data, "out.csv"))[1:]] == expected
    assert [row[1] for row in grid_of(predict(tmp_path / "out.csv", "again.csv"))[1:]] == expected
    assert {cell.data_type for cell in openpyxl.load_workbook(predict(data, "out.xlsx")).active["B"]} == {"s"}


def awkward_texts(seed):
    rng = random.Random(seed)
    pieces = [*"''=+-@＝\t \n\",;|(", "a", "5", "订", "°C", "1/2"]
    texts = ("".join(rng.choices(pieces, k=rng.randint(1, 5))).strip() for _ in range(150))
    return ["- step one", "-5 °C", PHONE, "=1+1", "'=1+1", "''-x", "'tis", "'=' assigns", "007", *filter(None, texts)]


def answers_in(path, *flags):
    records, rejected, _ = support.read(path, *flags)
    assert not rejected
    return [record["messages"][-1]["content"] for record in records]


def is_safe(path):
    """Whether every cell that starts as a formula does is only a number."""
    cells = [(cell or "").strip() for row in grid_of(path) for cell in row]
    return all(re.fullmatch(r"[-+][\d.,]*", cell) for cell in cells if cell.startswith(tuple("=+-@＝")))


@pytest.mark.parametrize("seed", range(2))
def test_the_csv_files_that_we_write_read_back_as_they_were_meant(seed, predict, tmp_path):
    texts, write_pairs = awkward_texts(seed), tool_module("_pairing.writing").WRITERS[".csv"]
    for columns in (("question", "answer", "source"), ("question", "answer", "source", "quote")):
        source = "manual.pdf, page 2" if "quote" in columns else "asked.csv:2"
        write_pairs(tmp_path / "pairs.csv", columns, [{"question": "q", "answer": t, "source": source} for t in texts])
        assert (answers_in(tmp_path / "pairs.csv"), is_safe(tmp_path / "pairs.csv")) == (texts, True)

    for_excel = tool_module("ascend_recipes.data.files.writing.cells").for_excel
    header = ["line", "question", "expected", "before", "after", "right", "confidence"]
    write_csv(tmp_path / "rows.csv", [header, *([2, "q", for_excel(text)] for text in texts)])
    assert answers_in(tmp_path / "rows.csv", "--columns", "response=expected") == texts

    texts = texts[:40]
    out = predict(write_jsonl(tmp_path / "in.jsonl", [{"question": text} for text in texts]), "out.csv")
    records = support.read(out, "--columns", "response=prediction")[0]
    assert (records, is_safe(out)) == ([chat(text, text) for text in texts], True)


def test_only_our_own_csv_files_lose_apostrophes(predict, tmp_path):
    texts = ["'- step one", "'=' assigns", "'tis"]
    for header, source in ((["question", "answer", "note"], "a.csv:2"), (["question", "answer", "source"], "FAQ")):
        assert answers_in(write_csv(tmp_path / "own.csv", [header, *(["q", text, source] for text in texts)])) == texts
    # As release 0.1 wrote it, and as Excel saves that after a person has added a column and a row.
    old = "checked,question,answer,source\r\n是,q,'- step one,f.csv:2\r\n,q,'tis,f.csv:3\r\n,q,'=' assigns,\r\n"
    (tmp_path / "old.csv").write_bytes(old.encode("gbk"))
    assert answers_in(tmp_path / "old.csv", "--columns", "ignore=checked") == ["- step one", "'tis", "'=' assigns"]
    out = predict(write_csv(tmp_path / "in.csv", [["question"], ["'=' assigns"]]), "out.csv")
    assert support.read(out, "--columns", "response=prediction")[0] == [chat("'=' assigns", "'=' assigns")]


@pytest.mark.parametrize("change", ["sorted", "appended", "deleted", "half saved"])
def test_an_answer_stands_beside_its_row_whatever_happens_to_the_input(change, predict, tmp_path, capsys):
    lines = [f"q{number}\n" for number in range(6)]
    data = write_csv(tmp_path / "in.csv", [["question"], *([line.strip()] for line in lines)])
    other = write_csv(tmp_path / "other.csv", [["question"], ["q6"]])
    later = {"sorted": lines[::-1], "appended": [*lines, "new\n"], "half saved": lines[:2]}

    def edit():
        if change == "deleted":
            data.unlink(missing_ok=True)
        else:
            data.write_text("".join(["question\n", *later[change]]))

    predict.on_request = edit
    rows = read_jsonl(predict(data, "out.jsonl", other, "--batch_size", 1))
    assert [(row["question"], row["prediction"]) for row in rows] == [(f"q{n}", f"q{n}") for n in range(7)]
    assert (rows[0]["source"], f"\n{data} changed while" in capsys.readouterr().err) == ("in.csv", True)
    assert {path.name for path in tmp_path.iterdir()} <= {"in.csv", "other.csv", "out.jsonl"}


def test_a_text_is_cut_only_beyond_what_a_cell_holds(tmp_path):
    texts = [LONGEST, "\x1b" + LONGEST[1:], LONGEST + "y"]
    rows = [{"question": "q", "answer": text} for text in texts]
    tool_module("_pairing.writing").WRITERS[".xlsx"](tmp_path / "out.xlsx", ["question", "answer"], rows)
    *whole, cut = answers_in(tmp_path / "out.xlsx")
    assert (whole, len(cut), cut[-21:]) == (texts[:2], 32_767, " too long for a cell]")


@pytest.mark.parametrize("writer", ["copy", "new"])
def test_a_workbook_that_finds_no_room_raises_one_plain_error(writer, tmp_path, monkeypatch):
    rng, complaints = random.Random(0), []
    texts = [rng.randbytes(30).hex() for _ in range(100)]
    data = tickets.write_workbook(tmp_path / "in.xlsx", March=[["question"], *([text] for text in texts)])
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # as good as a full one
    package, out = (
        tool_module("_predicting.workbook_parts").Package(io.BytesIO(data.read_bytes())),
        tmp_path / "out.xlsx",
    )
    columns = tool_module("_predicting.sheet_extension").NewColumns(1, 2, ["answer"])
    copy, new = tool_module("_predicting.workbook_copy").write, tool_module("_pairing.writing").WRITERS[".xlsx"]

    def write():
        if writer == "copy":
            copy(out, package, [("March", columns, enumerate([["answer"], *([text] for text in texts)], 1))])
        else:
            new(out, ["question", "answer"], [{"question": text, "answer": text} for text in texts])

    outcomes = set()
    for limit in range(0, 32_000, 1_500):
        try:
            with file_size_limit(limit):
                write()
        except OSError as error:
            outcomes.add(error.errno)
        else:
            outcomes.add(answers_in(out) == texts)
    out.unlink()
    out.symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        write()
    gc.collect()
    assert (outcomes, complaints) == ({errno.EFBIG, True}, [])
    assert (sorted(tmp_path.iterdir()), tempfile.tempdir) == ([data, out], str(tmp_path / "absent"))


def test_answers_that_can_not_join_an_excel_table_are_announced(predict, tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in (["id", "question", None, "a note"], ["1", "first"], ["2", "second"]):
        book.active.append(row)
    book.active.add_table(Table(displayName="Tickets", ref="A1:B3"))
    book.save(tmp_path / "in.xlsx")
    sheet = openpyxl.load_workbook(predict(tmp_path / "in.xlsx", "out.xlsx")).active
    assert (sheet.tables["Tickets"].ref, sheet["E3"].value) == ("A1:B3", "second")
    assert "could not join an Excel table" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [".xlsx", ".csv"])
def test_the_new_names_stand_in_the_last_row_of_a_header(kind, predict, tmp_path):
    rows, data = (
        [["编号", "问题", "客户", None], [None, None, "姓名", "电话"], ["1", "q1", "a", "b"]],
        tmp_path / f"in{kind}",
    )
    if kind == ".csv":
        write_csv(data, rows)
    else:
        data.write_bytes(merged_workbook(rows, "A1:A2", "B1:B2", "C1:D1"))
    out = predict(data, f"out{kind}")
    assert [row[:5] for row in grid_of(out)] == [[*rows[0], None], [*rows[1], "prediction"], [*rows[2], "q1"]]
    assert support.read(out, "--columns", "response=prediction")[0] == [chat("q1", "q1")]
    assert read_jsonl(predict(data, "out.jsonl")) == [
        {"编号": "1", "问题": "q1", "姓名": "a", "电话": "b", "prediction": "q1", "confidence": None, "row": 3}
    ]


def test_a_row_with_a_picture_gets_a_reason_and_keeps_its_picture(predict, tmp_path):
    data = tmp_path / "in.xlsx"
    data.write_bytes(floating("B2", rows=[["question", "receipt"], ["How much?"], ["When?"]]))
    out = predict(data, "out.xlsx")
    _, refused, answered = grid_of(out)
    assert (refused[2], refused[4].startswith(ONLY_TEXT), answered[2]) == (None, True, "When?")
    for part in ("xl/media/image1.png", "xl/drawings/drawing1.xml"):
        assert parts_of(out)[part] == parts_of(data)[part]
    assert grid_of(predict(data, "again.xlsx", "--columns", "ignore=receipt"))[1][2] == "How much?"


def test_hidden_rows_are_asked_and_all_that_is_hidden_or_struck_comes_back(predict, tmp_path):
    def change(sheet):
        sheet.row_dimensions[2].hidden = sheet.column_dimensions["B"].hidden = True
        sheet["A3"].font = Font(strike=True)

    data = tmp_path / "in.xlsx"
    data.write_bytes(changed([["question", "context"], ["filtered", "secret"], ["old"]], change))
    assert [[*row[:3], row[4]] for row in grid_of(predict(data, "out.csv"))[1:]] == [
        ["filtered", "secret", "filtered", None],
        ["old", None, None, '"question" is struck through'],
    ]
