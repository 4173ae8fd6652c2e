"""Writing the Arrow files of a prepared folder: first the rows as they were read, then their tokens.

The finished file holds a line for each sample and for each rejected row, in the order of the files read.
"""

import contextlib
import functools
import hashlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.samples.encoded import Encoded
from ascend_recipes.data.schemas.reading import Entry
from common.tokenization.encoder import Encoder

_ROWS_FOR_EACH_PROCESS = 2_000  # fewer are done before another process has started
_TEXT, _NUMBERS = pa.string(), pa.list_(pa.int32())
READ = pa.schema(
    {
        **{"file": _TEXT, "line": pa.int64(), "record": _TEXT, "notes": pa.list_(_TEXT)},
        **{"reason": _TEXT, "detail": _TEXT, "source": _TEXT},  # release 0.1 wrote no source
    }
)
ENCODED = pa.schema(
    {
        **dict(zip(READ.names, READ.types, strict=True)),  # a long text's later pieces have no record and no notes
        "key": pa.int64(),  # a hash of the record: equal for duplicates
        "whole_length": pa.int32(),  # the `max_length` that the row needs
        "length": pa.int32(),  # of the sample's longest sequence
        "input_ids": pa.list_(_NUMBERS),  # one list for each of the sample's sequences
        "trained": pa.list_(_NUMBERS),  # for each sequence: start, end, start, end, ...
    }
)
ENCODED_WITH_SIDES = pa.schema(  # of preferences, and of prompts
    [
        *ENCODED,
        pa.field("preferred", pa.list_(pa.bool_())),  # for each sequence, whether it is of a chosen or a good answer
    ]
)
_task: Callable[[int], None]  # set before the workers are forked, so that they need no copy of what it uses


def write_entries(path: Path, entries: Iterator[Entry]) -> tuple[list[Entry], int, bool]:
    """Write the entries to `path`. Return the bad ones, the number of all, and whether any is a conversation."""
    bad, rows, has_chats = list[Entry](), 0, False
    with pa.ipc.new_stream(str(path), READ) as writer:
        while batch := list(islice(entries, 1_000)):
            writer.write_batch(pa.RecordBatch.from_pylist([vars(entry) for entry in batch], READ))
            bad += [entry for entry in batch if entry.reason]
            rows += len(batch)
            has_chats = has_chats or any(not e.reason and e.record.startswith('{"messages"') for e in batch)
    return bad, rows, has_chats


def write_samples(path: Path, records_path: Path, encoder: Encoder, schema: pa.Schema) -> tuple[int, int]:
    """Tokenise the records into `path`. Return the number of lines written, and the length of the longest sequence."""
    records, lines, longest = datasets.Dataset.from_file(str(records_path)).data.table, 0, 0
    batches, processes = records.to_batches(256), min(_cores(), 16, len(records) // _ROWS_FOR_EACH_PROCESS)
    with contextlib.ExitStack() as stack:
        path.touch(mode=0o600)
        writer = stack.enter_context(pa.ipc.new_stream(str(path), schema))
        encode = functools.partial(_encode, encoder=encoder, schema=schema)
        encoded: Iterator[pa.Table] = map(encode, batches)
        if processes > 1:
            encoded = stack.enter_context(_encoding_in_workers(batches, encode, processes, path.parent))
        progress = stack.enter_context(
            tqdm(desc="Tokenising", total=len(records), unit=" rows", leave=False, disable=None)
        )
        for batch, table in zip(batches, encoded, strict=True):
            writer.write_table(table)
            lines += len(table)
            longest = max(longest, pc.max(table["length"]).as_py())
            progress.update(len(batch))
    return lines, longest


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


@contextlib.contextmanager
def _running_tasks(
    pool: ProcessPoolExecutor, pipe: _ParentPipe, task: Callable[[int], None], count: int
) -> Iterator[list[Future[None]]]:
    """Start `task(0)` to `task(count - 1)`, give their futures, and end the workers when the block is left.

    A task must leave its result in a file: the pool would wait for ever for a worker that is killed while it sends one.
    """
    try:
        # Workers inherit the mask, so a Ctrl-C reaches only this process, which then ends them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            futures = [pool.submit(task, number) for number in range(count)]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield futures
    except (BrokenProcessPool, MemoryError):
        raise UserError(
            "A process that was tokenising the data was killed, most likely because the machine ran out of memory. "
            "Free some memory, or start fewer processes: with `taskset -c 0` before the command, there is only one."
        ) from None
    finally:
        pipe.close()
        pool.shutdown()


def _cores() -> int:
    """Return the number of cores that this process may use. In a container, that is often fewer than the host has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _encoding_in_workers(
    batches: list[pa.RecordBatch], encode: Callable[[pa.RecordBatch], pa.Table], processes: int, folder: Path
) -> Iterator[Iterator[pa.Table]]:
    """Give the tokenised batches in order, as workers finish them. Each comes by way of a file in `folder`.

    Workers are forked, so they share this process's tokenizer. `Dataset.map` would send each a copy.
    """

    def write(number: int) -> None:
        table = encode(batches[number])
        with pa.ipc.new_stream(str(folder / f"{number}.tmp"), table.schema) as writer:
            writer.write_table(table)

    def read(futures: list[Future[None]]) -> Iterator[pa.Table]:
        for number, future in enumerate(futures):
            future.result()
            path = folder / f"{number}.tmp"
            yield pa.ipc.open_stream(path.read_bytes()).read_all()
            path.unlink()

    global _task
    _task = write
    pipe = _ParentPipe()
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), pipe.watch)
    try:
        with _running_tasks(pool, pipe, _run_task, len(batches)) as futures:
            yield read(futures)
    finally:
        del _task  # or the records would stay mapped, and take up the disk, for the whole run


def _run_task(number: int) -> None:
    _task(number)


def _encode(batch: pa.RecordBatch, encoder: Encoder, schema: pa.Schema = ENCODED) -> pa.Table:
    lines = []
    for entry in batch.to_pylist():
        try:
            encoded = Encoded() if entry["reason"] else encoder.encode(entry["record"])
        except BadRow as fault:
            encoded = Encoded(empty_because=fault.reason)
        entry["reason"] = entry["reason"] or encoded.empty_because
        entry["notes"] = [] if entry["reason"] else list(dict.fromkeys(entry["notes"] + encoded.notes))
        entry["key"] = int.from_bytes(hashlib.sha256(entry["record"].encode()).digest()[:8], signed=True)
        entry["whole_length"] = encoded.whole_length
        if schema is ENCODED_WITH_SIDES:
            entry["preferred"] = [span.is_preferred for sample in encoded.samples for span in sample]
        for sample in encoded.samples or [[]]:
            trained = [[edge for edges in span.trained for edge in edges] for span in sample]
            ids = [span.ids for span in sample]
            lines.append({**entry, "length": max(map(len, ids), default=0), "input_ids": ids, "trained": trained})
            entry.update(record="", notes=[], source="")
    return pa.Table.from_pylist(lines, schema)
