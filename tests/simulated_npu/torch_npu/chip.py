"""The chip that is being played."""

import os
from dataclasses import dataclass, replace


@dataclass
class Chip:
    name: str
    megabytes: int
    is_a2: bool  # A2 has bf16, fused attention, fused AdamW and infinities; the older chips have none of them
    has_swiglu: bool


_CHIPS = [
    Chip("Ascend910B2", 65_536, is_a2=True, has_swiglu=True),
    Chip("Ascend910B", 32_768, is_a2=False, has_swiglu=False),
    Chip("Ascend310P3", 21_534, is_a2=False, has_swiglu=True),
]
CHIP = replace(_CHIPS[0])
STOPPED = []


def choose():
    vars(CHIP).update({chip.name: vars(chip) for chip in _CHIPS}[os.environ.get("SIMULATED_NPU_CHIP", "Ascend910B2")])


def require(condition, complaint):
    if not condition:
        # At level 2 the arguments are checked inside the queue, which the error stops: later operators are dropped.
        STOPPED.extend([complaint] * (os.environ.get("TASK_QUEUE_ENABLE") == "2"))
        raise RuntimeError(f"EZ1001: {complaint} [simulated {CHIP.name}]")
