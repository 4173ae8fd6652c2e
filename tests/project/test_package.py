"""The `ascend-recipes` command, and the package as pip installs it outside a checkout."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from unittest import mock

import pytest

from ascend_recipes.base import commands
from ascend_recipes.runs.options import stock_flags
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
def test_copy_changes_no_script(recipe, tmp_path, capsys):
    command("copy", recipe, tmp_path)
    sample = {"dpo": "pairs_en.csv", "grpo": "stock_en.csv"}.get(recipe.rpartition("-")[2], "tickets_en.jsonl")
    sample = "receipts_en.xlsx" if "-vl-" in recipe else sample
    assert f"--data {tmp_path}/data_samples/{sample}" in capsys.readouterr().out
    for script in (ROOT / "recipes" / recipe).glob("*.[ps][yh]"):
        assert (tmp_path / script.name).read_bytes() == script.read_bytes()
    assert (tmp_path / "ds_configs/zero3.json").is_file()
    assert (tmp_path / "requirements-mindspore.txt").exists() == ("mindspore" in recipe)
    assert "](../" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copys_runs_never_go_where_the_originals_do(recipe, tmp_path):
    folders = [ROOT / "recipes" / recipe, tmp_path / "recipes" / recipe, tmp_path / "我的 配方"]
    outputs = [stock_flags.default_output_dir(folder / "train.py") for folder in folders]
    assert outputs == [f"output/{recipe}", f"output/{recipe}-copy", "output/我的 配方"]
    assert not re.search(r"""output_dir"?[=:]""", (folders[0] / "train.py").read_text())


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose two environments lack the package, and only say what they were asked to run."""
    folder = tmp_path / "a checkout"
    shutil.copytree(ROOT / "common", folder / "common", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copyfile(ROOT / "Makefile", folder / "Makefile")
    for venv in (".venv", ".venv-mindspore"):
        support.script(folder / venv / "bin/python", f'[ "$1" = -c ] || printf "%s\\n" {venv} "$PYTHONPATH" "$@"')
    return folder


def in_a_bare_shell(*words, cwd, **env):
    env = {"PATH": "/usr/bin:/bin", "NPROC": "1", **env}
    return subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("place", "cwd"), [("a checkout/a/b/我的 配方", "."), ("我的 配方", "a checkout")])
def test_a_copied_folder_finds_the_checkout(recipe, place, cwd, checkout, tmp_path):
    copy = shutil.copytree(ROOT / "recipes" / recipe, tmp_path / place)
    ended = in_a_bare_shell("bash", copy / "run.sh", "a b", cwd=tmp_path / cwd)
    venv = ".venv-mindspore" if "mindspore" in recipe else ".venv"
    assert ended.stdout.splitlines() == [venv, str(checkout), str(copy / "train.py"), "a b"], ended.stderr


def test_a_copied_folder_that_finds_no_package_gets_a_remedy_that_works(tmp_path):
    copy = shutil.copytree(support.RECIPE, tmp_path / "mine")
    (copy / "train.py").write_text("import common; print(common.HOME)")
    support.script(tmp_path / "bin/python3", "exit 1")
    lost = in_a_bare_shell("bash", "mine/run.sh", cwd=tmp_path, PATH=f"{tmp_path}/bin:/usr/bin:/bin")
    assert (lost.returncode, "PYTHON=CHECKOUT/.venv/bin/python bash mine/run.sh" in lost.stderr) == (1, True)
    assert in_a_bare_shell("bash", "mine/run.sh", cwd=tmp_path, PYTHON=sys.executable).stdout == f"{ROOT}\n"


def test_a_folder_that_anyone_can_write_to_is_never_taken_for_a_checkout(checkout, tmp_path):
    copy = shutil.copytree(support.RECIPE, checkout / "mine")
    checkout.chmod(0o1777)
    assert "lacks Ascend Recipes" in in_a_bare_shell("bash", copy / "run.sh", cwd=tmp_path, PYTHON="false").stderr


@pytest.mark.parametrize(("recipe", "venv"), [("qwen2.5-7b-lora", ".venv"), ("qwen3-32b-mindspore", ".venv-mindspore")])
def test_make_trains_a_copied_folder(recipe, venv, checkout, tmp_path):
    copy = shutil.copytree(ROOT / "recipes" / recipe, tmp_path / "it's 我的")
    make = ["make", "--silent", "train", "--assume-old=.venv/ready"]
    said = in_a_bare_shell(*make, f"RECIPE={copy}", "DATA=a b.csv", "OUT=c d", "ARGS=--seed 1", cwd=checkout).stdout
    flags = ["--data", "a b.csv", "--output_dir", "c d", "--seed", "1"]
    assert said.splitlines() == [venv, str(checkout), str(copy / "train.py"), *flags]
    assert "launch.py" in in_a_bare_shell(*make, f"RECIPE={copy}", "NPROC=2", cwd=checkout).stdout
    assert "make train RECIPE=mine" in in_a_bare_shell(*make, cwd=checkout).stderr
    assert "Error: typo has no run.sh" in in_a_bare_shell(*make, "RECIPE=typo", cwd=checkout).stderr


@pytest.mark.parametrize("name", ["zero3", "ds_configs/zero3.json"])
def test_a_copy_reads_its_own_deepspeed_configs(name, tmp_path, monkeypatch):
    command("copy", RECIPES[0], tmp_path / "mine")
    (tmp_path / "mine/ds_configs/zero3.json").write_text('{"zero_optimization": {"stage": 1}}')
    monkeypatch.chdir(tmp_path)
    assert ZeroConfigs(tmp_path / "mine").read(name) == {"zero_optimization": {"stage": 1}}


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
    *pip, package = shlex.split(said.partition(f"needs {module}. Run: ")[2])
    assert pip == [sys.executable, "-m", "pip", "install"]
    assert re.fullmatch(rf"{module}>=[\d.]+,<[\d.]+", package)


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
    run(
        *pip,
        "--python",
        env,
        "install",
        "--no-deps",
        "--no-compile",
        next(tmp_path.glob("*.whl"), f"git+{clone.as_uri()}"),
    )
    shutil.rmtree(clone)
    (next(env.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(env / "bin/python", "-c", "import common; print(common.HOME)").startswith(str(env))

    site = next(env.glob("lib/*/site-packages"))
    for package in ("common", "ascend_recipes"):
        modules = [path.relative_to(ROOT) for path in (ROOT / package).rglob("*.py")]
        assert [path for path in modules if not (site / path).is_file()] == []

    run(env / "bin/ascend-recipes", "copy", "qwen2.5-7b-lora", "我的 copy")
    flags = ["--data", "我的 copy/data_samples/faq_zh.csv", "--model", model_folder, "--max_steps", 1, "--use_cpu"]
    if source == "wheel":
        run("bash", "我的 copy/run.sh", *flags)
        advice = run(env / "bin/python", "-c", "from ascend_recipes.base.known_errors import _KNOWN; print(_KNOWN)")
        said = advice + run(env / "bin/ascend-recipes", "evaluate", "--help")
        assert "`ascend-recipes monitor`" in said and "tools/" not in said and "make setup" not in said
        run(env / "bin/ascend-recipes", "evaluate", "output/我的 copy", "--max_new_tokens", 2, "--use_cpu")
        assert (tmp_path / "output/我的 copy/evaluation/report.html").is_file()
    else:
        run("bash", "我的 copy/run.sh", *flags, "--deepspeed", "zero2")
        assert json.loads(run(env / "bin/ascend-recipes", "doctor", "--json"))["ok"]
    assert support.adapter(tmp_path / "output/我的 copy")
