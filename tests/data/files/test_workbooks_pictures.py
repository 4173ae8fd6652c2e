"""A row with a picture is refused, however its workbook stores the picture."""

import io
import re
import struct
import zipfile

import PIL.Image
import pytest
from openpyxl.chart import BarChart
from openpyxl.drawing.image import Image
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor

from ascend_recipes.data.files import file_rows
from ascend_recipes.data.files.rows import ONLY_TEXT
from ascend_recipes.data.files.tables.marks import Place
from ascend_recipes.data.files.workbooks import old_excel
from ascend_recipes.data.schemas.prompt_rows import PromptColumns
from tests.data.files.test_files import saved, table, workbook
from tests.data.files.test_tables import advised_flag, old_workbook
from tests.data.files.test_workbooks import changed
from tests.helpers.support import chat, read

ROWS = [["question", "answer", "receipt"], ["How much?", "42"], ["When?", "Today"], ["Who?", "Ann"]]
RECORDS = [chat(*row) for row in ROWS[1:]]
WPS = 'DISPIMG("ID_1A",1)'
POINT = 12_700


def picture(kind="png"):
    out = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(out, kind)
    return out


def floating(*anchors, rows=ROWS, merge=None):
    def change(sheet):
        for anchor in anchors:
            sheet.add_image(Image(picture()), anchor)
        if merge:
            sheet.merge_cells(merge)

    return changed(rows, change)


def with_cell(attributes, content, **more_parts):
    """A workbook whose cell C2 is stored so."""
    source, out = zipfile.ZipFile(io.BytesIO(workbook(faq=[ROWS[0], [*ROWS[1], 0], *ROWS[2:]]))), io.BytesIO()
    cell = f'<c r="C2" {attributes}>{content}</c>'.encode()
    with zipfile.ZipFile(out, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, re.sub(rb'<c r="C2".*?</c>', cell, source.read(name)))
        for name, part in more_parts.items():
            archive.writestr(f"xl/richData/{name}.xml", part)
    return out.getvalue()


def rich_value(kind):
    return with_cell(
        't="e" vm="1"', "<v>#VALUE!</v>", rdrichvaluestructure=f'<rvStructures><s t="{kind}"/></rvStructures>'
    )


def old_floating(book):
    book.get_sheet(0).insert_bitmap_data(picture("bmp").getvalue(), 1, 2)


WITH_WPS_TEXT = [ROWS[0], [*ROWS[1], f"={WPS}"], *ROWS[2:]]
FORMS = {
    "floating.xlsx": floating("C2"),
    "grazing-the-header.xlsx": floating(
        TwoCellAnchor(_from=AnchorMarker(1, 45 * POINT, 0, 9 * POINT), to=AnchorMarker(3, 0, 2, POINT))
    ),
    "in-cell.xlsx": rich_value("_localImage"),
    "formula.xlsx": with_cell('t="e"', '<f>_xlfn.IMAGE("a.png")</f><v>#NAME?</v>'),
    "wps.xlsx": with_cell('t="str"', f"<f>_xlfn.{WPS}</f><v>={WPS}</v>"),
    "wps-with-no-value.xlsx": with_cell('t="str"', f"<f>_xlfn.{WPS}</f><v/>"),
    "floating.xls": old_workbook(old_floating, faq=ROWS),
    "wps.xls": old_workbook(faq=WITH_WPS_TEXT),
    "wps.csv": table(WITH_WPS_TEXT),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_row_with_a_picture_is_refused_unless_its_column_is_ignored(name, tmp_path):
    path = saved(tmp_path, name, FORMS[name])
    records, (bad,), notices = read(path)
    assert (records, notices, bad.line, bad.detail) == (RECORDS[1:], [], 2, "a picture in cell C2")
    assert bad.reason.startswith(ONLY_TEXT)
    assert read(path, *advised_flag(bad.reason)) == (RECORDS, [], [])
    assert [entry.reason for entry in read(path, "--columns", "input=receipt")[1]] == [ONLY_TEXT]
    assert [row.line for row in file_rows.read(path, PromptColumns(), None, print) if row.fault] == [2]


def test_a_picture_beside_the_table_is_in_its_row(tmp_path):
    path = saved(tmp_path, "a.xlsx", floating("E3"))
    (bad,) = read(path)[1]
    assert (bad.line, bad.reason.endswith("--columns 'ignore=(column 5)'")) == (3, True)
    assert read(path, "--columns", "ignore=(column 5)") == (RECORDS, [], [])


def test_a_picture_in_a_merged_cell_is_in_each_of_its_rows(tmp_path):
    records, bad, _ = read(saved(tmp_path, "a.xlsx", floating("C3", merge="C2:C3")))
    assert (records, [entry.line for entry in bad]) == (RECORDS[2:], [2, 3])


def test_a_logo_and_a_chart_are_only_counted(tmp_path):
    def change(sheet):
        sheet.add_image(Image(picture()), "A1")
        sheet.add_image(Image(picture()), "B9")
        sheet.add_chart(BarChart(), "E3")

    records, bad, notices = read(saved(tmp_path, "a.xlsx", changed([[], *ROWS], change)))
    assert (records, bad) == (RECORDS, [])
    assert [notice.partition(": ")[2] for notice in notices] == [
        "left out 2 pictures outside the rows of data (A1, B9).",
        "left out 1 drawing, such as a chart or a text box (E3).",
    ]


def test_what_only_resembles_a_picture_is_none(tmp_path):
    for content in (rich_value("_linkedentity"), with_cell('t="str"', '<f>IF(1,"none",IMAGE(A1))</f><v>none</v>')):
        assert read(saved(tmp_path, "a.xlsx", content))[:2] == (RECORDS, [])


def test_the_drawing_records_of_excel_97_place_a_picture():
    def record(kind, body=b""):
        return struct.pack("<HH", kind, len(body)) + body

    anchor = struct.pack("<HHI9H", 0, 0xF010, 18, 2, 2, 10, 4, 250, 3, 0, 6, 0)  # at the foot of C5
    picture_object = struct.pack("<4H18x", 0x15, 18, 8, 1)
    stream = record(0x809) + record(0xEC, b"shape" + anchor) + record(0x5D, picture_object) + record(0x0A)
    assert list(old_excel._objects(stream * 2, 0)) == [(Place(6, 2), 8)]
