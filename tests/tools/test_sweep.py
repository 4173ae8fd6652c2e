"""`sweep.py` and `compare.py`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import results, support, warm
from tests.helpers.support import RECIPE, ROOT, refusal, run_script

SWEEP, COMPARE = ROOT / "tools/sweep.py", ROOT / "tools/compare.py"


@pytest.mark.slow
def test_a_sweep_drops_the_losers_survives_a_kill_and_leaves_a_finished_run(model_folder, chats, tmp_path):
    out, work = tmp_path / "best", tmp_path / "best.sweep"
    flags = ["--model", model_folder, "--data", chats, "--use_cpu", "--eval_fraction", 0.3, "--max_steps", 40]
    flags += ["--report_to", "none", "--load_best_model_at_end", "false"]
    command = [str(word) for word in (sys.executable, SWEEP, RECIPE.name, "--output_dir", out, *flags)]
    env = os.environ | warm.variables()
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as first:
        while not list(work.glob("1/best/checkpoint-*/complete.json")):
            assert first.poll() is None
            time.sleep(0.05)
        first.terminate()
    assert first.returncode == 128 + signal.SIGINT
    assert "Repeat that one's command" in refusal(SWEEP, RECIPE, "--output_dir", out, "--data", chats)
    ended = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    assert "recipe's own rate" not in ended.stderr
    assert (ended.stderr.count("To see whether"), "Ctrl-C" in ended.stderr) == (1, False)
    assert (ended.stdout.count("dropped"), work.exists()) == (2, False)

    summary = results.read(out / "summary.json")
    tried = {one["rate"]: one for one in results.read(out / "sweep.json")["candidates"]}
    assert sorted(tried) == [2.5e-4, 5e-4, 1e-3, 2e-3]
    assert {one["early"]["step"] for one in tried.values()} == {12}
    best = min((one for one in tried.values() if one["final"]), key=lambda one: one["final"]["loss"])
    assert (summary["settings"]["learning_rate"], summary["settings"]["output_dir"]) == (best["rate"], str(out))
    support.train(model_folder, chats, tmp_path / "alone", *flags, "--learning_rate", best["rate"])
    assert support.losses(out) == pytest.approx(support.losses(tmp_path / "alone"), rel=1e-4)
    assert support.train(model_folder, chats, out, *flags, "--max_steps", 42)["steps"] == 42


def test_a_sweep_refuses_what_it_cannot_do_and_leaves_nothing(tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").touch()
    new = ["--output_dir", tmp_path / "new"]
    assert "is no recipe" in refusal(SWEEP, "lora", *new)
    assert "no empty folder" in refusal(SWEEP, RECIPE, "--output_dir", tmp_path / "full")
    assert "can't take --plan" in refusal(SWEEP, RECIPE, *new, "--plan")
    assert "two or more" in refusal(SWEEP, RECIPE, *new, "--rates", 1e-3)
    support.script(tmp_path / "mine/run.sh", "exit 1")
    assert "That run has failed" in refusal(SWEEP, tmp_path / "mine", *new)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["full", "mine"]


def test_compare_shows_only_the_settings_that_differ(runs, tmp_path, capsys):
    first, second = (shutil.copytree(runs("lora"), tmp_path / name) for name in ("first", "第二"))
    summary = results.read(second / "summary.json")
    summary["settings"] |= {"learning_rate": 3e-4, "output_dir": "elsewhere", "num_train_epochs": 1}
    summary["evaluations"][-1]["loss"], summary["train_seconds"] = 1.25, 3725
    (second / "summary.json").write_text(json.dumps(summary))
    capsys.readouterr()
    run_script(COMPARE, first, second, tmp_path / "absent")
    printed = capsys.readouterr()
    header, _, last = (line.split() for line in printed.out.splitlines())
    assert header == ["Run", "learning_rate", "Held-out", "loss", "Steps", "Time"]
    assert last == [str(second), "0.0003", "1.250", str(summary["steps"]), "1:02:05"]
    assert "absent" in printed.err
    assert "different rows" not in printed.err
    (second / "heldout.jsonl").write_text("")
    run_script(COMPARE, first, second)
    assert "different rows" in capsys.readouterr().err
    assert "holds a finished run" in refusal(COMPARE, tmp_path)
