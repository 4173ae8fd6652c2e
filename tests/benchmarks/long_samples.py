"""How a real CPU run's resident memory grows with a sample's length. See docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig

from tests.benchmarks import training
from tests.helpers import support


def peak_bytes(model, tokens, piece):
    with tempfile.TemporaryDirectory() as folder:
        rows = support.write_jsonl(Path(folder, "rows.jsonl"), [{"text": " late" * (tokens - 2)}])
        flags = ["--max_length", tokens, "--micro_batch_tokens", piece, "--yarn_factor", 2, "--max_steps", 1]
        flags += ["--eval_fraction", 0, "--save_strategy", "no", "--recompute", "none", "--lora_dropout", 0]
        argv = map(str, support.recipe_flags(model, rows, Path(folder, "out"), *flags))
        # With a low threshold, glibc gives freed tensors back, so the resident size is what is alive.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17), "PYTHON": sys.executable}
        subprocess.run(["bash", support.RECIPE / "run.sh", *argv], env=env, check=True, capture_output=True)
        summary = json.loads(Path(folder, "out/summary.json").read_text())
    print(f"| {summary['tokens']:,} | {summary['peak_memory_bytes'] / 1e9:.2f} | {summary['train_seconds']:.0f} |")
    return summary["peak_memory_bytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs=2, default=[2048, 16384])
    parser.add_argument("--micro_batch_tokens", type=int, default=512)
    options = parser.parse_args()
    model = training.fp32_model()
    print("| Tokens | Peak memory, GB | Seconds |\n|---|---|---|")
    short, long = (peak_bytes(model, tokens, options.micro_batch_tokens) for tokens in options.lengths)
    config = AutoConfig.from_pretrained(model)
    stored = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * (4 + 4)
    growth = (long - short) / (options.lengths[1] - options.lengths[0])
    print(
        f"\nA further token takes {growth / 1e3:.0f} kB. Its keys, values and their gradients are {stored / 1e3:.0f}."
    )


if __name__ == "__main__":
    main()
