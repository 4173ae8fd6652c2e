"""Full tuning from text to a served model: its steps, its defaults, and checkpoints that fit the disk."""

import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ascend_recipes.runs.folder import checkpoint, run_folder
from common.training.trainer import PackedTrainer
from tests.helpers import results, support, tiny
from tests.helpers.reference import assert_close
from tests.helpers.support import FULL, RECIPE, ROOT, recipe_flags, refusal, run_script, train, write_jsonl
from tests.programs import planted

QUIET = ["--report_to", "none", "--eval_fraction", 0.25]
SIX_STEPS = [*QUIET, "--max_steps", 6, "--save_steps", 1, "--eval_steps", 1, "--learning_rate", 1e-3]
SIX_STEPS += ["--load_best_model_at_end", "--gradient_accumulation_steps", 2]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    rows = [{"text": f"{number} " + "where is my order " * (1 + number % 9)} for number in range(40)]
    return write_jsonl(tmp_path_factory.mktemp("texts") / "rows.jsonl", rows)


@pytest.fixture
def best_at_step_2(monkeypatch):
    monkeypatch.setattr(PackedTrainer, "_heldout_metrics", lambda self, _: {"loss": abs(self.state.global_step - 2)})


def stopped_at(step, monkeypatch, model, rows, out, *flags, recipe=FULL):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        planted.plant(patch.setattr, "SIGTERM", step)
        train(model, rows, out, *flags, recipe=recipe)


def test_text_gets_its_own_defaults_and_chats_do_not(model_folder, texts, chats, tmp_path):
    names = ("tokens_per_step", "weight_decay", "adam_beta2", "lr_scheduler_type", "num_train_epochs")
    of_text, of_chats = (
        train(model_folder, rows, tmp_path / rows.parent.name, *QUIET, "--num_train_epochs", epochs, recipe=FULL)
        for rows, epochs in ((texts, "auto"), (chats, 1))
    )
    assert [of_text["settings"][name] for name in names] == [4096, 0.1, 0.95, "cosine_with_min_lr", 1]
    assert of_text["settings"]["lr_scheduler_kwargs"] == {"min_lr_rate": 0.1}
    assert [of_chats["settings"][name] for name in names] == [None, 0, 0.999, "cosine", 1]


def test_a_typed_batch_size_wins_and_a_resumed_run_keeps_its_steps(model_folder, texts, tmp_path, monkeypatch):
    by_samples = train(model_folder, texts, tmp_path / "samples", *QUIET, "--gradient_accumulation_steps", 8)
    assert (by_samples["settings"]["tokens_per_step"], by_samples["steps"]) == (None, 4)
    further = train(model_folder, texts, tmp_path / "samples", *QUIET, "--num_train_epochs", 2)
    assert further["steps"] == 8  # as a run of an earlier release goes on, too

    flags = [*QUIET, "--tokens_per_step", 200, "--num_train_epochs", 2, "--eval_steps", 99]
    whole = train(model_folder, texts, tmp_path / "whole", *flags)
    assert whole["tokens"] / whole["steps"] == pytest.approx(200, rel=0.15)
    stopped_at(2, monkeypatch, model_folder, texts, tmp_path / "stopped", *flags, recipe=RECIPE)
    train(model_folder, texts, tmp_path / "stopped", *flags)
    assert support.losses(tmp_path / "stopped") == support.losses(tmp_path / "whole")
    both = recipe_flags(model_folder, texts, tmp_path / "both", *flags, "--per_device_train_batch_size", 2)
    assert "both size a step" in refusal(RECIPE / "train.py", *both)


def test_the_best_is_weights_alone_and_the_run_stays_within_its_plan(best_at_step_2, chats, tmp_path, monkeypatch):
    base = tiny.save_model(
        tmp_path / "base", "qwen3_moe", **tiny.QWEN_EXPERTS
    )  # whose files name the experts otherwise
    out, sizes, save = tmp_path / "out", [], PackedTrainer._save_checkpoint

    def measuring(trainer, *args):
        save(trainer, *args)
        found = run_folder.sizes(out)
        sizes.append(sum(found[name] for name in found if name.endswith((".safetensors", ".pt"))))

    monkeypatch.setattr(PackedTrainer, "_save_checkpoint", measuring)
    summary = train(base, chats, out, *SIX_STEPS, recipe=FULL)
    best, last = checkpoint.whole_in(out)
    assert (
        (best.name, last.name) == (summary["delivered_checkpoint"], "checkpoint-6") == ("checkpoint-2", "checkpoint-6")
    )
    assert [(path / "optimizer.pt").exists() for path in (best, last)] == [False, True]
    assert not checkpoint.damaged_file(best)
    assert_close(load_file(out / "model.safetensors"), load_file(best / "model.safetensors"), tolerance=0)
    planned = results.read(out / "plan.json")["disk_bytes"]
    assert 0.9 * planned["checkpoints"] < max(sizes) < planned["checkpoints"] + planned["result"]

    (last / "optimizer.pt").write_bytes(b"")
    (out / "summary.json").unlink()
    said = refusal(FULL / "train.py", *recipe_flags(base, chats, out, *SIX_STEPS))
    assert "holds only weights" in said and f"--model {best}" in said


def test_a_longer_run_keeps_its_number_of_checkpoints_and_one_to_resume(best_at_step_2, model_folder, chats, tmp_path):
    def steps_with_a_state(*flags):
        train(model_folder, chats, tmp_path / "out", *SIX_STEPS, *flags, recipe=FULL)
        return sorted(checkpoint.step_of(path.parent) for path in tmp_path.glob("out/*/optimizer.pt"))

    assert steps_with_a_state("--max_steps", 4, "--save_total_limit", 3) == [2, 3, 4]
    assert steps_with_a_state("--max_steps", 5) == [2, 4, 5]
    assert steps_with_a_state("--max_steps", 8, "--save_only_model") == [2, 5]


def test_weights_alone_are_saved_on_request_and_open_before_the_run_ends(model_folder, chats, tmp_path, monkeypatch):
    out, flags = tmp_path / "out", [*QUIET, "--max_steps", 4, "--save_steps", 2, "--save_only_model"]
    stopped_at(2, monkeypatch, model_folder, chats, out, *flags)
    assert not list(out.rglob("*.pt"))
    assert "holds only weights" in refusal(FULL / "train.py", *recipe_flags(model_folder, chats, out, *flags))
    assert f"one of its checkpoints: {out}/checkpoint-2" in refusal(results.EVALUATE, out, "--use_cpu")
    run_script(results.EVALUATE, out / "checkpoint-2", "--use_cpu", "--max_new_tokens", 2)
    scores = results.read(out / "checkpoint-2/evaluation/scores.json")
    assert scores["after"]["loss"] < scores["before"]["loss"]


def test_a_users_own_tools_json_in_the_output_folder_is_left_alone(model_folder, chats, tmp_path):
    out, mine = tmp_path / "out", '[{"name": "track"}]'
    out.mkdir()
    (out / "tools.json").write_text(mine)
    train(model_folder, chats, out, *QUIET, "--max_steps", 1, "--tools", out / "tools.json", recipe=FULL)
    assert (out / "tools.json").read_text() == mine


def test_a_fully_tuned_run_serves_merges_and_is_scored_without_its_start(chats, tmp_path):
    base, out = tiny.save_model(tmp_path / "base"), tmp_path / "out"
    train(base, chats, out, *QUIET, "--max_steps", 1, recipe=FULL)
    shutil.rmtree(base)
    assert "model=$here" in (out / "serve.sh").read_text() and not (out / "under_way.json").exists()
    run_script(ROOT / "tools/merge.py", out, tmp_path / "merged")
    tuned, merged = (AutoModelForCausalLM.from_pretrained(one).state_dict() for one in (out, tmp_path / "merged"))
    assert_close(merged, tuned, tolerance=0)
    run_script(results.EVALUATE, out, "--use_cpu", "--max_new_tokens", 2)
    assert results.read(out / "evaluation/scores.json")["after"]["loss"] > 0
