"""What this machine has, as seen without torch. Importing it needs only the standard library."""

import contextlib
import gc
import os
import shutil
import socket
import subprocess
from pathlib import Path

LOOPBACK = "127.0.0.1"
# By default, each of these libraries listens on the machine's network card.
COLLECTIVES_ON_THE_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "HCCL_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def host_memory() -> int:
    """Return the bytes of host memory that may be used. A rented container's limit is often far below its host's."""
    import psutil

    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def put_off_full_collections() -> None:
    """Make Python's full garbage collections rarer, since each goes through all that torch has imported.

    `gc.freeze` at the exit would save more, but a file that a user's script has left open would then lose its end.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 300)  # in place of 10; importing torch and transformers counts to about 110


def has_nvidia_card() -> bool:
    """Whether the driver shows an NVIDIA card, even if torch can't use it."""
    if Path("/dev/nvidia0").exists():
        return True
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def keep_collectives_on_the_loopback() -> None:
    """Have the ranks of a run on one machine listen only on its loopback, unless the user has named an interface."""
    for name, interface in COLLECTIVES_ON_THE_LOOPBACK.items():
        with contextlib.suppress(OSError):  # outside Linux, the loopback has another name
            socket.if_nametoindex(interface)
            os.environ.setdefault(name, interface)


def free_port() -> str:
    """Return the number of a local TCP port that is free at this moment."""
    with socket.socket() as free:
        free.bind((LOOPBACK, 0))
        return str(free.getsockname()[1])
