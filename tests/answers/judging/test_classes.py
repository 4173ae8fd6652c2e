"""Labels and JSON: telling the task, and its scores against scikit-learn's."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import metrics as sklearn

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.classes import Classified
from ascend_recipes.answers.judging.metrics import metrics
from ascend_recipes.answers.judging.ranking import Ranking
from ascend_recipes.answers.judging.scores import Results, Scores
from ascend_recipes.answers.judging.task import Task
from ascend_recipes.data.samples.label_doubts import near_twins
from tests.helpers import support

comparing = support.tool_module("_evaluating.comparing")


def scored(expected, predicted):
    questions = [SimpleNamespace(row=row, expected=Answer(text)) for row, text in enumerate(expected)]
    keys, task = np.arange(len(expected)), Task.of(expected, {})
    eval_set = SimpleNamespace(keys=keys, questions=questions, task=task, answer_tokens=None)
    return Scores(eval_set, Results(answers=[Answer(text) for text in predicted]))


def labelled(seed, classes, rows, right=0.7):
    """One class is never answered, and some answers are no label."""
    rng, labels = random.Random(seed), [f"类 {number}" for number in range(classes)]
    expected = rng.choices(labels, range(1, classes + 1), k=rows)
    wrong = [*labels[1:], "I think so"]
    return expected, [one if one != labels[0] and rng.random() < right else rng.choice(wrong) for one in expected]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("classes", "rows"), [(3, 30), (60, 400)])
def test_the_scores_of_classes_are_scikit_learns(seed, classes, rows):
    expected, predicted = labelled(seed, classes, rows)
    scores = scored(expected, predicted)
    labels, by_class = scores.classified.labels, scores.details()["classes"]
    how = {"labels": labels, "zero_division": 0}
    assert scores.means["accuracy"] == pytest.approx(sklearn.accuracy_score(expected, predicted))
    assert scores.means["macro_f1"] == pytest.approx(sklearn.f1_score(expected, predicted, average="macro", **how))
    ours = [[by_class[label][name] for label in labels] for name in ("precision", "recall", "f1", "rows")]
    np.testing.assert_allclose(ours, sklearn.precision_recall_fscore_support(expected, predicted, **how))
    known = [text if text in labels else "other" for text in predicted]
    matrix = sklearn.confusion_matrix(expected, known, labels=[*labels, "other"])
    assert scores.classified.confusion().tolist() == matrix[:-1].tolist()


def test_a_resample_weighs_its_rows_as_scikit_learn_does_and_a_class_without_rows_is_left_out():
    expected, predicted = labelled(0, 4, 50)
    weights, labels = np.random.default_rng(0).integers(1, 4, 50), sorted(set(expected))
    wanted = sklearn.f1_score(expected, predicted, labels=labels, average="macro", sample_weight=weights)
    assert Classified(["only trained", *labels], expected, predicted).macro_f1(weights) == pytest.approx(wanted)


def test_the_intervals_of_labels():
    expected, predicted = labelled(0, 3, 200)
    weak, perfect = scored(expected, predicted), scored(expected, expected)
    assert comparing.intervals(perfect)["accuracy"] == pytest.approx([200 / (200 + 1.96**2), 1], abs=1e-4)
    low, high = comparing.intervals(weak)["macro_f1"]
    assert 0.02 < weak.means["macro_f1"] - low < 0.1
    assert 0.02 < high - weak.means["macro_f1"] < 0.1
    pairs = ((weak, perfect), (perfect, weak), (weak, weak))
    assert [comparing.compare(*pair)["macro_f1"]["verdict"] for pair in pairs] == ["better", "worse", "no change"]


def test_a_share_whose_rows_all_agree_still_has_a_width():
    expected, low = ["a", "b"] * 8, 16 / (16 + 1.96**2)
    right, wrong = scored(expected, expected), scored(expected, expected[::-1])
    assert comparing.intervals(right)["macro_f1"] == pytest.approx([low, 1], abs=1e-4)
    assert comparing.intervals(wrong)["macro_f1"] == pytest.approx([0, 1 - low], abs=1e-4)
    for name in ("accuracy", "macro_f1"):
        gain, same = comparing.compare(wrong, right)[name], comparing.compare(right, right)[name]
        assert (gain["interval"], gain["verdict"]) == (pytest.approx([2 * low - 1, 1], abs=1e-4), "better")
        assert (same["interval"], same["verdict"]) == (pytest.approx([low - 1, 1 - low], abs=1e-4), "no change")

    right.ranking = Ranking(np.tile([1, 0], (16, 1)), np.ones((16, 2)))
    right.tallies["reward"] = np.ones((2, 16))
    found = comparing.intervals(right)
    assert found["preference_accuracy"] == found["reward"] == pytest.approx([low, 1], abs=1e-4)
    right.tallies["reward"][0] = 7
    assert comparing.intervals(right)["reward"] is None
    is_good = np.arange(116) < 100  # rated answers tell no more than the 16 with the rarer rating
    tokens = np.stack([is_good, ~is_good], axis=1).astype(int)
    rated = Ranking(tokens * [1, -1], tokens)
    assert comparing.interval_of_ranking(rated, np.arange(116)) == pytest.approx([low, 1], abs=1e-4)


@pytest.mark.parametrize(
    ("expected", "trained", "kind"),
    [
        (["Billing", "物流", "Billing", "物流", "Other"] * 2, {}, "labels"),
        (["a", "b", "c"], {"a": 9, "b": 9, "c": 9}, "labels"),  # too few to tell by themselves
        (["a", "b", "c"], {}, "text"),
        ([str(number % 70) for number in range(100)], {}, "text"),  # the results of sums
        (["Yes.\nBecause", "No.\nBecause"] * 5, {}, "text"),
        (['{"team": "a"}', '{"team": "b"}'] * 5, {}, "json"),
        ([], {}, "text"),
    ],
)
def test_the_task_is_told_from_the_answers(expected, trained, kind):
    assert Task.of(expected, trained).kind == kind


@pytest.mark.parametrize(
    ("answer", "valid", "fields", "whole"),
    [
        ('{"to": {"city": "北京"}, "paid": true, "count": 2.0}', 1, 1, 1),
        ('{"count": 2, "paid": 1, "to": {"city": "北京"}}', 1, 2 / 3, 0),
        ('{"count": 2, "paid": true, "to": {"city": "北京"}, "more": 1}', 1, 1, 0),
        ('{"count": "2"}', 1, 0, 0),
        ('{"count": NaN}', 0, 0, 0),
        ('Sure! {"count": 2}', 0, 0, 0),
    ],
)
def test_a_json_answer_is_marked_field_by_field(answer, valid, fields, whole):
    given = metrics(Answer(answer), Answer('{"count": 2, "paid": true, "to": {"city": "北京"}}'))
    assert [given[name] for name in ("valid_json", "field_accuracy", "all_fields")] == [valid, fields, whole]


def test_a_field_is_judged_on_the_rows_that_have_it():
    expected, predicted = [{"a": 1, "b": None}, {"a": 2}, {"a": 3, "b": 1}], [{"a": 1}, {"a": 2}, {"a": 0, "b": 1}]
    scores = scored(*([json.dumps(value) for value in values] for values in (expected, predicted)))
    assert scores.details() == {"classes": None, "fields": {"a": 2 / 3, "b": 1 / 2}}


@pytest.mark.parametrize(
    ("first", "second", "are_twins"),
    [
        ("Billing", "billing", True),
        ("card_arrival", "Card arrival", True),
        ("Shipping", "Shiping", True),
        ("退款。", "退款", True),
        ("ＶＩＰ", "VIP", True),
        ("退款", "退货", False),
        ("Team 11", "Team 12", False),
        ("1", "-1", False),
        ("relevant", "irrelevant", False),
    ],
)
def test_near_twins(first, second, are_twins):
    assert near_twins([first, second]) == [(first, second)] * are_twins
