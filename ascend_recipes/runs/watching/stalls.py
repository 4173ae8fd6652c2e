"""Noticing that a run has stalled: saying what it waits for, and ending it at a limit or on a signal.

A thread does that, since the main one is stuck in a collective or in the user's code.
"""

import contextlib
import enum
import select
import signal
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ascend_recipes.base import console
from ascend_recipes.base.console import say, some
from ascend_recipes.base.known_errors import CAUSES_OF_A_STALL, GOING_ON
from ascend_recipes.base.ranks import Ranks, this_machine

Report = dict[str, Any]  # a rank's `machine`, its `activity`, and how many `collectives` it has entered
Exchange = Callable[[Report], dict[int, Report]]  # posts this rank's, and returns the latest of each

LEAST_PATIENCE = 30.0  # seconds before a notice
_PATIENCE_AT_FIRST = 600.0  # with no earlier time to go by
_TIMES_THE_USUAL, _TIMES_THE_LONGEST = 10, 2
_TIMES_REMEMBERED = 20
_SECONDS_BETWEEN_LOOKS = 0.5
_SILENCE = 4.0  # seconds without a new report, after which a rank counts as out of reach


class Stage(enum.Enum):
    START = "The start"
    STEP = "Step {step}"
    EVALUATION = "The evaluation at step {step}"
    CHECKPOINT = "Saving step {step}"
    DELIVERY = "Loading the best checkpoint"


@dataclass
class Wait:
    """One stage of a run, while it lasts."""

    stage: Stage
    step: int
    earlier: list[float]  # the seconds that this stage took before
    began: float = field(default_factory=time.monotonic)
    heard: dict[int, tuple[float, Report]] = field(default_factory=dict)  # each rank's report, and when it was new
    is_asking: bool = False
    is_announced: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def far_longer(self) -> float:
        """The seconds that count as far longer than before."""
        if not self.earlier:
            return _PATIENCE_AT_FIRST
        return max(_TIMES_THE_USUAL * median(self.earlier), _TIMES_THE_LONGEST * max(self.earlier))

    @property
    def patience(self) -> float:
        return max(LEAST_PATIENCE, self.far_longer)

    def describe(self) -> str:
        usual = f", where it usually takes {median(self.earlier):,.1f} s" if self.earlier else ""
        return f"{self.stage.value.format(step=self.step)} has taken {self.seconds:,.0f} s{usual}."


class StallWatch(TrainerCallback):
    """Times each stage against its earlier turns. A stalled one ends the run after `limit` seconds.

    `activity` names the user's code that is running, if any. `exchange` is None for a lone process.
    """

    def __init__(self, limit: float, activity: Callable[[], str], exchange: Exchange | None) -> None:
        self._limit, self._activity, self._exchange = limit, activity, exchange
        self._times = defaultdict[Stage, deque[float]](lambda: deque(maxlen=_TIMES_REMEMBERED))
        self._wait, self._step = Wait(Stage.START, 0, []), 0
        self._signal, self._signalled_at, self._is_watching = 0, 0.0, False
        self._asking: list[threading.Thread] = []

    def begin(self, stage: Stage) -> None:
        """End the stage so far, and begin another."""
        self._times[self._wait.stage].append(self._wait.seconds)
        self._wait = Wait(stage, self._step, list(self._times[stage]))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._step = state.global_step + 1
        self.begin(Stage.STEP)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch during the block. Python's own handler of a signal waits for the main thread, so a socket tells us."""
        reading, writing = socket.socketpair()
        writing.setblocking(False)
        is_main = threading.current_thread() is threading.main_thread()
        earlier = signal.set_wakeup_fd(writing.fileno(), warn_on_full_buffer=False) if is_main else -1
        self._wait, self._signal, self._is_watching = Wait(Stage.START, 0, []), 0, True
        thread = threading.Thread(target=self._watch, args=[reading], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_watching = False
            if is_main:
                signal.set_wakeup_fd(earlier)
            writing.send(b"\0")
            for one in (thread, *self._asking):
                one.join(_SILENCE)
            reading.close()
            writing.close()

    def _watch(self, signals: socket.socket) -> None:
        while self._is_watching:
            looked = time.monotonic()
            if select.select([signals], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                number = signals.recv(1)[0]
                if number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) and not self._signal:
                    self._signal, self._signalled_at = number, time.monotonic()
            if (gap := time.monotonic() - looked) > _SILENCE:  # the process was suspended, which is no stall
                self._wait.began += gap
                self._signalled_at += gap
            if self._is_watching:
                self._look_at(self._wait)

    def _look_at(self, wait: Wait) -> None:
        deadline = max(self._limit, wait.far_longer) if wait.earlier else float("inf")
        # The ranks' patience differs a little, so all post their reports well before any is read.
        if self._exchange and not wait.is_asking and wait.seconds > min(wait.patience, deadline) / 2:
            wait.is_asking = True
            self._asking.append(threading.Thread(target=self._ask, args=[wait, self._exchange], daemon=True))
            self._asking[-1].start()
        # A first evaluation or save may well be long.
        can_tell = wait.earlier or wait.stage is Stage.STEP or self._silent_ranks(wait)
        is_stalled = wait.seconds > wait.patience and can_tell
        if self._signal:
            is_worth_waiting_for = not is_stalled or wait.stage is Stage.CHECKPOINT
            if not is_worth_waiting_for or time.monotonic() - self._signalled_at > max(self._limit, wait.patience):
                stopped = f"Stopped without saving. {wait.describe()} {self._cause(wait)} {GOING_ON}"
                console.end_from_a_thread(stopped, 128 + self._signal)
        if wait.seconds > deadline:
            remedy = f"If it was only slow, raise --ddp_timeout. {GOING_ON}"
            console.end_from_a_thread(f"Error: {wait.describe()} {self._cause(wait)} {remedy}", 1)
        if is_stalled and not wait.is_announced:
            wait.is_announced = True
            ending = f" The run ends if it takes {deadline:,.0f} s (--ddp_timeout)." if wait.earlier else ""
            say(f"{wait.describe()} {self._cause(wait)}{ending}")

    def _ask(self, wait: Wait, exchange: Exchange) -> None:
        """Trade reports for as long as that stage lasts."""
        with contextlib.suppress(RuntimeError):  # the store has gone with machine 0, whose silence says so
            while self._is_watching and self._wait is wait:
                for rank, report in exchange({"machine": this_machine(), "activity": self._activity()}).items():
                    if rank not in wait.heard or wait.heard[rank][1] != report:
                        wait.heard[rank] = time.monotonic(), report
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _silent_ranks(self, wait: Wait) -> list[int]:
        ranks, now = Ranks.current(), time.monotonic()
        heard = {rank for rank, (when, _) in list(wait.heard.items()) if now - when < _SILENCE}
        silent = [rank for rank in range(ranks.world_size) if rank not in heard] if wait.is_asking else []
        if ranks.rank in silent:  # this machine can't reach the store, so it knows nothing of its own ranks either
            first_here = ranks.rank - ranks.local_rank
            return [rank for rank in silent if not first_here <= rank < first_here + ranks.local_world_size]
        return silent

    def _cause(self, wait: Wait) -> str:
        if not self._exchange:
            return f"It is in {activity}." if (activity := self._activity()) else "A card or a disk may hang."
        if silent := self._silent_ranks(wait):
            return (
                f"It waits for rank {some(silent, 8)}, from which no word comes. The network between the machines may "
                "be down, or that machine or its process may have ended."
            )
        reports = {rank: report for rank, (_, report) in sorted(wait.heard.items())}
        fewest = min((report["collectives"] for report in reports.values()), default=0)
        behind = [rank for rank, report in reports.items() if report["collectives"] == fewest]
        awaited = [rank for rank, report in reports.items() if report["activity"]]
        awaited = awaited or (behind if len(behind) < len(reports) else [])
        if not awaited:
            return f"No rank is behind the others. {CAUSES_OF_A_STALL}"
        first = reports[awaited[0]]
        where = f"is in {first['activity']}" if first["activity"] else "may hang in its card, its disk or your own code"
        return f"It waits for rank {some(awaited, 8)}. Rank {awaited[0]}, on {first['machine']}, {where}."
