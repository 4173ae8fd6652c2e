"""What each technique of the fast path contributes, and whether a token costs the same at ten times the rows."""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch

from ascend_recipes.fast import layers
from tests.benchmarks import training
from tests.helpers import support


def stock_layers(model):
    def select(_, args, kwargs, hidden):
        return hidden.index_select(1, kwargs["layout"].read) if "layout" in kwargs else hidden

    model.model.layers[-1].register_forward_hook(select, with_kwargs=True)


def whole_last_layer(layer, is_last, layout, *inputs, run=layers._layer):
    hidden = run(layer, False, layout, *inputs)
    return hidden.index_select(1, layout.read) if is_last else hidden


# In the order in which they are added, each with what switches it off.
TECHNIQUES = {
    "Chunked loss": ("ascend_recipes.fast.fast_path.FAMILIES", {}),
    "Packing": ("ascend_recipes.fast.fast_path._obstacle_to_packing", lambda *_: "it is being measured"),
    "Shared prefixes": ("ascend_recipes.data.batches.packing.shared_length", lambda *_: 0),
    "Fused LoRA": ("ascend_recipes.fast.lora.fuse", lambda _: False),
    "Lean norm, rotary and SwiGLU; one input for several projections": (
        "ascend_recipes.fast.layers.use_lean_layers",
        stock_layers,
    ),
    "The last layer's second half only at trained positions": ("ascend_recipes.fast.layers._layer", whole_last_layer),
    "oneDNN's products": ("ascend_recipes.fast.products._HAS_ONEDNN", False),
}


def summary(model, data, switched_off=(), *more):
    flags = f"{training.OURS} {training.EVERYONE} {training.ONE_AT_A_TIME} --bf16 false".split()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for patch in switched_off:
            stack.enter_context(mock.patch(*patch))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        return support.train(model, data.resolve(), Path(folder, "out"), *flags, *more)


def ladder(model, data, rounds, steps):
    patches = list(TECHNIQUES.values())
    rungs = [patches[count:] for count in range(len(patches) + 1)]
    times = [[summary(model, data, off, "--max_steps", steps)["train_seconds"] for off in rungs] for _ in range(rounds)]
    best = [min(seconds) for seconds in zip(*times, strict=True)]
    print(
        f"\n{data.stem}\n\n| Added | Seconds | Share of the time saved |\n|---|---|---|\n| Nothing | {best[0]:.1f} | |"
    )
    for name, before, after in zip(TECHNIQUES, best, best[1:], strict=False):
        print(f"| {name} | {after:.1f} | {(before - after) / (best[0] - best[-1]):.0%} |", flush=True)


def ten_times(model, data):
    """Copies get a number, or they would be shared whole."""
    rows = support.read_jsonl(data)
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            more = [json.loads(json.dumps(row)) for row in rows * copies]
            for number, row in enumerate(more):
                question = next(message for message in row["messages"] if message["role"] == "user")
                question["content"] = f"{number // len(rows)}. {question['content']}"
            run = summary(model, support.write_jsonl(Path(folder, "rows.jsonl"), more))
            print(f"{data.stem}, {len(more)} rows: {1000 / run['tokens_per_second']:.2f} ms a token", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(2)
    model = training.fp32_model()
    for data in options.workloads:
        ladder(model, data, options.rounds, options.steps)
    print()
    ten_times(model, options.workloads[-1])


if __name__ == "__main__":
    main()
