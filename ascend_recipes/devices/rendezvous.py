"""Where the processes of one machine meet: on the loopback, which no other machine reaches."""

import socket

from torch.distributed import TCPStore

from ascend_recipes.base.console import UserError
from ascend_recipes.base.host import LOOPBACK, keep_collectives_on_the_loopback

_stores: list[TCPStore] = []  # a store's server lasts as long as the store does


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
