"""The model's chat template, behind Jinja that makes a server's prompts those of the training.

The Jinja keeps to what llama.cpp's own engine reads. The user's text stands only in string literals.
"""

from typing import Any

from transformers import PreTrainedTokenizerBase

from common.serving.chat_settings import ChatSettings
from common.tokenized.template import Template

_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})

# vLLM writes a tool's missing description or parameters as null, which no trained prompt had.
_WITHOUT_NULLS = (
    "{%- set sent = namespace(tools=[]) %}{%- for tool in tools or [] %}"
    "{%- set function = dict(tool.function.items() | rejectattr(1, 'none')) %}"
    "{%- set sent.tools = sent.tools + [{'type': 'function', 'function': function}] %}"
    "{%- endfor %}{%- set tools = sent.tools or none %}"
)
# Servers put a tool's keys in their own order, fill gaps, and drop all keys but these three.
_ESSENTIALS = (
    "{%- set given = namespace(tools=[]) %}{%- for tool in tools or [] %}{%- set function = tool.function %}"
    "{%- set given.tools = given.tools + [[function.name, function.description or '', function.parameters or {}]] %}"
    "{%- endfor %}"
)
# Servers hand over an earlier call with its arguments as an object, which some templates refuse and others drop.
# For those, this writes each CALL, and the MESSAGE that holds them, in the `Template.call_style` that was trained.
_RESTYLED_CALLS = (
    "{%- set restyled = namespace(messages=[], calls=[]) %}{%- for message in messages %}{%- set restyled.calls = [] %}"
    "{%- for call in message.tool_calls or [] %}{%- set function = call.function %}"
    "{%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}"
    "{%- set restyled.calls = restyled.calls + [CALL] %}{%- endfor %}{%- set content = message.content or '' %}"
    "{%- set restyled.messages = restyled.messages + [MESSAGE if restyled.calls else message] %}"
    "{%- endfor %}{%- set messages = restyled.messages %}"
)
_CALL_AND_MESSAGE = {
    "with JSON arguments": (
        "{'type': 'function', 'function': {'name': function.name, 'arguments': arguments} }",
        "{'role': 'assistant', 'content': content, 'tool_calls': restyled.calls}",
    ),
    "in the text": (
        r"""'<tool_call>\n{"name": ' ~ (function.name | tojson) ~ ', "arguments": ' ~ arguments ~ '}\n</tool_call>'""",
        r"{'role': 'assistant', 'content': (([content] if content else []) + restyled.calls) | join('\n')}",
    ),
}


def own(tokenizer: PreTrainedTokenizerBase) -> str:
    return tokenizer.get_chat_template() if tokenizer.chat_template else ""


def as_trained(tokenizer: PreTrainedTokenizerBase, chat_settings: ChatSettings) -> str:
    """Return the template that gives a request the run's system prompt and tools, unless it brings others."""
    if not tokenizer.chat_template:
        return ""
    parts = [default_system(chat_settings.system)] if chat_settings.system else []
    if chat_settings.tools:
        parts.append(_default_tools(chat_settings.tools))
    if chat_settings.has_tools and (forms := _CALL_AND_MESSAGE.get(Template(tokenizer).call_style)):
        parts.append(_RESTYLED_CALLS.replace("CALL", forms[0]).replace("MESSAGE", forms[1]))
    return "".join(parts) + own(tokenizer)


def for_vllm(tokenizer: PreTrainedTokenizerBase, chat_settings: ChatSettings) -> str:
    template = as_trained(tokenizer, chat_settings)
    return _WITHOUT_NULLS + template if template and chat_settings.has_tools else template


def default_system(system: str) -> str:
    """Return the Jinja that adds the system prompt `system` to a chat that has none."""
    return (
        "{%- if not messages | selectattr('role', 'equalto', 'system') | list %}"
        f"{{%- set messages = [{_literal({'role': 'system', 'content': system})}] + messages %}}"
        "{%- endif %}"
    )


def _default_tools(tools: list[dict[str, Any]]) -> str:
    """Return the Jinja that writes `tools` just as they are, for a request that has none or has those."""
    functions = [tool["function"] for tool in tools]
    essentials = [[one["name"], one.get("description") or "", one.get("parameters") or {}] for one in functions]
    condition = f"not tools or (given.tools | tojson) == ({_literal(essentials)} | tojson)"
    return f"{_ESSENTIALS}{{%- if {condition} %}}{{%- set tools = {_literal(tools)} %}}{{%- endif %}}"


def _literal(value: Any) -> str:
    """Return a JSON value in Jinja. `repr` would write some spaces with escapes that llama.cpp does not know."""
    if isinstance(value, str):
        return f"'{value.translate(_ESCAPES)}'"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return repr(value)
