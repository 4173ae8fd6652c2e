"""A run's rewards: `rewards.png`, a change of their code, and a warning if preferred answers lose probability."""

import math
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ascend_recipes.base import score_names
from ascend_recipes.base.console import say, some
from ascend_recipes.data.kinds.row_kind import Plots
from ascend_recipes.runs.watching.curves import points_of

EARLIER = "earlier_"  # in Trainer's log, marks held-out figures that today's code would score otherwise
_CODE, _SCORES = "reward code", "score versions"  # keys in Trainer's saved state
_CHANGED = "reward_changed"  # a key in its log
_WINDOW = 4  # logged steps
_CLEAR_FALL = 0.1  # of the same answers' log-probability, as a share of it
_CLEAR_FALL_ACROSS_ROWS = 0.5  # where other rows are compared, which differ much by themselves


def heldout(logged: dict[str, float], panels: Plots) -> dict[str, float]:
    """Return the held-out values of the plotted metrics that an entry of Trainer's log holds."""
    plotted = [name for names in panels.values() for name in names]
    return {name: logged[f"eval_{name}"] for name in plotted if f"eval_{name}" in logged}


class ChangeOfReward(TrainerCallback):
    """Sets the held-out rewards so far aside if a run is resumed with other code, so that none is compared across it.

    `versions` has each reward's: that of a named score, or a hash of the user's code, which is in `files`.
    """

    def __init__(self, versions: dict[str, int | str], files: list[Path]) -> None:
        self._versions, self._files = versions, files
        self.changed: list[str] = []  # the rewards' names

    def compare_with(self, state_file: Path) -> None:
        """Find out which rewards have changed since a checkpoint's state was saved."""
        saved = TrainerState.load_from_json(str(state_file)).stateful_callbacks.get(_CODE)
        if saved is None:  # an older checkpoint had the first version of each score, and its time tells of the files
            is_edited = any(file.stat().st_mtime > state_file.stat().st_mtime for file in self._files)
            saved = {name: 1 if is_edited or isinstance(now, int) else now for name, now in self._versions.items()}
        self.changed = [name for name, now in self._versions.items() if saved.get(name) != now]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.stateful_callbacks[_CODE] = self._versions
        if not self.changed:
            return
        what = "file" if any(isinstance(self._versions[name], str) for name in self.changed) else "rule"
        say(
            f"The {what} of the reward {some(self.changed)} has changed since step {state.global_step}. Earlier "
            "rewards are not compared with later ones, and the best checkpoint is chosen among the later ones."
        )
        _set_aside(state, {name for entry in state.log_history for name in entry if name.startswith("eval_")})
        _forget_the_best(state)
        state.log_history.append({"step": state.global_step, _CHANGED: 1})


def set_outdated_scores_aside(state: TrainerState, chosen: str) -> None:
    """Set aside the named scores that a resumed run logged by an older rule. `chosen` ranks its checkpoints."""
    saved, now = state.stateful_callbacks.get(_SCORES, {}), {n: score_names.version_of(n) for n in score_names.TITLES}
    state.stateful_callbacks[_SCORES] = now
    logged = {name for entry in state.log_history for name in score_names.generated_in(entry)}
    if outdated := sorted(name for name in logged if saved.get(name, 1) != now[name]):
        say(f"The rule for {some(outdated)} has changed since this run began, so only later steps are compared by it.")
        _set_aside(state, {f"eval_{name}" for name in outdated})
    if chosen in outdated:
        _forget_the_best(state)


def _set_aside(state: TrainerState, names: set[str]) -> None:
    for entry in state.log_history:
        for name in sorted(names & entry.keys()):
            entry[EARLIER + name] = entry.pop(name)


def _forget_the_best(state: TrainerState) -> None:
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None


def changes_in(history: list[dict[str, float]]) -> list[int]:
    """Return the steps after which the reward's code changed."""
    return [int(entry["step"]) for entry in history if _CHANGED in entry]


class CollapseWarning(TrainerCallback):
    """Says once that the preferred answers have become less likely. The loss hides that if the others fall faster."""

    def __init__(self) -> None:
        self._has_warned = False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._has_warned and (fall := fall_of_the_preferred(state.log_history)):
            self._has_warned = True
            say(
                f"Warning at step {state.global_step}: the chosen answers are losing probability. Their "
                f"log-probability has fallen from {fall[0]:.3g} to {fall[1]:.3g}, and such a model tends to ramble or "
                "to repeat itself. Raise --sft_weight or lower --learning_rate, in a new --output_dir."
            )


def fall_of_the_preferred(history: list[dict[str, float]]) -> tuple[float, float] | None:
    """Return the preferred answers' log-probability at the start and now, if it has clearly fallen."""

    def curve(name: str) -> list[float]:
        return [value for _, value in points_of(history, name)]

    trained, reference, held = curve("logps/chosen"), curve("ref_logps/chosen"), curve("eval_logps/chosen")
    comparisons = [(held[0], held[-1], _CLEAR_FALL)] if held else []
    if trained and reference:
        comparisons.append((fmean(reference[-_WINDOW:]), fmean(trained[-_WINDOW:]), _CLEAR_FALL))
    elif len(trained) >= 2 * _WINDOW and not held:
        comparisons.append((fmean(trained[:_WINDOW]), fmean(trained[-_WINDOW:]), _CLEAR_FALL_ACROSS_ROWS))
    return next(((start, now) for start, now, share in comparisons if now < start - share * abs(start)), None)


def plot(
    path: Path, steps: list[dict[str, float]], evaluations: list[dict[str, Any]], panels: Plots, changes: list[int]
) -> None:
    """Draw each metric by step: thin for the training rows, and with dots for the held-out ones.

    The lines of the training rows break after each step of `changes`.
    """
    steps = _with_gaps(steps, changes)
    panels = {title: names for title, names in panels.items() if any(n in step for n in names for step in steps)}
    if not panels:
        return
    figure = Figure(figsize=(8, 2.2 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, names) in zip(column, panels.items(), strict=True):
        for number, name in enumerate(names):
            for entries, label, style in ((steps, name, "-"), (evaluations, f"{name}, held out", "o--")):
                if points := [(entry["step"], entry[name]) for entry in entries if entry.get(name) is not None]:
                    axes.plot(*zip(*points, strict=True), style, color=f"C{number}", label=label, linewidth=1)
        for step in changes:
            axes.axvline(step + 0.5, color="grey", linestyle=":", label="the reward's code changed")
        axes.set_title(title, loc="left", fontsize="medium")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
        axes.grid(alpha=0.3)
    column[-1].set_xlabel("Step")
    column[-1].locator_params(axis="x", integer=True)
    figure.savefig(path, dpi=120)


def _with_gaps(steps: list[dict[str, float]], changes: list[int]) -> list[dict[str, float]]:
    """Return the logged steps with an entry of NaN at each change, where matplotlib lifts the pen."""
    entries = steps[:1]
    for earlier, later in pairwise(steps):
        if any(earlier["step"] <= step < later["step"] for step in changes):
            entries.append(dict.fromkeys(later, math.nan))
        entries.append(later)
    return entries
