"""Sending values and files between the ranks of a run. It needs no torch, so MindSpore's recipe uses it too."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError

_BYTES_AT_ONCE = 2**23  # a sum, which tells the others a length, is exact up to 2**24


@dataclass(frozen=True)
class Peers:
    """This process among the others. All ranks must call each method, in the same order.

    `total` sums a number over the ranks. `broadcast` takes a buffer, which is as long on every rank, and returns the
    contents of one rank's.
    """

    rank: int = 0
    world_size: int = 1
    total: Callable[[int], int] = lambda number: number
    broadcast: Callable[[bytes, int], bytes] = lambda content, sender: content

    def wait_for_everyone(self) -> None:
        if self.world_size > 1:
            self.total(0)

    def from_the_first(self, make: Callable[[], Any]) -> Any:
        return self.from_rank(0, make)

    def from_rank(self, sender: int, make: Callable[[], Any]) -> Any:
        """Call `make` on one rank, and return its result on all, as JSON holds it. A `UserError` is raised on all."""
        content = b""
        if self.rank == sender:
            try:
                content = json.dumps({"result": make()}).encode()
            except UserError as error:
                if self.world_size == 1:
                    raise
                content = json.dumps({"error": str(error)}).encode()
        message = json.loads(self._bytes_of(sender, content))
        if "error" in message:
            raise UserError(message["error"])
        return message["result"]

    def copy_file(self, sender: int, source: Path, target: Path | None) -> None:
        """Send the sender's file `source` to each rank that gives a `target`."""
        with contextlib.ExitStack() as files:
            reading = files.enter_context(source.open("rb")) if self.rank == sender else None
            writing = files.enter_context(target.open("wb")) if target else None
            while block := self._bytes_of(sender, reading.read(_BYTES_AT_ONCE) if reading else b""):
                if writing:
                    writing.write(block)

    def _bytes_of(self, sender: int, own: bytes) -> bytes:
        """Return the sender's bytes. The others give none."""
        if self.world_size == 1:
            return own
        length = self.total(len(own))
        return self.broadcast(own.ljust(length, b"\0"), sender) if length else b""
