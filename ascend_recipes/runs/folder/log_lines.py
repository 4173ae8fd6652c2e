"""Plain lines in place of progress bars, when standard error is a file or a pipe and can't be redrawn."""

import re
import sys
import time
from typing import Any

from tqdm import tqdm

from ascend_recipes.base.ranks import Ranks

_SECONDS_BETWEEN_LINES = 30
_DRAWING = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\r\n]| ?\|[^|]*\|")  # escape codes, returns, and the bar itself
_STOCK_INIT = tqdm.__init__


def replace_bars() -> None:
    """Make each later tqdm bar of this process, a library's too, print plain lines if there is no terminal."""
    tqdm.__init__ = _init


def _init(bar: tqdm, *args: Any, **options: Any) -> None:
    names_file_by_position = len(args) > 4
    goes_to_stderr = options.get("file") in (None, sys.stderr) and not names_file_by_position and not options.get("gui")
    if goes_to_stderr and not sys.stderr.isatty():
        options |= {"file": _Lines(), "position": 0, "dynamic_ncols": False}
        options["disable"] = bool(options.get("disable"))  # None would hide it, for want of a terminal
    _STOCK_INIT(bar, *args, **options)


class _Lines:
    """A file for one bar. It prints a redraw as a line now and then, and the last one of a bar that is complete."""

    def __init__(self) -> None:
        self._is_shown = Ranks.current().local_rank == 0
        self._printed_at, self._waiting = time.monotonic(), ""

    def write(self, text: str) -> None:
        line = " ".join(_DRAWING.sub("", text).split())
        self._waiting = line or self._waiting
        is_due = bool(line) and time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES
        is_last = text == "\n" and "100%" in self._waiting  # tqdm ends a bar that stays on the screen with a newline
        if self._is_shown and (is_due or is_last):
            print(self._waiting, file=sys.stderr, flush=True)
            self._printed_at, self._waiting = time.monotonic(), ""

    def flush(self) -> None:
        """Do nothing: each line is flushed as it is printed."""
