"""The `ascend-recipes` command, and the package as pip installs it outside a checkout."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from ascend_recipes.base import commands
from common import cli
from common.ds_config import ZeroConfigs
from tests.helpers import support
from tests.helpers.support import ROOT

RECIPES = sorted(path.parent.name for path in ROOT.glob("recipes/*/train.py"))


def command(*words):
    with mock.patch.object(sys, "argv", ["ascend-recipes", *map(str, words)]):
        cli.main()


def test_help_and_list_import_nothing_heavy():
    program = (
        "import sys; from common import cli; cli.main(); print(sorted({'torch', 'transformers'} & {*sys.modules}))"
    )
    said = [
        subprocess.check_output([sys.executable, "-c", program, w], cwd=ROOT, text=True) for w in ("--help", "list")
    ]
    assert all(text.endswith("[]\n") for text in said)
    assert all(f"  {tool} " in said[0] for tool in ("doctor", "preview", "evaluate", "chat", "merge", "export_onnx"))
    assert [line.split()[0] for line in said[1].splitlines()[:-1]] == RECIPES


@pytest.mark.parametrize("tool", sorted(ROOT.glob("tools/[a-z]*.py")), ids=lambda path: path.stem)
def test_a_tools_help_imports_nothing_heavy(tool):
    ended = subprocess.run([sys.executable, "-X", "importtime", tool, "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert (ended.returncode, ended.stdout[:6]) == (0, "usage:")
    assert "argparse" in imported and not imported & {"torch", "transformers", "datasets", "openpyxl"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_has_no_tie_to_the_checkouts_layout(recipe, tmp_path, capsys):
    command("copy", recipe, tmp_path)
    sample = {"dpo": "pairs_en.csv", "grpo": "stock_en.csv"}.get(recipe.rpartition("-")[2], "tickets_en.jsonl")
    assert f"--data {tmp_path}/data_samples/{sample}" in capsys.readouterr().out
    assert {path.name for path in (ROOT / "recipes" / recipe).glob("*.*")} <= {path.name for path in tmp_path.iterdir()}
    assert (tmp_path / "ds_configs/zero3.json").is_file()
    assert (tmp_path / "requirements-mindspore.txt").exists() == ("mindspore" in recipe)
    for path in tmp_path.glob("*.*"):
        assert not any(tie in path.read_text() for tie in ("sys.path.insert", "../../common", "](../")), path


@pytest.mark.parametrize("name", ["zero3", "ds_configs/zero3.json"])
def test_a_copy_reads_its_own_deepspeed_configs(name, tmp_path, monkeypatch):
    command("copy", RECIPES[0], tmp_path / "mine")
    (tmp_path / "mine/ds_configs/zero3.json").write_text('{"zero_optimization": {"stage": 1}}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["mine/train.py"])
    assert ZeroConfigs().read(name) == {"zero_optimization": {"stage": 1}}


@pytest.mark.parametrize("target", ["", "train.py", "link", "train.py/inside"])
def test_copy_never_overwrites(target, tmp_path):
    (tmp_path / "train.py").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    with pytest.raises(SystemExit, match=r"^Error: "):
        command("copy", RECIPES[0], tmp_path / target)
    assert ((tmp_path / "train.py").read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)


@pytest.mark.parametrize(
    ("words", "closest"), [(["export-onnx"], "export_onnx"), (["copy", "qwen2.5-7B-lora", "x"], "qwen2.5-7b-lora")]
)
def test_a_mistyped_name_gets_the_closest(words, closest):
    with pytest.raises(SystemExit, match=f"The closest is {closest}\\."):
        command(*words)


@pytest.mark.parametrize(
    ("module", "extra", "flag"), [("bitsandbytes", "quantize", "nf4"), ("deepspeed", "deepspeed", "zero2")]
)
def test_a_missing_extra_comes_with_its_command(module, extra, flag, model_folder, chats, tmp_path, monkeypatch):
    absent = mock.Mock(**{"util.find_spec": lambda name: name != module})
    monkeypatch.setattr(commands, "importlib", absent)
    flags = support.recipe_flags(model_folder, chats, tmp_path / "run", f"--{extra}", flag)
    said = support.refusal(support.RECIPE / "train.py", *flags)
    *pip, listed = shlex.split(said.partition(f"needs {module}. Run: ")[2])
    assert pip == [sys.executable, "-m", "pip", "install", "-r"]
    assert Path(listed).read_text().startswith(module)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_from_any_folder(source, model_folder, tmp_path):
    """The new environment borrows this one's other packages, but not its link to the checkout."""

    def run(*words, cwd=tmp_path):
        ended = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, timeout=600)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    clone, env, pip = tmp_path / "clone", tmp_path / "an env", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "output", "tests", "build", "*.egg-info"))
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", clone)
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "All"]):
            run("git", *words, cwd=clone)
    run(sys.executable, "-m", "venv", "--without-pip", env)
    run(*pip, "--python", env, "install", "--no-deps", next(tmp_path.glob("*.whl"), f"git+{clone.as_uri()}"))
    shutil.rmtree(clone)
    (next(env.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(env / "bin/python", "-c", "import common; print(common.HOME)").startswith(str(env))

    run(env / "bin/ascend-recipes", "copy", "qwen2.5-7b-lora", "my copy")
    flags = ["--data", "my copy/data_samples/faq_zh.csv", "--model", model_folder, "--max_steps", 1, "--use_cpu"]
    run("bash", "my copy/run.sh", *flags, *["--deepspeed", "zero2"] * (source == "git"))
    assert support.adapter(tmp_path / "output/my-copy")
    if source == "wheel":
        advice = run(env / "bin/python", "-c", "from ascend_recipes.base.known_errors import _KNOWN; print(_KNOWN)")
        said = advice + run(env / "bin/ascend-recipes", "evaluate", "--help")
        assert "`ascend-recipes monitor`" in said and "tools/" not in said and "make setup" not in said
        run(env / "bin/ascend-recipes", "evaluate", "output/my-copy", "--max_new_tokens", 2, "--use_cpu")
        assert (tmp_path / "output/my-copy/evaluation/report.html").is_file()
    else:
        assert json.loads(run(env / "bin/ascend-recipes", "doctor", "--json"))["ok"]
