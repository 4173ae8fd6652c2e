"""DeepSpeed's part of a checkpoint: keeping it small, and converting it for another number of cards."""

import contextlib
import io
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from ascend_recipes.base import upstream
from ascend_recipes.devices import safe_loading


def to_universal(shards: Path, target: Path) -> None:
    """Write DeepSpeed's universal checkpoint of these shards, which has each weight and its state in whole."""
    from deepspeed.checkpoint import ds_to_universal

    options = Namespace(input_folder=str(shards), output_folder=str(target), keep_temp_folder=False, strict=True)
    options.inject_missing_state = True  # which only a model with tensor parallelism records
    options.num_extract_workers = options.num_merge_workers = 1  # a fork would inherit the card's runtime
    unseen = io.StringIO()  # it prints every path, and bars without a name
    with safe_loading.restricted(str(shards)), contextlib.redirect_stdout(unseen), contextlib.redirect_stderr(unseen):
        ds_to_universal.main(options)


def enable_universal_if_converted(resumed: Path, plugin: Any) -> None:
    """Tell the engine, before it starts, if the checkpoint that it will load is a universal one."""
    if (resumed / "latest_universal").exists():
        plugin.deepspeed_config.setdefault("checkpoint", {})["load_universal"] = True


@contextlib.contextmanager
def without_a_copy_of_the_weights(engine: Any) -> Iterator[None]:
    """Within the block, ZeRO-2 leaves the trained weights out of its own files. It has their fp32 masters there."""
    if not engine or engine.zero_optimization_stage() != 2:
        yield
        return
    whole = engine.module_state_dict
    trained = {name for name, weight in engine.module.named_parameters(remove_duplicate=False) if weight.requires_grad}

    def all_else(*args: Any, **options: Any) -> dict[str, Any]:
        return {name: value for name, value in whole(*args, **options).items() if name not in trained}

    with upstream.replaced(engine, "module_state_dict", all_else):
        yield


def restoring_the_weights() -> contextlib.AbstractContextManager[None]:
    """Within the block, Trainer resumes from such files too: the weights are set from the masters, as in each step."""

    def load(engine: Any, folder: str, load_module_strict: bool = True) -> None:
        is_zero_2 = engine.zero_optimization_stage() == 2
        deepspeed_load_checkpoint(engine, folder, load_module_strict and not is_zero_2)
        if is_zero_2:
            engine.optimizer.update_lp_params()

    return upstream.replaced(transformers.trainer, "deepspeed_load_checkpoint", load)
