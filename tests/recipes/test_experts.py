"""What is particular to mixtures of experts, in the recipe for them."""

import functools
import json
import shutil
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.fetching.adapter_config import ROUTED_EXPERTS
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast.blocks import experts
from ascend_recipes.models import spreading
from common.tokenization.encoder import Encoder
from tests.helpers import ascend, proof, results, support, tiny, warm
from tests.helpers.reference import assert_close, stock_loss
from tests.helpers.support import (
    MOE,
    PORTABLE,
    SHARED,
    assign_to_ranks,
    launch,
    needs_shared,
    recipe_flags,
    refusal,
    train,
)
from tests.models.test_families import FAMILIES

DEEPSEEK, QWEN, HYBRID = "DeepSeek-V2-Lite", "Qwen3-30B-A3B", "Qwen3.5-35B-A3B"
TARGETS = {name: expected.targets for name, expected in FAMILIES.items()}
ALONE = ["--deepspeed", "none"]
TWO_ROUTES = ["--lora_routed_experts", "--eval_fraction", 0, "--num_train_epochs", 3, "--train_sampling_strategy"]
TWO_ROUTES += ["sequential", "--learning_rate", 3e-3, "--adam_epsilon", 1e-3, "--save_strategy", "no"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name, **changes: tiny.save_published(tmp_path_factory.mktemp("moe"), name, **changes))


@pytest.fixture(scope="module")
def first_step(published, tmp_path_factory):
    @functools.cache
    def take(name, routed):
        options = {"target_parameters": list(ROUTED_EXPERTS)} if routed else {}
        return proof.FirstStep.of(published(name), tmp_path_factory.mktemp("first"), TARGETS[name], **options)

    return take


@pytest.mark.parametrize(
    ("name", "routed", "flags"),
    [(DEEPSEEK, True, ["--recompute", 2]), (DEEPSEEK, True, ["--plain"]), (QWEN, True, [])],
    ids=str,
)
def test_the_first_step_equals_stock_transformers(name, routed, flags, first_step, tmp_path):
    step = first_step(name, routed)
    summary = train(step.model, step.rows, tmp_path, *step.flags(), *ALONE, *flags, recipe=MOE)
    step.assert_taken_in(tmp_path)
    if "--plain" not in flags:
        assert summary["fast_paths"] == PORTABLE
        assert summary["computed_tokens"] < 0.9 * summary["tokens"]


@pytest.mark.parametrize(("name", "routed"), [(DEEPSEEK, True), (QWEN, True), (HYBRID, True)])
def test_stock_peft_and_the_tools_take_the_result(name, routed, published, chats, tmp_path, capsys):
    flags = [*proof.LEARNS, *ALONE, *["--lora_routed_experts"] * routed]
    train(published(name), chats, tmp_path / "run", *flags, recipe=MOE)
    config = results.read(tmp_path / "run/adapter_config.json")
    assert sorted(config["target_modules"]) == sorted(TARGETS[name])
    assert any(".experts." in key for key in support.adapter(tmp_path / "run")) == routed
    proof.assert_stock_peft_and_the_tools_take(tmp_path / "run", published(name), tmp_path, capsys)


def test_one_routed_weight_merges_into_files_that_hold_the_experts_stacked(published, chats, tmp_path, capsys):
    model = shutil.copytree(published(QWEN), tmp_path / "model")
    proof.stock_model(model).save_pretrained(model, save_original_format=False)
    flags = [*proof.LEARNS, *ALONE, "--lora_targets", "v_proj,experts.gate_up_proj"]
    train(model, chats, tmp_path / "run", *flags, recipe=MOE)
    proof.assert_stock_peft_and_the_tools_take(tmp_path / "run", model, tmp_path, capsys)


@pytest.mark.parametrize("targets", ["all-linear", "up_proj,down_proj"])
def test_no_name_of_a_linear_layer_reaches_the_routed_experts_or_the_router(targets, published, chats, tmp_path):
    flags = ["--lora_targets", targets, "--max_steps", 1, "--eval_fraction", 0, *ALONE]
    train(published(DEEPSEEK), chats, tmp_path / "run", *flags, recipe=MOE)
    parents = {key.split(".")[-4] for key in support.adapter(tmp_path / "run") if key.split(".")[-3].endswith("proj")}
    assert parents - {"self_attn"} == {"mlp", "shared_experts"}
    assert not any(".experts." in key or ".gate." in key for key in support.adapter(tmp_path / "run"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--lora_targets", "experts"], "add --lora_routed_experts"),
        (["--lora_routed_experts", "--lora_dropout", 0.1], "dropout"),
    ],
)
def test_targets_that_cannot_be_had_are_refused(flags, said, published, chats, tmp_path):
    assert said in refusal(MOE / "train.py", *recipe_flags(published(DEEPSEEK), chats, tmp_path / "out", *flags))


def test_the_routers_balancing_loss_stays_off(published, first_step, tmp_path, capsys):
    step, model = first_step(QWEN, True), published(QWEN, output_router_logits=True)
    train(model, step.rows, tmp_path, *step.flags(), *ALONE, "--plain", recipe=MOE)
    step.assert_taken_in(tmp_path)
    assert "balancing loss is off" in capsys.readouterr().err


def test_a_template_with_no_role_tokens_like_that_of_deepseek_v2(tmp_path):
    made = tiny.tokenizer("deepseekv3")
    made.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role | title }}: {{ m.content }}"
        "{{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )
    made.save_pretrained(tmp_path)
    encoded = Encoder(model_files.load_tokenizer(str(tmp_path)), 99).encode(
        json.dumps(support.chat("where", "late", "is", "my"))
    )
    ((span,),) = encoded.samples
    assert [made.decode(span.ids[start:end]) for start, end in span.trained] == [
        f" {w}{made.eos_token}" for w in ("late", "my")
    ]


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="an old torch lacks it, and a run falls back")
def test_the_grouped_product_for_cuda_passes_its_check_on_the_cpu(published, monkeypatch):
    monkeypatch.setattr("ascend_recipes.fast.products._HAS_ONEDNN", torch.backends.mkldnn.is_available())  # as on AMD
    monkeypatch.setattr(experts, "_LARGE_MATRIX", 0)
    model = proof.with_lora(proof.stock_model(published(QWEN)), TARGETS[QWEN], target_parameters=list(ROUTED_EXPERTS))
    checks = experts.OPERATORS["cuda"]["grouped_mm"].checks(model.get_base_model())
    assert [check.fault("cpu", torch.float32) for check in checks] == [""] * 6


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("inputs", "outputs", "by_onednn"), [(256, 192, False), (2048, 16, False), (2048, 512, True)])
def test_only_a_large_expert_goes_to_onednn(inputs, outputs, by_onednn, monkeypatch):
    monkeypatch.setattr("ascend_recipes.fast.products._HAS_ONEDNN", True)
    rows, matrices = torch.randn(5, inputs), torch.randn(3, inputs, outputs) / inputs
    with torch.profiler.profile() as profile:
        result = experts.one_by_one(rows, matrices, torch.tensor([2, 0, 3]))
    assert any(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == by_onednn
    torch.testing.assert_close(result, torch.cat([rows[:2] @ matrices[0], rows[2:] @ matrices[2]]))


def test_the_backward_pass_does_not_hold_on_to_weights_that_zero3_has_freed():
    weights, rows = torch.nn.Parameter(torch.ones(2, 8, 4), requires_grad=False), torch.ones(3, 4, requires_grad=True)
    gathered = weakref.ref(weights.untyped_storage())
    result = experts.Product.apply(experts.one_by_one, rows, weights, torch.tensor([1, 2]))
    weights.data = torch.empty(0)
    assert gathered() is None
    weights.data = torch.ones(2, 8, 4)
    assert torch.autograd.grad(result.sum(), rows)[0].eq(8).all()


@needs_shared
def test_the_tools_know_that_4_bits_do_not_make_the_experts_fit(monkeypatch):
    with torch.device("meta"):
        weightless = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHARED / "models" / DEEPSEEK))
    monkeypatch.setattr("ascend_recipes.base.host.host_memory", lambda: 30 * 2**30)
    with pytest.raises(UserError, match=r"take 28\.1 GiB.*--endpoint"):
        spreading.cards_needed(weightless, Device("cpu", "", "bf16"), "nf4")


@pytest.mark.slow
def test_zero3_resumes_with_recomputed_layers(tmp_path, two_routes):
    model, rows, reference = two_routes
    flags = [*TWO_ROUTES, "--gradient_accumulation_steps", 1, "--recompute", 2, "--save_strategy", "steps"]
    argv = recipe_flags(model, rows, tmp_path, *flags)
    stopped = support.launch_with_fault("SIGTERM 3 0", MOE, [*argv, "--deepspeed", "zero3"], 2, **warm.variables())
    assert stopped.returncode == 143
    said = launch(argv, recipe=MOE, NPROC="2", **warm.variables()).stderr
    assert "Continuing from" in said and "DeepSpeed: zero3, as the run began" in said
    assert_close(support.adapter(tmp_path), support.adapter(reference))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["none"], ["zero2"], ["zero3"], ["zero3", "--plain"]], ids=str)
def test_two_ranks_that_use_different_experts_equal_one(flags, tmp_path, two_routes):
    model, rows, reference = two_routes
    argv = recipe_flags(model, rows, tmp_path, *TWO_ROUTES, "--gradient_accumulation_steps", 1, "--deepspeed", *flags)
    ended = launch(argv, recipe=MOE, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert support.losses(tmp_path) == pytest.approx(support.losses(reference), rel=1e-4)
    assert_close(support.adapter(tmp_path), support.adapter(reference))


@pytest.fixture(scope="module")
def two_routes(published, tmp_path_factory):
    """A step of two short rows, one for each rank, and then one that leaves a rank with none."""
    model, folder = published(DEEPSEEK, n_routed_experts=32), tmp_path_factory.mktemp("routes")
    rows = support.write_jsonl(folder / "rows.jsonl", [{"text": text} for text in ("late late", "my order", "thanks")])
    stock, chosen = proof.stock_model(model), []
    stock.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, out: chosen.append({*out[2].flatten().tolist()}))
    for own in assign_to_ranks(proof.sequences(model, rows)[:2], 2):
        stock_loss(stock, own)
    assert chosen[0] - chosen[1] and chosen[1] - chosen[0]
    train(model, rows, folder / "out", *TWO_ROUTES, "--gradient_accumulation_steps", 2, "--plain", *ALONE, recipe=MOE)
    return model, rows, folder / "out"


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_lora_on_the_routed_experts_on_two_simulated_910bs(first_step, tmp_path):
    step, cards = first_step(DEEPSEEK, True), 2
    flags = [*step.flags(cards), "--deepspeed", "zero3"]
    run = ascend.train_on_npu(step.model, step.rows, tmp_path, *flags, recipe=MOE, cards=cards)
    step.assert_taken_in(run.folder)
    fused = [*ascend.FUSED, "npu_grouped_matmul"]
    assert run.summary["fast_paths"] == PORTABLE + fused
    assert run.count("fused", 0, "npu_grouped_matmul") >= 16 + 2 * 16  # the self-check, and two layers
    assert run.lines("ai cpu") == []
    # Of that file, only the self-check's plain twin reads anything back.
    callers = [line["caller"].partition("/experts.py:")[2] for line in run.lines("host read")]
    assert set(filter(None, callers)) == {"plain"}


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_in_bf16_under_zero3_with_a_faulty_grouped_product(first_step, tmp_path):
    step = first_step(DEEPSEEK, False)
    flags = [*step.flags(), "--dtype", "auto", "--deepspeed", "zero3"]
    run = ascend.train_on_npu(step.model, step.rows, tmp_path, *flags, recipe=MOE, faults="npu_grouped_matmul=scale")
    assert (run.summary["dtype"], "npu_grouped_matmul" in run.summary["fast_paths"]) == ("bf16", False)
    assert "npu_grouped_matmul is switched off" in run.said
    assert support.losses(run.folder) == pytest.approx([step.loss], rel=0.01)


@needs_shared
@pytest.mark.parametrize(("name", "weights", "routed"), [(DEEPSEEK, 15_706_484_224, 92), (QWEN, 30_532_122_624, 95)])
def test_the_plan_counts_every_expert_and_quantises_none(name, weights, routed, chats, tmp_path, capsys):
    """The counts are the published ones."""
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    shutil.copy(SHARED / "models" / name / "config.json", tmp_path / "model")

    def plan(*flags):
        with pytest.raises(SystemExit):
            flags = ["--plan", "--chip", "910B4", "--cards", 8, *flags]
            support.run_script(MOE / "train.py", *recipe_flags(tmp_path / "model", chats, tmp_path / "out", *flags))
        return results.read(tmp_path / "out/plan.json")

    spread = plan()
    assert (spread["fits"], spread["settings"]["deepspeed"]) == (True, "zero3")
    assert spread["parts"]["weights"] == pytest.approx(2 * weights / 8, rel=0.005)
    assert "rough" not in capsys.readouterr().out
    refused = plan("--quantize", "nf4")
    assert (refused["fits"], refused["advice"][0]["flags"]) == (False, "--quantize none")
    assert f"can't quantise routed experts, and they are {routed}%" in capsys.readouterr().out
