"""Tokenising in several processes, none of which outlives the one that started them."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from pathlib import Path

import pyarrow as pa

from ascend_recipes.base.console import UserError
from ascend_recipes.data.samples.mapped_table import MappedTable

_BATCHES_AHEAD = 4  # for each worker
_task: Callable[[int], None]  # set before the workers are forked, so that they need no copy of what it uses


class _ParentPipe:
    """A pipe that only the parent keeps open. Workers exit when it closes, even by the parent's death."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()

    def watch(self) -> None:
        """Make this process exit when the pipe closes. It is the `initializer` of a pool of forked workers."""
        os.close(self._write_end)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent's handler is not meant for a worker
        threading.Thread(target=self._exit_when_closed, daemon=True).start()

    def close(self) -> None:
        """End the workers, even in the middle of a task."""
        os.close(self._write_end)
        os.close(self._read_end)

    def _exit_when_closed(self) -> None:
        os.read(self._read_end, 1)
        os._exit(1)


def cores() -> int:
    """Return the number of cores that this process may use. In a container, that is often fewer than the host has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def encoding(
    records: MappedTable, encode: Callable[[pa.RecordBatch], pa.Table], processes: int, folder: Path
) -> Iterator[Iterator[pa.Table]]:
    """Give the tokenised batches in order, as workers finish them, and end the workers when the block is left.

    Workers are forked, so they share this process's tokenizer. `Dataset.map` would send each a copy. A batch comes by
    way of a file in `folder`: the pool would wait for ever for a worker that is killed while it sends one.
    """

    def write(number: int) -> None:
        table = encode(records.batch(number))
        with pa.ipc.new_stream(str(folder / f"{number}.tmp"), table.schema) as writer:
            writer.write_table(table)

    def read() -> Iterator[pa.Table]:
        tasks = (_start_task(pool, number) for number in range(records.batch_count))
        started = deque(islice(tasks, _BATCHES_AHEAD * processes))
        for number in range(records.batch_count):
            started.popleft().result()
            started.extend(islice(tasks, 1))
            path = folder / f"{number}.tmp"
            yield pa.ipc.open_stream(path.read_bytes()).read_all()
            path.unlink()

    global _task
    _task = write
    pipe = _ParentPipe()
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), pipe.watch)
    try:
        yield read()
    except (BrokenProcessPool, MemoryError):
        raise UserError(
            "A process that was tokenising the data was killed, most likely because the machine ran out of memory. "
            "Free some memory, or start fewer processes: with `taskset -c 0` before the command, there is only one."
        ) from None
    finally:
        pipe.close()
        pool.shutdown()
        del _task  # or the records would stay mapped, and take up the disk, for the whole run


def _start_task(pool: ProcessPoolExecutor, number: int) -> Future[None]:
    # Workers inherit the mask, so a Ctrl-C reaches only this process, which then ends them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return pool.submit(_run_task, number)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_task(number: int) -> None:
    _task(number)
