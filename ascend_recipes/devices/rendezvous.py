"""Where a run's processes meet. Those of one machine do so on the loopback, which no other machine reaches."""

import functools
import json
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, Store, TCPStore, rendezvous

from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.base.host import LOOPBACK, keep_collectives_on_the_loopback
from ascend_recipes.base.ranks import Ranks

_LONGEST_WAIT = timedelta(minutes=30)  # as torch waits for the other ranks
_stores: list[TCPStore] = []  # a store's server lasts as long as the store does


def from_the_first_machine(name: str, make: Callable[[], Any]) -> Any:
    """Return what `make` returns on the first machine, as JSON holds it. It works before the ranks have started."""
    ranks = Ranks.current()
    if ranks.world_size == ranks.local_world_size:
        return make()
    try:
        if ranks.rank == 0:
            _store().set(name, json.dumps(make()))
        return json.loads(_store().get(name))
    except DistError as error:
        raise UserError(
            f"Machine 0 does not answer: {first_line(error)}. If its run has ended, its own output says why. Otherwise "
            "check MASTER_ADDR, MASTER_PORT and the firewall."
        ) from None


@functools.cache
def _store() -> Store:
    """Return the store through which torch will start the process group."""
    store, _, _ = next(rendezvous("env://", timeout=_LONGEST_WAIT))
    return PrefixStore(f"ascend-recipes/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def listen_on_the_loopback(port: int = 0) -> int:
    """Start torch's store on a port of the loopback, or on any free one, and return that port.

    torch would listen on every address, whichever it is given, and its store has no password. But all stores of a
    process share one server for each port, so the store that torchrun or a process group makes later uses this one.
    """
    keep_collectives_on_the_loopback()
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise UserError(
            f"The processes can't meet on port {port}: {error}. Unset MASTER_PORT, and they take a free one."
        ) from None
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # in torch 2.7, the libuv server can't be given a socket
    )
    _stores.append(store)
    return port
