"""What "before" is: the base model, the adapter that the run started from, another run, or nothing.

A start that was never trained on the run's labels or JSON is told the task, since any tuned model would beat it
otherwise.
"""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_recipes.answers.judging.task import TEXT, Task
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.samples.row_files import EarlierRun
from ascend_recipes.runs.results import opening
from ascend_recipes.runs.results.finished_run import FinishedRun


@dataclass(frozen=True)
class Before:
    kind: str  # base, start, other or none
    name: str = ""
    run: FinishedRun | None = None  # whose tuned model it is, for `start` and `other`
    lost_start: str = ""  # the adapter that would have been it, if that is gone or may have changed
    is_prompted: bool = False  # whether it is told the task, and shown some training rows


def choose(run: FinishedRun, options: Namespace) -> Before:
    """Return what --against names or, without it, where the run started."""
    base = Before("base", Path(run.base).name)
    if options.against in ("base", "none"):
        return base if options.against == "base" else Before("none")
    if options.against and options.against != "prompted":
        other = opening.open_result(options.against, options, moved_base=False)
        if other.weights == run.weights:
            raise UserError("--against names the run itself. Give another run or checkpoint, prompted, base or none.")
        if run.picture_format and not other.picture_format:
            raise UserError(f"{other.name} takes no pictures. Give --against another run on pictures, or base.")
        if run.is_base_named and other.base_weights == run.base_weights:  # it has moved for both
            other = replace(other, base=run.base, is_base_named=True)
        return Before("other", other.name, other)
    if run.has_lost_its_base and not options.against:
        say(f"The run's start, {run.base}, is no longer there, so only the result is scored. --model says where it is.")
        return Before("none")
    if not (start := run.start_adapter):
        return base
    folder = Path(start["folder"]).expanduser().resolve()
    weights = model_files.sample_of_an_adapter(folder)
    if not weights or start.get("weights", weights) != weights:
        return replace(base, lost_start=str(folder))
    return Before("start", folder.name, replace(run, weights=folder))


def told_the_task(before: Before, run: FinishedRun, task: Task, against: str | None) -> Before:
    """Return `before`, prompted if --against asks for that or, by default, if it does not know the labels or keys."""
    if against == "prompted":
        if task.kind == TEXT:
            raise UserError("--against prompted is for answers that are labels or JSON. Leave it out.")
        return replace(before, is_prompted=True)
    if against or task.kind == TEXT or task.has_tools or run.kind.model_answers or run.kind.ranking_field:
        return before
    start = EarlierRun.at(str(before.run.weights) if before.run else run.base)
    if task.labels:
        knows_the_task = 2 * sum(label in start.labels for label in task.labels) > len(task.labels)
    else:
        knows_the_task = bool(start.answer_set and start.answer_set.schema)
    return replace(before, is_prompted=not knows_the_task)
