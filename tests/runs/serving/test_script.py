"""What `serve.sh` gives to vLLM. test_vllm.py has what vLLM makes of it."""

import json
import platform
import random
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from ascend_recipes.runs.serving import limits, script, template
from ascend_recipes.runs.serving.chat_settings import ChatSettings
from common.tokenization.encoder import Tokenization
from tests.common.rollouts import runs as reward_runs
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
    moved = str(shutil.copytree(trained.run.parent / "base", tmp_path / "moved"))
    assert serving.command(run, MODEL=moved)[1] == moved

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
    served = script.ServedModel(
        "a", Tokenization(tiny.tokenizer(source)), ChatSettings(has_reasoning=reasons, mostly_reasons=reasons), 1
    )
    script.write_for_a_model(tmp_path / "out", served, is_bf16=True)
    given = dict(pairwise(serving.command(tmp_path / "out")))
    assert (given["--tool-call-parser"], given.get("--reasoning-parser")) == (tool_parser, reasoning_parser)


def test_an_adapter_that_vllm_would_refuse_says_to_merge(tmp_path):
    run = serving.KINDS["qwen2.5"].train(tmp_path, "--lora_variant", "dora").run
    ended = subprocess.run([run / "serve.sh"], capture_output=True, text=True, check=False)
    assert (ended.returncode, "an adapter with DoRA. Merge it" in ended.stderr) == (1, True)


@pytest.mark.parametrize(
    ("trained_on", "built_for", "cards", "dtype"),
    [
        ("Ascend910B2", "_310P", "4", "float16"),
        ("Ascend310P3-44GB", "_310P", "2", "float16"),
        ("Ascend910B2", "A2", "1", "bfloat16"),
        ("Ascend310P3", None, "4", "float16"),
    ],
)
def test_the_310ps_settings_follow_the_machine_that_serves(trained_on, built_for, cards, dtype, tokenizer, tmp_path):
    tiny.model().config.save_pretrained(tmp_path)
    script.write_for_a_model(
        tmp_path, script.ServedModel("a", Tokenization(tokenizer), ChatSettings(), 20 * 10**9, trained_on), True
    )
    given = dict(pairwise(serving.command(tmp_path, built_for=built_for)))
    assert (given["--tensor-parallel-size"], given["--dtype"]) == (cards, dtype)
    of_a_310p = '{"ascend_compilation_config": {"enable_npugraph_ex": false}}'
    assert given.get("--additional-config") == (of_a_310p if built_for == "_310P" else None)


@pytest.mark.parametrize(("rank", "is_too_high"), [(64, False), (65, True)])
def test_an_adapter_is_served_unmerged_only_where_there_are_kernels_for_it(rank, is_too_high, tmp_path, capsys):
    run = serving.KINDS["qwen2.5"].train(tmp_path, "--lora_rank", rank).run
    assert ("To be served on Ascend, the result will need" in capsys.readouterr().err) == is_too_high
    assert dict(pairwise(serving.command(run)))["--max-lora-rank"] == ("128" if is_too_high else "64")

    on_a_910b = serving.start(run, built_for="A2")
    assert on_a_910b.returncode == is_too_high
    assert ("end at rank 64, and this adapter has rank 65. Merge it" in on_a_910b.stderr) == is_too_high
    on_a_310p = serving.start(run, built_for="_310P")
    assert (on_a_310p.returncode, on_a_310p.stdout) == (1, "")
    assert "on a 310P. Merge it" in on_a_310p.stderr and "--dtype fp16" in on_a_310p.stderr


@pytest.mark.parametrize(("chip", "rank", "obstacle"), [("310P3", 8, "on a 310P"), ("910B2", 65, "end at rank 64")])
def test_a_rollout_server_is_refused_where_it_could_not_load_the_adapter(chip, rank, obstacle, model_folder, tmp_path):
    rows, _ = reward_runs.files(tmp_path, reward_runs.prompts(3))
    flags = ["--plan", "--chip", chip, "--lora_rank", rank, "--rollout_endpoint", "127.0.0.1:8000"]
    said = reward_runs.refusal(model_folder, rows, tmp_path / "out", *reward_runs.SHORT, "--reward", "stopped", *flags)
    assert obstacle in said and "Leave out --rollout_endpoint" in said


def test_rollouts_keep_the_ranks_that_their_card_has_kernels_for():
    assert limits.obstacle_on_device("Ascend910B2", 64) == limits.obstacle_on_device("NVIDIA H200", 512) == ""


@pytest.mark.parametrize(
    ("architecture", "version", "is_refused"),
    [
        ("Qwen3_5ForCausalLM", "0.23.0+empty", True),
        ("Qwen3_5MoeForCausalLM", "0.26.0", True),
        ("Qwen3_5ForCausalLM", "0.27.0", False),
        ("Qwen3_5ForCausalLM", "1.0.0", False),
        ("Qwen3_5ForCausalLM", "0.1.dev1+gabc", False),
        ("Qwen3_5ForConditionalGeneration", "0.23.0", False),
    ],
)
def test_qwen3_5_without_its_tower_needs_a_newer_vllm(architecture, version, is_refused, tokenizer, tmp_path):
    config = tiny.model().config
    config.architectures = [architecture]
    config.save_pretrained(tmp_path)
    script.write_for_a_model(
        tmp_path, script.ServedModel("a", Tokenization(tokenizer), ChatSettings(), 1), is_bf16=True
    )
    ended = serving.start(tmp_path, vllm=version)
    assert (ended.returncode, "Install vLLM 0.27 or later" in ended.stderr) == (is_refused, is_refused)
