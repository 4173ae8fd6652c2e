"""The parts of an answer's text: its reasoning, what the user sees, and its tool calls."""

import json
from collections.abc import Iterable
from typing import Any

from ascend_recipes.data.schemas.records import Message

OPEN_REASONING = "<think>\n"
CLOSE_REASONING = "\n</think>\n\n"
NO_REASONING = OPEN_REASONING + CLOSE_REASONING  # how a thinking model begins an answer that has none
REST_OF_NO_REASONING = CLOSE_REASONING  # or that, if the prompt has opened the reasoning
NO_REASONING_OF_GLM = "\n<think></think>"


def split_reasoning(message: Message) -> tuple[str, str]:
    """Return an answer's reasoning, from `reasoning_content` or a <think> block, and the text that the user sees."""
    content = message["content"]
    if "reasoning_content" in message or "</think>" not in content:
        return message.get("reasoning_content", "").strip(), content
    reasoning, _, visible = content.partition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), visible.lstrip("\n")


def with_calls_written_out(text: str, calls: Iterable[dict[str, Any]]) -> str:
    """Return an answer's text followed by its tool calls, as Qwen models write them."""
    blocks = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [text, *blocks]))
