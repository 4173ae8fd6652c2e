"""Asking a server with an OpenAI-style API."""

import http.client
import json
import math
import os
import queue
import threading
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from time import sleep
from typing import Any

from common.base.console import UserError, first_line, say, some
from common.generation.answers import Answer, Request
from common.readers.records import Message

PAUSES = (1, 2, 4, 8, 16, 32)  # seconds before each further try
_LONGEST_PAUSE = 120  # whatever Retry-After asks for
_SECONDS_FOR_AN_ANSWER = 600
_EXAMPLE = "such as http://127.0.0.1:8000/v1"
_MAY_PASS = (408, 425, 429, 500, 502, 503, 504, 529)
_ABOUT_THE_REQUEST = (400, 413, 422)


class _MayPass(UserError):
    """A failure that is worth another try, after `pause` seconds if the server has named some."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause


class _Refused(UserError):
    """The server works, and will not take this one request."""


def address_of(url: str) -> str:
    """Return the API's address, from what the user gave as --endpoint."""
    url = url.strip().rstrip("/").removesuffix("/chat/completions")
    url = url if "://" in url else f"http://{url}"
    if not url.lower().startswith(("http://", "https://")):
        raise UserError(f"--endpoint {url} is no web address. Give one {_EXAMPLE}.")
    if "@" in url.split("/")[2] or "?" in url:
        raise UserError("--endpoint holds a password or a query. Leave that out, and put a key in ENDPOINT_API_KEY.")
    return f"{url}/v1" if url.count("/") == 2 else url  # a bare host gets the usual path


class Endpoint:
    """An `Answerer` that asks a server, with `at_once` requests in flight."""

    def __init__(self, url: str, model: str | None, at_once: int = 16, with_confidence: bool = True) -> None:
        """Find the model and send it a trial request, so that a dead server shows before any model is loaded."""
        self.url = address_of(url)
        self._at_once, self._has_answered = at_once, False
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
        reply = self._call("models", None, 15)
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
            reply = self._call("chat/completions", body, _SECONDS_FOR_AN_ANSWER)
        except _Refused as refusal:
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

    def _call(self, path: str, body: Any, seconds: int) -> Any:
        """Return the server's reply, and try again after a failure that may pass."""
        for pause in PAUSES:
            try:
                return self._send(path, body, seconds)
            except _MayPass as failure:
                sleep(min(max(pause, failure.pause), _LONGEST_PAUSE))
        return self._send(path, body, seconds)

    def _send(self, path: str, body: Any, seconds: int) -> Any:
        """POST `body`, or GET if it is None, and return the JSON reply. A failure becomes an error with a remedy."""
        address = f"{self.url}/{path}"
        try:
            request = urllib.request.Request(
                address, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            if key := _key():
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urllib.request.urlopen(request, timeout=seconds) as response:
                reply = json.load(response)
        except urllib.error.HTTPError as error:
            raise _explained(address, error) from None
        except json.JSONDecodeError:
            raise self._failure(f"{address} did not answer with JSON. Give the API's address, {_EXAMPLE}.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._failure(
                f"{address} does not answer: {first_line(error)}. Check the address, that the server has finished "
                "starting and, behind a proxy, that no_proxy names it."
            ) from None
        self._has_answered = True
        if _was_given_up(reply):
            raise _MayPass(f"{address} gave up in the middle of an answer. The server's log says why.")
        return reply

    def _failure(self, message: str) -> UserError:
        """A server that has worked may work again. One that never has is most likely a wrong address."""
        return _MayPass(message) if self._has_answered else UserError(message)


def _key() -> str:
    key = os.environ.get("ENDPOINT_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):  # the library's own refusal would show it
        raise UserError("ENDPOINT_API_KEY holds a line break, or a letter that no key has. Copy the key again.")
    return key


def _explained(address: str, error: urllib.error.HTTPError) -> UserError:
    try:
        said = " ".join(error.read(3000).decode(errors="replace").split())
    except (OSError, http.client.HTTPException):  # the body was cut off
        said = ""
    said = (said.replace(_key(), "KEY") if _key() else said)[:300]  # a server may repeat it
    what = f"{address} answered {error.code} {error.reason}: {said}"
    if error.code in _MAY_PASS:
        wait = error.headers.get("Retry-After", "")
        remedy = "Lower --batch_size." if error.code == 429 else "The server's log says more."
        return _MayPass(f"{what}\n{remedy}", int(wait) if wait.isdecimal() else 0)
    if error.code in _ABOUT_THE_REQUEST:
        return _Refused(f"{what} If the prompt is too long, raise the server's limit or lower --max_new_tokens.")
    remedies = dict.fromkeys((401, 403), "Put its key in ENDPOINT_API_KEY.")
    remedies[404] = f"Give the API's address, {_EXAMPLE}, and check --endpoint_model."
    return UserError(f"{what}\n{remedies.get(error.code, 'Its log says more.')}")


def _was_given_up(reply: Any) -> bool:
    """Whether the reply holds only the start of an answer, as vLLM's does when it shuts down."""
    try:
        return reply["choices"][0]["finish_reason"] in ("abort", "error")
    except (LookupError, TypeError):
        return False


def _confidence(choice: dict[str, Any]) -> float | None:
    """Return the probability of the tokens after any reasoning, or None if the server tells none."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    first = next((i + 1 for i, token in enumerate(tokens) if token["token"] == "</think>"), 0)
    return math.exp(min(0, sum(token["logprob"] for token in tokens[first:]))) if tokens else None


def _as_sent(history: list[Message]) -> list[Message]:
    """Return the messages as the API wants them: a call's arguments as text, and an id that ties it to its result."""
    messages, unanswered = [], list[str]()
    for number, message in enumerate(history):
        sent = {key: value for key, value in message.items() if key != "weight"}
        if calls := [call["function"] for call in message.get("tool_calls", [])]:
            unanswered = [f"call_{number}_{i}" for i in range(len(calls))]
            as_text = [{**call, "arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in calls]
            sent["tool_calls"] = [
                {"id": name, "type": "function", "function": call}
                for name, call in zip(unanswered, as_text, strict=True)
            ]
        elif message["role"] == "tool":
            sent["tool_call_id"] = unanswered.pop(0) if unanswered else f"call_{number}"
        messages.append(sent)
    return messages
