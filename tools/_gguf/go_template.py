"""The chat template in Go's language, which is all that Ollama reads.

Jinja can't be translated in general. But a chat template writes fixed text before, between and after the messages, and
which text depends on their roles. We find that text by rendering chats with a placeholder for each message.
"""

import json
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from ascend_recipes.base.console import say
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.answer_text import NO_REASONING
from ascend_recipes.runs.serving.chat_settings import ChatSettings
from common.tokenization.template import Template

from _gguf.vocabulary import adds_a_start_token

_PLACEHOLDER = "\ufdd2"  # a Unicode noncharacter
_A_TOOL = {"type": "function", "function": {"name": "a_tool", "description": "", "parameters": {"type": "object"}}}
# Ollama takes the tags of calls and of reasoning from the bare text around these two fields.
_CALLS = r"""{{- if .ToolCalls }}{{ $gap := and .Content "\n" }}
{{- range .ToolCalls }}{{ $gap }}{{ $gap = "\n" }}<tool_call>
{"name": {{ json .Function.Name }}, "arguments": { {{- $comma := "" }}
{{- range $key, $value := .Function.Arguments }}{{ $comma }}{{ $comma = ", " }}{{ json $key }}: {{ json $value }}
{{- end -}} }}
</tool_call>{{ end }}{{ end }}"""
_REASONING = """{{- if and .Thinking (gt $i $lastQuestion) }}<think>
{{ .Thinking }}
</think>

{{ end }}"""
_LAST_QUESTION = """{{- $lastQuestion := 0 }}
{{- range $i, $message := .Messages }}{{ if eq .Role "user" }}{{ $lastQuestion = $i }}{{ end }}{{ end }}"""

Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class _Probe:
    """Renders chats whose messages are placeholders."""

    template: Template
    start_token: str  # which the tokenizer adds by itself

    def around(self, roles: str, tools: Tools = None, thinking: bool = False) -> list[str]:
        """Return the text before each message of a prompt with these roles, and that after the last."""
        chat = [{"role": role, "content": _PLACEHOLDER} for role in roles.split()]
        return self.template.prompt(chat, tools, thinking).removeprefix(self.start_token).split(_PLACEHOLDER)


def translate(tokenizer: PreTrainedTokenizerBase, chat_settings: ChatSettings, default_system: str | None) -> str:
    """Return the Go template that writes the run's prompts. `default_system` is for a chat that brings none."""
    template = Template(tokenizer, chat_settings.closes_reasoning)
    probe = _Probe(template, tokenizer.bos_token if adds_a_start_token(tokenizer) else "")
    takes_calls = _takes_calls(probe)
    if chat_settings.has_tools and not takes_calls:
        say("Warning: Ollama can't be told this template's form of tool calls. For tools, use llama-server.")
    separators, endings = _separators(probe, takes_calls)
    parses_reasoning = chat_settings.has_reasoning and "</think>" in tokenizer.get_added_vocab()

    lines = [f"{{{{- $system := or .System {literal(default_system or '')} }}}}"]
    lines += _opening(probe, chat_settings.tools, takes_calls)
    lines += [_LAST_QUESTION] if parses_reasoning else []
    lines += ['{{- $last := "" }}', '{{- range $i, $message := .Messages }}{{ if ne .Role "system" }}']
    for (earlier, role), text in separators.items():
        lines.append(f'{{{{- if and (eq $last "{earlier}") (eq .Role "{role}") }}}}{_write(text)}{{{{ end }}}}')
    lines += [_REASONING] if parses_reasoning else []
    lines += ["{{- .Content }}", *([_CALLS] if takes_calls else []), "{{- $last = .Role }}", "{{- end }}{{ end }}"]
    for role, text in endings.items():
        lines.append(f'{{{{- if eq $last "{role}" }}}}{_write(text)}{{{{ end }}}}')
    return "\n".join([*lines, *_start_of_the_answer(probe, parses_reasoning)])


def literal(text: str) -> str:
    """Return the text as a Go string, in which braces mean nothing, and which a Modelfile's quotes can hold."""
    escaped = {'"': r"\x22", "\\": r"\\", "\n": r"\n"}
    parts = (escaped.get(one) or (one if one.isprintable() else f"\\U{ord(one):08x}") for one in text)
    return f'"{"".join(parts)}"'


def _write(text: str) -> str:
    return f"{{{{ {literal(text)} }}}}"


def _takes_calls(probe: _Probe) -> bool:
    """Whether calls are trained as <tool_call> JSON, and the template takes their results."""
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    try:
        written = probe.template.answer({"role": "assistant", "content": "", "tool_calls": [call]}, "")
        shows_results = len(probe.around("user assistant tool tool")) == 5
    except BadRow:
        return False
    return shows_results and '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>' in written


def _opening(probe: _Probe, own_tools: Tools, takes_calls: bool) -> list[str]:
    """Return what comes before the first question. The run's own tools are written just as they were trained."""
    if not takes_calls:
        return [_up_to_the_question(probe, own_tools)]
    if not probe.template.shows_tools:  # Ollama refuses a request's tools unless the template names the field
        return ["{{- if .Tools }}{{ end }}", _up_to_the_question(probe, own_tools)]
    names = "".join(f"{tool['function']['name']} " for tool in own_tools or ())
    return [
        '{{- $names := "" }}{{ range .Tools }}{{ $names = print $names .Function.Name " " }}{{ end }}',
        f"{{{{- if and .Tools (ne $names {literal(names)}) }}}}",
        _up_to_the_question(probe, [_A_TOOL]),
        "{{- else }}",
        _up_to_the_question(probe, own_tools),
        "{{- end }}",
    ]


def _up_to_the_question(probe: _Probe, tools: Tools) -> str:
    def write(text: str) -> str:
        """Write the text, with the request's tools, a line each, in place of the one that stands for them."""
        before, found, after = text.partition("\n" + json.dumps(_A_TOOL))
        listing = r'{{ range .Tools }}{{ "\n" }}{{ json . }}{{ end }}'
        return _write(before) + listing + _write(after) if found else _write(text)

    without_a_system = write(probe.around("user", tools)[0])
    try:
        before, after, _ = probe.around("system user", tools)
    except (BadRow, ValueError):  # the template has no place for one
        return '{{- "" }}' + without_a_system
    with_a_system = write(before) + "{{ $system }}" + write(after)
    return f"{{{{- if $system }}}}{with_a_system}\n{{{{- else }}}}{without_a_system}{{{{ end }}}}"


def _separators(probe: _Probe, takes_calls: bool) -> tuple[dict[tuple[str, str], str], dict[str, str]]:
    """Return the text between two messages, by their roles, and that after the last one, by its role."""
    _, asked, answered, _ = probe.around("user assistant user")
    separators, endings = {("user", "assistant"): asked, ("assistant", "user"): answered}, {"user": asked}
    if takes_calls:
        _, _, called, between, returned, _, _ = probe.around("user assistant tool tool assistant user")
        separators |= {("assistant", "tool"): called, ("tool", "tool"): between, ("tool", "assistant"): returned}
        separators["tool", "user"] = probe.around("user assistant tool user")[3]
        endings["tool"] = returned
    return separators, endings


def _start_of_the_answer(probe: _Probe, parses_reasoning: bool) -> list[str]:
    """Return what a prompt has beyond the text before an earlier answer: the opening of reasoning, or an empty one."""
    asked = probe.around("user assistant user")[1]
    opened, closed = (probe.around("user", thinking=thinking)[1].removeprefix(asked) for thinking in (True, False))
    # Where every trained answer began with an empty block, the prompt can hold it.
    if "</think>" not in closed and "</think>" in probe.template.answer({"role": "assistant", "content": "!"}, closed):
        closed += "\n</think>\n\n" if "<think>" in closed else NO_REASONING
    chosen = f"{{{{ if .Think }}}}{_write(opened)}{{{{ else }}}}{_write(closed)}{{{{ end }}}}"
    start = chosen if parses_reasoning else _write(closed)
    return [f'{{{{- if ne $last "assistant" }}}}{start}{{{{ end }}}}'] if opened or closed else []
