"""A progress bar that also suits a log file."""

import io
import re
import sys
import time
from typing import Any

from tqdm import tqdm

from ascend_recipes.base.console import say

_SECONDS_BETWEEN_LINES = 30


class ProgressBar(tqdm):
    """tqdm's bar on a terminal. A file or a pipe can't be redrawn, so it gets a plain line now and then instead."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_on_a_terminal, self._printed_at = sys.stderr.isatty(), time.monotonic()
        if not self._is_on_a_terminal:
            options["file"] = io.StringIO()  # takes the returns with which tqdm clears and ends a bar
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        """Redraw the bar, or print a line if one is due. tqdm passes a `msg` only to clear the bar."""
        if self._is_on_a_terminal:
            return super().display(msg, pos)
        is_due = time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES
        is_complete = self.disable and self.n == self.total  # `close` disables the bar, and then draws it once more
        if msg is None and (is_due or is_complete):
            figures = re.sub(r"\|[^|]*\|", " ", str(self))  # without the bar between them
            say(" ".join(figures.split()))
            self._printed_at = time.monotonic()
        return None
