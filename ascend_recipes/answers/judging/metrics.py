"""One answer's value on each score."""

import re
from typing import Any

from sacrebleu.metrics import CHRF

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging import final_number
from ascend_recipes.answers.judging.task import LABELS, Task, fields_of
from ascend_recipes.data.answer_sets.json_schema import parse_json

_RIGHT_OR_WRONG = ("accuracy", "all_fields", "tool_arguments", "final_number")  # the first that applies decides
_BROKEN_CALL = re.compile("<tool_call>|<｜tool▁call▁begin｜>")  # one that could be read is no longer in the text
_CHRF = CHRF()


def metrics(answer: Answer, expected: Answer, task: Task | None = None) -> dict[str, float]:
    """Return one answer's value on each metric that applies to the expected answer.

    Which metrics apply never depends on the answer, so that two models are compared on the same rows.
    """
    if expected.problem:  # there is none
        return {"stopped": float(answer.stopped)}
    given = {"exact_match": float(answer.says_the_same(expected)), "stopped": float(answer.stopped)}
    if expected.text:
        given["chrf"] = _CHRF.sentence_score(answer.text, [expected.text]).score
    if wanted_number := final_number.expected_in(expected.text):
        number = final_number.given_in(answer.text) if answer.stopped else None  # a cut answer has no result yet
        given["final_number"] = float(number is not None and number.equals(wanted_number))
    if expected.calls or task is None or task.has_tools:
        given["tool_name"] = float(_calls_the_right_tools(answer, expected))
    if expected.calls:
        given["tool_arguments"] = float(given["tool_name"] and _is_same(answer.calls, expected.calls))
    if task and task.kind == LABELS:
        given["accuracy"] = float(as_a_label(answer, expected) == expected.text)
    if (wanted := parse_json(expected.text)) is not None:
        parsed = parse_json(answer.text)
        given |= {"valid_json": float(parsed is not None), "all_fields": float(_is_same(parsed, wanted))}
        if verdicts := right_fields(answer, expected):
            given["field_accuracy"] = sum(verdicts.values()) / len(verdicts)
    return given


def as_a_label(answer: Answer, expected: Answer) -> str:
    """Return the label that an answer gives. With a tool call that is not expected, it is none of the labels."""
    return answer.text if expected.calls else str(answer)


def is_right(given: dict[str, float]) -> bool | None:
    """Return whether an answer with these metrics is right, or None for free text, where nothing tells."""
    if given.get("tool_name") == 0:
        return False
    return next((bool(given[name]) for name in _RIGHT_OR_WRONG if name in given), None)


def right_fields(answer: Answer, expected: Answer) -> dict[str, bool]:
    """Return whether the answer has the right value in each field of an expected JSON object."""
    given, wanted = (fields_of(parse_json(one.text)) for one in (answer, expected))
    return {name: name in given and _is_same(given[name], value) for name, value in wanted.items()}


def _calls_the_right_tools(answer: Answer, expected: Answer) -> bool:
    """Whether the answer calls the expected tools in their order, and no other. If there are none, it must speak."""
    if _BROKEN_CALL.search(answer.text) and not _BROKEN_CALL.search(expected.text):
        return False
    if expected.text and not (answer.text or answer.calls):
        return False
    return [call["name"] for call in answer.calls] == [call["name"] for call in expected.calls]


def _is_same(given: Any, wanted: Any) -> bool:
    """Compare JSON values. The order of keys does not count, and 1.0 is 1, but true is not."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_is_same(given[name], wanted[name]) for name in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_is_same, given, wanted))
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)
