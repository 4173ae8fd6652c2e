"""Checking a DeepSpeed config, and choosing one. `test_ranks.py` runs them."""

import json
import pickle
import re

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.runs.options.recipe_flags import parse
from common import ds_config
from tests.helpers.support import ZERO_CONFIGS

STAGE_2 = {"zero_optimization": {"stage": 2}}


@pytest.fixture
def completed(chats, tmp_path):
    def complete(config, precision="bf16", encoding="utf-8", typed=""):
        if not isinstance(config, str):
            (tmp_path / "ds.json").write_text(json.dumps(config, indent=2), encoding=encoding)
        argv = ["--data", chats, "--deepspeed", config if isinstance(config, str) else tmp_path / "ds.json"]
        argv += typed.split()
        parsed = parse(None, {"gradient_accumulation_steps": 8}, argv=list(map(str, argv)))
        return ds_config.complete_config(parsed.deepspeed, ZERO_CONFIGS.read(parsed.deepspeed), vars(parsed), precision)

    return complete


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["zero2", "zero2_offload.json", "ds_configs/zero3.json", "zero3_offload"])
def test_ours_are_found_from_anywhere_and_need_no_remark(name, precision, completed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = completed(name, precision=precision)
    assert [kind for kind in ("bf16", "fp16") if config[kind]["enabled"]] == [precision] * (precision != "fp32")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_that_deepspeed_would_ignore_are_named(encoding, completed, capsys):
    config = {
        "accelerator": {"type": "npu"},
        "gradient_cliping": 1,
        "steps_per_print": 5,
        "wall_clock_breakdown": False,
    }
    completed(config | {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, encoding=encoding)
    assert "ignores accelerator, gradient_cliping, offload_param (it needs stage 3)." in capsys.readouterr().err


def test_a_config_holds_no_class_of_ours_since_deepspeed_pickles_it(completed):
    config = completed({"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}, "gradient_clipping": 1.0})
    assert not re.search(b"common|ascend_recipes", pickle.dumps(config))


@pytest.mark.parametrize(("text", "said"), [('{"a": 1, "a": 2}', "appears twice"), ('{"a": 1,}', "line 1 column 9")])
def test_broken_json_is_refused_with_its_cause(text, said, completed, tmp_path):
    (tmp_path / "broken.json").write_text(text)
    with pytest.raises(UserError, match=said):
        completed(str(tmp_path / "broken.json"))


def test_a_config_from_a_tutorial_gets_our_optimizer_and_whole_weights(completed, capsys):
    config = completed(
        {
            "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999]}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
            "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
            "gradient_accumulation_steps": 8,
            "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": False},
        }
    )
    assert not config.keys() & {"optimizer", "scheduler"}
    assert config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]
    said = capsys.readouterr().err
    assert all(words in said for words in ("optimizer and scheduler give way", "on_model_save is switched on"))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (STAGE_2 | {"gradient_accumulation_steps": 4}, "is 4, but --gradient_accumulation_steps is 8"),
        (STAGE_2 | {"train_batch_size": 16}, "train_batch_size is 16"),
        (STAGE_2 | {"train_micro_batch_size_per_gpu": 2}, "--per_device_train_batch_size is 8"),
        (STAGE_2 | {"gradient_clipping": 5}, "--max_grad_norm is 1.0"),
        (STAGE_2 | {"fp16": {"enabled": True}}, "--dtype bf16"),
        (STAGE_2 | {"optimizer": {"type": "AdamW", "params": {"lr": 1}}}, "--learning_rate"),
        (STAGE_2 | {"optimizer": {"type": "Lamb"}}, "--optim"),
        (STAGE_2 | {"bf16": True}, "bf16"),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "overlap_com"),
        ({"zero_optimisation": {"stage": 2}}, "no zero_optimization.stage"),
        ([1], "no zero_optimization.stage"),
        ("zero4", "one of zero2, zero2_offload"),
        ("elsewhere/zero2.json", "No such file"),
    ],
    ids=str,
)
def test_what_is_refused(config, said, completed):
    typed = "--gradient_accumulation_steps 8 --per_device_train_batch_size 8 --max_grad_norm 1 --learning_rate 0.1"
    with pytest.raises(UserError, match=said):
        completed(config, typed=typed)
