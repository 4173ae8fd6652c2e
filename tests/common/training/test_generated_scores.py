"""`--metric_for_best_model` with a score of generated answers."""

import pytest
import torch

from ascend_recipes.answers.judging.generated_scores import GeneratedScores
from tests.helpers import ascend, results, support, tickets, tiny, warm
from tests.helpers.results import read
from tests.helpers.support import RECIPE, adapter, recipe_flags

BY_ACCURACY = ["--metric_for_best_model", "accuracy", "--eval_steps", 4, "--max_steps", 12]


def accuracies(run):
    return [one["accuracy"] for one in read(run / "summary.json")["evaluations"]]


def test_it_is_logged_equals_the_evaluation_and_leaves_the_training_as_it_was(model_folder, tmp_path):
    for name in ("scored", "unscored"):
        (tmp_path / name).mkdir()
    flags = [*tickets.LEARNING, *BY_ACCURACY, "--lora_dropout", 0.2]
    run = tmp_path / "scored/run"
    support.train(model_folder, tickets.sheet(tmp_path), run, *flags, extras=True)
    unscored = tickets.train(model_folder, tmp_path / "unscored", *flags, "--metric_for_best_model", "loss")
    assert all(torch.equal(weight, adapter(unscored)[name]) for name, weight in adapter(run).items())
    logged = [line["eval_accuracy"] for line in support.read_jsonl(run / "metrics.jsonl") if "eval_accuracy" in line]
    assert accuracies(run)[1:] == logged
    support.run_script(results.EVALUATE, run, "--use_cpu", "--against", "base")
    scores, (first, *_, last) = read(run / "evaluation/scores.json"), read(run / "summary.json")["evaluations"]
    for name in ("accuracy", "macro_f1"):
        assert first[name] == scores["before"][name] < last[name] == scores["after"][name]


def test_it_chooses_the_checkpoint_and_drives_patience_while_the_loss_still_falls(model_folder, tmp_path, monkeypatch):
    by_step = {0: 0.9, 1: 0.2, 2: 0.6, 3: 0.6, 4: 0.5}
    monkeypatch.setattr(GeneratedScores, "measure", lambda _, __, ___, step, *____: {"accuracy": by_step[step]})
    run = tickets.train(model_folder, tmp_path, *BY_ACCURACY, "--eval_steps", 1, "--patience", 2)
    summary = read(run / "summary.json")
    losses = [one["loss"] for one in summary["evaluations"]]
    assert (summary["steps"], summary["best_checkpoint"].endswith("checkpoint-2")) == (4, True)
    assert losses[4] < losses[2]
    assert all(torch.equal(weight, adapter(run / "checkpoint-2")[name]) for name, weight in adapter(run).items())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--metric_for_best_model", "valid_json"], "Choose one of: loss, exact_match"),
        (["--metric_for_best_model", "bleu"], "is no score"),
        (["--eval_fraction", 0], "needs held-out rows"),
        (["--eval_strategy", "no"], "needs evaluations"),
        (["--greater_is_better", "false"], "lowest accuracy"),
    ],
)
def test_a_score_that_cannot_be_had_is_refused_before_the_run(flags, said, model_folder, tmp_path):
    argv = recipe_flags(model_folder, tickets.sheet(tmp_path), tmp_path / "run", *BY_ACCURACY, *flags)
    assert said in support.refusal(RECIPE / "train.py", *argv)
    assert not (tmp_path / "run").exists()


# A model that has hardly learnt writes answers of many lengths, and chrF shows any wrong token in them.
EXACT = [*tickets.LEARNING, "--metric_for_best_model", "chrf", "--eval_steps", 2, "--max_steps", 4]
EXACT += ["--dtype", "fp32", "--learning_rate", 3e-3, "--adam_epsilon", 1e-3]
HELD, EXACT = EXACT, [*EXACT, "--free_answers"]


def chrfs(run):
    return [one["chrf"] for one in read(run / "summary.json")["evaluations"]]


@pytest.fixture(scope="module")
def alone(model_folder, tmp_path_factory):
    found = chrfs(tickets.train(model_folder, tmp_path_factory.mktemp("alone"), *EXACT))
    assert len(set(found)) == 3
    return pytest.approx(found)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["none", "zero2", "zero3", "zero3 --plain"])
def test_two_ranks_measure_what_one_does(more, alone, model_folder, tmp_path):
    flags = [*EXACT, "--per_device_train_batch_size", 1, "--deepspeed", *more.split()]
    argv = recipe_flags(model_folder, tickets.sheet(tmp_path), tmp_path / "run", *flags)
    ended = support.launch(argv, tmp_path, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert chrfs(tmp_path / "run") == alone


@pytest.mark.slow
def test_two_ranks_under_zero_3_choose_the_labels_that_one_does(model_folder, tmp_path):
    flags = [*HELD, "--per_device_train_batch_size", 1, "--deepspeed", "zero3"]
    argv = recipe_flags(model_folder, tickets.sheet(tmp_path), tmp_path / "two", *flags)
    ended = support.launch(argv, tmp_path, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert chrfs(tmp_path / "two") == pytest.approx(chrfs(tickets.train(model_folder, tmp_path, *HELD)))


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_the_simulated_npu_measures_what_the_cpu_does(alone, model_folder, tmp_path):
    run = ascend.train_on_npu(model_folder, tickets.sheet(tmp_path), tmp_path, *EXACT)
    assert chrfs(run.folder) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "ranks"), [(support.HYBRID, "Qwen3.5-0.8B", 1), (support.MOE, "DeepSeek-V2-Lite", 2)]
)
def test_other_families_measure_what_the_evaluation_does(recipe, name, ranks, tmp_path):
    model, run = tiny.save_published(tmp_path / "model", name), tmp_path / "run"
    rows = support.write_jsonl(tmp_path / "rows.jsonl", support.conversations(12))
    argv = recipe_flags(model, rows, run, *EXACT, "--max_steps", 2)
    ended = support.launch(argv, tmp_path, recipe, NPROC=str(ranks), **warm.variables())
    assert ended.returncode == 0, ended.stderr
    support.run_script(results.EVALUATE, run, "--use_cpu", "--against", "none")
    assert 0 < chrfs(run)[-1] == pytest.approx(read(run / "evaluation/scores.json")["after"]["chrf"])
