"""Schemas are recognised row by row."""

import json

import pytest

from ascend_recipes.base.console import UserError
from tests.helpers.support import chat, read, write_jsonl

CALL = {"type": "function", "function": {"name": "track", "arguments": {"id": 7, "fast": 1.5}}}
TOOL = {"name": "track", "parameters": {"type": "object"}}
WITH_CALL = {
    "messages": [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"at": "门口"}'},
        {"role": "assistant", "content": "At the door."},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def answer(**fields):
    return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", **fields}]}


def with_call(*middle):
    first, *_, last = WITH_CALL["messages"]
    return {"messages": [first, *middle, last], "tools": [TOOL]}


SAME = [
    ({"instruction": "q", "input": "more", "output": "a"}, chat("q\nmore", "a")),
    ({"instruction": None, "input": "q", "output": "a"}, chat("q", "a")),
    ({"input": "q", "output": "a"}, chat("q", "a")),
    ({"instruction": "q", "context": "more", "response": "a", "text": "all of it"}, chat("q\nmore", "a")),
    ({"system": "s", "history": [["1", "2"]], "query": "q", "response": "a"}, chat("1", "2", "q", "a", system="s")),
    ({"history": '[["1", "2"]]', "query": "q", "response": "a"}, chat("1", "2", "q", "a")),
    ({"问题：": "q", " 回答": "a", "System Prompt": "s"}, chat("q", "a", system="s")),
    ({"messages": None, "text": None, "question": "q", "answer": "a"}, chat("q", "a")),
    ({"text": " a\n", "id": 4}, {"text": " a\n"}),
    ({"question": "q", "reasoning": "r", "answer": "a"}, answer(reasoning_content="r")),
    ({"prompt": turns(("user", "q")), "completion": turns(("assistant", "a"))}, chat("q", "a")),
    ({"conversations": turns(("Human", "q"), ("bot", "a"), ("human", "?"), keys=("from", "value"))}, chat("q", "a")),
    ({"messages": turns(("developer", "s"), ("user", "q"), ("assistant", "a"))}, chat("q", "a", system="s")),
    ({"messages": json.dumps(chat("q", "a")["messages"])}, chat("q", "a")),
    (answer(content=[{"type": "text", "text": "Gr"}, {"type": "text", "text": "een."}]), chat("q", "Green.")),
    *((answer(**mark), answer(weight=0)) for mark in ({"weight": 0}, {"loss": False}, {"loss_scale": 0.0})),
    *((answer(**mark), answer()) for mark in ({"weight": 1}, {"loss": True}, {"loss": None}, {"tool_calls": []})),
    (WITH_CALL, WITH_CALL),
    (
        with_call(
            {
                "role": "assistant",
                "content": None,
                "function_call": {"name": "track", "arguments": '{"id":7,"fast":1.5}'},
            },
            {"role": "function", "content": {"at": "门口"}},
        ),
        WITH_CALL,
    ),
    (with_call(*turns(("tool_call", json.dumps(CALL["function"])), ("tool_response", '{"at": "门口"}'))), WITH_CALL),
    (
        {
            "conversations": turns(
                ("human", "Where?"),
                ("function_call", json.dumps([CALL["function"]])),
                ("observation", '{"at": "门口"}'),
                ("gpt", "At the door."),
                keys=("from", "value"),
            ),
            "tools": json.dumps([TOOL]),
        },
        WITH_CALL,
    ),
]


def test_schemas_mix_in_one_file_and_clean_rows_stay_as_they_are(tmp_path):
    given, clean = zip(*SAME, strict=True)
    assert read(write_jsonl(tmp_path / "a.jsonl", given))[:2] == (list(clean), [])
    assert read(write_jsonl(tmp_path / "b.jsonl", clean))[:2] == (list(clean), [])


@pytest.mark.parametrize("result", [[], [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]])
def test_other_spellings_of_tools_calls_and_results(result, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "track", "args": CALL["function"]["arguments"]}]}
    messages = with_call(call, {"role": "tool", "content": result})["messages"]
    row = {"messages": [{"role": "system", "content": "", "tools": [TOOL]}, *messages]}
    (record,) = read(write_jsonl(tmp_path / "a.jsonl", [row]))[0]
    assert record["tools"] == WITH_CALL["tools"]
    assert record["messages"][1:3] == [WITH_CALL["messages"][1], {"role": "tool", "content": json.dumps(result)}]


def test_repeated_roles_are_kept_and_calls_in_a_row_make_one_turn(tmp_path):
    call = json.dumps(CALL["function"])
    row = {
        "messages": turns(
            ("user", "a"), ("user", "b"), ("assistant", "Wait."), ("tool_call", call), ("tool_call", call)
        )
    }
    (record,) = read(write_jsonl(tmp_path / "a.jsonl", [row]))[0]
    assert record["messages"] == [
        *row["messages"][:2],
        {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, CALL]},
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"instruction": "Name a tree.", "output": None}, "the answer is empty"),
        ({"instruction": " ", "output": "a"}, "the question is empty"),
        ({"question": "q", "answer": float("nan")}, "the answer is empty"),
        ({"question": {"a": 1}, "answer": "a"}, "stands where text belongs"),
        ({"question": "q", "text": "a"}, "no known columns among question, text"),
        ({"input": "q", "content": "a"}, "--columns prompt=input,response=content"),
        ({"turns": [{"question": "q", "answer": "a"}]}, "--columns messages=turns"),
        ({"turns": turns(("user", "q"), ("assistant", "a"))}, "--columns"),
        ({"context": "c", "qas": [{"question": "q", "answer": "a"}]}, "would lose context"),
        ({"text": ""}, "the text is empty"),
        (chat("q"), "no assistant message"),
        ({"messages": turns(("assistant", "a"))}, "no user message"),
        ({"messages": turns(("narrator", "a"))}, "role is not"),
        ({"messages": ["q", "a"]}, "not an object"),
        ({**chat("q", "a"), "images": ["cat.png"]}, "only text is trained"),
        (answer(content=[{"type": "image_url", "image_url": {}}]), "only text is trained"),
        (answer(weight=0.5), "neither 0 nor 1"),
        (answer(weight=float("inf")), "neither 0 nor 1"),
        (answer(tool_calls=[{"name": "f", "arguments": "{oops"}]), "not valid JSON"),
        (answer(tool_calls=[{"arguments": {}}]), 'no "name"'),
        ({**chat("q", "a"), "tools": [{}]}, 'no "name"'),
        ({"q": "q", "a": "a", "history": ["x"]}, "pairs"),
    ],
)
def test_unusable_rows_say_why(row, reason, tmp_path):
    records, (bad,), _ = read(write_jsonl(tmp_path / "a.jsonl", [chat("q", "a"), row]))
    assert (len(records), bad.line) == (1, 2)
    assert reason in bad.reason


def test_infinity_is_a_value_and_nan_an_empty_cell(tmp_path):
    limits = {"low": float("-inf"), "high": float("inf"), "usual": float("nan")}
    (record,), _, _ = read(write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": limits}]))
    assert record["messages"][-1]["content"] == '{"low": -Infinity, "high": Infinity, "usual": null}'


def test_columns_names_the_rest_and_overrules_the_usual_names(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('"Mail, in",answer,改写后,body\nq,old,a,b\n', encoding="utf-8")
    records, _, notices = read(path, "--columns", "prompt=mail, IN，response=改写后")
    assert (records, notices) == ([chat("q", "a")], ["Columns that are not used: answer, body."])
    assert read(path, "--columns", "text=body")[0] == [{"text": "b"}]


def test_a_misspelt_column_is_not_replaced_by_a_usual_one(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": "old", "edited": "a"}])
    with pytest.raises(UserError, match="--columns names editted"):
        read(path, "--columns", "response=editted")


def test_system_and_tools_fill_only_rows_that_bring_none(tmp_path):
    (tmp_path / "tools.json").write_text(
        json.dumps({"tools": [{"name": "查询"}]}, ensure_ascii=False), encoding="utf-8-sig"
    )
    own = {**chat("q", "a", system="own"), "tools": WITH_CALL["tools"]}
    path = write_jsonl(tmp_path / "a.jsonl", [chat("q", "a"), own, {"text": "t"}])
    filled = {**chat("q", "a", system="{{ 100% }}"), "tools": [{"type": "function", "function": {"name": "查询"}}]}
    assert read(path, "--system", "{{ 100% }}", "--tools", tmp_path / "tools.json")[0] == [filled, own, {"text": "t"}]
