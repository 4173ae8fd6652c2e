"""The mechanisms that recipes and tools share. Importing the package itself imports nothing heavy.

To understand a run, read a recipe's `train.py`, then the first two of these. `docs/code.md` tours the packages beneath.

    recipe      the stages of a run, in order
    objectives  what a run minimises
    inputs      the stages that read the data
    ds_config   DeepSpeed's configs
    preflight   imported first by a script that uses a card
    host_only   imported first by a script that needs none
    launch      torchrun, as `run.sh` starts it by way of `env.sh`
    cli         the `ascend-recipes` command
"""

from pathlib import Path

from ascend_recipes import HOME

__all__ = ["FOLDER", "HOME"]

FOLDER = Path(__file__).resolve().parent
