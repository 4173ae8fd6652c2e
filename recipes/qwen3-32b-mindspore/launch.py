"""msrun, as `run.sh` starts it: launch.py SCRIPT FLAGS...

Left to wait for its workers, msrun kills them unsaved on Ctrl-C, leaves them running on SIGTERM, and after an error
waits minutes for its scheduler. So it only starts them, and this process adopts them.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ascend_recipes.base import console, host
from ascend_recipes.base.console import UserError
from ascend_recipes.base.signals import is_under_nohup

_ADOPT_ORPHANS = 36  # Linux's PR_SET_CHILD_SUBREAPER
_GRACE = 5  # seconds in which the first worker may end by itself, once another has failed


def main() -> None:
    if not os.environ["NPROC"].isdecimal():
        raise UserError("This recipe needs NPROC as a number, as in NPROC=8.")
    here, machine = int(os.environ["NPROC"]), int(os.environ.get("NODE_RANK", "0"))
    with tempfile.TemporaryDirectory(prefix="msrun-") as folder:
        try:
            _start(here, machine, folder)
            started = sorted(psutil.Process().children(), key=lambda child: (child.create_time(), child.pid))
            workers = enumerate(started[-here:], machine * here)  # the scheduler came first
            sys.exit(_supervise({worker.pid: Path(folder, f"worker_{rank}.log") for rank, worker in workers}))
        finally:
            for child in psutil.Process().children():
                child.kill()


def _start(here: int, machine: int, logs: str) -> None:
    """Have msrun start `here` workers on this machine. They become this process's children when msrun ends."""
    address, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), os.environ.get("MASTER_PORT", "29500")
    if os.environ.get("NNODES", "1") == "1":  # whatever MASTER_ADDR says, no other machine has to reach it
        address = host.LOOPBACK
        host.keep_collectives_on_the_loopback()
    try:
        if not machine:  # with the port taken, the workers would wait for a scheduler that has died
            socket.create_server((address, int(port))).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"The processes can't meet at {address}:{port}: {error}. Set another MASTER_PORT.") from None
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)
    programs = Path(sys.executable).parent
    options = {"worker_num": here * int(os.environ.get("NNODES", "1")), "local_worker_num": here, "node_rank": machine}
    command = [str(programs / "msrun"), *(f"--{name}={value}" for name, value in options.items())]
    command += [f"--master_addr={address}", f"--master_port={port}", f"--log_dir={logs}"]
    command += ["--cluster_time_out=7200"]  # the workers prepare the data before they meet
    env = os.environ | {"LAUNCHER_PID": str(os.getpid()), "PYTHONUNBUFFERED": "1"}
    env["PATH"] = f"{programs}:{env['PATH']}"  # msrun runs a bare `python`
    ended = subprocess.run([*command, *sys.argv[1:]], env=env, capture_output=True, text=True, start_new_session=True)
    if ended.returncode:
        raise UserError(f"msrun could not start the processes: {ended.stderr.strip().splitlines()[-1]}")


def _supervise(logs: dict[int, Path]) -> int:
    """Show the first worker's output and pass signals on. Return the exit status once all end, or one fails."""
    first, statuses, deadline = next(iter(logs)), dict[int, int](), float("inf")

    def pass_on(number: int, _: object) -> None:
        for pid in logs.keys() - statuses.keys():
            os.kill(pid, number)

    passed_on = [signal.SIGTERM, signal.SIGINT]
    if not is_under_nohup():
        passed_on.append(signal.SIGHUP)
    for number in passed_on:
        signal.signal(number, pass_on)
    with logs[first].open("rb") as shown:
        while len(statuses) < len(logs) and not statuses.get(first) and time.monotonic() < deadline:
            time.sleep(0.1)
            for pid in logs.keys() - statuses.keys():
                ended_pid, wait_status = os.waitpid(pid, os.WNOHANG)
                if ended_pid:
                    statuses[pid] = os.waitstatus_to_exitcode(wait_status)
            if any(statuses.values()):
                deadline = min(deadline, time.monotonic() + _GRACE)
            _show(shown.read())
    killed = next((pid for pid, status in statuses.items() if status < 0), None)
    if killed:
        rank, name = logs[killed].stem.removeprefix("worker_"), signal.Signals(-statuses[killed]).name
        raise UserError(
            f"Process {rank} was ended by {name}, and the others with it. The same command resumes from the last "
            "checkpoint."
        )
    failed = next((pid for pid in (first, *statuses) if statuses.get(pid)), first)
    if failed != first:
        _show(logs[failed].read_bytes()[-10_000:])
    return statuses[failed]


def _show(output: bytes) -> None:
    """Copy a worker's output to standard error."""
    if not console.mute_if_unheard():  # the terminal may be gone, while the workers still save
        sys.stderr.buffer.write(output)
        sys.stderr.flush()


if __name__ == "__main__":
    console.run(main)
