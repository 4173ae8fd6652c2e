"""verl's reward functions, called with the keywords of its naive and its batch reward manager."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from ascend_recipes.answers.judging.other_trainers.calling import call_with_what_it_takes
from ascend_recipes.data.schemas.shapes.cells import ground_truth_in
from ascend_recipes.data.schemas.shapes.values import structure_in

_LogExtra = Callable[[str, list[Any]], None]


def has_its_signature(function: Callable[..., Any]) -> bool:
    """Whether a function was written for verl, as its parameters show."""
    return bool(inspect.signature(function).parameters.keys() & {"solution_str", "solution_strs"})


def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that takes each answer as a list of one message, and calls `function` as verl does."""

    def reward(completions: list[Any], log_extra: _LogExtra, **columns: Any) -> Any:
        calls = [_keywords(answer[0]["content"], index, columns) for index, answer in enumerate(completions)]
        if "solution_strs" in inspect.signature(function).parameters:
            batch = {f"{name}s": [call[name] for call in calls] for name in calls[0]}
            return _scores(list(call_with_what_it_takes(function, batch)), log_extra)
        returned = [call_with_what_it_takes(function, call) for call in calls]
        return _awaited(returned, log_extra) if inspect.isawaitable(returned[0]) else _scores(returned, log_extra)

    return reward


def _keywords(answer: str, index: int, columns: dict[str, Any]) -> dict[str, Any]:
    """Return what verl passes for one answer. A file of another shape gives its expected answer as the truth."""

    def cell(name: str) -> Any:
        return columns[name][index] if name in columns else None

    truths = (ground_truth_in(cell("reward_model")), cell("expected"), cell("ground_truth"))
    return {
        "data_source": cell("data_source"),
        "solution_str": answer,
        "ground_truth": next((truth for truth in truths if truth is not None), None),
        "extra_info": structure_in(cell("extra_info")) or {},
    }


async def _awaited(pending: list[Any], log_extra: _LogExtra) -> list[Any]:
    return _scores(await asyncio.gather(*pending), log_extra)


def _scores(returned: list[Any], log_extra: _LogExtra) -> list[Any]:
    """Return the score of each result, which is a number or a dict. A dict's other values are logged."""
    dicts = [result if isinstance(result, dict) else {"score": result} for result in returned]
    for key in dict.fromkeys(key for one in dicts for key in one if key != "score"):
        log_extra(key, [one.get(key) for one in dicts])
    return [one.get("score", one) for one in dicts]  # one with no score is then reported as it is
