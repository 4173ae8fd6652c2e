"""From turns in any dialect to clean messages. Each key of a turn is understood, harmless, or stops the run."""

import contextlib
import json
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ascend_recipes.base.console import some
from ascend_recipes.data.files.rows import MAX_MESSAGES, ONLY_TEXT, BadRow
from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.shapes.calls import clean_calls, split_call_turn
from ascend_recipes.data.schemas.shapes.candidates import best_candidate, has_candidates, is_scored_text, of_texts
from ascend_recipes.data.schemas.shapes.dialects import (
    EXCHANGES,
    HARMLESS_IN_A_PART,
    MESSAGE_KEYS,
    ONLY_IN_A_PART,
    PART_TYPES,
    PART_VALUES,
    ROLES,
)
from ascend_recipes.data.schemas.shapes.values import (
    NOT_PREFERRED,
    Unclear,
    is_empty,
    json_text,
    require_known,
    text_of,
    truth_of,
)

Message = dict[str, Any]

_MASKS = [key for key, meaning in MESSAGE_KEYS.items() if meaning in ("trained", "masked")]
_IN_AN_EXCHANGE = [key for key, meaning in MESSAGE_KEYS.items() if meaning in ("harmless", "chosen", "rejected")]


@dataclass
class _Content:
    """What a message's content holds, once its parts are sorted by type."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


class Conversation:
    """The clean `messages` of some turns, and the `tools` that a turn brought. `ignored` keys are passed over."""

    def __init__(self, turns: list[Any], ignored: Collection[str] = ()) -> None:
        if len(turns) > MAX_MESSAGES:
            raise BadRow(f"more than {MAX_MESSAGES:,} messages; split the conversation")
        self.messages: list[Message] = []
        self.tools: Any = None
        self.has_pair = False  # whether a turn had a rejected answer beside the one that is kept
        self._ignored = ignored
        for turn in turns:
            if not isinstance(turn, dict):
                raise BadRow('a message is not an object with "role" and "content"')
            if len(turn) == 2 and turn.get("role") in ("user", "assistant") and type(turn.get("content")) is str:
                self._add_plain(turn["role"], text_of(turn["content"]))  # most are, and need no more thought
            else:
                self._add({key.strip().lower(): value for key, value in turn.items()})

    def _add_plain(self, role: str, text: str) -> None:
        if role == "assistant":
            _require_closed_reasoning(text)
        self.messages.append({"role": role, "content": text})

    def _add(self, turn: dict[str, Any]) -> None:
        if self._ignored:
            turn = {key: value for key, value in turn.items() if key in _MASKS or normalise(key) not in self._ignored}
        speaker = next((turn[key] for key in ("role", "from", "speaker") if turn.get(key)), None)
        if speaker is None and self._add_exchange(turn):
            return
        if speaker is None:
            raise BadRow('a message has no role; write it with "role" and "content"', f"it has {some(turn)}")
        speaker = str(speaker).strip()
        role = role_of(speaker)
        if not role:
            raise BadRow("a message's role is not system, user, assistant or tool", f"it is {speaker[:40]!r}")
        require_known(turn, MESSAGE_KEYS, "A message", self._ignored)
        if role != "assistant":
            _refuse_misplaced(turn, "chosen", "rejected")
        fields = _by_meaning(turn)
        self.tools = self.tools or fields.get("tools")
        if role == "call":
            _refuse_misplaced(turn, "observation", "metadata")
            self._add_call_turn(fields, _is_trained(turn))
        elif role == "assistant":
            _refuse_misplaced(turn, "arguments", "observation")
            self._add_answer(fields, _is_trained(turn))
        elif role == "tool":
            _refuse_misplaced(turn, "reasoning", "calls", "metadata")
            self._add_result(fields, _is_trained(turn))
        else:
            _refuse_misplaced(turn, "reasoning", "calls", "arguments", "observation", "metadata")
            content = self._content(fields.get("content"))
            if content.reasoning or content.calls:
                raise BadRow("reasoning or a tool call stands in a message that is no answer")
            self.messages += [{"role": "tool", "content": result} for result in content.results]
            if content.text.strip() or (role == "user" and not content.results):
                self.messages.append({"role": role, "content": content.text})

    def _add_exchange(self, turn: dict[str, Any]) -> bool:
        """Add a turn that holds a question and its answer, or only a system prompt. Return whether it was one."""
        if turn.keys() == {"system"}:
            self._add({"role": "system", "content": turn["system"]})
            return True
        keys = next(((question, answer) for question, answer in EXCHANGES if question in turn and answer in turn), None)
        if not keys:
            return False
        question_key, answer_key = keys
        scores = ["score"] if has_candidates(turn[answer_key]) else []
        require_known(turn, (*keys, "system", *scores, *_MASKS, *_IN_AN_EXCHANGE), "A turn", self._ignored)
        self._add({"role": "system", "content": turn.get("system")})
        answer = {key: turn[key] for key in (*_MASKS, "chosen", "rejected") if key in turn}
        if scores:
            ranking = of_texts(turn[answer_key], turn.get("score"))
            answer["content"], self.has_pair = ranking.best, ranking.worst is not None
        elif answer_key not in answer:
            answer["content"] = turn[answer_key]
        self._add({"role": "user", "content": turn[question_key]})
        self._add({"role": "assistant", **answer})
        return True

    def _add_answer(self, fields: dict[str, Any], is_trained: bool) -> None:
        if is_trained and fields.get("finish") in ("length", "content_filter"):
            raise BadRow("the answer was cut off, as its finish_reason says")
        value, tool = self._preferred(fields), fields.get("metadata")
        if tool and not (isinstance(tool, str) and isinstance(value, str) and value.lstrip().startswith("{")):
            _refuse_misplaced(fields, "metadata")
        if tool:
            content = _Content(calls=[{"name": tool, "arguments": value}])
        else:
            content = self._content(value, may_be_json=True)
        if content.results:
            raise BadRow("a tool's result stands in an answer")
        _require_closed_reasoning(content.text)
        reasoning = self._content(fields.get("reasoning")).text + content.reasoning
        calls = clean_calls(content.calls, self._ignored) + clean_calls(fields.get("calls") or None, self._ignored)
        self.messages.append(_answer(content.text, reasoning, calls, is_trained))

    def _preferred(self, fields: dict[str, Any]) -> Any:
        """Return an answer's content or, if it is one of several, the preferred one. Earlier answers become context."""
        value = fields.get("content")
        if "chosen" in fields or "rejected" in fields:
            if not is_empty(value):
                _refuse_misplaced(fields, "chosen", "rejected")
            if "chosen" not in fields:
                raise BadRow(NOT_PREFERRED, "it has only a rejected answer")
            value = fields["chosen"]
        elif isinstance(value, list) and value and all(is_scored_text(one) for one in value):
            value = best_candidate([[one["text"]] for one in value], [one["score"] for one in value])
        else:
            return value
        self.has_pair = True
        for message in self.messages:
            if message["role"] == "assistant":
                message["weight"] = 0
        return value

    def _add_call_turn(self, fields: dict[str, Any], is_trained: bool) -> None:
        value = fields.get("content") or fields.get("calls")
        if value and ("arguments" in fields or ("content" in fields and "calls" in fields)):
            raise BadRow("a tool call is written twice in one message")
        if isinstance(value, str):
            reasoning, text, calls = split_call_turn(text_of(value) if "<" in value else value)
        else:
            reasoning = text = ""
            calls = value or [{"name": fields.get("name"), "arguments": fields.get("arguments")}]
        reasoning = reasoning or self._content(fields.get("reasoning")).text
        if not calls:
            raise BadRow('a tool call has no "name"')
        self._add_calls(_answer(text, reasoning, clean_calls(calls, self._ignored), is_trained))

    def _add_calls(self, answer: Message) -> None:
        """Add an answer that calls tools. Some dialects write one turn as several messages, which are joined."""
        last = self.messages[-1] if self.messages else {}
        is_same_turn = last.get("role") == "assistant" and last.get("weight") == answer.get("weight")
        if is_same_turn and not answer["content"] and "reasoning_content" not in answer:
            last.setdefault("tool_calls", []).extend(answer["tool_calls"])
        else:
            self.messages.append(answer)

    def _add_result(self, fields: dict[str, Any], is_trained: bool) -> None:
        value = fields.get("content")
        if "observation" in fields or "arguments" in fields:
            if not is_empty(value):
                _refuse_misplaced(fields, "arguments", "observation")
            call = {"name": fields.get("name"), "arguments": fields.get("arguments")}
            self._add_calls(_answer("", "", clean_calls(call, self._ignored), is_trained))
            value = fields.get("observation")
        elif self.messages:
            _read_text_as_call(self.messages[-1])
        self.messages.append({"role": "tool", "content": self._result_text(value)})

    def _result_text(self, value: Any) -> str:
        """Return a tool's result as text. It is the tool's own data, so only a list of text parts is looked into."""
        is_text = isinstance(value, list) and value and all(_part_kind(part) == "text" for part in value)
        if isinstance(value, dict | list) and not is_text:
            return json.dumps(value, ensure_ascii=False, default=str)
        return self._content(value).text

    def _content(self, value: Any, may_be_json: bool = False) -> _Content:
        if not isinstance(value, dict | list) or value == []:
            return _Content(text_of(value))
        parts = value if isinstance(value, list) else [value]
        if may_be_json and is_json_answer(value):
            return _Content(text_of(json_text(value)))
        if not all(isinstance(part, dict) for part in parts):
            return _Content(text_of(only_item(value)))
        content = _Content()
        for part in parts:
            self._add_part(part, content)
        content.text = text_of(content.text)  # a letter and its accent may have been in two parts
        return content

    def _add_part(self, part: dict[str, Any], content: _Content) -> None:
        kind = _part_kind(part)
        if kind == "media" or part.keys() & {"image", "audio", "video"}:
            raise BadRow(ONLY_TEXT)
        if kind is None and "type" in part:
            if not (isinstance(part["type"], str) and any(letter.isalpha() for letter in part["type"])):
                raise BadRow("the type of a part of a message is not a word")
            raise Unclear(
                f'A part of a message has the type "{part["type"][:40]}", which is not understood. Give it the '
                'type "text" or remove it; if the content is an answer in JSON, write it as a string.'
            )
        if kind is None and "text" not in part:
            raise BadRow("a list, an object or a picture stands where text belongs")
        if kind == "call" and not part.keys() & PART_VALUES:
            content.calls.append(part)
            return
        require_known(part, (*PART_VALUES, *HARMLESS_IN_A_PART), "A part of a message", self._ignored)
        value, *others = [part[key] for key in PART_VALUES if not is_empty(part.get(key))] or [None]
        if others:
            raise BadRow("a part of a message has two values")
        if kind == "call":
            content.calls += clean_calls(value, self._ignored)
        elif kind == "result":
            content.results.append(self._result_text(value))
        elif kind == "tools":
            self.tools = self.tools or value
        elif kind == "reasoning":
            content.reasoning += text_of(value)
        else:
            content.text += text_of(value)


def role_of(speaker: Any) -> str | None:
    """Return the role that a speaker's name stands for, however it is typed."""
    return ROLES.get(unicodedata.normalize("NFKC", str(speaker)).strip().lower().rstrip(".:"))


def is_message(value: Any) -> bool:
    """Whether this is a message, and not an answer in JSON that happens to have a "role" or a "from"."""
    if not isinstance(value, dict):
        return False
    has_content = value.keys() & {"content", "value", "text", "parts", "tool_calls", "function_call"}
    return bool(has_content and role_of(value.get("role") or value.get("from")))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def is_json_answer(value: Any) -> bool:
    """Whether an answer is an object, or a list of objects, that is data and not a message's parts."""
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    if any(_part_kind(item) or item.keys() & ONLY_IN_A_PART for item in items):
        return False
    if any("text" in item and item.keys() & _MASKS for item in items):
        return False
    # With only a type and a value, an item of a list could as well be a part of a type that we don't know.
    return isinstance(value, dict) or not any(
        "type" in item and item.keys() <= {"type", *PART_VALUES} for item in items
    )


def only_item(value: Any) -> Any:
    """Return the text of a list that holds just one, as ModelArts writes a question. Any other value stays."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str) else value


def _read_text_as_call(message: Message) -> None:
    """Turn an answer that is only a call in JSON into that call, since a result follows it. GLM-4 writes them so."""
    if message["role"] == "assistant" and "tool_calls" not in message and message["content"].startswith('{"name"'):
        with contextlib.suppress(BadRow, Unclear):
            message["tool_calls"], message["content"] = clean_calls(message["content"], ()), ""


def _part_kind(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    if "type" not in part:
        return "text" if part.keys() == {"text"} else None
    return PART_TYPES.get(str(part["type"]))


def _by_meaning(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn's values under the names of their meanings, without those that hold nothing."""
    fields: dict[str, Any] = {}
    for key, value in turn.items():
        meaning = MESSAGE_KEYS.get(key)
        if meaning is None or value is None or (is_empty(value) and (meaning != "content" or meaning in fields)):
            continue
        is_other = meaning in fields and not is_empty(fields[meaning]) and fields[meaning] != value
        if is_other and meaning in ("role", "content", "reasoning", "calls", "arguments"):
            raise Unclear(
                f'A message has two values for its {meaning}, one in "{key}".', ("To leave that out", {"ignore": key})
            )
        fields[meaning] = value
    return fields


def _refuse_misplaced(turn: dict[str, Any], *meanings: str) -> None:
    """Stop at a key that is understood in another kind of message, but not in this one."""
    require_known({key: value for key, value in turn.items() if MESSAGE_KEYS.get(key) in meanings}, (), "A message", ())


def _is_trained(turn: dict[str, Any]) -> bool:
    is_trained = True
    for key in _MASKS:
        if not is_empty(turn.get(key)):
            truth = truth_of(turn[key])
            if truth is None:
                raise BadRow("a message's weight is neither 0 nor 1")
            is_trained &= truth != (MESSAGE_KEYS[key] == "masked")
    return is_trained


def _require_closed_reasoning(text: str) -> None:
    if "<think>" in text and text.lstrip().startswith("<think>") and "</think>" not in text:
        raise BadRow("the answer opens <think> and has no </think>, so it was probably cut off")


def _answer(text: str, reasoning: str, calls: list[dict[str, Any]], is_trained: bool) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if not is_trained:
        message["weight"] = 0
    return message
