"""Reading answers, marking them, and the verdicts."""

import csv
import io
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.metrics import is_right, metrics
from ascend_recipes.answers.judging.scores import Results, Scores
from ascend_recipes.answers.judging.task import Task
from ascend_recipes.base.fetching import model_files
from common.tokenization.template import Template
from tests.helpers import tiny
from tests.helpers.support import tool_module

comparing, cells = tool_module("_evaluating.comparing"), tool_module("ascend_recipes.data.files.writing.cells")


def test_chrf_is_sacrebleus_and_needs_no_spaces():
    got = metrics(Answer("您的订单明天发货"), Answer("您的订单将在明天发货"))
    assert got["chrf"] == sacrebleu.sentence_chrf("您的订单明天发货", ["您的订单将在明天发货"]).score > 30
    assert got["exact_match"] == 0


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "deepseekv3", "deepseek_r1_distill"])
def test_calls_are_read_back_as_each_template_writes_them(template, tmp_path):
    tiny.tokenizer(template).save_pretrained(tmp_path)
    writer = Template(model_files.load_tokenizer(str(tmp_path)))
    properties = {"code": {"type": "string"}, "count": {"type": "integer"}}
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"properties": properties}}}]
    calls = [
        {"name": "find", "arguments": {"code": code, "count": 2, "all": True, "in": ["仓库"]}} for code in ("7", "a\nb")
    ]
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
    prompt = writer.prompt([{"role": "user", "content": "?"}], tools, False)
    answer, expected = Answer.of({"content": writer.answer(message, prompt)}, tools), Answer.of(message)
    assert answer.calls == calls
    assert metrics(answer, expected) == {"exact_match": 1, "stopped": 1, "tool_name": 1, "tool_arguments": 1}


def test_wrong_and_broken_calls():
    expected = Answer("", [{"name": "find", "arguments": {"a": 1, "b": 2}}])

    def marks(text):
        given = metrics(Answer.of({"content": f"<tool_call>{text}</tool_call>"}), expected)
        return given["tool_name"], given["tool_arguments"]

    assert marks(json.dumps({"arguments": {"b": 2, "a": 1}, "name": "find"})) == (1, 1)
    assert marks(json.dumps({"name": "find", "arguments": {"a": 1}})) == (1, 0)
    assert {marks(text) for text in ('{"name": "find", ', "[1]", "7", "null", '{"name": "lose"}')} == {(0, 0)}


def test_a_call_where_none_is_expected_is_wrong():
    find, delete = (Answer("", [{"name": name, "arguments": {}}]) for name in ("find", "delete_account"))
    expected = [find] * 9 + [Answer("It left today.")] * 20
    questions = [SimpleNamespace(row=row, expected=one) for row, one in enumerate(expected)]

    def scores(answers):
        task = Task(has_tools=True)
        eval_set = SimpleNamespace(keys=np.arange(29), questions=questions, task=task, answer_tokens=None)
        return Scores(eval_set, Results(answers=answers))

    careful, reckless, silent = scores(expected), scores([find] * 9 + [delete] * 20), scores([Answer("No.")] * 29)
    assert [one.means["tool_name"] for one in (careful, reckless, silent)] == [1, 9 / 29, 20 / 29]
    assert [one.means["tool_arguments"] for one in (careful, reckless, silent)] == [1, 1, 0]
    assert comparing.compare(careful, reckless)["tool_name"]["verdict"] == "worse"
    assert [is_right(one.metrics[-1]) for one in (careful, reckless)] == [None, False]
    assert "tool_name" not in metrics(delete, expected[-1], Task())  # data without tools


def test_the_right_label_with_a_call_that_is_not_expected_is_wrong():
    expected = [Answer("card"), Answer("fee")]
    questions = [SimpleNamespace(row=row, expected=one) for row, one in enumerate(expected)]
    task = Task("labels", ("card", "fee"), has_tools=True)
    eval_set = SimpleNamespace(keys=np.arange(2), questions=questions, task=task, answer_tokens=None)
    reckless = Answer("fee", [{"name": "delete_account", "arguments": {}}])
    means = Scores(eval_set, Results(answers=[expected[0], reckless])).means
    assert [means[name] for name in task.telling_scores[:3]] == [0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("written", "marks"),
    [
        ('{"name": "find", "arguments": {"id": 1.0}}</tool_call>', (1, 1)),
        ('{"name": "find", "arguments": {"id": true}}</tool_call>', (1, 0)),
        ('{"name": "find", "arguments": {"id": 1}}</tool_call><tool_call>{"name": "delete"}</tool_call>', (0, 0)),
        ('{"name": "find", "arguments": {"id": 1}}</tool_call><tool_call>{"name": "del', (0, 0)),
    ],
)
def test_a_right_call_must_be_the_only_one(written, marks):
    expected = Answer("", [{"name": "find", "arguments": {"id": 1}}])
    given = metrics(Answer.of({"content": f"<tool_call>{written}"}), expected)
    assert (given["tool_name"], given["tool_arguments"]) == marks


def test_glms_tool_calls_are_read():
    tools = [{"function": {"name": "find", "parameters": {"properties": {"order": {"type": "string"}}}}}]
    arguments = "<arg_key>order</arg_key>\n<arg_value>7</arg_value>\n<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n"
    answer = Answer.of({"content": f"<tool_call>find\n{arguments}</tool_call>\n<tool_call>end\n</tool_call>"}, tools)
    assert answer.calls == [{"name": "find", "arguments": {"order": "7", "n": 2}}, {"name": "end", "arguments": {}}]


def test_reasoning_is_not_scored():
    assert Answer.of({"content": "<think>\n17?\n</think>\n\n18"}) == Answer("18", reasoning="17?")
    assert Answer.of({"content": "<think>\n18"}, stopped=False) == Answer("", [], "18", False)


def loss_change(before, after, keys=None):
    keys = np.arange(len(before)) if keys is None else keys
    eval_set = SimpleNamespace(keys=keys, tokens=np.ones(len(before)), questions=[], task=Task(), answer_tokens=None)
    return comparing.compare(*(Scores(eval_set, Results(list(losses))) for losses in (before, after)))["loss"]


def test_the_interval_is_paired_and_near_the_textbook_one():
    rng = np.random.default_rng(0)
    before, gain = rng.uniform(1, 9, 400), rng.normal(0.02, 0.05, 400)
    change, half = loss_change(before, before - gain), 1.96 * gain.std() / 20
    assert change["interval"] == pytest.approx([-gain.mean() - half, -gain.mean() + half], abs=half / 10)
    assert (change["verdict"], loss_change(before - gain, before)["verdict"]) == ("better", "worse")


def test_chance_is_seldom_taken_for_a_change():
    rng = np.random.default_rng(0)
    verdicts = [loss_change(rng.uniform(1, 2, 30), rng.uniform(1, 2, 30))["verdict"] for _ in range(40)]
    assert verdicts.count(comparing.UNCLEAR) >= 35


def test_few_rows_and_duplicates_decide_nothing():
    assert [loss_change([2] * n, [1] * n)["verdict"] for n in (1, 5, 6)] == [comparing.UNCLEAR] * 2 + ["better"]
    assert loss_change([2] * 50, [1] * 50, np.arange(50) % 2)["verdict"] == comparing.UNCLEAR


def test_a_better_loss_does_not_hide_worse_answers():
    changes = {"loss": {"verdict": "better"}, "final_number": {"verdict": "worse"}}
    by_verdict = comparing.sort_by_verdict(changes, changes)
    assert comparing.overall(by_verdict) == "mixed"
    assert tool_module("_evaluating.wording").ENGLISH.explain(by_verdict) == "Better: loss. Worse: final number."


def test_text_stays_text_in_a_cell():
    guarded = ["=1+1", " +A1", "-2+3", "@SUM(A1)", "＝1", "\tx", "\n=1", "007", "1-2", "2024/1/2", "1E5", "1" * 18]
    assert [cells.for_excel(text) for text in guarded] == [f"'{text}" for text in guarded]
    assert [cells.for_excel(text) for text in ("18", "你好, 1", "a=1", "")] == ["18", "你好, 1", "a=1", ""]
    assert len(cells.for_excel("😀" * 20_000).encode("utf-16-le")) < 2 * 32_767
    rng = random.Random(0)
    for _ in range(200):
        out, text = io.StringIO(), "".join(rng.choices('=+-@ ",\n\r\t\0a1订', k=5))
        csv.writer(out).writerow([cells.for_excel(text), "end"])
        ((cell, end),) = csv.reader(io.StringIO(out.getvalue()))
        assert (end, cell.lstrip()[:1] in tuple("=+-@")) == ("end", False)
