"""`rewards.png`, of preferences or of rollouts, and a warning if the preferred answers lose probability."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from common.base.console import say

_WINDOW = 4  # logged steps
_CLEAR_FALL = 0.1  # of the same answers' log-probability, as a share of it
_CLEAR_FALL_ACROSS_ROWS = 0.5  # where other rows are compared, which differ much by themselves
Panels = dict[str, tuple[str, ...]]  # the metrics under each title
OF_ROLLOUTS: Panels = {
    "Reward": ("reward",),
    "Tokens in an answer": ("completions/mean_length",),
    "Share of groups with no signal, and of answers that were cut off": (
        "frac_reward_zero_std",
        "completions/clipped_ratio",
    ),
}
OF_PREFERENCES: Panels = {
    "Reward": ("rewards/chosen", "rewards/rejected"),
    "Margin": ("rewards/margins", "kl"),
    "Share of pairs with a positive margin": ("rewards/accuracies",),
    "Log-probability": ("logps/chosen", "logps/rejected"),
}


def heldout(logged: dict[str, float]) -> dict[str, float]:
    """Return the held-out values of the plotted metrics that an entry of Trainer's log holds."""
    plotted = [name for panels in (OF_PREFERENCES, OF_ROLLOUTS) for names in panels.values() for name in names]
    return {name: logged[f"eval_{name}"] for name in plotted if f"eval_{name}" in logged}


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
        return [entry[name] for entry in history if math.isfinite(entry.get(name, math.nan))]

    trained, reference, held = curve("logps/chosen"), curve("ref_logps/chosen"), curve("eval_logps/chosen")
    comparisons = [(held[0], held[-1], _CLEAR_FALL)] if held else []
    if trained and reference:
        comparisons.append((fmean(reference[-_WINDOW:]), fmean(trained[-_WINDOW:]), _CLEAR_FALL))
    elif len(trained) >= 2 * _WINDOW and not held:
        comparisons.append((fmean(trained[:_WINDOW]), fmean(trained[-_WINDOW:]), _CLEAR_FALL_ACROSS_ROWS))
    return next(((start, now) for start, now, share in comparisons if now < start - share * abs(start)), None)


def plot(
    path: Path, steps: list[dict[str, float]], evaluations: list[dict[str, float]], panels: Panels = OF_PREFERENCES
) -> None:
    """Draw each metric by step: thin for the training rows, and with dots for the held-out ones."""
    panels = {title: names for title, names in panels.items() if any(n in step for n in names for step in steps)}
    if not panels:
        return
    figure = Figure(figsize=(8, 2.2 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, names) in zip(column, panels.items(), strict=True):
        for number, name in enumerate(names):
            for entries, label, style in ((steps, name, "-"), (evaluations, f"{name}, held out", "o--")):
                if points := [(entry["step"], entry[name]) for entry in entries if name in entry]:
                    axes.plot(*zip(*points, strict=True), style, color=f"C{number}", label=label, linewidth=1)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
        axes.grid(alpha=0.3)
    column[-1].set_xlabel("Step")
    column[-1].locator_params(axis="x", integer=True)
    figure.savefig(path, dpi=120)
