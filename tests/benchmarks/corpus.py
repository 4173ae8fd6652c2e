"""The memory of preparing a corpus and starting to train on it, by its size. See docs/benchmarks.md."""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.preparing import ROOT, SHARED, made_new
from tests.helpers import tiny
from tests.helpers.support import FULL


def write_corpus(path, megabytes, row_characters):
    """Our manual over and over, made new each time: as one text, or as JSONL with rows of that many characters."""
    manual = "\n".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs").rglob("*.md")))
    size = row_characters or len(manual)
    with path.open("w", encoding="utf-8") as out:
        for number, start in enumerate(itertools.cycle(range(0, len(manual), size))):
            text = made_new(manual[start : start + size], number)
            print(json.dumps({"text": text}, ensure_ascii=False) if row_characters else text, file=out)
            if number % (1 + 10**5 // size) == 0 and out.tell() >= megabytes * 10**6:
                return


def save_model(folder):
    """A tiny model, so that the data's memory shows, with Qwen's real vocabulary where that is at hand."""
    real = SHARED / "models/tokenizer-qwen2.5"
    if not real.is_dir():
        return tiny.save_model(folder)
    shutil.copytree(real, folder)
    tiny.model(vocab_size=152_064, eos_token_id=151_645).save_pretrained(folder)
    return folder


def measure(corpus, model, folder):
    """Return the seconds up to the end of two steps, and the peak memory of all processes, with mapped pages."""
    flags = ["--model", model, "--data", corpus, "--output_dir", folder / "out", "--max_steps", 2, "--use_cpu"]
    flags += ["--tokens_per_step", 2048, "--micro_batch_tokens", 256, "--eval_fraction", 0.0001, "--deepspeed", "none"]
    env = {**os.environ, "HF_DATASETS_CACHE": str(folder / "cache"), "PYTHON": sys.executable}
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(["bash", FULL / "run.sh", *map(str, flags)], env=env, stdout=sys.stderr)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        sys.exit("The run failed.")
    return time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--row_characters", type=int, help="write JSONL with rows of this length, and no text file")
    options = parser.parse_args()
    table = ["| Text, MB | Seconds | Peak memory, GB | Memory (the first = 1) | Cache, MB |", "|---" * 5 + "|"]
    peaks = []
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as name:
            corpus = Path(name, "corpus.jsonl" if options.row_characters else "corpus.txt")
            write_corpus(corpus, megabytes, options.row_characters)
            seconds, peak = measure(corpus, save_model(Path(name, "model")), Path(name))
            cache = sum(path.stat().st_size for path in Path(name, "cache").rglob("*")) / 1e6
        peaks.append(peak)
        table.append(f"| {megabytes:,} | {seconds:.0f} | {peak / 1e9:.2f} | {peak / peaks[0]:.2f} | {cache:,.0f} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
