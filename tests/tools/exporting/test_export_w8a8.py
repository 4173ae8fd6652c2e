"""`export_w8a8.py`, against whole-number arithmetic and against vllm-ascend's own reader."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from ascend_recipes.models import loading
from tests.helpers import proof, results, serving, support, tiny
from tests.helpers.reference import stock_loss, stock_sequences
from tests.helpers.results import EVALUATE, MERGE, PREDICT, read
from tests.helpers.support import ROOT, refusal, run_script
from tests.models.test_families import FAMILIES
from tests.runs.serving.test_vllm import install_without_kernels
from tests.stand_ins.chat_servers import completion, stand_in

EXPORT, DESCRIPTION = ROOT / "tools/export_w8a8.py", "quant_model_description.json"
SHORT = ["--use_cpu", "--max_new_tokens", 3]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """For a published model: a run on it, that run's merge, and its 8-bit folder."""

    @functools.cache
    def export(name):
        folder = tmp_path_factory.mktemp("w8a8")
        model = tiny.save_published(folder / "model", name)
        if name == "Qwen3.5-35B-A3B":  # whose published files hold the experts stacked
            proof.stock_model(model).bfloat16().save_pretrained(model, save_original_format=False)
        run = results.finished(model, folder, "lora", *["--lora_routed_experts"] * (name == "Qwen3-30B-A3B"))
        run_script(MERGE, run, folder / "merged", "--dtype", "fp32")
        run_script(EXPORT, run, folder / "w8a8", *SHORT)
        return run, folder / "merged", folder / "w8a8"

    return export


@pytest.mark.parametrize("name", FAMILIES)
def test_each_quantised_weight_is_the_merges_within_half_a_step(name, exported):
    _, merged, out = exported(name)
    written, description = load_file(out / "model.safetensors"), read(out / DESCRIPTION)
    assert written.keys() | {"lm_head.weight"} == description.keys()
    wanted = {}
    for key, weight in load_file(merged / "model.safetensors").items():
        block, _, stacked = key.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(stacked)
        for number, expert in enumerate(weight if parts else ()):
            wanted |= zip((f"{block}.{number}.{part}.weight" for part in parts), expert.chunk(len(parts)), strict=True)
        wanted |= {} if parts else {key: weight}
    quantised = [key for key in wanted if description[key] == "W8A8_DYNAMIC"]
    assert sum(wanted[key].numel() for key in quantised) > 10_000
    for key in quantised:
        numbers, scale = written[key], written[f"{key}_scale"]
        assert (numbers.dtype, scale.shape) == (torch.int8, (len(numbers), 1))
        assert torch.equal(scale, scale.bfloat16().float()) and not written[f"{key}_offset"].any()
        assert ((numbers * scale - wanted[key]).abs() <= 0.5001 * scale).all()
        assert (numbers.abs().amax(1) >= 125).all()
    assert not any(part in key for key in quantised for part in ("visual", "embed", "norm", "gate.", "linear_attn"))


def in_whole_numbers(numbers, scale, bias, x):
    """As `npu_dynamic_quant` and `npu_quant_matmul` compute, by vllm-ascend's call of them."""
    of_tokens = x.abs().amax(-1, keepdim=True) / 127
    product = (x / of_tokens).round().long() @ numbers.long().T
    return product * of_tokens * scale.T + (0 if bias is None else bias)


def test_the_simulated_loss_is_that_of_whole_number_products(exported):
    run, merged, out = exported("Qwen2.5-7B-Instruct")
    model, written, found = proof.stock_model(merged), load_file(out / "model.safetensors"), read(out / "w8a8.json")
    heldout = list(stock_sequences(support.read_jsonl(run / "heldout.jsonl"), AutoTokenizer.from_pretrained(run)))
    assert found["merged"]["loss"] == pytest.approx(stock_loss(model, heldout).item(), rel=1e-5)
    for name, layer in model.named_modules():
        if (scale := written.get(f"{name}.weight_scale")) is not None:
            layer.forward = functools.partial(in_whole_numbers, written[f"{name}.weight"], scale, layer.bias)
    difference = stock_loss(model, heldout).item() - found["merged"]["loss"]
    assert found["differences"]["loss"]["difference"] == pytest.approx(difference, rel=0.1)
    assert abs(difference) > 1e-4


def test_the_folder_is_for_vllm_ascend_alone(exported, chats, tmp_path, monkeypatch):
    *_, out = exported("Qwen2.5-7B-Instruct")
    for chip, dtype in (("A2", "bfloat16"), ("_310P", "float16")):
        words = " ".join(serving.command(out, built_for=chip))
        assert "--quantization ascend" in words and f"--dtype {dtype}" in words
    assert "are for vllm-ascend" in serving.start(out).stderr
    assert "only vllm-ascend can run" in refusal(PREDICT, out, chats, "--output", tmp_path / "a.csv")
    with stand_in(lambda *_: completion(content="late")) as address:
        run_script(PREDICT, out, chats, "--output", tmp_path / "b.csv", "--endpoint", address, "--endpoint_model", "m")
    assert "late" in (tmp_path / "b.csv").read_text()
    monkeypatch.delattr(loading, "from_folder")  # so the refusal must come before the base model is loaded
    assert "only vllm-ascend can run" in refusal(EVALUATE, out, "--data", chats)


def test_a_model_that_rounding_spoils_is_not_kept(model_folder, tmp_path, capsys):
    """One huge input, which no weight reads, leaves the others no bit. Real models have milder ones."""
    model = proof.stock_model(base := shutil.copytree(model_folder, tmp_path / "base"))
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[0] = 1e4
        layer.mlp.gate_proj.weight.data[:, 0] = layer.mlp.up_proj.weight.data[:, 0] = 0
    model.save_pretrained(base)
    rows = [support.chat(f"{number}", "late " * 12) for number in range(24)]
    run = results.finished(base, tmp_path, "lora", "--lora_targets", "down_proj", "--max_steps", 30, rows=rows)
    assert "clearly worse (loss" in refusal(EXPORT, run, tmp_path / "out", *SHORT)
    assert "Answers that changed" in capsys.readouterr().out and not (tmp_path / "out").exists()


def test_an_unknown_family_and_a_run_without_rows_are_refused_at_once(model_folder, tmp_path):
    (tmp_path / "a").mkdir()
    run = results.finished(tiny.save_model(tmp_path / "olmo2", "olmo2"), tmp_path / "a")
    refused = refusal(EXPORT, run, tmp_path / "out")
    assert "does not know olmo2" in refused and f"{run} my-model" in refused
    run = results.finished(model_folder, tmp_path, "lora", "--eval_fraction", 0)
    assert "--data FILE" in refusal(EXPORT, run, tmp_path / "out")


@pytest.mark.slow
def test_vllm_ascends_own_reader_accepts_each_family(exported, tmp_path_factory):
    site = install_without_kernels(tmp_path_factory)
    folders = [str(exported(name)[2]) for name in ("Qwen2.5-7B-Instruct", *FAMILIES)]
    env = {**os.environ, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    program = [sys.executable, ROOT / "tests/programs/inside_vllm_ascend.py", *folders]
    ended = subprocess.run(program, env=env, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    for folder, found in zip(folders, json.loads(ended.stdout.splitlines()[-1]), strict=True):
        assert found["method"] == "ascend"
        written = load_file(f"{folder}/model.safetensors")
        assert set(found["quantised"]) == {name for name, weight in written.items() if weight.dtype == torch.int8}
