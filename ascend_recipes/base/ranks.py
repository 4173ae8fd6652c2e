"""This process's place among the processes of a run, as the launcher states it."""

from __future__ import annotations  # the doctor may run under an old Python

import os
import socket
from dataclasses import dataclass


def this_machine() -> str:
    return f"machine {os.environ.get('NODE_RANK', '0')} ({socket.gethostname()})"


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int  # on this machine, and so the number of its card
    local_world_size: int
    is_launched: bool  # by torchrun or the like

    @classmethod
    def current(cls) -> Ranks:
        """Read the variables of torchrun or the deepspeed launcher. Without them, this process is the only one."""
        variables = os.environ
        return cls(
            rank=int(variables.get("RANK") or 0),
            world_size=int(variables.get("WORLD_SIZE") or 1),
            local_rank=int(variables.get("LOCAL_RANK") or 0),
            local_world_size=int(variables.get("LOCAL_WORLD_SIZE") or variables.get("LOCAL_SIZE") or 1),
            is_launched="WORLD_SIZE" in variables,
        )
