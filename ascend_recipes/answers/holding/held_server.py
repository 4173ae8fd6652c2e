"""A server whose answers are held to a run's labels, or to its JSON schema.

Each row is first asked freely, as it was trained. Only a reply that the set does not allow is asked for again, with the
fields by which servers constrain an answer. A constrained reply has no confidence, since servers may rescale it.
"""

import contextlib
import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace

from ascend_recipes.answers.generation import chat_api
from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.chat_api import Fields
from ascend_recipes.answers.generation.endpoint import Endpoint
from ascend_recipes.data.answer_sets.answer_set import AnswerSet

_ROWS_FOR_A_TRY = 3  # if a constraint mends none of so many, the server ignores it
_TOKENS_FOR_QUOTES = 8


class HeldServer:
    """An `Answerer` that gives what the answer set allows, or else no answer. A reply that was cut stays cut."""

    def __init__(self, endpoint: Endpoint, answer_set: AnswerSet) -> None:
        self._endpoint, self._answer_set = endpoint, answer_set

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        waiting: dict[int, Request] = {}

        def remembered() -> Iterator[Request]:
            for request in requests:
                waiting[request.number] = request
                yield request

        for number, answer in self._endpoint.answer(remembered(), max_new_tokens):
            if self._needs_no_second_try(answer):
                del waiting[number]
                yield number, answer
        for constraint in self._constraints():
            if waiting and self._endpoint.takes(constraint):
                untried = list(waiting)
                if (yield from self._ask_again(untried[:_ROWS_FOR_A_TRY], waiting, constraint, max_new_tokens)):
                    yield from self._ask_again(untried[_ROWS_FOR_A_TRY:], waiting, constraint, max_new_tokens)
        what = "none of the run's labels" if self._answer_set.labels else "not in the run's JSON schema"
        for number in waiting:
            yield number, Answer.none(f"the server's answer is {what}, and it can't be held. --free_answers keeps it")

    def _needs_no_second_try(self, answer: Answer) -> bool:
        if answer.problem:
            return True
        if answer.stopped:
            return self._is_allowed(answer)
        return answer.is_cut_in_reasoning or (not self._answer_set.labels and answer.text.startswith(("{", "[")))

    def _is_allowed(self, answer: Answer) -> bool:
        return answer.stopped and not answer.calls and self._answer_set.allows(answer.text)

    def _constraints(self) -> list[Fields]:
        if schema := self._answer_set.schema:
            return [chat_api.response_format(schema)]
        labels = list(self._answer_set.labels)
        return [
            {"structured_outputs": {"choice": list(map(self._answer_set.as_trained, labels))}},  # vLLM
            {"grammar": self._answer_set.grammar()},  # llama.cpp
            # Ollama and MindIE. It comes last, since the model never learnt the quotation marks that it forces.
            chat_api.response_format({"type": "string", "enum": labels}),
        ]

    def _ask_again(
        self, numbers: list[int], waiting: dict[int, Request], constraint: Fields, max_new_tokens: int
    ) -> Generator[tuple[int, Answer], None, int]:
        """Yield the answers that the constraint mends, take them out of `waiting`, and return how many they are."""
        requests, mended = [waiting[number] for number in numbers], 0
        for number, reply in self._endpoint.answer(requests, max_new_tokens + _TOKENS_FOR_QUOTES, constraint):
            answer = replace(reply, text=self._unquoted(reply.text), confidence=None)
            if self._is_allowed(answer):
                del waiting[number]
                mended += 1
                yield number, answer
        return mended

    def _unquoted(self, text: str) -> str:
        if self._answer_set.labels and text.startswith('"') and not self._answer_set.allows(text):
            with contextlib.suppress(ValueError):
                return json.loads(text)
        return text
