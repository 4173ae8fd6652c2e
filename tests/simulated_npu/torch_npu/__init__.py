"""A test double for torch_npu: an `npu` device and an `hccl` backend that compute on the host. Never a real device.

It refuses what the chip that it plays would refuse, and knows nothing of CANN's numerics, speed or allocator. Its
events read the clock of `costs`.

SIMULATED_NPU_CHIP      Ascend910B2 (the default), Ascend910B4, Ascend910B (first generation) or Ascend310P3
SIMULATED_NPU_CANN      8.3 (the default, and the strictest), 8.5, 9.0 or 9.1; a later one has the rules of 9.1
SIMULATED_NPU_CARDS     how many are visible (1)
SIMULATED_NPU_FREE_MIB  what another job has left of each card's memory (all of it)
SIMULATED_NPU_REPORTS   the bytes that each card claims to have, so that a tiny model needs several (the chip's)
SIMULATED_NPU_FAULTS    operator=fault, with commas between; see `faults`
SIMULATED_NPU_LEDGER    a folder in which each rank leaves what it did; see `ledger`
"""

import os

if not os.environ.get("ASCEND_HOME_PATH"):
    raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")

__version__ = "2.13.0"


def _autoload():
    """torch calls this, through the entry point beside this package, when it is imported."""


import torch  # noqa: E402

from . import backend, npu  # noqa: E402

backend.register("npu", npu)
torch.autograd.set_multithreading_enabled(False)  # the engine's device threads need streams

from . import autocast, chip, dropout, faults, hccl, kernels, operators, sdpa  # noqa: E402, F401


def read_settings():
    """On import, and again in a fork that has other variables."""
    chip.choose()
    for name in operators.EXPOSED:
        globals().pop(name, None)
    globals().update(faults.planted_in(operators.EXPOSED))


read_settings()
