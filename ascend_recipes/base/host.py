"""What this machine has, as seen without torch. Importing it needs only the standard library."""

import contextlib
import ctypes
import gc
import ipaddress
import os
import shutil
import socket
import subprocess
from pathlib import Path

LOOPBACK = "127.0.0.1"
# By default, each of these libraries listens on the machine's network card.
COLLECTIVES_ON_THE_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "HCCL_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_HCCL_WAITS, _HCCL_WAITS_AT_MOST = 1_836, 17_340  # seconds: its default, and the most that every chip takes


def host_memory() -> int:
    """Return the bytes of host memory that may be used. A rented container's limit is often far below its host's."""
    import psutil

    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def release_freed_memory() -> None:
    """Give the system what the C library holds unused. It never lends one thread's freed memory to another."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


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


def send_collectives_toward(address: str) -> None:
    """Have the ranks use the interface that leads to machine 0, unless the user has named one.

    By itself, gloo takes the address of the host's name, and HCCL the first interface in the alphabet.
    """
    if interface := _interface_toward(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        for name in ("HCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, f"={interface}")  # without the sign, it would be a prefix


def _interface_toward(address: str) -> str:
    """Return the interface by which this machine reaches an address, or "" if that is unknown or not needed."""
    import psutil

    try:
        family, _, _, _, target = socket.getaddrinfo(address, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # which only looks up the route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return ""
    if ipaddress.ip_address(own).is_loopback:
        # Debian resolves a machine's own name so, while the others reach it by that name over the network.
        return "" if address in ("localhost", target[0]) else _interface_of_the_default_route()
    return next((name for name, found in psutil.net_if_addrs().items() if own in [one.address for one in found]), "")


def _interface_of_the_default_route() -> str:
    with contextlib.suppress(OSError):
        for interface, destination, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            if destination == "00000000":
                return interface
    return ""


def let_hccl_wait(seconds: int) -> None:
    """Raise the time that a card waits for another, if `seconds` is beyond its default."""
    if seconds > _HCCL_WAITS:
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(min(seconds, _HCCL_WAITS_AT_MOST)))


def free_port() -> str:
    """Return the number of a local TCP port that is free at this moment."""
    with socket.socket() as free:
        free.bind((LOOPBACK, 0))
        return str(free.getsockname()[1])
