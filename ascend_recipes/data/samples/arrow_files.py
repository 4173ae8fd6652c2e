"""Writing the Arrow files of a prepared folder: first the rows as they were read, then their tokens.

The finished file holds a line for each sample and for each rejected row, in the order of the files read.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.kinds.encoded import Encoded
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.reading import Entry
from ascend_recipes.data.samples import questions, workers
from ascend_recipes.data.samples.chat_format import LineEncoder
from ascend_recipes.data.samples.mapped_table import MappedTable

_ROWS_FOR_EACH_PROCESS, _BYTES_FOR_EACH_PROCESS = 2_000, 2**21  # less is done before another process has started
_ROWS_IN_A_BATCH, _CHARACTERS_IN_A_BATCH = 256, 2**20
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


def write_entries(path: Path, entries: Iterator[Entry]) -> tuple[list[Entry], int, bool]:
    """Write the entries to `path`. Return the bad ones, the number of all, and whether any is a conversation."""
    bad, rows, has_chats = list[Entry](), 0, False
    with pa.ipc.new_stream(str(path), READ) as writer:
        for batch in _in_batches(entries):
            writer.write_batch(pa.RecordBatch.from_pylist([vars(entry) for entry in batch], READ))
            bad += [entry for entry in batch if entry.reason]
            rows += len(batch)
            has_chats = has_chats or any("messages" in json.loads(entry.record) for entry in batch if not entry.reason)
    return bad, rows, has_chats


def _in_batches(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    batch, characters = list[Entry](), 0
    for entry in entries:
        batch.append(entry)
        characters += len(entry.record)
        if len(batch) == _ROWS_IN_A_BATCH or characters >= _CHARACTERS_IN_A_BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def write_samples(path: Path, records_path: Path, encoder: LineEncoder, kind: RowKind) -> tuple[int, int]:
    """Tokenise the records into `path`. Return the number of lines written, and the length of the longest sequence."""
    records, lines, longest = MappedTable([records_path]), 0, 0
    worthwhile = max(len(records) // _ROWS_FOR_EACH_PROCESS, records_path.stat().st_size // _BYTES_FOR_EACH_PROCESS)
    processes = min(workers.cores(), 16, worthwhile)
    with contextlib.ExitStack() as stack:
        path.touch(mode=0o600)
        writer = stack.enter_context(pa.ipc.new_stream(str(path), _schema_of(kind)))
        encode = functools.partial(_encode, encoder=encoder, kind=kind)
        encoded: Iterator[pa.Table] = map(encode, records.batches())
        if processes > 1:
            encoded = stack.enter_context(workers.encoding(records, encode, processes, path.parent))
        progress = stack.enter_context(ProgressBar(desc="Tokenising", total=len(records), unit=" rows", leave=False))
        for table in encoded:
            writer.write_table(table)
            lines += len(table)
            longest = max(longest, pc.max(table["length"]).as_py())
            progress.update(np.count_nonzero(pc.binary_length(table["record"])))
    return lines, longest


def _schema_of(kind: RowKind) -> pa.Schema:
    """Return the columns of a kind's samples. Each of its own fields has a list, with a value for each sequence."""
    own = [pa.field(name, pa.list_(pa.type_for_alias(alias))) for name, alias in kind.stored_fields.items()]
    return pa.schema([*ENCODED, *own])


def _encode(batch: pa.RecordBatch, encoder: LineEncoder, kind: RowKind) -> pa.Table:
    lines = []
    for entry in batch.to_pylist():
        try:
            encoded = Encoded() if entry["reason"] else encoder.encode(entry["record"], kind)
        except BadRow as fault:
            encoded = Encoded(empty_because=fault.reason)
        entry["reason"] = entry["reason"] or encoded.empty_because
        entry["notes"] = [] if entry["reason"] else list(dict.fromkeys(entry["notes"] + encoded.notes))
        entry["key"] = questions.hash_of(entry["record"])
        entry["whole_length"] = encoded.whole_length
        for sample in encoded.samples or [[]]:
            for name in kind.stored_fields:
                entry[name] = [span.stored[name] for span in sample]
            trained = [[edge for edges in span.trained for edge in edges] for span in sample]
            ids = [span.ids for span in sample]
            lines.append({**entry, "length": max(map(len, ids), default=0), "input_ids": ids, "trained": trained})
            entry.update(record="", notes=[], source="")
    return pa.Table.from_pylist(lines, _schema_of(kind))
