"""The reference recipe, from its flags to its output folder."""

import functools
import json
import re
import shutil
from importlib import metadata

import pytest
import torch
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from ascend_recipes.runs.watching.progress import Meter
from tests.helpers import support, tiny
from tests.helpers.reference import assert_close, stock_loss, stock_sequences
from tests.helpers.support import (
    EXACT,
    RECIPE,
    SHARED,
    adapter,
    chat,
    launch,
    losses,
    needs_shared,
    read_jsonl,
    recipe_flags,
    refusal,
    train,
)


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    """Through `run.sh`, from another folder, with a space in the paths."""
    folder = tmp_path_factory.mktemp("a run")
    support.write_jsonl(folder / "my chats.jsonl", support.conversations(30))
    flags = ["--eval_fraction", 0.2, "--num_train_epochs", 2, "--learning_rate", 3e-3]
    ended = launch(recipe_flags(model_folder, "my chats.jsonl", "out", *flags), cwd=folder)
    assert ended.returncode == 0, ended.stderr
    return folder / "out", json.loads((folder / "out/summary.json").read_text()), ended.stderr


@pytest.fixture(scope="module")
def baseline(model_folder, tmp_path_factory):
    """The output folder of a run with these flags, on the rows of `chats`. Each is trained once."""

    @functools.cache
    def trained(*flags):
        folder = tmp_path_factory.mktemp("baseline")
        train(
            model_folder, support.write_jsonl(folder / "chats.jsonl", support.conversations(20)), folder / "out", *flags
        )
        return folder / "out"

    return trained


def test_says_what_it_does(run):
    for said in ("Device: CPU", "fp32", "Trainable parameters: 22,", "%)", "tokens/s", " left", "Before:", "After:"):
        assert said in run[2]
    assert "Warning" not in run[2]


def test_a_pipe_gets_lines_and_no_redraws(run):
    assert "\x1b" not in run[2]
    assert "|" not in run[2].partition("Before:")[0].replace("<|", "").replace("|>", "")
    assert re.search(r"^Training 100% 6/6, loss [\d.]+, [\d,]+ tokens/s, 00:00 left$", run[2], re.MULTILINE)
    assert run[2].count("Loading weights") == 1


def test_before_is_the_adapter_that_the_run_started_from(run, model_folder, tmp_path, capsys):
    def answers(said):
        return re.search(r"Before:\n(.*)After:\n(.*)The files are in", said, re.DOTALL).groups()

    flags = ["--adapter", run[0], "--eval_fraction", 0.2, "--max_steps", 2, "--learning_rate", 0.1]
    train(model_folder, run[0].with_name("my chats.jsonl"), tmp_path / "out", *flags, extras=True)
    (base, first), (before, after) = answers(run[2]), answers(capsys.readouterr().err)
    assert before == first
    assert len({base, first, after}) == 3


def test_the_defaults(run):
    config = json.loads((run[0] / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (16, 32, 0.05)
    assert {name.split(".")[-3] for name in adapter(run[0])} == {
        f"{p}_proj" for p in ("q", "k", "v", "o", "gate", "up", "down")
    }
    assert run[1]["settings"]["max_length"] == run[1]["settings"]["micro_batch_tokens"] == 2048


def test_the_adapter_loads_in_stock_peft_and_gives_the_reported_loss(run, model_folder):
    folder, summary, _ = run
    heldout = list(stock_sequences(read_jsonl(folder / "heldout.jsonl"), AutoTokenizer.from_pretrained(folder)))
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    assert stock_loss(model, heldout).item() == pytest.approx(summary["eval_loss_before"], rel=1e-5)
    tuned = PeftModel.from_pretrained(model, folder)
    assert stock_loss(tuned, heldout).item() == pytest.approx(summary["eval_loss_after"], rel=1e-5)
    assert summary["eval_loss_after"] < summary["eval_loss_before"]


def test_the_summary_counts_what_was_trained(run, tokenizer):
    folder, summary, _ = run
    heldout = read_jsonl(folder / "heldout.jsonl")
    trained = [row for row in support.conversations(30) if row not in heldout]
    assert (len(heldout), summary["samples"], summary["steps"]) == (6, 48, 6)
    assert summary["tokens"] == 2 * sum(
        len(tokenizer.apply_chat_template(r["messages"])["input_ids"]) - 1 for r in trained
    )
    assert summary["supervised_tokens"] == 2 * sum(s.supervised for s in stock_sequences(trained, tokenizer))
    assert summary["supervised_tokens"] < summary["computed_tokens"] < summary["tokens"]
    assert (summary["format_version"], summary["device"], summary["world_size"]) == (1, "cpu", 1)
    assert summary["peak_memory_bytes"] > 1e8
    assert summary["versions"]["torch"] == metadata.version("torch")


def test_the_logs_agree(run):
    folder = run[0]
    lines = read_jsonl(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert all(line[name] > 0 for line in lines for name in ("loss", "grad_norm", "learning_rate", "tokens_per_second"))
    events = EventAccumulator(str(next(folder.glob("runs/*")))).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(folder))
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not (folder / "rejected.jsonl").exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--plain"],
        ["--per_device_train_batch_size", 8, "--gradient_accumulation_steps", 1],
        ["--micro_batch_tokens", 90, "--recompute", 2],
        ["--gradient_checkpointing", "true", "--dataloader_num_workers", 1],
    ],
    ids=str,
)
def test_how_a_step_is_run_does_not_change_the_weights(flags, baseline, model_folder, chats, tmp_path):
    usual = baseline(*EXACT)
    train(model_folder, chats, tmp_path / "other", *EXACT, *flags)
    assert losses(tmp_path / "other") == pytest.approx(losses(usual), rel=1e-5)
    assert_close(adapter(tmp_path / "other"), adapter(usual))


@pytest.mark.slow
@pytest.mark.lowest_torch
def test_two_ranks_equal_one_process(model_folder, tmp_path):
    """Nine samples in steps of four leave a last step of one, so one rank has none."""
    rows = [chat(f"where is {length}", "late " * length) for length in (2, 3, 40, 60, 5, 9, 1, 30, 7, 4, 11, 6)]
    data = support.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = [*EXACT, "--eval_fraction", 0.25, "--micro_batch_tokens", 100, "--num_train_epochs", 2]
    one = train(model_folder, data, tmp_path / "one", *flags, "--gradient_accumulation_steps", 4)
    ended = launch(
        recipe_flags(model_folder, data, tmp_path / "two", *flags, "--gradient_accumulation_steps", 2), NPROC="2"
    )
    assert ended.returncode == 0, ended.stderr
    two = json.loads((tmp_path / "two/summary.json").read_text())
    assert (two["world_size"], two["samples"], two["tokens"]) == (2, 18, one["tokens"])
    assert two["eval_loss_after"] == pytest.approx(one["eval_loss_after"], rel=1e-5)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert_close(adapter(tmp_path / "two"), adapter(tmp_path / "one"))


def interrupt_after(step, monkeypatch, *argv):
    stock = Meter.on_step_end

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step > step:
            raise KeyboardInterrupt
        stock(self, args, state, control, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Meter, "on_step_end", on_step_end)
        train(*argv)


@pytest.mark.parametrize("stop", [3, 5, 7])  # checkpoints at 2, 4 and 6; an epoch is three steps
def test_the_same_command_resumes_to_the_same_weights(stop, baseline, model_folder, chats, tmp_path, monkeypatch):
    flags = ["--num_train_epochs", 3, "--save_steps", 2, "--lora_dropout", 0.3, "--learning_rate", 1e-2]
    unbroken = baseline(*flags)
    whole = json.loads((unbroken / "summary.json").read_text())
    interrupt_after(stop, monkeypatch, model_folder, chats, tmp_path / "broken", *flags)
    half_written = tmp_path / f"broken/checkpoint-{stop + 1}"
    half_written.mkdir()
    kept = shutil.copytree(tmp_path / f"broken/checkpoint-{stop - 1}", tmp_path / "broken/checkpoint-best")
    resumed = train(model_folder, chats, tmp_path / "broken", *flags)
    assert_close(adapter(tmp_path / "broken"), adapter(unbroken), tolerance=0)
    assert losses(tmp_path / "broken") == losses(unbroken)
    assert all(resumed[key] == whole[key] for key in ("samples", "tokens", "evaluations", "eval_loss_before"))
    for folder in (half_written, kept):
        assert list(folder.parent.glob(f"set-aside-{folder.name}-*"))


def test_a_run_killed_after_its_last_checkpoint_is_finished_without_another_step(model_folder, chats, tmp_path):
    whole = train(model_folder, chats, tmp_path / "out", "--max_steps", 2)
    weights = adapter(tmp_path / "out")
    (tmp_path / "out/summary.json").unlink()
    assert train(model_folder, chats, tmp_path / "out", "--max_steps", 2)["samples"] == whole["samples"]
    assert_close(adapter(tmp_path / "out"), weights, tolerance=0)


def test_another_run_is_not_resumed_and_a_finished_run_is_kept(run, model_folder, chats, tmp_path, monkeypatch):
    interrupt_after(1, monkeypatch, model_folder, chats, tmp_path / "out")
    again = [RECIPE / "train.py", *recipe_flags(model_folder, chats, tmp_path / "out")]
    assert "another learning_rate, bf16" in refusal(*again, "--learning_rate", 1e-5, "--bf16")
    assert "finished run" in refusal(
        *again, "--resume_from_checkpoint", tmp_path / "out/checkpoint-1", "--output_dir", run[0]
    )
    support.write_jsonl(chats, support.conversations(20, seed=1))
    assert "another data" in refusal(*again)
    before = (run[0] / "heldout.jsonl").read_bytes()
    assert "finished run" in refusal(RECIPE / "train.py", *recipe_flags(model_folder, chats, run[0]))
    assert (run[0] / "heldout.jsonl").read_bytes() == before


def test_the_best_checkpoint_is_delivered_and_reported(model_folder, chats, tmp_path):
    flags = [
        "--load_best_model_at_end",
        "--save_strategy",
        "best",
        "--learning_rate",
        0.1,
        "--lr_scheduler_type",
        "constant",
        "--max_steps",
        8,
    ]
    summary = train(model_folder, chats, tmp_path / "out", *flags)
    during = [evaluation["loss"] for evaluation in summary["evaluations"][1:-1]]
    assert min(during) < during[-1]
    assert summary["eval_loss_after"] == pytest.approx(min(during))


def test_without_heldout_rows_logging_or_tensorboard(model_folder, chats, tmp_path):
    flags = ["--eval_fraction", 0, "--report_to", "none", "--logging_strategy", "no", "--save_strategy", "no"]
    summary = train(model_folder, chats, tmp_path / "out", *flags)
    assert (summary["samples"], summary["eval_loss_before"], summary["eval_loss_after"]) == (20, None, None)
    assert not [*(tmp_path / "out").glob("runs"), *(tmp_path / "out").glob("checkpoint-*")]


def test_bf16_keeps_the_adapter_in_fp32(model_folder, chats, tmp_path):
    exact, rounded = (train(model_folder, chats, tmp_path / str(len(f)), *f) for f in ([], ["--bf16"]))
    assert rounded["dtype"] == "bf16"
    assert rounded["eval_loss_after"] == pytest.approx(exact["eval_loss_after"], rel=0.01)
    assert {tensor.dtype for tensor in adapter(tmp_path / "1").values()} == {torch.float32}


def test_a_loss_that_is_not_a_number_stops_the_run(chats, model_folder, tmp_path):
    broken = AutoModelForCausalLM.from_pretrained(shutil.copytree(model_folder, tmp_path / "model"))
    broken.model.norm.weight.data[0] = torch.nan
    broken.save_pretrained(tmp_path / "model")
    message = refusal(
        RECIPE / "train.py", *recipe_flags(tmp_path / "model", chats, tmp_path / "out", "--eval_fraction", 0)
    )
    assert all(words in message for words in ("not a number in steps 1 to 3", "from the start"))
    assert losses(tmp_path / "out") == [None] * 3
    assert not list((tmp_path / "out").rglob("*.safetensors"))


def test_a_base_model_learns_to_stop_and_its_saved_config_stops_there(tmp_path, capsys):
    """In a base model, the head can't tell the end of a turn from the vocabulary's spare rows."""
    folder = tiny.save_model(tmp_path / "base", template="qwen2_5_base", stop="<|endoftext|>", initializer_range=0.5)
    tokenizer, base = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    base.lm_head.weight.data[[tokenizer.convert_tokens_to_ids("<|im_end|>"), *range(len(tokenizer), 512)]] = 0.01
    base.save_pretrained(folder)
    rows = [chat(f"where is my {word}", "late") for word in support.WORDS[:8]]
    flags = ["--eval_fraction", 0, "--max_steps", 60, "--learning_rate", 1e-2, "--save_strategy", "no"]
    train(folder, support.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", *flags)
    assert "end with its own <|endoftext|>" in capsys.readouterr().err

    tuned = PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload()
    prompt = tokenizer.apply_chat_template(rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    written = tuned.generate(**prompt, max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
    assert tokenizer.decode(written.sequences[0, prompt["input_ids"].shape[1] :]) == "late<|endoftext|>"
    assert written.logits[-1].softmax(-1).max() > 0.9
    saved = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert written.sequences[0, -1].item() in saved["eos_token_id"]


def test_system_and_tools_are_saved_with_the_run_and_bad_rows_listed(model_folder, tmp_path):
    data = support.write_jsonl(tmp_path / "rows.jsonl", [chat(f"q{i}", "a" * bool(i)) for i in range(21)])
    (tmp_path / "tools.json").write_text('[{"name": "track"}]')
    flags = ["--system", "Be brief.", "--tools", tmp_path / "tools.json", "--max_steps", 1]
    settings = train(model_folder, data, tmp_path / "out", *flags)["settings"]
    (heldout,) = read_jsonl(tmp_path / "out/heldout.jsonl")
    assert settings["system"] == heldout["messages"][0]["content"] == "Be brief."
    assert settings["tools"] == heldout["tools"] == [{"type": "function", "function": {"name": "track"}}]
    (rejected,) = read_jsonl(tmp_path / "out/rejected.jsonl")
    assert (rejected["file"], rejected["line"], rejected["reason"]) == (str(data), 1, "the answer is empty")


@pytest.fixture(scope="module")
def shrunk_qwen(tmp_path_factory):
    return tiny.save_shrunk(tmp_path_factory.mktemp("qwen"), "Qwen2.5-7B-Instruct", "tokenizer-qwen2.5")


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("data", sorted(SHARED.glob("data/*.*")), ids=lambda path: path.name)
def test_real_data_previews_and_trains_as_it_is(data, shrunk_qwen, tmp_path, capsys):
    support.run_script(support.ROOT / "tools/preview.py", data, "--model", shrunk_qwen)
    assert "[[" in capsys.readouterr().out.partition("\n--- ")[2]
    flags = ["--max_steps", 1, "--gradient_accumulation_steps", 2, "--eval_fraction", 0.01, "--learning_rate", 1e-3]
    summary = train(shrunk_qwen, data, tmp_path / "out", *flags)
    assert summary["supervised_tokens"] > 0
    assert summary["eval_loss_after"] != summary["eval_loss_before"]
