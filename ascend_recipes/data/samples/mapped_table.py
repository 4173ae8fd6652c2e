"""Reading Arrow files of any size in little memory."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

_MAPPED_AROUND = 2 * 2**20  # bytes. With each page that is read, the system may map its neighbours


class _Place(NamedTuple):
    """Where a batch lies."""

    file: mmap.mmap
    start: int
    end: int

    def release(self) -> None:
        """Take the batch's pages out of this process's memory. What still points there reads them again."""
        first = max(0, self.start - _MAPPED_AROUND) // mmap.PAGESIZE * mmap.PAGESIZE
        self.file.madvise(mmap.MADV_DONTNEED, first, self.end + _MAPPED_AROUND - first)


class MappedTable:
    """The lines of some Arrow streams, of which one batch is in memory at a time.

    A `pyarrow.Table` over the same files would keep each page that it has read, and so in the end all of them.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._paths, self._places, sizes = paths, list[_Place](), [0]
        for path in paths:
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            source = pa.BufferReader(mapped)
            reader = pa.ipc.open_stream(source)
            self.schema, start = reader.schema, source.tell()
            for batch in reader:
                self._places.append(_Place(mapped, start, source.tell()))
                self._places[-1].release()
                sizes.append(len(batch))
                start = source.tell()
        self._first_lines = np.cumsum(sizes)
        self._current: tuple[int, pa.RecordBatch] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedTable, (self._paths,)

    def __len__(self) -> int:
        return int(self._first_lines[-1])

    @property
    def batch_count(self) -> int:
        return len(self._places)

    def batch(self, number: int) -> pa.RecordBatch:
        """Return one batch, and release the one before."""
        if current := self._current:
            if current[0] == number:
                return current[1]
            self._places[current[0]].release()
        file, start, end = self._places[number]
        batch = pa.ipc.read_record_batch(pa.py_buffer(file)[start:end], self.schema)
        self._current = number, batch
        return batch

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.batch, range(self.batch_count))

    def for_each_line(self, compute: Callable[[pa.RecordBatch], Any]) -> np.ndarray:
        """Return what `compute` gives for each batch, which is a value for each of its lines, as one array."""
        return np.concatenate([np.array(compute(batch)) for batch in self.batches()])

    def column(self, name: str) -> np.ndarray:
        """Return a column of numbers."""
        return self.for_each_line(lambda batch: batch[name])

    def line(self, number: int, names: list[str]) -> dict[str, Any]:
        """Return one line's values in these columns."""
        batch_number = int(self._first_lines.searchsorted(number, "right")) - 1
        batch, place = self.batch(batch_number), number - int(self._first_lines[batch_number])
        return {name: batch[name][place].as_py() for name in names}

    def select(self, lines: np.ndarray, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield these lines' values in these columns, in the order of `lines`."""
        numbers = self._first_lines.searchsorted(lines, "right") - 1
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        for number, of_the_batch in zip(numbers[starts], np.split(lines, starts[1:]), strict=False):
            yield self.batch(number).select(names).take(of_the_batch - self._first_lines[number])

    def values(self, lines: np.ndarray, name: str) -> Iterator[Any]:
        """Yield these lines' values in one column."""
        return (value for batch in self.select(lines, [name]) for value in batch[name].to_pylist())
