"""The `hccl` backend: gloo, on the host's view of each tensor."""

import os
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from . import kernels, ledger
from .memory import to_host

_COLLECTIVES = "allreduce_ reduce_ broadcast_ allgather_ _allgather_base_ _reduce_scatter_base_ alltoall_base_"


def _blocking(operator):
    def kernel(*args, **kwargs):
        if not all(leaf.is_contiguous() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
            raise RuntimeError("Tensors must be contiguous [ERROR] ERR02002")
        ledger.note("collective", f"{operator.name()} of {tree_leaves(args)[0].numel()}")
        result = kernels.run(operator, *args, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            dist.Work.unbox(work).wait()
        return result

    return kernel


def _barrier(tensor, group, _device_ids, *args, **kwargs):
    return torch.ops.c10d.barrier.default(to_host(tensor), group, [], *args, **kwargs)


dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu", "cpu"])  # the host's kernels look up "cpu"
warnings.filterwarnings("ignore", "Warning only once for all operators")  # about replacing the kernels below
_library = torch.library.Library("c10d", "IMPL")
for _name in _COLLECTIVES.split():
    _library.impl(_name, _blocking(getattr(torch.ops.c10d, _name).default), "PrivateUse1")
_library.impl("barrier", _barrier, "PrivateUse1")
os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP would look for rank 1's tensors on a device named npu:1
