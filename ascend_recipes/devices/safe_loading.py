"""Loading DeepSpeed's checkpoints without running code from them."""

import contextlib
import functools
import os
import pickle
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ascend_recipes.base import upstream
from ascend_recipes.base.console import UserError


class _PickledNumber(float):
    """Takes the place of the class as which release 0.1 pickled a config's numbers, each with its spelling."""


@functools.cache
def restrict_deepspeed() -> None:
    """Let DeepSpeed read only tensors, plain values and a few classes from a checkpoint.

    By itself it unpickles anything, and so would run whatever code a copied checkpoint names.
    """
    from deepspeed import DeepSpeedEngine

    unrestricted = DeepSpeedEngine.load_checkpoint

    def load_checkpoint(engine: Any, load_dir: str, *args: Any, **options: Any) -> Any:
        with restricted(load_dir):
            return unrestricted(engine, load_dir, *args, **options)

    upstream.replace(DeepSpeedEngine, "load_checkpoint", load_checkpoint)


@contextlib.contextmanager
def restricted(folder: str) -> Iterator[None]:
    """Within the block, every `torch.load` takes only what belongs in a checkpoint of DeepSpeed's."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    allowed: list[Any] = [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]
    allowed.append((_PickledNumber, "common.json_rows.Number"))
    # The first variable overrides a caller's weights_only=False, and torch refuses to have both on.
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    try:
        with mock.patch.dict(os.environ, forced), torch.serialization.safe_globals(allowed):
            yield
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{folder} was not loaded: it holds {named[1] if named else 'something'}, which is no part of a "
            "training state, and could run code. Remove that checkpoint, or choose another --output_dir."
        ) from None
