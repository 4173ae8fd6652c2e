"""What `serve.sh` gives to vLLM. test_vllm.py has what vLLM makes of it."""

import json
import platform
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from common.serving import script, template
from common.serving.chat_settings import ChatSettings
from tests.helpers import results, serving, tiny
from tests.helpers.results import MERGE
from tests.helpers.support import chat, run_script


def test_names_and_prompts_stay_text(tmp_path):
    trained = serving.Kind("qwen2_5", system=serving.HOSTILE).train(tmp_path / "my $(base) 'a'", "--lora_rank", 12)
    run, out = trained.run.rename(tmp_path / 'a "run" \\ $(b)'), tmp_path / "my $(model) 'a'"
    run_script(MERGE, run, out)
    assert serving.command(out)[:3] == ["serve", str(out), f"--served-model-name={out.name}"]
    unmerged = dict(pairwise(serving.command(run)))
    assert (unmerged["serve"], unmerged["--max-lora-rank"]) == (str(trained.run.parent / "base"), "16")
    assert json.loads(unmerged["--lora-modules"]) == {"name": "run", "path": str(run)}
    assert serving.command(run, MODEL="/moved")[1] == "/moved"

    for folder in (out, run):
        words = serving.command(folder, "--more", CARDS="2")
        given = dict(pairwise(words))
        assert (given["--host"], given["--tensor-parallel-size"], words[-1]) == ("127.0.0.1", "2", "--more")
        if platform.machine() != "aarch64":  # where pip has no shellcheck
            shellcheck = Path(sys.executable).with_name("shellcheck")
            subprocess.run([shellcheck, "--severity=warning", folder / "serve.sh"], check=True)
        tokenizer, source = AutoTokenizer.from_pretrained(folder), Path(given["--chat-template"]).read_text()
        system = results.read(run / "summary.json")["training_rows"]["system"]
        for sent, meant in ((None, system), ("own", "own")):
            served = results.prompt_ids(tokenizer, chat("a", system=sent)["messages"], chat_template=source)
            assert served == results.prompt_ids(tokenizer, chat("a", system=meant)["messages"])


def test_any_system_prompt_stays_text_in_the_serving_template(tokenizer):
    rng, parts = random.Random(0), [*"'\"\\\n\r\t{}%#\u2028\x85订😀xNu ", "%}", "{{", "\\N{DASH}"]
    for _ in range(40):
        system = "".join(rng.choices(parts, k=8))
        source = template.default_system(system) + "{{ messages[0].content }}"
        assert tokenizer.apply_chat_template(chat("a")["messages"], chat_template=source, tokenize=False) == system


@pytest.mark.parametrize(("merged_in", "served_in"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float16")])
def test_the_merges_precision_is_kept(merged_in, served_in, runs, tmp_path):
    run_script(MERGE, runs(), tmp_path / "out", "--dtype", merged_in)
    assert dict(pairwise(serving.command(tmp_path / "out")))["--dtype"] == served_in


@pytest.mark.parametrize(
    ("source", "reasons", "tool_parser", "reasoning_parser"),
    [
        ("qwen2", False, "hermes", None),
        ("qwen2_5", True, "hermes", None),
        ("qwen3", False, "hermes", "qwen3"),
        ("qwen3_5_think", False, "qwen3_coder", "qwen3"),
        ("deepseek_r1_distill", True, "hermes", "deepseek_r1"),
        ("deepseekv3", False, "deepseek_v3", "deepseek_r1"),
        ("llama3_1", False, "llama3_json", None),
    ],
)
def test_parsers_fit_the_template_and_the_vocabulary(source, reasons, tool_parser, reasoning_parser, tmp_path):
    tiny.model().config.save_pretrained(tmp_path / "out")
    served = script.Served("a", tiny.tokenizer(source), ChatSettings(has_reasoning=reasons, mostly_reasons=reasons), 1)
    script.write_for_a_model(tmp_path / "out", served, is_bf16=True)
    given = dict(pairwise(serving.command(tmp_path / "out")))
    assert (given["--tool-call-parser"], given.get("--reasoning-parser")) == (tool_parser, reasoning_parser)


def test_an_adapter_that_vllm_would_refuse_says_to_merge(tmp_path):
    run = serving.KINDS["qwen2.5"].train(tmp_path, "--lora_variant", "dora").run
    ended = subprocess.run([run / "serve.sh"], capture_output=True, text=True, check=False)
    assert (ended.returncode, "an adapter with DoRA. Merge it" in ended.stderr) == (1, True)
