"""What release 0.1 stored still opens, and its commands give the same losses."""

import json

import pytest

from tests.helpers import ascend, release, results, support, warm
from tests.helpers.release import COMMANDS, STORED
from tests.helpers.support import ROOT
from tests.stand_ins import chat_servers

LOSSES = json.loads((STORED / "losses.json").read_text())
IN_THIS_PROCESS = ["lora", "qlora", "full", "qwen3.5", "deepseek", "310p"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what the release left, as the current folder."""
    folder = release.copy_stored(tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


def assert_same_losses(run, name):
    assert release.all_losses(run) == pytest.approx(LOSSES[name], rel=2e-3 if name == "fp16" else 1e-4)


@pytest.mark.parametrize("name", IN_THIS_PROCESS)
def test_a_recipe_gives_the_releases_losses(name, stored, earlier_split):
    as_it_was = {"qlora": ["--lora_targets", "q_proj,v_proj"], "full": ["--warmup_steps", 0.03]}.get(name, [])
    support.run_script(ROOT / "recipes" / COMMANDS[name].recipe / "train.py", *COMMANDS[name].argv("out"), *as_it_was)
    assert_same_losses(stored / "out", name)


@pytest.mark.parametrize("name", [name for name in IN_THIS_PROCESS if COMMANDS[name].has_checkpoint])
def test_a_checkpoint_resumes(name, stored, capsys):
    support.run_script(ROOT / "recipes" / COMMANDS[name].recipe / "train.py", *COMMANDS[name].argv(f"stopped/{name}"))
    assert f"Continuing from stopped/{name}/checkpoint-2" in capsys.readouterr().err
    assert_same_losses(stored / "stopped" / name, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in IN_THIS_PROCESS])
def test_a_checkpoint_resumes_through_run_sh(name, stored):
    command = COMMANDS[name]
    env = {"PYTHONPATH": str(ROOT)}  # in place of an installed package
    if command.chip:
        env = ascend.warm_simulator() | {"PYTHONPATH": f"{ascend.SIMULATOR}:{ROOT}"}
    elif name != "mindspore":
        env |= warm.variables()
    said = command.launch(ROOT / "recipes" / command.recipe, stored, f"stopped/{name}", **env)
    assert f"Continuing from stopped/{name}/checkpoint-2" in said
    assert_same_losses(stored / "stopped" / name, name)


def test_the_zero_checkpoint_that_is_resumed_holds_a_class_of_ours():
    (states,) = STORED.glob("stopped/zero2/checkpoint-2/*/mp_rank_00_model_states.pt")
    assert b"common.json_rows" in states.read_bytes()


def test_a_prepared_folder_trains_as_its_rows_do(stored, earlier_split):
    argv = [word.replace("rows.jsonl", "prepared") for word in COMMANDS["lora"].argv("out")]
    support.run_script(support.RECIPE / "train.py", *argv)
    assert_same_losses(stored / "out", "lora")


def test_a_finished_run_is_evaluated_merged_and_trained_further(stored, earlier_split):
    base = ["--model", "models/qwen2"]
    support.run_script(results.EVALUATE, "finished", *base, "--max_new_tokens", 2)
    scores = results.read(stored / "finished/evaluation/scores.json")
    assert scores["after"]["loss"] == pytest.approx(LOSSES["lora"][-1], rel=1e-4)
    support.run_script(results.MERGE, "finished", "merged", *base, "--dtype", "fp32")
    merged = support.train(stored / "merged", "rows.jsonl", stored / "next", "--eval_fraction", 0.2, "--max_steps", 1)
    assert merged["eval_loss_before"] == pytest.approx(LOSSES["lora"][-1], rel=1e-4)
    support.run_script(support.RECIPE / "train.py", *COMMANDS["lora"].argv("finished"), "--max_steps", 5)
    assert support.losses(stored / "finished")[:4] == LOSSES["lora"][:4]
    assert results.read(stored / "finished/summary.json")["steps"] == 5


def test_a_stored_evaluation_is_used_again_beside_a_server_and_can_be_replaced(stored, capsys):
    folder, base = (stored / "evaluation").rename(stored / "finished/evaluation"), ["--model", "models/qwen2"]
    earlier = results.read(folder / "scores.json")
    with chat_servers.stand_in(lambda path, body: chat_servers.completion("length", content="nnnn")) as address:
        support.run_script(results.EVALUATE, "finished", *base, "--endpoint", address, "--endpoint_model", "tuned")
    assert "those of the earlier evaluation" in capsys.readouterr().err
    assert results.read(folder / "scores.json")["deployment"]["same_answers"] == 2
    support.run_script(results.EVALUATE, "finished", *base, "--max_new_tokens", 4)
    scores = results.read(folder / "scores.json")
    assert earlier.keys() <= scores.keys()
    for model in ("before", "after"):
        measured = {name: value for name, value in earlier[model].items() if value is not None}
        assert {name: scores[model][name] for name in measured} == pytest.approx(measured, rel=1e-4)
