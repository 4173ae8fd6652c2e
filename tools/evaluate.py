"""Did the tuning help? Compares the model before and after, on the held-out rows or on --data.

python tools/evaluate.py output/qwen2.5-7b-lora
"""

from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common.preflight  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.data.kinds.preferences import PREFERENCES
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_run(parser)
    add, whole = parser.add_argument, number(int, 1)
    add("--data", nargs="+", action="extend", help="rows to evaluate on, in place of the held-out ones")
    add("--max_rows", type=whole, metavar="N", help="only N of the rows, the same on every run (all)")
    add("--max_length", type=number(int, 2), help="longest sequence, in tokens (for --data, all that the model reads)")
    add("--max_new_tokens", type=whole, metavar="N", help="of an answer (by the expected ones, or room to reason)")
    add("--batch_size", type=whole, default=16, help="answers at once (%(default)s)")
    add("--against", metavar="RUN|prompted|base|none", help='"before" (the start; told the task for labels or JSON)')
    add("--language", choices=["auto", "en", "zh"], default="auto", help="of the page (as the data is)")
    flags.add_reward_flags(parser, "the run's, if it learnt from one")
    tool_flags.add_endpoint(parser, "also score this OpenAI-style server")
    tool_flags.add_judge(parser)
    tool_flags.add_free_answers(parser)
    add("--output_dir", type=Path, help="(RUN/evaluation)")
    tool_flags.add_device(parser)
    flags.add_kind_flags(parser, [PREFERENCES])
    flags.add_reading_flags(parser)
    flags.add_picture_flags(parser, with_size=False)
    parser.set_defaults(max_bad_fraction=None)
    options = parser.read()

    from _evaluating import evaluation  # only now, so that --help and a mistyped flag don't wait for torch

    evaluation.evaluate(options)


if __name__ == "__main__":
    console.run(main)
