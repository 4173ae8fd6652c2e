"""Exported files in the real llama.cpp and the real Ollama."""

import json
import subprocess

import pytest
import torch
from transformers import AutoTokenizer

from tests.helpers import results, serving, tiny
from tests.helpers.results import GGUF
from tests.helpers.support import needs_shared, run_script
from tests.stand_ins import chat_servers
from tests.stand_ins.chat_servers import post

pytestmark = pytest.mark.slow

TEXTS = [
    "订单号 A-0071 已于 2026 年 3 月 9 日发货，请查收。（共 ¥1,234.50）",
    "I'm sorry, we've lost it.  THEY'LL refund\tyou\r\n\n   within 14 days!!",
    "1234567890 007 3.14159 ١٢٣ ①②",
    "👍🏽 👨‍👩‍👧 🇨🇳❤️ café ｆｕｌｌ<tool_call>",
]
FOR_OLLAMA = ["qwen2", "qwen2.5", "qwen2.5-tools", "qwen3", "qwen3-reasons", "distilled", "llama3"]


@pytest.fixture(scope="module")
def ollama(laptop_programs, tmp_path_factory):
    with chat_servers.ollama(laptop_programs, tmp_path_factory.mktemp("home")) as address:
        yield address


@pytest.mark.parametrize("name", FOR_OLLAMA)
def test_both_write_the_prompts_that_were_trained(name, laptop_programs, ollama, tmp_path):
    trained = serving.KINDS[name].train(tmp_path)
    run_script(GGUF, trained.run, tmp_path / "out")
    chat_servers.create_in_ollama(laptop_programs, ollama, name, tmp_path / "out")
    tokenizer, requests = AutoTokenizer.from_pretrained(trained.run), trained.our_requests()
    with chat_servers.llama_server(laptop_programs, tmp_path / "out/model.gguf") as llama:
        for request, (ids, _) in zip(requests, trained.last_answers(), strict=True):
            for body in (request, serving.bare(request)):
                in_llama_cpp = post(f"{llama}/apply-template", body)["prompt"]
                for prompt in (in_llama_cpp, chat_servers.ollamas_prompt(ollama, name, body)):
                    got = post(f"{llama}/tokenize", {"content": prompt, "add_special": True})["tokens"]
                    assert tokenizer.decode(got) == tokenizer.decode(ids), prompt is in_llama_cpp
                    assert got == ids


LLAMA_3_1 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "template", "rope"),
    [("qwen2", "qwen2_5", YARN), ("qwen3", "qwen3", None), ("llama", "llama3", LLAMA_3_1)],
)
def test_llama_cpp_computes_the_same_probabilities(family, template, rope, laptop_programs, tmp_path):
    sizes = tiny.IN_WHOLE_BLOCKS | {"head_dim": 32 if family == "qwen3" else 16, "initializer_range": 0.15}
    if rope:
        sizes |= {"max_position_embeddings": 256}
        sizes["rope_parameters"] = rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}
    base = tiny.save_model(tmp_path / "base", family, template, tiny.tokenizer(template).eos_token, **sizes)
    run_script(GGUF, base, tmp_path / "out")
    ids = list(range(5, 205))
    with torch.no_grad():
        want = results.stock(base)(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with chat_servers.llama_server(laptop_programs, tmp_path / "out/model.gguf") as llama:
        reply = post(f"{llama}/completion", {"prompt": ids, "n_predict": 1, "n_probs": 20, "logit_bias": [["a", 99]]})
    got = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
    assert list(got.values()) == pytest.approx(want[list(got)].tolist(), abs=0.02)


@needs_shared
@pytest.mark.parametrize(
    ("name", "tokenizer_name"), [("Qwen2.5-7B-Instruct", "tokenizer-qwen2.5"), ("Qwen3-0.6B", "tokenizer-qwen3")]
)
def test_llama_cpp_gives_the_ids_of_qwens_real_tokenizers(name, tokenizer_name, laptop_programs, tmp_path):
    base = tiny.save_shrunk(tmp_path / "base", name, tokenizer_name)
    run_script(GGUF, base, tmp_path / "out")
    (tmp_path / "text").write_bytes("\n".join(TEXTS).encode())
    command = [
        laptop_programs / "llama.cpp/bin/llama-tokenize",
        "-m",
        tmp_path / "out/model.gguf",
        "-f",
        tmp_path / "text",
    ]
    printed = subprocess.check_output([*command, "--ids", "--no-escape", "--log-disable"])
    assert json.loads(printed) == AutoTokenizer.from_pretrained(base).encode("\n".join(TEXTS))
