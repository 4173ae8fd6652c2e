"""Running the product's scripts, and making data for them."""

import contextlib
import importlib
import json
import os
import random
import resource
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from ascend_recipes.base.host import free_port
from ascend_recipes.base.parser import Parser, pick
from ascend_recipes.data import reading
from ascend_recipes.data.batches.assignment import assign_groups
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import lengths, run_data
from ascend_recipes.runs.options import flags
from common.ds_config import ZeroConfigs
from common.tokenization.encoder import Tokenization

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
RECIPE = ROOT / "recipes/qwen2.5-7b-lora"
DPO = ROOT / "recipes/qwen2.5-7b-dpo"
GRPO = ROOT / "recipes/qwen2.5-1.5b-grpo"
QLORA = ROOT / "recipes/qwen3-32b-qlora-2card"
FULL = ROOT / "recipes/qwen2-7b-full"
HYBRID = ROOT / "recipes/qwen3.5-0.8b-lora"
MOE = ROOT / "recipes/deepseek-v2-lite-lora"
OLD_CHIPS = ROOT / "recipes/qwen2.5-7b-lora-310p"
MINDSPORE = ROOT / "recipes/qwen3-32b-mindspore"
ZERO_CONFIGS = ZeroConfigs(RECIPE)
WORDS = [
    "order",
    "refund",
    "parcel",
    "late",
    "where",
    "is",
    "my",
    "the",
    "thanks",
    "account",
    "订单",
    "退款",
    "café",
    "007",
]

PORTABLE = ["packing", "shared_prefixes", "chunked_loss", "fused_lora"]  # the fast paths that every device has
EXACT = ["--lora_dropout", 0, "--optim", "sgd", "--learning_rate", 0.3]  # Adam would magnify rounding in tiny gradients

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs published configs and data in ../shared")


def sentence(rng, longest=8):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))


def chat(*texts, system=None):
    """A record whose texts alternate between the user and the assistant."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def conversations(count, seed=0):
    rng = random.Random(seed)
    return [
        chat(
            f"{i} {sentence(rng)}",
            *(sentence(rng, 20) for _ in range(rng.choice([1, 1, 3]))),
            system="where is my order",
        )
        for i in range(count)
    ]


def pairs(count, seed=0):
    """In TRL's plain shape. A chosen answer always begins with thanks, which a tiny model can learn."""
    rng = random.Random(seed)
    return [
        {"prompt": f"{i} {sentence(rng)}", "chosen": f"thanks {sentence(rng, 20)}", "rejected": sentence(rng, 20) + "!"}
        for i in range(count)
    ]


def ratings(count, seed=0):
    """Two of three are good."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if i % 3 else "rejected"], "label": bool(i % 3)}
        for i, pair in enumerate(pairs(count, seed))
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


def adapter(folder):
    from safetensors.torch import load_file

    return load_file(folder / "adapter_model.safetensors")


def losses(folder):
    return [line["loss"] for line in read_jsonl(folder / "metrics.jsonl")]


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def read_options(*argv):
    """As these flags give them, with the real defaults."""
    parser = Parser()
    flags.add_kind_flags(parser)
    flags.add_reading_flags(parser)
    flags.add_model_flags(parser)
    flags.add_picture_flags(parser)
    options = pick(ReadOptions, parser.read([str(word) for word in argv]))
    return replace(options, **lengths.up_to(32_768, options.kind)) if options.max_length == "auto" else options


def prepare(tokenizer, *paths, argv=(), eval_data=None, eval_fraction=0.05):
    return run_data.prepare(
        [str(path) for path in paths], read_options(*argv), Tokenization(tokenizer), eval_data, eval_fraction
    )


def read(path, *argv):
    """A file's clean records, its rejected rows, and the notices other than the one that every file gets."""
    notices = []
    entries = list(reading.entries([path], read_options(*argv), notices.append))
    notices = [notice for notice in notices if not notice.startswith(reading.READ_AS)]
    return [json.loads(e.record) for e in entries if not e.reason], [e for e in entries if e.reason], notices


def run_script(script, *argv):
    """Run a script as `__main__`, in this process, to spare the seconds that importing torch takes."""
    with (
        mock.patch.object(sys, "argv", [str(script), *map(str, argv)]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
    ):
        runpy.run_path(str(script), run_name="__main__")


@contextlib.contextmanager
def file_size_limit(most_bytes):
    """As `ulimit -f` does. Whatever is printed meanwhile must go to `capsys`, and not to a file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def tool_module(name, folder=ROOT / "tools"):
    """A module of `tools/` or of a recipe, under the name by which the scripts there import it."""
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        return importlib.import_module(name)


def refusal(script, *argv):
    """The message that a script ends with. A traceback would be another exception, and fail the test."""
    with pytest.raises(SystemExit) as ended:
        run_script(script, *argv)
    assert str(ended.value).startswith("Error: ")
    return str(ended.value)


def recipe_flags(model, rows, output, *more):
    return ["--model", model, "--data", rows, "--output_dir", output, "--num_train_epochs", 1, "--use_cpu", *more]


def train(model, rows, output, *more, recipe=RECIPE, extras=False):
    """A run in this process, and its summary. The plot and the sample answers take longer than a tiny run itself."""
    with contextlib.ExitStack() as stack:
        if not extras:
            stack.enter_context(mock.patch("ascend_recipes.runs.folder.outputs._plot"))
            stack.enter_context(mock.patch("ascend_recipes.runs.folder.rewards.plot"))
            stack.enter_context(mock.patch.object(tool_module("answers", RECIPE), "MOST_TOKENS", 1))
        run_script(recipe / "train.py", *recipe_flags(model, rows, output, *more))
    return json.loads((output / "summary.json").read_text(encoding="utf-8"))


def launch_with_fault(fault, recipe, argv, ranks, inside=(), **env):
    """As `run.sh` does, with the recipe inside `planted.py`. `inside` are the words that come before the command."""
    program = ["-c", 'source common/env.sh && launch tests/programs/planted.py "$@"', "-", recipe / "train.py"]
    return _bash([*program, *argv], ROOT, inside, NPROC=str(ranks), PLANTED=fault, **env)


def launch(argv, cwd=None, recipe=RECIPE, **env):
    """`run.sh` as a real process, or several."""
    return _bash([recipe / "run.sh", *argv], cwd, **env)


def _bash(argv, cwd, inside=(), **env):
    env = {**os.environ, "PYTHON": sys.executable, "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", **env}
    command, env = [*inside, "bash", *map(str, argv)], {name: value for name, value in env.items() if value is not None}
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=600, check=False)


def assign_to_ranks(sequences, ranks, sharing=True):
    """Each rank's sequences, where none need stay together."""
    return assign_groups([[sequence] for sequence in sequences], ranks, sharing)


def example_under(heading):
    """The first Python example in a section of docs/code.md."""
    section = (ROOT / "docs/code.md").read_text().partition(f"\n## {heading}\n")[2]
    return section.partition("```python\n")[2].partition("```")[0]
