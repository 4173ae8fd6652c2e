"""Comparing a fast operator with plain PyTorch on the user's own device, before it is trusted."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ascend_recipes.base import tolerance
from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.devices import collectives, precisions

# On the 310P and the first-generation 910, an operator that the vendor does not offer may fail inside the card's queue,
# which then stops for good. So it is not tried. Rotary is offered there only with JIT compilation, which we turn off.
_NEED_A2 = ("npu_fusion_attention", "npu_sdpa", "npu_rotary_mul", "npu_grouped_matmul", "fused_adamw", "fla_delta_rule")
_NEED_A2_OR_310P = ("npu_rms_norm", "npu_swiglu")


@dataclass(frozen=True)
class Check:
    """Two functions that should agree. `fast` and `plain` take one tensor for each of `shapes`."""

    fast: Callable[..., torch.Tensor]
    plain: Callable[..., torch.Tensor]
    shapes: list[tuple[int, ...]]
    differentiable: bool = True

    def run(self, function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the result, then the gradient of each input."""
        inputs = [tensor.detach().requires_grad_(self.differentiable) for tensor in inputs]
        result = function(*inputs)
        if not self.differentiable:
            return [result]
        return [result, *torch.autograd.grad(result, inputs, draw([result.shape], result.device, result.dtype, 1))]

    def fault(self, device: torch.device | str, dtype: torch.dtype) -> str:
        """Return what is wrong with `fast`, or nothing. `plain` gets the same numbers, in fp32."""
        try:
            inputs = draw(self.shapes, device, dtype)
            got = self.run(self.fast, inputs)
            if got[0].dtype != dtype:
                return f"its result is {got[0].dtype}, not {dtype}"
            want = self.run(self.plain, [tensor.float() for tensor in inputs])
            got, want = ([tensor.detach().cpu().float() for tensor in tensors] for tensors in (got, want))
            return tolerance.mismatch(got, want, precisions.NAMES[dtype])
        except Exception as error:  # a missing operator, a chip that lacks it, a limit that we don't know of
            return f"it raised {type(error).__name__}: {first_line(error)}"


def draw(shapes: list, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> list[torch.Tensor]:
    """Draw a normal tensor of each shape, from a generator of its own, which leaves the run's random numbers alone."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype).to(device) for shape in shapes]


def first_fault(name: str, checks: list[Check], device: torch.device | str, dtype: torch.dtype) -> str:
    """Return the fault of the first check that fails, or nothing. Raises if the failure has stopped the card."""
    fault = next(filter(None, (check.fault(device, dtype) for check in checks)), "")
    if fault and not _still_computes(device):
        raise UserError(
            f"The card stopped computing when {name} was tried: {fault}. Run again with SKIP_OPERATORS={name}, and "
            "TASK_QUEUE_ENABLE=1."
        )
    return fault


def _still_computes(device: torch.device | str) -> bool:
    """Whether a sum comes out right. After an error in its task queue, an NPU silently drops every later operator."""
    try:
        return torch.arange(64.0).to(device).mul(3).sum().item() == 6048
    except RuntimeError:
        return False


def passes_self_check(name: str, checks: list[Check], device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether an operator passes its checks on every rank. If not, a line says why. All ranks must call this."""
    total = functools.partial(collectives.total, device=device)
    return tolerance.on_every_rank(name, lambda: first_fault(name, checks, device, dtype), total)


def why_not_offered(name: str, device: torch.device) -> str:
    """Return why an operator must not even be tried on this device, or nothing."""
    backend = torch.get_device_module(device.type)
    if device.type != "npu" or backend.is_bf16_supported():  # only the older chips lack bf16
        return ""
    chip = backend.get_device_name(device.index)
    if name in _NEED_A2 or (name in _NEED_A2_OR_310P and not chip.startswith("Ascend310P")):
        return f"the vendor does not offer it for training on {chip}"
    return ""
