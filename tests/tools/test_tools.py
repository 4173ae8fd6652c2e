import json
import os
import shlex
import subprocess
import sys

import pytest

from ascend_recipes.data.batches.packing import IGNORE
from tests.helpers.support import ROOT, chat, conversations, read, read_jsonl, refusal, run_script, write_jsonl

CONVERT, PREVIEW = ROOT / "tools/convert.py", ROOT / "tools/preview.py"


def on_a_gbk_console(*argv):
    env = {**os.environ, "PYTHONIOENCODING": "gbk"}
    return subprocess.run([sys.executable, *argv], env=env, capture_output=True, check=True, timeout=120).stdout


def test_convert_writes_utf8_on_any_console(tmp_path):
    (tmp_path / "a.csv").write_text("问题,答案\n天空,蓝色😀\n", encoding="utf-16")
    assert json.loads(on_a_gbk_console(CONVERT, tmp_path / "a.csv").decode()) == chat("天空", "蓝色😀")


def test_convert_writes_nothing_when_it_refuses_and_lists_the_bad_rows(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("q", "a"), chat("q", "")])
    assert "a.jsonl:2" in refusal(CONVERT, path, "--rejected", tmp_path / "bad.jsonl")
    assert capsys.readouterr().out == ""
    assert [json.loads(line["row"]) for line in read_jsonl(tmp_path / "bad.jsonl")] == [chat("q", "")]
    assert "exists already" in refusal(CONVERT, path, "--rejected", path)


def test_convert_gives_back_the_rows_of_a_prepared_folder(model_folder, chats, tmp_path, capsys):
    run_script(PREVIEW, chats, "--model", model_folder, "--save", tmp_path / "saved")
    assert "is not empty" in refusal(PREVIEW, chats, "--model", model_folder, "--save", tmp_path / "saved")
    capsys.readouterr()
    run_script(CONVERT, tmp_path / "saved")
    assert capsys.readouterr().out == chats.read_text(encoding="utf-8")


def test_preview_json_has_every_row_with_unshifted_labels(model_folder, tokenizer, tmp_path, capsys):
    rows, path = conversations(25), tmp_path / "a.jsonl"
    path.write_text("\n" + write_jsonl(path, rows).read_text(encoding="utf-8"), encoding="utf-8")
    run_script(PREVIEW, path, "--model", model_folder, "--json")
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["line"] for line in printed] == list(range(2, 27))
    for line, row in zip(printed, rows, strict=True):
        assert list(line) == ["line", "input_ids", "labels"]
        assert line["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]
        assert all(label in (IGNORE, token) for token, label in zip(line["input_ids"], line["labels"], strict=True))
        trained = tokenizer.decode([label for label in line["labels"] if label != IGNORE])
        assert trained == "".join(m["content"] + "<|im_end|>" for m in row["messages"] if m["role"] == "assistant")


@pytest.mark.slow
def test_preview_marks_trained_text_without_colour_and_on_any_console(model_folder, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("天空\x1b[2J", "蓝色😀")])
    shown = on_a_gbk_console(PREVIEW, path, "--model", model_folder).decode("gbk")
    assert "天空\\x1b[2J<|im_end|>" in shown
    assert "assistant\n[[蓝色\\U0001f600<|im_end|>]]" in shown
    assert "\x1b" not in shown


def test_preview_shows_colour_lengths_and_the_share_saved(model_folder, tokenizer, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    row = chat("where", "late")
    run_script(PREVIEW, write_jsonl(tmp_path / "a.jsonl", [row] * 4), "--model", model_folder)
    shown, length = capsys.readouterr().out, len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) - 1
    assert "\033[32m[[late<|im_end|>]]\033[0m" in shown
    assert [line.split() for line in shown.splitlines() if "#" in line] == [
        [str(length), "-", str(length), "4", "#" * 40]
    ]
    assert "save about 75%" in shown


@pytest.mark.parametrize("path", sorted(ROOT.glob("data_samples/*_??.*")), ids=lambda path: path.name)
def test_our_samples_are_clean(path):
    records, rejected, notices = read(path, *["--pictures"] * path.name.startswith("receipts"))
    assert records
    assert (rejected, notices) == ([], [])


def test_the_columns_that_a_refusal_proposes_can_be_pasted(tmp_path, capsys):
    (path := tmp_path / "faq.csv").write_text("序号,员工 问题,标准答复\n1,几号发薪？,十号\n", encoding="utf-8")

    run_script(CONVERT, path, *shlex.split(refusal(CONVERT, path).partition("Perhaps: ")[2]))
    assert json.loads(capsys.readouterr().out) == chat("几号发薪？", "十号")


def test_a_mistyped_file_gets_the_closest(tmp_path):
    (path := tmp_path / "员工 常见问题.csv").touch()
    assert f"The closest is '{path}'." in refusal(CONVERT, tmp_path / "员工常见问题.csv")


def test_the_command_that_the_preview_names_trains_what_it_showed(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my 工单.csv").write_text("Customer wrote,Sent,Draft\nwhere,thanks,late\n")
    flags = ["--columns", "prompt=Customer wrote,chosen=Sent,rejected=Draft", "--system", "It's $HOME"]
    run_script(ROOT / "tools/preview.py", "my 工单.csv", "--preferences", "--model", model_folder, *flags)
    _, launcher, *words = shlex.split(capsys.readouterr().err.partition("To train on it: ")[2].strip("`\n"))
    assert launcher == str(ROOT / "recipes/qwen2.5-7b-dpo/run.sh")
    assert words == ["--data", "my 工单.csv", *flags, "--model", str(model_folder)]
