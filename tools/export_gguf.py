"""Write a run's result as a GGUF file and a Modelfile, for Ollama and llama.cpp. It needs no card.

python tools/export_gguf.py output/qwen2.5-7b-lora my-gguf --dtype q8_0
"""

import _checkout  # noqa: F401  # isort: skip
import common.host_only  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.commands import missing_extra
from ascend_recipes.base.parser import Parser
from ascend_recipes.runs.options import tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_run(parser)
    tool_flags.add_output_folder(parser)
    parser.add_argument(
        "--dtype",
        choices=["auto", "f16", "f32", "q8_0"],
        type=lambda name: name.replace("fp", "f"),
        default="auto",
        help="auto is f16, or f32 if that would lose the update; q8_0 halves the file (auto)",
    )
    options = parser.read()
    if missing := missing_extra("gguf", "gguf"):
        raise console.UserError(f"The export {missing}")

    from _gguf import exporting  # only now, so that --help and a mistyped flag don't wait for torch

    exporting.export(options)


if __name__ == "__main__":
    console.run(main)
