"""Writes a tiny Qwen2 with random weights, and rows for each objective, into the folder that its argument names.

Both are the same on every machine, so the losses of two reports can be compared.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # `common`, in a checkout

import common.host_only  # noqa: F401

# isort: split
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Config, Qwen2Tokenizer

from ascend_recipes.models import loading

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Heads as wide as Qwen's, for the fused operators.
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
_ROWS = 8


def write_model(folder: Path) -> None:
    """Write the model, with a token for each byte."""
    vocabulary = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], unk_token=None)
    tokenizer.add_special_tokens({"eos_token": _SPECIAL[-1], "extra_special_tokens": _SPECIAL})
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = Qwen2Config(vocab_size=320, num_hidden_layers=2, eos_token_id=tokenizer.eos_token_id, **_SIZES)
    loading.from_config(config).save_pretrained(folder)


def write_rows(folder: Path) -> None:
    files: dict[str, list[dict[str, object]]] = {"answers": [], "pairs": [], "ratings": []}
    for number in range(_ROWS):
        asked: dict[str, object] = {"question": f"What is {number} plus {number}?"}
        good, bad = f"The sum is {2 * number}, as you can check.", "No idea!"
        files["answers"].append(asked | {"answer": good})
        files["pairs"].append(asked | {"chosen": good, "rejected": bad})
        files["ratings"].append(asked | {"answer": good if number % 2 else bad, "label": bool(number % 2)})
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    write_model(Path(sys.argv[1], "model"))
    write_rows(Path(sys.argv[1]))
