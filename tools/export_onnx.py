"""Export a model to ONNX with a key-value cache, check it in onnxruntime, and write the atc command for a chip.

python tools/export_onnx.py output/qwen2.5-7b-lora my-onnx --chip Ascend310P3
"""

import _checkout  # noqa: F401  # isort: skip
import common.host_only  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import tool_flags


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", metavar="MODEL", help="a run's output folder, a merged model, or any model's folder or id")
    tool_flags.add_output_folder(parser)
    add("--model", help="where a run's base model is now, if it has moved")
    clients.add_flag(parser)
    add("--chip", metavar="NAME", help="the chip that will run it (the run's, or else Ascend910B2)")
    add("--max_length", type=number(int, 2), default=2048, help="of prompt and answer, for atc (%(default)s)")
    add("--dtype", choices=["fp32", "fp16"], default="fp32", help="fp16 halves the file and the memory (%(default)s)")
    options = parser.read()

    from _exporting import onnx_export  # only now, so that --help and a mistyped flag don't wait for torch

    onnx_export.export(options)


if __name__ == "__main__":
    console.run(main)
