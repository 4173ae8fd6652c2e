"""Steps whose loss or gradient is not a number: each is skipped, and the run stops if they last."""

import math

from transformers import TrainerState, TrainingArguments

from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.known_errors import TOO_HIGH_A_RATE

_LASTING = 5  # steps in a row
_LASTING_IN_FP16 = 15  # the scaler needs that many halvings to come down from 65,536


class Skips:
    """Counts the steps in a row that were skipped."""

    def __init__(self) -> None:
        self.streak = 0
        self.is_the_whole_run = True  # which then fails if no step of it was sound

    def note(self, skipped: bool, args: TrainingArguments, step: int) -> None:
        """Record how a step ended, and report the first skipped one of a row."""
        self.streak = self.streak + 1 if skipped else 0
        if self.streak == 1:
            why = "overflowed fp16, so the loss scale is lowered" if args.fp16 else "is not a number"
            say(f"Step {step} is skipped: its loss or gradient {why}. The weights stay as they were.")

    def delays_saving(self, args: TrainingArguments) -> bool:
        """Whether a checkpoint should wait for a sound step, so that a run which stops tries the bad ones again."""
        return bool(self.streak) and not args.fp16

    def require_passing(self, args: TrainingArguments, state: TrainerState) -> None:
        """End the run if the bad steps have lasted too long to be a passing fault."""
        never_trained = self.streak == state.global_step
        lasting = _LASTING_IN_FP16 if args.fp16 else _LASTING
        if self.streak >= lasting or (self.is_the_whole_run and self.streak >= state.max_steps):
            raise UserError(
                f"The loss or the gradient was not a number in steps {state.global_step - self.streak + 1} to "
                f"{state.global_step}. None of it reached the weights. {likely_cause(args, never_trained)}"
            )


def require_finite(heldout_loss: float, args: TrainingArguments, step: int) -> None:
    if not math.isfinite(heldout_loss):
        raise UserError(f"At step {step}, the held-out loss is {heldout_loss}. {likely_cause(args, not step)}")


def likely_cause(args: TrainingArguments, never_trained: bool) -> str:
    """Return the likeliest cause of numbers that are not finite, with its remedy."""
    if args.fp16:
        return (
            "This model's numbers are probably too large for fp16. Use --dtype bf16 or fp32, in a new --output_dir. On "
            "a card without bf16, that may take a smaller --model."
        )
    if never_trained:
        return (
            "It was so from the start, so a weight file or the card's software is probably at fault. Run "
            f"{tool('doctor', '--full')}, try --plain, and download the model again."
        )
    return (
        f"{TOO_HIGH_A_RATE}: use a lower --learning_rate, in a new --output_dir. If a kernel or "
        "the card is at fault, the same command resumes from the last checkpoint, also with --plain."
    )
