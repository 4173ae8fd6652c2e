"""Reading rows with pictures: their shapes, their pixels, what is refused, and how they are split and cached."""

import base64
import hashlib
import io
import json
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from openpyxl.drawing.image import Image as SheetImage
from PIL import Image, ImageOps

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data import reading
from ascend_recipes.data.pictures import decoding, formats, in_messages, store
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.pictures.store import PictureStore
from tests.helpers import pictures, support
from tests.helpers.pictures import noise, row, workbooks
from tests.helpers.pictures.workbooks import as_png

PNG = as_png(noise(0))
ADDRESS = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
ANSWER = {"role": "assistant", "content": "42"}


def read(path, *argv):
    """A file's clean records, and its rejected rows. The pictures are kept beside it."""
    options = support.read_options("--pictures", *argv)
    found = list(reading.entries([path], options, print, PictureStore(options.image_dir, path.parent / "kept")))
    return [json.loads(one.record) for one in found if not one.reason], [one for one in found if one.reason]


def seen(path, record):
    stored = in_messages.pictures_in(record["messages"])
    return [store.read(path.parent / "kept" / one["digest"], one["page"]) for one in stored]


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Total?"}]}, ANSWER]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/扫描 件").mkdir(parents=True)
    for name in ("a.png", "扫描 件/a.png"):
        (tmp_path / "data" / name).write_bytes(PNG)
    return tmp_path / "data"


SHAREGPT = [{"from": "human", "value": "<image>Total?"}, {"from": "gpt", "value": "42"}]
SHAPES = {
    "columns": {"image": "a.png", "question": "Total?", "answer": "42"},
    "chinese columns and a windows path": {"图片": "扫描 件\\a.png", "问题": "Total?", "答案": "42"},
    "a column known by its content": {"发票": "a.png", "question": "Total?", "answer": "42"},
    "llama-factory": row(["a.png"], "<image>Total?", "42"),
    "llama-factory's sharegpt": {"conversations": SHAREGPT, "images": ["a.png"]},
    "llama-factory's alpaca": {"instruction": "<image>Total?", "input": "", "output": "42", "images": ["a.png"]},
    "ms-swift's query": {"query": "<image>Total?", "response": "42", "images": [ADDRESS]},
    "no mark": row(["a.png"], "Total?", "42"),
    "trl": asking({"type": "image"}) | {"images": ["a.png"]},
    "trl's single picture": asking({"type": "image"}) | {"image": "a.png"},
    "qwen's parts": asking({"type": "image", "image": "a.png"}),
    "openai": asking({"type": "image_url", "image_url": {"url": ADDRESS, "detail": "high"}}),
}
CLEAN = {"digest": hashlib.sha256(PNG).hexdigest(), "page": 0, "size": [160, 96], "at": 0}
RECORD = {"messages": [{"role": "user", "content": "Total?", "pictures": [CLEAN]}, ANSWER]}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_record(shape, folder):
    assert read(support.write_jsonl(folder / "rows.jsonl", [SHAPES[shape]])) == ([RECORD], [])


def test_a_csv_file_and_a_parquet_file_with_the_bytes_in_it(folder):
    (folder / "rows.csv").write_text("photo,question,answer\r\n a.png ,Total?,42\r\n", encoding="utf-8-sig")
    stored = {"image": {"bytes": PNG, "path": "gone.png"}, "question": "Total?", "answer": "42"}
    pq.write_table(pa.Table.from_pylist([stored]), folder / "rows.parquet")
    assert read(folder / "rows.csv") == read(folder / "rows.parquet") == ([RECORD], [])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("way", workbooks.WAYS)
def test_each_picture_in_a_workbook_goes_with_its_own_row(way, seed, tmp_path):
    rng = random.Random(seed)
    numbers, header = [rng.randrange(4) for _ in range(rng.randint(2, 7))], ["shop", "票据", "total"]
    rng.shuffle(header)
    cells = [{"shop": f"Shop {n}", "票据": noise(n), "total": f"{n}.50"} for n in numbers]
    path = workbooks.with_pictures(tmp_path / "a.xlsx", way, header, [[one[name] for name in header] for one in cells])
    records, rejected = read(path)
    assert not rejected
    for record, one in zip(records, cells, strict=True):
        assert [image.tobytes() for image in seen(path, record)] == [one["票据"].tobytes()]
        assert json.loads(record["messages"][1]["content"]) == {"shop": one["shop"], "total": one["total"]}


def test_a_workbook_that_openpyxl_wrote_with_two_pictures_in_a_row_and_a_row_without_one(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["front", "back", "answer"], [None, None, "both"], [None, None, "none"]):
        book.active.append(cells)
    for seed, cell in ((2, "B2"), (1, "A2")):
        book.active.add_image(SheetImage(io.BytesIO(as_png(noise(seed, (40, 16))))), cell)
    book.save(path := tmp_path / "a.xlsx")
    (record,), (rejected,) = read(path)
    assert [image.tobytes() for image in seen(path, record)] == [noise(seed, (40, 16)).tobytes() for seed in (1, 2)]
    assert (rejected.line, rejected.reason) == (3, "the row has no picture")


def floating(path, rows, row_pixels, tops, picture_pixels=100, more=()):
    """Picture n is 100 + n pixels wide, and lies `tops[n]` pixels below the header. `more` have a cell and a width."""
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.set_column_pixels(0, 9, 200)
        for number, cells in enumerate(rows):
            sheet.write_row(number, 0, cells)
            sheet.set_row_pixels(number, row_pixels)
        placed = [((1, 0), 100 + n, top) for n, top in enumerate(tops)] + [(cell, width, 0) for cell, width in more]
        for cell, width, top in placed:
            image = io.BytesIO(as_png(noise(0, (width, picture_pixels))))
            sheet.insert_image(*cell, "a.png", {"image_data": image, "y_offset": top})
    return path


def numbers_of_the_pictures(path):
    records, rejected = read(path)
    assert not rejected
    return [[one["size"][0] - 100 for one in in_messages.pictures_in(record["messages"])] for record in records]


SHOPS = [["scan", "shop"], *([None, f"Shop {number}"] for number in range(4))]
QUESTIONS = [["scan", "question", "answer"], *([None, "ABC"[number % 3], str(number)] for number in range(6))]


@pytest.mark.parametrize(
    ("row_pixels", "tops"), [(80, [0, 55, 135, 215]), (80, [30, 110, 190, 270]), (20, [0, 20, 40, 60])]
)
def test_a_picture_that_reaches_into_other_rows_stays_with_its_own(row_pixels, tops, tmp_path):
    assert numbers_of_the_pictures(floating(tmp_path / "a.xlsx", SHOPS, row_pixels, tops, 130)) == [[0], [1], [2], [3]]


def test_a_picture_that_fills_several_rows_goes_with_each_of_their_questions(tmp_path):
    assert numbers_of_the_pictures(floating(tmp_path / "a.xlsx", QUESTIONS, 35, [0, 105])) == [[0]] * 3 + [[1]] * 3


@pytest.mark.parametrize(
    ("rows", "row_pixels", "tops", "said"),
    [
        (SHOPS, 40, [0, 10, 50, 90], ":5 has no picture of its own"),
        (QUESTIONS, 110, [0, 330], ":6: The row has no picture, and an earlier one"),
        ([["scan", "item", "price"], [None, "pen", "1"], [None, "ink", "2"]], 50, [0], "the items of one invoice"),
        ([["scan", "question1", "answer1", "question2", "answer2"], [None, *"abcd"]], 110, [0], "image=NAME"),
    ],
)
def test_a_sheet_that_could_teach_the_wrong_thing_stops_the_run(rows, row_pixels, tops, said, tmp_path):
    with pytest.raises(UserError, match=said):
        read(floating(tmp_path / "a.xlsx", rows, row_pixels, tops))


def test_a_logo_a_stamp_and_a_covered_picture_are_left_out_and_counted(tmp_path, capsys):
    logo, stamp, replacement = ((1, 5), 190), ((2, 1), 191), ((3, 0), 150)
    path = floating(tmp_path / "a.xlsx", SHOPS, 110, [0, 110, 220, 330], more=[logo, stamp, replacement])
    assert numbers_of_the_pictures(path) == [[0], [1], [50], [3]]
    said = capsys.readouterr().out
    assert "such as a logo or a stamp (F2, B3)" in said
    assert "1 picture that another one covers (A4)" in said


def test_a_column_of_pictures_needs_no_heading_and_a_files_name_is_no_field(tmp_path):
    rows = [[None, "文件名", "shop", "total"], *([None, f"scan {n}", "Shop", f"{n}.50"] for n in range(3))]
    path = floating(tmp_path / "a.xlsx", rows, 110, [0, 110, 220])
    assert numbers_of_the_pictures(path) == [[0], [1], [2]]
    assert json.loads(read(path)[0][2]["messages"][1]["content"]) == {"shop": "Shop", "total": "2.50"}


def test_the_pages_of_a_scan(folder):
    red, blue = (Image.new("RGB", (200, 300), colour) for colour in ("red", "blue"))
    red.save(folder / "scan.pdf", save_all=True, append_images=[blue])
    named = [{"image": "scan.pdf#page=2"}, {"image": "scan.pdf", "page": 1}, {"image": "scan.pdf"}]
    rows = [one | {"answer": "42"} for one in [*named, {"image": "scan.pdf#page=3"}]]
    records, (rejected,) = read(path := support.write_jsonl(folder / "rows.jsonl", rows))
    strongest = [["RGB"[np.argmax(image.getpixel((99, 99)))] for image in seen(path, one)] for one in records]
    assert strongest == [["B"], ["R"], ["R", "B"]]
    assert "lacks the page" in rejected.reason


def as_seen(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    shown = decoding.as_seen(file)
    assert (shown.mode, shown.size) == ("RGB", decoding.checked_size(file, 0))
    return np.asarray(shown, float)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "degrees"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_a_photo_is_turned_upright(orientation, degrees, kind):
    exif, upright = Image.Exif(), noise(0)
    exif[274] = orientation
    shown = as_seen(upright.rotate(degrees, expand=True), kind, exif=exif)
    assert np.abs(shown - np.asarray(upright)).mean() < 12


def test_sixteen_bits_transparency_and_cmyk_come_out_as_they_look():
    ramp = np.tile(np.arange(256, dtype=np.uint16), (8, 1))
    for kind in ("PNG", "TIFF"):
        assert (as_seen(Image.fromarray(ramp * 257), kind)[..., 0] == ramp).all()
    ink = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    for image in (ink, ink.convert("LA"), ink.quantize()):
        assert as_seen(image, "PNG")[0, :2].tolist() == [[0, 0, 0], [255, 255, 255]]
    assert as_seen(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")[0, 0] == pytest.approx([255, 0, 0], abs=3)
    assert (as_seen(ImageOps.invert(Image.new("1", (8, 8))), "TIFF", compression="group4") == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "PDF"])
def test_a_missing_cut_or_unreadable_picture_names_its_row(kind, folder):
    noise(0, (400, 300)).save(whole := io.BytesIO(), kind)
    (folder / "cut.png").write_bytes(whole.getvalue()[: whole.tell() * 2 // 3])
    (folder / "text.png").write_text("<html>Not found</html>")
    names = ["a.png", "absent.png", "cut.png", "text.png", "https://example.invalid/a.png"]
    records, rejected = read(support.write_jsonl(folder / "rows.jsonl", [row([name], "?", "42") for name in names]))
    assert len(records) == 1
    assert [(one.line, one.detail.partition(": ")[0]) for one in rejected] == list(enumerate(names[1:], 2))
    assert [rejected[i].reason for i in (0, 2, 3)] == [store.MISSING, decoding.UNREADABLE, store.NOT_FETCHED]


@pytest.mark.parametrize(("question", "names"), [("<image><image>?", ["a.png"]), ("<image>?", ["a.png", "a.png"])])
def test_marks_that_do_not_match_the_pictures_stop_the_run(question, names, folder):
    with pytest.raises(UserError, match=r"rows.jsonl:1: The row marks the place of"):
        read(support.write_jsonl(folder / "rows.jsonl", [row(names, question, "42")]))


@pytest.mark.parametrize("name", ["../outside.png", "link.png", "{}/outside.png", "file://{}/outside.png"])
def test_a_path_outside_the_datas_folder_needs_the_users_word(name, folder, tmp_path):
    (tmp_path / "outside.png").write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    path = support.write_jsonl(folder / "rows.jsonl", [row([name.format(tmp_path)], "Total?", "42")])
    with pytest.raises(UserError, match=f"rows.jsonl:1: .* --image_dir {tmp_path}$"):
        read(path)
    assert read(path, "--image_dir", tmp_path) == ([RECORD], [])


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_under_a_cap_on_memory(side, tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])
    program = """
import resource, sys, psutil
from ascend_recipes.data.pictures import decoding
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 50 * 2**20, -1))
decoding.checked_size(open(sys.argv[1], "rb"), 0)
"""
    command = [sys.executable, "-c", program, tmp_path / "a.png"]
    ended = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True, check=False)
    assert ended.stderr.strip().endswith(decoding.TOO_MANY_PIXELS)


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen2_5_vl", "idefics3"])
def model(request, tmp_path_factory):
    return pictures.save_model(tmp_path_factory.mktemp("model"), request.param)


def prepare(model, path, eval_fraction=0, most_tokens=pictures.MOST_TOKENS):
    tokenizer = formats.attach(model_files.load_tokenizer(str(model)), PictureFormat.of_a_model(model, most_tokens))
    return support.prepare(tokenizer, path, argv=["--pictures"], eval_fraction=eval_fraction)


def test_the_tokens_that_are_counted_from_a_header_are_those_of_the_stock_processor(model, tmp_path):
    rng, stock = random.Random(0), pictures.Stock(model, pictures.MOST_TOKENS)
    sizes = [(round(10 ** rng.uniform(1, 3)), round(10 ** rng.uniform(1, 3))) for _ in range(30)]
    paths = [pictures.save(tmp_path / f"{seed}.png", seed, size) for seed, size in enumerate(sizes)]
    data = prepare(
        model, support.write_jsonl(tmp_path / "a.jsonl", [row([one.name], "late", "thanks") for one in paths])
    )
    placeholder = data.train.source.picture_format.placeholder
    for path, (sequence,) in zip(paths, data.train, strict=True):
        want = stock.prompt(support.chat("<image>late")["messages"], [path], "thanks")["input_ids"][0].tolist()
        assert [placeholder if token < 0 else token for token in sequence.input_ids] == want


@pytest.mark.parametrize("model", ["qwen3_vl"], indirect=True)
@pytest.mark.parametrize("seed", range(5))
def test_no_picture_is_both_trained_on_and_held_out(model, seed, tmp_path):
    rng = random.Random(seed)
    names = [pictures.save(tmp_path / f"{number}.png", number % 40, (32, 32)).name for number in range(50)]
    rows = [row(rng.sample(names, rng.choice([1] * 5 + [2])), support.sentence(rng, 2), "42") for _ in range(70)]
    data = prepare(model, support.write_jsonl(tmp_path / "rows.jsonl", rows), 0.3)
    trained, held = (
        {one["digest"] for record in part.records() for one in in_messages.pictures_in(json.loads(record)["messages"])}
        for part in (data.train, data.heldout)
    )
    assert len(held) > 3
    assert not trained & held


@pytest.mark.parametrize("model", ["qwen3_vl"], indirect=True)
def test_a_changed_picture_or_size_changes_the_caches_key_and_the_runs_identity(model, folder):
    path = support.write_jsonl(folder / "rows.jsonl", [SHAPES["columns"]])
    first, same, smaller = prepare(model, path), prepare(model, path), prepare(model, path, most_tokens=8)
    pictures.save(folder / "a.png", seed=1)
    changed = prepare(model, path)
    for of_data in (lambda data: data.train.source.folder, lambda data: data.fingerprint()):
        assert of_data(first) == of_data(same)
        assert len({of_data(data) for data in (first, smaller, changed)}) == 3
