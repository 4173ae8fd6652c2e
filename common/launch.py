"""torchrun, as `run.sh` starts it.

It leaves time to save after a signal, prints no report to bury the first error, and on one machine opens no port to
the network.
"""

import contextlib
import logging
import signal
import sys

import common.preflight  # noqa: F401

# isort: split
import psutil
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ascend_recipes.base import console, known_errors, upstream
from ascend_recipes.base.console import UserError
from ascend_recipes.base.host import LOOPBACK, send_collectives_toward
from ascend_recipes.base.signals import is_under_nohup
from ascend_recipes.devices import rendezvous


def main() -> None:
    received: list[int] = []
    ignored = [signal.SIGHUP] if is_under_nohup() else []

    def pass_on(number: int, _: object) -> None:
        """Send the signal on to the workers. torchrun's own handler kills them after 30 seconds, even in a save."""
        if number in ignored:
            return
        at_once = bool(received) and number == signal.SIGINT
        received.append(number)
        if not (workers := psutil.Process().children()):
            sys.exit(128 + number)
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.send_signal(signal.SIGKILL if at_once else number)

    upstream.replace(api, "_terminate_process_handler", pass_on)
    for name, logger in logging.root.manager.loggerDict.items():
        is_torchruns = name.startswith(("torch.distributed.elastic", "torch.distributed.run"))
        if is_torchruns and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)
    args = torchrun.parse_args(sys.argv[1:])
    if (args.nnodes, args.node_rank) == ("1", 0):
        args.master_addr, args.master_port = LOOPBACK, rendezvous.listen_on_the_loopback(args.master_port)
    else:
        send_collectives_toward(args.master_addr)
    try:
        torchrun.run(args)
    except ChildFailedError as error:
        rank, failure = next(iter(error.failures.items()))  # in the order in which they were noticed
        if failure.exitcode > 0:  # it has said why
            sys.exit(failure.exitcode)
        if received:
            sys.exit(128 + received[0])
        name = signal.Signals(-failure.exitcode).name
        cause = "the host's memory ran out (see `dmesg`)" if name == "SIGKILL" else "the card's software crashed"
        raise UserError(
            f"Process {rank} was ended by {name}, and the others with it. Unless someone sent that, {cause}. The same "
            "command resumes from the last checkpoint, if there is one."
        ) from None
    except DistError as error:
        remedy = (
            " ".join(known_errors.explain(known_errors.chain(error)))
            or "Check MASTER_ADDR, MASTER_PORT and the firewall."
        )
        raise UserError(f"The processes could not meet: {console.first_line(error)}. {remedy}") from None


if __name__ == "__main__":
    console.run(main)
