"""The unchanged recipe, as a real process, on the simulated NPU."""

import functools
import json

import pytest

from ascend_recipes.base.host import free_port
from tests.helpers import ascend, support, tiny
from tests.helpers.ascend import FUSED, train_on_npu
from tests.helpers.reference import assert_close
from tests.helpers.support import EXACT, PORTABLE, RECIPE, ROOT, adapter, launch, losses, train

pytestmark = pytest.mark.simulated_npu
FLAGS = [*EXACT, "--dtype", "fp32", "--micro_batch_tokens", 200, "--max_steps", 3, "--save_strategy", "no"]
# With no held-out conversation, the recipe generates no answers, which is the simulator's slowest work.
UNANSWERED = ["--eval_data", ROOT / "tests/simulated_npu/heldout.txt"]
FLAGS += UNANSWERED
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", support.conversations(30))


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """It has a norm for each head, and here the published head size."""
    sizes = tiny.IN_WHOLE_BLOCKS | {"head_dim": 128}
    return tiny.save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", "qwen3", **sizes)


@pytest.fixture(scope="module")
def on_cpu(rows, tmp_path_factory):
    @functools.cache
    def run(model, *flags):
        folder = tmp_path_factory.mktemp("cpu") / "out"
        train(model, rows, folder, *FLAGS, "--plain", *flags)
        return folder

    return run


@pytest.fixture(scope="module")
def lora(model_folder, rows, tmp_path_factory):
    return train_on_npu(model_folder, rows, tmp_path_factory.mktemp("lora"), *FLAGS)


@pytest.fixture(scope="module")
def qlora(qwen3, rows, tmp_path_factory):
    flags = ["--quantize", "nf4", "--micro_batch_tokens", 2048]
    return train_on_npu(qwen3, rows, tmp_path_factory.mktemp("qlora"), *FLAGS, *flags)


def assert_same_training(run, reference):
    assert losses(run.folder) == pytest.approx(losses(reference), rel=1e-4)
    assert_close(adapter(run.folder), adapter(reference))


def test_lora_equals_the_cpu(lora, on_cpu, model_folder):
    assert_same_training(lora, on_cpu(model_folder))
    assert lora.summary["fast_paths"] == PORTABLE + FUSED
    assert lora.summary["computed_tokens"] < 0.9 * lora.summary["tokens"]
    assert all(said in lora.said for said in ("Device: NPU (Ascend910B2)", "Recomputing 0 of 3 layers"))


@slow
def test_a_fresh_process_finds_cann_and_equals_the_cpu_too(on_cpu, model_folder, rows, tmp_path):
    assert_same_training(train_on_npu(model_folder, rows, tmp_path, *FLAGS, fresh=True), on_cpu(model_folder))


def test_qlora_equals_bitsandbytes_on_the_cpu(qlora, on_cpu, qwen3):
    assert_same_training(qlora, on_cpu(qwen3, "--quantize", "nf4"))
    with pytest.raises(AssertionError):
        assert_close(adapter(qlora.folder), adapter(on_cpu(qwen3)), 0.05)  # it is not the unquantised run
    assert qlora.summary["fast_paths"] == [*PORTABLE, "npu_nf4", *FUSED]
    assert qlora.summary["computed_tokens"] < 0.9 * qlora.summary["tokens"]


@pytest.mark.parametrize("operator", FUSED)
def test_what_the_summary_lists_runs_in_every_step(operator, lora, qlora):
    assert all(run.count("fused", step, operator) >= 3 for run in (lora, qlora) for step in (1, 2))


def test_we_read_one_small_tensor_in_a_step(lora, qlora):
    pieces = [run.count("fused", 1, "npu_fusion_attention") for run in (lora, qlora)]
    assert pieces[0] > pieces[1]
    for run in (lora, qlora):
        # The held-out loss is read once for each evaluation, which here follows every step.
        reads = [line for line in run.lines("host read", 1) if "_heldout_metrics" not in line["caller"]]
        ours = [
            line
            for line in reads
            if line["caller"].startswith((f"{ROOT}/common", f"{ROOT}/ascend_recipes", f"{ROOT}/recipes"))
        ]
        assert [(line["what"], line["count"]) for line in ours] == [("copy of 2", 1)]
        assert sum(line["count"] for line in reads) == 2  # and Trainer reads the loss that it logs
        assert run.count("host read", 1) == 3


def test_nf4_keeps_off_the_ai_cpu(qlora):
    assert [line for line in qlora.lines("ai cpu") if line["step"] < 3] == []


def test_kernels_are_not_compiled_for_each_length(lora):
    assert "jit_compile=False" in [line["what"] for line in lora.lines("card")]


@slow
def test_plain_uses_none_of_ours_and_bitsandbytes_own_kernels_need_the_ai_cpu(
    qwen3, rows, on_cpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # or those kernels try to compile at each call
    run = train_on_npu(qwen3, rows, tmp_path, *FLAGS, "--quantize", "nf4", "--plain")
    assert_same_training(run, on_cpu(qwen3, "--quantize", "nf4"))
    assert (run.summary["fast_paths"], run.count("fused")) == ([], 0)
    assert run.count("ai cpu", 1) > 100


@slow
def test_int8_equals_bitsandbytes_on_the_cpu(model_folder, rows, on_cpu, tmp_path):
    run = train_on_npu(model_folder, rows, tmp_path, *FLAGS, "--quantize", "int8")
    assert_same_training(run, on_cpu(model_folder, "--quantize", "int8"))
    assert "npu_int8" in run.summary["fast_paths"]
    assert (run.count("ai cpu", 1), run.count("host read", 1)) == (0, 3)


@slow
@pytest.mark.parametrize(
    "faults",
    [
        {"npu_fusion_attention": "scale", "npu_rms_norm": "nan"},
        {"npu_fusion_attention": "inverted_mask", "npu_swiglu": "gradient", "npu_rotary_mul": "exception"},
        {"npu_swiglu": "missing"},
    ],
    ids=lambda faults: "+".join(faults.values()),
)
def test_the_run_goes_on_without_a_faulty_operator(faults, model_folder, rows, on_cpu, tmp_path):
    run = train_on_npu(model_folder, rows, tmp_path, *FLAGS, faults=",".join(map("=".join, faults.items())))
    assert_same_training(run, on_cpu(model_folder))
    assert run.summary["fast_paths"] == PORTABLE + [name for name in FUSED if name not in faults]
    for name in faults:
        assert run.said.count(f"{name} is switched off, because") == 1
        assert run.count("fused", 1, name) == 0


@slow
def test_a_fault_on_one_card_switches_the_operator_off_on_all(qwen3, rows, on_cpu, tmp_path):
    flags = [*FLAGS, "--quantize", "nf4", "--gradient_accumulation_steps", 4]
    run = train_on_npu(qwen3, rows, tmp_path, *flags, cards=2, faults="npu_rms_norm=gradient@1")
    assert_same_training(run, on_cpu(qwen3, "--quantize", "nf4"))
    assert run.said.count("npu_rms_norm is switched off, because it failed its check on another card") == 1
    for rank in (0, 1):
        assert {line["what"].partition("(")[0] for line in run.lines("fused", 1, rank)} == set(FUSED) - {"npu_rms_norm"}
        assert {line["what"] for line in run.lines("card", rank=rank)} == {rank, "jit_compile=False"}
        assert {line["what"] for line in run.lines("memory", rank=rank)} == {f"npu:{rank}"}


@slow
def test_a_notebooks_rank_table_does_not_stop_a_run_that_torchrun_starts(model_folder, rows, tmp_path):
    table = tmp_path / "hccl.json"
    table.write_text(json.dumps({"server_list": [{"device": [{"rank_id": str(rank)} for rank in range(4)]}]}))
    env = ascend.machine(tmp_path, sourced=True, cards=4) | {"RANK_TABLE_FILE": str(table)}
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port(), RECIPE / "train.py"]
    flags = ["--model", model_folder, "--data", rows, "--output_dir", tmp_path / "out", *FLAGS, "--max_steps", 1]
    ended = ascend.python(*torchrun, *flags, **env)
    assert (ended.returncode, ended.stderr.count("RANK_TABLE_FILE is ignored")) == (0, 1), ended.stderr


def test_a_card_that_another_job_has_filled_gets_advice_and_no_traceback(model_folder, rows, tmp_path):
    flags = ["--model", model_folder, "--data", rows, "--output_dir", tmp_path / "out", *FLAGS]
    ended = launch(flags, **ascend.machine(tmp_path, free_mib=1), **ascend.warm_simulator())
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), ended.stderr
    assert "whether another job holds memory" in ended.stderr.splitlines()[-1]


@slow
@pytest.mark.parametrize(
    ("chip", "faults", "dtype", "operators"),
    [
        ("Ascend910B2", "", "bf16", [*FUSED, "fused_adamw"]),
        ("Ascend910B2", "fused_adamw=scale", "bf16", FUSED),
        ("Ascend910B", "", "fp16", []),
        ("Ascend310P3", "", "fp16", ["npu_rms_norm", "npu_swiglu"]),
    ],
)
def test_each_chip_gets_what_it_has(chip, faults, dtype, operators, qwen3, rows, on_cpu, tmp_path):
    flags = ["--max_steps", 3, "--lora_dropout", 0, "--learning_rate", 1e-3, "--optim", "paged_adamw_8bit"]
    flags += UNANSWERED
    run = train_on_npu(qwen3, rows, tmp_path, *flags, "--quantize", "nf4", chip=chip, faults=faults)
    assert (run.summary["dtype"], run.summary["fast_paths"]) == (dtype, [*PORTABLE, "npu_nf4", *operators])
    assert "AdamW in place of paged_adamw_8bit" in run.said
    assert bool(run.count("aten", 1, "aten::_fused_adamw_")) == ("fused_adamw" in operators)
    assert losses(run.folder)[0] == pytest.approx(losses(on_cpu(qwen3, "--quantize", "nf4"))[0], rel=0.01)
    assert run.summary["eval_loss_after"] != run.summary["eval_loss_before"]
    assert run.summary["skipped_steps"] == 0


@pytest.mark.parametrize("processes", ["1", "2"])
def test_without_cann_training_names_set_env(processes, rows, tmp_path):
    ended = launch(["--data", rows], NPROC=processes, **ascend.machine(tmp_path, cann=False))
    assert ended.returncode == 1
    assert ended.stderr.startswith("Error: torch-npu can't be loaded: libhccl.so")
    assert "set_env.sh" in ended.stderr
    assert ended.stderr.count("\n") == 1


@slow
def test_without_cann_the_cpu_still_trains_and_previews_when_asked(model_folder, rows, tmp_path):
    broken = ascend.machine(tmp_path, cann=False)
    assert "Failed to load the backend extension" in ascend.python("-c", "import torch", **broken).stderr
    ended = launch(support.recipe_flags(model_folder, rows, tmp_path / "out", "--max_steps", 1), **broken)
    assert json.loads((tmp_path / "out/summary.json").read_text())["device"] == "cpu", ended.stderr
    assert "[[" in ascend.python("tools/preview.py", rows, "--model", model_folder, **broken).stdout
    assert ascend.python("tools/convert.py", rows, **broken).stdout.count("\n") == 30


@slow
@pytest.mark.parametrize(
    ("chip", "env", "flags", "said"),
    [
        ("Ascend910B2", {"ASCEND_RT_VISIBLE_DEVICES": "4"}, [], "finds no card"),
        (
            "Ascend910B",
            {},
            ["--bf16", "--system", "answer -h with help", "--use_cpu", "false"],
            "Ascend910B has no bf16",
        ),
    ],
)
def test_what_the_machine_cannot_do_is_refused(chip, env, flags, said, rows, tmp_path):
    machine = ascend.machine(tmp_path, sourced=True, chip=chip)
    ended = ascend.python(RECIPE / "train.py", "--data", rows, *flags, **machine, **env)
    assert (ended.returncode, ended.stderr[:7]) == (1, "Error: ")
    assert said in ended.stderr


@slow
@pytest.mark.lowest_torch
def test_in_process(tmp_path):
    """The tests that need the device in their own process, which this one must not have."""
    env = ascend.machine(tmp_path, sourced=True)
    files = [ascend.SIMULATOR / name for name in ("on_device.py", "attention_on_device.py")]
    ended = ascend.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, **env)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert " passed" in ended.stdout.splitlines()[-1]
    assert "skipped" not in ended.stdout.splitlines()[-1]
