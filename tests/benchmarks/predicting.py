"""`predict.py` beside transformers' batched `generate`, on a CPU. See docs/benchmarks.md."""

import argparse
import contextlib
import io
import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.benchmarks import training
from tests.benchmarks.exporting import peak_bytes
from tests.helpers import support
from tests.helpers.results import PREDICT

ROWS, NEW_TOKENS = 64, 16


def command(model, folder, chats):
    data = support.write_jsonl(folder / "rows.jsonl", [{"messages": chat} for chat in chats])
    flags = ["--output", folder / "out.jsonl", "--overwrite", "--use_cpu", "--max_new_tokens", NEW_TOKENS]
    return [PREDICT, model, data, *flags]


def ours(model, folder, chats):
    """The seconds from the loaded model to the written file, and the answers."""
    cards, loaded = support.tool_module("ascend_recipes.models.cards"), []

    def load(*arguments, real=cards._load):
        answerer = real(*arguments)
        loaded.append(time.perf_counter())
        return answerer

    with mock.patch.object(cards, "_load", load), contextlib.redirect_stderr(io.StringIO()):
        support.run_script(*command(model, folder, chats))
    return time.perf_counter() - loaded[0], [row["prediction"] for row in support.read_jsonl(folder / "out.jsonl")]


def stock(folder, chats, batch_size):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    start, answers = time.perf_counter(), []
    for first in range(0, len(chats), batch_size):
        batch = chats[first : first + batch_size]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        answers += tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return time.perf_counter() - start, [answer.strip() for answer in answers]


def compare(title, model, folder, chats, options):
    runs = {name: [] for name in ("ours", *options.batch_sizes)}
    for _ in range(options.rounds):
        for name, rounds in runs.items():
            rounds.append(ours(model, folder, chats) if name == "ours" else stock(model, chats, name))
    best = {name: min(rounds) for name, rounds in runs.items()}
    seconds, answers = best.pop("ours")
    for size, (theirs, wanted) in best.items():
        same = sum(one == other for one, other in zip(answers, wanted, strict=True))
        print(f"| {title} | {seconds:.1f} | {size} | {theirs:.1f} | {theirs / seconds:.2f} | {same} |", flush=True)


def peak_gb(model, folder, chats):
    env = os.environ | {"OMP_NUM_THREADS": "2"}
    return peak_bytes(*command(model, folder, chats), env=env, stderr=subprocess.DEVNULL) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, default=support.SHARED / "data/gsm8k_train_1000.jsonl")
    parser.add_argument("--system_of", type=Path, default=support.SHARED / "bench/long-system-prompt.jsonl")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[8, 32], help="for generate")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no_memory", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(2)
    model, system = training.fp32_model(), support.read(options.system_of)[0][0]["messages"][0]
    asked = [record["messages"][-2] for record in support.read(options.questions)[0]]
    behind_it = [[system, question] for question in asked]
    # The template would add a system prompt of its own. Numbered ones differ from their first token on.
    apart = [[{"role": "system", "content": str(number)}, question] for number, question in enumerate(asked)]
    print("| Prompts | Ours, seconds | Batch of generate | Its seconds | Speed | Same answers |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        compare("Behind one system prompt", model, Path(name), behind_it[:ROWS], options)
        compare("No shared prefix", model, Path(name), apart[:ROWS], options)
        for rows in () if options.no_memory else (ROWS, 10 * ROWS):
            print(f"Peak memory at {rows} rows: {peak_gb(model, Path(name), behind_it[:rows]):.2f} GB", flush=True)


if __name__ == "__main__":
    main()
