"""Finished runs for the tools that come after training, and what stock transformers and PEFT make of them."""

import json
import shutil

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import support, tiny
from tests.helpers.support import FULL, RECIPE, ROOT

EVALUATE, CHAT, MERGE, EXPORT = (ROOT / f"tools/{name}.py" for name in ("evaluate", "chat", "merge", "export_onnx"))
PREDICT, GGUF = ROOT / "tools/predict.py", ROOT / "tools/export_gguf.py"
KINDS = {"lora": [], "qlora": ["--quantize", "nf4"], "full": []}


def finished(model, folder, kind="lora", *flags, rows=None):
    data = support.write_jsonl(folder / "rows.jsonl", rows or support.conversations(24))
    flags = [
        "--eval_fraction",
        0.34,
        "--learning_rate",
        5e-3,
        "--report_to",
        "none",
        "--eval_steps",
        1000,
        *KINDS[kind],
        *flags,
    ]
    support.train(model, data, folder / "run", *flags, recipe=FULL if kind == "full" else RECIPE)
    return folder / "run"


def copied(run, folder):
    return shutil.copytree(run, folder / "copy", ignore=shutil.ignore_patterns("evaluation"))


def read(path):
    return json.loads(path.read_bytes())


def stock(run, **options):
    if not (run / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(run, dtype=torch.float32)
    base = read(run / "adapter_config.json")["base_model_name_or_path"]
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **options)
    if (run / "tokenizer.json").exists() and model.get_input_embeddings().num_embeddings < tiny.VOCABULARY:
        model.resize_token_embeddings(len(AutoTokenizer.from_pretrained(run)))  # it has no spare rows for new tokens
    return PeftModel.from_pretrained(model, run)


def prompt_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def greedy(model, tokenizer, messages, most, **options):
    ids = torch.tensor([prompt_ids(tokenizer, messages, **options)])
    written = model.generate(input_ids=ids, max_new_tokens=most, do_sample=False)[0, ids.shape[1] :].tolist()
    return tokenizer.decode(written[:-1] if written[-1] == tokenizer.eos_token_id else written)


def exchanges(run):
    """For each held-out answer, the messages before it."""
    chats = [row["messages"] for row in support.read_jsonl(run / "heldout.jsonl")]
    return [chat[:i] for chat in chats for i, message in enumerate(chat) if message["role"] == "assistant"]
