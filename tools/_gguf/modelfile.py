"""The Modelfile: what Ollama needs beside the weights, in order to answer as the run was trained to."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ascend_recipes.data.samples.vocabulary import stop_tokens
from ascend_recipes.runs.serving import stock_files
from ascend_recipes.runs.serving.chat_settings import ChatSettings
from common.tokenization.template import Template

from _gguf import go_template


def sampling_defaults(folder: Path, chat_settings: ChatSettings) -> dict[str, float]:
    """Return the settings with which to sample: the maker's, or for a classifier a temperature of 0."""
    published = stock_files.as_judged(folder, chat_settings)
    return {name: published[name] for name in ("temperature", "top_k", "top_p") if published.get(name) is not None}


def text(
    tokenizer: PreTrainedTokenizerBase, chat_settings: ChatSettings, context_length: int, sampling: dict[str, float]
) -> str:
    lines, stops = ["FROM ./model.gguf", ""], stop_tokens(tokenizer)
    if tokenizer.chat_template:
        stops.append(Template(tokenizer).end_of_turn)
        has_its_own_line = bool(chat_settings.system) and _can_be_quoted(chat_settings.system or "")
        template = go_template.translate(tokenizer, chat_settings, None if has_its_own_line else chat_settings.system)
        lines += [f'SYSTEM """{chat_settings.system}"""', ""] if has_its_own_line else []
        lines += [f'TEMPLATE """{template}"""', ""]
    else:
        lines += ['TEMPLATE """{{ .Prompt }}"""', ""]
    lines += [f'PARAMETER stop "{stop}"' for stop in dict.fromkeys(stops)]
    lines += [f"PARAMETER num_ctx {context_length}"]
    lines += [f"PARAMETER {name} {value:g}" for name, value in sampling.items()]
    lines += ["# Ollama's default is 1.1. Training and evaluation had no penalty.", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """Whether a Modelfile keeps this text as it is. It has no escapes, and drops what it takes for unprintable."""
    return '"""' not in f'"{text}"' and text.replace("\n", "").replace("\t", "").isprintable()
