"""`evaluate.py`, against stock transformers, a real browser and a real server."""

import csv
import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.generation.decoding import Completion, Decoder
from tests.helpers import results, support, tiny
from tests.helpers.reference import stock_loss, stock_sequences
from tests.helpers.results import EVALUATE, MERGE, copied, read
from tests.helpers.support import chat, refusal, run_script, write_jsonl
from tests.helpers.tracing import LiveBytes
from tests.stand_ins.chat_servers import completion, stand_in, transformers_serve
from tests.stand_ins.hosted_services import DashScope

SCRIPT = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">{{ 7 * 7 }}"


def evaluate(run, out, *flags):
    run_script(EVALUATE, run, "--use_cpu", "--output_dir", out, "--max_new_tokens", 8, *flags)
    return read(out / "scores.json")


def answers(out, model):
    return [Answer(**answer) for answer in read(out / "answers.json")["results"][model]["answers"]]


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_losses_and_batched_answers_are_those_of_stock_transformers(kind, runs, tmp_path):
    run, tokenizer = runs(kind), AutoTokenizer.from_pretrained(runs(kind))
    scores = evaluate(run, tmp_path, "--batch_size", 5)
    heldout = list(stock_sequences(support.read_jsonl(run / "heldout.jsonl"), tokenizer))
    base = AutoModelForCausalLM.from_pretrained(read(run / "summary.json")["base_model"]["name"])
    for name, model in (("before", base), ("after", results.stock(run))):
        loss = stock_loss(model, heldout).item()
        assert (scores[name]["loss"], scores[name]["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
        alone = [results.greedy(model, tokenizer, messages, 8) for messages in results.exchanges(run)]
        assert [answer.text for answer in answers(tmp_path, name)] == [Answer.of({"content": a}).text for a in alone]
    assert (scores["differences"]["loss"]["verdict"], scores["rows"]) == ("better", 8)


def test_qlora_is_scored_as_it_was_trained_or_as_it_will_be_merged(runs, tmp_path):
    run = runs("qlora")
    scores, summary = evaluate(run, tmp_path), read(run / "summary.json")
    for name in ("before", "after"):
        assert scores[name]["loss"] == pytest.approx(summary[f"eval_loss_{name}"], rel=1e-4)
    heldout = list(stock_sequences(support.read_jsonl(run / "heldout.jsonl"), AutoTokenizer.from_pretrained(run)))
    unquantised = evaluate(run, tmp_path, "--quantize", "none")["after"]["loss"]
    assert unquantised == pytest.approx(stock_loss(results.stock(run), heldout).item(), rel=1e-4)
    assert unquantised != pytest.approx(scores["after"]["loss"], rel=1e-4)


@pytest.mark.parametrize(("family", "template"), [("qwen3", "qwen3"), ("qwen3_5_text", "qwen3_5_think")])
def test_padding_changes_no_answer_in_other_families(family, template, tmp_path):
    model = tiny.save_model(tmp_path / "model", family, template, **tiny.LINEAR_ATTENTION if "3_5" in family else {})
    run = results.finished(model, tmp_path)
    batched, alone = (evaluate(run, tmp_path / str(size), "--batch_size", size) for size in (16, 1))
    for together, by_itself in zip(answers(tmp_path / "16", "after"), answers(tmp_path / "1", "after"), strict=True):
        assert together == replace(by_itself, confidence=pytest.approx(by_itself.confidence, rel=1e-3))
    assert batched == alone
    assert alone["after"]["loss"] == pytest.approx(read(run / "summary.json")["eval_loss_after"], rel=1e-4)


def test_a_model_that_has_learnt_its_answers_and_calls_scores_full_marks(model_folder, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "refund", "arguments": {"order": 7}}]}
    turns = [{"role": "user", "content": "refund"}, call, {"role": "tool", "content": "late"}]
    rows = [{"messages": [*turns, {"role": "assistant", "content": "order 731"}]}, chat("where", "退款")]
    flags = ["--eval_fraction", 0, "--num_train_epochs", 120, "--learning_rate", 1e-2, "--save_strategy", "no"]
    run = results.finished(model_folder, tmp_path, "full", *flags, rows=rows)
    assert "--data FILE" in refusal(EVALUATE, run)
    run_script(EVALUATE, run, "--use_cpu", "--data", tmp_path / "rows.jsonl")
    scores = read(run / "evaluation/scores.json")
    shares = ["exact_match", "final_number", "tool_name", "tool_arguments", "stopped"]
    assert [scores["after"][name] for name in (*shares, "chrf")] == [1] * 5 + [100]
    assert [scores["before"][name] for name in shares[:-1]] == [0, 0, pytest.approx(2 / 3), 0]
    assert (scores["answers"], scores["verdict"]) == (3, None)  # it was trained on them


def test_other_rows_are_read_as_the_run_read_its_own(model_folder, tmp_path):
    rows = [{"in": f"order {i}", "out": "late"} for i in range(6)]
    flags = ["--columns", "prompt=in,response=out", "--system", "thanks", "--max_length", 48]
    run = results.finished(model_folder, tmp_path, "lora", *flags, rows=rows)
    named = evaluate(run, tmp_path / "a", "--data", tmp_path / "rows.jsonl")
    clean = write_jsonl(tmp_path / "clean.jsonl", [chat(row["in"], row["out"], system="thanks") for row in rows])
    assert evaluate(run, tmp_path / "a", "--data", clean)["after"] == named["after"]
    assert evaluate(run, tmp_path / "a", "--data", clean, "--max_rows", 2)["rows"] == 2
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "late order " * n} for n in (3, 90)])
    scores = evaluate(run, tmp_path / "a", "--data", texts)
    assert (scores["rows"], list(scores["differences"]), scores["after"]["chrf"]) == (2, ["loss", "perplexity"], None)


def test_the_runs_own_file_is_read_again_with_its_bad_rows(model_folder, tmp_path):
    rows = [{"in": f"order {i}", "out": "late" * bool(i)} for i in range(6)]
    flags = ["--columns", "prompt=in,response=out", "--max_bad_fraction", 0.2]
    run = results.finished(model_folder, tmp_path, "lora", *flags, rows=rows)
    scores = evaluate(run, tmp_path / "a", "--data", tmp_path / "rows.jsonl")
    assert (scores["rows"], scores["rows_left_out"]) == (2, 3)
    said = support.refusal(results.EVALUATE, run, "--data", tmp_path / "rows.jsonl", "--max_bad_fraction", 0)
    assert "the answer is empty" in said
    assert "is a model, and no run" in support.refusal(results.EVALUATE, model_folder)


def test_memory_stays_flat_as_rows_grow(runs, tmp_path):
    peaks, run = [], runs()
    for rows in (4, 24):
        data = write_jsonl(tmp_path / "rows.jsonl", [chat(f"{100 + i}", "late") for i in range(rows)])
        with LiveBytes() as live:
            evaluate(run, tmp_path / "out", "--data", data, "--batch_size", 4, "--max_new_tokens", 2)
        peaks.append(live.peak)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


@pytest.fixture(scope="module")
def awkward(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    rows = [
        chat(SCRIPT, f"</div></article>{SCRIPT}"),
        chat("=1+1", "订单已发货，请查收。" * 40),
        chat('a,"b"\nc', "x" * 900),
    ]
    run = shutil.copytree(runs(), folder / "run", ignore=shutil.ignore_patterns("evaluation"))
    Figure(figsize=(1, 1)).savefig(run / "loss.png")  # the shared runs are not plotted
    evaluate(run, folder / "out", "--data", write_jsonl(folder / "<b>.jsonl", rows + support.conversations(5, 9)))
    return folder / "out"


def test_the_table_opens_in_excel(awkward):
    assert (awkward / "rows.csv").read_bytes().startswith(b"\xef\xbb\xbfline,question,expected,before,after,")
    with (awkward / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["question"] for row in rows[:3]] == [SCRIPT, "'=1+1", 'a,"b"\nc']
    assert (rows[1]["expected"][:5], len(rows)) == ("订单已发货", read(awkward / "scores.json")["answers"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_in_a_browser(awkward):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((awkward / "report.html").as_uri())
        assert (page.title(), page.locator("script, b").count(), len(asked)) == ("Evaluation of run", 0, 1)
        assert page.locator("img").evaluate("picture => picture.naturalWidth") > 0
        assert SCRIPT in page.locator(".question").all_inner_texts()
        assert "订单已发货，请查收。" * 40 in page.locator(".expected").all_inner_texts()
        gains = []
        for article in page.locator("article").all():
            old, new = (
                float(t.split()[1].rstrip(".")) for t in article.locator("small:has-text('chrF')").all_inner_texts()
            )
            gains.append(new - old - 1000 * (article.get_attribute("class") == "wrong"))  # the wrong ones come first
        assert gains == pytest.approx(sorted(gains), abs=0.2)
        boxes = [box.bounding_box() for box in page.locator("article").first.locator(".answers > div").all()]
        assert (len({box["y"] for box in boxes}), len({box["x"] for box in boxes})) == (1, 3)
        for width in (1280, 380):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_server_gets_the_rows_tools_and_its_calls_are_scored(runs, tmp_path, monkeypatch):
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"id": 7}}]}
    turns = [
        {"role": "user", "content": "?"},
        call,
        {"role": "tool", "content": "late"},
        {"role": "assistant", "content": "a"},
    ]
    data, bodies = write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns, "tools": [{"name": "find"}]}]), []

    def reply(path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "base"}, {"id": "tuned", "parent": "base"}]}
        bodies.append(body)
        return completion(content=None, tool_calls=[{"function": {"name": "find", "arguments": '{"id": 7}'}}])

    local = evaluate(runs(), tmp_path / "out", "--data", data)
    monkeypatch.setenv("ENDPOINT_API_KEY", "secret")
    monkeypatch.setattr("ascend_recipes.devices.hardware.choose_device", None)  # the server holds the card
    with stand_in(reply) as address:
        scores = evaluate(runs(), tmp_path / "out", "--data", data, "--endpoint", address)
    assert (scores["after"], scores["deployment"]["same_answers"]) == (local["after"], 0)
    assert [scores["endpoint"][name] for name in ("tool_arguments", "exact_match", "loss")] == [1, 0.5, None]
    assert scores["endpoint"]["tool_name"] == 0.5  # it also calls where no call is expected
    body = max(bodies, key=lambda body: len(body["messages"]))
    assert [body[key] for key in ("model", "temperature", "key")] == ["tuned", 0, "Bearer secret"]
    (sent,), result = body["messages"][-2]["tool_calls"], body["messages"][-1]
    assert (sent["id"], sent["function"]["arguments"]) == (result["tool_call_id"], '{"id": 7}')
    assert body["tools"][0]["function"]["name"] == "find"


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((401, "no"), "ENDPOINT_API_KEY"),
        ((404, "no"), "the API's address"),
        ((500, "it broke"), "it broke"),
        ((200, "<html>"), "did not answer with JSON"),
        ((200, {"choices": []}), "no chat completion"),
    ],
    ids=str,
)
def test_a_server_that_fails_halfway_leaves_nothing(reply, said, runs, tmp_path, no_pauses):
    with stand_in(lambda _, body: completion(content="") if body["max_tokens"] == 1 else reply) as address:
        flags = ["--endpoint", address, "--endpoint_model", "m", "--output_dir", tmp_path / "a/b"]
        assert said in refusal(EVALUATE, runs(), *flags)
    assert not list(tmp_path.iterdir())


def test_a_row_that_the_server_refuses_is_named_and_an_empty_account_loses_no_answer(runs, tmp_path):
    rows = [support.chat(text, f"{text}!") for text in ("late", "forbidden", "refund", "parcel")]
    flags = ["--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--batch_size", 1]
    with (service := DashScope(balance=2)).running() as address:
        assert "Top it up" in refusal(EVALUATE, runs(), *flags, "--endpoint", address, "--output_dir", tmp_path / "out")
        service.balance = 9
        scores = evaluate(runs(), tmp_path / "out", *flags, "--endpoint", address)
    assert (sorted(service.answered), scores["endpoint"]["exact_match"]) == (["late", "parcel", "refund"], 0.75)
    (caution,) = (one for one in scores["cautions"] if "gave no answer" in one)
    assert '"forbidden"' in caution and "DataInspectionFailed" in caution


def test_a_dead_server_leaves_the_earlier_evaluation_as_it_was(runs, tmp_path):
    run = copied(runs(), tmp_path)
    scores = evaluate(run, run / "evaluation")
    with stand_in(lambda *_: (200, {"data": [{"id": "a"}, {"id": "b"}]})) as address:
        assert "lists a, b. Name one" in refusal(EVALUATE, run, "--endpoint", address)
    assert "does not answer" in refusal(EVALUATE, run, "--endpoint", address)
    assert "no web address" in refusal(EVALUATE, run, "--endpoint", tmp_path.as_uri())
    assert read(run / "evaluation/scores.json") == scores


@pytest.mark.slow
def test_transformers_serve_gives_the_tuned_models_answers(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    # Only a random model would write a stray <|endoftext|> or <tool_call>, on which the server's parser fails.
    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data[list(tiny.tokenizer().added_tokens_decoder)] = 0
    model.save_pretrained(base)
    run = results.finished(base, tmp_path)
    run_script(MERGE, run, tmp_path / "merged")
    with transformers_serve(tmp_path / "merged") as address:
        scores = evaluate(run, tmp_path / "out", "--endpoint", f"{address}/v1/", "--batch_size", 2)
        rows = ["--use_cpu", "--max_new_tokens", 8, "--batch_size", 2, run / "heldout.jsonl"]
        for name, flags in (("local", []), ("served", ["--endpoint", address])):
            run_script(results.PREDICT, run, *rows, "--output", tmp_path / f"{name}.jsonl", *flags)
    local, served = (support.read_jsonl(tmp_path / f"{name}.jsonl") for name in ("local", "served"))
    assert [row["prediction"] for row in served] == [row["prediction"] for row in local]
    assert scores["deployment"]["same_answers"] == scores["answers"] >= 8
    assert "answers are the same as the tuned model" in (tmp_path / "out/report.html").read_text()


def test_logits_that_are_no_numbers_get_a_plain_message(runs, tmp_path):
    from safetensors.torch import save_file

    run = copied(runs(), tmp_path)
    save_file({name: w * torch.nan for name, w in support.adapter(run).items()}, run / "adapter_model.safetensors")
    assert "not a number" in refusal(EVALUATE, run, "--use_cpu", "--max_new_tokens", 1)
    assert "not a number" in refusal(results.CHAT, run, "--use_cpu", "--prompt", "late", "--temperature", 1)
    assert "not all numbers" in refusal(MERGE, run, tmp_path / "out")
    assert not (run / "evaluation").exists()


def test_trained_questions_are_left_out_whatever_their_system_prompt(runs, tmp_path):
    heldout = evaluate(runs(), tmp_path / "out")
    assert not any("trained on" in caution for caution in heldout["cautions"])
    rows = [{"messages": row["messages"][1:]} for row in support.conversations(24)]
    scores = evaluate(runs(), tmp_path / "out", "--data", write_jsonl(tmp_path / "copy.jsonl", rows))
    assert (scores["rows"], scores["rows_left_out"], scores["after"]) == (8, 16, heldout["after"])
    assert "may have been trained on: 16." in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("closes_reasoning", [True, False])
def test_a_qwen3_base_is_told_not_to_reason_where_the_rows_do_not(template, closes_reasoning, tmp_path, monkeypatch):
    model = tiny.save_model(tmp_path / "model", "qwen3", template)
    run, prompts = results.finished(model, tmp_path, rows=[chat("a", "b"), chat("c", "d")]), []
    if not closes_reasoning:  # as an older run, which learnt to write the empty block itself
        summary = read(run / "summary.json")
        del summary["settings"]["closes_reasoning"]
        (run / "summary.json").write_text(json.dumps(summary))
    monkeypatch.setattr(Decoder, "complete", lambda _, batch, *__, guides: prompts.extend(batch) or [Completion()])
    evaluate(run, tmp_path / "out")
    tokenizer, (messages,) = AutoTokenizer.from_pretrained(model), results.exchanges(run)
    closed = results.prompt_ids(tokenizer, messages, enable_thinking=False)
    assert tokenizer.decode(prompts[0]) == tokenizer.decode(closed)
    assert prompts[1:] == [closed if closes_reasoning else results.prompt_ids(tokenizer, messages)]
