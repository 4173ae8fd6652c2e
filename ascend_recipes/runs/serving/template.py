"""The model's chat template, behind Jinja that makes a server's prompts those of the training.

The Jinja keeps to what llama.cpp's own engine reads. The user's text stands only in string literals.
"""

from typing import Any

from transformers import PreTrainedTokenizerBase

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching.model_files import END_OF_DEFAULTS
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.runs.serving.chat_settings import ChatSettings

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
    "{%- set given = namespace(tools=[]) %}{%- for tool in tools or [] %}"
    "{%- set function = tool.function or tool %}"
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
_THINKING_ON = "{%- if enable_thinking is not defined %}{%- set enable_thinking = true %}{%- endif %}"
# llama-server sets enable_thinking for every request that does not, so there a request asks with `thinking` instead.
# Its engine is told apart by lacking `cycler`, which Jinja itself has.
_THINKING_OFF = (
    "{%- if enable_thinking is not defined or cycler is not defined %}"
    "{%- set enable_thinking = true if thinking is defined and thinking else false %}{%- endif %}"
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


def as_trained(chat_format: ChatFormat, chat_settings: ChatSettings) -> str:
    """Return the template that asks as the run did, in whatever a request leaves open."""
    return defaults(chat_format, chat_settings) + own(chat_format.tokenizer)


def defaults(chat_format: ChatFormat, chat_settings: ChatSettings) -> str:
    """Return the Jinja that gives a request the run's system prompt, tools and thinking, unless it brings others."""
    try:
        trained = chat_format.template(chat_settings.closes_reasoning)
    except UserError:  # it learnt plain text
        return ""
    parts = [default_system(chat_settings.system, trained.needs_parts)] if chat_settings.system else []
    if chat_settings.tools:
        parts.append(_default_tools(chat_settings.tools))
    if chat_settings.has_tools and (forms := _CALL_AND_MESSAGE.get(trained.call_style)):
        parts.append(_RESTYLED_CALLS.replace("CALL", forms[0]).replace("MESSAGE", forms[1]))
    switch = trained.thinking_switch(chat_settings.mostly_reasons)
    if switch is not None and "enable_thinking" in own(chat_format.tokenizer):
        parts.append(_THINKING_ON if switch else _THINKING_OFF)
    return "".join(parts) + END_OF_DEFAULTS if parts else ""


def for_vllm(chat_format: ChatFormat, chat_settings: ChatSettings) -> str:
    template = as_trained(chat_format, chat_settings)
    return _WITHOUT_NULLS + template if template and chat_settings.has_tools else template


def default_system(system: str, in_parts: bool = False) -> str:
    """Return the Jinja that adds the system prompt `system` to a chat that has none."""
    content = [{"type": "text", "text": system}] if in_parts else system
    return (
        "{%- if not messages | selectattr('role', 'equalto', 'system') | list %}"
        f"{{%- set messages = [{_literal({'role': 'system', 'content': content})}] + messages %}}"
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
