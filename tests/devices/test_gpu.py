"""The fast path on CUDA: `pytest -m gpu`. These download nothing. The last three run anywhere."""

import copy
import itertools
import json
import random
import re
import types

import pytest
import torch

from ascend_recipes.answers.generation.decoding import Decoder
from ascend_recipes.devices import hardware
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import fast_path
from ascend_recipes.fast.cards import attention_check, cuda
from common.training.steps import StepBuilder
from tests.helpers import support, tiny
from tests.helpers.reference import assert_close, gradients, random_step, stock_loss, with_lora

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")(test))


def launch(model, data, output, *flags, recipe=support.RECIPE):
    argv = ["--model", model, "--data", data, "--output_dir", output, "--num_train_epochs", 1, *flags]
    ended = support.launch(argv, recipe=recipe)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@on_gpu
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_a_step_equals_stock_transformers_on_the_cpu(precision, tolerance, family):
    model, sequences = with_lora(tiny.model(family, **WIDE)).train(), random_step(random.Random(4))
    stock, device = copy.deepcopy(model), Device("cuda", "", precision)
    stock_loss(stock, sequences).backward()
    for weight in model.cuda().parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.to(device.dtype)
    fast = fast_path.enable(model, 999, device=device)
    assert ("flash_attention" in fast.names, fast.fused_lora) == (precision == "bf16", True)
    (piece,) = (one.inputs for one in StepBuilder(fast, 10**6)([sequences]).walk.passes)
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
        loss = model(**torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, piece)).loss
    loss.backward()
    assert_close(gradients(model.cpu()), gradients(stock), tolerance)


@on_gpu
@pytest.mark.parametrize("flags", [["--dtype", "bf16"], ["--dtype", "fp16"], ["--quantize", "nf4"]], ids=str)
def test_the_recipe_follows_its_plain_twin(flags, chats, tmp_path):
    model = tiny.save_model(tmp_path / "model", **WIDE)
    for name, more in (("fast", []), ("plain", ["--plain"])):
        launch(model, chats, tmp_path / name, *flags, "--lora_dropout", 0, *more)
    summary = json.loads((tmp_path / "fast/summary.json").read_text())
    assert (summary["device"], "flash_attention" in summary["fast_paths"]) == ("cuda", True)
    assert support.losses(tmp_path / "fast") == pytest.approx(support.losses(tmp_path / "plain"), rel=0.01)


@on_gpu
@pytest.mark.parametrize(
    ("recipe", "name", "operator"),
    [(support.HYBRID, "Qwen3.5-0.8B", "padded_pieces"), (support.MOE, "DeepSeek-V2-Lite", "grouped_mm")],
    ids=["qwen3.5", "deepseek"],
)
def test_another_familys_recipe_follows_its_plain_twin(recipe, name, operator, chats, tmp_path):
    model = tiny.save_published(tmp_path, name)
    for output, more in (("fast", []), ("plain", ["--plain"])):
        # In this process, ZeRO-3 would go on sharding every model that is built after it.
        launch(model, chats, tmp_path / output, "--lora_dropout", 0, *more, recipe=recipe)
    summary = json.loads((tmp_path / "fast/summary.json").read_text())
    assert (summary["device"], operator in summary["fast_paths"]) == ("cuda", True)
    assert support.losses(tmp_path / "fast") == pytest.approx(support.losses(tmp_path / "plain"), rel=0.01)


@on_gpu
def test_a_trial_meets_its_plan(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
    model = tiny.save_model(tmp_path / "model", **{**WIDE, **sizes})
    rows = support.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"{i} " + "late " * 2000} for i in range(16)])
    printed = launch(model, rows, tmp_path / "out", "--trial", "--eval_fraction", 0, "--gradient_accumulation_steps", 8)
    ((real, planned),) = re.findall(r"Peak memory: ([\d.]+) GiB, and ([\d.]+) GiB by the plan", printed)
    assert float(planned) == pytest.approx(float(real), rel=0.1)


@on_gpu
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_a_padded_batch_gets_the_tokens_that_are_likeliest_on_the_cpu(precision, tolerance, plain):
    stock, device, rng = tiny.model(**WIDE).eval(), hardware.choose_device(precision), random.Random(0)
    prompts = [[*range(1, 10), *rng.choices(range(10, 512), k=length)] for length in (3, 40, 250)]
    decoder = Decoder(copy.deepcopy(stock).to(device.own, device.dtype), [0], plain)
    for prompt, answer in zip(prompts, decoder.complete(prompts, 40), strict=True):
        logits = stock(torch.tensor([prompt + answer.sampled_ids])).logits[0, len(prompt) - 1 : -1]
        assert answer.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=tolerance)


def test_choosing_a_gpu_switches_cudnns_attention_off(monkeypatch):
    card = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, set_device=lambda _: None)
    card.get_device_name, card.is_bf16_supported = lambda _: "NVIDIA H100", lambda **_: True
    monkeypatch.setattr(torch, "cuda", card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(hardware, "_require_cuda_kernels", lambda _: None)
    monkeypatch.setattr(hardware, "configure_process", lambda _: None)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert hardware.choose_device().type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()


def test_a_model_that_is_not_packed_is_offered_no_packed_attention():
    model = tiny.model("qwen3_5_text", **tiny.LINEAR_ATTENTION)
    assert fast_path._install_operators(model, Device("cuda", "", "bf16"), OperatorChoices(), {}) == ()


def test_the_call_fits_the_kernels_schema_and_documented_behaviour():
    def kernel(query, key, value, query_starts, key_starts, most_queries, most_keys, dropout, is_causal, _, *, scale):
        assert (query_starts.dtype, key_starts.dtype, dropout, is_causal) == (torch.int32, torch.int32, 0, True)
        assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
        results = []
        for queries, keys in zip(*(itertools.pairwise(s.tolist()) for s in (query_starts, key_starts)), strict=True):
            q, k, v = (t[slice(*span)].transpose(0, 1) for t, span in ((query, queries), (key, keys), (value, keys)))
            seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
            results.append(mixed.transpose(0, 1))
        return torch.cat(results), *[torch.empty(0)] * 4

    model = tiny.model()
    fast_path.enable(model, 999)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "AutogradCPU")
        checks = attention_check.checks(cuda._attention, model)
        assert [check.fault("cpu", torch.float32) for check in checks] == [""] * 3
