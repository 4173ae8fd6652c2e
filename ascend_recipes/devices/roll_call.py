"""Finding out how far each rank has got, while the collectives are stuck. It goes through torch's store."""

import contextlib
import itertools
import json
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


class RollCall:
    def __init__(self, device: torch.device) -> None:
        self._device, self._calls = device, itertools.count()

    def exchange(self, report: dict[str, Any]) -> dict[int, dict[str, Any]]:
        """Post this rank's report, and return each rank's latest. No two of a rank's are equal.

        Each gains `collectives`, the number that its rank has entered. With the network down, this never returns.
        """
        store, rank = distributed_c10d._get_default_store(), dist.get_rank()
        keys = [f"roll call/{number}" for number in range(dist.get_world_size())]
        store.set(keys[rank], json.dumps(report | {"collectives": self._collectives(), "call": next(self._calls)}))
        return {number: json.loads(store.get(key)) for number, key in enumerate(keys) if store.check([key])}

    def _collectives(self) -> int:
        """Count them over all groups, since DeepSpeed makes its own. A backend that keeps no count adds none."""
        entered = 0
        for group in list(distributed_c10d._world.pg_map):
            with contextlib.suppress(RuntimeError, AttributeError):
                communicator: Any = group._get_backend(self._device)
                entered += communicator._get_sequence_number_for_group()
        return entered
