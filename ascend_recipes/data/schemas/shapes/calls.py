"""Tool calls and tool definitions, in the shape that servers pass to the chat template."""

import re
from collections.abc import Collection
from typing import Any

from ascend_recipes.data.files.json_rows import loads
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.shapes.dialects import CALL_ARGUMENTS, HARMLESS_IN_A_CALL
from ascend_recipes.data.schemas.shapes.values import list_of, require_known

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def clean_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool definitions, each as `{"type": "function", "function": {...}}`."""
    tools = []
    for tool in list_of(value, "the tool list"):
        tool = loads(tool, "a tool") if isinstance(tool, str) else tool
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise BadRow('a tool has no "name"')
        bare = {key: inner for key, inner in function.items() if (key, inner) != ("type", "function")}
        tools.append(tool if "function" in tool else {"type": "function", "function": bare})
    return tools


def clean_calls(value: Any, ignored: Collection[str]) -> list[dict[str, Any]]:
    """Return the calls of a list, of one object, or of either as JSON text."""
    return [_call(call, ignored) for call in list_of(value, "a tool call")]


def split_call_turn(text: str) -> tuple[str, str, list[Any]]:
    """Return the reasoning, the words to the user and the calls that the text of a call's turn holds."""
    reasoning = ""
    if thought := _THOUGHT.match(text):
        reasoning, text = thought[1].strip(), text[thought.end() :]
    if text.lstrip().startswith(("{", "[")) or not _TAGGED.search(text):
        return reasoning, "", list_of(text, "a tool call")
    calls = [call for tagged in _TAGGED.findall(text) for call in list_of(tagged, "a tool call")]
    return reasoning, _TAGGED.sub("", text).strip(), calls


def _call(call: Any, ignored: Collection[str]) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow('a tool call has no "name"')
    if function is not call:
        require_known(call, ("function", *HARMLESS_IN_A_CALL), "A tool call", ignored)
    require_known(function, ("name", *CALL_ARGUMENTS, *HARMLESS_IN_A_CALL), "A tool call", ignored)
    arguments, *others = [function[key] for key in CALL_ARGUMENTS if function.get(key)] or [{}]
    if any(other != arguments for other in others):
        raise BadRow("a tool call has two lists of arguments")
    arguments = loads(arguments, "a call's list of arguments") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments are not a JSON object")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
