"""Several machines: as threads, as processes on the loopback, or in network namespaces of their own."""

import contextlib
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.runs.folder.peers import Peers
from tests.helpers import support, warm

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # on a link that joins only the two namespaces


def played_by_threads(ranks, play):
    """Return what `play` returns for each rank's `Peers`, or the message that it is refused with."""
    barrier, posted = threading.Barrier(ranks, timeout=60), [None] * ranks

    def as_rank(rank):
        def everyones(value):
            posted[rank] = value
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        def total(number):
            assert 0 <= number < 2**24
            return sum(everyones(number))

        def broadcast(content, sender):
            contents = everyones(content)
            assert len(set(map(len, contents))) == 1
            return contents[sender]

        try:
            return play(Peers(rank, ranks, total, broadcast))
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(as_rank, range(ranks)))


def launch(flags_of, recipe=support.RECIPE, fault="none 0 0", cards=1, inside=((), ()), **env):
    """Run a recipe on two machines, with the flags that `flags_of` gives for each, and return how both ended."""
    env = {"NNODES": "2", "MASTER_PORT": support.free_port(), "OMP_NUM_THREADS": "1", **env}
    if any(inside):
        env |= {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": None}
    else:
        warm.variables()  # once, and not by both threads

    def on(machine):
        own = (warm.variables(inside[machine]) if any(inside) else warm.variables()) | {"NODE_RANK": str(machine)}
        return support.launch_with_fault(fault, recipe, flags_of(machine), cards, inside[machine], **env, **own)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(on, range(2)))


@contextlib.contextmanager
def namespaces():
    """Yield, for each of two network namespaces that a link joins, the words that run a command in it."""
    names = [f"ascend-recipes-{uuid.uuid4().hex[:8]}-{number}" for number in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs `ip`, and the right to make network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", name, "link", "set", interface, "up")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)
