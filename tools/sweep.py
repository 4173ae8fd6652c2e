"""Try a few learning rates, drop the worse ones early, and leave the best as a finished run.

python tools/sweep.py recipes/qwen2.5-7b-lora --output_dir output/tickets --data tickets.xlsx
All other flags go to the recipe. After a kill, the same command goes on.
"""

from pathlib import Path

import _checkout  # noqa: F401  # isort: skip

from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser, number

from _choosing import sweeping


def main() -> None:
    parser = Parser(__doc__)
    parser.usage = "%(prog)s RECIPE --output_dir OUT [--rates X ...] [the recipe's flags]"
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a recipe's folder, or its name")
    add("--output_dir", type=Path, required=True, metavar="OUT", help="where the best run goes")
    add(
        "--rates", nargs="+", type=number(float, 1e-12), metavar="X", help="(the recipe's, and 1/4, 1/2 and 2 times it)"
    )
    options, recipe_flags = parser.parse_known_args()
    sweeping.sweep(options.recipe, options.output_dir.expanduser(), options.rates, recipe_flags)


if __name__ == "__main__":
    console.run(main)
