"""Other trainers' flag names: exact twins are accepted, and the rest are listed together with what to use."""

import re
import shlex

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.runs.options import foreign_flags, recipe_flags
from tests.helpers.support import ROOT

LORA = {"lora_rank": 16, "lora_targets": "all-linear", "quantize": "none"}


@pytest.fixture
def parse(chats):
    def parsed(line, defaults=LORA):
        return recipe_flags.parse(None, defaults, argv=shlex.split(line.replace("FILE", str(chats))))

    return parsed


def refusal(parse, *arguments):
    with pytest.raises(UserError) as error:
        parse(*arguments)
    return str(error.value)


def test_twins_give_the_flags_that_our_names_give(parse):
    theirs = "--data_path FILE --model_name_or_path=a=b --cutoff-len 99 --lora_r 4 --target_modules q_proj v_proj"
    ours = "--data FILE --model a=b --max_length 99 --lora_rank 4 --lora_targets q_proj,v_proj"
    theirs += " --warmup_ratio 0.1 --evaluation_strategy epoch --val_size 0.2 --default_system lora_r"
    ours += " --warmup_steps 0.1 --eval_strategy epoch --eval_fraction 0.2 --system lora_r"
    assert vars(parse(theirs)) == vars(parse(ours))


def test_a_warm_up_over_the_whole_run_is_never_taken_for_one_step(parse):
    assert "--warmup_ratio" in refusal(parse, "--data FILE --warmup_ratio 1")
    assert "warmup_ratio must be" in refusal(foreign_flags.with_our_names, {"warmup_ratio": 1.0})


@pytest.mark.parametrize("data", ["--data FILE", ""])
def test_unknown_flags_are_listed_together_even_when_the_data_is_missing(data, parse):
    said = refusal(parse, f"{data} --dataset x --template=qwen --load_in_4bit --learning_rte 1 --pref_beta 1 --zzz -1")
    assert said.splitlines() == [
        "Unknown flags:",
        "  --dataset; use --data, with the file itself",
        "  --template; use nothing: the model's own chat template is used",
        "  --load_in_4bit; use --quantize nf4",
        "  --learning_rte; the closest is --learning_rate",
        "  --pref_beta; we call it --beta, but this recipe lacks it",
        "  --zzz",
        "--help lists the flags.",
    ]


def test_a_stray_word_is_named(parse):
    assert "No flag takes two" in refusal(parse, "--data FILE --system one two")


def test_unsupported_stock_flags_are_listed_together(parse):
    said = refusal(parse, "--data FILE --fsdp full_shard --push_to_hub")
    assert [line.split()[0] for line in said.splitlines()] == ["--fsdp", "--push_to_hub"]


def test_a_scripts_defaults_may_use_a_twin_but_not_beside_our_name():
    assert foreign_flags.with_our_names({"warmup_ratio": 0.1, "seed": 1}) == {"warmup_steps": 0.1, "seed": 1}
    assert "sets lora_rank and lora_r," in refusal(foreign_flags.with_our_names, {"lora_rank": 16, "lora_r": 8})


def test_the_manual_names_every_twin():
    manual = set(re.findall(r"\w+", (ROOT / "docs/coming-from.md").read_text(encoding="utf-8")))
    assert foreign_flags.TWINS.keys() - manual == set()
