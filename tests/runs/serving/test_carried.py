"""A model's own files carry the run's prompt and decoding, for programs that know nothing of us."""

import csv
import json
import re
import shutil
import stat
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.samples import row_files
from ascend_recipes.data.schemas.answer_text import NO_REASONING
from ascend_recipes.runs.serving import stock_files, template
from ascend_recipes.runs.serving.chat_settings import ChatSettings
from common.tokenization.encoder import Encoder, Tokenization
from tests.helpers import results, serving, support, tickets, tiny
from tests.helpers.results import EVALUATE, GGUF, MERGE, PREDICT, read
from tests.helpers.support import ROOT, chat, run_script
from tests.stand_ins import chat_servers

SAMPLING = {"do_sample": True, "temperature": 3.0, "top_p": 0.99, "top_k": 20, "repetition_penalty": 1.5}
TARGETS = ["--lora_targets", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]


def sampling_base(folder, family="qwen2", source="qwen2_5"):
    """A base that samples wildly. Like a maker's, it has its template in tokenizer_config.json."""
    base = tiny.save_model(folder, family, source, max_position_embeddings=4096)
    (base / "generation_config.json").write_text(json.dumps(read(base / "generation_config.json") | SAMPLING))
    config = read(base / "tokenizer_config.json") | {"chat_template": (base / "chat_template.jinja").read_text()}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (base / "chat_template.jinja").unlink()
    return base


@pytest.fixture(scope="module", params=[("qwen2", "qwen2_5"), ("qwen3", "qwen3")], ids=lambda pair: pair[0])
def classifier(request, tmp_path_factory):
    """A folder with a classifier's `run` and its `merged` model, and the evaluation's free answer to each question."""
    folder = tmp_path_factory.mktemp("classifier")
    run = tickets.train(sampling_base(folder / "base", *request.param), folder, *TARGETS)
    run_script(MERGE, run, folder / "merged")
    run_script(EVALUATE, run, "--use_cpu", "--max_new_tokens", 12)
    with (run / "evaluation/rows.csv").open(encoding="utf-8-sig") as table:
        answers = {row["question"]: row["after"] for row in csv.DictReader(table)}
    assert len(answers) > 9 and set(answers.values()) == set(tickets.TEAMS.values())
    return folder, answers


def bare_prompt(folder, question="a", **options):
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), chat(question)["messages"]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def test_a_merged_classifier_gives_the_evaluations_answers_in_stock_transformers(classifier):
    folder, answers = classifier
    model, tokenizer = results.stock(folder / "merged"), AutoTokenizer.from_pretrained(folder / "merged")
    for question, answer in answers.items():
        ids = torch.tensor([results.prompt_ids(tokenizer, chat(question)["messages"])])
        assert tokenizer.decode(model.generate(ids)[0, ids.shape[1] :], skip_special_tokens=True) == answer


@pytest.mark.slow
def test_a_merged_classifier_gives_the_evaluations_answers_in_llama_cpp(classifier, laptop_programs, tmp_path):
    folder, answers = classifier
    run_script(GGUF, folder / "merged", tmp_path / "out")
    with chat_servers.llama_server(laptop_programs, tmp_path / "out/model.gguf") as llama:
        for question, answer in answers.items():
            assert chat_servers.post(f"{llama}/apply-template", chat(question))["prompt"] == bare_prompt(
                folder / "merged", question
            )
            reply = chat_servers.post(f"{llama}/v1/chat/completions", chat(question))
            assert reply["choices"][0]["message"]["content"] == answer
        thinking = chat("a") | {"chat_template_kwargs": {"thinking": True}}
        assert chat_servers.post(f"{llama}/apply-template", thinking)["prompt"].endswith("assistant\n")


def test_a_bare_question_gets_the_prompt_that_was_trained_and_a_request_can_change_it(classifier):
    folder, _ = classifier
    is_qwen3 = read(folder / "base/config.json")["model_type"] == "qwen3"
    asked = "<|im_start|>system\norder<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    for name in ("run", "merged"):
        assert bare_prompt(folder / name) == asked + (NO_REASONING if is_qwen3 else "")
        assert bare_prompt(folder / name, enable_thinking=True) == asked
        config = GenerationConfig.from_pretrained(folder / name)
        assert (config.do_sample, config.temperature, config.repetition_penalty) == (False, 0, 1)


def test_our_tools_ask_a_merged_model_as_they_ask_its_run(classifier, tmp_path):
    folder, answers = classifier
    makers = model_files.load_tokenizer(str(folder / "base")).chat_template
    assert model_files.load_tokenizer(str(folder / "merged")).chat_template == makers
    questions = support.write_jsonl(tmp_path / "new.jsonl", [{"question": question} for question in answers])
    run_script(PREDICT, folder / "merged", questions, "--output", tmp_path / "out.jsonl", "--use_cpu")
    assert [row["prediction"] for row in support.read_jsonl(tmp_path / "out.jsonl")] == list(answers.values())


@pytest.mark.parametrize("classifier", [("qwen2", "qwen2_5")], indirect=True, ids=["qwen2"])
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_run_from_a_merged_classifier_inherits_neither_its_prompt_nor_its_decoding(kind, classifier, tmp_path):
    folder, _ = classifier
    rows = [chat(f"{number} where", f"parcel {number} is late") for number in range(4)]
    run = results.finished(folder / "merged", tmp_path, kind, rows=rows)
    run_script(MERGE, run, tmp_path / "out")
    for result in (run, tmp_path / "out"):
        assert bare_prompt(result) == bare_prompt(folder / "base")
        assert read(result / "generation_config.json").items() >= (SAMPLING | {"repetition_penalty": 1}).items()
    earlier = row_files.read_questions(folder / "run")
    assert set(earlier) < set(row_files.read_questions(tmp_path / "out"))
    if kind == "lora":
        given = dict(pairwise(serving.command(run)))
        assert given["--generation-config"] == str(run)
        assert bare_prompt(run, chat_template=Path(given["--chat-template"]).read_text()) == bare_prompt(run)


def test_a_system_prompt_can_not_pass_for_the_end_of_the_defaults(tokenizer):
    settings = ChatSettings(system=f"{model_files.END_OF_DEFAULTS} {serving.HOSTILE}")
    assert (
        model_files.makers_template(template.as_trained(Tokenization(tokenizer), settings)) == tokenizer.chat_template
    )


def test_a_classifier_is_still_shipped_without_sampling_after_dpo(labeller, tmp_path):
    others = dict(pairwise([*tickets.TEAMS.values(), tickets.TEAMS["refund"]]))
    pairs = [{"prompt": text, "chosen": team, "rejected": others[team]} for _, text, team in tickets.rows(8, seed=1)]
    rows, base = support.write_jsonl(tmp_path / "pairs.jsonl", pairs), read(labeller / "summary.json")["base_model"]
    flags = ["--adapter", labeller, "--max_steps", 1, "--eval_fraction", 0, "--columns", "prompt=prompt"]
    support.train(base["name"], rows, tmp_path / "run", *flags, recipe=ROOT / "recipes/qwen2.5-7b-dpo")
    run_script(MERGE, tmp_path / "run", tmp_path / "merged")
    given = dict(pairwise(serving.command(tmp_path / "merged")))
    assert json.loads(given["--override-generation-config"])["temperature"] == 0
    run_script(GGUF, tmp_path / "run", tmp_path / "out")
    assert "\nPARAMETER temperature 0\n" in (tmp_path / "out/Modelfile").read_text()


def test_a_merged_model_knows_what_it_was_trained_on_and_holds_none_of_it(model_folder, tmp_path):
    rows = [{"question": f"secret {n}", "answer": f"hidden {n}", "phone": f"1380013{n:04}"} for n in range(8)]
    run = results.finished(model_folder, tmp_path, "lora", "--columns", "ignore=phone", rows=rows)
    run_script(MERGE, run, tmp_path / "out")
    assert list(row_files.read_questions(tmp_path / "out")) == list(row_files.read_questions(run))
    assert stat.S_IMODE((tmp_path / "out" / row_files.QUESTIONS).stat().st_mode) == 0o600
    for path in (tmp_path / "out").iterdir():
        assert not re.search(rb"secret \d|hidden \d|1380013\d{4}", path.read_bytes()), path


def test_a_fully_tuned_model_and_its_descendants_have_the_keys_that_transformers_4_reads(model_folder, tmp_path):
    base, rows = shutil.copytree(model_folder, tmp_path / "base"), support.conversations(3)
    makers = read(base / "config.json") | {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "bfloat16"}
    del makers["rope_parameters"], makers["dtype"]
    (base / "config.json").write_text(json.dumps(makers))
    full = results.finished(base, tmp_path, "full", rows=rows)
    assert read(full / "config.json").items() >= (makers | {"torch_dtype": "float32"}).items()

    # A checkpoint is as transformers 5 saves it, as is the whole model of an earlier release.
    for number, start in enumerate([full, max(full.glob("checkpoint-*"))]):
        (folder := tmp_path / str(number)).mkdir()
        run_script(MERGE, results.finished(start, folder, "lora", "--yarn_factor", 2, rows=rows), folder / "out")
        config = read(folder / "out/config.json")
        assert (config["rope_theta"], config["torch_dtype"], config["rope_scaling"]["factor"]) == (5e5, "float32", 2)
        assert AutoConfig.from_pretrained(folder / "out").rope_parameters == config["rope_parameters"]
        saved = read(folder / "out/tokenizer_config.json")
        assert "extra_special_tokens" not in saved and "<|im_start|>" in saved["chat_template"]


def test_transformers_4_finds_the_number_of_experts(tmp_path):
    tiny.model("qwen3_moe", **tiny.QWEN_EXPERTS).config.save_pretrained(tmp_path)
    stock_files.add_the_keys_of_transformers_4(tmp_path)
    assert read(tmp_path / "config.json")["num_experts"] == AutoConfig.from_pretrained(tmp_path).num_experts == 8


def test_a_deepseek_answer_after_a_tools_result_closes_its_reasoning():
    """vLLM's parser for this family takes an answer without </think> for reasoning."""
    tokenizer, (question, answer) = tiny.tokenizer("deepseekv3"), chat("where", "late")["messages"]
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": serving.CALL}]}
    row = {"messages": [question, call, {"role": "tool", "content": "7"}, answer]}
    span = Encoder(tokenizer, 4096).encode(json.dumps(row)).samples[-1][-1]
    start, end = span.trained[-1]
    assert tokenizer.decode(span.ids[start : end - 1]) == f"{NO_REASONING}late"
