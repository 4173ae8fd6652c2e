"""A run survives: kills, signals, full disks and bad numbers. Several ranks are in `test_ranks.py`."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ascend_recipes.base.fetching import model_files
from ascend_recipes.runs.folder import run_folder
from common.objectives import LossSum, NextToken
from tests.helpers import ascend, support, tiny, warm
from tests.helpers.reference import assert_close
from tests.helpers.support import RECIPE, ROOT, adapter, losses, read_jsonl, recipe_flags, refusal, train
from tests.programs import planted

FLAGS = ["--num_train_epochs", 4, "--save_steps", 2, "--lora_dropout", 0.3, "--learning_rate", 1e-2]  # 12 steps


def checkpoints(folder):
    return sorted(int(path.name[11:]) for path in folder.glob("checkpoint-*"))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", support.conversations(20))


@pytest.fixture(scope="module")
def unbroken(model_folder, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "out"
    train(model_folder, rows, folder, *FLAGS, "--save_total_limit", 3)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def with_fault(model_folder, rows, out, monkeypatch):
    """How a run with that fault ends: its exit status or message, or None."""

    def run(fault, step, *flags):
        with monkeypatch.context() as patch:
            planted.plant(patch.setattr, fault, step)
            try:
                train(model_folder, rows, out, *FLAGS, *flags)
            except SystemExit as ended:
                return ended.code

    return run


@pytest.fixture
def assert_resumes(model_folder, rows, out, unbroken, capsys):
    def check(step):
        capsys.readouterr()
        assert train(model_folder, rows, out, *FLAGS)["skipped_steps"] == 0
        said = capsys.readouterr().err
        assert f"Continuing from {out}/checkpoint-{step}." in said
        assert_close(adapter(out), adapter(unbroken), tolerance=0)
        assert losses(out) == losses(unbroken)
        return said

    return check


@pytest.mark.slow
def test_twenty_kills(model_folder, rows, tmp_path):
    flags = [*FLAGS, "--num_train_epochs", 20, "--save_steps", 1, "--save_total_limit", 1]
    killer, summaries = ROOT / "tests/programs/killer.py", []
    for kills in (0, 20):
        argv = recipe_flags(model_folder, rows, tmp_path / str(kills), *flags)
        ended = ascend.python(killer, kills, RECIPE / "train.py", *argv, **warm.variables())
        assert ended.returncode == 0, ended.stderr
        summaries.append(json.loads((tmp_path / f"{kills}/summary.json").read_text()))
    moments = ended.stdout.splitlines()
    assert (len(moments), moments.count("timer")) == (20, 10)
    assert ended.stderr.count("is not whole") >= 5
    assert_close(adapter(tmp_path / "20"), adapter(tmp_path / "0"), tolerance=0)
    assert [line["step"] for line in read_jsonl(tmp_path / "20/metrics.jsonl")] == list(range(1, 61))
    assert losses(tmp_path / "20") == losses(tmp_path / "0")
    assert all(summaries[0][key] == summaries[1][key] for key in ("tokens", "evaluations", "best_checkpoint"))


@pytest.mark.parametrize(("name", "step"), [("SIGTERM", 5), ("SIGINT", 4)])
def test_a_signal_saves_at_the_end_of_the_step(name, step, with_fault, assert_resumes, out):
    before = signal.getsignal(signal.Signals[name])
    assert with_fault(name, step) == 128 + signal.Signals[name]
    assert (checkpoints(out)[-1], signal.getsignal(signal.Signals[name])) == (step, before)
    assert_resumes(step)


def test_a_full_disk_loses_nothing(with_fault, assert_resumes, out):
    assert with_fault("full_disk", 6, "--save_total_limit", 1).startswith("Error: The disk is full.")
    assert checkpoints(out)[-1] == 4
    assert_resumes(4)
    events = EventAccumulator(str(*out.glob("runs/*"))).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 13))


def test_too_little_disk_is_refused_before_the_start(model_folder, rows, out, unbroken, monkeypatch):
    size = sum(run_folder.sizes(unbroken / "checkpoint-12").values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2 * size))
    assert "up to 3 checkpoints" in refusal(RECIPE / "train.py", *recipe_flags(model_folder, rows, out))
    assert train(model_folder, rows, out, "--save_strategy", "no", "--max_steps", 1)["steps"] == 1


def test_weights_that_are_still_to_come_count_toward_the_disk(model_folder, tmp_path, monkeypatch):
    cached = shutil.copytree(model_folder, tmp_path / "cached")
    monkeypatch.setattr(model_files, "_find", lambda *_, **__: cached)
    assert model_files.ModelSource("some/model").bytes_to_fetch(10**9) == 0
    (cached / "model.safetensors").unlink()
    assert model_files.ModelSource("some/model").bytes_to_fetch(10**9) == 10**9


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "optimizer.pt", "rng_state.pth", "complete.json"])
def test_a_checkpoint_that_was_damaged_later_is_passed_over(file, unbroken, assert_resumes, out):
    shutil.copytree(unbroken, out)
    (out / "summary.json").unlink()
    os.truncate(out / "checkpoint-12" / file, 20)
    assert "checkpoint-12 is not whole" in assert_resumes(10)


@pytest.mark.parametrize("fault", ["lasting_nan_gradient", "lasting_infinite_gradient"])
def test_lasting_bad_gradients_stop_the_run_and_it_resumes(fault, with_fault, assert_resumes, out):
    message = with_fault(fault, 5)
    assert all(words in message for words in ("not a number in steps 5 to 9", "--learning_rate"))
    assert [line["grad_norm"] for line in read_jsonl(out / "metrics.jsonl")][4:] == [None] * 5
    assert_resumes(4)


def test_one_bad_gradient_is_skipped(with_fault, out, capsys):
    assert with_fault("nan_gradient", 4, "--save_steps", 1, "--save_total_limit", 0) is None
    assert "Step 4 is skipped" in capsys.readouterr().err
    assert json.loads((out / "summary.json").read_text())["skipped_steps"] == 1
    assert checkpoints(out) == [1, 2, 3, *range(5, 13)]
    states = torch.load(out / "checkpoint-12/optimizer.pt")["state"].values()
    assert {int(state["step"]) for state in states} == {11}
    assert all(tensor.isfinite().all() for tensor in [*adapter(out).values(), *(s["exp_avg_sq"] for s in states)])


def test_one_bad_loss_is_skipped_and_not_logged_as_zero(model_folder, rows, out, monkeypatch):
    calls, sound = iter(range(99)), NextToken.loss_sum
    monkeypatch.setattr(
        NextToken, "loss_sum", lambda *a: LossSum(sound(*a).loss + (torch.inf if next(calls) == 1 else 0))
    )
    assert train(model_folder, rows, out, "--eval_fraction", 0)["skipped_steps"] == 1
    assert [loss is None for loss in losses(out)] == [False, True, False]


def test_two_runs_cannot_share_a_folder(model_folder, rows, out):
    program = "import sys, pathlib; from ascend_recipes.runs.folder import run_folder"
    program += "; lock = run_folder.claim(pathlib.Path(sys.argv[1]), [], 2)"
    command = [sys.executable, "-c", f"{program}; print(flush=True); input()", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as other:
        other.stdout.readline()
        assert "Another run is training in" in refusal(RECIPE / "train.py", *recipe_flags(model_folder, rows, out))
        other.kill()
    assert train(model_folder, rows, out, "--max_steps", 1)["steps"] == 1


def test_a_file_system_without_locks(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "")

    monkeypatch.setattr("fcntl.lockf", refuse)
    run_folder.claim(tmp_path, [], 2).close()
    assert "has no locks" in capsys.readouterr().err


def test_more_epochs_continue_a_finished_run(model_folder, rows, out, tmp_path, capsys):
    flags = [*FLAGS, "--lr_scheduler_type", "constant"]
    train(model_folder, rows, tmp_path / "at once", *flags, "--num_train_epochs", 2)
    train(model_folder, rows, out, *flags, "--num_train_epochs", 1)
    assert "raise --num_train_epochs" in refusal(
        RECIPE / "train.py", *recipe_flags(model_folder, rows, out, *flags, "--num_train_epochs", 1)
    )
    assert train(model_folder, rows, out, *flags, "--num_train_epochs", 2)["steps"] == 6
    assert "result will be replaced" in capsys.readouterr().err
    assert_close(adapter(out), adapter(tmp_path / "at once"), tolerance=0)


def test_a_longer_run_goes_on_at_the_longer_schedules_rate_and_with_no_false_warning(model_folder, rows, out):
    train(model_folder, rows, out, "--max_steps", 2, "--lr_scheduler_type", "linear")
    with mock.patch("transformers.trainer_utils.logger") as logger:
        train(model_folder, rows, out, "--max_steps", 4, "--lr_scheduler_type", "linear")
    rates = [line["learning_rate"] for line in read_jsonl(out / "metrics.jsonl")]
    assert rates == pytest.approx([1e-3, 0.5e-3, 0.5e-3, 0.25e-3])
    assert not logger.warning_once.called
    with mock.patch("transformers.trainer_utils.logger") as logger:  # a true warning does come that way
        train(model_folder, rows, out, "--max_steps", 5, "--lr_scheduler_type", "linear", "--logging_steps", 2)
    assert "logging_steps" in logger.warning_once.call_args.args[0]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--gradient_accumulation_steps", 4], "step size"),
        (["--quantize", "nf4"], "quantize"),
        (["--lora_rank", 2], "lora_rank"),
    ],
)
def test_a_changed_run_is_refused_with_the_way_out(flags, said, with_fault, model_folder, rows, out, tmp_path):
    with_fault("SIGTERM", 1)
    message = refusal(RECIPE / "train.py", *recipe_flags(model_folder, rows, out, *FLAGS, *flags))
    assert f"another {said}. Choose another --output_dir" in message
    assert (f"--adapter {out}/checkpoint-1" in message) == (said != "lora_rank")


def test_another_model_of_the_same_name_or_fewer_steps_are_refused(with_fault, model_folder, rows, out, tmp_path):
    with_fault("SIGTERM", 3)
    twin = shutil.copytree(model_folder, tmp_path / model_folder.name)
    again = [RECIPE / "train.py", *recipe_flags(twin, rows, out, *FLAGS)]
    assert "past this command's 2 steps" in refusal(*again, "--max_steps", 2)
    tiny.model(initializer_range=0.1).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", twin)
    assert "another model weights." in refusal(*again)


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "name"), [("1", "SIGINT"), ("2", "SIGHUP")])
def test_a_signal_that_also_ends_the_reader_of_the_output_still_saves(processes, name, model_folder, rows, out):
    """As Ctrl-C does to `run.sh 2>&1 | tee log`, and a lost connection to a terminal."""
    flags = recipe_flags(model_folder, rows, out, "--max_steps", 900, "--save_steps", 900, "--disable_tqdm", "true")
    env = {**os.environ, "PYTHON": sys.executable, "NPROC": processes, "MASTER_PORT": support.free_port()}
    command = ["env", "--default-signal", "bash", RECIPE / "run.sh", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=env | {"GLOO_SOCKET_IFNAME": "lo"}) as run:
        assert any(line.startswith(b"Step 2 of") for line in run.stderr)
        run.send_signal(signal.Signals[name])
        run.stderr.close()
    assert run.returncode == 128 + signal.Signals[name]
    assert len(list(out.glob("checkpoint-*/complete.json"))) == 1


def test_a_new_run_starts_from_an_earlier_adapter(rows, tmp_path, monkeypatch):
    model_folder = tiny.save_model(tmp_path / "model", **tiny.IN_WHOLE_BLOCKS)
    shape = ["--lora_rank", 3, "--lora_alpha", 5, "--lora_targets", "v_proj,up_proj", "--learning_rate", 1e-2]
    shape += ["--quantize", "nf4"]
    first = train(model_folder, rows, tmp_path / "first", *shape)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "npu")  # PEFT's loader would now ask for card 0
    argv = [RECIPE / "train.py", "--data", rows, "--use_cpu", "--adapter", tmp_path / "first", "--output_dir"]
    support.run_script(*argv, tmp_path / "second", "--max_steps", 1, "--load_best_model_at_end")
    second = json.loads((tmp_path / "second/summary.json").read_text())
    assert second["eval_loss_before"] == first["eval_loss_after"] != first["eval_loss_before"]
    assert (second["steps"], second["settings"]["lora_alpha"]) == (1, 5)
    other = tiny.save_model(tmp_path / "other", num_hidden_layers=2)
    for more in (["--lora_rank", 4], ["--lora_alpha", 4], ["--lora_targets", "q_proj"], ["--model", other]):
        assert "does not fit this run" in refusal(*argv, tmp_path / "third", *more)
    assert "finished LoRA run" in refusal(*argv, tmp_path / "third", "--adapter", tmp_path)
    assert "would write into or over" in refusal(*argv, tmp_path / "first")


OVERFIT = ["--learning_rate", 0.03, "--lr_scheduler_type", "constant", "--max_steps", 40, "--eval_steps", 2]


def test_the_best_checkpoint_is_named_and_kept_and_overfitting_is_said(model_folder, rows, out, capsys):
    summary = train(
        model_folder, rows, out, *OVERFIT, "--eval_fraction", 0.8, "--save_steps", 2, "--save_total_limit", 1
    )
    best = min(summary["evaluations"], key=lambda evaluation: evaluation["loss"])["step"]
    assert (summary["best_checkpoint"], summary["overfitted"]) == (f"checkpoint-{best}", True)
    assert checkpoints(out) == [best, 40]
    assert "has overfitted" in capsys.readouterr().err


def test_patience_stops_early_and_delivers_the_best_also_across_a_resume(model_folder, rows, out):
    flags = [*OVERFIT, "--patience", 2, "--save_steps", 1000]
    summary = train(model_folder, rows, out, *flags)
    best = min(summary["evaluations"], key=lambda evaluation: evaluation["loss"])
    assert summary["steps"] == best["step"] + 4 < 40
    assert summary["eval_loss_after"] == best["loss"]
    assert_close(adapter(out), adapter(out / summary["best_checkpoint"]), tolerance=0)
    (out / "summary.json").unlink()
    assert train(model_folder, rows, out, *flags)["evaluations"] == summary["evaluations"]


def test_a_checkpoint_of_format_version_1_resumes(model_folder, rows, tmp_path, earlier_split):
    """`tests/stored/run-v1` is what that release left of this command, when it was stopped after two steps."""
    flags = [*FLAGS, "--num_train_epochs", 1, "--lora_rank", 1, "--lora_targets", "v_proj"]
    model = shutil.copytree(model_folder, tmp_path / "tiny")
    shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "old")
    assert "another quantize" in refusal(
        RECIPE / "train.py", *recipe_flags(model, rows, tmp_path / "old", *flags, "--quantize", "nf4")
    )
    resumed, whole = (train(model, rows, tmp_path / name, *flags) for name in ("old", "new"))
    assert (tmp_path / "old/checkpoint-2").is_dir()
    assert not list(tmp_path.glob("old/set-aside-*"))
    assert (resumed["steps"], resumed["tokens"]) == (3, whole["tokens"])
    assert losses(tmp_path / "old") == pytest.approx(losses(tmp_path / "new"), rel=1e-5)
    assert_close(adapter(tmp_path / "old"), adapter(tmp_path / "new"))


def test_a_file_that_lost_its_end_in_silence_makes_no_checkpoint(out):
    out.mkdir()
    torch.save(torch.ones(10_000), out / "optimizer.pt")
    run_folder.require_written(out)
    os.truncate(out / "optimizer.pt", (out / "optimizer.pt").stat().st_size - 100)
    with pytest.raises(OSError, match="No space left"):
        run_folder.require_written(out)
    assert not out.exists()


def test_dropped_samples_count_in_whether_a_finished_run_goes_on(model_folder, rows, out):
    assert train(model_folder, rows, out, "--dataloader_drop_last")["steps"] == 2
    assert train(model_folder, rows, out, "--dataloader_drop_last", "--max_steps", 3)["steps"] == 3
