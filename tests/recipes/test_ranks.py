"""Two real processes, under DDP and real DeepSpeed, against one plain process."""

import functools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.helpers import ascend, support, tiny, warm
from tests.helpers.reference import assert_close
from tests.helpers.support import FULL, QLORA, RECIPE, chat, free_port, launch, losses, recipe_flags, train

pytestmark = pytest.mark.slow
CONFIGS = ["zero2", "zero2_offload", "zero3", "zero3_offload"]
# Thirteen samples in steps of six: the last has one, so a rank has none. A long answer is several chunks of the loss.
LENGTHS = (2, 3, 40, 160, 5, 9, 1, 30, 7, 4, 11, 6, 50, 20, 8, 70)
ROWS = [chat(f"where is {number}", "late " * length) for number, length in enumerate(LENGTHS)]
STEPS = ["--eval_fraction", 0.2, "--micro_batch_tokens", 100, "--num_train_epochs", 2, "--dtype", "fp32"]
# A large epsilon, or Adam would magnify the rounding in tiny gradients. The norm is clipped in every step.
STEPS += ["--learning_rate", 3e-3, "--adam_epsilon", 1e-3, "--weight_decay", 0.1, "--warmup_steps", 1]
STEPS += ["--max_grad_norm", 0.5, "--save_steps", 2, "--eval_steps", 2]
ONE, TWO = ["--gradient_accumulation_steps", 6], ["--gradient_accumulation_steps", 3]


def weights(folder):
    return load_file(*folder.glob("*model.safetensors"))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def exact(recipe):
    return STEPS + ["--lora_dropout", 0] * (recipe != FULL)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def assert_equals_one_process(model_folder, rows, tmp_path_factory):
    @functools.cache
    def reference(recipe, model, *flags):
        folder = tmp_path_factory.mktemp("one") / "out"
        train(model, rows, folder, *exact(recipe), *ONE, "--plain", *flags, recipe=recipe)
        return folder

    def check(folder, recipe, *flags, model=model_folder, ranks=2):
        one = reference(recipe, model, *flags)
        assert (summary(folder)["world_size"], summary(folder)["samples"]) == (ranks, 26)
        for key in ("tokens", "supervised_tokens", "eval_loss_before", "eval_loss_after"):
            assert summary(folder)[key] == pytest.approx(summary(one)[key], rel=1e-4)
        norms = [[line["grad_norm"] for line in support.read_jsonl(f / "metrics.jsonl")] for f in (folder, one)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        assert losses(folder) == pytest.approx(losses(one), rel=1e-4)
        assert_close(weights(folder), weights(one))

    return check


@pytest.fixture
def no_compiler(tmp_path):
    return {"CXX": "/bin/false", "CC": "/bin/false", "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")}


@pytest.fixture
def argv(model_folder, rows, tmp_path):
    return lambda recipe, *flags: recipe_flags(model_folder, rows, tmp_path / "out", *exact(recipe), *TWO, *flags)


@pytest.mark.parametrize("config", ["none", *CONFIGS])
@pytest.mark.parametrize("recipe", [FULL, RECIPE], ids=["full", "lora"])
def test_two_ranks_equal_one_plain_process(recipe, config, argv, assert_equals_one_process, no_compiler, tmp_path):
    ended = launch(
        argv(recipe, "--deepspeed", config, "--recompute", 2 * ("offload" in config)),
        tmp_path,
        recipe,
        NPROC="2",
        **no_compiler,
        **warm.variables(),
    )
    assert ended.returncode == 0, ended.stderr
    assert_equals_one_process(tmp_path / "out", recipe)
    assert summary(tmp_path / "out")["fast_paths"][:3] == ["packing", "shared_prefixes", "chunked_loss"]
    assert "ignores" not in ended.stderr
    assert not list(tmp_path.glob("built/*/*"))


def test_the_deepspeed_launcher_with_a_tied_head(rows, assert_equals_one_process, tmp_path):
    model = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)
    flags = recipe_flags(model, rows, tmp_path / "out", *STEPS, *TWO, "--deepspeed", "ds_configs/zero3.json")
    launcher = [Path(sys.executable).with_name("deepspeed"), "--hostfile", os.devnull, "--num_accelerators", 2]
    ended = ascend.python(*launcher, "--master_port", free_port(), FULL / "train.py", *flags, OMP_NUM_THREADS="1")
    assert ended.returncode == 0, ended.stderr
    assert_equals_one_process(tmp_path / "out", FULL, model=model)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.use_cache


def test_torchrun_itself_with_plain_zero3(argv, assert_equals_one_process, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port(), "--"]
    ended = ascend.python(*launcher, RECIPE / "train.py", *argv(RECIPE, "--deepspeed", "zero3", "--plain"))
    assert ended.returncode == 0, ended.stderr
    assert_equals_one_process(tmp_path / "out", RECIPE)


def test_deepspeed_in_one_process_with_no_launcher(argv, assert_equals_one_process, tmp_path):
    ended = launch(argv(FULL, *ONE, "--deepspeed", "zero2_offload"), recipe=FULL, **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert_equals_one_process(tmp_path / "out", FULL, ranks=1)


def on_two_machines(flags_of, **env):
    env |= {"NNODES": "2", "NPROC": "1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: launch(flags_of(rank), NODE_RANK=str(rank), **env), range(2)))


def test_two_machines(argv, assert_equals_one_process, tmp_path):
    for ended in on_two_machines(lambda _: argv(RECIPE, "--deepspeed", "zero2", "--save_steps", 1)):
        assert ended.returncode == 0, ended.stderr
    assert_equals_one_process(tmp_path / "out", RECIPE)


@pytest.mark.parametrize("other", ["rows and rate", "weights"])
def test_two_machines_with_different_jobs_both_stop_and_say_what_differs(other, argv, model_folder, rows, tmp_path):
    copies = ["--model", shutil.copytree(model_folder, tmp_path / "copy"), "--output_dir", tmp_path / "elsewhere"]
    if other == "weights":  # in one byte, which no sample of them would meet
        content = bytearray((tmp_path / "copy/model.safetensors").read_bytes())
        content[-7] ^= 1
        (tmp_path / "copy/model.safetensors").write_bytes(content)
        second, said = argv(RECIPE, *copies), "in: model weights."
    else:
        second = argv(RECIPE, *copies, "--learning_rate", 1e-4)
        second[second.index(rows)] = support.write_jsonl(tmp_path / "longer.jsonl", [*ROWS, chat("one", "more")])
        said = "in: data, learning_rate (0.0001, against 0.003)."
    commands = [[*flags, "--save_strategy", "no"] for flags in (argv(RECIPE), second)]
    for ended in on_two_machines(commands.__getitem__, **warm.variables()):
        assert (ended.returncode, "Rank 1, on machine 1" in ended.stderr, said in ended.stderr) == (1, True, True)


@pytest.mark.parametrize("config", ["none", "zero2"])
def test_qlora_on_two_ranks_equals_one(config, rows, assert_equals_one_process, tmp_path):
    model = tiny.save_model(tmp_path / "qwen3", "qwen3", "qwen3", **tiny.IN_WHOLE_BLOCKS)
    flags = recipe_flags(model, rows, tmp_path / "out", *exact(QLORA), *TWO, "--deepspeed", config)
    ended = launch(flags, recipe=QLORA, **warm.variables())  # two is its default
    assert ended.returncode == 0, ended.stderr
    assert_equals_one_process(tmp_path / "out", QLORA, model=model)


@pytest.mark.simulated_npu
@pytest.mark.parametrize(
    ("recipe", "config"),
    [(RECIPE, "none"), (RECIPE, "zero2"), (RECIPE, "zero3"), (FULL, "auto"), (FULL, "zero3")],
    ids=lambda value: getattr(value, "name", value),
)
def test_on_two_simulated_cards(recipe, config, model_folder, rows, assert_equals_one_process, tmp_path):
    flags = [*exact(recipe), *TWO, "--deepspeed", config]
    run = ascend.train_on_npu(model_folder, rows, tmp_path, *flags, recipe=recipe, cards=2)
    assert_equals_one_process(run.folder, recipe)
    assert set(ascend.FUSED) < set(run.summary["fast_paths"])
    assert ("DeepSpeed: zero2, the lightest that fits" in run.said) == (config == "auto")
    if recipe == RECIPE:  # the adapter's gradient crosses the wire once a step, though a step has several pieces
        reduced = [line for line in run.lines("collective") if "reduce" in line["what"]]
        numbers = sum(int(line["what"].split()[-1]) * line["count"] for line in reduced)
        assert numbers / 6 / sum(w.numel() for w in weights(run.folder).values()) == pytest.approx(
            0.5 if config == "zero3" else 1, rel=0.05
        )


@pytest.mark.simulated_npu
@pytest.mark.parametrize(
    ("chip", "dtype", "config"), [("Ascend910B2", "bf16", "zero3"), ("Ascend910B", "fp16", "zero2")]
)
def test_deepspeed_takes_the_chips_precision_and_keeps_fp32_masters(chip, dtype, config, model_folder, rows, tmp_path):
    flags = ["--deepspeed", config, "--max_steps", 12, "--gradient_accumulation_steps", 2, "--learning_rate", 1e-3]
    run = ascend.train_on_npu(model_folder, rows, tmp_path, *flags, "--save_steps", 12, recipe=FULL, cards=2, chip=chip)
    assert run.summary["dtype"] == dtype
    assert run.summary["eval_loss_after"] < run.summary["eval_loss_before"]
    assert {w.dtype.itemsize for w in weights(run.folder).values()} == {2}
    stored = sum(path.stat().st_size for path in run.folder.glob("checkpoint-12/*/*optim_states.pt"))
    assert stored / sum(w.numel() for w in weights(run.folder).values()) == pytest.approx(12, rel=0.05)


@pytest.mark.parametrize(
    ("recipe", "config", "faults"),
    [
        (
            RECIPE,
            "none",
            [
                ("SIGTERM_launcher 1 0", 143, "Stopped, and saved at step"),
                ("bug 5 1", 1, "ZeroDivisionError: the planted one"),
                ("SIGKILL 6 1", 1, "Process 1 was ended by SIGKILL"),
            ],
        ),
        (RECIPE, "zero3", [("SIGINT 3 1", 130, "saved at step 3"), ("lasting_nan_gradient 5 1", 1, "in steps 5 to 9")]),
        (FULL, "zero3", [("full_disk 6 0", 1, "The disk is full")]),
        (FULL, "zero2_offload", [("lasting_nan_gradient 5 0", 1, "in steps 5 to 9")]),
    ],
    ids=["ddp", "lora-zero3", "full-zero3", "full-zero2_offload"],
)
def test_faults_end_every_rank_with_one_message_and_the_run_resumes(recipe, config, faults, argv, tmp_path):
    flags = ["--deepspeed", config, "--num_train_epochs", 4, "--load_best_model_at_end"]
    flags = argv(recipe, *flags, *["--lora_dropout", 0.3] * (recipe != FULL))
    unbroken = launch(flags, recipe=recipe, NPROC="2", **warm.variables())
    assert unbroken.returncode == 0, unbroken.stderr
    shutil.move(tmp_path / "out", tmp_path / "unbroken")
    for fault, status, said in faults:
        # Only a fresh process is the launcher's own child.
        ended = support.launch_with_fault(fault, recipe, flags, 2, **({} if "launcher" in fault else warm.variables()))
        assert (ended.returncode, ended.stderr.count(said)) == (status, 1), ended.stderr
        assert ended.stderr.count("Traceback") == fault.startswith("bug"), ended.stderr
    resumed = launch(flags, recipe=recipe, NPROC="2", **warm.variables())
    assert resumed.returncode == 0, resumed.stderr
    assert f"Continuing from {tmp_path}/out/checkpoint-4" in resumed.stderr
    assert losses(tmp_path / "out") == losses(tmp_path / "unbroken")
    assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), tolerance=0)


def test_finished_ranks_exit_however_late_gloos_threads_run(tmp_path):
    command, env = [sys.executable, "-m", "tests.programs.ending", tmp_path], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, cwd=support.ROOT, env=env, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
