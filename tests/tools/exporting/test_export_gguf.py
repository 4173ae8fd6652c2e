"""`export_gguf.py`, read back by transformers. tests/runs/serving/test_laptop.py has llama.cpp and Ollama."""

import errno
import os
import shlex

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import results, support, tiny
from tests.helpers.results import GGUF, MERGE
from tests.helpers.support import refusal, run_script, tool_module

IDS = torch.arange(5, 45).view(1, -1)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)


def field(folder, name):
    return gguf.GGUFReader(folder / "model.gguf").get_field(name).contents()


@pytest.mark.parametrize(
    ("family", "is_tied", "flags"),
    [
        ("qwen2", False, ["--lora_variant", "dora"]),
        ("qwen3", True, ["--add_tokens", "<sku>"]),
        ("llama", True, ["--lora_targets", "q_proj,k_proj,lm_head"]),
    ],
)
def test_the_file_holds_the_tuned_model(family, is_tied, flags, tmp_path):
    sizes = {"head_dim": 128} if family == "qwen3" else {}  # transformers' reader assumes it
    base = tiny.save_model(tmp_path / "base", family, tie_word_embeddings=is_tied, **sizes)
    run = results.finished(base, tmp_path, "lora", *flags, rows=support.conversations(6))
    run_script(GGUF, run, tmp_path / "out")
    run_script(MERGE, run, tmp_path / "merged")
    rounded = results.stock(tmp_path / "merged")
    for weight in rounded.parameters():
        weight.data = weight.data.half().float() if weight.ndim == 2 else weight.data
    with torch.no_grad():
        torch.testing.assert_close(loaded(tmp_path / "out")(IDS).logits, rounded(IDS).logits, atol=1e-4, rtol=0)
    tokenizer, tokens = AutoTokenizer.from_pretrained(run), field(tmp_path / "out", "tokenizer.ggml.tokens")
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert len(tokens) == tiny.VOCABULARY


def test_a_merged_folder_gives_the_same_files_as_its_run(model_folder, tmp_path, capsys):
    run = results.finished(model_folder, tmp_path, rows=support.conversations(6))
    run_script(MERGE, run, tmp_path / "merged")
    first, second = tmp_path / "a/My 'Model' 2", tmp_path / "b/My 'Model' 2"
    run_script(GGUF, run, first)
    capsys.readouterr()
    run_script(GGUF, tmp_path / "merged", second)
    for name in ("model.gguf", "Modelfile"):
        assert (first / name).read_bytes() == (second / name).read_bytes()
    assert [shlex.split(line) for line in capsys.readouterr().out.splitlines()] == [
        ["ollama", "create", "my-model-2", "-f", str(second / "Modelfile")],
        ["ollama", "run", "my-model-2"],
    ]
    lines = (second / "Modelfile").read_text().splitlines()
    assert {'SYSTEM """where is my order"""', 'PARAMETER stop "<|im_end|>"', "PARAMETER num_ctx 8192"} <= set(lines)


def test_q8_0_is_within_its_rounding_and_keeps_norms_whole(runs, tmp_path):
    run_script(GGUF, runs("full"), tmp_path, "--dtype", "q8_0")
    got = loaded(tmp_path).state_dict()
    for name, want in results.stock(runs("full")).state_dict().items():
        assert (got[name] - want).abs().max() <= (want.abs().max() / 200 if want.ndim == 2 else 0)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors} == {"F32", "Q8_0"}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3_moe", tiny.QWEN_EXPERTS, "not qwen3_moe models"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "a sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic positions"),
    ],
)
def test_what_llama_cpp_would_misread_is_refused(family, changes, words, tmp_path):
    said = refusal(GGUF, tiny.save_model(tmp_path / "base", family, **changes), tmp_path / "out")
    assert words in said
    assert "convert_hf_to_gguf.py" in said
    assert not (tmp_path / "out").exists()


def test_a_failure_in_the_middle_of_the_file_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    base = tiny.save_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = 1e6
    save_file(weights, tmp_path / "large", {"format": "pt"})
    (tmp_path / "large").replace(base / "model.safetensors")
    assert "blk.1.ffn_up.weight is not all numbers in F16" in refusal(GGUF, base, tmp_path / "out")
    monkeypatch.setattr(tool_module("_gguf.tensors"), "_write_tensor", full)
    assert "nothing was kept. The disk is full" in refusal(GGUF, base, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [base]


def test_a_label_is_not_drawn_at_random(labeller, tmp_path):
    run_script(results.GGUF, labeller, tmp_path / "out", "--dtype", "fp16")
    assert "PARAMETER temperature 0\n" in (tmp_path / "out/Modelfile").read_text()
    run_script(MERGE, labeller, tmp_path / "merged", "--dtype", "fp32")
    assert '"temperature": 0}' in (tmp_path / "merged/serve.sh").read_text()
