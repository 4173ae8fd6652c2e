"""The device and the ranks. Imported first: MindSpore reads some variables on import."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from ascend_recipes.base import chips, console, host
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.host import host_memory
from ascend_recipes.base.ranks import Ranks

_DIE_WITH_THE_PARENT = 1  # Linux's PR_SET_PDEATHSIG


def _follow_the_launcher() -> None:
    """Have this process killed when the launcher ends.

    msrun gives each process a session of its own, which would outlive a `kill -9` and keep its card.
    """
    if launcher := int(os.environ.pop("LAUNCHER_PID", "0")):
        while os.getppid() != launcher:  # until msrun has ended, and the launcher has adopted this process
            if not psutil.pid_exists(launcher):
                sys.exit(1)
            time.sleep(0.05)
        ctypes.CDLL(None).prctl(_DIE_WITH_THE_PARENT, signal.SIGKILL)


def _meet_as_under_msrun() -> None:
    """Turn mpirun's environment variables into msrun's, and start a scheduler on rank 0.

    MindSpore has no MPI on a CPU. So under mpirun too, the ranks meet through a scheduler.
    """
    mpi = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("OMPI_", "PMIX_"))}
    if int(mpi.get("OMPI_COMM_WORLD_SIZE", "1")) == 1:
        return
    rank = mpi["OMPI_COMM_WORLD_RANK"]
    os.environ.update(MS_WORKER_NUM=mpi["OMPI_COMM_WORLD_SIZE"], MS_TOPO_TIMEOUT="7200", RANK_ID=rank)
    os.environ["MS_SCHED_HOST"] = os.environ.get("MASTER_ADDR", "127.0.0.1")
    if mpi.get("OMPI_COMM_WORLD_LOCAL_SIZE") == mpi["OMPI_COMM_WORLD_SIZE"]:  # no other machine has to reach it
        os.environ["MS_SCHED_HOST"] = host.LOOPBACK
        host.keep_collectives_on_the_loopback()
    os.environ["MS_SCHED_PORT"] = os.environ.get("MASTER_PORT", "29500")
    if rank == "0":
        scheduler = os.environ | {"MS_ROLE": "MS_SCHED", "LAUNCHER_PID": str(os.getpid())}
        subprocess.Popen(sys.orig_argv, env=scheduler, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os.environ.update(MS_ROLE="MS_WORKER", MS_NODE_ID=rank, DEVICE_ID=mpi["OMPI_COMM_WORLD_LOCAL_RANK"])


_follow_the_launcher()
_meet_as_under_msrun()
if "MS_ROLE" in os.environ:
    os.environ["LOCAL_RANK"] = os.environ.get("DEVICE_ID", "0")  # by which `say` speaks once for each machine
os.environ.setdefault("GLOG_v", "3")  # errors only
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that there is no torch

import mindspore as ms  # noqa: E402
from mindspore import Tensor, communication, ops  # noqa: E402
from mindspore.device_context import ascend  # noqa: E402

if os.environ.get("MS_ROLE") == "MS_SCHED":  # msrun starts the same script once more, to introduce the ranks
    communication.init()
    sys.exit()

_SECONDS_TO_ACKNOWLEDGE = 1  # if a rank ends sooner, the sender of its last message waits until it times out
_DTYPES = {"bf16": ms.bfloat16, "fp16": ms.float16, "fp32": ms.float32}


@dataclass(frozen=True)
class Cluster:
    """This process's device and rank, and the collectives over all ranks."""

    device: str  # npu or cpu
    name: str
    precision: str
    rank: int = 0
    ranks: int = 1

    @property
    def dtype(self) -> ms.Type:
        return _DTYPES[self.precision]

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks."""
        return ops.AllReduce(group=communication.GlobalComm.WORLD_COMM_GROUP)(tensor) if self.ranks > 1 else tensor

    def join(self, rows: Tensor) -> Tensor:
        """Return every rank's rows, end to end."""
        return ops.AllGather(group=communication.GlobalComm.WORLD_COMM_GROUP)(rows) if self.ranks > 1 else rows

    def total(self, number: int) -> int:
        """Return the sum of `number` over all ranks."""
        return int(self.sum(Tensor([float(number)], ms.float32)).asnumpy()[0])

    def broadcast(self, content: bytes, sender: int) -> bytes:
        """Return the sender's bytes. They go as a sum of fp32 numbers, in which the other ranks' are zeros."""
        own = np.frombuffer(content if self.rank == sender else bytes(len(content)), np.uint8)
        return self.sum(Tensor(own.astype(np.float32))).asnumpy().astype(np.uint8).tobytes()

    def wait_for_everyone(self) -> None:
        self.total(0)

    def finish(self) -> None:
        """Wait until all ranks are done, so that this one may end at once.

        A collective can fail on one rank if another ends right after it. So a second follows, which may fail.
        """
        if self.ranks > 1:
            self.wait_for_everyone()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MindSpore logs each rank that leaves
            with contextlib.suppress(RuntimeError):
                self.wait_for_everyone()
            time.sleep(_SECONDS_TO_ACKNOWLEDGE)

    def require_room(self, weights: int) -> None:
        """Refuse that many weights unless each rank's share leaves a fifth of its card for all else."""
        needed = weights * (4 if self.precision == "fp32" else 2)
        is_npu = self.device == "npu"
        each = ms.hal.get_device_properties(0, "Ascend").total_memory if is_npu else host_memory()
        total = each * self.ranks if is_npu else each
        if needed > 0.8 * total:
            more = f", or NPROC={int(needed / (0.8 * each)) + 1} or more" if is_npu else ""
            raise UserError(
                f"The weights take {console.size(needed)}, too much for this run's {console.size(total)}. Use a "
                f"smaller --model{more}."
            )


def start(precision: str, use_cpu: bool) -> Cluster:
    """Choose an NPU or else the CPU, join the other ranks, and return the cluster.

    The precision `auto` is bf16 on an NPU, and fp32 on the CPU.
    """
    is_npu = not use_cpu and ascend.is_available()
    if not (is_npu or use_cpu) and (Path("/dev/davinci_manager").exists() or shutil.which("npu-smi")):
        raise UserError(
            "This machine has an Ascend NPU, but MindSpore cannot use it. Install a CANN that this MindSpore supports "
            "(see the recipe's README), and start through run.sh. To train on the CPU anyway, pass --use_cpu."
        )
    if precision == "bf16" and not is_npu:
        raise UserError("MindSpore has no bf16 products on a CPU. Use --dtype fp32.")
    if is_npu and (index := Ranks.current().local_rank) >= (cards := ascend.device_count()):
        raise UserError(f"Process {index} has no card, since only {cards} are visible. Set NPROC={cards}.")
    ms.set_device("Ascend" if is_npu else "CPU")
    if not is_npu:
        ms.runtime.launch_blocking()  # the queue's threads would spin, and take the cores from the work
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            ms.device_context.cpu.op_tuning.threads_num(int(threads))
    place = (0, 1)
    if "MS_ROLE" in os.environ:
        communication.init()
        place = communication.get_rank(), communication.get_group_size()
    (Tensor([1.0]) + 1).asnumpy()  # a card tells its memory only once it has started
    name = ms.hal.get_device_name(0, "Ascend") if is_npu else "MindSpore"
    if name in chips.ASCEND and not chips.ASCEND[name].is_a2_or_later:
        raise UserError(f"This {name} hides overflows from this recipe. Use recipes/qwen2.5-7b-lora-310p.")
    if precision == "auto":
        precision = "bf16" if is_npu else "fp32"
    cluster = Cluster("npu" if is_npu else "cpu", name, precision, *place)
    say(f"Device: {cluster.device.upper()} ({name}), precision {precision}, {console.count(cluster.ranks, 'rank')}.")
    return cluster


def run(main: Callable[[], None]) -> None:
    """Run `main` and, as one of several ranks, end this process at once. `main` must end with `Cluster.finish`.

    MindSpore's orderly exit waits for the other ranks, which after an error wait for this one. And even when all went
    well, it can hang or crash, so that a finished run would count as failed.
    """
    if "MS_ROLE" not in os.environ:
        console.run(main)
        return
    status: str | int | None = 0
    try:
        console.run(main)
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else traceback.format_exc()
    if isinstance(status, str):
        print(status, file=sys.stderr)
    if not console.mute_if_unheard():
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(1 if isinstance(status, str) else status or 0)
