"""`common.recipe`, and the recipes that are written with it."""

import ast
import shutil
from pathlib import Path

import pytest

from ascend_recipes.runs.options import recipe_flags
from common import recipe
from common.objectives import NextToken
from tests.helpers import support
from tests.helpers.support import RECIPE, ROOT

STAGES = ["parse_flags", "choose_device", "read_inputs", "start", "loading", "prepare_model", "train", "main"]
RECIPES = sorted(path for path in ROOT.glob("recipes/*/train.py") if "mindspore" not in path.parent.name)


def test_the_reference_is_short_and_makes_its_own_calls():
    text = (RECIPE / "train.py").read_text()
    assert len(text.splitlines()) <= 80
    assert all(f"{call}(" in text for call in ("from_pretrained", "LoraConfig", "BitsAndBytesConfig", "get_peft_model"))


@pytest.mark.parametrize("script", RECIPES, ids=lambda path: path.parent.name)
def test_every_recipe_goes_through_the_same_stages(script):
    nodes = [node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Attribute)]
    stages = sorted((node.lineno, node.attr) for node in nodes if ast.unparse(node.value) == "recipe")
    method = script.parent.name.rpartition("-")[2]
    reading = {"dpo": "read_preferences", "grpo": "read_prompts"}.get(method, "read_inputs")
    assert [name for _, name in stages if name.islower()] == [
        reading if name == "read_inputs" else name for name in STAGES
    ]


@pytest.mark.parametrize("edit", [("    model = get_peft_model(", "    # ("), ("(inputs, lora)", "(inputs)")])
def test_a_model_that_is_not_the_planned_one_is_refused(edit, model_folder, chats, tmp_path):
    (tmp_path / "train.py").write_text((RECIPE / "train.py").read_text().replace(*edit).replace("import answers", ""))
    said = support.refusal(tmp_path / "train.py", *support.recipe_flags(model_folder, chats, tmp_path / "out"))
    assert "planned for another model" in said


def test_parsed_flags_cannot_be_changed_but_can_be_copied(chats):
    flags = recipe_flags.parse(None, {}, argv=["--data", str(chats)])
    with pytest.raises(AttributeError, match=r"flags\.replace\(seed="):
        flags.seed = 1
    with pytest.raises(AttributeError, match="no flag sead"):
        flags.replace(sead=1)
    assert (flags.replace(seed=1).seed, flags.seed, flags.quantize, flags.adapter) == (1, 42, "none", None)


@pytest.mark.parametrize("script", RECIPES, ids=lambda path: path.parent.name)
def test_help_is_about_two_screens_and_says_how_to_list_the_rest(script, capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            support.run_script(script, flag)
        return capsys.readouterr().out

    short, whole = shown("--help"), shown("--help_all")
    assert len(short.splitlines()) <= 72
    assert all(flag in short for flag in ("--columns", "--plan", "--learning_rate", "--deepspeed", "--help_all"))
    assert ("--lora_routed_experts" in short) == (not script.parent.name.endswith(("full", "310p")))
    assert ("--adam_beta1" in short, "--adam_beta1" in whole, "--fsdp" in whole) == (False, True, False)


@pytest.mark.parametrize("as_written", [str, Path, lambda path: [str(path)]], ids=["text", "path", "list"])
def test_a_script_can_name_its_data_and_the_flag_takes_its_place(as_written, chats, tmp_path):
    other = support.write_jsonl(tmp_path / "other.jsonl", support.conversations(2))
    defaults = {"data": as_written(chats), "eval_data": as_written(other)}
    flags = recipe_flags.parse(None, defaults, argv=[])
    assert (flags.data, flags.eval_data) == ([str(chats)], [str(other)])
    assert recipe_flags.parse(None, defaults, argv=["--data", str(other)]).data == [str(other)]


def test_no_stage_changes_the_flags_that_the_script_holds(model_folder, chats, tmp_path):
    argv = map(str, support.recipe_flags(model_folder, chats, tmp_path / "out"))
    flags = recipe_flags.parse(None, {"max_length": "auto"}, argv=list(argv))
    inputs = recipe.read_inputs(flags, recipe.choose_device(flags), NextToken())
    assert inputs.flags is flags
    assert (flags.max_length, inputs.settings.max_length) == ("auto", 2048)


def test_a_script_may_use_other_trainers_names_and_hears_of_all_unknown_ones_at_once(chats):
    flags = recipe_flags.parse(None, {"train_file": str(chats), "warmup_ratio": 0.1}, argv=[])
    assert (flags.data, flags.warmup_steps) == ([str(chats)], 0.1)
    with pytest.raises(recipe.UserError, match=r"(?s)sets packing, .*use nothing.*sets sead, .*the closest is --seed"):
        recipe_flags.parse(None, {"sead": 1, "packing": True}, argv=[])


def test_data_that_a_script_names_may_lie_beside_it(chats, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr("sys.argv", [str(chats.with_name("train.py"))])
    assert recipe_flags.parse(None, {"data": chats.name}).data == [str(chats)]
    Path(chats.name).write_text(chats.read_text())
    assert recipe_flags.parse(None, {"data": chats.name}).data == [chats.name]


def test_another_loss_that_inherits_its_name_does_not_continue_a_run(model_folder, chats, tmp_path):
    support.train(model_folder, chats, tmp_path / "out", "--max_steps", 1)
    script = shutil.copytree(RECIPE, tmp_path / "mine") / "train.py"
    script.write_text(script.read_text().replace("NextToken())", 'type("Mine", (NextToken,), {})())'))
    said = support.refusal(script, *support.recipe_flags(model_folder, chats, tmp_path / "out", "--max_steps", 2))
    assert "of a run with another class of objective." in said
