"""Start a recipe, `kill -9` it at a seeded moment, and again, until it may finish: killer.py KILLS TRAIN_PY FLAGS...

Each start is a fork of this process, which spares the imports. It prints where each kill struck.
"""

import os
import random
import runpy
import signal
import sys
import threading
from pathlib import Path

from common.training.trainer import PackedTrainer


def arm(rng, in_a_save):
    """In a save: at one of its file operations, with the last file cut short. Otherwise: some time into a step."""
    steps, operations, step = rng.randint(1, 3), rng.randint(1, 16), PackedTrainer.training_step
    folder = Path(sys.argv[sys.argv.index("--output_dir") + 1])

    def die(where):
        os.write(1, f"{where}\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

    def counting_step(trainer, *args):
        nonlocal steps
        steps -= 1
        if not steps and not in_a_save:
            threading.Timer(rng.uniform(0, 0.08), die, ["timer"]).start()
        return step(trainer, *args)

    def watch(event, args):
        nonlocal operations
        writes = event in ("os.mkdir", "os.rename", "os.remove", "shutil.rmtree") or (
            event == "open" and args[1] != "r"
        )
        if steps <= 0 and operations and writes and (f"{folder}/checkpoint-" in str(args[0]) or event == "os.remove"):
            operations -= 1
            if not operations:
                newest = max(folder.glob("checkpoint-*"), key=lambda path: int(path.name[11:]), default=None)
                if newest and not (newest / "complete.json").exists() and (files := list(newest.iterdir())):
                    last = max(files, key=lambda path: path.stat().st_mtime_ns)
                    os.truncate(last, last.stat().st_size // 2)
                die(f"save: {event}")

    PackedTrainer.training_step = counting_step
    if in_a_save:
        sys.addaudithook(watch)


if __name__ == "__main__":
    kills, sys.argv = int(sys.argv[1]), sys.argv[2:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    for attempt in range(kills + 1):
        if not (child := os.fork()):
            if attempt < kills:
                arm(random.Random(attempt), in_a_save=attempt % 2)
            runpy.run_path(sys.argv[0], run_name="__main__")
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == (-signal.SIGKILL if attempt < kills else 0), f"start {attempt} ended with {status}"
