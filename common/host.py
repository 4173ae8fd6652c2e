"""What this machine has, apart from its cards. Importing it needs only the standard library."""

import socket
from pathlib import Path


def host_memory() -> int:
    """In bytes. A rented container often may use far less than its host has."""
    import psutil

    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def free_port() -> str:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])
