"""Asking a server with an OpenAI-style API for chat answers.

Servers differ in which fields they take, and in which status they give to what. So we don't guess from a server's name
or wording: a trial request, which any working server answers, shows what it takes and whether a failure is one row's.
"""

import contextlib
import queue
import threading
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ascend_recipes.answers.generation import chat_api
from ascend_recipes.answers.generation.address import key_variable
from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.chat_api import Fields
from ascend_recipes.answers.generation.sampling import Reasoning
from ascend_recipes.answers.generation.server_errors import NotFound, Refused, RequestFailed, quoted
from ascend_recipes.base.console import UserError, say, some

TRIAL_QUESTION = "Reply with one word."
_TRIAL = Request(0, [], [{"role": "user", "content": TRIAL_QUESTION}])
_WITHOUT_THINKING = {"enable_thinking": False}
_SUSPICIOUS_FAILURES = 5  # rows in a row that fail, after which a row that was answered before is the trial


class Endpoint:
    """An `Answerer` that asks a server, with `at_once` requests in flight. `body` has the user's own fields.

    `flag` is the one that gave the address. Without `reasoning`, every request has a temperature of 0.
    """

    def __init__(
        self,
        url: str,
        model: str | None,
        at_once: int = 16,
        with_confidence: bool = True,
        body: Fields | None = None,
        flag: str = "--endpoint",
        reasoning: Reasoning | None = None,
    ) -> None:
        """Find the model and send it a trial request, so that a dead server shows before any model is loaded."""
        from ascend_recipes.answers.generation.client import Client  # only now, since it is slow to import

        self._client, self._flag = Client(url, flag), flag
        self.url, self._at_once, self._with_confidence = self._client.url, at_once, with_confidence
        self._users_fields, self._reasoning = body or {}, reasoning
        self._user_chose_thinking = chat_api.has_a_thinking_switch(self._users_fields)
        self._taken: dict[tuple[bool | None, bool], Fields] = {}  # by a request's `thinking`, and if it has a schema
        self._has_noticed_reasoning = False
        self._names_in_replies: set[str] = set()
        self._last_answered: Request | None = None
        self._failures_in_a_row = 0
        self.model = model or self._only_model()
        self._required = self._required_fields()
        say(f"The endpoint {self.url} serves {self.model}.")

    def identity(self) -> dict[str, Any]:
        """Return what the answers depend on, beside the requests."""
        return {"url": self.url, "model": self.model, "body": self._users_fields}

    def answer(
        self, requests: Iterable[Request], max_new_tokens: int, more: Fields | None = None
    ) -> Iterator[tuple[int, Answer]]:
        """Yield the answers as they arrive. After a failure, those that are under way are still awaited and yielded.

        Each request also gets the fields `more`, which the server must take.
        """
        arrived: queue.Queue[tuple[Request, Answer | Exception]] = queue.Queue()

        def ask(request: Request, fields: Fields) -> None:
            try:
                arrived.put((request, self._answer_or_problem(request, fields, max_new_tokens)))
            except Exception as error:
                arrived.put((request, error))

        waiting, in_flight = iter(requests), 0
        failure: Exception | None = None
        while True:
            try:
                for request in islice(waiting, 0 if failure else self._at_once - in_flight):
                    fields = self._fields_for(request) | (more or {})
                    # A daemon, so that Ctrl-C does not wait for a server that hangs.
                    threading.Thread(target=ask, args=[request, fields], daemon=True).start()
                    in_flight += 1
            except UserError as error:
                failure = error
            if not in_flight:
                break
            request, result = arrived.get()
            in_flight -= 1
            if isinstance(result, Exception):
                failure = failure or result
                continue
            self._notice_reasoning(request, result)
            yield request.number, result
            failure = failure or self._fault_behind_many_failures(request, result, max_new_tokens)
        if failure:
            raise failure

    def takes(self, more: Fields) -> bool:
        """Whether the server accepts a request with these further fields. It may still ignore them."""
        return self._takes(self._required | more)

    def _fault_behind_many_failures(self, request: Request, answer: Answer, max_new_tokens: int) -> UserError | None:
        """Count this outcome. If row after row fails, return the error that a row which was answered now gets.

        An account may still pay for the short trial request, and for no real row.
        """
        if not answer.problem:
            self._last_answered, self._failures_in_a_row = request, 0
            return None
        self._failures_in_a_row += 1
        if self._last_answered and self._failures_in_a_row == _SUSPICIOUS_FAILURES:
            try:
                self._ask(self._last_answered, _without_a_schema(self._fields_for(request)), max_new_tokens)
            except UserError as error:
                return error
        return None

    def _answer_or_problem(self, request: Request, fields: Fields, max_new_tokens: int) -> Answer:
        """Return the answer, or an empty one with this row's problem. A failure that is not the row's is raised."""
        plain = _without_a_schema(fields)
        if request.schema and "response_format" in fields:
            fields = plain | chat_api.response_format(request.schema)
        try:
            answer = self._ask(request, fields, max_new_tokens)
        except RequestFailed as first:
            failure = first
        else:
            if answer.problem and self._ask(_TRIAL, plain, max_new_tokens).problem:
                raise UserError(
                    f"Even for a trial request, {answer.problem}.\nAn answer is used only if its finish_reason is "
                    '"stop" or "tool_calls". Check the server, and any gateway before it.'
                )
            return answer
        # The trial has the row's limit, since an account that is nearly empty may still pay for one token.
        self._ask(_TRIAL, plain, max_new_tokens, retry=isinstance(failure, Refused))
        if not isinstance(failure, Refused):
            try:  # the server may only just have come back
                return self._ask(request, fields, max_new_tokens, retry=False)
            except RequestFailed as second:
                failure = second
        return Answer.none(failure.cause.replace(f"{self.url}/chat/completions", "the server", 1))

    def _ask(self, request: Request, fields: Fields, max_new_tokens: int, retry: bool = True) -> Answer:
        """Send one request with these further fields, and return the server's answer."""
        messages = chat_api.as_sent(request.messages)
        body = {"model": self.model, "messages": messages, "max_tokens": max_new_tokens, "temperature": 0, **fields}
        if request.tools:
            body["tools"] = request.tools
        reply = self._client.call("chat/completions", chat_api.merged(body, self._users_fields), retry=retry)
        try:
            answer = chat_api.read_answer(reply, request.tools)
        except (LookupError, TypeError, AttributeError):
            raise RequestFailed(
                f"{self.url} sent no chat completion, but {quoted(reply)}", "Check the server."
            ) from None
        self._require_the_same_model(str(reply.get("model") or self.model))
        return answer

    def _require_the_same_model(self, name_in_reply: str) -> None:
        """Stop if the server was started again with another model: llama.cpp's answers to any name.

        A gateway may use several names for one model, so a new name counts only if the server's list confirms it.
        """
        if self._names_in_replies and name_in_reply not in self._names_in_replies:
            with contextlib.suppress(NotFound, RequestFailed):
                listed = {one["id"] for one in chat_api.served_models(self._client.call("models", seconds=15))}
                if name_in_reply in listed and not listed & {self.model, *self._names_in_replies}:
                    raise UserError(
                        f"{self.url} now serves {quoted(name_in_reply)}, and no longer {self.model}. Serve that "
                        "again, so that all answers come from one model."
                    )
        self._names_in_replies.add(name_in_reply)

    def _only_model(self) -> str:
        """Return the name of the served model, or refuse a server that has none or several.

        A server of an unmerged adapter lists its base too. That base is not counted.
        """
        models = chat_api.served_models(self._client.call("models", seconds=15))
        names = [one["id"] for one in models if chat_api.is_an_adapter(one)] or [one["id"] for one in models]
        if len(names) != 1:
            raise UserError(f"{self.url} lists {some(names) or 'no model'}. Name one with {self._flag}_model.")
        return names[0]

    def _required_fields(self) -> Fields:
        """Return the fields without which the server takes no request. Raise its refusal if none helps."""
        try:
            self._ask(_TRIAL, {}, 1)
            return {}
        except Refused as refusal:
            if self._takes(_WITHOUT_THINKING):  # DashScope's open Qwen3 models think only in a streamed call
                return _WITHOUT_THINKING
            flag = self._flag
            remedy = f"Check the account, its key in {key_variable(flag)}, {flag}_model and any {flag}_body."
            raise UserError(f"{refusal.cause}\nIt refuses even a trial request. {remedy}") from None

    def _takes(self, fields: Fields) -> bool:
        try:
            self._ask(_TRIAL, fields, 1)
        except RequestFailed:
            return False
        return True

    def _fields_for(self, request: Request) -> Fields:
        """Return the further fields for this kind of request. The first of its kind finds out which are taken."""
        kind = (request.thinking, bool(request.schema))
        if kind not in self._taken:
            wanted = {} if self._user_chose_thinking else chat_api.thinking_switches(request.thinking)
            if self._reasoning and self._reasoning.applies_to(request):
                wanted |= self._reasoning.sampling.describe()
            if self._with_confidence:
                wanted["logprobs"] = True
            if request.schema:
                wanted |= chat_api.response_format({"type": "object"})
            taken = self._taken[kind] = self._those_taken(wanted)
            if request.thinking and taken.get("enable_thinking") is False:
                raise UserError(
                    f"{self.model} reasons only in a streamed call on this server, and we make none. Choose another "
                    f"model with {self._flag}_model, or serve this one with vLLM."
                )
            if request.schema and "response_format" not in taken:
                say("The server can't keep a reply to a JSON schema, so a weak model's may be unreadable.")
        return self._taken[kind]

    def _those_taken(self, wanted: Fields) -> Fields:
        """Return the required fields, with as many of `wanted` as the server takes."""
        if not wanted or self._takes(self._required | wanted):
            return self._required | wanted
        taken = dict(self._required)
        for name, value in wanted.items():
            if self._takes(taken | {name: value}):
                taken[name] = value
        self._ask(_TRIAL, taken, 1)  # which raises if the server was not refusing fields, but everything
        return taken

    def _notice_reasoning(self, request: Request, answer: Answer) -> None:
        """Say once that the server reasons although it was told not to."""
        is_unasked = answer.reasoning and request.thinking is False and not self._user_chose_thinking
        if is_unasked and not self._has_noticed_reasoning:
            self._has_noticed_reasoning = True
            say(
                f"{self.model} reasons although it was told not to. That uses up --max_new_tokens, and may be paid "
                f"for. If the server has a switch of its own, give that in {self._flag}_body."
            )


def connect(options: Namespace, with_confidence: bool = True, reasoning: Reasoning | None = None) -> Endpoint | None:
    """Return the server of --endpoint, once it has answered a trial request, or None without that flag."""
    if options.endpoint:
        model, body = options.endpoint_model, options.endpoint_body
        return Endpoint(options.endpoint, model, options.batch_size, with_confidence, body, reasoning=reasoning)
    if options.endpoint_body:
        raise UserError("--endpoint_body is for a server. Name that with --endpoint, or leave the flag out.")
    return None


def _without_a_schema(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name != "response_format"}
