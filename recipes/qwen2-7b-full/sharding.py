"""Choosing the lightest DeepSpeed config whose model state fits the cards."""

import os

import torch

from common.console import UserError, count, say
from common.env import Device, host_memory, ranks_here

RESERVE = 0.25  # of each card, for the runtime, activations, the loss and DeepSpeed's buffers
_GIB = 2**30


def state_bytes(parameters: int, ranks: int, width: int) -> dict[str, tuple[float, float]]:
    """For each config, the fastest first: bytes that one rank keeps on its card, and on its host.

    Weights and gradients take `width` bytes a parameter. The fp32 masters and AdamW's two moments take 12, and an
    offloaded gradient 4.
    """
    weights, share = width * parameters, parameters / ranks
    return {
        "zero2": (weights + (width + 12) * share, 0),
        "zero3": ((2 * width + 12) * share, 0),
        "zero2_offload": (weights, (2 * width + 16) * share),
        "zero3_offload": (0, (2 * width + 16) * share),
    }


def choose(parameters: int, device: Device) -> str | None:
    if device.type == "cpu":
        say("DeepSpeed: none, because there is no card whose memory it would save.")
        return None
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    # Card 0's, so that ranks whose cards differ a little still choose alike.
    card = torch.get_device_module(device.type).get_device_properties(0).total_memory
    host = host_memory()
    for name, (on_card, on_host) in state_bytes(parameters, ranks, device.dtype.itemsize).items():
        if on_card <= (1 - RESERVE) * card and on_host * ranks_here() <= 0.9 * host:
            say(
                f"DeepSpeed: {name}, the lightest that fits {count(ranks, 'card')} of {card / _GIB:.0f} GiB with "
                f"{RESERVE:.0%} of each in reserve. The model's state takes about {on_card / _GIB:.1f} GiB of each card"
                + f" and {on_host * ranks_here() / _GIB:.0f} GiB of the host" * bool(on_host)
                + ". --deepspeed chooses another."
            )
            return name
    raise UserError(
        f"Tuning all {parameters:,} weights does not fit {count(ranks, 'card')} of {card / _GIB:.0f} GiB, and "
        f"offloading would take {on_host * ranks_here() / _GIB:.0f} GiB of the host's {host / _GIB:.0f}. Use "
        "more cards (NPROC), or the LoRA recipe. To try regardless, pass --deepspeed zero3_offload."
    )
