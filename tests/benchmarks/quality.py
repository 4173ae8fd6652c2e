"""What the command with no flags gives, beside other rates and ms-swift's defaults. See docs/benchmarks.md.

Each job leaves its result in .bench/quality, and one that has a result there is not run again.
"""

import argparse
import csv
import fnmatch
import functools
import json
import os
import subprocess
import sys

from tests.benchmarks import training
from tests.benchmarks.peers import adapter_scores
from tests.benchmarks.training import MODEL, ROOT

WORK = training.HOME / "quality"
SHARED = ROOT.parent / "shared"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCORES = {"banking": "accuracy", "bookings": "all_fields", "instructions": "loss"}
OTHER_RATES = {"banking": (1e-3, 4e-3), "bookings": (1e-3, 4e-3), "instructions": (3e-4, 1e-3)}
GOAL = 0.8  # on banking
FEW_ROWS = 60  # of banking's, on which the start of DPO, KTO and GRPO is trained
# Beside these, ms-swift has its own defaults. Without recomputation, it only gets the same result sooner.
SWIFT = """--model_type llama --template chatml --torch_dtype float32 --fp16 false --bf16 false --use_cpu true
    --check_model false --dataloader_num_workers 0 --gradient_checkpointing false --report_to none --add_version false
    --logging_steps 1"""
SWIFT_IN_THE_RACE = "--lora_rank 16 --gradient_accumulation_steps 8 --warmup_ratio 0.05 --save_steps 11"


def rows_of(task, part):
    """Return a task's training or test rows, as questions and answers."""
    if task != "instructions":
        with (SHARED / f"quality/{task}-{part}.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))
    tasks = json.loads((SHARED / "data/self_instruct_alpaca_en.json").read_bytes())
    short = [one for one in tasks if len(one["instruction"] + one["input"] + one["output"]) < 300]
    own = [one for number, one in enumerate(short) if (number % 3 == 0) == (part == "test")]
    return [{"question": f"{one['instruction']}\n{one['input']}".strip(), "answer": one["output"]} for one in own]


def write(name, rows):
    path = WORK / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*command):
    env = {**training.ON_A_CPU, **os.environ, "PYTHON": sys.executable, "USE_HF": "1"}
    subprocess.run([str(word) for word in command], env=env, check=True)


def train(name, data, *flags, recipe="qwen2.5-7b-lora", model=MODEL):
    """Run one of our recipes, which keeps every checkpoint, and return its folder."""
    folder = WORK / name
    if not (folder / "summary.json").exists():
        flags = ["--model", model, "--data", data, "--output_dir", folder, "--save_total_limit", 20, *flags]
        run("bash", ROOT / "recipes" / recipe / "run.sh", *flags)
    return folder


def score(weights, task):
    """Return the task's score on its test rows, as evaluate.py gives it."""
    flags = ["--max_new_tokens", 1] if SCORES[task] == "loss" else []  # which needs no answers
    data = write(f"{task}-test", rows_of(task, "test"))
    run(sys.executable, ROOT / "tools/evaluate.py", weights, "--data", data, "--against", "none", *flags)
    return json.loads((weights / "evaluation/scores.json").read_bytes())["after"][SCORES[task]]


def result_of(folder, task):
    summary = json.loads((folder / "summary.json").read_bytes())
    figures = {"rate": summary["settings"]["learning_rate"], "steps": summary["steps"]}
    return figures | {"seconds": summary["train_seconds"], SCORES[task]: score(folder, task)}


def ours(name, task, rate=None, rows=None, model=MODEL):
    flags = ["--learning_rate", rate] if rate else []
    return result_of(train(name, write(name, rows_of(task, "train")[:rows]), *flags, model=model), task)


def checkpoints_of(folder):
    return sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))


def ours_to_the_goal(name):
    """Return the first checkpoint of the command with no flags that reaches the goal, and its training time."""
    result("banking/ours")
    for checkpoint in checkpoints_of(WORK / "banking-ours"):
        if (accuracy := score(checkpoint, "banking")) >= GOAL:
            state = json.loads((checkpoint / "trainer_state.json").read_bytes())
            seconds = state["stateful_callbacks"]["Meter"]["seconds"]
            return {"steps": state["global_step"], "seconds": seconds, "accuracy": accuracy}
    return {"accuracy": None}


def train_swift(name, task, *flags):
    """Run ms-swift, and return its checkpoints."""
    training.install_peers(["ms-swift"])
    chats = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in rows_of(task, "train")
    ]
    folder, model = WORK / name, training.fp32_model()
    if not (folder / "finished").exists():
        start = [training.HOME / "ms-swift/bin/swift", "sft", "--model", model, "--dataset", write(name, chats)]
        run(*start, "--output_dir", folder, *SWIFT.split(), *flags)
        (folder / "finished").touch()
    return checkpoints_of(folder)


def swifts_figures(checkpoint):
    """Return a checkpoint's rate, its step, and the time from the start of training to the end of that step."""
    step = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
    logged = [json.loads(line) for line in (checkpoint.parent / "logging.jsonl").read_bytes().splitlines()]
    entry = next(one for one in logged if one.get("global_step/max_steps", "").startswith(f"{step}/"))
    rate = json.loads((checkpoint / "args.json").read_bytes())["learning_rate"]
    return {"rate": rate, "steps": step, "seconds": step * entry["train_speed(s/it)"]}


def swift(name, task):
    last = train_swift(name, task)[-1]
    return swifts_figures(last) | {SCORES[task]: adapter_scores.score(last, rows_of(task, "test"), SCORES[task])}


def swift_to_the_goal(name):
    """As `ours_to_the_goal`, for ms-swift with our adapter, our step, and the best rate that we have a result for."""
    result("banking/ours")
    swept = [json.loads(path.read_bytes()) for path in WORK.glob("banking-ours*.json")]
    best = max((one for one in swept if "rate" in one), key=lambda one: one["accuracy"])
    for checkpoint in train_swift(name, "banking", "--learning_rate", best["rate"], *SWIFT_IN_THE_RACE.split()):
        if (accuracy := adapter_scores.score(checkpoint, rows_of("banking", "test"), "accuracy", GOAL)) >= GOAL:
            return swifts_figures(checkpoint) | {"accuracy": accuracy}
    return {"accuracy": None}


def feedback_rows():
    """Return the rest of banking's training rows, each with the wrong label that the start finds likeliest."""
    result("feedback/start")
    answered = WORK / "feedback-answered.jsonl"
    if not answered.exists():
        asked = write("feedback-asked", rows_of("banking", "train")[FEW_ROWS:])
        run(sys.executable, ROOT / "tools/predict.py", WORK / "feedback-start", asked, "--output", answered)
    rows = [json.loads(line) for line in answered.read_bytes().splitlines()]
    return [row | {"wrong": row["runner_up" if row["prediction"] == row["answer"] else "prediction"]} for row in rows]


def from_feedback(name, method):
    """Train DPO, KTO or GRPO from the start's adapter, with no setting changed."""
    rows, flags, recipe = feedback_rows(), ["--adapter", WORK / "feedback-start"], "qwen2.5-7b-dpo"
    if method == "dpo":
        data = [{"prompt": row["question"], "chosen": row["answer"], "rejected": row["wrong"]} for row in rows]
    elif method == "kto":  # a thumb for the start's own answer
        data = [
            {"prompt": row["question"], "completion": row["prediction"], "label": row["prediction"] == row["answer"]}
            for row in rows
        ]
    else:
        data = [{"question": row["question"], "answer": row["answer"]} for row in rows]
        flags, recipe = [*flags, "--reward", "exact_match"], "qwen2.5-1.5b-grpo"
    return result_of(train(name, write(name, data), *flags, recipe=recipe), "banking")


def all_jobs():
    jobs = {}
    for task, rates in OTHER_RATES.items():
        jobs[f"{task}/ours"] = functools.partial(ours, task=task)
        jobs |= {f"{task}/ours-{rate:g}": functools.partial(ours, task=task, rate=rate) for rate in rates}
        jobs[f"{task}/ms-swift"] = functools.partial(swift, task=task)
    jobs |= {"race/ours": ours_to_the_goal, "race/ms-swift": swift_to_the_goal}
    jobs["feedback/start"] = functools.partial(ours, task="banking", rate=1e-3, rows=FEW_ROWS)
    jobs |= {f"feedback/{name}": functools.partial(from_feedback, method=name) for name in ("dpo", "kto", "grpo")}
    larger = functools.partial(ours, task="banking", rows=FEW_ROWS, model=LARGER_MODEL)
    return jobs | {"360M/ours": larger, "360M/ours-0.0008": functools.partial(larger, rate=8e-4)}


def path_of(job):
    return WORK / f"{job.replace('/', '-')}.json"


def result(job):
    path = path_of(job)
    if not path.exists():
        path.write_text(json.dumps(all_jobs()[job](path.stem)))
    return json.loads(path.read_bytes())


def print_table():
    print("\n| Job | Rate | Steps | Seconds of training | On the test rows |\n" + "|---" * 5 + "|")
    for job in (job for job in all_jobs() if path_of(job).exists()):
        found = result(job)
        name = next(name for name in SCORES.values() if name in found)
        value = "not reached" if found[name] is None else format(found[name], ".3f" if name == "loss" else ".1%")
        cells = [job, found.get("rate", ""), found.get("steps", ""), round(found.get("seconds", 0)), f"{name} {value}"]
        print(f"| {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["*"], help=f"such as 'banking/*', of: {', '.join(all_jobs())}")
    patterns = parser.parse_args().jobs
    if not (SHARED / "quality").is_dir():
        sys.exit(f"The tasks are not in {SHARED / 'quality'}. docs/benchmarks.md says what they are.")
    WORK.mkdir(parents=True, exist_ok=True)
    for pattern in patterns:
        for job in fnmatch.filter(all_jobs(), pattern):
            result(job)
    print_table()


if __name__ == "__main__":
    main()
