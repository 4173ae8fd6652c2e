"""Every operator that the recipes and tools send to the simulated NPU, with its types and shapes and who calls it.

It runs each on a tiny model, and fails if one fails or sends an operator that nobody has read. See docs/code.md.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import logging

from ascend_recipes.base.host import free_port
from tests.helpers import ascend, pictures, support, tiny
from tests.helpers.support import ROOT

A2, OLD_CHIP = "Ascend910B2", "Ascend310P3"
FEW_STEPS = ["--max_steps", 2, "--eval_fraction", 0.2]
FEW_TOKENS = ["--max_new_tokens", 4]
REWARD = "def even(completion_ids, **_):\n    return [sum(ids) % 2 for ids in completion_ids]\n"


@dataclass
class Job:
    script: Path
    flags: list[Any]
    chip: str = A2
    cards: int = 1
    needs: str = ""  # the job whose run it reads


def all_jobs(folder: Path) -> dict[str, Job]:
    """Return the jobs by name, each after the one that it needs. Their flags change little but sizes."""
    qwen2 = tiny.end_answers_often(tiny.save_model(folder / "qwen2"))
    qwen3 = tiny.end_answers_often(tiny.save_model(folder / "qwen3", "qwen3", "qwen3", **tiny.IN_WHOLE_BLOCKS))
    hybrid = tiny.save_published(folder / "hybrid", "Qwen3.5-0.8B")
    experts = tiny.save_published(folder / "experts", "DeepSeek-V2-Lite")
    chats = support.write_jsonl(folder / "chats.jsonl", support.conversations(15))
    pairs = support.write_jsonl(folder / "pairs.jsonl", support.pairs(15))
    ratings = support.write_jsonl(folder / "ratings.jsonl", support.ratings(15))
    prompts = support.write_jsonl(folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in support.pairs(5)])
    scans = support.write_jsonl(folder / "scans.jsonl", pictures.task_rows(folder, 15))
    (folder / "reward.py").write_text(REWARD)
    jobs = {}

    def train(name: str, recipe: Path, model: Path, data: Path, *flags: Any, **machine: Any) -> None:
        given = ["--model", model, "--data", data, "--output_dir", folder / name, *FEW_STEPS, *flags]
        jobs[name] = Job(recipe / "train.py", given, **machine)

    def use(tool: str, run: str, *flags: Any) -> None:
        name = f"{tool}-{run}-plain" if "--plain" in flags else f"{tool}-{run}"
        jobs[name] = Job(ROOT / f"tools/{tool}.py", [folder / run, *flags], jobs[run].chip, needs=run)

    train("lora", support.RECIPE, qwen2, chats)
    train("lora-plain", support.RECIPE, qwen2, chats, "--plain")
    train("lora-two-cards", support.RECIPE, qwen2, chats, cards=2)
    train("dpo", support.DPO, qwen2, pairs)
    for method in ("simpo", "orpo"):
        train(method, support.DPO, qwen2, pairs, "--method", method)
    train("kto", support.DPO, qwen2, ratings)
    train("grpo", support.GRPO, qwen2, prompts, "--reward", f"{folder}/reward.py:even", *FEW_TOKENS)
    train("qlora", support.QLORA, qwen3, chats, cards=2)
    train("full", support.FULL, qwen2, chats, cards=2)
    train("full-zero3", support.FULL, qwen2, chats, "--deepspeed", "zero3", cards=2)  # what a real size may need
    train("qwen3.5", support.HYBRID, hybrid, chats)
    train("deepseek", support.MOE, experts, chats, cards=2)
    for family in pictures.FAMILIES:
        train(family, pictures.RECIPE, pictures.save_model(folder / f"tiny-{family}", family), scans)
        use("evaluate", family, *FEW_TOKENS)
    train("310p", support.OLD_CHIPS, qwen2, chats, chip=OLD_CHIP)
    train("310p-plain", support.OLD_CHIPS, qwen2, chats, "--plain", chip=OLD_CHIP)
    for run in ("lora", "qlora", "qwen3.5", "deepseek", "310p"):
        use("predict", run, prompts, "--output", folder / f"{run}.jsonl", *FEW_TOKENS)
        use("evaluate", run, *FEW_TOKENS)
        use("chat", run, "--prompt", "where is my order", *FEW_TOKENS)
    for run in ("lora", "310p"):
        use("predict", run, prompts, "--output", folder / f"{run}-plain.jsonl", *FEW_TOKENS, "--plain")
    use("evaluate", "dpo", *FEW_TOKENS)
    for tool in ("merge", "export_onnx", "export_gguf"):
        use(tool, "lora", folder / tool)
    teacher = ["--questions", prompts, "--model", qwen2, "--output", folder / "made.jsonl", "--max_new_tokens", 40]
    jobs["make_pairs"] = Job(ROOT / "tools/make_pairs.py", teacher)
    jobs["doctor"] = Job(ROOT / "tools/doctor.py", ["--full"], cards=2)
    jobs["doctor-310p"] = Job(ROOT / "tools/doctor.py", ["--full"], OLD_CHIP)
    return jobs


def run(job: Job, cann: str, folder: Path) -> bool:
    """Run a job as `make` would, and return whether it finished. `folder` gets its recording, ledger and output."""
    (folder / "calls").mkdir(parents=True)
    env = ascend.machine(folder, cann, sourced=True, chip=job.chip, cards=job.cards, record=folder / "calls")
    env |= ascend.warm_simulator() | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"NPROC": str(job.cards if job.script.name == "train.py" else 1), "HF_DATASETS_CACHE": str(folder / "cache")}
    command = ["bash", "-c", 'source common/env.sh && launch "$@"', "-", *map(str, (job.script, *job.flags))]
    with (folder / "output.txt").open("w") as output:
        ended = subprocess.run(command, cwd=ROOT, env=os.environ | env, stdout=output, stderr=output, check=False)
    return ended.returncode == 0


def _lines(folder: Path, pattern: str) -> list[dict[str, Any]]:
    return [line for path in sorted(folder.glob(pattern)) for line in support.read_jsonl(path)]


def _tensors(call: dict[str, Any]) -> list[dict[str, Any]]:
    values = [item for value in call["arguments"].values() for item in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, dict)]


def _short(caller: str) -> str:
    return caller.rpartition("site-packages/")[2].removeprefix(f"{ROOT}/")


def _row(operator: str, calls: list[dict[str, Any]]) -> str:
    tensors = [tensor for call in calls for tensor in _tensors(call)]
    dtypes = {tensor["dtype"] for tensor in tensors} | {call["arguments"].get("dtype") for call in calls} - {None}
    layouts = {tensor["layout"] if all(tensor["shape"]) else "empty" for tensor in tensors} - {"contiguous"}
    axes = {str(len(tensor["shape"])) for tensor in tensors}
    largest = max((tensor["shape"] for tensor in tensors), key=math.prod, default="")
    callers = {_short(call["caller"]).partition("/")[0] for call in calls}
    chips = {call["chip"].removeprefix("Ascend") for call in calls}
    cells = [", ".join(sorted(words)) for words in (dtypes, axes, layouts, chips, callers)]
    return f"| `{operator}` | {' | '.join(cells)} | {largest} |"


def summary(folder: Path) -> tuple[str, list[str]]:
    """Return the tables of what the jobs in this folder sent, and each unread operator with its caller."""
    calls = _lines(folder, "*/calls/*.jsonl")
    by_operator = defaultdict(list)
    for call in calls:
        by_operator[call["operator"]].append(call)
    lines = ["| Operator | Types | Axes | Layouts | Chips | Called by | Largest tensor |", "|---" * 7 + "|"]
    lines += [_row(operator, by_operator[operator]) for operator in sorted(by_operator)]
    ledger = _lines(folder, "*/ledger/*.jsonl")
    fused = {line["what"].partition("(")[0] for line in ledger if line["kind"] == "fused"}
    lines += ["", f"Fused operators: {', '.join(sorted(fused))}", "", "| On the AI CPU | Called by |", "|---|---|"]
    slow = {(line["what"], _short(line["caller"])) for line in ledger if line["kind"] == "ai cpu"}
    lines += [f"| `{operator}` | {caller} |" for operator, caller in sorted(slow)]
    unread = {f"{call['operator']}, from {_short(call['caller'])}" for call in calls if call["unread"]}
    return "\n".join(lines), sorted(unread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="such as lora or predict-310p; by default, all")
    parser.add_argument("--cann", choices=list(ascend.CANN_PAIRS), default=ascend.OLDEST_CANN)
    flags = parser.parse_args()
    logging.disable_progress_bar()
    kept, failed = ROOT / "output/npu-operators", []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = all_jobs(Path(scratch))
        if unknown := set(flags.jobs) - set(jobs):
            parser.error(f"there is no job {', '.join(sorted(unknown))}. Choose from: {', '.join(jobs)}")
        wanted = {*flags.jobs, *(jobs[name].needs for name in flags.jobs)} or set(jobs)
        shutil.rmtree(kept, ignore_errors=True)
        for name in filter(wanted.__contains__, jobs):
            print(f"Running {name}", file=sys.stderr)
            if not run(jobs[name], flags.cann, kept / name):
                failed.append(f"{name} failed: see {kept / name / 'output.txt'}")
    tables, unread = summary(kept)
    print(f"{tables}\n\nEach call's shapes are in {kept}/JOB/calls.")
    problems = failed + [f"Nobody has read {call}. See docs/code.md." for call in unread]
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
