"""Scoring a model's answers with the rewards of a run. The user's functions are called as TRL calls them.

An answer only ever reaches a function as text and as token ids. Nothing here executes it.
"""

import asyncio
import functools
import inspect
import json
import math
import re
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerState

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.generation.decoding import Completion
from ascend_recipes.answers.generation.local import read_completion
from ascend_recipes.answers.judging import reward_code, reward_functions
from ascend_recipes.answers.judging.other_trainers.calling import call_with_what_it_takes
from ascend_recipes.answers.judging.reward_functions import RewardFunction
from ascend_recipes.answers.judging.reward_prompts import Prompt, expected_in
from ascend_recipes.base import score_names
from ascend_recipes.base.console import UserError, count, say, some
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.data.schemas.answer_text import with_calls_written_out
from ascend_recipes.data.schemas.prompt_rows import COLUMNS

_ROWS_SURVEYED = 1_000  # to tell to how many a named score applies
_ROWS_TRIED = 2  # by the user's functions, each with two answers
_GOOD, _BAD = Answer("This answer only tries the reward function.\n#### 2"), Answer("No idea")
_FORMS = {True: "each answer as a text", False: "each answer as a list of one message"}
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


@dataclass(frozen=True)
class _Batch:
    """The answers of one call, each with the prompt and the result at the same index."""

    prompts: list[Prompt]
    answers: list[list[int]]
    results: list[Rewarded]
    state: TrainerState

    def only(self, index: int) -> "_Batch":
        return _Batch([self.prompts[index]], [self.answers[index]], [self.results[index]], self.state)

    def name_one(self, index: int) -> str:
        return f"the row {self.prompts[index].place} with the answer {self.results[index].text[:200]!r}"

    def name_all(self) -> str:
        return f"the rows {some(dict.fromkeys(prompt.place for prompt in self.prompts))}"


class Rewards:
    """A run's reward functions, which are tried at once on the first of `parts`. With none, its answers choose a score.

    `state` is what functions get as `trainer_state` outside training. `calls` is an earlier run's `describe_calls`.
    """

    def __init__(
        self,
        functions: list[RewardFunction],
        parts: list[Samples],
        tokenizer: PreTrainedTokenizerBase,
        state: TrainerState | None = None,
        calls: dict[str, Any] | None = None,
    ) -> None:
        surveyed = [expected_in(json.loads(record)) for record in _spread(parts[0], _ROWS_SURVEYED).records()]
        self.functions, self._tokenizer = functions or [reward_functions.default_reward(surveyed)], tokenizer
        self._stops, self._state = stop_ids(tokenizer), state or TrainerState(max_steps=1)
        self.running = ""  # the name of the user's function that is being called
        self._takes_text: dict[str, bool] = dict(calls["takes_text"]) if calls else {}
        self._columns: dict[str, None] = dict.fromkeys(calls["columns"]) if calls else {}
        own = [one for one in self.functions if one.function]
        self.code = {one.flag: reward_code.hashes_of(one.file) for one in own if one.file}
        for record in (record for part in parts if own for record in part.records()):
            self._columns |= dict.fromkeys(name for name in json.loads(record)[COLUMNS] if name not in _NOT_PASSED)
        for one in own:
            self._try(one, [Prompt.of(sample) for sample in _spread(parts[0], _ROWS_TRIED)])
        _check_the_scores([one.name for one in self.functions if not one.function], surveyed, are_all=not own)
        terms = [one.name if one.weight == 1 else f"{one.weight:g} x {one.name}" for one in self.functions]
        say(f"Reward: {' + '.join(terms)}{'' if functions else ', as the answers suggest (--reward)'}.")

    def describe_calls(self) -> dict[str, Any]:
        """Return how the user's functions are called, so that an evaluation can call them alike, and their versions."""
        return {"takes_text": self._takes_text, "columns": list(self._columns), "code": self.code_versions()}

    def code_versions(self) -> dict[str, int | str]:
        """Return each reward's version, by its name: that of a named score, or a hash of the user's code."""
        return {
            one.name: reward_code.version_of(self.code[one.flag]) if one.file else score_names.version_of(one.name)
            for one in self.functions
        }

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
        batch = self._batch(prompts, answers, state)
        for one in self.functions if prompts else ():
            if one.function:
                self.running = one.name
                values = self._call_or_name_the_row(one, batch)
                self.running = ""
            else:
                pairs = zip(prompts, answers, strict=True)
                values = [reward_functions.score(one.name, self._read(p, ids), p.expected) for p, ids in pairs]
            for result, value in zip(batch.results, values, strict=True):
                result.by_function[one.name] = value
                if value is not None:
                    result.total = (result.total or 0.0) + one.weight * value
        return batch.results

    def _batch(self, prompts: list[Prompt], answers: list[list[int]], state: TrainerState | None = None) -> _Batch:
        results = [Rewarded(self._tokenizer.decode(ids, skip_special_tokens=True)) for ids in answers]
        return _Batch(prompts, answers, results, state or self._state)

    def ids_of(self, answer: Answer) -> list[int]:
        """Return an answer's token ids. Those of a server's answer are rebuilt from its parts."""
        if answer.ids:
            return answer.ids
        reasoning = f"<think>\n{answer.reasoning}\n</think>\n\n" if answer.reasoning else ""
        text = reasoning + with_calls_written_out(answer.text, answer.calls)
        return self._tokenizer.encode(text, add_special_tokens=False) + (self._stops[:1] if answer.stopped else [])

    def _read(self, prompt: Prompt, ids: list[int]) -> Answer:
        stopped = bool(ids) and ids[-1] in self._stops
        written = Completion(ids[:-1] if stopped else ids, stopped=stopped)
        return read_completion(self._tokenizer, prompt.request, written)

    def _try(self, one: RewardFunction, prompts: list[Prompt]) -> None:
        """Call a function on made-up answers, and so find whether it takes texts or lists of messages.

        With a `prompt` column, TRL's choice comes first: texts, if that column holds text. Other files have no such
        rule, so there a form in which the function tells the answers apart is better than one in which it merely runs.
        """
        asked = [prompt for prompt in prompts for _ in range(2)]
        answers = [self.ids_of(answer) for prompt in prompts for answer in (prompt.expected or _GOOD, _BAD)]
        has_a_rule = one.name in self._takes_text or "prompt" in prompts[0].columns
        first = self._takes_text.get(one.name, isinstance(prompts[0].columns.get("prompt"), str))
        tells_apart, failures = dict[bool, bool](), dict[str, bool]()
        for takes_text in (False,) if one.written_for else (first, not first):
            self._takes_text[one.name] = takes_text
            try:
                values = self._call_or_name_the_row(one, self._batch(asked, answers))
            except RewardFailed as failure:
                failures.setdefault(str(failure), takes_text)
                continue
            tells_apart[takes_text] = len(set(values)) > 1
            if has_a_rule or tells_apart[takes_text]:
                break
        columns = some(self._columns, 20) or "(none)"
        if not tells_apart:
            # The form that the function was not written for fails with one of these errors, which would only mislead.
            telling = [one for one in failures if not re.search("raised (TypeError|AttributeError)", one)]
            lines = [f"{failure} It got {_form(one, failures[failure])}." for failure in telling or failures]
            raise RewardFailed("\n".join([f"In a trial on made-up answers, with the columns {columns}:", *lines]))
        self._takes_text[one.name] = max(tells_apart, key=tells_apart.__getitem__)
        say(f"{one.name} gets {_form(one, self._takes_text[one.name])}, and the columns {columns}.")

    def _call_or_name_the_row(self, one: RewardFunction, batch: _Batch) -> list[float | None]:
        """Return a function's values. If it raises, it gets the answers one by one, to find the row."""
        try:
            returned = self._call(one, batch)
        except (Exception, SystemExit) as error:
            where = batch.name_all()
            for index in range(len(batch.answers)):
                try:
                    self._call(one, batch.only(index))
                except type(error):
                    where = batch.name_one(index)
                    break
                except Exception:  # it may need whole groups
                    break
            raise RewardFailed(
                f"The reward {one.name} raised {reward_functions.describe(error, one.file)}, on {where}. Mend the "
                "function."
            ) from None
        return _checked(one.name, returned, batch)

    def _call(self, one: RewardFunction, batch: _Batch) -> Any:
        """Call the function with copies of everything, since it may change what it gets."""
        prompts, results = batch.prompts, batch.results
        metrics = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for result, value in zip(results, values, strict=True):
                result.extra[column] = value

        keywords: dict[str, Any] = {"expected": [prompt.expected and str(prompt.expected) for prompt in prompts]}
        keywords |= {name: [deepcopy(prompt.columns.get(name)) for prompt in prompts] for name in self._columns}
        if self._takes_text[one.name]:
            keywords["prompts"] = [prompt.messages[-1]["content"] for prompt in prompts]
            keywords["completions"] = [result.text for result in results]
        else:
            keywords["prompts"] = [deepcopy(prompt.messages) for prompt in prompts]
            keywords["completions"] = [[{"role": "assistant", "content": result.text}] for result in results]
        keywords["completion_ids"] = [list(ids) for ids in batch.answers]
        keywords |= {"trainer_state": batch.state, "log_extra": log_extra}
        keywords["log_metric"] = lambda name, value: metrics[name].append(float(value))
        returned = call_with_what_it_takes(one.function, keywords)
        if inspect.isawaitable(returned):
            returned = self._event_loop.run_until_complete(returned)
        for result in results:
            result.metrics |= {name: sum(values) / len(values) for name, values in metrics.items()}
        return list(returned) if inspect.isgenerator(returned) else returned

    @functools.cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a function's client may be bound to the loop of its first call."""
        return asyncio.new_event_loop()


def _form(one: RewardFunction, takes_text: bool) -> str:
    """Describe what a function is called with, for a message."""
    return f"what {one.written_for} passes" if one.written_for else _FORMS[takes_text]


def _spread(samples: Samples, most: int) -> Samples:
    """Return up to `most` samples, from the first to the last."""
    return Samples(samples.source, samples.lines[np.unique(np.linspace(0, len(samples) - 1, most, dtype=int))])


def _check_the_scores(names: list[str], expected: list[Answer | None], are_all: bool) -> None:
    """Say to how many rows each named score does not apply. If they `are_all` the rewards, one must apply to some."""
    missed = {name: reward_functions.share_not_scored(name, expected) for name in names}
    if are_all and min(missed.values()) == 1:
        cause = "no row's expected answer is of that kind"
        if not any(expected):
            cause = "the rows have no expected answers. If a column holds them, pass --columns response=NAME"
        raise UserError(f"--reward {some(names)} can't score anything: {cause}. {reward_functions.HOW_TO_NAME}")
    for name, share in missed.items():
        if share:
            say(f"The reward {name} does not apply to {share:.1%} of the rows, by their expected answers.")


def _checked(name: str, returned: Any, batch: _Batch) -> list[float | None]:
    """Return what a function returned as floats. Refuse all but one finite number, or None, for each answer."""
    returned = returned.tolist() if hasattr(returned, "tolist") else returned  # an array or a tensor
    if not isinstance(returned, list | tuple) or len(returned) != len(batch.answers):
        what = count(len(returned), "value") if isinstance(returned, list | tuple) else repr(returned)[:60]
        raise RewardFailed(
            f"The reward {name} returned {what} for {count(len(batch.answers), 'answer')}, of {batch.name_all()}. "
            "Return a list with a number for each answer."
        )
    for index, value in enumerate(returned):
        if value is not None and not _is_a_finite_number(value):
            raise RewardFailed(
                f"The reward {name} returned {repr(value)[:60]} for {batch.name_one(index)}. Return a finite number, "
                "or None for an answer that it can't judge."
            )
    return [None if value is None else float(value) for value in returned]


def _is_a_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
