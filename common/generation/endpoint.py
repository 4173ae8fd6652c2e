"""Asking a server with an OpenAI-style API for chat answers."""

import json
import math
import queue
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from common.base.console import UserError, say, some
from common.generation.answers import Answer, Request
from common.generation.client import SECONDS_FOR_AN_ANSWER, Client, Refused
from common.readers.records import Message, without_weights


class Endpoint:
    """An `Answerer` that asks a server, with `at_once` requests in flight."""

    def __init__(self, url: str, model: str | None, at_once: int = 16, with_confidence: bool = True) -> None:
        """Find the model and send it a trial request, so that a dead server shows before any model is loaded."""
        self._client = Client(url)
        self.url, self._at_once = self._client.url, at_once
        self._keys_left_out: set[str] = set() if with_confidence else {"logprobs"}
        self.model = model or self._only_model()
        if not self.try_key("logprobs") and (problem := self._trial_problem()):
            raise UserError(problem)
        say(f"The endpoint {self.url} serves {self.model}.")

    def try_key(self, key: str, **fields: Any) -> bool:
        """Send a trial request with these fields, and return whether it was taken. If not, stop sending `key`."""
        if self._trial_problem(**fields):
            self._keys_left_out.add(key)
            return False
        return True

    def _trial_problem(self, **fields: Any) -> str:
        return self._ask(Request(0, [], [{"role": "user", "content": "Hello"}], **fields), 1).problem

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        """Yield the answers as they arrive. After a failure, those that are already here are yielded first."""
        arrived: queue.Queue[tuple[int, Answer | Exception]] = queue.Queue()

        def ask(request: Request) -> None:
            try:
                arrived.put((request.number, self._ask(request, max_new_tokens)))
            except Exception as error:
                arrived.put((request.number, error))

        waiting, in_flight, failure = iter(requests), 0, None
        while not failure or not arrived.empty():
            for request in islice(waiting, 0 if failure else self._at_once - in_flight):
                # A daemon, so that Ctrl-C does not wait for a server that hangs.
                threading.Thread(target=ask, args=[request], daemon=True).start()
                in_flight += 1
            if not in_flight:
                return
            number, result = arrived.get()
            in_flight -= 1
            if isinstance(result, Exception):
                failure = failure or result
            else:
                yield number, result
        raise failure

    def _only_model(self) -> str:
        """Return the name of the served model, or refuse a server that has none or several.

        A server of an unmerged adapter lists its base too, as the adapter's parent. That base is not counted.
        """
        reply = self._client.call("models", None, 15)
        try:
            names = [one["id"] for one in reply["data"] if one.get("parent")] or [one["id"] for one in reply["data"]]
        except (KeyError, TypeError, AttributeError):
            names = []
        if len(names) != 1:
            raise UserError(f"{self.url} lists {some(names) or 'no model'}. Name one with --endpoint_model.")
        return names[0]

    def _ask(self, request: Request, max_new_tokens: int) -> Answer:
        """Return the server's greedy answer, or an empty one that says why the request was refused."""
        messages = _as_sent(request.messages)
        body = {"model": self.model, "messages": messages, "max_tokens": max_new_tokens, "temperature": 0}
        if request.tools:
            body["tools"] = request.tools
        if request.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": request.thinking}
        body["logprobs"] = True
        if request.schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": request.schema},
            }
        body = {key: value for key, value in body.items() if key not in self._keys_left_out}
        try:
            reply = self._client.call("chat/completions", body, SECONDS_FOR_AN_ANSWER)
        except Refused as refusal:
            return Answer.none(str(refusal))
        try:
            choice = reply["choices"][0]
            sent = choice["message"]
            message = {"content": sent.get("content") or "", "tool_calls": sent.get("tool_calls")}
            if reasoning := sent.get("reasoning") or sent.get("reasoning_content"):
                message["reasoning_content"] = reasoning
            answer = Answer.of(message, request.tools, choice["finish_reason"] != "length")
            return replace(answer, confidence=_confidence(choice))
        except (LookupError, TypeError, AttributeError):
            raise UserError(f"{self.url} sent no chat completion, but {str(reply)[:200]}. Check the server.") from None


def _confidence(choice: dict[str, Any]) -> float | None:
    """Return the probability of the tokens after any reasoning, or None if the server tells none."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    first = next((i + 1 for i, token in enumerate(tokens) if token["token"] == "</think>"), 0)
    return math.exp(min(0, sum(token["logprob"] for token in tokens[first:]))) if tokens else None


def _as_sent(history: list[Message]) -> list[Message]:
    """Return the messages as the API wants them: a call's arguments as text, and an id that ties it to its result."""
    messages, unanswered = without_weights(history), list[str]()
    for number, message in enumerate(messages):
        if calls := [call["function"] for call in message.get("tool_calls", [])]:
            unanswered = [f"call_{number}_{i}" for i in range(len(calls))]
            as_text = [{**call, "arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in calls]
            message["tool_calls"] = [
                {"id": name, "type": "function", "function": call}
                for name, call in zip(unanswered, as_text, strict=True)
            ]
        elif message["role"] == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else f"call_{number}"
    return messages
