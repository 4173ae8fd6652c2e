"""Scoring a model's answers with the rewards of a run. The user's functions are called as TRL calls them.

An answer only ever reaches a function as text and as token ids. Nothing here executes it.
"""

import asyncio
import functools
import inspect
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerState

from common.base.console import UserError, count, say, some
from common.generation.answers import Answer
from common.generation.decoding import Completion
from common.generation.local import read_completion
from common.judging import reward_functions
from common.judging.prompts import Prompt, expected_in
from common.judging.reward_functions import RewardFunction
from common.readers.prompts import COLUMNS
from common.tokenized.data import Samples
from common.tokenized.tokens import stop_ids

_ROWS_SURVEYED = 1_000  # to tell to how many a named score applies
_ROWS_TRIED = 2  # by the user's functions, each with two answers
_MADE_UP_ANSWER = "This answer only tries the reward function: 1 + 1 = 2"
_NOT_PASSED = ("prompt", "completion", "completion_ids")  # columns that TRL keeps from a function


class RewardFailed(UserError):
    """A reward function has raised, or has returned what is no reward."""


@dataclass
class Rewarded:
    """What the rewards made of one answer."""

    text: str
    by_function: dict[str, float | None] = field(default_factory=dict)  # None where a function does not apply
    total: float | None = None  # their weighted sum, or None if none applies
    extra: dict[str, Any] = field(default_factory=dict)  # from `log_extra`
    metrics: dict[str, float] = field(default_factory=dict)  # from `log_metric`, in the call that scored it


class Rewards:
    """A run's reward functions, which are tried on some of `samples` at once. With none, the answers choose a score."""

    def __init__(
        self,
        functions: list[RewardFunction],
        samples: Samples,
        tokenizer: PreTrainedTokenizerBase,
        heldout: Samples | None = None,
    ) -> None:
        surveyed = [expected_in(json.loads(record)) for record in _spread(samples, _ROWS_SURVEYED).records()]
        self.functions, self._tokenizer = functions or [reward_functions.told_by(surveyed)], tokenizer
        self._stops, self._columns, self._takes_text = stop_ids(tokenizer), dict[str, None](), dict[str, bool]()
        own = [one for one in self.functions if one.function]
        for part in (samples, heldout) if own else ():
            for record in part.records() if part else ():
                self._columns |= dict.fromkeys(name for name in json.loads(record)[COLUMNS] if name not in _NOT_PASSED)
        for one in self.functions:
            if one.function:
                self._try(one, [Prompt.of(sample) for sample in _spread(samples, _ROWS_TRIED)])
            else:
                _require_it_to_apply(one.name, surveyed)
        terms = [one.name if one.weight == 1 else f"{one.weight:g} x {one.name}" for one in self.functions]
        say(f"Reward: {' + '.join(terms)}{'' if functions else ', as the answers suggest (--reward)'}.")

    def flags(self) -> dict[str, Any]:
        """Return the flags that name these rewards."""
        functions = self.functions
        return {"reward": [one.flag for one in functions], "reward_weights": [one.weight for one in functions]}

    def identity(self) -> dict[str, Any]:
        """Return what a resumed run must keep. A function's code is not part of it, so that it can be mended."""
        return {"reward": {one.name: one.weight for one in self.functions}}

    def score(
        self, prompts: list[Prompt], answers: list[list[int]], state: TrainerState | None = None
    ) -> list[Rewarded]:
        """Return the rewards of each answer, given as its sampled ids, to the prompt at the same index."""
        results = [Rewarded(self._tokenizer.decode(ids, skip_special_tokens=True)) for ids in answers]
        for one in self.functions if prompts else ():
            if one.function:
                values = self._call_or_name_the_row(one, prompts, answers, results, state or TrainerState())
            else:
                pairs = zip(prompts, answers, strict=True)
                values = [reward_functions.score(one.name, self._read(p, ids), p.expected) for p, ids in pairs]
            for result, value in zip(results, values, strict=True):
                result.by_function[one.name] = value
                if value is not None:
                    result.total = (result.total or 0.0) + one.weight * value
        return results

    def ids_of(self, answer: Answer) -> list[int]:
        """Return an answer's token ids. Those of a server's answer are rebuilt from its parts."""
        if answer.ids:
            return answer.ids
        reasoning = f"<think>\n{answer.reasoning}\n</think>\n\n" if answer.reasoning else ""
        calls = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in answer.calls]
        text = reasoning + "\n".join(filter(None, [answer.text, *calls]))
        return self._tokenizer.encode(text, add_special_tokens=False) + (self._stops[:1] if answer.stopped else [])

    def _read(self, prompt: Prompt, ids: list[int]) -> Answer:
        stopped = bool(ids) and ids[-1] in self._stops
        written = Completion(ids[:-1] if stopped else ids, stopped=stopped)
        return read_completion(self._tokenizer, prompt.request, written)

    def _try(self, one: RewardFunction, prompts: list[Prompt]) -> None:
        """Call a function on made-up answers, and so find whether it takes texts or lists of messages.

        TRL gives it texts where the `prompt` column holds text. That form is tried first, and otherwise the other.
        """
        made_up = Answer(_MADE_UP_ANSWER)
        answers = [self.ids_of(answer) for prompt in prompts for answer in (prompt.expected or made_up, made_up)]
        asked = [prompt for prompt in prompts for _ in range(2)]
        results = [Rewarded(self._tokenizer.decode(ids, skip_special_tokens=True)) for ids in answers]
        takes_text, failures = isinstance(prompts[0].columns.get("prompt"), str), []
        for self._takes_text[one.name] in (takes_text, not takes_text):
            try:
                self._call_or_name_the_row(one, asked, answers, results, TrainerState(max_steps=1))
            except RewardFailed as failure:
                failures.append(f"Given {self._form(one)}: {failure}")
                continue
            say(f"{one.name} gets {self._form(one)}, and the columns {some(self._columns, 20) or '(none)'}.")
            return
        tried = dict.fromkeys(failure.partition(": ")[2] for failure in failures)
        said = "\n".join(failures if len(tried) > 1 else tried)
        raise RewardFailed(f"{said}\nThat was a trial on made-up answers. The columns are: {some(self._columns, 20)}.")

    def _form(self, one: RewardFunction) -> str:
        return "each answer as a text" if self._takes_text[one.name] else "each answer as a list of one message"

    def _call_or_name_the_row(
        self,
        one: RewardFunction,
        prompts: list[Prompt],
        answers: list[list[int]],
        results: list[Rewarded],
        state: TrainerState,
    ) -> list[float | None]:
        """Return a function's values. If it raises, it gets the answers one by one, to find the row."""
        try:
            returned = self._call(one, prompts, answers, results, state)
        except (Exception, SystemExit) as error:
            where = f"the rows {some(dict.fromkeys(prompt.place for prompt in prompts))}"
            for prompt, ids, result in zip(prompts, answers, results, strict=True):
                try:
                    self._call(one, [prompt], [ids], [result], state)
                except type(error):
                    where = _name(prompt, result)
                    break
                except Exception:  # it may need whole groups
                    break
            raise RewardFailed(
                f"The reward {one.name} raised {reward_functions.describe(error, one.file)}, on {where}. Mend the "
                "function: it may return None for an answer that it can't judge."
            ) from None
        return _checked(one.name, returned, prompts, results)

    def _call(
        self,
        one: RewardFunction,
        prompts: list[Prompt],
        answers: list[list[int]],
        results: list[Rewarded],
        state: TrainerState,
    ) -> Any:
        metrics = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for result, value in zip(results, values, strict=True):
                result.extra[column] = value

        keywords: dict[str, Any] = {"expected": [prompt.expected and str(prompt.expected) for prompt in prompts]}
        keywords |= {name: [prompt.columns.get(name) for prompt in prompts] for name in self._columns}
        if self._takes_text[one.name]:
            keywords["prompts"] = [prompt.messages[-1]["content"] for prompt in prompts]
            keywords["completions"] = [result.text for result in results]
        else:
            keywords["prompts"] = [prompt.messages for prompt in prompts]
            keywords["completions"] = [[{"role": "assistant", "content": result.text}] for result in results]
        keywords["completion_ids"] = [list(ids) for ids in answers]  # copies, since the originals are trained on
        keywords |= {"trainer_state": state, "log_extra": log_extra}
        keywords["log_metric"] = lambda name, value: metrics[name].append(float(value))
        returned = _call_with_what_it_takes(one.function, keywords)
        if inspect.isawaitable(returned):
            returned = self._event_loop.run_until_complete(returned)
        for result in results:
            result.metrics |= {name: sum(values) / len(values) for name, values in metrics.items()}
        return list(returned) if inspect.isgenerator(returned) else returned

    @functools.cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a function's client may be bound to the loop of its first call."""
        return asyncio.new_event_loop()


def _spread(samples: Samples, most: int) -> Samples:
    """Return up to `most` samples, from the first to the last."""
    return Samples(samples.source, samples.lines[np.unique(np.linspace(0, len(samples) - 1, most, dtype=int))])


def _require_it_to_apply(name: str, expected: list[Answer | None]) -> None:
    missed = sum(reward_functions.score(name, one or Answer(""), one) is None for one in expected)
    if missed == len(expected):
        cause = "no row's expected answer is of that kind"
        if not any(expected):
            cause = "the rows have no expected answers. If a column holds them, pass --columns response=NAME"
        raise UserError(f"--reward {name} can't score anything: {cause}. {reward_functions.HOW_TO_NAME}")
    if missed:
        say(f"The reward {name} does not apply to {missed / len(expected):.1%} of the rows, by their expected answers.")


def _call_with_what_it_takes(function: Any, keywords: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(**keywords)
    return function(**{name: value for name, value in keywords.items() if name in parameters})


def _checked(name: str, returned: Any, prompts: list[Prompt], results: list[Rewarded]) -> list[float | None]:
    """Return what a function returned as floats. Refuse all but one finite number, or None, for each answer."""
    returned = returned.tolist() if hasattr(returned, "tolist") else returned  # an array or a tensor
    if not isinstance(returned, list | tuple) or len(returned) != len(prompts):
        what = count(len(returned), "value") if isinstance(returned, list | tuple) else repr(returned)[:60]
        raise RewardFailed(
            f"The reward {name} returned {what} for {count(len(prompts), 'answer')}, of the rows "
            f"{some(dict.fromkeys(prompt.place for prompt in prompts))}. Return a list with a number for each answer."
        )
    for value, prompt, result in zip(returned, prompts, results, strict=True):
        if value is not None and not _is_a_finite_number(value):
            raise RewardFailed(
                f"The reward {name} returned {repr(value)[:60]} for {_name(prompt, result)}. Return a finite number, "
                "or None for an answer that it can't judge."
            )
    return [None if value is None else float(value) for value in returned]


def _is_a_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _name(prompt: Prompt, result: Rewarded) -> str:
    return f"the row {prompt.place} with the answer {result.text[:200]!r}"
