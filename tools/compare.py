"""List runs side by side, with the settings in which they differ, their scores and their time.

python tools/compare.py output/*
"""

from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common.preflight  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the output folders of finished runs")
    options = parser.read()

    from _choosing import run_table  # only now, so that --help and a mistyped flag don't wait for transformers

    run_table.show(options.runs)


if __name__ == "__main__":
    console.run(main)
