"""The recipe for the 310P and the first-generation 910: the probe, attention in blocks, and overflows that saturate."""

import random

import pytest
import torch
from transformers import AutoConfig

from ascend_recipes.base import chips
from ascend_recipes.devices import selfcheck
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import attention, fast_path
from ascend_recipes.fast.attention import SegmentLayout
from ascend_recipes.memory.fitting import Fitter
from ascend_recipes.memory.formulas import Setup
from tests.helpers import ascend, proof, support, tiny
from tests.helpers.reference import assert_close, sequence
from tests.helpers.support import OLD_CHIPS, SHARED, launch, needs_shared, recipe_flags, refusal, train
from tests.helpers.tracing import Case, LiveBytes

blocks = support.tool_module("blocks", OLD_CHIPS)
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def on_a_simulated_chip(test):
    return pytest.mark.slow(pytest.mark.simulated_npu(test))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return tiny.save_published(tmp_path_factory.mktemp("qwen2.5"), "Qwen2.5-7B-Instruct")


@pytest.fixture(scope="module")
def first_step(published, tmp_path_factory):
    return proof.FirstStep.of(published, tmp_path_factory.mktemp("first"), TARGETS)


def test_the_first_step_equals_stock_transformers(first_step, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 24)
    summary = train(
        first_step.model, first_step.rows, tmp_path, *first_step.flags(), "--recompute", 2, recipe=OLD_CHIPS
    )
    first_step.assert_taken_in(tmp_path)
    assert summary["fast_paths"] == ["packing", "shared_prefixes", "chunked_loss", "fused_lora", "attention_in_blocks"]


def test_stock_peft_and_the_tools_take_the_result(published, chats, tmp_path, capsys):
    train(published, chats, tmp_path / "run", *proof.LEARNS, recipe=OLD_CHIPS)
    proof.assert_stock_peft_and_the_tools_take(tmp_path / "run", published, tmp_path, capsys)


@pytest.mark.parametrize("seed", range(10))
def test_blocks_of_any_size_give_the_same_attention(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(blocks, "BLOCK", rng.choice([1, 7, 40, 64]))
    model = tiny.model(num_key_value_heads=rng.choice([1, 2, 4]))
    attention.use_packed_attention(model)
    assert blocks.attention_check.checks(blocks.attend, model)[0].fault("cpu", torch.float32) == ""


def whole(tokens):
    return SegmentLayout([tokens], [tokens], torch.arange(tokens))


def test_no_square_matrix_is_made_or_kept():
    query, key = (torch.randn(4096, heads, 8, requires_grad=True) for heads in (2, 1))
    with LiveBytes() as live:
        blocks.attend(query, key, key, whole(4096), 1).sum().backward()
    assert live.peak < 2 * 4096**2 * 4 / 3  # a third of the scores


def test_keys_with_a_large_bias_like_those_of_qwen2_survive_fp16():
    query, key, value = selfcheck.draw([(50, 2, 128)] * 3, "cpu", torch.float16)
    query[..., :8] += 60
    key[..., :8] = 170
    want = blocks.attend(query.double(), key.double(), value.double(), whole(50), 128**-0.5)
    got = blocks.attend(query, key, value, whole(50), 128**-0.5)
    assert (got - want).norm() < 5e-3 * want.norm()


def test_deepspeed_is_refused(model_folder, chats, tmp_path):
    flags = recipe_flags(model_folder, chats, tmp_path / "out", "--deepspeed", "zero2")
    assert "overflow" in refusal(OLD_CHIPS / "train.py", *flags)


@on_a_simulated_chip
@pytest.mark.parametrize(
    ("chip", "cards", "flags", "fused"),
    [
        ("Ascend310P3", 1, [], ["attention_in_blocks", "npu_rms_norm", "npu_swiglu"]),
        ("Ascend910B", 1, ["--plain"], []),
    ],
)
def test_fp16_gives_nearly_the_gradient_of_fp32_from_bf16_files(chip, cards, flags, fused, first_step, tmp_path):
    flags = [*first_step.flags(cards), "--dtype", "auto", *flags]
    run = ascend.train_on_npu(first_step.model, first_step.rows, tmp_path, *flags, recipe=OLD_CHIPS, chip=chip)
    assert (run.summary["dtype"], run.summary["settings"]["optim"]) == ("fp16", "adamw_torch")
    assert (run.summary["fast_paths"][4:], run.summary["skipped_steps"]) == (fused, 0)
    assert run.said.index("The probe passed") < run.said.index("Read 6 rows")
    assert "jit_compile=False" in [line["what"] for line in run.lines("card")]
    before, after = support.adapter(first_step.start), support.adapter(run.folder)
    assert {weight.dtype for weight in after.values()} == {torch.float32}
    assert_close({name: before[name] - weight for name, weight in after.items()}, first_step.gradients, 0.05)


@on_a_simulated_chip
@pytest.mark.parametrize(("fault", "cards"), [("saturated_backward 2 1", 2), ("saturated_forward 2 0", 1)])
def test_a_planted_overflow_skips_the_step_on_every_chip(fault, cards, first_step, tmp_path):
    flags = ["--max_steps", 3, "--gradient_accumulation_steps", 1, "--eval_fraction", 0, "--learning_rate", 1e-3]
    flags += ["--save_steps", 1, "--save_total_limit", 3, "--model", first_step.model, "--data", first_step.rows]
    env = ascend.machine(tmp_path, cards=cards, chip="Ascend310P3") | ascend.warm_simulator()
    ended = support.launch_with_fault(fault, OLD_CHIPS, [*flags, "--output_dir", tmp_path / "out"], cards, **env)
    assert ended.returncode == 0, ended.stderr
    assert (
        ended.stderr.count("is skipped")
        == ended.stderr.count("Step 2 is skipped: its loss or gradient overflowed")
        == 1
    )
    one, two, three = (tmp_path / f"out/checkpoint-{step}" for step in (1, 2, 3))
    assert_close(support.adapter(two), support.adapter(one), tolerance=0)
    assert not any(torch.equal(weight, support.adapter(two)[name]) for name, weight in support.adapter(three).items())
    assert [torch.load(folder / "scaler.pt")["scale"] for folder in (one, two, three)] == [4096, 2048, 2048]
    # The gradient was finite, and of a usual size: neither `isfinite` nor a bound on it would have seen anything.
    norms = [line["grad_norm"] for line in support.read_jsonl(tmp_path / "out/metrics.jsonl")]
    assert 0 < norms[1] < 10 * norms[0]


@on_a_simulated_chip
@pytest.mark.parametrize(
    ("fault", "said"),
    [("_softmax_backward_data=exception", "raised RuntimeError"), ("_softmax_backward_data=scale", "from the host's")],
)
def test_a_chip_that_cannot_train_is_named_before_any_download(fault, said, chats, tmp_path):
    env = ascend.machine(tmp_path, chip="Ascend310P3", faults=fault) | ascend.warm_simulator()
    ended = launch(["--data", chats, "--model", "nobody/nothing"], tmp_path, OLD_CHIPS, HF_HUB_OFFLINE="1", **env)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "This Ascend310P3 can't train as it is set up: the forward or the backward pass" in ended.stderr
    assert said in ended.stderr


@on_a_simulated_chip
def test_the_probe_runs_by_itself(tmp_path):
    env = ascend.machine(tmp_path, chip="Ascend910B") | ascend.warm_simulator()
    ended = launch(["--probe"], tmp_path, OLD_CHIPS, **env)
    assert (ended.returncode, "An overflow is seen" in ended.stderr) == (0, True), ended.stderr


@needs_shared
@pytest.mark.slow
def test_the_7b_at_8192_tokens_fits_a_44_gb_chip(record_property):
    def enable(model, longest, plain):
        fast = fast_path.enable(model, longest, plain)
        attention.use_kernel(model.get_base_model(), blocks.attend)
        return fast

    config = AutoConfig.from_pretrained(SHARED / "models/Qwen2.5-7B-Instruct")
    rows = [sequence(list(range(8192)), range(8192))]
    case = Case(config, rows, 28, "fp16", dropout=0, job=blocks.BlockMemory, enable=enable)
    chip, traced = chips.named("310P3-44GB"), case.traced()
    record_property("gib", traced / 2**30)
    fitter = Fitter(
        blocks.BlockMemory(None, None, Device("npu", chip.name, "fp16"), zero_configs=None), chip.total_memory, None
    )
    assert 14.2 * 2**30 < traced < fitter.available(Setup(1, None, "none", False, 8192, 8192, 28))
    assert case.planned() == pytest.approx(traced, rel=0.05)
