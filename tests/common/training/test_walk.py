"""What walking a step as a tree must keep, beside the gradients that `test_fast_path.py` compares."""

import random

import pytest
import torch
from transformers import TrainingArguments

from ascend_recipes.data.batches.tree import Tree
from ascend_recipes.fast import fast_path, recompute
from common.training.trainer import PackedTrainer
from tests.helpers import tiny
from tests.helpers.proof import check_step
from tests.helpers.reference import gradients, random_step, sequence, with_lora


def trainer_for(model, folder, piece):
    args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
    trainer = PackedTrainer(model=model, args=args, fast=fast_path.enable(model, 999), micro_batch_tokens=piece)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def behind(prefix, leaves, length):
    ids = [[*range(prefix), *[300 + i] * length] for i in range(leaves)]
    return [sequence(one, range(prefix + 1, len(one))) for one in ids]


@pytest.mark.parametrize("recomputed", [0, 3])
@pytest.mark.parametrize(("prefix", "piece"), [(200, 24), (5, 24), (20, 40)], ids=["calls", "held", "one trunk"])
def test_many_leaves_behind_a_prompt_equal_stock(prefix, piece, recomputed, tmp_path):
    check_step(with_lora(tiny.model("qwen3")), behind(prefix, 12, 4), tmp_path, piece, recomputed)


@pytest.mark.parametrize("piece", [16, 24, 64, 9999])
def test_the_counts_are_what_went_through_the_model(piece, tmp_path):
    model, sequences, ran = with_lora(tiny.model()), behind(5, 12, 4) + random_step(random.Random(1)), []
    trainer = trainer_for(model, tmp_path, piece)
    model.get_input_embeddings().register_forward_hook(
        lambda _, __, rows: ran.append((torch.is_grad_enabled(), rows.shape[1]))
    )
    step = trainer.builder([[one] for one in sequences])
    trainer.train_on(model, step)
    counts = trainer.meter.counts
    assert max(tokens for _, tokens in ran) <= piece
    assert sum(tokens for trains, tokens in ran if trains) == counts["computed_tokens"] == Tree(sequences).tokens
    assert sum(tokens for trains, tokens in ran if not trains) == counts["forward_only_tokens"]


@pytest.mark.parametrize("recomputed", [0, 2])
def test_with_dropout_the_gradient_is_that_of_the_loss_under_the_same_masks(recomputed, tmp_path):
    """By finite differences, which need no reference that draws the same masks."""
    model = with_lora(tiny.model(), lora_dropout=0.3)
    recompute.enable(model.get_base_model(), recomputed)
    trainer, samples = trainer_for(model, tmp_path, 16), [[one] for one in behind(50, 3, 6)]

    def loss():
        torch.manual_seed(0)
        return trainer.train_on(model, trainer.builder(samples)).item()

    loss()
    found = gradients(model)
    norm, losses = sum(gradient.square().sum() for gradient in found.values()).sqrt().item(), []
    for distance in (1e-3, -2e-3):
        for name, gradient in found.items():
            model.get_parameter(name).data += distance * gradient / norm
        losses.append(loss())
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(norm, rel=2e-3)


def test_no_stored_key_outlives_its_step(tmp_path):
    model = with_lora(tiny.model())
    trainer = trainer_for(model, tmp_path, 16)
    step = trainer.builder([behind(50, 2, 4)])
    trainer.train_on(model, step)
    assert not any(value for value in vars(step.walk.store).values() if isinstance(value, dict))
