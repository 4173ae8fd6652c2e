"""Following a flag that we propose ends well: it drops no text, reverses no pair and turns no good rating bad."""

import json
import random
import re
import shlex

import pandas as pd
import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data import reading
from tests.helpers.support import chat, read_options, write_jsonl


@pytest.fixture(params=["jsonl", "csv"])
def follow(request, tmp_path):
    """Returns the records under each flag that the refusal of some rows proposes."""

    def records(path, *argv):
        found = list(reading.entries([path], read_options(*argv), print))
        reading.require_usable([entry for entry in found if entry.reason], len(found), 0, [])
        return [json.loads(entry.record) for entry in found if not entry.reason]

    def under_each_flag(rows, *argv, reads=()):
        path = write_jsonl(tmp_path / "a.jsonl", rows)
        if request.param == "csv":
            pd.DataFrame(rows).to_csv(path := tmp_path / "a.csv", index=False)
        with pytest.raises(UserError) as refused:
            records(path, *reads, *argv)
        flags = re.findall(r"(?m)(?:^  .*:|[Pp]erhaps:?) (--columns \S+)", str(refused.value))
        return [records(path, *reads, *shlex.split(flag)) for flag in flags]

    return under_each_flag


def rated(column, *ratings):
    return [{"question": "q", "answer": f"a{number}", column: rating} for number, rating in enumerate(ratings)]


def labels(records):
    return {int(record["messages"][-1]["content"][1:]): record["label"] for record in records}


def test_a_neutral_rating_is_left_out_or_joins_a_side(follow):
    rows = rated("评价", "满意", "一般", "不满意", "ｕｐ", "还行")
    with pytest.raises(UserError, match="no preferences"):  # the last way on says that the column is no rating
        follow(rows, reads=["--preferences"])
    trained = [[record["messages"][-1]["content"] for record in records] for records in follow(rows)]
    assert trained == [["a0", "a3"], ["a0", "a3"], ["a0", "a1", "a3", "a4"], ["a0", "a1", "a2", "a3", "a4"]]


@pytest.mark.parametrize("seed", range(25))
def test_no_rule_that_we_propose_changes_a_plain_rating(seed, tmp_path):
    rng = random.Random(seed)
    plain = {"满意": True, "good": True, "👍": True, "不满意": False, "bad": False, 5: True, 4: True, 2: False}
    ratings = [*rng.sample(list(plain), 4), rng.choice(["一般", "meh", 3])]
    rng.shuffle(ratings)
    path = write_jsonl(tmp_path / "a.jsonl", rated("rating", *ratings))
    with pytest.raises(UserError) as refused:
        list(reading.entries([path], read_options("--preferences"), print))
    flags = re.findall(r"--columns '?rating=.*", str(refused.value))
    assert flags
    for flag in flags:
        found = reading.entries([path], read_options(*shlex.split(flag), "--preferences"), print)
        judged = labels(json.loads(entry.record) for entry in found if not entry.reason)
        assert all(judged[number] == plain[rating] for number, rating in enumerate(ratings) if rating in plain), flag


@pytest.mark.parametrize("rows", [rated("审核结果", "通过", "驳回"), rated("排名", 1, 2)])
def test_a_review_or_a_rank_is_asked_about(rows, follow):
    assert follow(rows) == [[chat("q", "a0")], [chat("q", "a0"), chat("q", "a1")]]


def test_no_line_is_proposed_that_no_row_reaches(follow):
    assert follow(rated("score", 6, 6)) == [[chat("q", "a0"), chat("q", "a1")]]


def test_beside_a_text_each_possible_answer_is_offered(follow):
    def answers(row):
        return [records[0]["messages"][1]["content"] for records in follow([row])[:-1]]

    assert answers({"商品": "台灯", "text": "很亮", "情感": "正面"}) == ["正面"]
    assert answers({"text": "q", "team": "A", "urgency": "B"}) == ["A", "B", '{"team": "A", "urgency": "B"}']


def test_grades_that_we_do_not_know_must_be_named(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", rated("rating", "A", "B"))
    with pytest.raises(UserError, match=r"Its values are A, B.*rating=rating==WORD"):
        list(reading.entries([path], read_options(), print))
    with pytest.raises(UserError, match="names WORD, which no row has"):
        list(reading.entries([path], read_options("--columns", "rating=rating==WORD", "--preferences"), print))


@pytest.mark.parametrize(
    "row",
    [
        {"sentence1": "商店六点关门。", "sentence2": "商店通宵营业。", "label": "contradiction"},
        {"id": 7, "premise": "The shop is shut.", "hypothesis": "The shop is open.", "label": "contradiction"},
        {"text": "The shop is shut.", "text_pair": "The shop is open.", "label": "contradiction"},
        {"工单号": 7, "主题": "退款太慢了", "客户留言": "等了七天还没有到账", "分类": "contradiction"},
        {"question": "Is it open?", "passage": "The shop is shut from six in the evening.", "answer": "contradiction"},
        {"content": "明天去苏州出差。", "result_list": "contradiction", "prompt": "地点"},
    ],
)
def test_the_first_flag_keeps_each_column_of_text(row, follow):
    (record,), *_ = follow([row])
    question, answer = (message["content"] for message in record["messages"])
    assert answer == "contradiction"
    assert all(text in question for text in row.values() if isinstance(text, str) and text != answer)


@pytest.mark.parametrize(
    "row",
    [
        {"mail": "Where is my parcel?", "topic": "late", "remark": "We called the depot twice."},
        {"ask": "Where is it?", "response_0": "At the depot.", "response_1": "No idea."},
    ],
)
def test_no_flag_is_proposed_where_it_could_lose_text_or_train_the_worse_answer(row, follow):
    assert follow([row]) == []


def test_naming_two_answers_in_order_does_not_reverse_a_pair(follow):
    rows = [{"prompt": "q", "response_0": "bad", "response_1": "good", "better_response_id": 1}]
    by_winner, _ = follow(rows, "--columns", "chosen=response_0,rejected=response_1", reads=["--preferences"])
    assert [record["chosen"][0]["content"] for record in by_winner] == ["good"]


@pytest.mark.parametrize(
    "column", ["Complex_CoT", "cot", "deepseek_thinking_trajectory", "LongCoT", "analysis", "答案解析", "解题思路"]
)
def test_a_column_of_reasoning_is_offered(column, follow):
    reasoned, bare = follow([{"Question": "q", column: "Four boxes of six.", "Response": "a"}])
    assert (reasoned[0]["messages"][1]["reasoning_content"], bare) == ("Four boxes of six.", [chat("q", "a")])


def test_reasoning_beside_a_conversation_goes_to_its_last_answer(follow):
    reasoned, _ = follow([{**chat("1", "2", "q", "a"), "reasoning": "Four boxes of six."}])
    assert [message.get("reasoning_content") for message in reasoned[0]["messages"]][1::2] == [
        None,
        "Four boxes of six.",
    ]


@pytest.mark.parametrize(
    "beside", [{"reasoning_effort": "very high"}, {"cotton": "a b c d e f"}, {"think": "disabled"}]
)
def test_a_column_about_reasoning_is_only_unused(beside, tmp_path):
    (entry,) = reading.entries([write_jsonl(tmp_path / "a.jsonl", [chat("q", "a") | beside])], read_options(), print)
    assert json.loads(entry.record) == chat("q", "a")


def test_several_spellings_of_nothing_become_one_or_stay(follow):
    cells = [("", "2"), ("/", "无"), ("周一", "3"), ("无", "N/A")]
    rows = [{"问题": "q", "日期": day, "人数": people} for day, people in cells]
    unified, typed = follow(rows, "--columns", "response=日期+人数")

    def fields(records):
        return [tuple(json.loads(record["messages"][1]["content"]).values()) for record in records]

    assert fields(unified) == [("", "2"), ("", ""), ("周一", "3"), ("", "")]
    assert fields(typed) == cells


def test_a_question_in_another_templates_marks_is_asked_about(follow):
    assert follow([{"prompt": "[INST] q [/INST]", "completion": "a"}]) == [[chat("[INST] q [/INST]", "a")]]
