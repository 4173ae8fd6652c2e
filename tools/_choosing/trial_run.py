"""One run of a sweep: starting its recipe, stopping it at its first comparison, and reading how it stands."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_recipes.base import score_names
from ascend_recipes.base.console import UserError
from ascend_recipes.base.known_errors import TOO_HIGH_A_RATE
from ascend_recipes.base.signals import is_under_nohup
from ascend_recipes.runs.folder import checkpoint

COMPARED_AT = 0.3  # share of a run
_SECONDS_BETWEEN_LOOKS = 0.2
# How a recipe's lines begin that speak of a stop by the user, or name a command for a folder that will be gone.
_UNTRUE_IN_A_SWEEP = (b"Stopping:", b"Stopped, and saved", b"To see whether", b"The model is undertrained")
Standing = dict[str, Any]  # a run's `step`, and its held-out scores there


class TooHighARate(Exception):
    """The run has stopped because its numbers are no longer finite."""


@dataclass(frozen=True)
class TrialRun:
    command: list[str]  # bash, a run.sh, and all its flags but the folder
    folder: Path

    def train_until_compared(self) -> Standing:
        """Train until a checkpoint holds the first evaluation from `COMPARED_AT` on, and return that."""
        if not self._early_standing():
            self._train(pauses=True)
        if not (standing := self._early_standing()):
            raise UserError(
                "A sweep compares its runs on held-out rows, and needs their checkpoints. Give more rows, a higher "
                "--eval_fraction or --eval_data, and leave out --eval_strategy and --save_strategy."
            )
        return standing

    def finish(self) -> Standing:
        """Train to the end, and return the evaluation of the weights that are delivered."""
        if not (self.folder / "summary.json").is_file():
            self._train(pauses=False)
        summary = json.loads((self.folder / "summary.json").read_bytes())
        return summary["evaluations"][-1] | {"step": summary["steps"]}

    def began_with(self) -> dict[str, Any]:
        """Return the settings that its newest checkpoint records."""
        marker = checkpoint.read_marker(checkpoint.whole_in(self.folder)[-1])
        return marker["run"] | marker["further_settings"]

    def _early_standing(self) -> Standing | None:
        with contextlib.suppress(OSError, IndexError):  # there is no checkpoint yet, or it has just been replaced
            state = json.loads((checkpoint.whole_in(self.folder)[-1] / "trainer_state.json").read_bytes())
            evaluations = [entry for entry in state["log_history"] if score_names.is_an_evaluation(entry)]
            late_enough = [entry for entry in evaluations if entry["step"] >= COMPARED_AT * state["max_steps"]]
            if (self.folder / "summary.json").is_file():  # --patience may have ended it sooner
                late_enough += evaluations[-1:]
            entry = late_enough[0]
            scores = {name: entry[f"eval_{name}"] for name in score_names.TITLES if f"eval_{name}" in entry}
            return {"step": entry["step"], **scores}
        return None

    def _holds_nothing_out(self) -> bool:
        """Whether a run that has begun its steps has no held-out row."""
        with contextlib.suppress(OSError):
            return (self.folder / "metrics.jsonl").exists() and not (self.folder / "heldout.jsonl").stat().st_size
        return False

    def _environment(self) -> dict[str, str]:
        """Return the recipe's environment, with our own Python. MindSpore's recipe chooses one that has no torch."""
        is_mindspore = b"venv-mindspore" in Path(self.command[1]).read_bytes()
        return ({} if is_mindspore else {"PYTHON": sys.executable}) | dict(os.environ)

    def _train(self, pauses: bool) -> None:
        """Run the recipe, and pass its messages on. If it `pauses`, it gets the signal on which it saves and ends."""
        has_ended, was_paused, has_diverged = threading.Event(), threading.Event(), False

        def pause_in_time() -> None:
            while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                if self._early_standing() or self._holds_nothing_out():
                    was_paused.set()
                    process.terminate()
                    return

        command = [*self.command, "--output_dir", str(self.folder)]
        # In a session of its own, so that Ctrl-C reaches it once, through us. A second signal would end it unsaved.
        process = subprocess.Popen(command, stderr=subprocess.PIPE, env=self._environment(), start_new_session=True)
        with process, _passing_signals_to(process) as received:
            if pauses:
                threading.Thread(target=pause_in_time, daemon=True).start()
            for line in process.stderr or ():
                has_diverged |= TOO_HIGH_A_RATE.encode() in line
                if not line.startswith(_UNTRUE_IN_A_SWEEP):
                    sys.stderr.write(line.decode(errors="replace"))
        has_ended.set()
        if received:
            raise KeyboardInterrupt
        if has_diverged:
            raise TooHighARate
        if process.returncode and not was_paused.is_set():
            raise UserError("That run has failed, as it says above. Once that is mended, the same command goes on.")


@contextlib.contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Within the block, ask the process to save and stop whenever we are asked to. Yield the signals that have come."""
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        process.terminate()

    numbers = [signal.SIGINT, signal.SIGTERM] if is_under_nohup() else [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    earlier_handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
