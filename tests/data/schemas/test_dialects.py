"""Other trainers' and platforms' rows. Nothing that could change what is trained passes as a notice.

All rows here are model-written, in the shapes that those tools document.
"""

import copy
import json
import random
import re
import shlex
import subprocess
import sys

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data import reading
from ascend_recipes.data.schemas.shapes.proposals import likely_flag
from tests.data.schemas.test_records import CALL, SAME, TOOL, WITH_CALL, answer, turns
from tests.helpers import results, support
from tests.helpers.support import SHARED, chat, needs_shared, prepare, read, read_options, write_jsonl

USER, GOOD, BAD = turns(("user", "q"), ("assistant", "a"), ("assistant", "wrong"))
EARLIER = turns(("user", "1"), ("assistant", "2"))
TWO_TURNS = chat("1", "2", "q", "a")
LAST_ONLY = {"messages": [EARLIER[0], {**EARLIER[1], "weight": 0}, USER, GOOD]}
WHERE, CALLING, RESULT, AT_THE_DOOR = WITH_CALL["messages"]
ARGUMENTS, CALL_TEXT = CALL["function"]["arguments"], json.dumps(CALL["function"])


def with_tool(*middle):
    return {"messages": [WHERE, *middle, AT_THE_DOOR], "tools": [TOOL]}


def thinking(content=""):
    said = {"role": "assistant", "content": content, "reasoning_content": "r", "tool_calls": [CALL]}
    return {**WITH_CALL, "messages": [WHERE, said, RESULT, AT_THE_DOOR]}


def masked(**mark):
    return {"messages": [EARLIER[0], {**EARLIER[1], **mark}, USER, GOOD]}


DIALECTS = {
    "ChatGLM": ({"content": "q", "summary": "a"}, chat("q", "a")),
    "ChatGLM3's tool turn": (
        with_tool({"role": "tool", "name": "track", "parameters": ARGUMENTS, "observation": {"at": "门口"}}),
        WITH_CALL,
    ),
    "ChatGLM3's metadata": (
        with_tool({"role": "assistant", "metadata": "track", "content": json.dumps(ARGUMENTS)}, RESULT),
        WITH_CALL,
    ),
    "GLM-4's call as text": (with_tool({"role": "assistant", "content": CALL_TEXT}, RESULT), WITH_CALL),
    "a call with no content": (
        with_tool({"role": "tool_call", "name": "track", "arguments": ARGUMENTS}, RESULT),
        WITH_CALL,
    ),
    "reasoning before a call": (
        with_tool({"from": "function_call", "value": f"<think>\nr\n</think>\n\n{CALL_TEXT}"}, RESULT),
        thinking(),
    ),
    "words before a call": (
        with_tool(
            {"from": "function_call", "value": f"<think>r</think>Wait.<tool_call>{CALL_TEXT}</tool_call>"}, RESULT
        ),
        thinking("Wait."),
    ),
    "LLaMA-Factory's typed parts": (
        with_tool(
            {
                "role": "assistant",
                "content": [{"type": "reasoning", "value": "r"}, {"type": "tool_call", "value": CALL_TEXT}],
                "loss_weight": 1.0,
            },
            {"role": "tool", "content": [{"type": "text", "value": RESULT["content"]}], "loss_weight": 0.0},
        ),
        thinking(),
    ),
    "Anthropic's parts": (
        with_tool(
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "track", "input": ARGUMENTS}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULT["content"]}]},
        ),
        WITH_CALL,
    ),
    "OpenAI's reply": (answer(refusal=None, annotations=[], audio=None, name="Ann"), chat("q", "a")),
    "OpenAI's refusal": (answer(content=None, refusal="a"), chat("q", "a")),
    "ModelArts": ({"system": "s", "context": ["q"], "target": "a"}, chat("q", "a", system="s")),
    "ModelArts' turns": ([{"context": "1", "target": "2"}, {"context": "q", "target": "a"}], TWO_TURNS),
    "Qianfan": (
        [{"system": "s", "prompt": "1", "response": [["2"]]}, {"prompt": "q", "response": "a"}],
        chat("1", "2", "q", "a", system="s"),
    ),
    "Qianfan's mask": ([{"prompt": "1", "response": "2", "weight": 0}, {"prompt": "q", "response": "a"}], LAST_ONLY),
    "Qianfan's ranking": ([{"prompt": "q", "response": [["wrong"], ["a"]], "score": [0, 1]}], chat("q", "a")),
    "Qianfan's pair": ([{"user": "1", "assistant": "2"}, {"user": "q", "chosen": "a", "rejected": "wrong"}], LAST_ONLY),
    "ERNIE": ({"src": ["1", "q"], "tgt": ["2", "a"], "label": [0, 1]}, LAST_ONLY),
    "ERNIE's single mask": ({"src": ["q"], "tgt": ["a"], "label": [0]}, answer(weight=0)),
    "ERNIE's pair": ({"src": ["q"], "tgt": [], "response": [["wrong"], ["a"]], "sort": [0, 1]}, chat("q", "a")),
    "scored candidates": ({"prompt": "q", "response": [["wrong"], ["a"]], "scores": [1, 5]}, chat("q", "a")),
    "a pair in a table's cells": (
        {"prompt": "q", "chosen": json.dumps([USER, GOOD]), "rejected": json.dumps([USER, BAD])},
        chat("q", "a"),
    ),
    "entities with scores": ({"q": "q", "a": [{"text": "x", "score": 1}]}, chat("q", '[{"text": "x", "score": 1}]')),
    "src as a source": ({"input": "q", "output": "a", "src": "wiki"}, chat("q", "a")),
    "Bailian's pair": ({"messages": [*EARLIER, USER], "chosen": GOOD, "rejected": BAD}, LAST_ONLY),
    "Volcengine's pair": (
        {"messages": [*EARLIER, USER, {"role": "assistant", "chosen": "a", "rejected": "wrong"}]},
        LAST_ONLY,
    ),
    "Volcengine's scores": (
        answer(content=[{"text": "wrong", "score": 0.1}, {"text": "a", "score": 1}]),
        chat("q", "a"),
    ),
    "Firefly": (
        {"category": "c", "conversation": [{"human": "1", "assistant": "2"}, {"human": "q", "assistant": "a"}]},
        TWO_TURNS,
    ),
    "XTuner": (
        {"conversation": [{"input": "1", "output": "2", "output_with_loss": False}, {"input": "q", "output": "a"}]},
        LAST_ONLY,
    ),
    "XTuner's text": ({"conversation": [{"system": "", "input": "", "output": "t"}]}, {"text": "t"}),
    "XTuner's newer text": ({"messages": [{"role": "pretrain", "content": "t"}]}, {"text": "t"}),
    "BELLE": (
        {"id": "x", "conversations": turns(("Human", "q"), ("Assistant", "a"), keys=("from", "value"))},
        chat("q", "a"),
    ),
    "MOSS": (
        {
            "meta_instruction": "s",
            "chat": {
                "turn_1": {
                    "Human": "<|Human|>: q<eoh>\n",
                    "Commands": "<|Commands|>: None<eoc>\n",
                    "MOSS": "<|MOSS|>: a<eom>\n",
                }
            },
        },
        chat("q", "a", system="s"),
    ),
    "a pair of texts": ({"问题": "q", "好回答": "a", "差回答": "wrong"}, chat("q", "a")),
    "a pair with its prompt inside": ({"chosen": [*EARLIER, USER, GOOD], "rejected": [*EARLIER, USER, BAD]}, LAST_ONLY),
    "a pair of transcripts": (
        {
            name: f"\n\nHuman: 1\n\nAssistant: 2\n\nHuman: q\n\nAssistant: {text}"
            for name, text in (("chosen", "a"), ("rejected", "b"))
        },
        LAST_ONLY,
    ),
    "a pair beside the rejected conversation": (
        {"messages": [USER, BAD], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        chat("q", "a"),
    ),
    "OpenAI's pair": (
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        chat("q", "a"),
    ),
    "ms-swift's pair": ({**TWO_TURNS, "rejected_response": "wrong"}, TWO_TURNS),
    "ChatML": ({"text": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"}, chat("q", "a")),
    "a reasoning model's reply": (
        {"input": "q", "reasoning_content": "r", "content": "a"},
        answer(reasoning_content="r"),
    ),
    "text and its answer": ({"text": "q", "answer": "a"}, chat("q", "a")),
    "SQuAD": ({"question": "q", "answers": {"text": ["a", "an a"], "answer_start": [3, 0]}}, chat("q", "a")),
    "an object as the answer": (answer(content={"名": "Ann", "age": 30}), chat("q", '{"名": "Ann", "age": 30}')),
    "entities as the answer": (
        {"q": "q", "a": [{"type": "city", "text": "Oban"}]},
        chat("q", '[{"type": "city", "text": "Oban"}]'),
    ),
    "an answer that has a role": (
        {"q": "q", "a": {"role": "cook", "from": "Oban"}},
        chat("q", '{"role": "cook", "from": "Oban"}'),
    ),
    **{
        f"the mask {key}": (masked(**{key: off}), LAST_ONLY)
        for key, off in (("loss_weight", 0.0), ("train", False), ("training", 0), ("masked", True), ("Loss", "False"))
    },
    "masks that are off": (masked(masked=False, train=True), TWO_TURNS),
}


def records_of(tmp_path, rows, *argv):
    return read(write_jsonl(tmp_path / "a.jsonl", rows), *argv)[0]


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_gives_the_clean_record(name, tmp_path):
    row, record = DIALECTS[name]
    assert read(write_jsonl(tmp_path / "a.jsonl", [row, row]))[:2] == ([record, record], [])
    assert records_of(tmp_path, [record]) == [record]


def objects_in(value, path=()):
    """The path of every object in a row."""
    if isinstance(value, dict):
        yield path
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from objects_in(inner, (*path, key))


@pytest.mark.parametrize("seed", range(8))
def test_an_unknown_key_at_any_depth_never_changes_in_silence_what_is_trained(seed, tmp_path):
    rng, stopped = random.Random(seed), 0
    for row, record in [*SAME, *DIALECTS.values()]:
        row, key = copy.deepcopy(row), "".join(rng.choices("bdfgjkpvxz", k=7))
        path = rng.choice(list(objects_in(row)))
        place = row
        for step in path:
            place = place[step]
        place[key] = rng.choice([0, False, True, "skip", 0.5, ["x"], {"train": False}])
        try:
            records, bad, notices = read(write_jsonl(tmp_path / "a.jsonl", [row, row]))
        except UserError as error:
            assert key in str(error) or not path, row
            stopped += 1
            continue
        is_data = key in json.dumps(records)  # in a call's arguments, a tool's definition or result, or a JSON answer
        is_named = records == [record] * 2 and key in " ".join(notices)
        is_beside_the_untrained = records == [record] * 2 and re.search("reject|preferred|tgt", json.dumps(row))
        assert bad or is_data or (is_named and not path) or (is_beside_the_untrained and path), row
    assert stopped > 10


def ways_on(tmp_path, rows, *argv):
    """The message that the rows are refused with, and the records that each `--columns` in it gives when pasted."""
    with pytest.raises(UserError, match=r"a\.jsonl:\d: ") as refused:
        records_of(tmp_path, rows, *argv)
    flags = re.findall(r"(?m)^  .*: (--columns .*)$", str(refused.value))
    return str(refused.value), [records_of(tmp_path, rows, *shlex.split(flag)) for flag in flags]


@pytest.mark.parametrize(
    ("row", "named", "outcomes"),
    [
        (answer(reviewed_by="Ann"), '"reviewed_by"', [chat("q", "a")]),
        (answer(train_detail=[{"begin_offset": 0, "train": False}]), '"train_detail"', [chat("q", "a")]),
        (answer(content=[{"type": "text", "text": "a", "train": False}]), '"train"', [chat("q", "a")]),
        (answer(tool_calls=[{**CALL, "审核": "否"}]), '"审核"', [answer(tool_calls=[CALL])]),
        (answer(content=[{"text": "a", "train": False}]), '"train"', [chat("q", "a")]),
        ({"messages": [*EARLIER, USER], "response": "a"}, '"response"', [LAST_ONLY, chat("1", "2")]),
        ({"q": "q", "answer": "a", "tool_calls": [CALL]}, '"tool_calls"', [chat("q", "a")]),
        ({**LAST_ONLY, "weight": [0, 0, 0, 1]}, '"weight"', [LAST_ONLY]),
        ({"input": "q", "A": "x", "B": "y", "答案": "B"}, '"A"', [chat("input: q\nA: x\nB: y", "B"), chat("q", "B")]),
        (answer(value="b"), "two values", [chat("q", "a")]),
        (answer(content=[{"type": "citation", "text": "a"}]), '"citation"', []),
        ({"messages": [{**USER, "tool_calls": [CALL]}, GOOD]}, '"tool_calls"', [chat("q", "a")]),
        ({"text": "q", "label": "a"}, '"label"', [chat("q", "a"), {"text": "q"}]),
        ({"id": 1, "内容": "q", "处理部门": "a"}, '"处理部门"', [chat("q", "a"), {"text": "q"}]),
        ({"url": "u", "content": "q", "summary": "a"}, '"summary"', [chat("q", "a"), {"text": "q"}]),
        ({"text": "q", "score": 3}, '"score"', [chat("q", "3"), {"text": "q"}]),
        ({"text": "<s>[INST] q [/INST] a"}, "[INST]", [{"text": "<s>[INST] q [/INST] a"}]),
        ({"q": "q", "output": ["a", "b"]}, "is a list", [chat("q", '["a", "b"]'), chat("q", "a")]),
        (
            {"q": "q", "options": ["x", "y"], "answer": "a"},
            '"options"',
            [chat('q: q\noptions: ["x", "y"]', "a"), chat("q", "a")],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubt_stops_the_run_with_its_name_and_flags_that_work_when_pasted(row, named, outcomes, tmp_path):
    said, records = ways_on(tmp_path, [row])
    assert named in said
    assert records == [[record] for record in outcomes]


def test_the_way_on_keeps_the_columns_that_were_given(tmp_path):
    rows = [{"问": "q", "改写": "a", "label": 1}]
    assert ways_on(tmp_path, rows, "--columns", "response=改写")[1] == [[chat("q", "a")]] * 2


@pytest.mark.parametrize(
    "beside",
    [
        {"id": 1},
        {"meta": {"set": "web"}},
        {"id": "7", "url": "u", "title": "Oban"},
        {"timestamp": "2020", "url": "u"},
        {"id": "x", "dump": "d", "url": "u", "file_path": "p", "language": "en", "language_score": 0.9, "int_score": 3},
        {"id": 1, "uniqueKey": "k", "title": "标题"},
        {"source": "wiki", "label": None},
    ],
    ids=lambda beside: "+".join(beside),
)
def test_a_corpus_with_its_usual_columns_is_text(beside, tmp_path):
    assert records_of(tmp_path, [{"text": "It mentions <|im_start|>.", **beside}]) == [
        {"text": "It mentions <|im_start|>."}
    ]


def rated(column, *values):
    return [{"question": "q", "answer": str(number), column: value} for number, value in enumerate(values)]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", [True, False]),
        ("Label", ["TRUE", "false"]),
        ("label", ["👍🏽", "👎"]),
        ("kto_tag", [1, 0]),
        ("rating", ["+1", -1.0]),
        ("评价", ["满意", "不满意"]),
        ("thumbs", ["Up", "thumbs down"]),
        ("rejected", [False, True]),
        ("chosen", ["true", "false"]),
        ("loss_weight", [1, 0]),
        ("thumbs_down", [False, True]),
        ("rejected", ["否", "是"]),
    ],
    ids=str,
)
def test_only_what_was_rated_good_is_trained_and_the_rest_is_no_bad_row(column, values, tokenizer, tmp_path, capsys):
    data = prepare(tokenizer, write_jsonl(tmp_path / "a.jsonl", rated(column, *values)), eval_fraction=0)
    assert [json.loads(record) for record in data.train.records()] == [chat("q", "0")]
    assert "1 row: rated as bad" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        (rated("label", 1, 0), "0"),
        (rated("label", "billing", "negative", "positive"), None),
        (rated("score", 1, "4分", 5, 2, "N/A"), "124"),
        (rated("stars", 1, 1), "01"),
        (rated("weight", 2.5, 0), "0"),
    ],
)
def test_a_rating_that_may_be_a_class_or_has_no_known_scale_is_asked_about(rows, kept, tmp_path):
    if kept is None:
        with pytest.raises(UserError, match="could be a class"):
            records_of(tmp_path, rows)
        return
    good, every = ways_on(tmp_path, rows)[1]
    assert (good, len(every)) == ([chat("q", number) for number in kept], len(rows))


def test_a_named_rating_leaves_the_others_in_force(tmp_path):
    rows = [{**row, "thumbs": thumb} for row, thumb in zip(rated("score", 5, 5, 2), "👍👎👍", strict=True)]
    assert records_of(tmp_path, rows, "--columns", "rating=score>=4") == [chat("q", "0")]


def test_a_class_beside_an_answer_is_only_unused_and_an_unrated_row_is_counted(tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", rated("label", "billing")))[2] == [
        "Columns that are not used: label."
    ]
    entries = reading.entries([write_jsonl(tmp_path / "a.jsonl", rated("rating", "good", None))], read_options(), print)
    assert [entry.notes for entry in entries] == [[], ["no rating, so the answer is trained"]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (answer(content="<think>\nEight eights"), "no </think>"),
        ({"prompt": "q", "response_a": "x", "response_b": "y", "chosen": "b"}, "--columns"),
        ({"日期": "1", "内容": "q", "客服": "小李"}, "--columns"),
        ({"客户": "张三", "留言": "q", "回复": "a"}, "客户 or 留言 could be the prompt"),
        ({"问题": "q", "A": "x", "B": "y", "Key": "B"}, "--columns"),
        ({"messages": [USER, BAD], "rejected": "wrong"}, "rated as bad"),
        ({"messages": [USER, BAD], "rejected": 1}, "rated as bad"),
        (answer(content=[{"functionCall": {"name": "f"}}]), "stands where text belongs"),
        (answer(finish_reason="length"), "cut off"),
        ({"messages": [USER, {"role": "tool_call"}]}, 'no "name"'),
        ([{"user": "q", "rejected": "wrong"}], "rated as bad"),
        ({"messages": [{"says": "q", "hears": "a"}]}, "has no role"),
    ],
)
def test_a_row_that_would_teach_something_wrong_is_left_out(row, reason, tmp_path):
    records, (bad,), _ = read(write_jsonl(tmp_path / "a.jsonl", [chat("q", "a"), row]))
    assert (len(records), reason in bad.reason) == (1, True)


def test_several_columns_make_a_prompt_and_an_answer_in_json_with_numbers_as_typed(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(
        '{"主题": "退款", "附言": "", "正文": "太慢", "部门": "财务", "金额": 1.50, "C++": "x"}', encoding="utf-8"
    )
    flags = ["--columns", "prompt=主题+附言＋正文,response=部门+金额"]
    assert read(path, *flags)[0] == [chat("主题: 退款\n正文: 太慢", '{"部门": "财务", "金额": 1.50}')]
    assert read(path, "--columns", "prompt=主题,response=C++")[0] == [chat("退款", "x")]


def test_a_run_says_how_it_read_its_data_also_from_the_cache(tokenizer, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"留言": "太慢", "分类": "物流"}])
    for _ in range(2):
        prepare(tokenizer, path, argv=["--columns", "prompt=留言,response=分类"])
        assert "\nRead as question: 留言, answer: 分类.\n" in "\n" + capsys.readouterr().err.replace("\r", "\n")


@pytest.mark.parametrize(
    ("header", "proposed"),
    [
        ("department,title,ask,answer", "prompt=ask,response=answer"),
        ("工单号,客户留言,回复时间,客服的回复", "prompt=客户留言,response=客服的回复"),
        ("id,alpha,beta", "prompt=alpha,response=beta"),
        ("alpha,beta,gamma", ""),
        ("什么是政府？,它是人民的代表。", ""),
    ],
)
def test_the_columns_that_are_proposed(header, proposed):
    assert likely_flag(dict.fromkeys(header.split(","))).removeprefix("--columns ") == proposed


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ("response=Mail,response=Reply", r"response is named twice.*response=Mail\+Reply"),
        ("prompt=Mail,response=Absent", "names Absent, which no row has.*Mail, Reply"),
        ("prompt=Mail,response=Reply,rating=Stars>=4", "names Stars, which no row has"),
        ("rating=Reply>=high", "needs a number"),
    ],
)
def test_a_fault_in_columns_is_named(columns, said, tmp_path):
    (tmp_path / "a.csv").write_text("Mail,Reply\nq,a\n")
    with pytest.raises(UserError, match=said):
        read(tmp_path / "a.csv", "--columns", columns)


@pytest.mark.parametrize(
    ("header", "columns", "said"),
    [
        ("question,prompt,answer", "prompt=questoin", "^--columns names questoin, which no row has. In .*choose with"),
        ("question,answer,answer", "prompt=question,response=answer", "^In .*rename one"),
    ],
)
def test_a_refused_header_tells_which_named_columns_it_has(header, columns, said, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}\nq,a,b\n")
    with pytest.raises(UserError, match=said):
        read(tmp_path / "a.csv", "--columns", columns)


def test_a_run_from_an_adapter_reads_the_same_sheet_as_before_and_usual_names_as_ever(model_folder, chats, tmp_path):
    def run(name, rows, *flags):
        return support.train(model_folder, rows, tmp_path / name, "--max_steps", 1, "--eval_fraction", 0, *flags)

    for month in ("may", "june"):
        (tmp_path / f"{month}.csv").write_text(f"Mail,Team\nlate in {month},parcel\n")
    run("first", tmp_path / "may.csv", "--columns", "prompt=Mail,response=Team")
    assert run("second", tmp_path / "june.csv", "--adapter", tmp_path / "first")["samples"] == 1
    assert results.read(tmp_path / "second/summary.json")["settings"]["columns"] == {
        "prompt": "Mail",
        "response": "Team",
    }
    assert run("third", chats, "--adapter", tmp_path / "second")["samples"] == 8


def test_holding_out_half_of_a_short_handbook_is_said_with_the_flag_that_trains_all(tokenizer, chats, tmp_path, capsys):
    (tmp_path / "handbook.md").write_text("".join(f"{i}{' where is my parcel.' * 150}\n\n" for i in range(2)))
    prepare(tokenizer, tmp_path / "handbook.md", argv=["--max_length", 9999])
    assert re.search(r"[3-6]\d% of the data is held out.*--eval_fraction 0", capsys.readouterr().err)
    prepare(tokenizer, chats)
    assert "never taught" not in capsys.readouterr().err


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("folder", ["dialects", "inputs", "cases"])
def test_the_collected_cases_through_convert(folder):
    command = [sys.executable, SHARED / "check_inputs.py", SHARED / folder]
    ended = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout


@pytest.mark.slow
@needs_shared
def test_the_collected_checks_of_flags_rewards_and_passages():
    command = [sys.executable, SHARED / "cases/check.py"]
    ended = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout
