"""A copied and edited recipe is an ordinary script, and `--plan` makes the checks that a run would."""

import json
import shutil

import pytest

from ascend_recipes.runs.folder import agreement
from common import cli
from tests.helpers.support import RECIPE, read_jsonl, recipe_flags, refusal, run_script, train
from tests.stand_ins import clusters

TRAINER = "PackedTrainer(**ready.trainer_options)"


@pytest.fixture
def edited(tmp_path):
    """Return a fresh copy of the recipe, with each text replaced by the next."""

    def copy(*texts):
        folder = tmp_path / f"mine{len(list(tmp_path.glob('mine*')))}"
        cli.copy(RECIPE, folder)
        source = (folder / "train.py").read_text()
        for old, new in zip(texts[::2], texts[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        (folder / "train.py").write_text(source)
        return folder

    return copy


def test_an_edit_between_two_commands_is_refused_and_the_summary_has_what_was_trained(
    edited, model_folder, chats, tmp_path
):
    alpha, rate = (
        ("lora_alpha=flags.lora_alpha", "lora_alpha=128"),
        (TRAINER, f"{TRAINER}; trainer.args.learning_rate = 0.5"),
    )
    out, mine = tmp_path / "out", edited(*alpha, *rate)
    settings = train(model_folder, chats, out, "--max_steps", 1, recipe=mine)["settings"]
    assert (settings["lora_alpha"], settings["learning_rate"]) == (128, 0.5)
    result, longer = (
        (out / "adapter_model.safetensors").read_bytes(),
        recipe_flags(model_folder, chats, out, "--max_steps", 2),
    )
    own_optimizer = (
        "PackedTrainer(**ready.trainer_options, optimizer_cls_and_kwargs=(__import__('torch').optim.SGD, {}))"
    )
    for texts, said in (
        (rate, "lora_alpha"),
        (alpha, "learning_rate"),
        (
            (*alpha, *rate, "target_modules=inputs.lora_targets.layers", 'target_modules=["q_proj", "v_proj"]'),
            "lora_targets",
        ),
        (
            (*alpha, *rate, 'task_type="CAUSAL_LM"', 'task_type="CAUSAL_LM", alpha_pattern={"q_proj": 4}'),
            "alpha_pattern",
        ),
        ((*alpha, *rate, TRAINER, own_optimizer), "optimizer"),
    ):
        assert f"is of a run with another {said}." in refusal(edited(*texts) / "train.py", *longer)
    assert (out / "adapter_model.safetensors").read_bytes() == result and (out / "summary.json").exists()
    assert train(model_folder, chats, out, "--max_steps", 2, recipe=mine)["steps"] == 2


def test_a_model_that_got_another_config_than_the_plan_is_refused(edited, model_folder, chats, tmp_path):
    mine = edited("    model = get_peft_model", "    lora.r = 2\n    model = get_peft_model")
    assert "in lora_rank" in refusal(mine / "train.py", *recipe_flags(model_folder, chats, tmp_path / "out"))


def test_callbacks_are_called_beside_ours_and_the_last_step_is_logged(edited, model_folder, chats, tmp_path, capsys):
    callback = "import transformers\n\n\nclass Mine(transformers.TrainerCallback):\n"
    callback += "    def on_step_end(self, args, state, control, **_):\n        print('mine', state.global_step)\n\n\n"
    mine = edited("def main()", f"{callback}def main()", TRAINER, f"{TRAINER[:-1]}, callbacks=[Mine()])")
    train(model_folder, chats, out := tmp_path / "out", "--max_steps", 2, "--logging_steps", 20, recipe=mine)
    assert "mine 1\nmine 2\n" in capsys.readouterr().out and (out / "checkpoint-2/complete.json").exists()
    assert [line["step"] for line in read_jsonl(out / "metrics.jsonl")] == [2]


def test_the_stock_early_stopping_goes_by_the_heldout_loss(edited, model_folder, chats, tmp_path):
    callback = "__import__('transformers').EarlyStoppingCallback(1, early_stopping_threshold=99)"
    mine = edited(TRAINER, f"{TRAINER[:-1]}, callbacks=[{callback}])")
    flags = ["--max_steps", 9, "--eval_steps", 1, "--save_steps", 1]
    assert train(model_folder, chats, tmp_path / "out", *flags, recipe=mine)["steps"] <= 2


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (f"{TRAINER[:-1]}, compute_metrics=print)", "can't honour compute_metrics.*--metric_for_best_model"),
        (f"{TRAINER[:-1]}, data_collator=print)", "can't honour data_collator"),
        (f"{TRAINER}; trainer.compute_loss_func = print", "can't honour compute_loss_func.*Objective"),
        (f"{TRAINER}; trainer.args.label_smoothing_factor = 0.5", "can't honour label_smoothing_factor"),
        (f"{TRAINER}; trainer.args.neftune_noise_alpha = 5", "can't honour neftune_noise_alpha"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(edit, said, edited, model_folder, chats, tmp_path):
    with pytest.raises(SystemExit, match=said):
        train(model_folder, chats, tmp_path / "out", recipe=edited(TRAINER, edit))


def test_a_start_adapter_that_was_replaced_is_refused(model_folder, chats, tmp_path):
    start, out = tmp_path / "start", tmp_path / "out"
    train(model_folder, chats, start, "--max_steps", 2, "--save_steps", 1)
    train(model_folder, chats, out, "--max_steps", 1, "--adapter", start)
    (start / "checkpoint-1/adapter_model.safetensors").replace(start / "adapter_model.safetensors")
    again = recipe_flags(model_folder, chats, out, "--max_steps", 2, "--adapter", start)
    assert "another start adapter weights" in refusal(RECIPE / "train.py", *again)


def plan(model, rows, out, *flags):
    with pytest.raises(SystemExit) as end:
        run_script(RECIPE / "train.py", *recipe_flags(model, rows, out, "--plan", *flags))
    return end.value.code


def test_a_plan_takes_a_configs_values_over_defaults_and_refuses_what_the_run_would(
    model_folder, chats, tmp_path, capsys
):
    config = {
        "gradient_accumulation_steps": 4,
        "train_batch_size": 32,
        "accelerator": {},
        "zero_optimization": {"stage": 2},
    }
    (path := tmp_path / "ds_config.json").write_text(f"// ds_config.json\n{json.dumps(config)}")
    case = [model_folder, chats, tmp_path / "out", "--deepspeed", path, "--chip", "Ascend910B2"]
    assert plan(*case, "--cards", 8) == 0
    said = capsys.readouterr().err
    assert "--gradient_accumulation_steps 4" in said and "DeepSpeed ignores accelerator" in said
    assert "is 4, but --gradient_accumulation_steps is 8" in plan(
        *case, "--cards", 8, "--gradient_accumulation_steps", 8
    )
    assert "train_batch_size is 32" in plan(*case, "--cards", 2)


def test_a_plan_refuses_the_flags_the_folder_and_the_disk_that_the_run_would(
    model_folder, chats, tmp_path, monkeypatch
):
    case = [model_folder, chats, tmp_path / "out"]
    assert "transformers can't use these flags" in plan(*case, "--adam_beta1", 2)
    assert "no row is held out" in plan(*case, "--patience", 1, "--eval_fraction", 0)
    train(*case, "--max_steps", 1)
    assert "another learning_rate" in plan(*case, "--max_steps", 2, "--learning_rate", 1)
    assert plan(*case, "--max_steps", 2) == 0
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    assert "on the disk of" in plan(*case, "--max_steps", 2)


def refusals_of(jobs):
    return clusters.played_by_threads(len(jobs), lambda peers: agreement.require_same(peers, jobs[peers.rank]))


def test_every_rank_hears_which_rank_differs_and_in_what():
    job = {"data": "a" * 64, "learning_rate": 0.01, "系统": "好"}
    assert refusals_of([job, None, dict(reversed(job.items()))]) == [None] * 3
    (said,) = set(refusals_of([job, job, job | {"data": "b" * 64, "learning_rate": 1e-4, "beta": 1}]))
    assert said.startswith("Rank 2, on machine") and "in: data, learning_rate (0.0001, against 0.01), beta." in said
