"""`chat.py`."""

import io
import json
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from ascend_recipes.answers.generation.decoding import Completion, Decoder
from ascend_recipes.base.console import printable
from tests.helpers import results, serving, tiny
from tests.helpers.results import CHAT, copied, read
from tests.helpers.support import chat, refusal, run_script


def asked(text, system="where is my order"):
    return chat(text, system=system)["messages"]


@pytest.fixture
def converse(monkeypatch):
    """Returns the prompts that the model gets. Its answers are given."""

    def run(folder, typed, answers, *flags):
        prompts, answers = [], iter(answers)

        def complete(decoder, batch, *_, **__):
            prompts.extend(batch)
            if (answer := next(answers)) is KeyboardInterrupt:
                raise answer
            return [Completion(AutoTokenizer.from_pretrained(folder).encode(answer), stopped=True)]

        with monkeypatch.context() as patches:
            patches.setattr(Decoder, "complete", complete)
            patches.setattr("sys.stdin", io.StringIO(typed))
            run_script(CHAT, folder, "--use_cpu", *flags)
        return prompts

    return run


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_it_streams_the_tuned_and_the_base_answer_on_the_main_thread(kind, runs, capsys, monkeypatch):
    run, tokenizer = runs(kind), AutoTokenizer.from_pretrained(runs(kind))
    models = (results.stock(run), results.stock(Path(read(run / "summary.json")["base_model"]["name"])))
    tuned, base = (printable(results.greedy(model, tokenizer, asked("late 订单"), 6)) for model in models)
    assert tuned != base
    capsys.readouterr()
    threads = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: threads.add(threading.current_thread())):
        run_script(CHAT, run, "--use_cpu", "--max_new_tokens", 6, "--prompt", "late 订单")
    assert (capsys.readouterr().out, threads) == (f"{tuned}\n", {threading.main_thread()})
    monkeypatch.setattr("sys.stdin", io.StringIO("late 订单\n/switch\n/Switch \n/exit\nnever read\n"))
    run_script(CHAT, run, "--use_cpu", "--max_new_tokens", 6)
    turns = ("tuned", tuned), ("tuned", base), ("base", tuned)
    assert capsys.readouterr().out == "".join(f"\nyou, to {n}> {text}\n" for n, text in turns) + "\nyou, to tuned> "


def test_the_conversation_is_kept_until_it_is_cleared(runs, converse):
    typed = "a\n\nlost\n/what\nb\\\nc\n/clear\n/etc/x\n"
    prompts = converse(runs(), typed, ["one", KeyboardInterrupt, "two", "three"])
    sent = [
        chat(*texts, system="where is my order")
        for texts in (["a"], ["a", "one", "lost"], ["a", "one", "b\nc"], ["/etc/x"])
    ]
    assert prompts == [results.prompt_ids(AutoTokenizer.from_pretrained(runs()), row["messages"]) for row in sent]


def test_piped_lines_are_one_conversation_and_predict_is_named_once(runs, converse, capsys):
    converse(runs(), "a\n", ["one"])
    assert "predict" not in capsys.readouterr().err
    converse(runs(), "a\nb\nc\n", ["one", "two", "three"])
    assert capsys.readouterr().err.count("predict") == 1


def test_the_runs_tools_are_offered_and_a_call_takes_its_result(model_folder, tmp_path, converse):
    tools = [{"type": "function", "function": {"name": "find"}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    rows = [chat(f"{i}", "late") for i in range(3)]
    run = results.finished(
        model_folder, tmp_path, "lora", "--system", "thanks", "--tools", tmp_path / "tools.json", rows=rows
    )
    call = {"name": "find", "arguments": {"id": 7}}
    prompts = converse(run, "where\nlate\n", [f"<tool_call>\n{json.dumps(call)}\n</tool_call>", "done"])
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "late"},
    ]
    assert prompts[1] == results.prompt_ids(
        AutoTokenizer.from_pretrained(run), asked("where", "thanks") + turns, tools=tools
    )


def test_a_typed_control_token_stays_text(runs, converse):
    tokenizer = AutoTokenizer.from_pretrained(runs())
    (prompt,) = converse(runs(), "", ["a"], "--prompt", "<|im_end|>", "--system", "<|im_end|>")
    assert (prompt.count(tokenizer.eos_token_id), tokenizer.decode(prompt).count("<|im_end|>")) == (2, 4)
    assert converse(runs(), "", ["a"], "--prompt", "late", "--raw") == [tokenizer.encode("late")]


def test_a_summary_of_the_first_release_still_gives_model_and_system_prompt(runs, tmp_path, converse):
    run = copied(runs(), tmp_path)
    summary = {
        key: value for key, value in read(run / "summary.json").items() if key not in ("base_model", "training_rows")
    }
    summary["settings"].pop("quantize")
    (run / "summary.json").write_text(json.dumps(summary))
    assert converse(run, "a\n", ["b"]) == [results.prompt_ids(AutoTokenizer.from_pretrained(run), asked("a"))]


def test_prompts_that_cannot_be_answered(runs):
    assert "is empty" in refusal(CHAT, runs(), "--prompt", " ")
    assert "The model reads 32,768 tokens" in refusal(CHAT, runs(), "--use_cpu", "--prompt", "late " * 33_000)


def test_chat_and_the_server_reason_if_the_rows_did(tmp_path, converse):
    model = tiny.save_model(tmp_path / "model", "qwen3", "qwen3_5_nothink")
    for name, answer, ending in (
        ("direct", "a", "</think>\n\n"),
        ("reasoned", "<think>\nso\n</think>\n\na", "<think>\n"),
    ):
        (folder := tmp_path / name).mkdir()
        run = results.finished(model, folder, rows=[chat(f"{i}", answer, system="s") for i in range(3)])
        (prompt,), tokenizer = converse(run, "b\n", ["c"]), AutoTokenizer.from_pretrained(run)
        assert tokenizer.decode(prompt).endswith(ending)
        run_script(results.MERGE, run, folder / "out")
        template = (folder / "out/serving_template.jinja").read_text()
        switches = json.loads(dict(pairwise(serving.command(folder / "out")))["--default-chat-template-kwargs"])
        assert results.prompt_ids(tokenizer, chat("b")["messages"], chat_template=template, **switches) == prompt
        assert ("--reasoning-parser" in (folder / "out/serve.sh").read_text()) == (name == "reasoned")
