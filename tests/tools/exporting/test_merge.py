"""`merge.py`, and what all the tools after training refuse."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.helpers import ascend, proof, results, serving, support, tiny
from tests.helpers.results import CHAT, EVALUATE, EXPORT, GGUF, MERGE, copied, read
from tests.helpers.support import ROOT, chat, needs_shared, refusal, run_script, tool_module

BIN = Path(sys.executable).parent
IDS = torch.arange(5, 45).view(1, -1)


def assert_same_logits(folder, run):
    with torch.no_grad():
        torch.testing.assert_close(results.stock(folder)(IDS).logits, results.stock(run)(IDS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", results.KINDS)
def test_the_model_equals_the_run_on_the_original_weights(kind, runs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tool_module("_exporting.weight_files"), "SHARD_BYTES", 150_000)
    run_script(MERGE, runs(kind), tmp_path)
    assert "likeliest token is the same" in capsys.readouterr().out
    assert_same_logits(tmp_path, runs(kind))
    shards = list(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert {weight.dtype for shard in shards for weight in load_file(shard).values()} == {torch.float32}
    assert "quantization_config" not in read(tmp_path / "config.json")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
@needs_shared
def test_the_makers_files_are_carried_over_byte_for_byte(tmp_path):
    base = tiny.save_shrunk(tmp_path / "base", "Qwen2.5-7B-Instruct", "tokenizer-qwen2.5")
    run = results.finished(base, tmp_path, rows=support.conversations(3))
    run_script(MERGE, run, tmp_path / "out")
    for name in ("config.json", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()
    ours, makers = (read(folder / "tokenizer_config.json") for folder in (tmp_path / "out", base))
    assert ours.pop("chat_template").endswith(makers.pop("chat_template")) and ours == makers
    makers = read(base / "generation_config.json")
    assert read(tmp_path / "out/generation_config.json") == makers | {"repetition_penalty": 1}
    run_script(MERGE, run, tmp_path / "half", "--dtype", "fp16")
    assert read(tmp_path / "half/config.json") == read(base / "config.json") | {"torch_dtype": "float16"}
    assert {weight.dtype for weight in load_file(tmp_path / "half/model.safetensors").values()} == {torch.float16}


def test_a_tuned_base_model_stops_with_no_overrides(tmp_path):
    base = tiny.save_model(tmp_path / "base", stop="<|endoftext|>")
    (base / "generation_config.json").write_text("{}")
    flags = ["--eval_fraction", 0, "--num_train_epochs", 40, "--learning_rate", 1e-2, "--save_strategy", "no"]
    run_script(MERGE, results.finished(base, tmp_path, "full", *flags, rows=[chat("where", "late")]), tmp_path / "out")
    model, tokenizer = results.stock(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = results.prompt_ids(tokenizer, chat("where")["messages"])
    written = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=30, do_sample=False)
    assert tokenizer.decode(written[0, len(prompt) :]) == "late<|im_end|>"


@pytest.mark.parametrize("targets", ["q_proj,lm_head", "embed_tokens", "q_proj"])
def test_tied_embeddings(targets, tmp_path):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    if targets == "embed_tokens":  # some makers store the tied head too
        weights = load_file(base / "model.safetensors")
        save_file(
            weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()},
            tmp_path / "both",
            {"format": "pt"},
        )
        (tmp_path / "both").replace(base / "model.safetensors")
    run = results.finished(base, tmp_path, "lora", "--lora_targets", targets, rows=support.conversations(6))
    run_script(MERGE, run, tmp_path / "out")
    assert read(tmp_path / "out/config.json")["tie_word_embeddings"] == (targets == "q_proj")
    assert_same_logits(tmp_path / "out", run)


def test_a_checkpoint_with_a_vision_tower_keeps_its_layout(tmp_path):
    base, text = tmp_path / "base", {**tiny.SIZES, **tiny.LINEAR_ATTENTION, "vocab_size": tiny.VOCABULARY}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    tiny.tokenizer("qwen3_5_think").save_pretrained(base)
    run = results.finished(base, tmp_path, rows=support.conversations(6))
    run_script(MERGE, run, tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    adapted = PeftModel.from_pretrained(proof.stock_model(base), run)  # whose weights are named as the checkpoint's
    with torch.no_grad():
        torch.testing.assert_close(results.stock(tmp_path / "out")(IDS).logits, adapted(IDS).logits, atol=2e-4, rtol=0)
    assert {"qwen3_coder", "qwen3"} <= set(serving.command(tmp_path / "out"))


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B"])
def test_a_fully_tuned_model_gets_the_bases_tower_back(name, tmp_path, capsys):
    base = tiny.save_published(tmp_path / "base", name)
    run = results.finished(base, tmp_path, "full", "--max_steps", 2, rows=support.conversations(6))
    capsys.readouterr()
    run_script(MERGE, run, tmp_path / "out")
    run_script(ROOT / "tools/export_w8a8.py", run, tmp_path / "w8a8", "--use_cpu", "--max_new_tokens", 1)
    said = capsys.readouterr()
    assert "vLLM 0.27" not in said.err and "too few rows" in said.out
    tower = {key: weight for key, weight in load_file(base / "model.safetensors").items() if ".visual." in key}
    for folder in (tmp_path / "out", tmp_path / "w8a8"):
        written = load_file(folder / "model.safetensors")
        assert tower and all(torch.equal(written[key], weight) for key, weight in tower.items())
        assert read(folder / "config.json")["architectures"] == read(base / "config.json")["architectures"]
    with torch.no_grad():
        merged, tuned, untuned = (proof.stock_model(folder)(IDS).logits for folder in (tmp_path / "out", run, base))
    torch.testing.assert_close(merged, tuned)
    assert not torch.allclose(merged, untuned, atol=1e-3)
    shutil.rmtree(base)
    run_script(MERGE, run, tmp_path / "alone")
    assert "vLLM 0.27" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_model_with_experts(family, tmp_path):
    base = tiny.save_model(tmp_path / "base", family, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    run = results.finished(base, tmp_path, "lora", "--lora_targets", "q_proj", rows=support.conversations(3))
    run_script(MERGE, run, tmp_path / "out")
    assert_same_logits(tmp_path / "out", run)


def test_a_checkpoint_of_a_finished_run_will_do(runs, tmp_path):
    checkpoint = min(runs().glob("checkpoint-*"))
    run_script(MERGE, checkpoint, tmp_path)
    assert_same_logits(tmp_path, checkpoint)


def test_a_wrong_merge_is_caught_and_not_kept(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(tool_module("_exporting.updates").SavedAdapter, "merged", lambda _, __, weight: weight)
    assert "differs from base plus adapter" in refusal(MERGE, runs(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def arguments(tool, run, folder):
    return [run, folder / "out"] if tool in (MERGE, EXPORT, GGUF) else [run, "--use_cpu", "--max_new_tokens", 1]


@pytest.mark.parametrize("tool", [EVALUATE, CHAT, MERGE, EXPORT, GGUF], ids=lambda tool: tool.stem)
def test_what_is_no_finished_run_is_refused(tool, runs, tmp_path):
    def said(folder):
        return refusal(tool, *arguments(tool, folder, tmp_path))

    run = copied(runs(), tmp_path)
    assert "folder" in said(tmp_path / "absent")
    assert f"is no run: it has no summary.json. Try {run}" in said(tmp_path)
    summary = read(run / "summary.json")
    for text, words in (
        (json.dumps(summary | {"base_model": {"name": str(tmp_path / "gone")}}), "is no longer there"),
        (json.dumps(summary | {"base_model": summary["base_model"] | {"weights": "other"}}), "are not the files"),
        (json.dumps(summary | {"format_version": 99}), "Upgrade"),
        (json.dumps(summary)[:99], "damaged"),
        ("[]", "damaged"),
    ):
        (run / "summary.json").write_text(text)
        assert words in said(run)
    (run / "summary.json").write_text(json.dumps(summary))
    os.truncate(run / "adapter_model.safetensors", 999)
    assert "can't be read" in said(run)
    (run / "summary.json").unlink()
    assert "is unfinished" in said(run)
    assert list(tmp_path.iterdir()) == [run]
    assert not (run / "evaluation").exists()


def test_a_moved_base_is_found_with_the_flag_and_another_is_named(model_folder, runs, tmp_path, capsys):
    run = results.finished(shutil.copytree(model_folder, tmp_path / "old"), tmp_path, rows=support.conversations(3))
    (tmp_path / "old").rename(tmp_path / "new")
    assert "--model FOLDER" in refusal(MERGE, run, tmp_path / "out")
    run_script(MERGE, run, tmp_path / "out", "--model", tmp_path / "new")
    assert "are not the files" not in capsys.readouterr().err
    for tool in (MERGE, EVALUATE):
        other = read(runs() / "summary.json")["base_model"]["name"]
        assert "are not the files" in refusal(tool, *arguments(tool, run, tmp_path / "other"), "--model", other)


@pytest.mark.parametrize("tool", [EVALUATE, MERGE, EXPORT, GGUF], ids=lambda tool: tool.stem)
def test_an_output_folder_that_is_in_use_or_full(tool, runs, tmp_path, monkeypatch):
    def said(out):
        return refusal(tool, runs(), *["--max_new_tokens", 1, "--output_dir"] * (tool == EVALUATE), out)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    runs()
    (tmp_path / "mine").write_text("kept")
    assert "not an empty folder" in said(tmp_path)
    assert "not an empty folder" in said(tmp_path / "mine")
    assert "can't be written to" in said(tmp_path / "mine/inside")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9))
        assert "Free some space" in said(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_text", full)
        patch.setattr("ascend_recipes.base.private.open_for_writing", full)
        assert "nothing was kept. The disk is full" in said(tmp_path / "out")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "kept")]


def test_what_a_killed_merge_left_is_no_obstacle(runs, tmp_path):
    (tmp_path / ".unfinished/files").mkdir(parents=True)
    save_file({}, tmp_path / ".unfinished/files/7.shard")
    run_script(MERGE, runs(), tmp_path)
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("*.shard")]
    assert AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters() > 0


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize("kind", ["lora", "qlora"])
def test_the_make_targets_on_the_simulated_npu(kind, runs, tmp_path):
    run, env = copied(runs(kind), tmp_path), {**os.environ, **ascend.machine(tmp_path, cards=2)}
    run = run.rename(tmp_path / "my 'run'")

    def make(target, flags=""):
        command = ["make", "-s", target, f"RUN={run}", f"ARGS={flags}", f"BIN={BIN}", "READY="]
        ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
        assert ended.returncode == 0, ended.stderr
        return ended

    assert "npu_fusion_attention" in make("evaluate", "--dtype fp32 --max_new_tokens 4").stderr
    run_script(EVALUATE, run, "--use_cpu", "--max_new_tokens", 4, "--output_dir", tmp_path / "host")
    on_npu, on_host = (read(folder / "scores.json")["after"] for folder in (run / "evaluation", tmp_path / "host"))
    assert on_npu.pop("loss") == pytest.approx(on_host.pop("loss"), rel=1e-4)
    assert on_npu | {"perplexity": 0} == on_host | {"perplexity": 0}
    assert "NPU (Ascend910B2), precision bf16" in make("chat", "--prompt late --max_new_tokens 4").stderr
    if kind == "lora":
        make("merge")
        assert_same_logits(tmp_path / "my 'run'-merged", run)


def test_a_result_is_flushed_file_by_file_and_no_other_disk_is_waited_for(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr("os.sync", None)
    monkeypatch.setattr("os.fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    with tool_module("ascend_recipes.runs.results.result_folder").draft(tmp_path / "out") as draft:
        (draft / "weights").write_text("1")
    assert flushed == [(tmp_path / "out/weights").stat().st_ino]
