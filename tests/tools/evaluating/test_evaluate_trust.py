"""What an evaluation never does: run a copied run's code, leak the user's rows, or report a gain that is none."""

import json
import os
import shlex
import shutil
import stat
import sys

import pytest
from transformers import TrainerState

from ascend_recipes.base.fetching.model_files import sample_of_an_adapter
from ascend_recipes.data.samples import cache
from ascend_recipes.runs.folder import checkpoint, outputs, rewards
from tests.common.rollouts import runs as grpo
from tests.helpers import results, support, tickets
from tests.helpers.results import EVALUATE, MERGE, copied, read
from tests.helpers.support import chat, refusal, run_script, write_jsonl

MARKING = """from pathlib import Path

Path(__file__).with_name("ran").touch()


def length(completion_ids):
    import sign_of_length

    return [sign_of_length.SIGN * (100 + sum(ids) % 7) for ids in completion_ids]
"""
TRAINING = ["--num_generations", 2, "--max_new_tokens", 2, "--gradient_accumulation_steps", 1, "--report_to", "none"]
TRAINING += ["--eval_fraction", 0.5, "--eval_steps", 1, "--save_steps", 1, "--save_total_limit", 9]


def evaluate(run, out, *flags):
    run_script(EVALUATE, run, "--use_cpu", "--output_dir", out, "--max_new_tokens", 2, *flags)
    return read(out / "scores.json")


def edit(path, change):
    value = read(path)
    change(value)
    path.write_text(json.dumps(value))


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def set_sign(folder, sign):
    (folder / "sign_of_length.py").write_text(f"SIGN = {sign}\n")
    sys.modules.pop("sign_of_length", None)


@pytest.fixture
def rewarded(model_folder, tmp_path, monkeypatch):
    """Trains `run` for some steps, on a reward that leaves a file when it is imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my reward.py").write_text(MARKING)
    set_sign(tmp_path, 1)
    rows = write_jsonl(tmp_path / "rows.jsonl", grpo.prompts(4))
    flags = [*TRAINING, "--reward", tmp_path / "my reward.py:length", "--reward_weights", 2]

    def train(steps, *more):
        return grpo.train(model_folder, rows, tmp_path / "run", *flags, "--max_steps", steps, *more)

    return train


def test_a_reward_file_runs_only_if_it_is_named_or_was_trained_with(rewarded, tmp_path, monkeypatch):
    rewarded(1)
    run, out = tmp_path / "run", tmp_path / "out"
    assert modes(run / "rollouts.jsonl") == {0o600}
    own = evaluate(run, out)
    assert own["after"]["reward"] >= 200

    copy = copied(run, tmp_path)  # with the very same file, in a folder from someone else
    for name in ("my reward.py", "sign_of_length.py"):
        shutil.copy(tmp_path / name, copy)
    monkeypatch.chdir(copy)
    edit(copy / "summary.json", lambda summary: summary["settings"].update(reward=["my reward.py:length"]))
    said = refusal(EVALUATE, copy)
    assert not (copy / "ran").exists()
    flags = shlex.split(said.partition("add: ")[2])
    assert flags == ["--reward", "my reward.py:length", "--reward_weights", "2.0"]
    assert evaluate(copy, out, *flags) == own | {"data": [str(copy / "heldout.jsonl")]}
    assert "no record" in refusal(EVALUATE, copy)

    (tmp_path / "ran").unlink()
    set_sign(tmp_path, -1)
    assert "has changed since you trained" in refusal(EVALUATE, run)
    assert not (tmp_path / "ran").exists()
    scores = evaluate(run, out, "--reward", tmp_path / "my reward.py:length")
    assert max(scores["before"]["reward"], scores["after"]["reward"]) <= -100
    assert any("has changed since training" in caution for caution in scores["cautions"])


def test_a_config_that_names_a_kernel_to_download_is_refused(runs, tmp_path):
    run = copied(runs("full"), tmp_path)
    edit(run / "config.json", lambda config: config.update(attn_implementation="someone/attention"))
    for tool, flags in ((EVALUATE, []), (MERGE, [tmp_path / "out"]), (results.CHAT, ["--prompt", "late"])):
        assert "names code to download and run" in refusal(tool, run, *flags)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["by its hash", "by its time"])
def test_nothing_is_compared_across_a_changed_reward(is_recorded, rewarded, tmp_path, capsys):
    run = tmp_path / "run"
    rewarded(2)
    if not is_recorded:
        state = run / "checkpoint-2/trainer_state.json"
        edit(state, lambda saved: saved["stateful_callbacks"].pop("reward code"))
        mark_again(run / "checkpoint-2")
        os.utime(state, (0, state.stat().st_mtime - 1))
    set_sign(tmp_path, -1)
    capsys.readouterr()
    summary = rewarded(3, "--load_best_model_at_end")
    assert summary["reward_changed_at"] == [2]
    assert summary["evaluations"][0]["step"] == 2
    assert all(one["reward"] <= -200 for one in summary["evaluations"])
    assert summary["best_checkpoint"] in ("checkpoint-2", "checkpoint-3")  # the first scored 400 more
    said = capsys.readouterr().err
    assert "The file of the reward length has changed" in said
    assert "at step 2 (the first since the reward's code changed), -" in said
    first = grpo.metrics(run)[0]
    assert first["earlier_eval_reward"] >= 200 and "eval_reward" not in first
    if is_recorded:
        assert rewarded(4, "--load_best_model_at_end")["reward_changed_at"] == [2]
        cautions = " ".join(evaluate(run, tmp_path / "out")["cautions"])
        assert "changed after step 2 of training" in cautions
        assert "chosen for its score on these same rows" in cautions


def test_a_score_that_an_older_run_logged_by_another_rule_is_set_aside(tmp_path):
    history = [{"step": 2, "eval_loss": 1.0, "eval_final_number": 0.9, "eval_chrf": 50.0}]
    state = TrainerState(global_step=2, log_history=history, best_model_checkpoint="checkpoint-2")
    state.save_to_json(tmp_path / "state.json")
    change = rewards.ChangeOfReward({"final_number": 2, "chrf": 1}, [])
    change.compare_with(tmp_path / "state.json")
    assert change.changed == ["final_number"]
    rewards.set_outdated_scores_aside(state, "final_number")
    history.append({"step": 3, "eval_final_number": 0.5})
    rewards.set_outdated_scores_aside(state, "final_number")  # as at a later resume
    assert [entry.get("eval_final_number") for entry in history] == [None, 0.5]
    assert (history[0]["eval_chrf"], state.best_model_checkpoint) == (50, None)


def mark_again(saved):
    marker = read(saved / checkpoint.MARKER)
    checkpoint.write_marker(saved, marker["run"], marker["further_settings"])


def test_a_start_that_is_replaced_during_the_run_is_not_taken_for_its_start(runs, tmp_path, monkeypatch):
    start, write = copied(runs(), tmp_path), outputs.write_summary

    def replace_the_start_first(*arguments, **options):
        shutil.copy(tmp_path / "run/adapter_model.safetensors", start)
        write(*arguments, **options)

    monkeypatch.setattr(outputs, "write_summary", replace_the_start_first)
    base = read(start / "summary.json")["base_model"]["name"]
    flags = ["--adapter", start, "--max_steps", 2]
    run = results.finished(base, tmp_path, "lora", *flags, rows=support.conversations(4, seed=7))
    assert read(run / "summary.json")["start_adapter"]["weights"] == sample_of_an_adapter(runs())
    scores = evaluate(run, tmp_path / "out")
    assert (scores["against"]["kind"], "may have changed" in scores["cautions"][0]) == ("base", True)


def test_trained_rows_alone_get_scores_and_no_verdict(labeller, tmp_path, capsys):
    run = copied(labeller, tmp_path)
    heldout = {row["messages"][1]["content"] for row in support.read_jsonl(run / "heldout.jsonl")}
    trained = [chat(text, label, system="order") for _, text, label in tickets.rows(60) if text not in heldout][:12]
    write_jsonl(run / "heldout.jsonl", trained)  # as an older run may have held them out, with other answers
    scores = evaluate(run, tmp_path / "out")
    assert (scores["rows"], scores["rows_were_trained"], scores["verdict"]) == (12, True, None)
    assert scores["differences"]["accuracy"]["difference"] > 0
    assert {change["verdict"] for change in scores["differences"].values()} == {None}
    said, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    assert "No verdict" in said and "better (" not in said and "Verdict on" not in said
    assert "No verdict" in page and "model is better" not in page and '<td class="better"' not in page
    evaluate(run, tmp_path / "out", "--language", "zh")
    assert "不作结论" in (tmp_path / "out/report.html").read_text()


def test_a_merged_model_leaves_out_what_its_run_was_trained_on(runs, tmp_path):
    run_script(MERGE, runs(), tmp_path / "merged", "--dtype", "fp32")
    flags = ["--data", runs().with_name("rows.jsonl")]
    scores = evaluate(tmp_path / "merged", tmp_path / "out", *flags, "--against", "none")
    assert (scores["rows"], scores["rows_left_out"]) == (8, 16)
    scores = evaluate(runs(), tmp_path / "out", "--against", tmp_path / "merged")
    assert (scores["rows"], scores["rows_were_trained"]) == (8, False)


def test_rewordings_are_said_to_measure_recall_and_a_long_row_is_whole(labeller, tmp_path):
    rows = [{"question": f"{n} late", "answer": "late", "source": "a.md", "quote": "Late."} for n in range(3)]
    rows[0]["question"] *= 1200
    flags = ["--data", write_jsonl(tmp_path / "pairs.jsonl", rows), "--against", "none"]
    scores = evaluate(labeller, tmp_path / "out", *flags)
    assert (scores["rows"], "measure recall" in scores["cautions"][0]) == (3, True)
    assert evaluate(labeller, tmp_path / "out", *flags, "--max_length", 2048)["rows"] == 2


@pytest.mark.parametrize("ignored_by", ["the run", "the command"])
def test_the_files_are_private_and_hold_no_ignored_column(ignored_by, labeller, tmp_path):
    run, out, flags = copied(labeller, tmp_path), tmp_path / "out", []
    origins = support.read_jsonl(run / "heldout_origins.jsonl")
    for origin in origins:  # as an older run kept them
        origin["columns"]["Phone"] = "13800138000"
    write_jsonl(run / "heldout_origins.jsonl", origins)
    if ignored_by == "the run":
        edit(run / "summary.json", lambda summary: summary["settings"].update(columns={"ignore": "phone"}))
    else:
        flags = ["--columns", "ignore=phone"]
    new = write_jsonl(tmp_path / "new.jsonl", [{"in": "x", "out": "late", "Ticket": "T1", "phone": "13800138000"}])
    parts = "prompt=in,response=out" + (",ignore=phone" if flags else "")
    for more in (flags, ["--data", new, "--columns", parts]):
        evaluate(run, out, *more)
        answers = cache.root().with_name("ascend-recipes-answers")
        files = [*out.iterdir(), *answers.iterdir()]
        assert (modes(out, answers), modes(*files)) == ({0o700}, {0o600})
        assert not any(b"13800138000" in path.read_bytes() for path in files)
        assert "Ticket" in (out / "rows.csv").read_text()
