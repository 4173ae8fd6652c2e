"""What a run's losses show: that it has diverged, has overfitted, is undertrained or has made the model worse."""

import math
from dataclasses import dataclass, replace
from statistics import fmean, median

from ascend_recipes.base.console import count
from ascend_recipes.data.samples.samples import Samples

_FEWEST_ROWS = 6  # held out, for any verdict on them; evaluation asks for as many
_FEWEST_STEPS_TO_OVERFIT = 10
_LEAST_RISE = 0.02  # as a share of the loss, however many rows there are
# A rule of thumb for how far a change of the loss differs, in nats, from row to row and from token to token.
_SPREAD_OF_ROWS, _SPREAD_OF_TOKENS = 0.25, 1.0
_DIVERGED_TIMES, _DIVERGED_NATS = 1.5, 2.0  # a training loss that has risen by both has diverged
# A held-out loss still falls fast if it has lost both this share and so many nats in the run's second half.
_FAST_FALL_SHARE, _FAST_FALL_NATS = 0.05, 0.1


def points_of(history: list[dict[str, float]], name: str) -> list[tuple[int, float]]:
    """Return each step and value of one figure in Trainer's log. A value that is not a number is left out."""
    return [(int(entry["step"]), entry[name]) for entry in history if math.isfinite(entry.get(name, math.nan))]


@dataclass(frozen=True)
class Curves:
    """A run's losses, each as (step, loss) in the order of logging, and how much was held out."""

    training: list[tuple[int, float]]
    heldout: list[tuple[int, float]]  # the last is of the delivered weights, which may be an earlier step's
    heldout_rows: int
    heldout_tokens: int  # those that count toward the loss

    @classmethod
    def of(cls, history: list[dict[str, float]], heldout: Samples) -> "Curves":
        """Read Trainer's log, and measure what was held out."""
        rows = len(heldout.rows()) if heldout else 0
        tokens = sum(sequence.supervised for sample in heldout for sequence in sample)
        return cls([], [], rows, tokens).with_history(history)

    def with_history(self, history: list[dict[str, float]]) -> "Curves":
        """Return the curves of this log."""
        return replace(self, training=points_of(history, "loss"), heldout=points_of(history, "eval_loss"))

    def divergence(self) -> tuple[float, float] | None:
        """Return the training loss before and after, if each of the last few steps is far above an earlier level."""
        losses = [loss for _, loss in self.training]
        window = min(max(len(losses) // 4, 2), 5)
        earlier, last = losses[:-window], losses[-window:]
        if not earlier:
            return None
        # The first loss counts by itself, since one bad update can spoil all that follow.
        levels = [median(earlier[start : start + window]) for start in range(len(earlier) - window + 1)]
        before = min([earlier[0], *levels])
        has_diverged = min(last) > max(_DIVERGED_TIMES * before, before + _DIVERGED_NATS)
        return (before, fmean(last)) if has_diverged else None

    def is_worse(self) -> bool:
        """Whether the held-out loss of the result is clearly above that of the start."""
        return bool(self.heldout) and self._is_clear_rise(self.heldout[0][1], self.heldout[-1][1])

    def has_overfitted(self) -> bool:
        """Whether the held-out loss fell and then clearly rose, while the training loss did not rise."""
        if not self.heldout or self.divergence():
            return False
        last_step, last = max(self.heldout, key=lambda point: point[0])  # the first of that step is of its own weights
        best_step, lowest = self._lowest()
        if last_step < _FEWEST_STEPS_TO_OVERFIT or best_step == 0:
            return False
        before = [loss for step, loss in self.training if step <= best_step]
        after = [loss for step, loss in self.training if step > best_step]
        if before and after and fmean(after) > fmean(before):
            return False
        return self._is_clear_rise(lowest, last)

    def recent_fall(self) -> tuple[float, float] | None:
        """Return the held-out loss at half of the run and at its end, if it was still falling fast.

        The last steps alone would never show it, since the rate has decayed by then.
        """
        if self.heldout_rows < _FEWEST_ROWS or not self.heldout or self.divergence():
            return None
        last_step, last = max(self.heldout, key=lambda point: point[0])
        earlier = [loss for step, loss in self.heldout if last_step <= 2 * step < 2 * last_step]
        if not earlier or last > min(earlier) + _LEAST_RISE * abs(last):
            return None
        is_fast = earlier[0] - last > max(_FAST_FALL_NATS, _FAST_FALL_SHARE * abs(earlier[0]))
        return (earlier[0], last) if is_fast else None

    def advice(self, delivers_best: bool, best_checkpoint: str | None, by_loss: bool = True) -> list[str]:
        """Return what to tell the user at the end of the run. Unless it is judged `by_loss`, only that it diverged."""
        advice, is_delivered = [], delivers_best and best_checkpoint
        if divergence := self.divergence():
            result = "the result is the best checkpoint" if is_delivered else "the result is probably of no use"
            advice.append(
                f"Warning: the training loss has diverged, from {divergence[0]:.2f} to {divergence[1]:.2f}, so "
                f"{result}. Use a lower --learning_rate, in a new --output_dir."
            )
        if not by_loss:  # the loss often rises while the accuracy still does
            return advice
        if self.is_worse():
            advice.append(
                "On the held-out rows, the result is worse than the start. Try a lower --learning_rate, and check the "
                "data."
            )
        elif self.heldout and round(self.heldout[-1][1], 4) > round(self.heldout[0][1], 4):
            advice.append(f"With {count(self.heldout_rows, 'row')} held out, the rise of the loss may be chance.")
        if self.has_overfitted():
            step, lowest = self._lowest()
            result = "That step was not saved. Next time, use --patience 2, or fewer epochs."
            if is_delivered:
                result = "So the result is the best checkpoint. The last one is kept too."
            advice.append(
                f"The run has overfitted: the held-out loss was lowest, {lowest:.4f}, at step {step}. {result}"
            )
        return advice

    def _lowest(self) -> tuple[int, float]:
        return min(self.heldout, key=lambda point: point[1])

    def _is_clear_rise(self, earlier: float, later: float) -> bool:
        """Whether a rise of the held-out loss is large enough to matter, and over twice its likely standard error."""
        if self.heldout_rows < _FEWEST_ROWS:
            return False
        error = math.sqrt(_SPREAD_OF_ROWS**2 / self.heldout_rows + _SPREAD_OF_TOKENS**2 / max(self.heldout_tokens, 1))
        return later - earlier > max(_LEAST_RISE * abs(earlier), 2 * error)
