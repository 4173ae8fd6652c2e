"""A row with a picture is refused in every form, and a text that only mentions one is not."""

import pytest

from ascend_recipes.data.files.rows import ONLY_TEXT
from tests.helpers.support import chat, read, write_jsonl


@pytest.mark.parametrize(
    "beside",
    [
        {"图片": "inv1"},
        {"Image": "7"},
        {"发票照片": "见附件"},
        {"Anhang": "scans/Rechnung 1 (2).JPG"},
        {"첨부": "a.png; b.png"},
        {"files": ["a.txt", "https://example.com/a.webp?w=1"]},
        {"files": '["a.png", "b.png"]'},
        {"scan": {"path": "a.tiff"}},
        {"b64": "data:image/png;base64,AAAA"},
        {"通话": "call.wav"},
        {"附件": "发票1.png (https://example.com/file/7)"},
        {"message_files": [{"type": "image", "url": "https://example.com/file-preview?sign=1"}]},
        {"message_files": '[{"type": "image", "url": "https://example.com/7"}]'},
    ],
)
def test_a_picture_in_another_column_is_refused_unless_that_is_ignored(beside, tmp_path):
    path, (column,) = write_jsonl(tmp_path / "a.jsonl", [{"问题": "金额？", "答案": "42元", **beside}]), beside
    records, (bad,), _ = read(path)
    assert not records and bad.reason.startswith(ONLY_TEXT) and f"ignore={column}" in bad.reason
    assert read(path, "--columns", f"ignore={column}")[0] == [chat("金额？", "42元")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "金额？", "input": "发票/一月 1.png", "output": "42元"},
        {"question": "IMG_001.jpeg", "answer": "42元"},
        {"question": "<image>这张发票金额是多少？", "answer": "42元"},
        {"question": "<image> What is the total?", "answer": "42"},
        {"question": "![](https://example.com/a) 这张发票多少钱", "answer": "42元"},
        {"question": '<img src="b.png"/>这是什么型号', "answer": "A4"},
        {"question": "[图片]这个多少钱", "answer": "42元"},
        chat("Picture 1: <img>a.jpg</img>\nTotal?", "42"),
    ],
)
def test_a_picture_in_the_question_is_refused(row, tmp_path):
    assert [bad.reason for bad in read(write_jsonl(tmp_path / "a.jsonl", [row]))[1]] == [ONLY_TEXT]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "How do I open the file scan.png", "answer": "logo.png"},
        {"question": "怎么打开a.png", "answer": "双击。", "图片": "无"},
        {"question": "What is the <image> tag for?", "answer": "a", "images": [], "avatar": "ann.png"},
        {"question": "<video> 标签怎么自动播放", "answer": "a", "视频": "第3课"},
        {"question": "Why does `![](a.png)` show nothing?", "answer": "a"},
        {"question": "q", "answer": "a", "备注": "见 a.png，已核对。", "图片描述": "一张发票"},
    ],
)
def test_a_text_that_mentions_a_picture_is_trained(row, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]))[0] == [chat(row["question"], row["answer"])]


@pytest.mark.parametrize(
    ("column", "row"), [("prompt", {"prompt": "[图片]", "a": "a"}), ("messages", chat("[图片]", "a"))]
)
def test_a_mark_can_be_declared_text(column, row, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]), "--columns", f"{column}=json({column})")[0] == [
        chat("[图片]", "a")
    ]


def test_a_document_may_name_the_scan_that_it_came_from(tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", [{"text": "t", "source": "p1.png"}]))[0] == [{"text": "t"}]
