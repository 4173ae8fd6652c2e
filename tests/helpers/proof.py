"""What every LoRA recipe must show, whatever its model and its framework."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, TrainingArguments

from ascend_recipes.base.console import printable
from ascend_recipes.base.fetching import model_files
from ascend_recipes.fast import fast_path, recompute
from common.training.trainer import PackedTrainer
from tests.helpers import results, support
from tests.helpers.reference import assert_close, gradients, stock_loss, with_lora

# With so large an epsilon and rate, Adam's first update is the gradient itself.
ONE_STEP = ["--adam_epsilon", 1e6, "--learning_rate", 1e6, "--max_grad_norm", 0, "--max_steps", 1]
ONE_STEP += ["--dtype", "fp32", "--eval_fraction", 0, "--save_strategy", "no", "--report_to", "none"]
LEARNS = ["--eval_fraction", 0.25, "--learning_rate", 1e-2, "--gradient_accumulation_steps", 3, "--eval_steps", 100]


def stock_model(folder, **options):
    """Of the class that a server would load."""
    has_a_tower = "vision_config" in results.read(folder / "config.json")
    kind = AutoModelForImageTextToText if has_a_tower else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager", **options)


def sequences(model, rows):
    data = support.prepare(model_files.load_tokenizer(str(model)), rows, eval_fraction=0)
    return [sequence for sample in data.train for sequence in sample]


@dataclass
class FirstStep:
    """One step on six rows from a random adapter, as stock transformers and PEFT take it, one sample at a time."""

    model: Path
    rows: Path
    start: Path
    loss: float
    gradients: dict

    @classmethod
    def of(cls, model, folder, targets, **options):
        rows = support.write_jsonl(folder / "six.jsonl", support.conversations(6))
        stock = with_lora(stock_model(model), targets, **options)
        stock.save_pretrained(folder / "start")
        loss = stock_loss(stock.train(), sequences(model, rows))
        loss.backward()
        found = {name: weight.grad for name, weight in stock.named_parameters() if weight.requires_grad}
        return cls(model, rows, folder / "start", loss.item(), get_peft_model_state_dict(stock, found))

    def flags(self, ranks=1):
        return [*ONE_STEP, "--lora_dropout", 0, "--adapter", self.start, "--gradient_accumulation_steps", 6 // ranks]

    def assert_taken_in(self, run):
        assert support.losses(run) == pytest.approx([self.loss], rel=1e-5)
        before, after = support.adapter(self.start), support.adapter(run)
        assert_close({name: before[name] - weight for name, weight in after.items()}, self.gradients)


def assert_stock_peft_and_the_tools_take(run, model, scratch, capsys):
    summary, heldout = results.read(run / "summary.json"), sequences(model, run / "heldout.jsonl")
    with torch.no_grad():
        before = stock_loss(stock := stock_model(model), heldout).item()
        after = stock_loss(tuned := PeftModel.from_pretrained(stock, run), heldout).item()
    assert after < before - 0.05
    assert (summary["eval_loss_before"], summary["eval_loss_after"]) == pytest.approx((before, after), rel=1e-5)

    support.run_script(results.EVALUATE, run, "--max_new_tokens", 3)
    scores = results.read(run / "evaluation/scores.json")
    assert (scores["before"]["loss"], scores["after"]["loss"]) == pytest.approx((before, after), rel=1e-5)

    capsys.readouterr()
    support.run_script(results.CHAT, run, "--prompt", "late", "--max_new_tokens", 6, "--temperature", 0)
    messages = support.chat("late", system=summary["settings"]["system"] or "where is my order")["messages"]
    answer = results.greedy(tuned, model_files.load_tokenizer(str(run)), messages, 6, enable_thinking=False)
    assert capsys.readouterr().out.strip() == printable(answer).strip()  # a random model may write control characters

    support.run_script(results.MERGE, run, scratch / "merged", "--dtype", "fp32")
    assert load_file(scratch / "merged/model.safetensors").keys() == load_file(model / "model.safetensors").keys()
    with torch.no_grad():
        assert stock_loss(stock_model(scratch / "merged"), heldout).item() == pytest.approx(after, rel=1e-5)


def check_step(model, sequences, folder, piece=2048, recomputed=0, plain=False, fast_paths=support.PORTABLE):
    """Through the trainer's own step and its own evaluation. A fall back on stock code would prove nothing."""
    stock = copy.deepcopy(model).train()
    want = stock_loss(stock, sequences)
    want.backward()

    recompute.enable(model, recomputed)
    fast = fast_path.enable(model, max(map(len, sequences)), plain)
    assert fast.names == fast_paths
    args = TrainingArguments(folder, use_cpu=True, per_device_eval_batch_size=3, disable_tqdm=True)
    samples = [[s] for s in sequences]
    trainer = PackedTrainer(model=model, args=args, fast=fast, micro_batch_tokens=piece, eval_dataset=samples)
    trainer.current_gradient_accumulation_steps = 1
    assert trainer.train_on(model, trainer.builder(samples)).item() == pytest.approx(want.item(), rel=1e-4)
    assert_close(gradients(model), gradients(stock))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(want.item(), rel=1e-4)
