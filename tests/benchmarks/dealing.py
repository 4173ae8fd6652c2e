"""How evenly steps of real samples are split over ranks. See docs/benchmarks.md."""

import argparse
import statistics
import time
from pathlib import Path

from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.batches.packing import pack
from ascend_recipes.data.batches.sampler import StepSampler
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import run_data
from ascend_recipes.runs.options.flags import piece_size
from common.tokenization.encoder import Tokenization
from tests.helpers.support import assign_to_ranks

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def imbalance(shares, piece):
    """The busiest rank's computed tokens, over the mean or the longest sequence, whichever is more."""
    loads = [sum(len(one.input_ids) for one in pack(share, piece)) for share in shares]
    longest = max(len(sequence) - 1 for share in shares for sequence in share)
    return max(loads) / max(statistics.mean(loads), longest), max(loads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    files = sorted(SHARED.glob("data/*.*")) or [ROOT / "data_samples/tickets_en.jsonl"]
    parser.add_argument("files", nargs="*", type=Path, default=files)
    tokenizer = SHARED / "models/tokenizer-qwen2.5"
    parser.add_argument("--model", default=str(tokenizer) if tokenizer.is_dir() else "Qwen/Qwen2.5-7B-Instruct")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--step", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    tokenizer = model_files.load_tokenizer(model_files.fetch(options.model, weights=False))

    piece = piece_size(batch_size=1, max_length=ReadOptions().max_length)
    table = ["| File | Mean | Worst | In turn: mean | Worst | Busiest rank's tokens, ours over theirs | ms a step |"]
    table.append("|---" * 7 + "|")
    for name, paths in {"All together": options.files, **{path.stem: [path] for path in options.files}}.items():
        samples = run_data.prepare(list(map(str, paths)), ReadOptions(), Tokenization(tokenizer)).train
        ours, in_turn, seconds = [], [], 0.0
        if len(samples) < options.step:
            table.append(f"| {name} | only {len(samples)} samples |")
            continue
        for seed in range(options.steps):
            step = [samples[index] for index in next(iter(StepSampler(len(samples), options.step, seed)))]
            start = time.perf_counter()
            shares = assign_to_ranks([sequence for sample in step for sequence in sample], options.ranks, True)
            seconds += time.perf_counter() - start
            turns = [[s for sample in step[rank :: options.ranks] for s in sample] for rank in range(options.ranks)]
            ours.append(imbalance(shares, piece))
            in_turn.append(imbalance(turns, piece))
        figures = [f(ratio for ratio, _ in results) for results in (ours, in_turn) for f in (statistics.mean, max)]
        figures.append(sum(load for _, load in ours) / sum(load for _, load in in_turn))
        cells = " | ".join(f"{figure:.2f}" for figure in figures)
        table.append(f"| {name} | {cells} | {seconds / options.steps * 1e3:.0f} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
