"""Write a run's result as a standalone model, with a script that serves it. It needs no card.

python tools/merge.py output/qwen2.5-7b-lora my-model
"""

import _checkout  # noqa: F401  # isort: skip
import common.host_only  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser
from ascend_recipes.runs.options import tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_run(parser)
    tool_flags.add_output_folder(parser)
    auto = "auto is that of the files, or one with more digits if that would lose the update (auto)"
    parser.add_argument("--dtype", choices=["auto", "bf16", "fp16", "fp32"], default="auto", help=auto)
    options = parser.read()

    from _exporting import merging  # only now, so that --help and a mistyped flag don't wait for torch

    merging.merge(options)


if __name__ == "__main__":
    console.run(main)
