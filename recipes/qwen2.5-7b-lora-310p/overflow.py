"""Loss scaling for a chip on which an overflow gives fp16's largest number, and not infinity.

The next product shrinks that number again, so the gradients don't show it. torch-npu's scaler asks the chip for an
overflow flag instead. But nothing says that a 310P sets it, and the scaler clears it after a step's first forward
pass. So this one looks at the result of every operator that could overflow.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_recipes.devices import collectives
from ascend_recipes.devices.overflow import LARGEST, Watch
from ascend_recipes.runs.watching.bad_steps import require_finite
from common.training.trainer import PackedTrainer

_FIRST_SCALE, _HIGHEST_SCALE = 2.0**12, 2.0**16  # a higher start would lose a short run's first steps
_STEPS_BEFORE_DOUBLING = 200


class Scaler:
    """A loss scaler, with the methods that accelerate calls on torch's `GradScaler`."""

    def __init__(self) -> None:
        self.watch, self._scale, self._sound_steps = Watch(), _FIRST_SCALE, 0
        self.has_overflowed = False  # in this step, on any rank

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self._scale

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [w.grad for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
        total = torch.stack([gradient.mul_(1 / self._scale).sum() for gradient in gradients]).sum()
        faults = 1 - ((self.watch.take() < LARGEST) & total.isfinite()).float()  # other cards do have infinities
        self.has_overflowed = bool(collectives.all_reduce(faults).item())

    def step(self, optimizer: torch.optim.Optimizer, closure: None = None) -> None:
        if not self.has_overflowed:
            optimizer.step()

    def update(self) -> None:
        self._sound_steps = 0 if self.has_overflowed else self._sound_steps + 1
        if self.has_overflowed:
            self._scale = max(1, self._scale / 2)
        elif self._sound_steps % _STEPS_BEFORE_DOUBLING == 0:
            self._scale = min(_HIGHEST_SCALE, 2 * self._scale)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "_growth_tracker": self._sound_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._sound_steps = state["scale"], state["_growth_tracker"]


class WatchfulTrainer(PackedTrainer):
    """Uses that scaler under fp16, and reports no held-out score that an overflow has spoilt."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.args.fp16:
            self.accelerator.scaler = Scaler()

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.args.fp16:
            return super().training_step(*args, **kwargs)
        with self.accelerator.scaler.watch:
            return super().training_step(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.args.fp16:
            return super().evaluation_loop(*args, **kwargs)
        with Watch() as watch:
            output = super().evaluation_loop(*args, **kwargs)
        if collectives.all_reduce(1 - (watch.take() < LARGEST).float()).item():
            require_finite(math.inf, self.args, self.state.global_step)
        return output
