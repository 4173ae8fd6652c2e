"""`serve.sh`, which starts vllm-ascend on a merged model, and the files that it and its clients need."""

import json
import shlex
from pathlib import Path

from transformers import AutoConfig

from common.base import chips
from common.sizing.fitting import GIB
from common.tokenized.template import Template

from _shared.finished_run import Run

_THINKING = "{%- if enable_thinking is undefined %}{%- set enable_thinking = true %}{%- endif %}"
_SCRIPT = """#!/usr/bin/env bash
# Serves this model with vllm-ascend, on an OpenAI-style API. Arguments are passed on to `vllm serve`.
# To change a default: CARDS=4 HOST=0.0.0.0 PORT=8080 bash serve.sh
set -euo pipefail
here=$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)
if ! command -v vllm >/dev/null; then
  echo "Error: vllm is not installed. Run this in vllm-ascend's image, or in an environment of its own." >&2
  exit 1
fi
export PYTORCH_NPU_ALLOC_CONF=${{PYTORCH_NPU_ALLOC_CONF-expandable_segments:True}}

flags=(
{flags}
)
exec vllm serve "$here" "${{flags[@]}}" "$@"
"""


def write(folder: Path, name: str, run: Run, weights: int) -> None:
    """Write `serve.sh` into `folder`, with a chat template and `tools.json` if the run needs them.

    The script is set for the chip that trained the model, or else a 64 GB one. `weights` is the number of weights.
    """
    config, tokenizer = AutoConfig.from_pretrained(folder).get_text_config(), run.tokenizer()
    chip = chips.ASCEND.get(run.summary.get("device_name", ""), chips.ASCEND["Ascend910B2"])
    splits = [cards for cards in (1, 2, 4, 8) if config.num_attention_heads % cards == 0]
    cards = next((cards for cards in splits if 2 * weights / cards < 0.7 * chip.gib * GIB), splits[-1])
    length = min(getattr(config, "max_position_embeddings", 8192), max(8192, 2 * run.settings["max_length"]))
    yarn = f"  # config.json has the run's YaRN factor, {run.yarn_factor:g}" if run.yarn_factor else ""
    flags = [
        shlex.quote(f"--served-model-name={name}"),
        '--host "${HOST:-127.0.0.1}" --port "${PORT:-8000}"  # vllm\'s default is open to the network, with no key',
        f'--tensor-parallel-size "${{CARDS:-{cards}}}"  # for cards of {chip.gib:g} GB',
        f"--dtype {'bfloat16' if chip.is_a2_or_later else 'float16'}",
        f"--max-model-len {length}{yarn}",
        "--generation-config vllm  # the base's file would add a repetition penalty that evaluation did not have",
    ]
    if chip.name.startswith("Ascend310P"):
        flags.append("""--additional-config '{"ascend_compilation_config": {"enable_npugraph_ex": false}}'""")
    template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else ""
    for mark, parser in (("<function=", "qwen3_coder"), ("<tool_call>", "hermes"), ("tool▁sep", "deepseek_v3")):
        if mark in template:
            flags.append(f"--enable-auto-tool-choice --tool-call-parser {parser}")
            break
    is_thinking, system = run.training_rows_fact("has_reasoning", False), run.prompt["system"]
    if "</think>" in template:
        prompt = Template(tokenizer).prompt([{"role": "user", "content": "?"}], None, is_thinking).rstrip()
        # Where the prompt closes the reasoning, a parser would take the whole answer for reasoning.
        if prompt.endswith(("<think>", "<|im_start|>assistant")):
            flags.append(f"--reasoning-parser {'qwen3' if '<|im_start|>' in template else 'deepseek_r1'}")
    defaults = _THINKING if is_thinking and "enable_thinking" in template else ""
    if system:
        defaults += _with_default(system)
    if template and defaults:
        (folder / "serving_template.jinja").write_text(defaults + template, encoding="utf-8")
        flags.append('--chat-template "$here/serving_template.jinja"  # defaults to the prompt that was trained')
    if tools := run.prompt["tools"]:
        (folder / "tools.json").write_text(json.dumps(tools, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    script = folder / "serve.sh"
    script.write_text(_SCRIPT.format(flags="\n".join(f"  {flag}" for flag in flags)), encoding="utf-8")
    script.chmod(folder.stat().st_mode & 0o777)


def _with_default(system: str) -> str:
    """Return the Jinja that adds the system prompt `system` to a chat that has none.

    Jinja reads a string literal as Python does, so the text can't become part of the template.
    """
    return (
        "{%- if not messages | selectattr('role', 'equalto', 'system') | list %}"
        f"{{%- set messages = [{{'role': 'system', 'content': {system!r}}}] + messages %}}"
        "{%- endif %}"
    )
