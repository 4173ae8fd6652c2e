"""Time a tiny model of each family that has blocks of its own, beside stock transformers with PEFT.

See docs/benchmarks.md. `npu_costs.py --families` counts the same models on the simulated NPU.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from ascend_recipes.base.fetching import model_files
from ascend_recipes.models.families import lora_targets
from tests.helpers import support, tiny

STEP = 8
# The vocabulary stays small, so that the layers decide and not the loss in chunks.
_SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "head_dim": 64, "initializer_range": 0.02}
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 96}
_LINEAR = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "intermediate_size": 896}
_LINEAR |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {
    "Qwen3-30B-A3B": _SIZES | _EXPERTS,
    "Qwen3.5-0.8B": _SIZES | _LINEAR,
    "Qwen3.5-35B-A3B": _SIZES | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 96},
}


def save_model(folder, name):
    return tiny.save_published(Path(folder, name), name, **MODELS[name])


def with_the_usual_lora(model, dropout=0.0):
    targets = lora_targets.choose(model, lora_targets.AUTO, routed_too=False).layers
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, lora_dropout=dropout, target_modules=targets))


def samples_of(model, rows):
    return list(support.prepare(model_files.load_tokenizer(str(model)), rows, eval_fraction=0).train)


def ours(model, rows, folder):
    flags = "--num_train_epochs 1 --learning_rate 1e-9 --lora_dropout 0 --eval_fraction 0 --save_strategy no"
    summary = support.train(model, rows, folder, *flags.split(), "--dtype", "fp32", "--logging_steps", 1)
    return summary["train_seconds"], statistics.mean(support.losses(folder))


def stock(model, rows, folder, batch, experts):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, experts_implementation=experts)
    sequences = [sequence for sample in samples_of(model, rows) for sequence in sample]
    data = [{"input_ids": list(one.input_ids), "labels": list(one.labels)} for one in sequences]
    step = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": STEP // batch}
    args = TrainingArguments(folder, num_train_epochs=1, learning_rate=1e-9, save_strategy="no", use_cpu=True, **step)
    padding = DataCollatorForSeq2Seq(model_files.load_tokenizer(str(model)))
    result = Trainer(with_the_usual_lora(loaded), args, padding, data).train()
    return result.metrics["train_runtime"], result.training_loss


def best_of(rounds, contender, model, rows, *more):
    """Return the least seconds of so many rounds, and the mean loss."""
    found = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            found.append(contender(model, rows, Path(folder, "out"), *more))
    return min(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print("| Workload | Shaped like | Ours, seconds | Stock | With | Stock over ours |\n" + "|---" * 6 + "|")
    for rows, name in itertools.product(options.workloads, MODELS):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            model, kinds = save_model(folder, name), ("grouped_mm", "eager") if "A3B" in name else ("eager",)
            seconds, loss = best_of(options.rounds, ours, model, rows.resolve())
            ways = itertools.product((1, STEP), kinds)
            theirs = {way: best_of(options.rounds, stock, model, rows, *way) for way in ways}
        batch, experts = min(theirs, key=theirs.get)
        best, their_loss = theirs[batch, experts]
        assert abs(loss - their_loss) < 0.01 * their_loss, f"The losses differ: {loss} and {their_loss}"
        way = f"batch {batch}, {experts}"
        print(f"| {rows.stem} | {name} | {seconds:.1f} | {best:.1f} | {way} | {best / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
