"""Starting the run of an experiment tracker that `--report_to` names. transformers' callbacks then log to it."""

import importlib
import os

from ascend_recipes.base.console import UserError, first_line

_PREFIXES = {"swanlab": "SWANLAB", "wandb": "WANDB"}  # of their variables


def start(report_to: list[str], run_name: str | None) -> None:
    """Start them before the weights are fetched, so that a missing key shows early.

    SwanLab 0.10 also needs this: transformers' callback fails unless its run has been started.
    """
    for name in filter(_PREFIXES.get, report_to):
        prefix = _PREFIXES[name]
        options = {"project": os.environ.get(f"{prefix}_PROJECT", "huggingface"), "name": run_name}  # as transformers
        try:
            importlib.import_module(name).init(**options)
        except Exception as error:  # each has errors of its own
            raise UserError(
                f"--report_to {name} can't start: {first_line(error)}. Put your key in {prefix}_API_KEY, or set "
                f"{prefix}_MODE=offline and upload the run later."
            ) from None
