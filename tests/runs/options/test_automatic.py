"""The settings that choose themselves."""

import shlex
import shutil
from argparse import Namespace
from unittest import mock

import pytest

from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.preferences import PREFERENCES
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.runs.options import automatic
from ascend_recipes.runs.options.automatic import ModelFacts
from ascend_recipes.runs.watching.curves import Curves
from tests.helpers import results, support, tickets, tiny
from tests.helpers.support import FULL, QLORA, RECIPE, read_jsonl, run_script, write_jsonl

SEVEN_B = ModelFacts(3584, 7.6e9, "qwen2", "bf16")
FLAGS = dict.fromkeys(automatic.FLAGS, "auto") | {"max_steps": -1, "lr_scheduler_type": "cosine"}
FLAGS |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "dataloader_drop_last": False}
FLAGS |= {"lora_rank": 16, "lora_alpha": 32, "lora_variant": "plain", "tokens_per_step": None}
FLAGS |= {"weight_decay": 0.0, "adam_beta2": 0.999}


def chosen(model=SEVEN_B, samples=800, cards=1, kind=ANSWERS, exact=False, chats=True, **flags):
    data = mock.Mock(train=mock.MagicMock(kind=kind), has_exact_answers=exact, has_chats=chats)
    data.train.__len__.return_value = samples
    found = automatic.choose(Namespace(**FLAGS | flags), model, data, cards, {})
    return {name: one.value for name, one in found.items()}


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 4.3e-4),
        ({"model": ModelFacts(4096, 8e9, "qwen3", "bf16")}, 4e-4),
        ({"model": ModelFacts(576, 1e8, "qwen2", "fp32")}, 1e-3),
        ({"model": ModelFacts(576, 1e8, "llama", "fp32")}, 2e-3),
        ({"model": ModelFacts(2048, 1e9, "llama", "fp32")}, 8e-4),
        ({"model": ModelFacts(576, 1e8, "llama", "fp32"), "kind": PREFERENCES}, 1e-4),
        ({"model": ModelFacts(5120, 33e9, "qwen3", "bf16")}, 3e-4),
        ({"model": ModelFacts(3584, 7.6e9, "qwen2", "fp16")}, 3e-4),
        ({"model": ModelFacts(1024, 8e8, "qwen3_5_text", "bf16")}, 4e-4),
        ({"max_steps": 1200}, 2.1e-4),
        ({"samples": 1_000_000}, 1.4e-4),
        ({"lora_alpha": 64}, 2.1e-4),
        ({"lora_alpha": 4}, 8.6e-4),
        ({"lora_rank": 64}, 4.3e-4),
        ({"lora_variant": "rslora"}, 1.1e-4),
        ({"kind": PREFERENCES}, 4.3e-5),
        ({"kind": PROMPTS}, 4.3e-5),
        ({"lora_rank": None, "max_steps": 1200}, 1.1e-5),
        ({"lora_rank": None, "chats": False}, 2e-5),
    ],
)
def test_the_rate(given, rate):
    assert chosen(**given)["learning_rate"] == rate


@pytest.mark.parametrize(
    ("given", "epochs", "warm_up"),
    [
        ({"samples": 1}, 10, 0),
        ({"samples": 285, "exact": True}, 6, 10),
        ({"samples": 285}, 3, 5),
        ({"samples": 100}, 5, 3),
        ({"samples": 10_000}, 2, 125),
        ({"samples": 40_000}, 1, 250),
        ({"samples": 2_000, "exact": True, "cards": 8}, 7, 11),
    ],
)
def test_the_length_and_the_warm_up(given, epochs, warm_up):
    found = chosen(**given)
    assert (found["num_train_epochs"], found["warmup_steps"]) == (epochs, warm_up)


def test_a_typed_value_wins():
    assert chosen(learning_rate=1e-4, num_train_epochs=2, warmup_steps=0) == {}


def bare_run(model, rows, out, *flags, recipe=RECIPE):
    with mock.patch("ascend_recipes.runs.folder.outputs._plot"):
        run_script(recipe / "train.py", "--model", model, "--data", rows, "--output_dir", out, "--use_cpu", *flags)
    return results.read(out / "summary.json")


def test_a_run_says_and_records_what_it_chose_and_keeps_it_when_resumed_or_made_longer(model_folder, tmp_path, capsys):
    rows, out = write_jsonl(tmp_path / "rows.jsonl", support.conversations(16)), tmp_path / "run"
    flags = ["--gradient_accumulation_steps", 4, "--eval_fraction", 0, "--save_steps", 20]
    summary = bare_run(model_folder, rows, out, *flags)
    assert "--num_train_epochs 10: 16 samples make 4 steps an epoch" in capsys.readouterr().err
    values = {name: one["value"] for name, one in summary["automatic_settings"].items()}
    assert values == {"num_train_epochs": 10, "learning_rate": 1e-3, "warmup_steps": 2}
    assert values.items() <= summary["settings"].items()
    rates, losses = [line["learning_rate"] for line in read_jsonl(out / "metrics.jsonl")], support.losses(out)
    assert rates[:3] == [0, 5e-4, 1e-3]

    shutil.rmtree(out / "checkpoint-40")
    (out / "summary.json").unlink()
    with mock.patch.multiple(automatic, _HIGHEST_RATE=5e-4, _MOST_EPOCHS=7, _WARM_UP=0.2):  # as a later release might
        assert values.items() <= bare_run(model_folder, rows, out, *flags)["settings"].items()
        assert support.losses(out) == losses
        longer = bare_run(model_folder, rows, out, *flags, "--num_train_epochs", 11)
    assert (longer["steps"], longer["settings"]["learning_rate"], longer["settings"]["warmup_steps"]) == (44, 1e-3, 2)


def test_a_stopped_run_keeps_a_smaller_adapter_and_a_length_in_steps(tmp_path):
    model, out = tiny.save_model(tmp_path / "model", **tiny.IN_WHOLE_BLOCKS), tmp_path / "run"
    rows = write_jsonl(tmp_path / "rows.jsonl", support.conversations(24))
    earlier = ["--lora_rank", 8, "--lora_targets", "q_proj,v_proj", "--learning_rate", 1e-4, "--max_steps", 4]
    bare_run(model, rows, out, *earlier, "--eval_fraction", 0, recipe=QLORA)
    losses = support.losses(out)
    shutil.rmtree(out / "checkpoint-4")
    (out / "summary.json").unlink()
    bare_run(model, rows, out, "--eval_fraction", 0, recipe=QLORA)
    assert support.losses(out) == losses


@pytest.mark.parametrize(("rows", "flags", "is_the_best"), [(50, [], True), (49, [], False), (50, ["false"], False)])
def test_fifty_held_out_rows_choose_the_checkpoint_by_accuracy(rows, flags, is_the_best, model_folder, tmp_path):
    heldout = write_jsonl(tmp_path / "held.jsonl", [support.chat(*row[1:]) for row in tickets.rows(rows, 1)])
    accuracies = iter([0.1, 0.5, 0.9, 0.7, 0.9])
    with mock.patch("ascend_recipes.answers.judging.generated_scores.GeneratedScores.measure") as measure:
        measure.side_effect = lambda *_: {"accuracy": next(accuracies)}
        flags = ["--max_steps", 3, "--eval_data", heldout, *(["--load_best_model_at_end", *flags] if flags else [])]
        summary = bare_run(model_folder, tickets.sheet(tmp_path), tmp_path / "run", *flags)
    assert summary["settings"]["metric_for_best_model"] == "accuracy"
    assert summary["delivered_checkpoint"] == ("checkpoint-2" if is_the_best else None)
    delivered, of_a_step = (support.adapter(tmp_path / "run" / name) for name in (".", f"checkpoint-{3 - is_the_best}"))
    assert all(delivered[name].equal(of_a_step[name]) for name in delivered)
    assert (tmp_path / "run/checkpoint-3").is_dir()


@pytest.mark.parametrize(
    ("losses", "rows", "is_undertrained"),
    [
        ([4, 2.5, 2, 1.7, 1.6], 20, True),
        ([4, 1, 0.3, 0.26, 0.25], 20, False),
        ([4, 2, 1, 0.5, 0.8], 20, False),
        ([4, 2.5, 2, 1.7, 1.6], 3, False),
    ],
)
def test_undertrained_is_a_loss_that_still_falls_fast(losses, rows, is_undertrained):
    assert bool(Curves([], list(enumerate(losses)), rows, 100).recent_fall()) == is_undertrained


def test_the_command_that_an_undertrained_run_names_goes_on(model_folder, tmp_path, capsys):
    flags = ["--max_steps", 6, "--eval_fraction", 0.3, "--lr_scheduler_type", "constant", "--learning_rate", 1e-2]
    flags += ["--lora_targets", "lm_head,down_proj"]
    assert bare_run(model_folder, tickets.sheet(tmp_path), tmp_path / "my run", *flags)["undertrained"]
    bash, script, *words = shlex.split(capsys.readouterr().err.partition("To go on: `")[2].partition("`")[0])
    assert (bash, script.endswith("qwen2.5-7b-lora/run.sh"), words.count("--max_steps")) == ("bash", True, 1)
    run_script(RECIPE / "train.py", *words)
    assert results.read(tmp_path / "my run/summary.json")["steps"] == 12


@pytest.mark.parametrize(
    ("recipe", "has_chats", "ends_a_turn"), [(FULL, True, True), (FULL, False, False), (RECIPE, True, False)]
)
def test_only_full_tuning_on_chats_teaches_a_base_to_end_a_turn(recipe, has_chats, ends_a_turn, tmp_path):
    base = tiny.save_model(tmp_path / "base", stop="<|endoftext|>")
    rows = support.conversations(4) if has_chats else [{"text": f"{n} my parcel is late"} for n in range(4)]
    data, seen = write_jsonl(tmp_path / "rows.jsonl", rows), []
    with mock.patch("ascend_recipes.runs.folder.outputs.Data.write_rows", lambda self, _: seen.append(self.train[0])):
        support.train(base, data, tmp_path / "run", "--eval_fraction", 0, recipe=recipe)
    end_of_turn, end_of_text = tiny.tokenizer().convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    assert seen[0][0].labels[-1] == (end_of_turn if ends_a_turn else end_of_text)
    stops = results.read(tmp_path / "run/generation_config.json")["eos_token_id"]
    assert stops == ([end_of_turn, end_of_text] if ends_a_turn else [end_of_text])
