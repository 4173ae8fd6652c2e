"""Rows from Parquet, and from the Arrow files of a data set that `save_to_disk` wrote."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from ascend_recipes.base.console import UserError, some
from ascend_recipes.data.files import json_rows, limits
from ascend_recipes.data.files.rows import BadRow, Notify, Row

_ROWS_AT_ONCE = 64  # few, since each may expand to megabytes
_TOKEN_COLUMNS = ("input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "completion_mask")


def of_parquet(name: str, stream: BinaryIO, expansion: limits.Expansion, notify: Notify) -> Iterator[Row]:
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    expansion.check(sum(chunk.total_uncompressed_size + limits.CELL_BYTES * chunk.num_values for chunk in chunks))
    columns = _columns_to_read(name, file.schema_arrow, notify)
    batches = (batch.select(columns) for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False))
    yield from _rows(name, batches, expansion)


def of_arrow(name: str, stream: BinaryIO, expansion: limits.Expansion, notify: Notify) -> Iterator[Row]:
    with pa.ipc.open_stream(stream) as reader:
        columns = _columns_to_read(name, reader.schema, notify)
        batches = (
            batch.slice(start, _ROWS_AT_ONCE).select(columns)
            for batch in reader
            for start in range(0, len(batch), _ROWS_AT_ONCE)
        )
        yield from _rows(name, batches, expansion)


def _columns_to_read(name: str, schema: pa.Schema, notify: Notify) -> list[int]:
    """Return the positions of the columns that hold no tokens. Those may be another model's."""
    tokens = [column for column in schema.names if column in _TOKEN_COLUMNS] if "input_ids" in schema.names else []
    kept = [position for position, column in enumerate(schema.names) if column not in tokens]
    if tokens and not any("string" in str(schema.types[position]) for position in kept):
        raise UserError(
            f"{name} holds only tokens ({some(tokens)}), and no text. Give the file that they were made from: it is "
            "tokenised here, with the model's own chat template."
        )
    if tokens:
        notify(f"The tokens in {name} ({some(tokens)}) are not used. Its text is tokenised anew.")
    return kept


def _rows(name: str, batches: Iterator[pa.RecordBatch], expansion: limits.Expansion) -> Iterator[Row]:
    number = decoded = 0
    for batch in batches:
        decoded += _decoded_bytes(batch.columns)  # the stated sizes count a repeated text only once
        expansion.check(decoded)
        has_bytes = "binary" in str(batch.schema.types)
        for value in batch.to_pylist():
            number, text = number + 1, str(_without_bytes(value) if has_bytes else value)
            try:
                json_rows.check_limits(value, text)
            except BadRow as fault:
                yield Row(name, number, text, fault)
            else:
                yield Row(name, number, {column: _without_nulls(cell) for column, cell in value.items()})


def _decoded_bytes(arrays: list[pa.Array]) -> int:
    """Return the bytes that arrays hold, with a category's text counted in each row that has it."""
    total = 0
    for array in arrays:
        if isinstance(array, pa.DictionaryArray):
            total += array.dictionary_decode().nbytes
        elif isinstance(array, pa.StructArray):
            total += _decoded_bytes(array.flatten())
        elif isinstance(array, pa.ListArray | pa.LargeListArray):
            total += _decoded_bytes([array.flatten()])
        else:
            total += array.nbytes
    return total


def _without_bytes(value: Any) -> Any:
    """Return a value without the files in it, such as pictures, which the limit on a row's text is not for."""
    if isinstance(value, dict):
        return {key: _without_bytes(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    return None if isinstance(value, bytes) else value


def _without_nulls(value: Any) -> Any:
    """Remove the keys whose value is null, at any depth.

    Arrow gives every object the keys of all rows, so one tool would gain another's parameters, set to null.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
