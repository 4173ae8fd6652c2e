"""What "before" is: the base model, the adapter that the run started from, another run, or nothing."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.runs.results import finished_run
from ascend_recipes.runs.results.finished_run import FinishedRun


@dataclass(frozen=True)
class Before:
    kind: str  # base, start, other or none
    name: str = ""
    run: FinishedRun | None = None  # whose tuned model it is, for `start` and `other`
    lost_start: str = ""  # the adapter that would have been it, if that is gone or may have changed


def choose(run: FinishedRun, options: Namespace) -> Before:
    """Return what --against names or, without it, where the run started."""
    base = Before("base", Path(run.base).name)
    if options.against in ("base", "none"):
        return base if options.against == "base" else Before("none")
    if options.against:
        other = finished_run.open_result(options.against, options, moved_base=False)
        if other.weights == run.weights:
            raise UserError("--against names the run itself. Give another run or checkpoint, base, or none.")
        if run.is_base_named and other.base_weights == run.base_weights:  # it has moved for both
            other = replace(other, base=run.base, is_base_named=True)
        return Before("other", other.name, other)
    if not (start := run.start_adapter):
        return base
    folder = Path(start["folder"]).expanduser().resolve()
    weights = model_files.sample_of_an_adapter(folder)
    if not weights or start.get("weights", weights) != weights:
        return replace(base, lost_start=str(folder))
    return Before("start", folder.name, replace(run, weights=folder))
