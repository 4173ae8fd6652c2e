"""Write a run's result in 8 bits for vllm-ascend, and measure what the rounding costs on the held-out rows.

python tools/export_w8a8.py output/qwen2.5-7b-lora my-model-w8a8
"""

import _checkout  # noqa: F401  # isort: skip
import common.preflight  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_run(parser)
    tool_flags.add_output_folder(parser)
    add, whole = parser.add_argument, number(int, 1)
    add("--data", nargs="+", action="extend", help="rows to measure on, in place of the held-out ones")
    add("--max_rows", type=whole, default=300, metavar="N", help="only so many of the rows (%(default)s)")
    add("--max_new_tokens", type=whole, metavar="N", help="of an answer (as in evaluate.py)")
    add("--batch_size", type=whole, default=16, help="answers at once (%(default)s)")
    tool_flags.add_free_answers(parser)
    add("--use_cpu", action="store_true", help="measure on the CPU, even if there is a card")
    flags.add_reading_flags(parser)
    # The 8-bit model is compared with the merge, whose base is never quantised.
    parser.set_defaults(quantize="none", dtype="auto", plain=False, max_length=None, max_bad_fraction=None, reward=None)
    options = parser.read()

    from _w8a8 import exporting  # only now, so that --help and a mistyped flag don't wait for torch

    exporting.export(options)


if __name__ == "__main__":
    console.run(main)
