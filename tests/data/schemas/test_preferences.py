"""Pairs and rated answers, in each trainer's shape, as records and as tokens."""

import json
import random

import numpy as np
import openpyxl
import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data.batches.packing import Side
from ascend_recipes.data.kinds import preferences
from ascend_recipes.data.kinds.encoded import ANSWER_TOO_LONG
from ascend_recipes.data.schemas.preference_rows import SAME_ANSWERS, Counts
from ascend_recipes.data.schemas.shapes.values import NO_PREFERENCE, NOT_PREFERRED
from tests.helpers import support, tiny
from tests.helpers.support import ROOT, SHARED, needs_shared, write_jsonl

FLAG = "--preferences"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def gpt(text, speaker="gpt"):
    return {"from": speaker, "value": text}


def read(tmp_path, rows, *flags):
    return support.read(write_jsonl(tmp_path / "rows.jsonl", rows), FLAG, *flags)


EARLIER = [user("hi"), assistant("hello"), user("Q")]
PAIR = {"messages": EARLIER, "chosen": [assistant("good")], "rejected": [assistant("bad")]}
SHAREGPT = [gpt("hi", "human"), gpt("hello"), gpt("Q", "human")]
HH = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: Q\n\nAssistant: "
WHOLE = {side: [*EARLIER, *PAIR[side]] for side in ("chosen", "rejected")}
PAIRS = {
    "ours": PAIR,
    "TRL": {"prompt": EARLIER, "chosen": PAIR["chosen"], "rejected": PAIR["rejected"]},
    "TRL, implicit prompt": WHOLE,
    "TRL, as a transcript": {"chosen": f"{HH}good", "rejected": f"{HH}bad"},
    "UltraFeedback": {"prompt": "Q", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.0, "score_rejected": 3},
    "LLaMA-Factory, Alpaca": {"instruction": "Q", "history": [["hi", "hello"]], "chosen": "good", "rejected": "bad"},
    "LLaMA-Factory, ShareGPT": {"conversations": SHAREGPT, "chosen": gpt("good"), "rejected": gpt("bad")},
    "LLaMA-Factory, messages": {"chosen_messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "ms-swift": {"messages": WHOLE["chosen"], "rejected_response": "bad"},
    "ms-swift, messages": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "ms-swift, query": {"query": "Q", "history": [["hi", "hello"]], "response": "good", "rejected_response": "bad"},
    "OpenAI": {
        "input": {"messages": EARLIER},
        "preferred_output": PAIR["chosen"],
        "non_preferred_output": PAIR["rejected"],
    },
    "Volcengine": {"messages": [*EARLIER, {"role": "assistant", "chosen": "good", "rejected": "bad"}]},
    "Volcengine, scored": {
        "messages": [*EARLIER, assistant([{"text": "bad", "score": 0}, {"text": "good", "score": 1}])]
    },
    "cells of JSON": {name: json.dumps(PAIR[key]) for name, key in zip(("prompt", *WHOLE), PAIR, strict=True)},
}


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_each_shape_of_a_pair(row, tmp_path):
    assert read(tmp_path, [row])[:2] == ([PAIR], [])


RATED = {
    "TRL": lambda good: {"prompt": EARLIER, "completion": [assistant("A")], "label": good},
    "ms-swift": lambda good: {"messages": [*EARLIER, assistant("A")], "label": int(good)},
    "LLaMA-Factory": lambda good: {"conversations": [*SHAREGPT, gpt("A")], "kto_tag": good},
    "Alpaca": lambda good: {"instruction": "Q", "history": [["hi", "hello"]], "output": "A", "评价": "👎👍"[good]},
    "a mark": lambda good: {"messages": [*EARLIER, assistant("A")], "rejected": not good},
}


@pytest.mark.parametrize("shape", RATED.values(), ids=RATED)
def test_each_shape_of_a_rating_which_is_of_the_last_answer(shape, tmp_path):
    messages = [user("hi"), assistant("hello", weight=0), user("Q"), assistant("A")]
    records = [{"messages": messages, "label": good} for good in (True, False)]
    assert read(tmp_path, [shape(True), shape(False)])[:2] == read(tmp_path, records)[:2] == (records, [])


def test_a_rejected_response_takes_the_place_of_the_tool_calls_too(tmp_path):
    call = {"role": "tool_call", "content": '{"name": "track", "arguments": {"order": 7}}'}
    answer = [call, {"role": "tool_response", "content": "late"}, assistant("It is late.")]
    tools = [{"name": "track", "parameters": {"type": "object"}}]
    (record,), _, _ = read(tmp_path, [{"messages": [user("Q"), *answer], "rejected_response": "No.", "tools": tools}])
    assert [message["role"] for message in record["chosen"]] == ["assistant", "tool", "assistant"]
    assert (record["messages"], record["rejected"], len(record["tools"])) == ([user("Q")], [assistant("No.")], 1)
    assert read(tmp_path, [record])[0] == [record]


def test_a_sheet_with_a_title_and_answers_that_look_like_marks(tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ("客服纠错",),
        (),
        ("编号", "问题", "差回答", "好回答"),
        (1, "包邮吗", "否", "是"),
        (2, "几天", None, 3),
    ]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    records, skipped, _ = support.read(tmp_path / "a.xlsx", FLAG)
    assert records == [{"messages": [user("包邮吗")], "chosen": [assistant("是")], "rejected": [assistant("否")]}]
    assert [(entry.line, entry.reason) for entry in skipped] == [(5, NO_PREFERENCE)]


def test_a_scale_needs_a_line_and_the_advice_works(tmp_path):
    rows = [{"问题": "Q", "回答": "A", "评分": stars} for stars in (4, 5, 2)]
    with pytest.raises(UserError, match="from 4 up as good: --columns 'rating=评分>=4'"):
        read(tmp_path, rows)
    assert [record["label"] for record in read(tmp_path, rows, "--columns", "rating=评分>=4")[0]] == [True, True, False]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, SAME_ANSWERS),
        ({"prompt": "Q", "chosen": "", "rejected": "A"}, "no chosen one"),
        ({"prompt": "Q", "chosen": "A", "rejected": " "}, "the answer is empty"),
        ({"chosen": [user("Q"), assistant("A")], "rejected": [user("R"), assistant("B")]}, "the same prompt"),
        ({"chosen": EARLIER[:2], "rejected": WHOLE["rejected"]}, "only the beginning"),
        ({"prompt": "Q", "answer": "A", "liked": True, "kto_tag": False}, "another as bad"),
        ({"prompt": "Q", "answer": "A", "liked": False, "train": False}, NOT_PREFERRED),
        ({"prompt": "Q", "answer": "A", "liked": None}, NO_PREFERENCE),
        ({"text": "A"}, NO_PREFERENCE),
    ],
)
def test_a_row_that_cannot_be_used(row, reason, tmp_path):
    records, (skipped,), _ = read(tmp_path, [row])
    assert not records
    assert reason in skipped.reason


def test_one_reasoning_for_two_answers_is_asked_about(tmp_path):
    with pytest.raises(UserError, match="one reasoning for two answers"):
        read(tmp_path, [{"prompt": "Q", "chosen": "A", "rejected": "B", "reasoning": "so"}])


def prepare(tokenizer, tmp_path, rows, *flags, fraction=0):
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    return support.prepare(tokenizer, path, argv=[FLAG, *flags], eval_fraction=fraction)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_nothink"])
def test_both_answers_follow_one_prompt_and_only_they_are_trained(template, tmp_path):
    tokenizer, rng = tiny.tokenizer(template), random.Random(0)

    def answer(mark):
        reasoning = {"reasoning_content": support.sentence(rng)} if rng.random() < 0.5 else {}
        return assistant(f"{mark} {support.sentence(rng)}", **reasoning)

    rows = [
        {"prompt": EARLIER[-rng.choice([1, 3]) :], "chosen": [answer("A")], "rejected": [answer("B")]}
        for _ in range(20)
    ]
    data = prepare(tokenizer, tmp_path, rows)
    for row, sample in zip(rows, data.train, strict=True):
        thinks = {"enable_thinking": any(len(row[side][0]) > 2 for side in WHOLE)}
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, **thinks)["input_ids"]
        assert [sequence.extras["side"] for sequence in sample] == [Side.PREFERRED, Side.DISPREFERRED]
        for sequence, (message,) in zip(sample, (row["chosen"], row["rejected"]), strict=True):
            assert list(sequence.input_ids[: len(prompt)]) == prompt
            assert sequence.target_offsets() == list(range(len(prompt), len(sequence)))
            trained = tokenizer.decode(sequence.input_ids[len(prompt) :])
            assert trained.endswith(f"{message['content']}<|im_end|>")
            assert message.get("reasoning_content", "") in trained
    assert data.train.targets_split_by(preferences.PREFERRED).tolist() == [
        [s.supervised for s in sample] for sample in data.train
    ]


def test_a_pair_that_is_too_long_is_skipped_whole_and_is_no_bad_row(tokenizer, tmp_path):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "late " * words} for words in (1, 200)]
    data = prepare(tokenizer, tmp_path, rows, "--max_length", 150)
    assert (len(data.train), [entry.reason for entry in data.rejected]) == (1, [ANSWER_TOO_LONG])


@pytest.mark.parametrize("make", [support.pairs, support.ratings])
def test_rows_are_held_out_by_prompt(make, tokenizer, tmp_path):
    rows = [row | {"prompt": f"question {number % 12}"} for number, row in enumerate(make(60))]
    data = prepare(tokenizer, tmp_path, rows, fraction=0.25)
    trained, held = (
        {json.loads(r)["messages"][0]["content"] for r in part.records()} for part in (data.train, data.heldout)
    )
    assert (len(trained), len(held), trained & held) == (9, 3, set())


def test_preview_and_convert_show_both_answers_and_a_prepared_folder_keeps_its_kind(model_folder, tmp_path, capfd):
    rows, preview = write_jsonl(tmp_path / "pairs.jsonl", [PAIRS["ms-swift"]]), ROOT / "tools/preview.py"
    support.run_script(preview, rows, "--model", model_folder)
    said = capfd.readouterr()
    assert "bad" not in said.out
    assert FLAG in said.err
    support.run_script(preview, rows, "--model", model_folder, FLAG, "--save", tmp_path / "saved")
    chosen, rejected = capfd.readouterr().out.split("\n--- ")[1:]
    assert ", chosen:" in chosen and "[[good<|im_end|>]]" in chosen
    assert ", rejected:" in rejected and "[[bad<|im_end|>]]" in rejected
    support.run_script(ROOT / "tools/convert.py", rows, FLAG)
    assert json.loads(capfd.readouterr().out) == PAIR
    assert json.loads((tmp_path / "saved/prepared.json").read_text())["format_version"] == 3
    assert "prepared as preferences" in support.refusal(preview, tmp_path / "saved", "--model", model_folder)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("name", "counts", "prompts"),
    [
        ("pandalm_pairs_en", Counts(pairs=760), 153),
        ("halluqa_pairs_zh", Counts(pairs=1245), 450),
        ("halluqa_thumbs_zh", Counts(good=354, bad=546), 450),
    ],
)
def test_real_files_are_read_whole(name, counts, prompts, tokenizer):
    data = support.prepare(tokenizer, SHARED / f"data/{name}.jsonl", argv=[FLAG, "--max_length", 8192], eval_fraction=0)
    assert (preferences.PREFERENCES.count(data.train.stored()), len(np.unique(data.train.split_keys()))) == (
        counts,
        prompts,
    )
