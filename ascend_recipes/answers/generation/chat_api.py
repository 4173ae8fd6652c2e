"""Our requests and answers in the form of the OpenAI-style chat API."""

import json
import math
from dataclasses import replace
from typing import Any

from ascend_recipes.answers.generation.answers import Answer, Tools
from ascend_recipes.data.pictures import in_messages
from ascend_recipes.data.schemas.records import Message, without_weights

Fields = dict[str, Any]  # of a request's body

_STOPPED_BY_ITSELF = ("stop", "tool_calls")


def thinking_switches(thinking: bool | None) -> Fields:
    """Return each kind of server's field that turns thinking on or off. Most servers ignore the others' fields."""
    if thinking is None:
        return {}
    switches: Fields = {
        "enable_thinking": thinking,  # DashScope. It comes first, since some of its models refuse any call without it
        "chat_template_kwargs": {"enable_thinking": thinking},  # vLLM, MindIE and llama.cpp
        "thinking": {"type": "enabled" if thinking else "disabled"},  # DeepSeek
    }
    if not thinking:
        switches["reasoning_effort"] = "none"  # Ollama, which thinks unless it is told not to
    return switches


def has_a_thinking_switch(fields: Fields) -> bool:
    """Whether the fields say if the model should think, or how much. A null only removes that one field."""
    given = fields | (fields.get("chat_template_kwargs") or {})
    return any(given.get(name) is not None for name in ("enable_thinking", "thinking", "reasoning_effort"))


def merged(ours: Fields, users: Fields) -> Fields:
    """Return our fields with the user's on top. Objects are joined, and null removes a field."""
    body = dict(ours)
    for name, value in users.items():
        if value is None:
            body.pop(name, None)
        elif name == "chat_template_kwargs":
            body[name] = body.get(name, {}) | value
        else:
            body[name] = value
    return body


def response_format(schema: dict[str, Any]) -> Fields:
    """Return the field that keeps an answer to a JSON schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def as_sent(history: list[Message]) -> list[Message]:
    """Return the messages as the API wants them: a call's arguments as text, and an id that ties it to its result."""
    messages, unanswered = in_messages.as_parts(without_weights(history), _picture_part), list[str]()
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


def _picture_part(picture: dict[str, Any]) -> Fields:
    """Return a picture as the run would see it. A server may neither turn it upright, nor scale it alike."""
    return {"type": "image_url", "image_url": {"url": in_messages.as_an_address(in_messages.as_shown(picture))}}


def read_answer(reply: Any, tools: Tools) -> Answer:
    """Return the answer in a chat completion. It is whole only if the server says that it stopped by itself.

    A reply of another form raises LookupError, TypeError or AttributeError.
    """
    choice = reply["choices"][0]
    reason = choice.get("finish_reason")
    if reason != "length" and reason not in _STOPPED_BY_ITSELF:
        return Answer.none(f"the server broke the answer off ({reason or 'it gave no reason'})")
    sent = choice["message"]
    message = {"content": sent.get("content") or "", "tool_calls": sent.get("tool_calls")}
    if reasoning := sent.get("reasoning") or sent.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    answer = Answer.of(message, tools, stopped=reason in _STOPPED_BY_ITSELF)
    return replace(answer, confidence=_confidence(choice))


def _confidence(choice: dict[str, Any]) -> float | None:
    """Return the probability of the tokens after any reasoning, or None if the server tells none."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    if not tokens or any(token["logprob"] is None for token in tokens):  # JSON has null for an infinite number
        return None
    first = next((i + 1 for i, token in enumerate(tokens) if token["token"] == "</think>"), 0)
    return math.exp(min(0, sum(token["logprob"] for token in tokens[first:])))


def served_models(listing: Any) -> list[dict[str, Any]]:
    """Return the entries of a server's list of models."""
    entries = listing.get("data") if isinstance(listing, dict) else None
    return [entry for entry in entries or [] if isinstance(entry, dict) and "id" in entry]


def is_an_adapter(entry: dict[str, Any]) -> bool:
    """Whether an entry of that list has a base model. MindIE writes "null", as text, for none."""
    return entry.get("parent") not in (None, "", "null", entry["id"])
