"""`--yarn_factor` goes with a run into every tool. The reference is stock transformers, with YaRN in its config."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ascend_recipes.base.console import UserError, printable
from ascend_recipes.base.fetching import yarn
from tests.helpers import results, support, tiny
from tests.helpers.reference import stock_loss, stock_sequences
from tests.helpers.support import RECIPE, recipe_flags, refusal, run_script
from tests.tools.exporting import test_export_onnx

NATIVE = 96
ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": NATIVE}
FLAGS = ["--yarn_factor", 4, "--micro_batch_tokens", 64, "--max_steps", 2]


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    """With its config in the form in which the makers publish it."""
    folder = tiny.save_model(tmp_path_factory.mktemp("short"), max_position_embeddings=NATIVE)
    config = results.read(folder / "config.json")
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def rows():
    return [support.chat(f"{number} " + "late " * 120, f"refund {number}") for number in range(9)]


@pytest.fixture(scope="module", params=["lora", "full"])
def run(request, short_model, rows, tmp_path_factory):
    return results.finished(short_model, tmp_path_factory.mktemp("yarn"), request.param, *FLAGS, rows=rows)


def stock(run, base):
    config = AutoConfig.from_pretrained(base, max_position_embeddings=4 * NATIVE)
    config.rope_parameters |= ROPE
    return results.stock(run, config=config)


@torch.no_grad()
def heldout_loss(model, run):
    sequences = list(stock_sequences(support.read_jsonl(run / "heldout.jsonl"), AutoTokenizer.from_pretrained(run)))
    assert min(map(len, sequences)) > NATIVE
    return stock_loss(model, sequences).item()


def test_training_evaluation_and_the_merged_model_equal_stock_with_yarn(run, short_model, tmp_path):
    summary, want = results.read(run / "summary.json"), heldout_loss(stock(run, short_model), run)
    assert (summary["format_version"], summary["settings"]["yarn_factor"]) == (2, 4)
    assert summary["eval_loss_after"] == pytest.approx(want, rel=1e-5)
    without = heldout_loss(AutoModelForCausalLM.from_pretrained(short_model, dtype=torch.float32), run)
    assert summary["eval_loss_before"] != pytest.approx(without, rel=1e-3)

    run_script(results.EVALUATE, run, "--use_cpu", "--max_new_tokens", 2)
    scores = results.read(run / "evaluation/scores.json")
    assert scores["after"]["loss"] == pytest.approx(want, rel=1e-5)
    assert scores["before"]["loss"] == pytest.approx(summary["eval_loss_before"], rel=1e-5)

    run_script(results.MERGE, run, tmp_path / "merged", "--dtype", "fp32")
    config = results.read(tmp_path / "merged/config.json")
    assert (config["rope_scaling"], config["max_position_embeddings"]) == (ROPE, 4 * NATIVE)
    assert heldout_loss(results.stock(tmp_path / "merged"), run) == pytest.approx(want, rel=1e-5)
    assert f"--max-model-len {4 * NATIVE} " in (tmp_path / "merged/serve.sh").read_text()


def test_prediction_chat_and_onnx_answer_as_stock_with_yarn(run, short_model, tmp_path, capsys):
    tokenizer, (chat, *_) = AutoTokenizer.from_pretrained(run), results.exchanges(run)
    model = stock(run, short_model)
    want = results.greedy(model, tokenizer, chat, 6).strip()
    data = support.write_jsonl(tmp_path / "new.jsonl", [{"messages": chat}])
    run_script(results.PREDICT, run, data, "--output", tmp_path / "out.jsonl", "--use_cpu", "--max_new_tokens", 6)
    assert support.read_jsonl(tmp_path / "out.jsonl")[0]["prediction"] == want
    capsys.readouterr()
    run_script(results.CHAT, run, "--prompt", chat[-1]["content"], "--use_cpu", "--max_new_tokens", 6)
    assert capsys.readouterr().out.strip() == printable(want)
    run_script(results.EXPORT, run, tmp_path / "onnx")
    (written,) = test_export_onnx.greedy(tmp_path / "onnx/model.onnx", [results.prompt_ids(tokenizer, chat)], 6)
    assert tokenizer.decode(written).strip() == want


def test_a_run_resumes_only_with_its_factor_and_an_adapter_brings_it_along(short_model, rows, tmp_path):
    data = support.write_jsonl(tmp_path / "rows.jsonl", rows)
    support.train(short_model, data, tmp_path / "first", *FLAGS, "--save_steps", 2)
    again = recipe_flags(short_model, data, tmp_path / "first", *FLAGS, "--max_steps", 3, "--yarn_factor", 3)
    assert "another yarn_factor" in refusal(RECIPE / "train.py", *again)
    alone = shutil.copytree(tmp_path / "first/checkpoint-2", tmp_path / "alone")
    for number, adapter in enumerate([tmp_path / "first", alone]):
        summary = support.train(short_model, data, tmp_path / str(number), "--adapter", adapter, "--max_steps", 1)
        assert summary["settings"]["yarn_factor"] == 4


def test_a_sample_that_is_too_long_names_the_factor_that_would_do(short_model, rows, tmp_path):
    argv = recipe_flags(short_model, support.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    factor = refusal(RECIPE / "train.py", *argv).partition("--yarn_factor ")[2].partition(",")[0]
    run_script(RECIPE / "train.py", *argv, "--yarn_factor", factor, "--max_steps", 1)


def test_qwen3_is_stretched_from_the_length_on_which_it_was_trained_and_only_once():
    config = AutoConfig.for_model("qwen3", max_position_embeddings=40960)
    for _ in range(2):
        assert yarn.stretch(config, 4).max_position_embeddings == 131072
        assert config.rope_parameters["original_max_position_embeddings"] == 32768


@pytest.mark.parametrize(
    ("family", "rope"), [("llama", {"rope_type": "linear"}), ("deepseek_v2", ROPE | {"mscale_all_dim": 0.707})]
)
def test_a_model_that_scales_its_positions_in_another_way_is_refused(family, rope):
    with pytest.raises(UserError, match="plain rotary positions"):
        yarn.stretch(AutoConfig.for_model(family, rope_parameters={"rope_theta": 1e4, "factor": 4.0} | rope), 2)
