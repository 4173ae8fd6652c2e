"""Reading Arrow files a batch at a time, against pyarrow's own table."""

import pickle

import numpy as np
import psutil
import pyarrow as pa
import pytest

from ascend_recipes.data.samples.mapped_table import MappedTable


def write(path, table, rows_in_a_batch):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, rows_in_a_batch)
    return path


@pytest.mark.parametrize("seed", range(5))
def test_any_lines_of_several_files_are_those_of_a_whole_table(seed, tmp_path):
    rng = np.random.default_rng(seed)
    whole = pa.table(
        {"number": np.arange(60), "ids": [rng.integers(9, size=size) for size in rng.integers(5, size=60)]}
    )
    paths = [write(tmp_path / f"{start}", whole[start : start + 20], int(rng.integers(1, 25))) for start in (0, 20, 40)]
    table = pickle.loads(pickle.dumps(MappedTable(paths)))  # as a loader's worker gets it
    assert (len(table), table.column("number").tolist()) == (60, list(range(60)))
    for lines in (rng.integers(60, size=40), np.arange(60), np.empty(0, int)):
        assert list(table.values(lines, "ids")) == whole["ids"].take(lines).to_pylist()
        assert [table.line(int(line), ["number", "ids"]) for line in lines] == whole.take(lines).to_pylist()


def test_what_was_read_does_not_stay_in_memory(tmp_path):
    path = write(tmp_path / "a", pa.table({"text": ["x" * 2**16] * 2**10}), 16)
    table = MappedTable([path])
    assert sum(map(len, table.values(np.arange(len(table)), "text"))) == 2**26
    (mapped,) = (one for one in psutil.Process().memory_maps() if one.path == str(path))
    assert mapped.rss < 2**23
