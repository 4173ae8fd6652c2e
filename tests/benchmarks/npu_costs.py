"""FLOPs, bytes moved, launches and host waits for each trained token on the simulated NPU, beside stock transformers.

These are counts, not times. See docs/benchmarks.md.
"""

import argparse
import contextlib
import copy
import io
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

if __name__ == "__main__" and "ASCEND_HOME_PATH" not in os.environ:  # torch finds the simulator as it is imported
    simulator = str(Path(__file__).resolve().parents[1] / "simulated_npu")
    env = os.environ | {"PYTHONPATH": simulator, "ASCEND_HOME_PATH": "simulated", "DS_ACCELERATOR": "npu"}
    os.execve(sys.executable, [sys.executable, "-m", __spec__.name, *sys.argv[1:]], env)

import torch
import torch_npu
from peft import LoraConfig, get_peft_model
from torch_npu import costs, kernels
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from ascend_recipes.base.fetching import model_files
from ascend_recipes.devices.hardware import Device
from ascend_recipes.models import preparing
from common.training.trainer import PackedTrainer
from tests.benchmarks import families
from tests.helpers import support

CARD = Device("npu", "Ascend910B2", "bf16")
COUNTS = {"flops": ("GFLOPs", 1e9), "bytes": ("MB moved", 1e6), "launches": ("Launches", 1), "waits": ("Waits", 1)}
STEP = 8


def fused_attention(module, query, key, value, attention_mask, scaling, **_):
    """Stock's SDPA is one fused kernel on a real card too. The simulator counts its FLOPs only in this form."""
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    ends = {"actual_seq_qlen": [len(query)], "actual_seq_kvlen": [len(key)]}
    options = {"atten_mask": module.config.mask(), "scale": scaling, "sparse_mode": 3, **ends}
    return torch_npu.npu_fusion_attention(query, key, value, query.shape[1], "TND", **options)[0][None], None


def build(config, layers, dropout):
    config = copy.deepcopy(config)
    config.num_hidden_layers, config.layer_types = layers, config.layer_types[:layers]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=CARD.dtype)
        model = get_peft_model(model, LoraConfig(r=16, lora_dropout=dropout, target_modules="all-linear"))
    model.to_empty(device=CARD.own)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.zero_()
    return model


def one_step(trainer, batches):
    """Forward and backward, through the trainer's own `training_step`. The update is the same for both."""
    trainer.current_gradient_accumulation_steps = len(batches)
    before = costs.TOTALS.copy()
    for batch in batches:
        with torch.autocast("npu", CARD.dtype):
            trainer.training_step(trainer.model, batch)
    return costs.TOTALS - before


def ours(model, samples, args, device, counting=contextlib.nullcontext):
    fast = preparing.make_ready(model, 2048, False, device)
    trainer = PackedTrainer(model=model, args=args, fast=fast, micro_batch_tokens=2048)
    with counting():
        return one_step(trainer, [{"step": trainer.builder(samples)}])


def stock(model, samples, args, device, counting=contextlib.nullcontext):
    """One sample at a time, which has no padding. Experts run one by one, as torch's grouped product has no kernel."""
    model.set_experts_implementation("eager")
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device.own)
    AttentionInterface.register("fused", fused_attention)
    model.set_attn_implementation("fused")
    model.config.mask, model.config.use_cache = lambda: mask, False
    sequences = [sequence for sample in samples for sequence in sample]
    batches = [{name: torch.tensor([list(vars(s)[name])]) for name in ("input_ids", "labels")} for s in sequences]
    with counting():
        return one_step(Trainer(model, args), batches)


@contextlib.contextmanager
def without_products():
    """The counts do not depend on the numbers, and a 7B's products would take minutes."""

    def zeros_for_a_product(operator, name, args, kwargs):
        if name not in ("mm", "addmm") or "out" not in kwargs:
            return real(operator, name, args, kwargs)
        return kwargs["out"].resize_(len(args[-2]), args[-1].shape[1]).zero_()

    real, kernels._on_host = kernels._on_host, zeros_for_a_product
    try:
        yield
    finally:
        kernels._on_host = real


def count(contender, config, samples, dropout):
    """Of the whole model, from its first two and three layers: each further one adds the same."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        args = TrainingArguments(folder, report_to="none")
        models = (build(config, layers, dropout) for layers in (2, 3))
        two, three = (contender(model, samples, args, CARD, without_products) for model in models)
    return Counter({name: two[name] + (config.num_hidden_layers - 2) * (three[name] - two[name]) for name in COUNTS})


def count_a_family(contender, model, samples, dropout):
    """With real products, since a router's numbers decide which experts run."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=CARD.dtype)
        adapted = families.with_the_usual_lora(loaded, dropout).to(CARD.own)
        return contender(adapted, samples, TrainingArguments(folder, report_to="none"), CARD)


def print_rows(title, found, samples):
    trained = sum(sequence.supervised for sample in samples for sequence in sample)
    for contender, totals in zip(("Ours", "transformers with PEFT"), found, strict=True):
        cells = [f"{totals[name] / unit / trained:.4g}" for name, (_, unit) in COUNTS.items()]
        print(f"| {title} | {contender} | {' | '.join(cells)} |")
    print(f"| | Theirs over ours | {' | '.join(f'{found[1][name] / found[0][name]:.2f}' for name in COUNTS)} |")


def compare_the_families(path, dropout):
    for name in families.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model = families.save_model(folder, name)
            samples = families.samples_of(model, path)[:STEP]
            found = [count_a_family(contender, model, samples, dropout) for contender in (ours, stock)]
        print_rows(f"{path.stem}, {name}", found, samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--model", default=support.SHARED / "models/Qwen2.5-7B-Instruct", help="only its config")
    parser.add_argument("--tokenizer", default=support.SHARED / "models/tokenizer-qwen2.5")
    parser.add_argument("--lora_dropout", type=float, default=0.05)
    parser.add_argument("--families", action="store_true", help="count the tiny models of families.py instead")
    options = parser.parse_args()
    print(f"| Workload | | {' | '.join(title for title, _ in COUNTS.values())} |\n" + "|---" * 6 + "|")
    for path in options.workloads:
        if options.families:
            compare_the_families(path, options.lora_dropout)
            continue
        config = AutoConfig.from_pretrained(options.model)
        tokenizer = model_files.load_tokenizer(str(options.tokenizer))
        data = support.prepare(tokenizer, path, eval_fraction=0).train
        samples = [data[index] for index in range(STEP)]
        found = [count(contender, config, samples, options.lora_dropout) for contender in (ours, stock)]
        print_rows(path.stem, found, samples)


if __name__ == "__main__":
    main()
