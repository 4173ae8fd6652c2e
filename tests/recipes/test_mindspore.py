"""The MindSpore recipe, in real MindSpore on the CPU, against stock transformers, PEFT and Trainer."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import proof, results, support, tiny
from tests.helpers.reference import assert_close
from tests.helpers.support import MINDSPORE, ROOT, adapter, free_port, launch, losses, recipe_flags

PYTHON = ROOT / ".venv-mindspore/bin/python"
IN_THE_CHECKOUT = {"PYTHONPATH": str(ROOT)}
pytestmark = pytest.mark.slow
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
# With dropout. Nine rows in steps of four: the last has one, so a rank has none. Some steps take several pieces.
STEPS = ["--eval_fraction", 0.25, "--num_train_epochs", 2, "--learning_rate", 1e-2, "--adam_epsilon", 1e-3]
STEPS += ["--micro_batch_tokens", 150, "--save_steps", 2, "--eval_steps", 3, "--system", "it's a $HOME `test`"]
TWO = ["--gradient_accumulation_steps", 2]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """No number of ranks divides its vocabulary."""
    return tiny.save_published(tmp_path_factory.mktemp("qwen3"), "Qwen3-32B", vocab_size=521)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("my rows") / "rows.jsonl", support.conversations(12))


def train(argv, ranks=1):
    ended = launch(argv, recipe=MINDSPORE, PYTHON="", NPROC=str(ranks))
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


@pytest.fixture(scope="module")
def one_process(published, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one") / "out"
    train(recipe_flags(published, rows, folder, *STEPS, "--gradient_accumulation_steps", 4))
    return folder


def assert_equal_runs(folder, reference):
    assert losses(folder) == pytest.approx(losses(reference), rel=1e-5)
    assert_close(adapter(folder), adapter(reference))
    ours, theirs = (results.read(one / "summary.json") for one in (folder, reference))
    for key in ("samples", "tokens", "supervised_tokens", "eval_loss_before", "eval_loss_after"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-5)


def test_the_first_step_on_two_ranks_under_mpirun_equals_stock_transformers(published, tmp_path):
    step = proof.FirstStep.of(published, tmp_path, TARGETS)
    mpirun = ["mpirun", "-n", 2, "--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0), "bash"]
    argv = recipe_flags(published, step.rows, tmp_path / "out", *step.flags(2), "--micro_batch_tokens", 100)
    command, env = [*mpirun, MINDSPORE / "run.sh", *argv], os.environ | {"MASTER_PORT": free_port(), "PYTHON": ""}
    ended = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    step.assert_taken_in(tmp_path / "out")
    assert results.read(tmp_path / "out/summary.json")["world_size"] == 2


def test_fused_operators_are_used_only_if_they_agree(tmp_path):
    """With a tied head."""
    model = tiny.save_published(tmp_path / "model", "Qwen3-32B", tie_word_embeddings=True)
    step = proof.FirstStep.of(model, tmp_path, TARGETS)
    command = [
        PYTHON,
        ROOT / "tests/programs/inside_mindspore.py",
        *recipe_flags(model, step.rows, tmp_path / "out", *step.flags()),
    ]
    ended = subprocess.run(
        list(map(str, command)), env=os.environ | IN_THE_CHECKOUT, capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 0, ended.stderr
    both = ["rms_norm", "flash_attention_score"]
    found = {"real": [], "gradient": both[1:], "top_left": both[:1], "": both, "has_torch": False}
    assert json.loads(ended.stdout.splitlines()[-1]) == found
    assert results.read(tmp_path / "out/summary.json")["fast_paths"][-2:] == both
    step.assert_taken_in(tmp_path / "out")


def test_stock_peft_and_the_tools_take_the_result(one_process, published, tmp_path, capsys):
    run = shutil.copytree(one_process, tmp_path / "run")
    assert {"loss.png", "heldout.jsonl", "tokenizer.json", "checkpoint-6"} <= {path.name for path in run.iterdir()}
    events = EventAccumulator(str(run / "runs/mindspore")).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == [1, 2, 3, 4, 5, 6]
    proof.assert_stock_peft_and_the_tools_take(run, published, tmp_path, capsys)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_optimizer_and_the_schedule_are_those_of_trainer(dtype, published, rows, tmp_path):
    start = proof.FirstStep.of(published, tmp_path, ["q_proj", "v_proj"]).start
    (start / "summary.json").write_text('{"settings": {"quantize": "nf4"}}')  # as after the QLoRA recipe
    flags = [*STEPS, "--adapter", start, "--lora_dropout", 0, "--warmup_steps", 0.3, "--weight_decay", 0.1]
    flags += ["--max_grad_norm", 0.5, "--gradient_accumulation_steps", 4, "--logging_steps", 2]
    flags += ["--lr_scheduler_type", "linear", "--load_best_model_at_end", "--eval_steps", 2] * (dtype == "fp16")
    support.train(published, rows, tmp_path / "torch", *flags, "--plain", "--quantize", "none")
    train(recipe_flags(published, rows, tmp_path / "out", *flags, "--dtype", dtype))
    assert results.read(tmp_path / "out/summary.json")["settings"]["quantize"] == "none"
    tolerance = {"fp32": 1e-4, "fp16": 3e-2}[dtype]
    ours, theirs = (support.read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("out", "torch"))
    for key in ("step", "loss", "grad_norm", "learning_rate"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], rel=tolerance)
    assert_close(adapter(tmp_path / "out"), adapter(tmp_path / "torch"), tolerance)


def test_two_ranks_under_msrun_equal_one_through_a_signal_and_a_kill(one_process, published, rows, tmp_path):
    out = tmp_path / "out"
    argv = recipe_flags(published, rows, out, *STEPS, *TWO)

    def interrupt(when, number):
        env = os.environ | {"MASTER_PORT": free_port(), "PYTHON": ""}
        command = ["bash", MINDSPORE / "run.sh", *map(str, argv)]
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as launcher:
            while not when():
                assert launcher.poll() is None, launcher.stderr.read()
                time.sleep(0.01)
            started = psutil.Process(launcher.pid).children()
            launcher.send_signal(number)
            said = launcher.communicate(timeout=120)[1]
        assert len(started) == 3  # two is the default, beside the scheduler
        alive = psutil.wait_procs(started, timeout=5)[1]
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
        return launcher.returncode, said

    status, said = interrupt(lambda: (out / "metrics.jsonl").exists() and losses(out), signal.SIGTERM)
    assert (status, said.count("Stopped, and saved at step")) == (143, 1), said
    assert interrupt((out / "checkpoint-4/complete.json").exists, signal.SIGKILL)[0] == -signal.SIGKILL
    (out / "checkpoint-5").mkdir()
    said = train(argv, ranks=2)
    assert f"Continuing from {out}/checkpoint-4" in said
    assert "checkpoint-5 is not whole" in said
    assert_equal_runs(out, one_process)
    assert results.read(out / "summary.json")["world_size"] == 2


def test_an_error_on_one_rank_ends_both_with_one_message(published, rows, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")  # only the first rank looks
    ended = launch(recipe_flags(published, rows, tmp_path), recipe=MINDSPORE, PYTHON="")
    assert (ended.returncode, ended.stderr.count("Error"), ended.stderr.count("would write into")) == (1, 1, 1)


def test_what_it_lacks_is_refused_by_name(published, model_folder, rows, tmp_path):
    """In one process, since each import of MindSpore takes seconds."""
    cases = {
        "--deepspeed is not supported": ["--deepspeed=zero3"],
        "--optim is not supported": ["--optim", "sgd"],
        "--plan is not supported": ["--plan"],
        "--quantize: invalid choice": ["--quantize", "nf4"],
        "--recompute: invalid choice": ["--recompute", "none"],
        "--save_steps 0 makes no sense": ["--save_steps", 0],
        "is a qwen2": ["--model", model_folder],
        "no bf16": ["--bf16"],
        "has no lm_head": ["--lora_targets", "lm_head"],
    }
    program = (
        "import json, runpy, sys\n"
        "for sys.argv in json.load(sys.stdin):\n"
        "    try: runpy.run_path('train.py', run_name='__main__')\n"
        "    except SystemExit as ended: print(ended)"
    )
    commands = [["train.py", *map(str, recipe_flags(published, rows, tmp_path, *flags))] for flags in cases.values()]
    said = subprocess.check_output(
        [PYTHON, "-c", program], input=json.dumps(commands), cwd=MINDSPORE, env=os.environ | IN_THE_CHECKOUT, text=True
    )
    for wanted, line in zip(cases, said.splitlines(), strict=True):
        assert line.startswith("Error: ") and wanted in line
