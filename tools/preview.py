"""Show what will be trained: samples with their trained tokens marked, lengths, and what became of the rows.

python tools/preview.py faq.xlsx --model Qwen/Qwen2.5-7B-Instruct
"""

from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common.host_only  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_data(parser, "files, folders, a prepared folder or a hub id")
    parser.add_argument("--samples", type=number(int, 0), default=3, help="how many to show (%(default)s)")
    parser.add_argument("--step_size", type=number(int, 1), default=8, help="samples in a card's step (8)")
    flags.add_eval_fraction(parser)
    parser.add_argument("--json", action="store_true", help="print line, input_ids and labels for every sequence")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write a prepared folder, which --data accepts")
    flags.add_model_flags(parser)
    flags.add_kind_flags(parser)
    flags.add_reading_flags(parser)
    flags.add_picture_flags(parser)
    clients.add_flag(parser)
    options = parser.read()
    if options.kind.has_pictures and options.model == parser.get_default("model"):
        options.model = "Qwen/Qwen3-VL-4B-Instruct"  # the recipe's

    from _inspecting import previewing  # only now, so that --help and a mistyped flag don't wait for torch

    previewing.preview(options)


if __name__ == "__main__":
    console.run(main)
