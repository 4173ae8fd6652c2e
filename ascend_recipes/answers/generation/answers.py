"""A request and an answer in one form, whether the data, a model's text or a server gave it."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.records import Message

Tools = list[dict[str, Any]] | None

_QWEN_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_DEEPSEEK_CALL = re.compile(
    r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>\w*<｜tool▁sep｜>(.*?)\n```json\n(.*?)\n```<｜tool▁call▁end｜>"
    r"(?:<｜tool▁calls▁end｜>)?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Request:
    """A prompt to answer: as `ids` for a model in this process, and as `messages` for a server."""

    number: int  # which comes back with the answer
    ids: list[int]
    messages: list[Message]
    tools: Tools = None
    thinking: bool | None = None  # what to tell a server's template, as `Template.thinking_switch` gives it
    schema: dict[str, Any] | None = None  # of the JSON that a server should keep its answer to, if it can

    @property
    def system(self) -> str:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else ""


class Answerer(Protocol):
    """A model in this process, or a server."""

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, "Answer"]]:
        """Yield each request's number and its answer, in any order, and read only a little ahead."""


@dataclass(frozen=True)
class Answer:
    """An assistant's message, split into its text, its tool calls and its reasoning."""

    text: str  # without reasoning and calls
    calls: list[dict[str, Any]] = field(default_factory=list)  # each with `name` and `arguments`
    reasoning: str = ""
    stopped: bool = True
    # The model's probability of all of it, given its reasoning. For a held label, its share of all labels' probability.
    confidence: float | None = None
    problem: str = ""  # why there is no answer
    ids: list[int] = field(default_factory=list, compare=False)  # as a model in this process wrote it, with its end
    runner_up: str = ""  # of a held label, the second likeliest

    @property
    def is_cut_in_reasoning(self) -> bool:
        """Whether the token limit came before any visible text."""
        return not self.stopped and bool(self.reasoning) and not self.text

    @classmethod
    def none(cls, problem: str) -> "Answer":
        return cls("", stopped=False, problem=problem)

    @classmethod
    def of(cls, message: Message, tools: Tools = None, stopped: bool = True) -> "Answer":
        """Return the answer that `message` holds.

        Calls may be in the message's own field, or in its text. A call that can't be read stays text.
        """
        reasoning, text = split_reasoning(message)
        if text.lstrip().startswith("<think>"):  # reasoning that never ends
            reasoning, text = text.replace("<think>", "", 1).strip(), ""
        calls = []

        def take(found: re.Match[str]) -> str:
            """Move one call from the text into `calls`, and return the text that is left in its place."""
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                if found.re is _QWEN_CALL:
                    function = _parse_qwen_call(found[1], tools)
                else:
                    function = {"name": found[1], "arguments": found[2]}
                calls.append(_call(function))
                return ""
            return found[0]

        text = _DEEPSEEK_CALL.sub(take, _QWEN_CALL.sub(take, text))
        calls += [_call(call["function"]) for call in message.get("tool_calls") or []]
        return cls(text.strip(), calls, reasoning, stopped)

    def says_the_same(self, other: "Answer") -> bool:
        """Whether the text and the calls are equal. Reasoning is not compared."""
        return (self.text, self.calls) == (other.text, other.calls)

    def __str__(self) -> str:
        calls = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in self.calls]
        return "\n".join(filter(None, [self.text, *calls]))


def _call(function: dict[str, Any]) -> dict[str, Any]:
    """Return a call's name and arguments. Arguments that came as JSON text are parsed."""
    name, arguments = str(function["name"]), function.get("arguments") or {}
    return {"name": name, "arguments": _json_or_text(arguments) if isinstance(arguments, str) else arguments}


def _parse_qwen_call(text: str, tools: Tools) -> dict[str, Any]:
    """Return the name and arguments of a call that is written as JSON, or in Qwen3.5's or GLM's tags.

    In the tags, only the tool's definition tells a text from a number.
    """
    if named := re.match(r"\s*<function=(.*?)>", text):
        argument = r"<parameter=(.*?)>\n?(.*?)\n?</parameter>"
    elif named := re.match(r"\s*([\w.-]+)\s*(?=<arg_key>|$)", text):
        argument = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    else:
        return json.loads(text)
    function: Any = next((tool["function"] for tool in tools or [] if tool["function"]["name"] == named[1]), {})
    arguments = {}
    for name, value in re.findall(argument, text, re.DOTALL):
        is_text = False
        with contextlib.suppress(KeyError, TypeError):
            is_text = function["parameters"]["properties"][name]["type"] == "string"
        if is_text:
            arguments[name] = value
        else:
            arguments[name] = _json_or_text(value.lower() if value in ("True", "False") else value)
    return {"name": named[1], "arguments": arguments}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
