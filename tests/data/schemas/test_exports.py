"""Other tools' exports are read for what they are: paths, ratings in lists, rankings and conversations as text."""

import json
import random

import datasets
import pandas as pd
import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data import reading
from ascend_recipes.data.files import sources
from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.preferences import PREFERENCES
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.schemas.shapes.values import NO_PREFERENCE, NOT_PREFERRED
from tests.helpers.support import chat, read, write_jsonl

USER, ASSISTANT = chat("q", "a")["messages"]


def said(text):
    return {"role": "assistant", "content": text}


def pair(chosen, rejected, *prompt):
    return {"messages": chat(*prompt or "q")["messages"], "chosen": [said(chosen)], "rejected": [said(rejected)]}


def entries(path, **options):
    return list(reading.entries([path], ReadOptions(**options), print))


def outcomes(path, **options):
    return [entry.reason or json.loads(entry.record) for entry in entries(path, **options)]


@pytest.fixture(params=["jsonl", "csv of JSON", "csv of pandas", "parquet"])
def saved(request, tmp_path):
    """Saves rows in each of the forms in which their lists and objects reach us."""

    def save(*rows):
        if request.param == "jsonl":
            return write_jsonl(tmp_path / "a.jsonl", rows)
        pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
        if request.param == "parquet":
            return tmp_path / "a.parquet"
        table = pd.DataFrame(rows)
        if request.param == "csv of JSON":
            table = table.map(lambda cell: json.dumps(cell) if isinstance(cell, dict | list) else cell)
        table.to_csv(tmp_path / "a.csv", index=False)
        return tmp_path / "a.csv"

    return save


@pytest.mark.parametrize(
    ("columns", "want"),
    [
        ("prompt=data.text,response=notes.value.choices", chat("q", "Billing")),
        ("prompt=Data.Text,response=notes.0.value.choices.0", chat("q", "Billing")),
        ("prompt=data.title+data.text,response=data.title", chat("data.title: t\ndata.text: q", "t")),
        ("prompt=data.text,response=json(notes.value.choices)", chat("q", '["Billing"]')),
    ],
)
def test_columns_reaches_into_objects(columns, want, saved):
    path = saved({"data": {"text": "q", "title": "t"}, "notes": [{"value": {"choices": ["Billing"]}}]})
    assert read(path, "--columns", columns)[0] == [want]


def test_the_other_keys_of_an_object_are_columns_like_any(saved):
    path = saved(*({"data": {"q": "q", "a": "a", "thumbs": thumb, "note": "n"}, "id": 1} for thumb in ("up", "down")))
    records, (bad,), notices = read(path, "--columns", "prompt=data.q,response=data.a")
    assert (records, bad.reason, notices) == (
        [chat("q", "a")],
        NOT_PREFERRED,
        ["Columns that are not used: data.note, id."],
    )
    with pytest.raises(UserError, match=r"names data\.answr, which no row has.*data\.a\b"):
        read(path, "--columns", "prompt=data.q,response=data.answr")


@pytest.mark.parametrize("ignored", ["user.phone", "user"])
@pytest.mark.parametrize("reads", [ANSWERS, PROMPTS])
def test_an_ignored_key_is_stored_nowhere(ignored, reads, saved):
    path = saved(*({"user": {"asks": asks, "phone": "13800"}, "answer": "a"} for asks in ("q", "")))
    found = entries(path, kind=reads, columns={"prompt": "user.asks", "ignore": ignored})
    assert [bool(entry.reason) for entry in found] == [False, True]
    assert "13800" not in str(found)


def test_difys_feedback_rates_its_answers(saved):
    feedback = [[{"rating": rating, "from_source": "user"} for rating in some] for some in ([], ["like"], ["dislike"])]
    path = saved(*({"query": "q", "answer": "a", "feedback": one} for one in feedback))
    assert outcomes(path) == [chat("q", "a"), chat("q", "a"), NOT_PREFERRED]
    rated = [chat("q", "a") | {"label": label} for label in (True, False)]
    assert outcomes(path, kind=PREFERENCES) == [NO_PREFERENCE, *rated]


@pytest.mark.parametrize(
    ("beside", "is_trained"),
    [
        ({"inputs": {}, "feedback": {"rating": "down"}}, False),
        ({"feedbacks": [{"rating": "like"}, {"rating": "dislike"}]}, False),
        ({"feedback": ["👎"]}, False),
        ({"rating.responses": [1, 1], "rating.responses.users": ["u", "v"]}, True),
        ({"rating.responses": [0]}, False),
        ({"rating.responses": [1, 0]}, False),
        ({"是否有误": "是"}, False),
        ({"评价": "不太满意"}, False),
        ({"评价": "基本满意"}, True),
        ({"点赞": 0, "点踩": 0}, True),
        ({"点赞": 3, "点踩": 0}, True),
        ({"点赞": 0, "点踩": 2}, False),
        ({"responses": {"rating": [{"value": "bad", "user_id": "u"}]}}, False),
        ({"tag": ["billing", "late"], "retriever_resources": [{"score": 0.3}]}, True),
    ],
)
def test_ratings_in_lists_and_in_other_words(beside, is_trained, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"query": "q", "answer": "a", **beside}])
    assert outcomes(path) == [chat("q", "a") if is_trained else NOT_PREFERRED]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "response_0": "bad", "response_1": "good", "better_response_id": 1, "safer_response_id": 0},
        {"question": "q", "response_2": "bad", "response_1": "good", "overall_response": 1},
        {"prompt": "q", "response_a": "bad", "response_b": "good", "model_a": "x", "model_b": "y", "winner": "model_b"},
        {"问题": "q", "回答A": "good", "回答B": "bad", "哪个更好": "A更好"},
        {"instruction": "q", "generations": ["so-so", "good", "bad"], "ratings": [3, 5, 1]},
        {"prompt": "q", "responses": ["bad", "good"], "ranks": [2, 1]},
        {"prompt": "q", "completions": [{"response": "bad", "rank": 2}, {"response": "good", "rank": 1}]},
        {"messages": [USER], "answer_1": "bad", "answer_2": "good", "winner": "right"},
    ],
)
def test_a_ranking_or_a_winner_makes_a_pair(row, saved):
    assert outcomes(saved(row), kind=PREFERENCES) == [pair("good", "bad")]
    assert outcomes(saved(row)) == [chat("q", "good")]


@pytest.mark.parametrize(
    "row",
    [
        [{"prompt": "q", "response": [["bad"], ["good"]], "score": [1, 5]}],
        [{"prompt": "q", "response": [["good"], ["so-so"], ["bad"]]}],
        {"src": ["q"], "tgt": [], "response": [["bad"], ["good"]], "sort": [0, 1]},
        {"prompt": "q", "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}]},
        {
            "data": {"prompt": "q", "answer1": "bad", "answer2": "good"},
            "annotations": [{"result": [{"from_name": "pw", "type": "pairwise", "value": {"selected": "right"}}]}],
        },
    ],
)
def test_the_rankings_of_platforms(row, tmp_path):
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", [row] * 2), kind=PREFERENCES) == [pair("good", "bad")] * 2


@pytest.mark.parametrize("seed", range(10))
def test_the_pair_is_the_best_and_the_worst_in_any_order(seed, tmp_path):
    scores = random.Random(seed).sample(range(-5, 5), 4)
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "q", "responses": [f"a{n}" for n in scores], "scores": scores}]
    )
    assert outcomes(path, kind=PREFERENCES) == [pair(f"a{max(scores)}", f"a{min(scores)}")]


def test_a_tie_is_no_pair_and_a_number_that_fits_neither_answer_stops_the_run(tmp_path):
    row = {"prompt": "q", "response_1": "a", "response_2": "b"}
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", [row | {"winner": "tie"}]), kind=PREFERENCES) == [NO_PREFERENCE]
    for winner in (0, -1, 3):
        with pytest.raises(UserError, match=f'"winner" holds {winner}'):
            outcomes(write_jsonl(tmp_path / "a.jsonl", [row | {"winner": winner}]), kind=PREFERENCES)


def test_each_of_several_rejected_answers_makes_a_pair(saved, tmp_path):
    path = saved({**chat("q", "a"), "rejected_response": [said("x"), said("y")]})
    assert outcomes(path, kind=PREFERENCES) == [pair("a", "x"), pair("a", "y")]
    path = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "q", "chosen": "a", "rejected": ["x", "y"]}])
    assert outcomes(path, kind=PREFERENCES) == [pair("a", "x"), pair("a", "y")]


@pytest.mark.parametrize(
    "row",
    [
        chat("q", "a", system="s"),
        {"input": chat("q", system="s")["messages"], "output": ASSISTANT},
        {"input": chat("q", system="s")["messages"], "output": "a"},
        {"prompt": "q", "system": "s", "response": [USER, ASSISTANT]},
        {"prompt": "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "a": "a"},
        {"prompt": "\n\nHuman: q\n\nAssistant:", "system": "s", "completion": " a"},
    ],
)
def test_a_conversation_is_the_same_however_it_is_written(row, saved):
    assert outcomes(saved(row)) == [chat("q", "a", system="s")]


def test_arrays_as_pandas_writes_them_from_parquet(tmp_path):
    row = {"prompt": "q", "chosen": [USER, said('it\'s "hot"\n')], "rejected": [USER, said("冷")]}
    pd.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv", index=False)
    assert "}\n {" in (tmp_path / "a.csv").read_text()
    assert outcomes(tmp_path / "a.csv", kind=PREFERENCES) == [pair('it\'s "hot"\n', "冷")]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Write a message in JSON.", "answer": json.dumps(ASSISTANT)},
        {"question": json.dumps([USER, ASSISTANT]), "answer": "polite"},
        {"question": "Human: q\n\nAssistant: a", "answer": "polite"},
        {"question": "What does <|im_start|> mean?", "answer": "['a' 'b']"},
    ],
)
def test_a_text_about_a_conversation_stays_text(row, saved):
    assert outcomes(saved(row)) == [chat(*row.values())]


def test_an_empty_list_is_an_answer_but_no_list_of_answers(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "q", "people": [], "places": [], "answers": []}])
    assert read(path, "--columns", "prompt=text,response=people")[0] == [chat("q", "[]")]
    assert read(path, "--columns", "prompt=text,response=people+places")[0] == [
        chat("q", '{"people": [], "places": []}')
    ]
    assert outcomes(path, columns={"prompt": "text", "response": "answers"}) == ["the answer is empty"]


@pytest.mark.parametrize("response", ["类别+槽位", "类别+json(槽位)"])
def test_json_in_a_cell_is_encoded_once(response, saved):
    path = saved({"问题": "q", "类别": "[音乐]", "槽位": {"song": "断点"}})
    assert read(path, "--columns", f"response={response}")[0] == [
        chat("q", '{"类别": "[音乐]", "槽位": {"song": "断点"}}')
    ]


def test_each_instance_of_a_task_is_a_row(tmp_path):
    instances = [{"input": "hot", "output": "cold"}, {"input": "", "output": "none"}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "instruction": "Opposite", "instances": instances}])
    assert outcomes(path) == [chat("Opposite\nhot", "cold"), chat("Opposite", "none")]


def test_label_studios_tasks(tmp_path):
    def task(*labels, was_cancelled=False):
        results = [[{"from_name": "topic", "type": "choices", "value": {"choices": [label]}}] for label in labels]
        return {
            "data": {"text": "q"},
            "annotations": [{"result": one, "was_cancelled": was_cancelled} for one in results],
        }

    tasks = [task("a"), task("a", "a"), task("a", was_cancelled=True), task("a", "b")]
    *found, disputed = outcomes(write_jsonl(tmp_path / "a.jsonl", tasks))
    assert found == [chat("q", "a"), chat("q", "a"), NOT_PREFERRED]
    assert "Label Studio differ" in disputed


def test_a_task_in_which_nothing_was_marked_has_an_empty_list(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"data": {"text": "q"}, "annotations": [{"result": []}]}])
    assert outcomes(path) == [chat("q", "[]")]


def test_an_empty_name_is_not_the_current_folder():
    for find in (sources.find, sources.find_documents):
        with pytest.raises(UserError, match="name of the data is empty"):
            find([""])


def test_openthoughts_blocks_are_reasoning_unless_the_prompt_asks_for_them(tmp_path):
    answer = "<|begin_of_thought|>\nr\n<|end_of_thought|>\n\n<|begin_of_solution|>\na\n<|end_of_solution|>"
    asked_for = chat("q", answer, system="Begin with <|begin_of_thought|>.")
    path = write_jsonl(tmp_path / "a.jsonl", [chat("q", answer), asked_for])
    assert outcomes(path) == [{"messages": [USER, ASSISTANT | {"reasoning_content": "r"}]}, asked_for]


def test_a_saved_data_set_gives_the_rows_of_its_split(tmp_path):
    def split(name):
        return datasets.Dataset.from_list([chat(name, str(n)) | {"input_ids": [n], "labels": [0]} for n in range(3)])

    def rows(folder, **options):
        return [record for path in sources.find([str(folder)], **options) for record in read(path)[0]]

    datasets.DatasetDict(train=split("train"), test=split("test")).save_to_disk(tmp_path / "set", max_shard_size=50)
    datasets.load_from_disk(tmp_path / "set").map(lambda row: row)  # which leaves its cache in the folder
    trained, tested = ([chat(name, str(n)) for n in range(3)] for name in ("train", "test"))
    assert rows(tmp_path / "set") == rows(tmp_path) == trained
    assert rows(tmp_path / "set", heldout=True) == rows(tmp_path / "set/test") == tested
    split("train").remove_columns("messages").save_to_disk(tmp_path / "tokens")
    with pytest.raises(UserError, match=r"only tokens.*Give the file that they were made from"):
        rows(tmp_path / "tokens")
