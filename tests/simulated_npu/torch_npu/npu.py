"""`torch.npu`. Like the real one, it has no temperature, power or clock, and no device capability."""

import contextlib
import os
import sys
from types import SimpleNamespace

import torch

from . import backend, costs, ledger
from .allocated import Allocated
from .chip import CHIP

_initialized = True


def _nothing(*_, **__):
    pass


def memory_allocated(device=None):
    return Allocated.now


def max_memory_allocated(device=None):
    return Allocated.peak


def reset_peak_memory_stats(device=None):
    Allocated.peak = Allocated.now


def device_count():
    cards, visible = int(os.environ.get("SIMULATED_NPU_CARDS", "1")), os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return cards if visible is None else sum(word.isdecimal() and int(word) < cards for word in visible.split(","))


def is_available():
    return device_count() > 0


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    index = current_device() if index is None else index
    if index >= device_count():
        raise RuntimeError("Set visible device failed, error code is 107001")
    ledger.note("card", index)
    backend.set_device(index)


current_device = backend.current_device


def get_device_name(device_name=None):
    return CHIP.name


def get_device_properties(device_name=None):
    return SimpleNamespace(name=CHIP.name, total_memory=int(os.environ.get("SIMULATED_NPU_REPORTS", CHIP.total_memory)))


def mem_get_info(device=None):
    return Allocated.room(), CHIP.total_memory


def memory_stats(device=None):
    return {}


def is_bf16_supported(including_emulation=False):
    return CHIP.is_a2


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def set_compile_mode(jit_compile=False):
    ledger.note("card", f"jit_compile={jit_compile}")


# Kernels run on the host, so the card's random numbers are the host's.
def get_rng_state(device="npu"):
    return torch.get_rng_state()


def set_rng_state(new_state, device="npu"):
    torch.set_rng_state(new_state)


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(new_states):
    set_rng_state(new_states[0])


class Stream:
    __init__ = synchronize = wait_stream = wait_event = _nothing


class Event:
    __init__ = synchronize = wait = _nothing

    def record(self, stream=None):
        self.time = costs.TOTALS["milliseconds"]

    def query(self):
        return True

    def elapsed_time(self, end_event):
        return end_event.time - self.time


def current_stream(device=None):
    return Stream()


def stream(_):
    return contextlib.nullcontext()


def _typed(dtype):
    return lambda values: torch.tensor(values, dtype=dtype).to("npu")


random = sys.modules[__name__]
amp = SimpleNamespace(GradScaler=lambda **options: torch.amp.GradScaler("npu", **options))
default_stream, device = current_stream, stream
synchronize = empty_cache = manual_seed = manual_seed_all = _lazy_init = _nothing
reset_max_memory_allocated = reset_max_memory_cached = _nothing
memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
FloatTensor, HalfTensor, BFloat16Tensor = map(_typed, (torch.float32, torch.float16, torch.bfloat16))
ByteTensor, IntTensor, LongTensor = map(_typed, (torch.uint8, torch.int32, torch.int64))
