"""Each family in each recipe, against stock transformers and PEFT, on tiny models with the published options."""

import csv
import functools
import json
import shutil
from typing import NamedTuple

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.batches.packing import Side
from tests.common.rollouts import runs as rewards
from tests.helpers import ascend, proof, results, support, tiny, warm
from tests.helpers.reference import assert_close, gradients, sequence, stock_loss, with_lora
from tests.helpers.support import DPO, FULL, GRPO, QLORA, RECIPE, recipe_flags, refusal, train

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
LINEAR = [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")]
LATENT = [f"self_attn.{name}" for name in ("q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")]


def mlp(parent):
    return [f"{parent}.{name}_proj" for name in ("gate", "up", "down")]


class Expected(NamedTuple):
    targets: list
    on_an_npu: list  # the operators


FUSED, GROUPED = ascend.FUSED, "npu_grouped_matmul"
OF_QWEN3_5 = ["delta_rule", "npu_rms_norm", "npu_swiglu"]
FAMILIES = {
    "Qwen3-32B": Expected(ATTENTION + mlp("mlp"), FUSED),
    "Qwen3-30B-A3B": Expected(ATTENTION, [*FUSED[:3], GROUPED]),
    "Qwen3.5-0.8B": Expected(ATTENTION + LINEAR + mlp("mlp"), OF_QWEN3_5),
    "Qwen3.5-35B-A3B": Expected(ATTENTION + LINEAR + mlp("shared_expert"), [*OF_QWEN3_5, GROUPED]),
    "DeepSeek-V2-Lite": Expected(LATENT + mlp("shared_experts"), [*FUSED, GROUPED]),
    "GLM-4.5-Air": Expected(ATTENTION + mlp("shared_experts"), [*FUSED[:2], "npu_swiglu", GROUPED]),
}
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: tiny.save_published(tmp_path_factory.mktemp("model"), name))


@pytest.fixture(scope="module")
def first_step(published, tmp_path_factory):
    def take(name):
        return proof.FirstStep.of(published(name), tmp_path_factory.mktemp("first"), FAMILIES[name].targets)

    return functools.cache(take)


def stock_start(step):
    return PeftModel.from_pretrained(proof.stock_model(step.model), step.start, is_trainable=True)


def logprob(model, one):
    return -stock_loss(model, [one]) * one.supervised


def assert_adapter_moved_by(loss, model, start, run):
    loss.backward()
    before, after = support.adapter(start), support.adapter(run)
    moved = {name: before[name] - weight for name, weight in after.items()}
    assert_close(moved, get_peft_model_state_dict(model, gradients(model)), tolerance=3e-4)


def assert_all_weights_moved_by(loss, model, run):
    loss.backward()
    after = dict(AutoModelForCausalLM.from_pretrained(run, dtype=torch.float32).named_parameters())
    moved = {name: weight - after[name] for name, weight in model.named_parameters()}
    for name, wanted in gradients(model).items():  # a weight of about 1 holds its change to within 1e-7
        assert (moved[name] - wanted).norm() <= 3e-4 * wanted.norm() + 2e-7 * after[name].norm(), name


def preference_loss(model, model_folder, rows):
    """DPO's, from its reference, with a beta of 0.1."""
    tokenizer, losses = model_files.load_tokenizer(str(model_folder)), []
    for pair in support.prepare(tokenizer, rows, argv=["--preferences"], eval_fraction=0).train:
        margin = sum(logprob(model, one) * (1 if one.extras["side"] == Side.PREFERRED else -1) for one in pair)
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach())))
    return torch.stack(losses).mean()


def reward_loss(model, run):
    lines = support.read_jsonl(run / "rollouts.jsonl")
    total = 0
    for line in lines:
        ids = line["prompt_ids"] + line["completion_ids"]
        total -= line["advantage"] * logprob(model, sequence(ids, range(len(line["prompt_ids"]), len(ids))))
    return total / sum(len(line["completion_ids"]) for line in lines)


@every_family
def test_lora_equals_stock(name, first_step, tmp_path):
    step = first_step(name)
    summary = train(step.model, step.rows, tmp_path, *step.flags(), "--recompute", 1)
    step.assert_taken_in(tmp_path)
    assert ("padded_pieces" if "3.5" in name else "packing") in summary["fast_paths"]


@every_family
def test_full_tuning_equals_stock(name, first_step, tmp_path):
    step = first_step(name)
    train(step.model, step.rows, tmp_path, *proof.ONE_STEP, "--gradient_accumulation_steps", 6, recipe=FULL)
    stock = AutoModelForCausalLM.from_pretrained(step.model, dtype=torch.float32, experts_implementation="eager")
    loss = stock_loss(stock, proof.sequences(step.model, step.rows))
    assert support.losses(tmp_path) == pytest.approx([loss.item()], rel=1e-5)
    assert_all_weights_moved_by(loss, stock, tmp_path)


@every_family
def test_dpo_equals_stock(name, first_step, tmp_path):
    step, rows = first_step(name), support.write_jsonl(tmp_path / "pairs.jsonl", support.pairs(6))
    train(step.model, rows, tmp_path / "run", *step.flags(), "--sft_weight", 0, recipe=DPO)
    loss = preference_loss(stock := stock_start(step), step.model, rows)
    assert support.losses(tmp_path / "run") == pytest.approx([loss.item()], rel=1e-5)
    assert_adapter_moved_by(loss, stock, step.start, tmp_path / "run")


def grpo_flags(step, folder, ranks=1):
    rows, mine = rewards.files(folder, rewards.prompts(6))
    return rows, [*step.flags(ranks), *rewards.SHORT, "--reward", f"{mine}low_ids", "--beta", 0.1]


@every_family
def test_grpo_equals_stock(name, first_step, tmp_path):
    step = first_step(name)
    rows, flags = grpo_flags(step, tmp_path)
    train(step.model, rows, tmp_path / "run", *flags, recipe=GRPO)
    assert_adapter_moved_by(
        reward_loss(stock := stock_start(step), tmp_path / "run"), stock, step.start, tmp_path / "run"
    )


@pytest.mark.slow
@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_grpo_under_zero_equals_stock(config, first_step, tmp_path):
    step = first_step("Qwen3-30B-A3B")
    rows, flags = grpo_flags(step, tmp_path, ranks=2)
    argv = recipe_flags(step.model, rows, tmp_path / "run", *flags, "--deepspeed", config)
    ended = support.launch(argv, recipe=GRPO, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert_adapter_moved_by(
        reward_loss(stock := stock_start(step), tmp_path / "run"), stock, step.start, tmp_path / "run"
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_dpo_trains_all_weights(ranks, published, tmp_path):
    model, rows = published("Qwen3-30B-A3B"), support.write_jsonl(tmp_path / "pairs.jsonl", support.pairs(6))
    flags = [*proof.ONE_STEP, "--all_weights", "--sft_weight", 0, "--gradient_accumulation_steps", 6 // ranks]
    if ranks == 1:
        assert train(model, rows, tmp_path / "run", *flags, recipe=DPO)["settings"]["lora_rank"] is None
        assert "merge it" in refusal(DPO / "train.py", *recipe_flags(model, rows, tmp_path, *flags, "--adapter", "a"))
    else:
        argv = recipe_flags(model, rows, tmp_path / "run", *flags, "--deepspeed", "zero3")
        ended = support.launch(argv, recipe=DPO, NPROC="2", **warm.variables())
        assert ended.returncode == 0, ended.stderr
    stock = proof.stock_model(model)
    assert_all_weights_moved_by(preference_loss(stock, model, rows), stock, tmp_path / "run")
    support.run_script(results.EVALUATE, tmp_path / "run", "--data", rows, "--max_new_tokens", 2, "--use_cpu")


def test_qlora_on_qwen3_5_equals_stock(tmp_path):
    wide = {"hidden_size": 64, "intermediate_size": 64, "linear_value_head_dim": 16}
    model, rows = tiny.save_published(tmp_path / "model", "Qwen3.5-0.8B", **wide), tmp_path / "rows.jsonl"
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    stock = with_lora(proof.stock_model(model, quantization_config=in_4_bits), FAMILIES["Qwen3.5-0.8B"].targets)
    stock.save_pretrained(tmp_path / "start")
    loss = stock_loss(stock.train(), proof.sequences(model, support.write_jsonl(rows, support.conversations(6))))
    train(
        model,
        rows,
        tmp_path / "run",
        *proof.ONE_STEP,
        "--lora_dropout",
        0,
        "--adapter",
        tmp_path / "start",
        recipe=QLORA,
    )
    assert support.losses(tmp_path / "run") == pytest.approx([loss.item()], rel=1e-5)
    assert_adapter_moved_by(loss, stock, tmp_path / "start", tmp_path / "run")


@every_family
def test_with_no_targets_named_the_result_goes_through_every_tool(name, published, chats, tmp_path, capsys):
    train(published(name), chats, run := tmp_path / "run", *proof.LEARNS)
    assert {".".join(key.split(".")[-4:-2]) for key in support.adapter(run)} == set(FAMILIES[name].targets)
    assert "Warning" not in capsys.readouterr().err
    proof.assert_stock_peft_and_the_tools_take(run, published(name), tmp_path, capsys)
    support.run_script(results.PREDICT, run, chats, "--output", tmp_path / "out.csv", "--max_new_tokens", 3)
    assert len(list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig", newline="")))) == 20


@pytest.mark.slow
@pytest.mark.simulated_npu
@every_family
def test_on_two_simulated_cards_under_zero3(name, first_step, tmp_path):
    step = first_step(name)
    run = ascend.train_on_npu(step.model, step.rows, tmp_path, *step.flags(2), "--deepspeed", "zero3", cards=2)
    step.assert_taken_in(run.folder)
    assert run.summary["fast_paths"][-len(FAMILIES[name].on_an_npu) :] == FAMILIES[name].on_an_npu
    assert run.lines("ai cpu") == []


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize(("recipe", "config"), [(RECIPE, "zero3"), (FULL, "zero3"), (FULL, "none")], ids=str)
def test_glms_fp32_router_trains_in_bf16(recipe, config, first_step, tmp_path):
    step = first_step("GLM-4.5-Air")
    flags = step.flags() if recipe == RECIPE else [*proof.ONE_STEP, "--learning_rate", 1e-3]
    run = ascend.train_on_npu(
        step.model, step.rows, tmp_path, *flags, "--dtype", "auto", "--deepspeed", config, recipe=recipe
    )
    untuned = stock_loss(proof.stock_model(step.model), proof.sequences(step.model, step.rows)).item()
    assert support.losses(run.folder) == pytest.approx([step.loss if recipe == RECIPE else untuned], rel=0.01)
    assert (run.summary["dtype"], GROUPED in run.summary["fast_paths"]) == ("bf16", True)


def test_4_bit_experts_are_refused_with_the_way_on_unless_a_run_has_them(chats, tmp_path):
    model = tiny.save_published(tmp_path / "model", "Qwen3-30B-A3B", **tiny.IN_WHOLE_BLOCKS)
    said = refusal(QLORA / "train.py", *recipe_flags(model, chats, tmp_path / "out"))
    assert "can't quantise routed experts" in said and "would fit:\n  --quantize none" in said
    train(model, chats, tmp_path / "out", "--max_steps", 1, "--ignore_plan", recipe=QLORA)
    assert train(model, chats, tmp_path / "out", "--max_steps", 2, recipe=QLORA)["steps"] == 2


def test_the_adapter_that_peft_put_on_every_expert_resumes_and_is_trained_on(published, chats, tmp_path):
    """As the DPO recipe of release 0.2 did, which gave PEFT a bare `all-linear`."""
    model, rows = published("Qwen3-30B-A3B"), support.write_jsonl(tmp_path / "pairs.jsonl", support.pairs(6))
    earlier = shutil.copytree(DPO, tmp_path / "earlier")
    source = (DPO / "train.py").read_text().replace("inputs.lora_targets.layers", '"all-linear"')
    (earlier / "train.py").write_text(source)
    train(model, rows, tmp_path / "run", "--max_steps", 1, recipe=earlier)
    assert train(model, rows, tmp_path / "run", "--max_steps", 2, recipe=DPO)["steps"] == 2
    assert any(".experts." in key for key in support.adapter(tmp_path / "run"))
    for steps in (1, 2):
        flags = ["--adapter", tmp_path / "run", "--max_steps", steps, "--learning_rate", 1e-9]
        assert train(model, chats, tmp_path / "next", *flags)["steps"] == steps
    torch.testing.assert_close(support.adapter(tmp_path / "next"), support.adapter(tmp_path / "run"), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("names", "blocks"), [("q_proj,gate_proj,up_proj", {"self_attn", "mlp"}), ("up_proj", {"mlp"})]
)
def test_an_experts_own_names_are_taken_with_the_flag_that_is_advised(names, blocks, published, chats, tmp_path):
    model, flags = published("Qwen3-30B-A3B"), ["--lora_targets", names, "--max_steps", 1]
    assert "add --lora_routed_experts" in refusal(RECIPE / "train.py", *recipe_flags(model, chats, tmp_path, *flags))
    train(model, chats, tmp_path, *flags, "--lora_routed_experts")
    assert {key.split(".")[5] for key in support.adapter(tmp_path)} == blocks


@pytest.mark.parametrize("name", ["Qwen3-32B", "GLM-4.5-Air"])
def test_ollama_is_advised_only_for_a_model_that_its_export_takes(name, published, chats, tmp_path, capsys):
    train(published(name), chats, tmp_path / "run", "--max_steps", 1)
    capsys.readouterr()
    support.run_script(results.PREDICT, tmp_path / "run", chats, "--output", tmp_path / "a.csv", "--max_new_tokens", 1)
    assert ("Ollama" in capsys.readouterr().err) == (name == "Qwen3-32B")


def test_an_unknown_mixture_trains_as_stock_code_and_says_so(chats, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", "olmoe", **{"num_experts": 4, "num_experts_per_tok": 2})
    assert train(model, chats, tmp_path / "run", "--max_steps", 1)["fast_paths"] == []
    assert "olmoe models. They run as stock code" in capsys.readouterr().err
    assert {key.split(".")[-4] for key in support.adapter(tmp_path / "run")} == {"self_attn"}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "writes no text (BertForMaskedLM)"),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"]}, "a classifier"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "an encoder with a decoder (t5)"),
        ({"model_type": "qwen3_vl", "vision_config": {}}, "a model for pictures"),
        ({"model_type": "chatglm", "architectures": ["ChatGLMModel"]}, "transformers lacks (chatglm)"),
    ],
)
def test_another_kind_of_model_is_called_that_and_not_damaged(config, said, chats, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    message = refusal(RECIPE / "train.py", *recipe_flags(tmp_path / "model", chats, tmp_path / "out", "--plan"))
    assert said in message and "damaged" not in message.replace(str(tmp_path), "")
