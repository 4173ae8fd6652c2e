"""A byte-level BPE tokenizer, as llama.cpp reads it."""

import json
from typing import Any

import gguf
from transformers import PreTrainedTokenizerBase

from ascend_recipes.data.samples.vocabulary import stop_ids

from _gguf.architecture import refusal

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its own code for each way of cutting text into words, and the file only names one.
_SPLITTERS = {
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    ("each digit", "GPT-2's words"): "smollm",
    ("GPT-2's words",): "gpt-2",
}


def require_supported(tokenizer: PreTrainedTokenizerBase) -> None:
    if not _splitter(_parts(tokenizer)):
        raise refusal("this one's tokenizer, which is of another kind than Qwen's and Llama 3's")


def adds_a_start_token(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]


def describe(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, rows: int) -> None:
    """Write a token for each of the embedding's `rows`, the merges, and the tokens that start and end a text."""
    parts, added = _parts(tokenizer), tokenizer.added_tokens_decoder
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for number, token in added.items():  # a server leaves control tokens out of its answers
        kinds[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    stops = stop_ids(tokenizer)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(parts))
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(rows)])
    writer.add_token_types([kinds.get(number, gguf.TokenType.UNUSED) for number in range(rows)])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in parts["model"]["merges"]])
    writer.add_eos_token_id(stops[0])
    if len(stops) > 1:
        writer.add_eot_token_id(stops[-1])
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's own engine reads all of them here
    writer.add_bos_token_id(stops[-1] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(adds_a_start_token(tokenizer))


def _parts(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Return the tokenizer as it was trained with. transformers may have built it unlike its tokenizer.json."""
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _splitter(parts: dict[str, Any]) -> str:
    """Return llama.cpp's name for the way in which this tokenizer cuts text into words, or nothing if it has none."""
    first = parts["pre_tokenizer"] or {}
    steps = first.get("pretokenizers", [first])
    is_byte_level = steps[-1].get("type") == "ByteLevel" and not steps[-1]["add_prefix_space"]
    normalizer = parts["normalizer"] or {}
    changes_text = any(one.get("type", "NFC") != "NFC" for one in normalizer.get("normalizers", [normalizer]))
    if parts["model"]["type"] != "BPE" or not is_byte_level or changes_text:
        return ""
    cuts = [
        "each digit" if step.get("individual_digits") else step.get("pattern", {}).get("Regex") for step in steps[:-1]
    ]
    if steps[-1].get("use_regex", True):
        cuts.append("GPT-2's words")
    return _SPLITTERS.get(tuple(cuts), "")
