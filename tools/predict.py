"""Answer every row of a file with a run's result, and write the rows back with their answers.

python tools/predict.py output/qwen2.5-7b-lora new.xlsx --output answered.xlsx
NPROC=8 before the command uses eight cards. After a kill, the same command goes on.
"""

from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common.preflight  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_run(parser)
    add, whole = parser.add_argument, number(int, 1)
    tool_flags.add_data(parser, "files, folders or a hub id. The rows need no answer. It may be a folder of pictures")
    add("--output", type=Path, metavar="OUT", help="a .xlsx, .csv or .jsonl file (FILE-answered.xlsx)")
    add("--overwrite", action="store_true", help="replace OUT if it exists")
    add("--max_new_tokens", type=whole, metavar="N", help="of an answer (by the trained ones, or room to reason)")
    add("--batch_size", type=whole, default=32, help="answers at once, on each card (%(default)s)")
    tool_flags.add_free_answers(parser)
    tool_flags.add_endpoint(parser, "load no model, and ask this OpenAI-style server")
    tool_flags.add_device(parser)
    flags.add_reading_flags(parser, skips_rows=False)
    flags.add_picture_flags(parser, with_size=False)
    add("--prompt", type=flags.typed_text, metavar="TEXT", help="the question for pictures that have none (the run's)")
    options = parser.read()

    from _predicting import prediction  # only now, so that --help and a mistyped flag don't wait for torch

    prediction.predict(options)


if __name__ == "__main__":
    console.run(main)
