"""Norm, rotary positions and SwiGLU in plain PyTorch, each with a backward pass that keeps less than autograd would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


class _RMSNorm(torch.autograd.Function):
    """RMSNorm that keeps its input as it came, where the stock one keeps fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        of_x = gradient * scale  # in fp32
        both = of_x * x
        of_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along_x = both.mul_(weight).mean(-1, keepdim=True).mul_(scale.square())
        return of_x.mul_(weight).addcmul_(x, along_x, value=-1), of_weight, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to `x` [tokens, heads, size]. The angles are [tokens, 1, size], with two equal halves."""
    result, half = x * cos, x.shape[-1] // 2
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    result[..., half:].addcmul_(x[..., :half], sin[..., :half])
    return result


class _Rotary(torch.autograd.Function):
    """Rotary positions that keep only the angles, since a rotation's gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, rotate: Callable[..., Tensor]) -> Tensor:
        ctx.rotate = rotate
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return ctx.rotate(gradient, cos, -sin), None, None, None


class _SwiGLU(torch.autograd.Function):
    """SwiGLU that keeps its two inputs, and not the activation as well."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), silu(gate).mul_(gradient)


class _JoinedSwiGLU(torch.autograd.Function):
    """SwiGLU for gate and up side by side. Their gradients are written side by side too."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        gate, up = joined.chunk(2, -1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (joined,) = ctx.saved_tensors
        of_joined = torch.empty_like(joined)
        (gate, up), (of_gate, of_up) = joined.chunk(2, -1), of_joined.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(gradient, gate, grad_input=of_gate).mul_(up)
        torch.ops.aten.silu.out(gate, out=of_up).mul_(gradient)
        return of_joined


def rotated(x: Tensor, cos: Tensor, sin: Tensor, kernel: Callable[..., Tensor] | None) -> Tensor:
    """Apply rotary positions to `x` [tokens, heads, size], with a card's `kernel` if there is one."""
    return _Rotary.apply(x, cos, sin, kernel or _rotate)


plain_rms_norm, plain_swiglu, plain_joined_swiglu = _RMSNorm.apply, _SwiGLU.apply, _JoinedSwiGLU.apply
