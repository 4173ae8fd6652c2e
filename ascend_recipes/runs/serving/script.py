"""`serve.sh`, which starts vLLM on a merged model or an unmerged adapter, and the files that go with it."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedTokenizerBase

from ascend_recipes.base import chips
from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import adapter_config, yarn
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.samples.chat_format import ChatFormat, ChatTemplate
from ascend_recipes.runs.serving import access, base_check, limits, template
from ascend_recipes.runs.serving.chat_settings import ChatSettings

_SCRIPT = """#!/usr/bin/env bash
# Serves this model with vllm-ascend, or with vLLM on CUDA, on an OpenAI-style API. Arguments go on to `vllm serve`.
# To change a default: CARDS=4 PORT=8080 bash serve.sh
# To let other machines in: VLLM_API_KEY=A_LONG_SECRET SERVE_HOST=0.0.0.0 bash serve.sh
set -euo pipefail
here=$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)
fail() {{
  echo "Error: $1" >&2
  exit 1
}}
vllm=$(command -v vllm) ||
  fail "vllm is not installed. Run this in vllm-ascend's image, or in an environment of its own."

# This machine may not be the one that trained. vllm-ascend is built for one kind of chip, and its _build_info.py names
# that. The file is only read, because an import is slow. Without vllm-ascend, ascend_build is empty.
python=$(dirname "$(readlink -f "$vllm")")/python3
[ -x "$python" ] || python=python3
package=$("$python" -c 'import importlib.util as u; print(u.find_spec("vllm_ascend").origin)' 2>/dev/null) || true
ascend_build=$(cat "${{package%/*}}/_build_info.py" 2>/dev/null) || true
{checks}
export PYTORCH_NPU_ALLOC_CONF=${{PYTORCH_NPU_ALLOC_CONF-expandable_segments:True}}
{finding_the_model}

{for_the_chip}
flags+=(
{flags}
)

{access}
exec vllm serve "$model" "${{flags[@]}}" "$@"
"""
_FINDING_THE_BASE = r"""
{base}
path=${{here//\\/\\\\}}  # as a JSON string
path=${{path//\"/\\\"}}"""
_FOR_THE_CHIP = """cards={cards} dtype={dtype} flags=()  # for cards of {gib:g} GB
if [[ $ascend_build == *310[Pp]* ]]; then  # which has {gib_of_a_310p:g} GB, and no bf16
  cards={cards_of_a_310p} dtype=float16 flags=(--additional-config {config_on_a_310p})
fi"""
# A build from a shallow clone calls itself 0.1, so only a release's number is believed.
_VERSION_CHECK = r"""
version=$("$python" -c 'from importlib.metadata import version; print(version("vllm"))' 2>/dev/null) || true
if [[ $version =~ ^0\.([0-9][0-9])\. ]] && [ "${{BASH_REMATCH[1]}}" -lt {minor} ]; then
  fail "vLLM $version has no class for Qwen3.5 without its vision tower. Install vLLM {first} or later."
fi"""
_PICTURES_IN_A_CHAT = 4
_REASONING_PARSERS = {"<|im_start|>": "qwen3", "[gMASK]": "glm45"}  # by a mark in the chat template
_W8A8_CHECK = """[ -n "$ascend_build" ] ||
  fail "These 8-bit weights are for vllm-ascend, which is not installed. On other cards, serve the run's merge.\""""


@dataclass(frozen=True)
class ServedModel:
    """What `serve.sh` depends on, merged or not."""

    name: str
    chat_format: ChatFormat
    chat_settings: ChatSettings
    weights: int  # how many
    chip: str = ""  # that trained it. Unless a 310P serves, the script is set for that one, or else for one of 64 GB
    yarn_factor: float | None = None
    w8a8_bytes: int | None = None  # of the weights, if they are in 8 bits

    @property
    def bytes(self) -> int:
        return self.w8a8_bytes or 2 * self.weights


def write_for_a_model(folder: Path, served: ServedModel, is_bf16: bool) -> None:
    """Write `serve.sh` beside a whole model. Weights with more digits than bf16's are served in fp16."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    flags = [shlex.quote(f"--served-model-name={served.name}"), *_flags(folder, served, config)]
    checks = _version_checks(config)
    if served.w8a8_bytes:
        flags.append("--quantization ascend")
        checks.append(_W8A8_CHECK)
    script = _SCRIPT.format(
        checks="\n".join(checks),
        finding_the_model="model=$here",
        for_the_chip=_for_the_chip(served, config, is_bf16),
        access=access.shell(),
        flags=_indented(flags),
    )
    _write(folder, script)


def write_for_an_adapter(folder: Path, served: ServedModel, base: ModelSource) -> None:
    """Write `serve.sh` beside an adapter. Where it can't be served unmerged, the script says what to do."""
    adapter = adapter_config.read(folder)
    if obstacle := limits.obstacle_to_serving_unmerged(adapter):
        message = shlex.quote(f"Error: vLLM can't load an adapter with {obstacle}. {_merge_it()}")
        _write(folder, f"#!/usr/bin/env bash\necho {message} >&2\nexit 1\n")
        return
    config = yarn.stretch(AutoConfig.from_pretrained(base.folder(), trust_remote_code=False), served.yarn_factor)
    rank = limits.lora_rank_for(adapter["r"])
    module_start = shlex.quote(f'{{"name": {json.dumps(served.name)}, "path": "')
    flags = [
        shlex.quote(f"--served-model-name={served.name}-base"),
        f"--enable-lora --max-lora-rank {rank}",
        f"""--lora-modules {module_start}"$path"'"}}'  # the name that a request gives as its model""",
        "--generation-config \"$here\"  # the run's, and not its base's",
        *_flags(folder, served, config),
    ]
    if served.yarn_factor:
        flags.append(f"--hf-overrides {shlex.quote(json.dumps(_yarn_overrides(config)))}")
    script = _SCRIPT.format(
        checks="\n".join([*_version_checks(config), *_adapter_checks(adapter["r"])]),
        finding_the_model=_FINDING_THE_BASE.format(base=base_check.shell(base)),
        for_the_chip=_for_the_chip(served, config, is_bf16=True),
        access=access.shell(),
        flags=_indented(flags),
    )
    _write(folder, script)


def _merge_it(*more: str) -> str:
    return f"Merge it with {tool('merge', 'RUN OUT', *more)}, and run OUT/serve.sh."


def _version_checks(config: Any) -> list[str]:
    """Return the shell that stops the script under a vLLM that is too old for this model."""
    if not any(map(limits.is_text_only_qwen3_5, config.architectures or ())):
        return []
    first = limits.FIRST_VLLM_FOR_TEXT_ONLY_QWEN3_5
    return [_VERSION_CHECK.format(first=first, minor=first.removeprefix("0."))]


def _adapter_checks(rank: int) -> list[str]:
    """Return the shell that stops the script where vllm-ascend can't serve the adapter unmerged."""
    on_a_310p = f"{limits.NO_ADAPTERS_ON_A_310P}. {_merge_it('--dtype fp16')}"
    checks = [f"[[ $ascend_build != *310[Pp]* ]] || fail {shlex.quote(on_a_310p)}"]
    if obstacle := limits.rank_obstacle_on_ascend(rank):
        checks.append(f'[ -z "$ascend_build" ] || fail {shlex.quote(f"{obstacle}. {_merge_it()}")}')
    return checks


def _for_the_chip(served: ServedModel, config: Any, is_bf16: bool) -> str:
    """Return the shell that sets the number of cards, the precision and the first flags."""
    chip = chips.ASCEND.get(served.chip, chips.ASCEND["Ascend910B2"])
    a_310p = chip if chip.name.startswith("Ascend310P") else chips.ASCEND["Ascend310P3"]
    return _FOR_THE_CHIP.format(
        cards=_cards_needed(chip, served.bytes, config),
        dtype="bfloat16" if is_bf16 and chip.is_a2_or_later else "float16",
        gib=chip.gib,
        gib_of_a_310p=a_310p.gib,
        cards_of_a_310p=_cards_needed(a_310p, served.bytes, config),
        config_on_a_310p=shlex.quote(json.dumps(limits.CONFIG_ON_A_310P)),
    )


def _cards_needed(chip: chips.Chip, weight_bytes: int, config: Any) -> int:
    """Return the fewest cards that split the heads evenly, and hold the weights with room for the cache."""
    splits = [cards for cards in (1, 2, 4, 8) if config.get_text_config().num_attention_heads % cards == 0]
    return next((cards for cards in splits if weight_bytes / cards < 0.7 * chip.gib * 2**30), splits[-1])


def _flags(folder: Path, served: ServedModel, config: Any) -> list[str]:
    """Return the flags that both kinds of script have, and write the template that they name."""
    config, chat_settings = config.get_text_config(), served.chat_settings
    stretched = f"  # with the run's YaRN factor, {served.yarn_factor:g}" if served.yarn_factor else ""
    sampling = {"repetition_penalty": 1.0} | ({"temperature": 0} if chat_settings.answers_with_a_label else {})
    flags = [
        '--tensor-parallel-size "${CARDS:-$cards}" --dtype "$dtype"',
        f"--max-model-len {chat_settings.context_length(config)}{stretched}",
        f"--override-generation-config '{json.dumps(sampling)}'  # as in training and evaluation",
    ]
    try:
        trained = served.chat_format.template(chat_settings.closes_reasoning)
    except UserError:  # it learnt plain text, and is asked through the API of completions
        return flags
    flags.append(f"--enable-auto-tool-choice --tool-call-parser {_tool_parser(served.chat_format.tokenizer, trained)}")
    if picture_format := formats.of(served.chat_format.tokenizer):
        flags += _picture_flags(picture_format, chat_settings.most_pictures)
    flags += _reasoning_flags(served.chat_format, trained, chat_settings)
    with_defaults = template.for_vllm(served.chat_format, chat_settings)
    (folder / "serving_template.jinja").write_text(with_defaults, encoding="utf-8")
    flags.append('--chat-template "$here/serving_template.jinja"  # defaults to the prompt that was trained')
    return flags


def _picture_flags(picture_format: PictureFormat, most_pictures: int) -> list[str]:
    size = picture_format.settings["size"]
    # transformers 4 takes the two areas only together, and only under these names.
    limit = {"size": size} if picture_format.tile_tokens else picture_format.areas
    in_a_request = {"image": max(most_pictures, _PICTURES_IN_A_CHAT), "video": 0}
    return [
        f"--mm-processor-kwargs '{json.dumps(limit)}'  # pictures at the size that was trained",
        f"--limit-mm-per-prompt '{json.dumps(in_a_request)}'",
        "--chat-template-content-format openai  # so that each picture stays at its place in the text",
    ]


def _tool_parser(tokenizer: PreTrainedTokenizerBase, trained: ChatTemplate) -> str:
    """Return the parser of the calls that were trained. One whose tokens the vocabulary lacks fails every request."""
    source, vocabulary = template.own(tokenizer), tokenizer.get_added_vocab().keys()
    for mark, tokens, parser in (
        ("<function=", {"<tool_call>", "</tool_call>"}, "qwen3_coder"),
        ("<arg_key>", {"<tool_call>", "</tool_call>"}, "glm45"),
        ("tool▁sep", {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"}, "deepseek_v3"),
        ('"parameters": ', {"<|python_tag|>"}, "llama3_json"),
    ):
        if trained.writes_calls and mark in source and tokens <= vocabulary:
            return parser
    return "hermes"  # Qwen's format, and ours for a template that has none. It needs no token


def _reasoning_flags(chat_format: ChatFormat, trained: ChatTemplate, chat_settings: ChatSettings) -> list[str]:
    tokenizer = chat_format.tokenizer
    source, flags = template.own(tokenizer), []
    if (switch := trained.thinking_switch(chat_settings.mostly_reasons)) is not None and "enable_thinking" in source:
        flags.append(f"--default-chat-template-kwargs '{json.dumps({'enable_thinking': switch})}'")
    if not {"<think>", "</think>"} <= tokenizer.get_added_vocab().keys() or "</think>" not in source:
        return flags
    as_made = chat_format.template(closes_reasoning=False)  # a request may turn thinking on
    prompt = as_made.prompt([{"role": "user", "content": "?"}], None, chat_settings.has_reasoning)
    always_answers_with_a_block = "</think>" in as_made.answer({"role": "assistant", "content": "!"}, prompt)
    # A parser takes an answer without </think> for reasoning that was cut off, unless it knows that reasoning is off.
    if prompt.rstrip().endswith("<think>") or always_answers_with_a_block or (chat_settings.mostly_reasons and switch):
        parser = next((name for mark, name in _REASONING_PARSERS.items() if mark in source), "deepseek_r1")
        flags.append(f"--reasoning-parser {parser}")
    return flags


def _yarn_overrides(config: Any) -> dict[str, Any]:
    text = config.get_text_config()
    changes = {"rope_parameters": text.rope_parameters, "max_position_embeddings": text.max_position_embeddings}
    return changes if text is config else {"text_config": changes}


def _indented(flags: list[str]) -> str:
    return "\n".join(f"  {flag}" for flag in flags)


def _write(folder: Path, text: str) -> None:
    script = folder / "serve.sh"
    script.write_text(text, encoding="utf-8")
    script.chmod(folder.stat().st_mode & 0o777)
