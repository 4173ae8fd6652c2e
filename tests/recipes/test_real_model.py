"""With SmolLM2's real weights, which are downloaded."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from ascend_recipes.base.fetching import model_files
from tests.helpers import results, uv
from tests.helpers.proof import check_step
from tests.helpers.reference import stock_loss, stock_sequences, with_lora
from tests.helpers.support import ROOT, prepare, read_jsonl, run_script, write_jsonl
from tests.stand_ins import chat_servers
from tests.tools.exporting import test_export_onnx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


def loss_in_fp64(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits[0, :-1].double(), labels[0, 1:])


def test_a_step_equals_stock_transformers(tmp_path):
    folder = model_files.fetch(MODEL)
    data = prepare(model_files.load_tokenizer(folder), ROOT / "data_samples/tickets_en.jsonl")
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    # Over a real vocabulary, the stock fp32 softmax alone is off by 2e-4 in some gradients. Ours does not use this.
    model.get_base_model().loss_function = loss_in_fp64
    check_step(model, [data.train[i][0] for i in range(6)], tmp_path, piece=200, recomputed=10)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """In a copy of the sources, so that a user's own output/demo stays as it is."""
    tmp_path = tmp_path_factory.mktemp("demo")
    for name in ("common", "ascend_recipes", "recipes", "scripts", "data_samples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    command = ["make", "-f", ROOT / "Makefile", "demo", f"BIN={Path(sys.executable).parent}", "READY="]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200, check=False)
    assert ended.returncode == 0, ended.stderr
    return tmp_path / "output/demo", ended


def test_make_demo(demo):
    folder, ended = demo
    before, after = re.search(
        r"Before:\n(.*)After:\n(.*)The files are in output/demo", ended.stderr, re.DOTALL
    ).groups()
    assert "Priority:" not in before
    assert re.fullmatch(r"\s*Team: \w+\s+Priority: (high|low)\s+Reply: We will write to you .*\.\s*", after)
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["eval_loss_after"] < summary["eval_loss_before"] / 3
    heldout = list(stock_sequences(read_jsonl(folder / "heldout.jsonl"), AutoTokenizer.from_pretrained(folder)))
    with torch.no_grad():
        loss = stock_loss(AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32), heldout)
    assert loss.item() == pytest.approx(summary["eval_loss_after"], rel=1e-4)


ANSWER = """
import json, sys, torch, transformers
folder, chats = json.load(sys.stdin)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
prompts = [tokenizer.apply_chat_template(chat, **options) for chat in chats]
written = [model.generate(**p, max_new_tokens=40, do_sample=False)[0, p["input_ids"].shape[1] : -1] for p in prompts]
print(json.dumps([transformers.__version__, [tokenizer.decode(ids) for ids in written]]))
"""


def test_the_merged_demo_answers_alike_in_transformers_5_and_4_and_in_onnxruntime(demo, tmp_path):
    run, merged, chats = demo[0], tmp_path / "merged", results.exchanges(demo[0])[:4]
    adapted, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(run, dtype=torch.float32),
        AutoTokenizer.from_pretrained(run),
    )
    want = [results.greedy(adapted, tokenizer, messages, 40) for messages in chats]
    run_script(results.MERGE, run, merged)

    older = ["transformers==4.57.6", "tokenizers==0.22.*", "huggingface-hub==0.36.*"]
    older += ["requests", "urllib3", "certifi", "idna", "charset-normalizer"]  # that hub client's
    uv.install(tmp_path / "4", older)
    (tmp_path / "4/kernels.py").write_text("raise ImportError")  # ours is too new for that hub client
    for major in ("5", "4"):
        env = {**os.environ, "PYTHONPATH": str(tmp_path / major)}
        printed = subprocess.check_output(
            [sys.executable, "-c", ANSWER], input=json.dumps([str(merged), chats]).encode(), env=env
        )
        version, got = json.loads(printed)
        assert (version[0], got) == (major, want)

    run_script(results.EXPORT, merged, tmp_path / "onnx")
    written = test_export_onnx.greedy(
        tmp_path / "onnx/model.onnx", [results.prompt_ids(tokenizer, c) for c in chats], 40
    )
    assert [tokenizer.decode(ids).partition("<|im_end|>")[0] for ids in written] == want


def test_the_demo_answers_alike_in_llama_cpp_and_in_ollama(demo, laptop_programs, tmp_path):
    run, out = demo[0], tmp_path / "gguf"
    run_script(results.GGUF, run, out)
    tokenizer, body = AutoTokenizer.from_pretrained(run), {"messages": results.exchanges(run)[0]}
    rows = write_jsonl(tmp_path / "rows.jsonl", read_jsonl(run / "heldout.jsonl")[:4])

    def assert_no_change(address, *flags):
        flags = ["--data", rows, "--output_dir", tmp_path / "evaluation", "--max_new_tokens", 40, *flags]
        run_script(results.EVALUATE, run, "--endpoint", address, "--use_cpu", *flags)
        assert results.read(tmp_path / "evaluation/scores.json")["deployment"]["same_answers"] == 4
        with (tmp_path / "evaluation/rows.csv").open(encoding="utf-8-sig", newline="") as table:
            assert [float(row["stopped_endpoint"]) for row in csv.DictReader(table)] == [1] * 4

    with (
        chat_servers.llama_server(laptop_programs, out / "model.gguf") as llama,
        chat_servers.ollama(laptop_programs, tmp_path) as ollama,
    ):
        chat_servers.create_in_ollama(laptop_programs, ollama, "demo", out)
        in_llama_cpp = chat_servers.post(f"{llama}/apply-template", body)["prompt"]
        for prompt in (in_llama_cpp, chat_servers.ollamas_prompt(ollama, "demo", body)):
            ids = chat_servers.post(f"{llama}/tokenize", {"content": prompt, "add_special": True})["tokens"]
            assert ids == results.prompt_ids(tokenizer, body["messages"])
        assert_no_change(llama)
        assert_no_change(ollama, "--endpoint_model", "demo")
