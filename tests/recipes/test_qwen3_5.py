"""The Qwen3.5 recipe: padded pieces, its delta rule, and the layout of a checkpoint with a vision tower."""

import random
import shutil

import pytest
import torch

from ascend_recipes.data.batches.packing import IGNORE
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast.blocks import delta_rule
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.models.families.qwen3_5 import Qwen35
from common.training.steps import TreeSteps
from tests.helpers import ascend, proof, results, support, tiny
from tests.helpers.reference import assert_close, random_step, sequence, with_lora
from tests.helpers.support import HYBRID, train

CPU = Device("cpu", "", "fp32")
LINEAR = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
TARGETS = [*LINEAR, *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))]


def text_model(**changes):
    return tiny.model("qwen3_5_text", **tiny.LINEAR_ATTENTION | changes)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return tiny.save_published(tmp_path_factory.mktemp("qwen3.5"), "Qwen3.5-0.8B")


@pytest.fixture(scope="module")
def first_step(published, tmp_path_factory):
    return proof.FirstStep.of(published, tmp_path_factory.mktemp("first"), TARGETS)


def test_the_plain_first_step_equals_stock_transformers(first_step, tmp_path):
    summary = train(first_step.model, first_step.rows, tmp_path, *first_step.flags(), "--plain", recipe=HYBRID)
    first_step.assert_taken_in(tmp_path)
    assert summary["fast_paths"] == []


def test_the_result_has_the_published_layout_and_both_ends_of_text(published, chats, tmp_path, capsys):
    run = tmp_path / "run"
    train(published, chats, run, *proof.LEARNS, "--patience", 9, "--eval_steps", 2, recipe=HYBRID)
    for folder in (run, *run.glob("checkpoint-*")):
        assert all(name.startswith("base_model.model.model.language_model.layers.") for name in support.adapter(folder))
    assert {name.split(".")[-3] for name in support.adapter(run)} == set(TARGETS)
    proof.assert_stock_peft_and_the_tools_take(run, published, tmp_path, capsys)
    ends = tiny.tokenizer("qwen3_5_nothink").convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    for folder in (run, tmp_path / "merged"):
        assert sorted(results.read(folder / "generation_config.json")["eos_token_id"]) == sorted(ends)
    assert train(published, chats, run, *proof.LEARNS, "--max_steps", 6, recipe=HYBRID)["steps"] == 6
    assert "Continuing from" in capsys.readouterr().err


def test_an_adapted_head_is_merged_untied_in_the_text_models_config_too(published, chats, tmp_path, capsys):
    train(published, chats, tmp_path / "run", *proof.LEARNS, "--lora_targets", "lm_head,out_proj", recipe=HYBRID)
    support.run_script(results.MERGE, tmp_path / "run", tmp_path / "merged", "--dtype", "fp32")
    config = results.read(tmp_path / "merged/config.json")
    assert (config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]) == (False, False)
    heldout = proof.sequences(published, tmp_path / "run/heldout.jsonl")
    loss = proof.stock_loss(proof.stock_model(tmp_path / "merged"), heldout).item()
    assert loss == pytest.approx(results.read(tmp_path / "run/summary.json")["eval_loss_after"], rel=1e-5)


def test_a_text_only_checkpoint_gets_an_adapter_in_its_own_layout(chats, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", "qwen3_5_text", "qwen3_5_nothink", **tiny.LINEAR_ATTENTION)
    train(model, chats, tmp_path / "run", *proof.LEARNS, recipe=HYBRID)
    assert all(name.startswith("base_model.model.model.layers.") for name in support.adapter(tmp_path / "run"))
    proof.assert_stock_peft_and_the_tools_take(tmp_path / "run", model, tmp_path, capsys)


def test_samples_do_not_influence_each_other():
    model = with_lora(text_model())
    builder = TreeSteps(Qwen35().enable(model, 100, False, CPU), 2048)

    def hidden_states_beside(first, last):
        rows = [sequence(ids, [1]) for ids in (range(first, first + 90), range(80), range(last, last + 70))]
        (piece,) = (one.inputs for one in builder([rows]).walk.passes)
        seen = []
        with model.model.model.norm.register_forward_hook(lambda _, __, result: seen.append(result)):
            model(**piece)
        return seen[0]

    one, other = hidden_states_beside(100, 200), hidden_states_beside(300, 400)
    assert torch.equal(one[1], other[1])
    assert not torch.allclose(one[0], other[0], atol=0.1)
    # End to end in one row, the same samples would leak, though their positions start again.
    decoder, positions = model.model.model, torch.tensor([[*range(90), *range(79)]])
    packed = decoder(torch.tensor([[*range(100, 190), *range(79)]]), position_ids=positions, use_cache=False)
    assert not torch.allclose(packed.last_hidden_state[0, 90:], one[1, :79], atol=1e-2)


@pytest.mark.parametrize("seed", range(30))
def test_pieces_hold_each_target_once_behind_its_own_tokens_with_little_padding(seed):
    rng = random.Random(seed)
    sequences, limit = random_step(rng), rng.choice([1, 64, 200, 2048])
    step, found = TreeSteps(FastPath(chunked_loss=True, padded_pieces=True), limit)([sequences]), []
    for piece in (one.inputs for one in step.walk.passes):
        rows, length = piece["input_ids"].shape
        assert rows == 1 or rows * length <= limit
        assert piece["position_ids"].tolist() == [list(range(length))] * rows
        for source, target in zip(piece["sources"].tolist(), piece["targets"].tolist(), strict=True):
            found.append([*piece["input_ids"][source // length, : source % length + 1].tolist(), target])
    wanted = [list(s.input_ids[: i + 1]) for s in sequences for i in range(1, len(s)) if s.labels[i] != IGNORE]
    assert sorted(found) == sorted(wanted)
    assert 0.75 * step.counts["computed_tokens"] <= sum(len(s) - 1 for s in sequences)


def test_the_delta_rule_holds_on_one_token_repeated():
    """Equal keys make the triangular system as hard as it gets."""
    model, ids = text_model(), torch.full((1, 150), 7)
    for layer in model.model.layers[:2]:
        layer.linear_attn.A_log.data.fill_(-9)
    want = model(ids, use_cache=False).logits
    delta_rule.OPERATOR.install(model)
    torch.testing.assert_close(model(ids, use_cache=False).logits, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fastest", [0.01, 1, 20])
def test_the_delta_rule_and_its_gradients_equal_the_recurrence_in_fp64_at_any_rate_of_decay(fastest):
    torch.manual_seed(0)
    query, key, value, upstream = torch.nn.functional.normalize(torch.randn(4, 2, 150, 2, 8), dim=-1)
    decay, strength = torch.rand(2, 2, 150, 2, 1)

    def results_of(rule, dtype):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (query, key, value, -fastest * decay, strength)]
        result = rule(*inputs)
        return dict(enumerate([result, *torch.autograd.grad(result, inputs, upstream.to(dtype))]))

    want = results_of(delta_rule._token_by_token, torch.float64)
    assert_close(results_of(delta_rule._in_chunks, torch.float32), want)


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_in_bf16_on_a_simulated_910b_with_a_faulty_norm(first_step, tmp_path):
    flags = [*first_step.flags(), "--dtype", "auto"]
    run = ascend.train_on_npu(
        first_step.model, first_step.rows, tmp_path, *flags, recipe=HYBRID, faults="npu_rms_norm=gradient"
    )
    assert (run.summary["dtype"], run.summary["fast_paths"][-3:]) == (
        "bf16",
        ["delta_rule", "npu_swiglu", "fused_adamw"],
    )
    assert support.losses(run.folder) == pytest.approx([first_step.loss], rel=0.01)


FLA = """
import os, torch

def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, **_):
    from torch_npu import costs
    from ascend_recipes.fast.blocks.delta_rule import _IN_PRODUCTS
    assert use_qk_l2norm_in_kernel and q.dtype != torch.float32
    before = costs.TOTALS.copy()
    result = _IN_PRODUCTS(q, k, v, -g, beta.float().log() - (1 - beta.float()).log())
    costs.TOTALS["milliseconds"] = before["milliseconds"] + (1000 if os.environ["FLA"] == "slow" else 0)
    return result * (2 if os.environ["FLA"] == "wrong" else 1), None
"""


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize(("how", "said"), [("sound", ""), ("slow", "it is slower"), ("wrong", "is switched off")])
def test_flas_kernel_is_used_only_if_it_is_right_and_faster(how, said, first_step, tmp_path, monkeypatch):
    """The stand-in has the name and the arguments of fla-core 0.6.2's function. It lies where the script is run."""
    recipe = shutil.copytree(HYBRID, tmp_path / "recipe")
    (recipe / "fla/ops").mkdir(parents=True)
    (recipe / "fla/ops/gated_delta_rule.py").write_text(FLA)
    ascend.warm_simulator()
    monkeypatch.setenv("FLA", how)
    monkeypatch.chdir(support.ROOT)
    flags = [*first_step.flags(), "--dtype", "auto", "--micro_batch_tokens", 256]
    run = ascend.train_on_npu(first_step.model, first_step.rows, tmp_path, *flags, recipe=recipe)
    assert ("fla_delta_rule" in run.summary["fast_paths"], said in run.said) == (how == "sound", True), run.said
    assert support.losses(run.folder) == pytest.approx([first_step.loss], rel=0.01)
