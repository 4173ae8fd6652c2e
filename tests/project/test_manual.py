"""The manual's commands: their scripts, targets and flags exist, and those of the guides really run."""

import collections
import contextlib
import functools
import io
import json
import os
import re
import subprocess

import openpyxl
import pytest

from ascend_recipes.answers.judging import reward_functions
from ascend_recipes.base import known_errors
from tests.data.files import pdfs
from tests.helpers import results, support, tickets, tiny, warm
from tests.helpers.support import MINDSPORE, RECIPE, ROOT
from tests.stand_ins import chat_servers

PATTERNS = ("README*.md", "docs/**/*.md", "recipes/*/*.md", ".github/*/*.md")
PAGES = sorted(str(path.relative_to(ROOT)) for pattern in PATTERNS for path in ROOT.glob(pattern))
TARGETS = dict(re.findall(r"(?m)^([\w.-]+):.*\n((?:\t.*\n)*)", (ROOT / "Makefile").read_text()))


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", text_of(page))


def block_commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", text_of(page), re.DOTALL)
    return [line.partition(" #")[0].strip() for block in blocks for line in block.replace("\\\n", " ").splitlines()]


def commands(page):
    """Those in blocks, and those in sentences and tables."""
    return block_commands(page) + re.findall(r"`([^`\n]+)`", prose_of(page))


def script_of(command, folder):
    """The script of ours that a command runs, if any. A target that does not exist raises."""
    if target := re.match(r"(?:\w+=\S+ )*make ([a-z0-9.-]+)", command):
        command = TARGETS["doctor" if target[1] == "report" else target[1]]
        if module := re.search(r"-m (tests(?:\.\w+)+)", command):
            return ROOT / f"{module[1].replace('.', '/')}.py"
    if copied := re.search(r"ascend-recipes copy (\S+)", command):
        return ROOT / "recipes" / copied[1] / "train.py"
    if tool := re.search(r"tools/([a-z]\w+)\.py|ascend-recipes (?!list)(\w+)", command):
        return ROOT / f"tools/{tool[1] or tool[2]}.py"
    if copy := re.search(r"bash (dpo|grpo)/run\.sh", command):
        return next(ROOT.glob(f"recipes/*-{copy[1]}/train.py"))
    if run := re.search(r"bash (recipes/\S+/)?\S*run\.sh", command):
        return (ROOT / run[1] if run[1] else folder if (folder / "run.sh").exists() else RECIPE) / "train.py"
    return None


@functools.cache
def flags_of(script):
    if script.parent == MINDSPORE:  # which this environment can't import
        return {f"--{name}" for name in (MINDSPORE / "options.py").read_text().split('"""')[3].split()}
    if script.is_relative_to(ROOT / "tests"):
        return set(re.findall(r'add_argument\(\s*"(--\w+)', script.read_text()))
    with contextlib.redirect_stdout(io.StringIO()) as said, pytest.raises(SystemExit):
        support.run_script(script, "--help_all" if script.name == "train.py" else "--help")
    passed_on = flags_of(RECIPE / "train.py") if script.name == "sweep.py" else set()
    return set(re.findall(r"--\w+", said.getvalue())) | passed_on


@pytest.mark.parametrize("page", PAGES)
def test_scripts_targets_and_flags_exist(page):
    for command in commands(page):
        if script := script_of(command, (ROOT / page).parent):
            assert script.is_file(), command
            assert set(re.findall(r"--\w+", command)) <= flags_of(script), command


def test_that_check_finds_each_kind_of_command():
    found = {script_of(command, ROOT) for command in commands("docs/guide.md")}
    assert {support.GRPO / "train.py", ROOT / "tools/make_pairs.py", ROOT / "tools/export_gguf.py"} <= found
    assert script_of("NPROC=2 bash run.sh --beta 1", support.DPO) == support.DPO / "train.py"
    with pytest.raises(KeyError):
        script_of("make everything", ROOT)


@pytest.mark.parametrize("page", PAGES)
def test_links_their_headings_and_named_source_files_exist(page):
    for link, anchor in re.findall(r'(?:\]\(|src=")([^)"#:]*)(?:#([^)]+))?[)"]', text_of(page)):
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", text_of(target / "README.md" if target.is_dir() else target))
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], link
    named = set(
        re.findall(r"`((?:common|ascend_recipes|tests|tools|scripts|recipes|data_samples)/[\w./-]+)", text_of(page))
    )
    assert [name for name in named - {"ascend_recipes/bundled", "tools/NAME.py"} if not (ROOT / name).exists()] == []


def repeated_headings(text):
    """At any level, since a link can reach only the first of them."""
    counts = collections.Counter(re.findall(r"(?m)^#+ (.*)", text))
    return [heading for heading, count in counts.items() if count > 1]


def misshapen_rows(text):
    """The rows of tables that have more or fewer cells than their header. A viewer hides the further ones."""
    found = []
    for table in re.findall(r"(?m)(?:^ *\|.*\n?)+", text):
        rows = table.splitlines()
        bars = [row.replace("\\|", "").count("|") for row in rows]
        found += [row for row, count in zip(rows, bars, strict=True) if count != bars[0]]
    return found


@pytest.mark.parametrize("page", PAGES)
def test_no_heading_stands_twice_and_each_row_fits_its_table(page):
    assert (repeated_headings(prose_of(page)), misshapen_rows(prose_of(page))) == ([], [])


def test_those_checks_find_a_broken_merge():
    text = "## DPO\n\n| a | b |\n|---|---|\n| 1 \\| 2 | 3 |\n| 1 | 2 | 3 |\n\n### DPO\n\n| c |\n|---|\n"
    assert (repeated_headings(text), misshapen_rows(text)) == (["DPO"], ["| 1 | 2 | 3 |"])


@pytest.mark.parametrize(("page", "heading"), [("README.md", "## Speed"), ("README.zh-CN.md", "## 速度")])
def test_the_readmes_speeds_are_those_of_the_benchmarks(page, heading):
    against_peers = text_of("docs/benchmarks.md").partition("## Predicting")[0]
    on_a_gpu = text_of("docs/benchmarks.md").partition("## On a GPU")[2].partition("\n## ")[0]
    against_peers += on_a_gpu.partition("| Long system prompt")[2]
    measured = [f"{float(ratio):.1f}" for ratio in re.findall(r"\*\*(\d+\.\d+)\*\*", against_peers)]
    section = text_of(page).partition(heading)[2].partition("\n## ")[0]
    assert re.findall(r"(?<!Qwen)\d+\.\d+", section) == measured != []


def test_both_languages_list_the_same_errors_and_the_doctor_knows_each():
    english, chinese = (text_of(page) for page in ("docs/troubleshooting.md", "docs/zh/910b.md"))
    tables = english.partition("## The doctor")[0], chinese.partition("## 常见报错")[2]
    errors, in_chinese = (re.findall(r"(?m)^\| `(.+?)` \|", table) for table in tables)
    assert len(errors) > 10 and errors == in_chinese
    assert [error for error in errors if not known_errors.explain(error)] == []


def test_the_manuals_reward_function_and_its_scores():
    names, page = {}, text_of("docs/rewards.md")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    answers = [[{"role": "assistant", "content": text}] for text in ("Order 17 has left.", "It has left.")]
    assert names["names_the_order"](completions=answers, order_id=[17, 17], prompts=None) == [1, 0]
    assert [name for name in reward_functions.SCORES if f"`{name}`" not in page] == []


def teacher(path, body):
    if path.endswith("/models"):
        return 200, {"data": [{"id": "teacher"}]}
    pair = {"quote": "Depots keep parcels", "question": "How long do depots keep parcels?", "answer": "14 days"}
    return chat_servers.completion(content=json.dumps({"pairs": [pair]}))


def write_a_users_files(folder, names, headers):
    handbook, labelled, rated, new = (folder / name for name in names.split())
    question, label, *of_ratings = headers.split()
    pdfs.pdf(handbook, pdfs.drawn("Depots keep parcels for 14 days, and then send them back.", 50, 100))
    rows = [row[1:] for row in tickets.rows(20)]
    tickets.write_workbook(labelled, sheet=[[question, label], *rows])
    ratings = [[*row, "👍👎"[number % 2]] for number, row in enumerate(tickets.rows(6, seed=1))]
    tickets.write_workbook(rated, sheet=[of_ratings, *(row[1:] for row in ratings)])
    tickets.write_workbook(new, sheet=[[question], *([row[1]] for row in tickets.rows(3, seed=2))])


GUIDES = {
    "docs/guide.md": ("handbook.pdf tickets.xlsx thumbs.xlsx new.xlsx", "Message Topic question answer thumbs"),
    "docs/zh/guide.md": ("员工手册.pdf 工单.xlsx 评价.xlsx 新工单.xlsx", "客户留言 分类 问题 回答 评价"),
}


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_a_guides_commands_run_as_they_are_written(page, laptop_programs, tmp_path):
    """A folder comes before a hub, so a tiny model takes the default's place. Only the teacher's address is changed."""
    model = tmp_path / "Qwen/Qwen2.5-7B-Instruct"
    tiny.save_model(model, max_position_embeddings=1024)
    tiny.end_answers_often(model)
    write_a_users_files(tmp_path, *GUIDES[page])
    for name in ("Makefile", "common", "ascend_recipes", "tools", "recipes"):
        (tmp_path / name).symlink_to(ROOT / name)
    support.script(tmp_path / ".venv/bin/python", f'exec {warm.variables()["PYTHON"]} "$@"')
    with chat_servers.stand_in(teacher) as address, chat_servers.ollama(laptop_programs, tmp_path) as ollama:
        env = os.environ | warm.variables() | {"MAKEFLAGS": "READY=", "OLLAMA_HOST": ollama, "HOME": str(tmp_path)}
        env["PATH"] = f"{laptop_programs / 'ollama/bin'}:{env['PATH']}"
        for command in (one for one in block_commands(page) if one.startswith(("make", "ollama"))):
            words = ["bash", "-c", command.replace("127.0.0.1:8000", address)]
            ended = subprocess.run(words, cwd=tmp_path, env=env, input="", capture_output=True, text=True, timeout=300)
            assert ended.returncode == 0, f"{command}\n{ended.stderr}"
            if command.startswith("make"):
                assert re.search(r"(?m)(^To .*`|bash \S*serve\.sh|^ollama run)", ended.stdout + ended.stderr), command

    pairs, labelled = (tmp_path / name for name in re.findall(r"OUT=(\S+\.xlsx)", text_of(page)))
    assert list(openpyxl.load_workbook(pairs).active.values)[1][1] == "14 days"
    header, *rows = openpyxl.load_workbook(labelled).active.values
    assert header[1:3] == ("prediction", "confidence") and len(rows) == 3
    scores = results.read(tmp_path / "output/reward/evaluation/scores.json")
    assert (scores["against"], scores["rows"]) == ({"kind": "other", "name": "thumbs"}, 3)
    assert (tmp_path / "tickets-model/serve.sh").exists()
