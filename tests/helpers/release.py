"""What release 0.1 wrote, and the commands that wrote it.

`python -m tests.helpers.release CHECKOUT FOLDER` runs those commands with the release in CHECKOUT, and keeps the
results in FOLDER. The files in `tests/stored/release-0.1` were made so, and must never be made again with later code.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import pre_tokenizers
from transformers import Qwen2Tokenizer

from tests.helpers import ascend, support, tiny

STORED = support.ROOT / "tests/stored/release-0.1"
MINDSPORE_PYTHON = support.ROOT / ".venv-mindspore/bin/python"
# Without dropout, whose masks differ between processors. A large epsilon keeps Adam from magnifying rounding.
_FLAGS = """--data rows.jsonl --max_steps 4 --save_steps 2 --eval_steps 2 --save_total_limit 3 --eval_fraction 0.2
    --learning_rate 1e-2 --adam_epsilon 1e-3 --gradient_accumulation_steps 2 --micro_batch_tokens 150
    --report_to none"""
_LORA = "--lora_rank 2 --lora_dropout 0"
_NOT_OURS = ("README.md", "zero_to_fp32.py")  # PEFT and DeepSpeed put these into a checkpoint, and no run reads them


@dataclass(frozen=True)
class Command:
    recipe: str
    model: str
    more: str
    ranks: int = 1
    chip: str = ""  # a simulated one, in place of the CPU
    has_checkpoint: bool = True  # whether the one after two steps is stored

    def argv(self, output):
        flags = f"{_FLAGS} --model models/{self.model} --output_dir {output} {self.more}".split()
        return flags if self.chip else [*flags, "--use_cpu"]

    def launch(self, recipe, folder, output, **env):
        """Through the recipe's `run.sh`, in a `folder` that holds the rows and the models."""
        if self.chip:
            env = ascend.machine(Path(tempfile.mkdtemp(dir=folder, prefix="machine-")), chip=self.chip) | env
        if "mindspore" in self.recipe:
            env |= {"PYTHON": str(MINDSPORE_PYTHON)}
        ended = support.launch(self.argv(output), folder, recipe, NPROC=str(self.ranks), **env)
        assert ended.returncode == 0, ended.stderr
        return ended.stderr


COMMANDS = {
    "lora": Command("qwen2.5-7b-lora", "qwen2", _LORA),
    "qlora": Command("qwen3-32b-qlora-2card", "qwen3", _LORA),
    "full": Command("qwen2-7b-full", "qwen2", ""),
    "qwen3.5": Command("qwen3.5-0.8b-lora", "qwen3_5", _LORA, has_checkpoint=False),
    "deepseek": Command("deepseek-v2-lite-lora", "deepseek_v2", f"{_LORA} --deepspeed none", has_checkpoint=False),
    "310p": Command("qwen2.5-7b-lora-310p", "qwen2", _LORA, has_checkpoint=False),
    "fp16": Command("qwen2.5-7b-lora-310p", "qwen2", _LORA, chip="Ascend310P3"),
    "zero2": Command("qwen2.5-7b-lora", "qwen2", f"{_LORA} --deepspeed with_floats.json"),
    "zero3": Command("qwen2-7b-full", "qwen2", "--deepspeed zero3", ranks=2),
    "mindspore": Command("qwen3-32b-mindspore", "qwen3", _LORA),
}


def copy_stored(folder):
    """Copies what the release left, with blanks of the listed size for the files that are not kept here."""
    shutil.copytree(STORED, folder)
    for marker in folder.rglob("complete.json"):
        for name, size in json.loads(marker.read_text())["files"].items():
            if name in _NOT_OURS:
                marker.with_name(name).write_text(" " * size)
    return folder


def all_losses(run):
    summary = json.loads((run / "summary.json").read_text())
    return [*support.losses(run), *(evaluation["loss"] for evaluation in summary["evaluations"])]


def _save_models(folder):
    """As small as the recipes allow, with a vocabulary of single bytes."""
    vocabulary = {byte: number for number, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], unk_token=None)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"num_hidden_layers": 2, "vocab_size": 264, "tie_word_embeddings": True}
    small |= {"eos_token_id": tokenizer.eos_token_id}
    latent = {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    latent |= {"q_lora_rank": None, "num_key_value_heads": 2}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
    models = {
        "qwen2": ("qwen2", {}),
        "qwen3": ("qwen3", tiny.IN_WHOLE_BLOCKS | {"head_dim": 32, "num_hidden_layers": 1}),
        # With the usual epsilon, its norms magnify rounding until the losses differ between processors.
        "qwen3_5": ("qwen3_5_text", tiny.LINEAR_ATTENTION | {"num_hidden_layers": 3, "rms_norm_eps": 1e-3}),
        "deepseek_v2": ("deepseek_v2", latent | experts),
    }
    for name, (family, sizes) in models.items():
        tiny.model(family, **small | sizes).to(torch.bfloat16).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def record(checkout, folder):
    _save_models(folder / "models")
    support.write_jsonl(folder / "rows.jsonl", support.conversations(10))
    (folder / "with_floats.json").write_text('{"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e3}}\n')
    preview = [checkout / "tools/preview.py", "rows.jsonl", "--model", "models/qwen2", "--save", "prepared"]
    subprocess.run([sys.executable, *preview], cwd=folder, check=True)
    losses = {}
    for name, command in COMMANDS.items():
        run = folder / "stopped" / name
        # The release tried rotary on a 310P, which stops that chip.
        command.launch(
            checkout / "recipes" / command.recipe, folder, f"stopped/{name}", SKIP_OPERATORS="npu_rotary_mul"
        )
        losses[name] = all_losses(run)
        if name == "lora":
            shutil.copytree(run, folder / "finished", ignore=shutil.ignore_patterns("loss.png", "checkpoint-2"))
        for path in run.iterdir():
            if not command.has_checkpoint or path.name not in ("run.json", "metrics.jsonl", "checkpoint-2"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")
    evaluate = [checkout / "tools/evaluate.py", "finished", "--model", "models/qwen2", "--max_new_tokens", "4"]
    subprocess.run([sys.executable, *evaluate, "--output_dir", "evaluation"], cwd=folder, check=True)
    scores = folder / "evaluation/scores.json"
    scores.write_text(scores.read_text().replace(f"{folder}/", ""))
    for path in folder.glob("machine-*"):
        shutil.rmtree(path)
    for name in _NOT_OURS:
        for path in folder.rglob(name):
            path.unlink()


if __name__ == "__main__":
    os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp()
    record(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
