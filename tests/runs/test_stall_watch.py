"""What the watch for stalls must not take for one. tests/recipes/test_stalls.py has runs that really hang."""

import multiprocessing
import signal
import time
from unittest import mock

from ascend_recipes.base import console
from ascend_recipes.base.signals import StopRequest
from ascend_recipes.runs.watching import stalls
from ascend_recipes.runs.watching.stalls import Stage, StallWatch, Wait


def sleep_once_started(started):
    started.set()
    time.sleep(60)


def test_ending_a_forked_child_ends_it_and_not_the_run():
    watch, stop, forks = StallWatch(1800, str, None), StopRequest(), multiprocessing.get_context("fork")
    with stop.listening(), watch.watching():
        started = forks.Event()
        child = forks.Process(target=sleep_once_started, args=[started], daemon=True)
        child.start()
        started.wait(30)
        child.terminate()
        child.join(30)
    assert (child.exitcode, stop.signal, watch._signal) == (-signal.SIGTERM, 0, 0)


def test_the_time_that_a_run_was_suspended_does_not_count():
    watch, clock = StallWatch(20, str, None), mock.Mock(return_value=0.0)
    watch._wait, watch._is_watching = Wait(Stage.STEP, 4, [0.5], began=0.0), True

    def suspended_once(*_):
        watch._is_watching = not clock.return_value
        clock.return_value += 3600 if watch._is_watching else 1
        return [], [], []

    with (
        mock.patch.multiple(stalls, time=mock.Mock(monotonic=clock), select=mock.Mock(select=suspended_once)),
        mock.patch.object(console, "end_from_a_thread") as end,
    ):
        watch._watch(None)
        assert watch._wait.seconds == 1
    end.assert_not_called()


def test_a_signal_waits_for_a_long_first_evaluation_but_not_for_a_stalled_step():
    watch, began = StallWatch(1800, str, None), time.monotonic() - 700
    watch._signal, watch._signalled_at = signal.SIGTERM, time.monotonic()
    with mock.patch.object(console, "end_from_a_thread") as end:
        watch._look_at(Wait(Stage.EVALUATION, 9, [], began))
        end.assert_not_called()
        watch._look_at(Wait(Stage.STEP, 9, [1.0], began))
    assert end.call_args.args[1] == 143
