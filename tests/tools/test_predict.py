"""`predict.py`."""

import csv
import datetime
import json
import math
import os
import signal
import subprocess
import sys
import threading

import openpyxl
import pytest
import torch
from transformers import AutoTokenizer

from ascend_recipes.answers.holding import held_model
from tests.helpers import ascend, results, support, tickets
from tests.helpers.results import PREDICT
from tests.helpers.support import chat, read_jsonl, refusal, run_script, write_jsonl
from tests.helpers.tracing import LiveBytes
from tests.stand_ins.chat_servers import completion, stand_in

DAY = datetime.datetime(2026, 3, 5)


def predict(run, data, out, *flags):
    run_script(PREDICT, run, data, "--output", out, "--use_cpu", *flags)
    return out


def questions(folder, count):
    return write_jsonl(folder / "new.jsonl", [{"id": id, "question": text} for id, text, _ in tickets.rows(count, 1)])


def sheets_of(path):
    return {sheet.title: [list(row) for row in sheet.values] for sheet in openpyxl.load_workbook(path)}


@pytest.fixture
def echo():
    """The flags for a server that answers with the question."""
    with stand_in(lambda _, body: completion(content=body["messages"][-1]["content"])) as address:
        yield ["--endpoint", address, "--endpoint_model", "m", "--free_answers"]


def stock_logprob(model, tokenizer, question, answer):
    prompt = results.prompt_ids(tokenizer, chat(question, system="order")["messages"])
    ids = tokenizer.encode(answer + "<|im_end|>")
    return (
        -len(ids) * model(torch.tensor([prompt + ids]), labels=torch.tensor([[-100] * len(prompt) + ids])).loss.item()
    )


def test_labels_and_confidences_are_those_of_stock_transformers_for_one_label_at_a_time(labeller, tmp_path):
    model, tokenizer = results.stock(labeller), AutoTokenizer.from_pretrained(labeller)
    rows = read_jsonl(predict(labeller, questions(tmp_path, 7), tmp_path / "out.jsonl", "--batch_size", 3))
    assert [list(row) for row in rows] == [["id", "question", "prediction", "confidence", "runner_up", "row"]] * 7
    for row in rows:
        labels = tickets.TEAMS.values()
        of_label = {label: math.exp(stock_logprob(model, tokenizer, row["question"], label)) for label in labels}
        best, *others = sorted(labels, key=of_label.get, reverse=True)
        is_negligible = of_label[others[0]] < 0.002 * sum(of_label.values())
        assert (row["prediction"], row["runner_up"] in (others if is_negligible else others[:1])) == (best, True)
        assert row["confidence"] == pytest.approx(max(of_label.values()) / sum(of_label.values()), abs=1e-3)


def test_free_answers_and_confidences_are_those_of_stock_transformers(labeller, tmp_path):
    model, tokenizer = results.stock(labeller), AutoTokenizer.from_pretrained(labeller)
    flags = ["--batch_size", 3, "--free_answers"]
    rows = read_jsonl(predict(labeller, questions(tmp_path, 7), tmp_path / "out.jsonl", *flags))
    assert [list(row) for row in rows] == [["id", "question", "prediction", "confidence", "row"]] * 7
    assert [row["id"] for row in rows] == [f"{number:04}" for number in range(7)]
    for row in rows:
        messages = chat(row["question"], system="order")["messages"]
        assert row["prediction"] == results.greedy(model, tokenizer, messages, 8)
        logprob = stock_logprob(model, tokenizer, row["question"], row["prediction"])
        assert row["confidence"] == pytest.approx(math.exp(logprob), rel=1e-3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.jsonl", "out.jsonl"]


def test_a_merged_folder_and_a_checkpoint_answer_as_their_run_does(labeller, tmp_path):
    run_script(results.MERGE, labeller, tmp_path / "merged", "--dtype", "fp32")
    first, *others = (
        read_jsonl(predict(run, questions(tmp_path, 4), tmp_path / "out.jsonl", "--overwrite"))
        for run in (labeller, labeller / "checkpoint-40", tmp_path / "merged")
    )
    assert others == [[row | {"confidence": pytest.approx(row["confidence"], rel=1e-3)} for row in first]] * 2


def test_a_workbook_keeps_its_sheets_rows_and_columns_and_its_text_stays_text(labeller, tmp_path, echo):
    header = ["Ticket", "question", "answer", "prediction"]
    rows = [["007", " =1+1", None, 12.5], ["1" * 18, None, "late", None], [42, "007", "old", DAY]]
    data = tickets.write_workbook(tmp_path / "new.xlsx", 三月=[["A title"], header, *rows], April=[["question"], ["a"]])
    sheets = sheets_of(predict(labeller, data, tmp_path / "out.xlsx", *echo))
    assert list(sheets) == ["三月", "April"]
    assert sheets["三月"][:2] == [["A title", *[None] * 7], [*header, "prediction_2", "confidence", "reason", "row"]]
    assert [row[:5] for row in sheets["三月"][2:]] == [[*rows[0], "=1+1"], [*rows[1], None], [*rows[2], "007"]]
    assert [bool(row[6]) for row in sheets["三月"][2:]] == [False, True, False]
    assert openpyxl.load_workbook(tmp_path / "out.xlsx")["三月"]["E3"].data_type == "s"


def test_a_csv_file_keeps_its_ids_and_runs_no_formula(labeller, tmp_path, echo):
    (tmp_path / "new.csv").write_bytes('编号,问题,金额\n007,=退款(),-1.50\n1e5,"订单,\n在哪里",\n'.encode("gbk"))
    with predict(labeller, tmp_path / "new.csv", tmp_path / "out.csv", *echo).open(encoding="utf-8-sig") as out:
        assert list(csv.reader(out)) == [
            ["编号", "问题", "金额", "prediction", "confidence", "row"],
            ["007", "'=退款()", "-1.50", "'=退款()", "", "2"],
            ["1e5", "订单,\n在哪里", "", "订单,\n在哪里", "", "3"],
        ]


def test_a_json_answer_is_spread_into_columns(labeller, tmp_path, echo):
    answers = ['{"id": "007", "to": {"city": "北京"}}', "no JSON", '{"sum": 1.50, "id": 8}']
    data = write_jsonl(tmp_path / "new.jsonl", [{"question": text} for text in answers])
    rows = read_jsonl(predict(labeller, data, tmp_path / "out.jsonl", *echo))
    assert list(rows[0])[3:] == ["prediction.id", "prediction.to.city", "prediction.sum", "row"]
    assert [list(row.values())[3:-1] for row in rows] == [["007", "北京", None], [None] * 3, [8, None, 1.5]]


def test_rows_that_cannot_be_answered_stay_with_their_reason(labeller, tmp_path):
    lines = [{"question": "1 refund"}, {"question": ""}, {"question": "late " * 33_000}, chat("2 parcel", "old")]
    (tmp_path / "new.jsonl").write_text("\n".join([*map(json.dumps, lines), '{"question": "cut']))
    rows = read_jsonl(predict(labeller, tmp_path / "new.jsonl", tmp_path / "out.jsonl"))
    assert [bool(row["prediction"]) for row in rows] == [True, False, False, True, False]
    assert [bool(row["reason"]) for row in rows] == [False, True, True, False, True]
    assert ("32,768 tokens" in rows[2]["reason"], rows[4]["unread"]) == (True, '{"question": "cut')


def test_new_rows_are_read_as_the_run_read_its_own(model_folder, tmp_path, echo):
    rows = [{"in": f"order {number}", "out": "late"} for number in range(6)]
    run = results.finished(model_folder, tmp_path, "lora", "--columns", "prompt=in,response=out", rows=rows)
    (tmp_path / "one.csv").write_text("in\nwhere is it\n")
    (tmp_path / "lines.txt").write_text("where is it\n\n")
    for name in ("one.csv", "lines.txt"):
        row, *blank = read_jsonl(predict(run, tmp_path / name, tmp_path / f"{name}.jsonl", *echo))
        assert (row["prediction"], len(blank)) == ("where is it", name == "lines.txt")
    (tmp_path / "other.csv").write_text("id,Wording\n1,where is it\n")
    assert "--columns prompt=Wording" in refusal(PREDICT, run, tmp_path / "other.csv", "--output", tmp_path / "o.csv")


def test_neither_the_input_nor_an_earlier_result_is_written_over(labeller, tmp_path):
    data = questions(tmp_path, 1)
    before = data.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(data)
    (tmp_path / "old.csv").write_text("corrected")
    for name, flags, said in (
        ("new.jsonl", ["--overwrite"], "is an input"),
        ("link.jsonl", ["--overwrite"], "is an input"),
        ("old.csv", [], "--overwrite"),
        ("out.xls", [], ".xlsx, .csv, .jsonl"),
        ("old.csv/out.csv", [], "can't be written"),
    ):
        assert said in refusal(PREDICT, labeller, data, "--output", tmp_path / name, *flags)
    assert (data.read_bytes(), (tmp_path / "old.csv").read_text()) == (before, "corrected")


def test_it_goes_on_after_ctrl_c_and_asks_only_for_new_rows(labeller, tmp_path, monkeypatch):
    data, asked, search = questions(tmp_path, 6), [], held_model.LabelSearch
    whole = predict(labeller, data, tmp_path / "whole.jsonl", "--batch_size", 1).read_bytes()

    def stop_at_the_fifth(prompt, *more):
        asked.append(prompt)
        if len(asked) == 5:
            raise KeyboardInterrupt
        return search(prompt, *more)

    monkeypatch.setattr(held_model, "LabelSearch", stop_at_the_fifth)
    for name, rows, total in (("same.jsonl", 6, 5 + 2), ("changed.jsonl", 7, 5 + 3)):
        asked.clear()
        with pytest.raises(SystemExit):
            predict(labeller, data, tmp_path / name, "--batch_size", 1)
        assert not (tmp_path / name).exists()
        predict(labeller, questions(tmp_path, rows), tmp_path / name, "--batch_size", 1)
        assert len(asked) == total
    assert (tmp_path / "same.jsonl").read_bytes() == whole


@pytest.mark.slow
def test_it_goes_on_after_a_kill(labeller, tmp_path):
    asked, reached, killed = [], threading.Event(), threading.Event()

    def reply(_, body):
        asked.extend([body["messages"][-1]["content"]] * (body["max_tokens"] > 1))
        if len(asked) == 4:
            reached.set()
            killed.wait()
        return completion(content=body["messages"][-1]["content"])

    data, out = questions(tmp_path, 6), tmp_path / "out.jsonl"
    with stand_in(reply) as address:
        flags = ["--endpoint", address, "--endpoint_model", "m", "--batch_size", "1", "--free_answers"]
        with subprocess.Popen([sys.executable, PREDICT, labeller, data, "--output", out, *flags]) as first:
            assert reached.wait(120)
            os.kill(first.pid, signal.SIGKILL)
        killed.set()
        rows = read_jsonl(predict(labeller, data, out, *flags))
    texts = [row["question"] for row in rows]
    assert ([row["prediction"] for row in rows], asked) == (texts, texts[:4] + texts[3:])


def test_the_memory_of_tensors_stays_flat_as_rows_grow(labeller, tmp_path):
    peaks = []
    for count in (2, 20):
        data = write_jsonl(tmp_path / "new.jsonl", [{"question": f"{10 + number}"} for number in range(count)])
        with LiveBytes() as live:
            predict(labeller, data, tmp_path / f"{count}.csv", "--batch_size", 2, "--max_new_tokens", 1)
        peaks.append(live.peak)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize("cards", [1, 2])
def test_the_simulated_npus_cards_all_answer_as_the_cpu_does(cards, labeller, tmp_path):
    data, out = questions(tmp_path, 12), tmp_path / "npu.jsonl"
    env = ascend.machine(tmp_path, sourced=True, cards=cards)
    flags = ["--output", out, "--dtype", "fp32", "--batch_size", 3]
    ended = ascend.python(PREDICT, labeller, data, *flags, NPROC=str(cards), **env)
    assert ended.returncode == 0, ended.stderr
    on_cpu = read_jsonl(predict(labeller, data, tmp_path / "cpu.jsonl"))
    assert read_jsonl(out) == [row | {"confidence": pytest.approx(row["confidence"], rel=1e-3)} for row in on_cpu]
    ledgers = [line for path in (tmp_path / "ledger").iterdir() for line in support.read_jsonl(path)]
    assert {line["what"] for line in ledgers if line["kind"] == "memory"} == {f"npu:{n}" for n in range(cards)}
