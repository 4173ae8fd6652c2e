"""Telling torch of a device whose kernels are in Python. torch 2.9 needs a compiler for that, once."""

import ctypes
import sys
import zlib
from pathlib import Path

import torch

_IS_IN_PYTHON = hasattr(torch._C, "_acc")


def register(name, module):
    if _IS_IN_PYTHON:
        return torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module)
    from torch.utils.cpp_extension import load

    source = Path(__file__).with_suffix(".cpp")
    built = Path(sys.prefix, f"simulated-npu-{zlib.crc32(source.read_bytes())}")  # not in HOME, which each test moves
    built.mkdir(exist_ok=True)
    torch.utils.rename_privateuse1_backend(name)
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module(name, module)
    if (built / "backend.so").exists():
        return torch.ops.load_library(built / "backend.so")
    return load("backend", [str(source)], build_directory=str(built), is_python_module=False)


def keep_attributes(storage):
    """On torch 2.9, the cycle collector strips a storage's attributes while a tensor still uses it."""
    if not _IS_IN_PYTHON:
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))


def empty(dtype):
    create = torch._C._acc.create_empty_tensor if _IS_IN_PYTHON else torch.ops.simulated_npu.empty
    return create((0,), dtype)
