"""No held-out question is trained on, by this run or by one that it starts from."""

import hashlib
import json
import random
from collections import Counter

import numpy as np
import pytest

from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.preferences import PREFERENCES
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import row_files, splitting
from ascend_recipes.data.samples.run_data import prepare
from common.tokenization.encoder import Tokenization
from tests.helpers.support import chat, write_jsonl


def split(folder, rows, tokenizer, fraction=None, kind=ANSWERS, start=None, **more):
    """Prepare the rows as a run in `folder` does, and leave there what a later run reads of it."""
    folder.mkdir(exist_ok=True)
    names = [str(write_jsonl(folder / "rows.jsonl", rows))]
    data = prepare(
        names,
        ReadOptions(kind=kind),
        Tokenization(tokenizer),
        eval_fraction=fraction,
        start=start and str(start),
        **more,
    )
    data.write_rows(folder)
    summary = {"settings": data.settings, "training_rows": data.describe_training_rows()}
    (folder / "summary.json").write_text(json.dumps(summary))
    return data


def asked(samples):
    """Every question of the samples, and every beginning of one, by the user's own words."""
    found = set()
    for record in map(json.loads, samples.records()):
        texts = [message["content"] for message in record["messages"] if message["role"] == "user"]
        found.update(tuple(texts[:end]) for end in range(1, len(texts) + 1))
    return found


def row_for(kind, texts, rng):
    turns = [word for text in texts for word in (text, f"answer {rng.randrange(99)}")]
    system = rng.choice([None, "be brief"])
    if kind == PREFERENCES:
        return {"prompt": chat(*turns[:-1], system=system)["messages"], "chosen": turns[-1], "rejected": "no"}
    return chat(*turns, system=system)


@pytest.mark.parametrize("seed", range(8))
def test_no_held_out_question_was_trained_on_anywhere_in_a_chain(seed, tokenizer, tmp_path):
    rng, trained, start, held = random.Random(seed), set(), None, 0
    for stage, kind in enumerate([ANSWERS, *rng.choices([ANSWERS, PREFERENCES, PROMPTS], k=1), PREFERENCES, PROMPTS]):
        topics = [f"question {rng.randrange(60 + 30 * stage)}" for _ in range(80)]
        rows = [row_for(kind, [topic, *["and then?"] * rng.randrange(3)], rng) for topic in topics]
        data = split(tmp_path / str(stage), rows, tokenizer, rng.choice([None, 0.1, 0.3]), kind, start)
        trained |= asked(data.train)
        assert not asked(data.heldout) & trained
        assert len(data.train) + len(data.heldout) == len(rows)
        start, held = tmp_path / str(stage), held + bool(data.heldout)
        remembered = row_files.read_questions(start)
        assert data.train.are_among(remembered).all()
        assert not data.heldout.are_among(remembered).any()
    assert held == 4


def test_a_question_with_three_answers_is_held_out_with_all_of_them(tokenizer, tmp_path):
    rows = [chat(f"question {number}", f"reply {number} {other}") for number in range(200) for other in range(3)]
    data = split(tmp_path, rows, tokenizer)
    assert (len(data.heldout), len(asked(data.heldout))) == (30, 10)
    assert not asked(data.heldout) & asked(data.train)


def test_each_label_has_its_share_whatever_the_order_and_a_lone_row_is_trained(tokenizer, tmp_path):
    sizes = {"card": 100, "refund": 60, "pin": 30, "fee": 9, "rare": 1}
    rows = [chat(f"{label} {number}", label) for label, size in sizes.items() for number in range(size)]
    data = split(tmp_path / "a", rows, tokenizer, 0.1)
    held = Counter(json.loads(record)["messages"][-1]["content"] for record in data.heldout.records())
    assert held == {"card": 10, "refund": 6, "pin": 3, "fee": 1}
    assert asked(split(tmp_path / "b", rows[::-1], tokenizer, 0.1).heldout) == asked(data.heldout)
    assert ("rare 0",) in asked(split(tmp_path / "c", rows, tokenizer, 0.9).train)


def test_the_usual_share_ends_at_1000_rows_and_one_that_is_given_does_not():
    assert [splitting.rows_to_hold_out(rows, None) for rows in (1, 10, 2_000, 40_000)] == [0, 1, 100, 1_000]
    assert splitting.rows_to_hold_out(40_000, 0.05) == 2_000
    keys = np.random.default_rng(0).integers(2**62, size=40_000)
    assert len(splitting.groups_to_hold_out(keys, keys % 7, np.zeros(len(keys), bool), 1_000)) == 1_000


def test_chats_that_all_begin_alike_are_told_apart_by_what_follows(tokenizer, tmp_path):
    rows = [chat("hello", "hi", f"question {number}", f"reply {number}") for number in range(40)]
    data = split(tmp_path, [*rows, chat("hello", "hi")], tokenizer, 0.9)
    assert len(data.heldout) == 37
    assert asked(data.heldout) & asked(data.train) == {("hello",)}
    assert not data.heldout.are_among(row_files.read_questions(tmp_path)).any()


def test_one_request_about_many_documents_is_many_questions(tokenizer, tmp_path):
    rows = [chat("Sum this up", f"summary {number}", system=f"document {number}") for number in range(40)]
    data = split(tmp_path, rows, tokenizer)
    remembered = row_files.read_questions(tmp_path)
    assert data.heldout.are_among(remembered).tolist() == [False, False]
    assert data.train.are_among(remembered).all()


def test_spaces_and_a_few_personas_make_no_new_question(tokenizer, tmp_path):
    def words(samples):
        return {" ".join(texts[0].split()) for texts in asked(samples)}

    spaced = [chat(f"question{gap}{n}{end}", f"reply {n}") for n in range(50) for gap, end in ("  ", " \n", "\n ")]
    personas = [chat(f"question {n}", f"reply {n}", system=f"agent {k}") for n in range(15) for k in range(8)]
    for name, rows in (("spaced", spaced), ("personas", personas)):
        data = split(tmp_path / name, rows, tokenizer)
        assert data.heldout and not words(data.heldout) & words(data.train)


def test_a_question_that_release_0_2_remembered_with_its_spaces_is_still_known(tokenizer, tmp_path):
    key = np.frombuffer(hashlib.sha256(b"two\nlines ").digest()[:8], ">i8").astype(np.int64)
    data = split(tmp_path, [chat("two\nlines ", "a"), chat("other", "b")], tokenizer, 0)
    assert data.train.are_among(key).tolist() == [True, False]


def test_rows_that_stand_twice_have_no_labels_and_some_are_held_out(tokenizer, tmp_path):
    data = split(tmp_path, [chat(f"question {number}", f"reply {number}") for number in range(100)] * 2, tokenizer)
    assert (len(data.heldout), data.describe_training_rows()["labels"]) == (10, {})


def test_a_conversation_that_goes_on_from_a_trained_question_is_left_out_of_eval_data(tokenizer, tmp_path):
    own = write_jsonl(tmp_path / "eval.jsonl", [chat("question 1", "reply 1", "thanks", "bye"), chat("new", "reply")])
    rows = [chat(f"question {number}", f"reply {number}") for number in range(5)]
    assert asked(split(tmp_path, rows, tokenizer, eval_names=[str(own)]).heldout) == {("new",)}


def test_nothing_is_held_out_where_the_start_has_seen_everything(tokenizer, tmp_path, capsys):
    rows = [chat(f"question {number}", f"reply {number}") for number in range(20)]
    split(tmp_path / "first", rows, tokenizer, 0)
    assert not split(tmp_path / "second", rows, tokenizer, start=tmp_path / "first").heldout
    assert "the earlier run trained on the other questions" in capsys.readouterr().err


def test_trained_questions_are_left_out_of_eval_data(tokenizer, tmp_path):
    own = write_jsonl(tmp_path / "eval.jsonl", [chat("question 1", "another reply"), chat("new", "reply")])
    rows = [chat(f"question {number}", f"reply {number}") for number in range(5)]
    assert asked(split(tmp_path, rows, tokenizer, eval_names=[str(own)]).heldout) == {("new",)}


def test_labels_are_counted_in_chosen_answers_and_inherited_unless_the_answers_are_of_another_kind(tokenizer, tmp_path):
    def labels_of(name, rows, start=None):
        return split(tmp_path / name, rows, tokenizer, 0, PREFERENCES, start).describe_training_rows()["labels"]

    pairs = [{"prompt": f"q{n}", "chosen": ["card", "fee"][n % 2], "rejected": "pin"} for n in range(8)]
    assert labels_of("first", pairs) == {"card": 4, "fee": 4}
    assert labels_of("few", pairs[:1], tmp_path / "first") == {"card": 5, "fee": 4}
    assert labels_of("prose", [pairs[0] | {"chosen": "Your card is on its way."}], tmp_path / "first") == {}
