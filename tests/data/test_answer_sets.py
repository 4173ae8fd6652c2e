"""Which labels and which JSON count as a closed set."""

import json
import random

import pytest

from ascend_recipes.answers.holding.held_model import AnswerTokens
from ascend_recipes.data.answer_sets import answer_set, examples
from ascend_recipes.data.answer_sets.answer_set import ANY_JSON, AnswerSet
from ascend_recipes.data.batches.packing import IGNORE
from ascend_recipes.data.samples import label_doubts, labels
from common.tokenization.encoder import Tokenization
from tests.helpers import support
from tests.helpers.support import chat, write_jsonl


def prepared(tokenizer, tmp_path, exchanges, heldout=None):
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat(*pair) for pair in exchanges])
    eval_data = heldout and [str(write_jsonl(tmp_path / "held.jsonl", [chat(*pair) for pair in heldout]))]
    return support.prepare(tokenizer, rows, eval_data=eval_data)


def numbered(answers):
    return [(f"question {number}", answer) for number, answer in enumerate(answers)]


def schema_of(values, questions=None):
    pairs = [(questions[n] if questions else "?", json.dumps(value)) for n, value in enumerate(values)]
    return answer_set.of_json(lambda: iter(pairs))


@pytest.mark.parametrize(
    "names",
    [
        ["refund", "refund late", "退款"],
        ["1-投诉", "2-退款", "3-咨询"],
        ["P1", "P2", "P3"],
        ["class_17", "class_18"],
        ["may", "march", "none"],
        ["Marketing 1", "Marketing 2", "Decline 05", "Decline 51"],
    ],
)
def test_labels_are_held(names, tokenizer, tmp_path, capsys):
    assert set(prepared(tokenizer, tmp_path, numbered(names * 10)).answer_set.labels) == set(names)
    assert f"Answers are held to the {len(names)} labels." in capsys.readouterr().err


@pytest.mark.parametrize(
    "answers",
    [
        ["1", "2", "5"],
        ["12.5", "-3", "N/A"],
        ["¥100", "¥1,200"],
        ["USD 30", "USD 45"],
        ["3 days", "15 days"],
        ["3天", "7天"],
        ["35%", "50%"],
        ["2026-03-05", "2026-04-01"],
        ["2026年3月5日", "2026年4月1日"],
        ["March 5, 2026", "April 1st, 2026"],
        ["09:30", "14:00"],
    ],
)
def test_numbers_and_dates_are_never_held(answers, tokenizer, tmp_path, capsys):
    assert not prepared(tokenizer, tmp_path, numbered(answers * 10)).answer_set
    assert "not held to a set, since they are numbers or dates" in capsys.readouterr().err


def test_a_set_with_many_single_answers_is_open(tokenizer, tmp_path):
    answers = ["Paris", "Rome"] * 44 + [f"town {letter}" for letter in "abcdefghijkl"]
    assert "only once" in prepared(tokenizer, tmp_path, numbered(answers)).answer_set.why_free


def test_a_small_sheet_with_a_few_rare_labels_is_held(tokenizer, tmp_path):
    answers = [f"topic {letter}" for letter in "abcdefghijklmn"] * 4 + ["rare a", "rare b", "rare c", "rare d"]
    assert len(prepared(tokenizer, tmp_path, numbered(answers)).answer_set.labels) == 18


def test_names_that_are_copied_from_the_question_are_open_and_listed_choices_are_not(tokenizer, tmp_path):
    cities = ["Paris", "Rome", "Oslo"] * 12 + ["Lima"]
    copied = [(f"{n} seats to {city}", city) for n, city in enumerate(cities)]
    assert "copied from the question" in prepared(tokenizer, tmp_path, copied).answer_set.why_free
    listed = [(f"{n}: Paris, Rome, Oslo or Lima?", city) for n, city in enumerate(cities)]
    assert len(prepared(tokenizer, tmp_path, listed).answer_set.labels) == 4


def test_held_out_answers_outside_the_labels_free_the_answers(tokenizer, tmp_path, capsys):
    heldout = [("new", "yes"), ("newer", "perhaps")]
    assert not prepared(tokenizer, tmp_path, numbered(["yes", "no"] * 10), heldout).answer_set
    assert "1 of the 2 held-out answers are none of the labels" in capsys.readouterr().err


def test_a_long_name_that_repeats_is_a_label(tokenizer, tmp_path):
    long_name = "Complaint > Billing and payments > Charged twice for the same order online"
    answers = ["yes", "no"] * 40 + [long_name] * 3
    assert long_name in prepared(tokenizer, tmp_path, numbered(answers)).answer_set.labels


@pytest.mark.parametrize(
    ("answers", "keeps_the_old"),
    [([*"abcdefgh", "new", "new"], True), (["new"] * 30 + ["a", "b"] * 10, True), (["new", "newer"] * 10, False)],
)
def test_a_continued_run_adds_its_labels_to_those_of_the_same_task(answers, keeps_the_old):
    earlier = dict.fromkeys("abcdefghij", 5)
    found = labels.inherited(earlier, labels.count_labels(answers), answers)
    assert found.keys() == {*answers, *(earlier if keeps_the_old else ())}


def test_a_label_keeps_the_spaces_that_it_was_trained_with(tokenizer, tmp_path):
    rows = [{"prompt": f"question {n}", "completion": [" refund", " late"][n % 2]} for n in range(20)]
    data = support.prepare(tokenizer, write_jsonl(tmp_path / "rows.jsonl", rows))
    found = AnswerSet.of_a_summary(json.loads(json.dumps(data.describe_training_rows())))
    assert (sorted(found.labels), found.allows("late"), '" late"' in found.grammar()) == (
        ["late", "refund"],
        True,
        True,
    )
    scored = AnswerTokens(found, Tokenization(tokenizer), closes_reasoning=True).of_label.values()
    assert set(scored) == {tuple(token for token in sample[0].labels if token != IGNORE) for sample in data.train}


def test_one_label_only_is_said(tokenizer, tmp_path, capsys):
    assert not prepared(tokenizer, tmp_path, numbered(["yes"] * 20)).answer_set
    assert 'Every answer is "yes"' in capsys.readouterr().err


def test_five_thousand_labels_are_held(tokenizer, tmp_path):
    rng = random.Random(0)
    labels = sorted({"".join(rng.choices("abcdefghijklmnop", k=10)) for _ in range(5_000)})
    assert sorted(prepared(tokenizer, tmp_path, numbered(labels * 2)).answer_set.labels) == labels
    assert label_doubts.near_twins([*labels, labels[0] + "s"]) == [(labels[0], labels[0] + "s")]


def test_plain_text_has_no_set(tokenizer, tmp_path):
    data = support.prepare(tokenizer, write_jsonl(tmp_path / "text.jsonl", [{"text": f"{n} late"} for n in range(9)]))
    assert not (data.has_chats or data.has_exact_answers)


def test_fixed_keys_are_required_in_their_order_and_a_category_is_a_choice():
    values = [{"team": ["billing", "repairs"][n % 2], "days": n, "note": None if n % 3 else f"x{n}"} for n in range(30)]
    assert schema_of(values).schema == {
        "type": "object",
        "properties": {
            "team": {"type": "string", "enum": ["billing", "repairs"]},
            "days": {"type": "number"},
            "note": {"type": ["null", "string"]},
        },
        "required": ["team", "days", "note"],
        "additionalProperties": False,
    }


def test_a_repeated_value_that_is_copied_from_the_question_is_no_choice():
    cities = ["Paris", "Rome"] * 15
    found = schema_of([{"city": city} for city in cities], [f"to {city}" for city in cities])
    assert found.allows('{"city": "Oslo"}')
    assert not found.allows('{"town": "Oslo"}')


@pytest.mark.parametrize("is_nested", [False, True])
def test_keys_that_are_data_stay_free(is_nested):
    goods = ["tea", "rice", "salt"] * 5
    values = [{"items": {name: 2}} if is_nested else {name: 2} for name in goods]
    found = schema_of(values, [f"two bags of {name}" for name in goods])
    assert found.allows('{"items": {"flour": 1}}' if is_nested else '{"flour": 1}')
    assert found.allows('{"other": 1}') != is_nested


def test_json_with_no_common_shape_is_held_to_valid_json():
    found = schema_of([{f"key{chr(97 + n)}": n} if n % 2 else [n] for n in range(20)])
    assert found.sentence().startswith("Answers are held to valid JSON, with any keys")
    assert [found.allows(text) for text in ('{"new": "x"}', "[3]", "{broken", "text")] == [True, True, False, False]


def test_held_out_json_outside_the_schema_widens_it():
    found = schema_of([{"a": n} for n in range(9)])
    assert found.fitted_to(['{"a": 1}']) == found
    assert found.fitted_to(['{"b": 1}']) == AnswerSet(schema=ANY_JSON)
    assert not found.fitted_to(["no JSON"])


def random_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 6:
        return random_object(rng, depth + 1)
    return [None, True, rng.randrange(9), rng.random(), rng.choice(["a", "中", '"'])][kind]


def random_object(rng, depth=0):
    return {key: random_value(rng, depth) for key in rng.sample(["a", "b.c", "名", "d e"], rng.randrange(4))}


@pytest.mark.parametrize("seed", range(20))
def test_a_schema_allows_every_answer_that_it_was_made_from(seed):
    rng = random.Random(seed)
    values = [random_object(rng) for _ in range(rng.randint(1, 60))]
    found = schema_of(values)
    assert all(found.allows(json.dumps(value)) for value in values)


def test_examples_show_each_answer_before_any_twice():
    rows = [chat(f"{n}", "common" if n < 40 else f"rare {n}", system="secret") for n in range(45)]
    chosen = examples.choose(rows)
    assert len(chosen) == examples.MOST_EXAMPLES
    assert chosen[:2] == [chat("0", "common"), chat("40", "rare 40")]
