"""SIGTERM, Ctrl-C and a closed terminal, turned into a request to save at the end of the step."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from ascend_recipes.base import console
from ascend_recipes.base.ranks import Ranks


def is_under_nohup() -> bool:
    """Whether this process ignores SIGHUP, as it does under nohup."""
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def say_stopped(step: int, can_go_on: bool = True) -> None:
    """Tell the user that the run was stopped and saved, and how to continue it."""
    way_on = "The same command continues from there." if can_go_on else "With --save_only_model, that is weights alone."
    console.say(f"Stopped, and saved at step {step}. {way_on}")


class StopRequest:
    """A request to save and stop. `signal` is the number of the last signal received, or 0."""

    def __init__(self) -> None:
        self.signal = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals during the block. Outside the main thread, where Python forbids it, catch none."""
        self.signal, self._owner = 0, os.getpid()
        wanted = []
        if threading.current_thread() is threading.main_thread():
            wanted = [signal.SIGTERM, signal.SIGINT]
            if not is_under_nohup():
                wanted.append(signal.SIGHUP)
        earlier_handlers = {number: signal.signal(number, self._receive) for number in wanted}
        try:
            yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if os.getpid() != self._owner:  # a data loader's worker, which must last to the end of the step
            return
        if console.has_a_rank_failed():  # the launcher is ending the others, and the step can't be finished
            raise SystemExit(1)
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        first, self.signal = not self.signal, number
        # The same signal may end `tee` or the terminal, and a failed write would then end the run unsaved.
        if not console.mute_if_unheard(wait_ms=200) and first and Ranks.current().local_rank == 0:
            os.write(2, b"\nStopping: this step is finished and saved first. Another Ctrl-C stops at once.\n")


def _let_a_forked_child_end() -> None:
    """Have SIGTERM end a child, such as one of a reward's own, and keep its signals from counting as the run's."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopRequest):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_let_a_forked_child_end)
