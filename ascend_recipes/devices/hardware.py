"""Choosing the device and the precision."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading
from transformers.utils import is_torch_npu_available, logging

from ascend_recipes.base import chips, upstream
from ascend_recipes.base.commands import SET_UP, tool
from ascend_recipes.base.console import UserError, count, first_line, say
from ascend_recipes.base.host import has_nvidia_card
from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.devices import npu_attention, precisions

_ASCEND_DRIVER = Path("/dev/davinci_manager")


@dataclass(frozen=True)
class Device:
    """What a process computes on, and in which precision."""

    type: str  # npu, cuda or cpu
    name: str
    precision: str  # bf16, fp16 or fp32

    @property
    def dtype(self) -> torch.dtype:
        return precisions.DTYPES[self.precision]

    @property
    def has_fused_attention(self) -> bool:
        return self.name not in chips.ASCEND or chips.ASCEND[self.name].is_a2_or_later

    @property
    def own(self) -> torch.device:
        """This process's card, with its index. Without the index, some libraries would load onto card 0."""
        return torch.device("cpu" if self.type == "cpu" else f"{self.type}:{Ranks.current().local_rank}")


def choose_device(precision: str = "auto", use_cpu: bool = False, chip: str | None = None) -> Device:
    """Take an NPU, else a CUDA card, else the CPU, and set this process up for it.

    `auto` is bf16 where the card has it, else fp16; on a CPU it is fp32. With `chip`, the result is an NPU to plan for,
    which this machine need not have.
    """
    if chip:
        configure_process("cpu")
        return Device("npu", chip, _precision(precision, chip, chips.ASCEND[chip].is_a2_or_later))
    if not use_cpu and is_torch_npu_available():
        device = _card("npu", precision)
    elif not use_cpu and torch.cuda.is_available():
        device = _card("cuda", precision)
    elif not use_cpu and hasattr(torch, "npu"):
        raise UserError(
            "torch-npu is installed, but finds no card. Check ASCEND_RT_VISIBLE_DEVICES and, in a container, the "
            f"mounted devices; {tool('doctor')} does both. To train on the CPU anyway, pass --use_cpu."
        )
    elif not use_cpu and (_ASCEND_DRIVER.exists() or shutil.which("npu-smi")):
        raise UserError(
            f"This machine has an Ascend NPU, but torch cannot use it. Source CANN's set_env.sh and {SET_UP}, "
            "to get torch-npu. To train on the CPU anyway, pass --use_cpu."
        )
    elif not use_cpu and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and has_nvidia_card():
        raise _unusable_nvidia_card(_why_no_cuda())
    elif precision == "fp16":
        raise UserError("fp16 training needs an NPU or a GPU. On a CPU, use --dtype fp32.")
    else:
        device = Device("cpu", count(torch.get_num_threads(), "thread"), "fp32" if precision == "auto" else precision)
    configure_process(device.type)
    say(f"Device: {device.type.upper()} ({device.name}), precision {device.precision}.")
    if device.type == "npu":
        npu_attention.install(device.own, device.dtype)
    return device


def configure_process(device_type: str) -> None:
    """Set the variables that libraries read to find the device, and keep their progress bars out of a log file."""
    keep_bars_out_of_a_log()
    os.environ["DS_ACCELERATOR"] = device_type  # Trainer imports DeepSpeed, which would guess, and say so
    # By default, transformers puts code from the Hub in the place of layers, ours too, and checks none of it.
    os.environ.setdefault("USE_HUB_KERNELS", "0")


def keep_bars_out_of_a_log() -> None:
    """Have transformers show its progress with our bar, which writes plain lines into a file."""

    def make_bar(stock: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return (ProgressBar if logging.is_progress_bar_enabled() else stock)(*args, **options)

    logging.set_tqdm_hook(make_bar)


def converting_on_the_host(device: Device) -> contextlib.AbstractContextManager:
    """On a chip without bf16, make `from_pretrained` convert each tensor before it sends it to the card."""
    if device.type != "npu" or torch.get_device_module("npu").is_bf16_supported():
        return contextlib.nullcontext()
    return upstream.replaced(core_model_loading, "_materialize_copy", convert_then_send)


def convert_then_send(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor[...].to(dtype=dtype).to(device=device)


def same_random_numbers(device: torch.device) -> contextlib.AbstractContextManager:
    """Put the random generators back as the block ends, so that what follows draws what the block drew."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def random_state(device: torch.device) -> torch.Tensor:
    """Return the state of the generator from which dropout draws on this device."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _card(kind: str, precision: str) -> Device:
    """Make this process's NPU or CUDA card the current one, and return it."""
    backend = getattr(torch, kind)
    cards, ranks = backend.device_count(), Ranks.current().local_world_size
    if ranks > cards:
        raise UserError(f"{ranks} processes were started, but only {cards} card(s) are visible. Set NPROC={cards}.")
    if ranks < cards:
        say(f"Using {ranks} of {cards} cards. `NPROC={cards} bash run.sh ...` uses them all.")
    index = Ranks.current().local_rank
    backend.set_device(index)  # first, because asking about bf16 starts the runtime on the current card
    if kind == "npu":
        backend.set_compile_mode(jit_compile=False)  # or older chips would compile kernels anew for each length
        _leave_out_the_rank_table()
    elif torch.version.cuda:
        _require_cuda_kernels(index)
        # torch prefers cuDNN's attention on recent cards. That plans anew for each length, so for each generated
        # token, and has open reports of wrong results.
        torch.backends.cuda.enable_cudnn_sdp(False)
    name = backend.get_device_name(index)
    has_bf16 = backend.is_bf16_supported() if kind == "npu" else backend.is_bf16_supported(including_emulation=False)
    return Device(kind, name, _precision(precision, name, has_bf16))


def _leave_out_the_rank_table() -> None:
    """Drop a rented notebook's table of cards, for all of which HCCL would wait. `env.sh` does this for `run.sh`."""
    ranks = Ranks.current()
    is_one_machine = ranks.world_size == ranks.local_world_size
    if is_one_machine and os.environ.pop("RANK_TABLE_FILE", ""):
        say("RANK_TABLE_FILE is ignored: one machine needs none, and HCCL would wait for every card in it.")


def _why_no_cuda() -> str:
    if not torch.version.cuda:
        return "it is a build for the CPU"
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES={visible} names no card, or the driver is too old for CUDA {torch.version.cuda}"
    return f"it is built for CUDA {torch.version.cuda}, which this driver does not start"


def _require_cuda_kernels(index: int) -> None:
    """Run one operator. torch finds a card that is too old or too new for its build, and fails only then."""
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise _unusable_nvidia_card(first_line(error)) from None


def _unusable_nvidia_card(cause: str) -> UserError:
    return UserError(
        f"This machine has an NVIDIA card, but torch {torch.__version__} cannot use it: {cause}. To get the build that "
        f"suits the driver and the card, {SET_UP}. To train on the CPU anyway, pass --use_cpu."
    )


def _precision(requested: str, name: str, has_bf16: bool) -> str:
    if requested == "bf16" and not has_bf16:
        raise UserError(f"This {name} has no bf16. Use --dtype fp16 or --dtype fp32.")
    if requested == "fp16" and has_bf16:
        say(f"This {name} has bf16, which does not overflow as fp16 may. To use it, leave out the flag for fp16.")
    return ("bf16" if has_bf16 else "fp16") if requested == "auto" else requested
