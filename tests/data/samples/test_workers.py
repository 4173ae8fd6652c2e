"""However tokenising is ended, no worker is left, and the user sees no traceback."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.helpers.support import ROOT, conversations, write_jsonl

pytestmark = pytest.mark.slow

# Each worker says that it has started, and then never finishes its first row.
PROGRAM = """
import os, sys
from transformers import AutoTokenizer
from ascend_recipes.base import console
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import arrow_files, prepared, workers
from common.tokenization import encoder

def encode(self, line, kind):
    os.write(1, b"%d\\n" % os.getpid())
    while True:
        pass

encoder.Encoder.encode, workers.cores, arrow_files._ROWS_FOR_EACH_PROCESS = encode, lambda: 2, 1
chat_format = encoder.Tokenization(AutoTokenizer.from_pretrained(sys.argv[2]))
console.run(lambda: prepared.load([sys.argv[1]], ReadOptions(), chat_format))
"""


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("target", "number", "status", "said"),
    [
        ("parent", signal.SIGTERM, -signal.SIGTERM, ""),
        ("parent", signal.SIGKILL, -signal.SIGKILL, ""),
        ("group", signal.SIGINT, 130, "Interrupted."),
        ("worker", signal.SIGKILL, 1, "ran out of memory"),
    ],
    ids=["SIGTERM", "killed parent", "Ctrl-C", "killed worker"],
)
def test_all_workers_end(target, number, status, said, model_folder, tmp_path):
    rows = write_jsonl(tmp_path / "a.jsonl", conversations(3_000))
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, rows, model_folder],
        cwd=ROOT,
        env={**os.environ, "HF_DATASETS_CACHE": str(tmp_path / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as parent:
        try:
            started = [parent.stdout.readline() for _ in range(2)]
            assert all(started), parent.stderr.read()
            workers = [psutil.Process(int(pid)) for pid in started]
            os.kill({"parent": parent.pid, "group": -parent.pid, "worker": workers[0].pid}[target], number)
            errors = parent.communicate(timeout=30)[1]  # the workers, too, must have closed its pipes
            deadline = time.monotonic() + 10
            while any(map(is_running, workers)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not any(map(is_running, workers))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert parent.returncode == status
    assert said in errors
    assert "Traceback" not in errors
    if status > 0:
        assert not list((tmp_path / "cache").rglob("*.tmp"))
