"""Running a check in a process of its own, which a broken install may crash or hang."""

from __future__ import annotations

import contextlib
import re
import subprocess
from dataclasses import dataclass
from typing import Any

from ascend_recipes.base import known_errors
from ascend_recipes.base.commands import SET_UP

from _diagnosing.machine import Finding

_PATIENCE = 600  # seconds


@dataclass(frozen=True)
class Ended:
    status: int | None  # None if it had to be ended
    output: str = ""
    log: str = ""  # its standard error

    def as_a_fault(self, name: str) -> Finding:
        """Return the finding for a process that failed: its first error, and the remedy if that is a known one."""
        if self.status is None:
            return Finding(name, "fault", f"No answer in {_PATIENCE} s.", "End other jobs on the cards, and retry.")
        errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*Error\b.*)", self.log, re.MULTILINE)
        cause = errors[0] if errors else f"The check ended with status {self.status}."
        remedy = " ".join(known_errors.explain(self.log)) or f"First {SET_UP}. If it remains, send us a --report."
        return Finding(name, "fault", cause, remedy, {"log": self.log[-4000:]})


def run(command: list[str], **options: Any) -> Ended:
    """Run a command, and end it if it takes too long. `options` are those of `Popen`."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, errors="replace", **options) as process:
        try:
            output, log = process.communicate(timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes this on to its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            return Ended(None)
    return Ended(process.returncode, output, log)
