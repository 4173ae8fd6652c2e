"""Any objective gives the gradient of stock transformers, however its step is cut up."""

import copy
import random
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import TrainingArguments

from ascend_recipes.data.batches.assignment import split_step
from ascend_recipes.data.batches.packing import Piece, pack
from ascend_recipes.data.batches.schedule import Action
from ascend_recipes.fast import fast_path
from ascend_recipes.fast.piece_forward import model_inputs
from common.training.trainer import PackedTrainer
from tests.helpers import results, support, tiny, warm
from tests.helpers.objectives import FirstIsPreferred, Weighted
from tests.helpers.reference import assert_close, gradients, random_step, stock_loss, with_lora
from tests.helpers.support import EXACT, RECIPE, ROOT, recipe_flags


def random_samples(rng):
    sequences = [replace(one, extras={"advantage": rng.gauss()}) for _ in range(2) for one in random_step(rng)]
    rng.shuffle(sequences)
    return [sequences[start : start + 2] for start in range(0, len(sequences), 2)]


def trainer_for(model, objective, samples, folder, piece, plain=False):
    args = TrainingArguments(folder, use_cpu=True, per_device_eval_batch_size=3, disable_tqdm=True)
    fast = fast_path.enable(model, 999, plain)
    trainer = PackedTrainer(
        model=model, args=args, fast=fast, micro_batch_tokens=piece, eval_dataset=samples, objective=objective
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@pytest.mark.parametrize(("piece", "plain"), [(1, False), (100, False), (9999, False), (9999, True)])
@pytest.mark.parametrize("objective", [Weighted(), FirstIsPreferred()], ids=lambda objective: objective.name)
def test_loss_gradient_and_evaluation_equal_stock(objective, piece, plain, tmp_path):
    model, samples = with_lora(tiny.model()), random_samples(random.Random(piece))
    stock = copy.deepcopy(model)
    want = objective.by_stock(stock, samples)
    want.backward()
    trainer = trainer_for(model, objective, samples, tmp_path, piece, plain)
    assert trainer.train_on(model, trainer.builder(samples)).item() == pytest.approx(want.item(), rel=1e-4)
    assert_close(gradients(model), gradients(stock))
    evaluation = trainer.evaluate()
    assert evaluation["eval_loss"] == pytest.approx(want.item(), rel=1e-4)
    if objective.metrics:
        margin = objective.margins_by_stock(stock, samples).mean().item()
        assert evaluation["eval_margin"] == pytest.approx(margin, rel=1e-4)
    is_scored_first = objective.couples_sequences if plain else piece < 9999
    counts = trainer.meter.counts
    assert (counts["forward_only_tokens"] >= counts["computed_tokens"]) == is_scored_first


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "lm_head"]], ids=str)
@pytest.mark.parametrize("piece", [30, 100])
def test_a_step_that_is_scored_first_drops_the_same_numbers_again(piece, targets, tmp_path):
    model, samples = with_lora(tiny.model(), targets, lora_dropout=0.5), random_samples(random.Random(0))
    trainer, seen = trainer_for(model, FirstIsPreferred(), samples, tmp_path, piece), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.logprobs.detach()))
    firsts = []
    for _ in range(2):
        step = trainer.builder(samples)
        trainer.train_on(model, step)
        scored, later = seen[: len(step.walk.passes)], seen[len(step.walk.passes) :]
        held = {visit.piece for visit in step.walk.visits if visit.action is Action.HOLD}
        ran = [visit.piece for visit in step.walk.visits if visit.action is Action.HOLD or visit.piece not in held]
        for number, logprobs in zip(ran, later, strict=True):
            torch.testing.assert_close(logprobs, scored[number])
        firsts.append(torch.cat(scored))
        seen.clear()
    assert not torch.allclose(*firsts, atol=0.01)


@pytest.mark.parametrize("seed", range(30))
def test_each_target_knows_its_sequence_and_a_coupled_sample_stays_on_one_rank(seed):
    rng = random.Random(seed)
    samples, ranks, limit, found = random_samples(rng), rng.randint(1, 5), rng.choice([1, 60, 9999]), []
    for rank in range(ranks):
        step = split_step(samples, lambda own: pack(own, limit), rank, ranks, True, True, keep_samples_whole=True)
        for piece in (piece for piece, supervised in step.own if supervised):
            for target, owner, offset in zip(piece.targets, piece.owners, piece.offsets, strict=True):
                number, within = piece.sequences[owner].place
                assert samples[number][within].labels[offset] == target
                found.append((number, within, offset, rank))
    assert len({place[:3] for place in found}) == len(found) == sum(s.supervised for one in samples for s in one)
    assert len({(number, rank) for number, _, _, rank in found}) == len(samples)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]], ids=str)
def test_a_piece_without_targets_gives_a_loss_of_zero_that_reaches_the_weights(targets):
    model = with_lora(tiny.model(), targets)
    fast_path.enable(model, 9)
    output = model(**model_inputs(Piece([5, 6], [0, 1], [2], [2], [0, 1]), packed=True))
    output.loss.backward()
    assert (output.loss.item(), output.logprobs.shape) == (0, (0,))
    assert not any(gradient.any() for gradient in gradients(model).values())


def test_the_manuals_example_is_the_mean_of_the_sequences_own_losses(tmp_path):
    names, model, samples = {}, with_lora(tiny.model()), random_samples(random.Random(0))
    exec(support.example_under("Adding a loss"), names)
    want = torch.stack([stock_loss(model, [sequence]) for sample in samples for sequence in sample]).mean()
    trainer = trainer_for(model, names["MeanOfSequences"](), samples, tmp_path, 100)
    assert trainer.train_on(model, trainer.builder(samples)).item() == pytest.approx(want.item(), rel=1e-4)


@pytest.fixture(scope="module")
def edited_recipe(tmp_path_factory):
    """The reference recipe with another objective, as a user would make it."""
    folder = shutil.copytree(RECIPE, tmp_path_factory.mktemp("edited") / "recipe")
    shutil.copy(ROOT / "tests/helpers/objectives.py", folder / "own_loss.py")
    text = (folder / "train.py").read_text().replace("from common.objectives", "from own_loss")
    (folder / "train.py").write_text(text.replace("NextToken", "FirstIsPreferred"))
    return folder


@pytest.fixture(scope="module")
def one_process(edited_recipe, tmp_path_factory):
    """Qwen3's template rewrites earlier turns, so a conversation is a sample of several sequences."""
    folder = tmp_path_factory.mktemp("one")
    model = tiny.save_model(folder / "model", "qwen3", "qwen3")
    rows = support.write_jsonl(folder / "rows.jsonl", support.conversations(12))
    flags = [*EXACT, "--eval_fraction", 0.25]  # nine rows, so the last step leaves a rank with none
    support.train(model, rows, folder / "out", *flags, "--gradient_accumulation_steps", 4, recipe=edited_recipe)
    return model, rows, flags, folder / "out"


def test_an_edited_recipe_logs_its_metrics_and_no_other_objective_resumes_it(one_process):
    model, rows, flags, out = one_process
    assert [line["step"] for line in support.read_jsonl(out / "metrics.jsonl") if line["margin"] < 0] != []
    again = recipe_flags(model, rows, out, *flags, "--gradient_accumulation_steps", 4, "--max_steps", 9)
    assert "a run with another objective" in support.refusal(RECIPE / "train.py", *again)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["none", "zero3"])
def test_two_ranks_and_small_pieces_equal_one_process(config, edited_recipe, one_process, tmp_path):
    model, rows, flags, out = one_process
    flags = [*flags, "--gradient_accumulation_steps", 2, "--micro_batch_tokens", 50, "--deepspeed", config]
    ended = support.launch(
        recipe_flags(model, rows, tmp_path, *flags), recipe=edited_recipe, NPROC="2", **warm.variables()
    )
    assert ended.returncode == 0, ended.stderr
    assert results.read(tmp_path / "summary.json")["forward_only_tokens"] > 0
    for name in ("loss", "margin"):
        two, one = ([line[name] for line in support.read_jsonl(run / "metrics.jsonl")] for run in (tmp_path, out))
        assert two == pytest.approx(one, rel=1e-4)
    assert_close(support.adapter(tmp_path), support.adapter(out))
