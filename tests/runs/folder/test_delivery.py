"""A run that ends badly delivers its best checkpoint, and keeps its last."""

from argparse import Namespace

import pytest
from transformers import TrainerControl, TrainerState

from ascend_recipes.runs.folder import best_model
from tests.helpers import results, support
from tests.helpers.reference import assert_close
from tests.helpers.support import adapter, train

OVERFIT = ["--learning_rate", 0.03, "--lr_scheduler_type", "constant", "--eval_fraction", 0.8, "--report_to", "none"]


def test_an_overfitted_run_delivers_its_best_and_goes_on_from_its_last(model_folder, chats, tmp_path, capsys):
    out = tmp_path / "run"
    summary = train(model_folder, chats, out, *OVERFIT, "--max_steps", 20)
    best = min(summary["evaluations"], key=lambda evaluation: evaluation["loss"])
    assert (summary["overfitted"], summary["delivered_checkpoint"]) == (True, f"checkpoint-{best['step']}")
    assert summary["eval_loss_after"] == best["loss"] < summary["evaluations"][-2]["loss"]
    assert {path.name for path in out.glob("checkpoint-*")} == {summary["delivered_checkpoint"], "checkpoint-20"}
    assert_close(adapter(out), adapter(out / summary["delivered_checkpoint"]), tolerance=0)

    (out / "summary.json").unlink()  # as after a kill just before the end
    assert train(model_folder, chats, out, *OVERFIT, "--max_steps", 20)["evaluations"] == summary["evaluations"]
    before = support.read_jsonl(out / "metrics.jsonl")
    longer = train(model_folder, chats, out, *OVERFIT, "--max_steps", 21)
    assert f"Continuing from {out / 'checkpoint-20'}" in capsys.readouterr().err
    assert support.read_jsonl(out / "metrics.jsonl")[:20] == before
    assert longer["delivered_checkpoint"] == summary["delivered_checkpoint"]


def test_a_sound_run_delivers_its_last_weights(runs):
    assert results.read(runs() / "summary.json")["delivered_checkpoint"] is None


@pytest.mark.parametrize(
    ("losses", "best", "delivered"),
    [
        ([3, 2, 2, 1, 9, 9, 9, 9], "checkpoint-4", "checkpoint-4"),
        ([3, 2, 2, 1, 1, 1, 2, 1], "checkpoint-4", None),
        ([3, 2, 2, 1, 9, 9, 9, 9], None, None),
    ],
)
def test_a_run_that_diverged_goes_back_if_it_can(losses, best, delivered):
    history = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    state = TrainerState(global_step=8, log_history=history, best_model_checkpoint=best)
    args = Namespace(load_best_model_at_end=False, metric_for_best_model="accuracy")
    best_model.BestAfterABadEnd([]).on_train_begin(args, state, TrainerControl())
    assert best_model.delivered(args, state) == delivered
