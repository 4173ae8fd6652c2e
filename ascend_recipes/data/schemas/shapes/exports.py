"""Rows that keep their questions and answers in a list inside them, as plain rows."""

from collections.abc import Collection
from typing import Any

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.shapes.messages import is_message
from ascend_recipes.data.schemas.shapes.values import NOT_PREFERRED, is_empty, structure_in


def plain_rows(row: dict[str, Any], paths: Collection[str]) -> list[dict[str, Any]]:
    """Return the plain rows that a row holds: as a rule, itself. A list that one of the `paths` reaches into stays."""
    reached = {path.partition(".")[0] for path in paths}
    if _has_instances(row) and "instances" not in reached:
        shared = {name: value for name, value in row.items() if name != "instances"}
        return [shared | instance for instance in row["instances"]]
    if _is_of_label_studio(row) and "annotations" not in reached:
        return [_of_label_studio(row, keeps_names="data" in reached)]
    return [row]


def one_rejected_each(row: dict[str, Any], chosen: str | None, rejected: str) -> list[dict[str, Any]]:
    """Return a row for each of several rejected answers, unless the chosen one has several messages too."""
    answers = structure_in(row[rejected]) if "role" in str(row[rejected]) else row[rejected]
    if not _are_several_answers(answers) or (chosen and _are_several_answers(structure_in(row[chosen]))):
        return [row]
    return [row | {rejected: answer} for answer in answers]


def _are_several_answers(value: Any) -> bool:
    if not isinstance(value, list) or len(value) < 2:
        return False
    if all(isinstance(item, str) for item in value):
        return True
    return all(is_message(item) and item.get("role") == "assistant" and not item.get("tool_calls") for item in value)


def _has_instances(row: dict[str, Any]) -> bool:
    instances = row.get("instances")
    is_a_list = "instruction" in row and isinstance(instances, list) and bool(instances)
    return is_a_list and all(isinstance(one, dict) and "output" in one for one in row["instances"])


def _is_of_label_studio(row: dict[str, Any]) -> bool:
    if not (isinstance(row.get("data"), dict) and isinstance(annotations := row.get("annotations"), list)):
        return False
    return all(isinstance(one, dict) and isinstance(one.get("result"), list) for one in annotations)


def _of_label_studio(row: dict[str, Any], keeps_names: bool) -> dict[str, Any]:
    """Return a task with a column for each field of its data, and for each control that was filled in."""
    annotations = [_controls(one["result"]) for one in row["annotations"] if not one.get("was_cancelled")]
    if not annotations:
        raise BadRow(NOT_PREFERRED, "the task has no annotation in Label Studio")
    if any(one != annotations[0] for one in annotations):
        raise BadRow("the task's annotations in Label Studio differ; keep one")
    data, controls = row["data"], annotations[0]
    if len(data) == 1 and len(controls) <= 1 and not keeps_names:  # with no control, nothing was found to mark
        return {"id": row.get("id"), "question": next(iter(data.values())), "answer": next(iter(controls.values()), [])}
    if not controls:
        raise BadRow("the task's annotation in Label Studio is empty")
    return {"id": row.get("id"), **({"data": data} if keeps_names else data), **controls}


def _controls(results: list[Any]) -> dict[str, Any]:
    """Return the value of each control by its name. The spans of one that marks the text make a list."""
    controls: dict[str, Any] = {}
    for result in results:
        if not (isinstance(result, dict) and isinstance(value := result.get("value"), dict)):
            raise BadRow("a result in Label Studio has no value, as a relation has none; export it without those")
        name = "winner" if result.get("type") == "pairwise" else str(result.get("from_name"))
        if len(value) == 1:  # such as {"choices": ["Billing"]} or {"selected": "left"}
            controls[name] = next(iter(value.values()))
        elif not is_empty(value):
            controls[name] = [*controls.get(name, []), value]
    return controls
