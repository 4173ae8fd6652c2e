"""Rendering with the model's own chat template: the prompt that inference sends, and the answer that follows."""

import contextlib
import functools
import json
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.samples.vocabulary import stop_tokens
from ascend_recipes.data.schemas.answer_text import (
    CLOSE_REASONING,
    NO_REASONING,
    NO_REASONING_OF_GLM,
    OPEN_REASONING,
    split_reasoning,
    with_calls_written_out,
)
from ascend_recipes.data.schemas.records import Message

_QUESTION = {"role": "user", "content": "?"}
_PLACEHOLDER = "\ufdd1"  # a Unicode noncharacter, so no template holds it


class Template:
    """Renders prompts and answers with a tokenizer's chat template.

    Templates write an answer differently once it is history, so each is rendered alone, after a fixed question.

    With `closes_reasoning`, an answer that has no reasoning is asked for with the template's thinking switched off.
    Qwen3's empty reasoning block is then part of the prompt, so such answers don't teach the model never to think.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, closes_reasoning: bool = True) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template, so it can't learn conversations. Use its Instruct "
                'version, or train it on {"text": ...} rows.'
            )
        self._tokenizer = tokenizer
        self.call_style = "as given"
        self._without_thinking: dict[str, bool] = {}
        # Some templates of SmolVLM write nothing for a message whose content is a plain text.
        self.needs_parts = False
        if formats.of(tokenizer):
            self.needs_parts = not self._shows([{"role": "user", "content": _PLACEHOLDER}])
        try:
            bare_prompt = self.prompt([_QUESTION], None, thinking=False)
            self._prompt_prefix = bare_prompt.removesuffix(NO_REASONING).removesuffix(OPEN_REASONING)
            switched_off = self._render([_QUESTION], add_generation_prompt=True, enable_thinking=False)
            has_a_switch = switched_off == self._prompt_prefix + NO_REASONING or switched_off.endswith(
                NO_REASONING_OF_GLM
            )
            if closes_reasoning and has_a_switch:
                self._without_thinking = {"enable_thinking": False}
            self._always_closes_reasoning = closes_reasoning and bare_prompt.endswith(OPEN_REASONING)
            self._answer_format = self._turn({"role": "assistant", "content": _PLACEHOLDER})
        except BadRow as fault:
            raise UserError(f"{tokenizer.name_or_path}: {fault.reason}. Choose another model.") from None
        after = self._answer_format.partition(_PLACEHOLDER)[2]
        end_tokens = [(after.index(t), t) for t in tokenizer.get_added_vocab() if t.strip() and t in after]
        start, end_token = min(end_tokens, default=(len(after.rstrip()), ""))
        self.end_of_turn: str = end_token or self._stop_that_opens_a_question() or tokenizer.eos_token
        self._ending = after[start:]
        function = {"name": _PLACEHOLDER, "description": "", "parameters": {"type": "object", "properties": {}}}
        self.shows_tools = self._shows([_QUESTION], tools=[{"type": "function", "function": function}])
        call = {"type": "function", "function": {"name": _PLACEHOLDER, "arguments": {"a": 1}}}
        for style in ("as given", "with JSON arguments", "in the text"):
            self.call_style = style
            if self._shows([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]):
                break
        self.writes_calls = self.call_style != "in the text"

    def _stop_that_opens_a_question(self) -> str:
        """Return the token that follows an answer, if the model stops on it. GLM ends a turn by opening the next."""
        with contextlib.suppress(BadRow):
            chat = self._render([_QUESTION, {"role": "assistant", "content": _PLACEHOLDER}, _QUESTION])
            following = chat.partition(_PLACEHOLDER)[2]
            return next(filter(following.startswith, stop_tokens(self._tokenizer)), "")
        return ""

    def prompt(self, history: list[Message], tools: list[dict[str, Any]] | None, thinking: bool) -> str:
        """Return the text that inference sends for this history.

        `thinking` matters to a template that can close the reasoning before the answer starts.
        """
        options = {"enable_thinking": True} if thinking else self._without_thinking
        text = self._render(history, tools=tools, add_generation_prompt=True, **options)
        if not (picture_format := formats.of(self._tokenizer)):
            return text
        return picture_format.with_pictures_written_out(text, history, self._tokenizer)

    def thinking_switch(self, thinking: bool) -> bool | None:
        """Return the `enable_thinking` that gets this prompt from a server, or None if none need be sent.

        A server may reason by default where this template does not.
        """
        if thinking:
            return True
        return False if self._closes_reasoning_by_default else None

    @functools.cached_property
    def _closes_reasoning_by_default(self) -> bool:
        return self.prompt([_QUESTION], None, thinking=False) != self.prompt([_QUESTION], None, thinking=True)

    def answer(self, message: Message, prompt: str) -> str:
        """Return what the model should write after `prompt`, up to the token that ends its turn."""
        reasoning, visible = split_reasoning(message)
        is_plain = len(message) == 2 and message["content"] == visible.strip()  # most are, and need no rendering
        turn = self._answer_format.replace(_PLACEHOLDER, visible) if is_plain else self._turn(message)
        # Some templates drop the reasoning even from the last turn, or have no place for it.
        if (reasoning and (reasoning not in turn or "</think>" not in turn)) or visible.strip() not in turn:
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            answer_format = self._turn({**bare, "content": visible and _PLACEHOLDER}).removeprefix(NO_REASONING)
            think_block = OPEN_REASONING + reasoning + CLOSE_REASONING if reasoning else ""
            turn = think_block + answer_format.replace(_PLACEHOLDER, visible)
        if prompt.endswith(NO_REASONING):
            turn = turn.removeprefix(NO_REASONING)
        elif prompt.endswith(NO_REASONING_OF_GLM):
            turn = turn.removeprefix(NO_REASONING_OF_GLM)
        elif prompt.endswith(OPEN_REASONING):
            turn = re.sub(r"^\s*<think>\n?", "", turn) if "</think>" in turn else CLOSE_REASONING + turn.lstrip("\n")
        elif prompt and self._always_closes_reasoning and "</think>" not in turn:
            # DeepSeek's prompt opens none after a tool's result, yet a server takes an unclosed answer for reasoning.
            turn = NO_REASONING + turn
        return turn.removesuffix(self._ending)

    def _turn(self, message: Message) -> str:
        text = self._render([_QUESTION, message])
        if not text.startswith(self._prompt_prefix):
            raise BadRow("the chat template writes an answer behind another prompt than the one that inference sends")
        return text[len(self._prompt_prefix) :]

    def _render(self, messages: list[Message], **options: Any) -> str:
        styled = [_restyled(message, self.call_style) if "tool_calls" in message else message for message in messages]
        styled = list(map(_in_parts, styled)) if self.needs_parts else styled
        try:
            return self._tokenizer.apply_chat_template(styled, tokenize=False, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise BadRow(f"the chat template refuses it: {first_line(error)}") from None

    def _shows(self, messages: list[Message], **options: Any) -> bool:
        """Whether the template accepts these messages and options, and writes the placeholder that they hold."""
        try:
            return _PLACEHOLDER in self._render(messages, **options)
        except BadRow:
            return False


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _restyled(message: Message, style: str) -> Message:
    """Return the message with its tool calls in the style that the template accepts.

    DeepSeek's template wants a call's arguments as text. Some templates have no place for calls at all.
    """
    if style == "as given":
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    if style == "in the text":
        return {"role": "assistant", "content": with_calls_written_out(message["content"], functions)}
    as_text = [
        {"type": "function", "function": {**f, "arguments": json.dumps(f["arguments"], ensure_ascii=False)}}
        for f in functions
    ]
    return {**message, "tool_calls": as_text}
