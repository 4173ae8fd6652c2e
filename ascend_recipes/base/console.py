"""Talking to the user: notices, and errors that end without a traceback."""

from __future__ import annotations  # the doctor may run under an old Python

import contextlib
import os
import re
import select
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from ascend_recipes.base import known_errors
from ascend_recipes.base.ranks import Ranks


class UserError(Exception):
    """An error that the user can fix. The message gives the cause, then the remedy."""


def say(message: str) -> None:
    """Print a notice once for each machine, above any progress bar.

    It goes to standard error, so that standard output holds only a tool's results.
    """
    if Ranks.current().local_rank == 0:
        from tqdm import tqdm  # here, so that the doctor can use this module when no package is installed

        tqdm.write(printable(message), file=sys.stderr)


def printable(text: str) -> str:
    """Escape broken characters and terminal control characters, which users' and models' text may hold."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(byte_count: float) -> str:
    """Format a number of bytes in GiB or MiB."""
    return f"{byte_count / 2**30:,.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:,.1f} MiB"


def some(names: Iterable[object], most: int = 5) -> str:
    """Join names with commas for a message. Any beyond the first `most` become "..."."""
    shown = [str(name) for name in islice(names, most + 1)]
    if len(shown) > most:
        shown[most] = "..."
    return ", ".join(shown)


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def run(main: Callable[[], None]) -> None:
    """Run a script, and end it with a plain message when the fault is not a bug."""
    try:
        main()
    except UserError as error:
        _end(f"Error: {error}")
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
    except BrokenPipeError:  # as in `preview.py --json | head`; Python would complain again when it flushes at exit
        lost_messages = mute_if_unheard()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if lost_messages:  # a run was cut short, and that is no success
            sys.exit(141)
    except Exception as error:
        error_text = known_errors.chain(error)
        if cause := known_errors.outside_cause(error_text):
            _end(f"Error: {cause}")
        if known := known_errors.explain(error_text):
            _end(f"{traceback.format_exc()}\nError: {' '.join(known)}")
        if _is_first_error():
            raise
        sys.exit(1)


@contextlib.contextmanager
def advising_on_memory(next_flags: Callable[[], str]) -> Iterator[None]:
    """If the memory runs out in the block, end with the flags that `next_flags` proposes, if it has any."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if known_errors.is_out_of_memory(known_errors.chain(error)) and (flags := next_flags()):
            raise UserError(known_errors.out_of_memory_advice(flags)) from None
        raise


def mute_if_unheard(wait_ms: int = 0) -> bool:
    """Drop all later output if standard error has lost its reader, and return whether it has.

    It waits up to `wait_ms` for the reader to go.
    """
    poll = select.poll()
    poll.register(2, select.POLLERR | select.POLLHUP)
    if unheard := bool(poll.poll(wait_ms)):
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return unheard


def has_a_rank_failed() -> bool:
    """Whether a process of this launch, on this machine, has reported an error."""
    return any(path.exists() for path in _error_marker_files())


def end_from_a_thread(message: str, status: int) -> None:
    """End the process at once, for a thread that has found the main one stuck."""
    with contextlib.suppress(OSError):
        if _is_first_error():
            os.write(2, f"\n{printable(message)}\n".encode())
    os._exit(status)


def _end(message: str) -> None:
    sys.exit(printable(message) if _is_first_error() else 1)


def _is_first_error() -> bool:
    """Whether this process is the first on its machine to fail. Later errors repeat the first, or follow from it."""
    try:
        for path in _error_marker_files():
            path.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _error_marker_files() -> list[Path]:
    """Return the file that marks a launch's first error, in a list that is empty without torchrun.

    torchrun gives each launch a folder, with a subfolder for each process. The file lies beside those.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    return [Path(error_file).parent.with_name("first-error")] if error_file.endswith(".json") else []
