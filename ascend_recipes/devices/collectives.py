"""Combining numbers and results over the ranks. All ranks must make the same calls, in the same order."""

from typing import TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


def all_reduce(numbers: torch.Tensor, maximum: bool = False) -> torch.Tensor:
    """Sum a tensor over the ranks in place, or take its maximum, and return it. A lone process leaves it as it is."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(numbers, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM)
    return numbers


def total(number: int, device: torch.device | str) -> int:
    """Sum a whole number below 2**24 over the ranks. It goes as fp32, which every backend can reduce."""
    if not dist.is_initialized():
        return number
    return int(all_reduce(torch.tensor([float(number)], device=device)).item())


def broadcast(content: bytes, sender: int, device: torch.device | str) -> bytes:
    """Return the sender's bytes. Every rank gives as many."""
    tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(device)
    dist.broadcast(tensor, sender)
    return tensor.cpu().numpy().tobytes()


def gather(own: _Value) -> list[_Value]:
    """Return every rank's Python object, in the order of the ranks."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [own]
    everyones = [own] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones
