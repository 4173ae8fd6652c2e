"""Preparing data beside `datasets.map` over `apply_chat_template`. See docs/benchmarks.md."""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def ours(path, model):
    from ascend_recipes.base.fetching import model_files
    from ascend_recipes.data.read_options import ReadOptions
    from ascend_recipes.data.samples import run_data
    from common.tokenization.encoder import Tokenization

    start = time.perf_counter()
    prepared = run_data.prepare(
        [path],
        ReadOptions(model=model),
        Tokenization(model_files.load_tokenizer(model_files.fetch(model, weights=False))),
        eval_fraction=0.05,
    )
    prepared.fingerprint()
    return time.perf_counter() - start, len(prepared.train) + len(prepared.heldout)


def peer(path, model):
    """It has as many processes as we do, and less to do: it makes no labels."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    start = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = load_dataset("json", data_files=path, split="train").map(
        lambda batch: {"input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]},
        batched=True,
        num_proc=len(os.sched_getaffinity(0)),
    )
    return time.perf_counter() - start, len(rows)


def made_new(text, number):
    words = text.split(" ")
    ending = str(number).translate(str.maketrans("0123456789", "etaoinshrd"))
    words[9::10] = [word + ending for word in words[9::10]]
    return f"{' '.join(words)} ({number})"


def write_rows(path, source, count):
    """The rows repeat, which would flatter any cache. So every message and every tenth word are made new."""
    lines = [json.loads(line)["messages"] for line in source.read_bytes().splitlines()]
    with path.open("w", encoding="utf-8") as out:
        for number, messages in zip(range(count), itertools.cycle(lines)):
            numbered = [{**message, "content": made_new(message["content"], number)} for message in messages]
            print(json.dumps({"messages": numbered}, ensure_ascii=False), file=out)


def measure(contender, path, model, cache):
    """Memory is that of all the processes together, with shared and memory-mapped pages counted once."""
    command = [sys.executable, "-m", __spec__.name, "--model", model, "--run", contender, str(path)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "HF_DATASETS_CACHE": str(cache)})
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{contender} failed.")
    return *json.loads(process.stdout.read()), peak / 1e9


def main():
    shared = SHARED.is_dir()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=str(SHARED / "models/tokenizer-qwen2.5") if shared else "Qwen/Qwen2.5-7B-Instruct"
    )
    parser.add_argument(
        "--source",
        type=Path,
        default=SHARED / "bench/short-chats.jsonl" if shared else ROOT / "data_samples/tickets_en.jsonl",
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(json.dumps({"ours": ours, "peer": peer}[options.run[0]](options.run[1], options.model)))
        return

    table = ["| Rows | | Seconds | Speed (datasets.map = 1) | Peak memory, GB |", "|---" * 5 + "|"]
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            path, results = Path(folder, "rows.jsonl"), {}
            write_rows(path, options.source, count)
            for name, contender in {"ours": "ours", "ours, second start": "ours", "datasets.map": "peer"}.items():
                results[name] = measure(contender, path, options.model, Path(folder, "cache"))
        for name, (seconds, rows, peak) in results.items():
            speed = results["datasets.map"][0] / seconds
            table.append(f"| {rows:,} | {name} | {seconds:.1f} | {speed:.2f} | {peak:.2f} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
