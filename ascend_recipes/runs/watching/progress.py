"""Counting a run's work and time, and showing them while it trains."""

import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ascend_recipes.base import score_names
from ascend_recipes.base.console import say
from ascend_recipes.base.progress_bar import ProgressBar


class Meter(TrainerCallback, ExportableState):
    """Counts the samples, tokens and seconds of training, without evaluation and saving. A checkpoint carries them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds = 0.0
        self._clock = 0.0
        self._last_reading = (0, 0.0)

    def add(self, counts: Mapping[str, Any]) -> None:
        self.counts.update(counts)

    def count_the_time_so_far(self) -> float:
        """Count the time since training began, for work that comes before the first step, and return it."""
        seconds = time.perf_counter() - self._clock
        self.seconds += seconds
        self._last_reading = (self.counts["tokens"], self.seconds)
        self._restart_clock()
        return seconds

    def recent_speed(self) -> float:
        """Return the tokens a second since the last call."""
        (tokens, seconds), self._last_reading = self._last_reading, (self.counts["tokens"], self.seconds)
        return (self.counts["tokens"] - tokens) / (self.seconds - seconds)

    def state(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "seconds": self.seconds}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        self.counts, self.seconds = Counter(saved["counts"]), saved["seconds"]
        self._last_reading = (self.counts["tokens"], self.seconds)
        self._restart_clock()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if torch := sys.modules.get("torch"):  # a loop without it waits for its own device
            torch.get_device_module(args.device).synchronize()
        self.seconds += time.perf_counter() - self._clock
        self._restart_clock()

    def _restart_clock(self, *_: Any, **__: Any) -> None:
        self._clock = time.perf_counter()

    on_evaluate = on_save = _restart_clock


class Progress(TrainerCallback):
    """Shows a bar with loss, speed and time left or, with `--disable_tqdm true`, a line for each logged step."""

    def __init__(self) -> None:
        self._bar = ProgressBar(disable=True)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar = bar(args, "Training", total=state.max_steps, initial=state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar.update()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Have the last step logged, however far apart the logged steps are."""
        if control.should_training_stop and args.logging_strategy != "no":
            control.should_log = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if score_names.is_an_evaluation(logs):
            found = [f"loss {logs['eval_loss']:.4f}"] if "eval_loss" in logs else []
            for name, value in score_names.generated_in(logs).items():
                shown = score_names.shown(name, value) if math.isfinite(value) else "none"
                found.append(f"{score_names.in_a_sentence(name)} {shown}")
            say(f"Step {state.global_step}: held-out {', '.join(found)}")
            if not state.global_step and not self._bar.disable:
                self._bar.reset()  # or the first evaluation would count toward the time left
        elif "loss" in logs:
            name = score_names.REWARD if score_names.REWARD in logs else "loss"  # beside a reward, it says nothing
            figures = f"{name} {logs[name]:.4f}, {logs['tokens_per_second']:,.0f} tokens/s"
            self._bar.set_postfix_str(figures)
            if args.disable_tqdm:
                say(f"Step {state.global_step} of {state.max_steps}: {figures}")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar.close()


def bar(args: TrainingArguments, title: str, **options: Any) -> ProgressBar:
    """Return a progress bar that only the first process of each machine shows."""
    shape = "{desc} {percentage:3.0f}% |{bar}| {n}/{total}{postfix}, {remaining} left"
    hidden = args.disable_tqdm or args.local_process_index != 0
    # Time left goes by the mean of all steps: by the latest ones, it would jump after each evaluation.
    return ProgressBar(desc=title, bar_format=shape, dynamic_ncols=True, smoothing=0, disable=hidden, **options)
