"""DeepSpeed's ZeRO: completing a config from the run's settings, starting its process group, and safe loading."""

import copy
import functools
import os
import pickle
import re
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from unittest import mock

import torch

from common.base import upstream
from common.base.commands import missing_extra
from common.base.console import UserError, first_line, say, some
from common.base.host import LOOPBACK
from common.base.ranks import Ranks
from common.devices import rendezvous
from common.options.zero_config import find
from common.readers.json_rows import JsonNumber

_BATCH, _ACCUMULATION, _STEP = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


def require_installed() -> None:
    if missing := missing_extra("deepspeed", "deepspeed"):
        raise UserError(f"--deepspeed {missing}")


def start_process_group(device_type: str, backend: str | None, timeout_seconds: int) -> None:
    """Start the process group as DeepSpeed wants it. All ranks must call this."""
    import deepspeed

    restrict_loading()
    upstream.require(deepspeed.ops, "__compatible_ops__")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, it would compile for two minutes
    warnings.filterwarnings("ignore", ".*(reduce_scatter_tensor|all_gather_into_tensor)", FutureWarning)  # at each call
    if "RANK" not in os.environ:  # one process needs no launcher, but DeepSpeed reads a launcher's variables
        os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(rendezvous.listen_on_the_loopback()))
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    timeout = timedelta(seconds=timeout_seconds)
    deepspeed.init_distributed(backend or _BACKENDS[device_type], auto_mpi_discovery=False, timeout=timeout)


@functools.cache
def restrict_loading() -> None:
    """Let DeepSpeed read only tensors, plain values and a few classes from a checkpoint.

    By itself it unpickles anything, and so would run whatever code a copied checkpoint names.
    """
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    allowed: list[Any] = [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]
    allowed.append((JsonNumber, "common.json_rows.Number"))  # release 0.1 stored the config's numbers so
    unrestricted = DeepSpeedEngine.load_checkpoint

    def load_checkpoint(engine: Any, load_dir: str, *args: Any, **options: Any) -> Any:
        # The first variable overrides a caller's weights_only=False, and torch refuses to have both on.
        forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
        try:
            with mock.patch.dict(os.environ, forced), torch.serialization.safe_globals(allowed):
                return unrestricted(engine, load_dir, *args, **options)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise UserError(
                f"{load_dir} was not loaded: it holds {named[1] if named else 'something'}, which is no part of a "
                "training state, and could run code. Remove that checkpoint, or choose another --output_dir."
            ) from None

    upstream.replace(DeepSpeedEngine, "load_checkpoint", load_checkpoint)


def gather_whole(model: Any, *more: Any) -> None:
    """Make ZeRO-3 gather each layer's weights together, whichever are used, and likewise those of `more` modules."""
    from deepspeed.utils import set_z3_leaf_module

    for leaf in (*model.model.layers, *more):
        set_z3_leaf_module(leaf, True)
    model.enable_input_require_grads()  # a leaf's gradients are sent when that of its input arrives


def complete_config(
    name: str,
    config: dict[str, Any],
    settings: Mapping[str, Any],
    precision: str,
    cards: int | None = None,
    can_parse: bool = True,
) -> dict[str, Any]:
    """Fill in the step, the clipping and the precision, and return the config for `TrainingArguments`.

    `settings` are the fields of `TrainingArguments`. They decide: the config may repeat them, but not differ. A plan
    gives its number of `cards`, and sets `can_parse` to false if DeepSpeed is not installed.
    """
    if "bfloat16" in config:  # its older name
        config["bf16"] = config.pop("bfloat16")
    _require_agreement(name, config, settings, precision, cards or Ranks.current().world_size)
    if replaced := [key for key in ("optimizer", "scheduler") if config.pop(key, None)]:
        say(f"{name}: its {' and '.join(replaced)} give way to --optim and --lr_scheduler_type.")
    for key in (_ACCUMULATION, _STEP):  # to the engine a step is one item, however many pieces it has
        config.pop(key, None)
    config |= {_BATCH: settings["per_device_train_batch_size"], "gradient_clipping": settings["max_grad_norm"]}
    config.setdefault("zero_force_ds_cpu_optimizer", False)  # torch's AdamW needs no compiler
    for kind in ("bf16", "fp16"):
        if not isinstance(config.setdefault(kind, {}), dict):
            raise UserError(f'{name}: {kind} must be a section, as in "{kind}": {{"enabled": "auto"}}.')
        config[kind]["enabled"] = kind == precision

    sharding = config["zero_optimization"]
    for_stage_3 = [key for key in sharding if key.startswith(("stage3_", "offload_param")) and sharding["stage"] < 3]
    needed = [(sharding, "stage3_gather_16bit_weights_on_model_save"), (config["bf16"], "check_grad_overflow")]
    for section, key in needed:
        if section.get(key) is False and key not in for_stage_3:
            say(f"{name}: {key} is switched on, or the saved weights might be empty or not numbers.")
        section[key] = True
    unread = _unread_keys(config, name) if can_parse else []
    if ignored := unread + [f"{key} (it needs stage 3)" for key in for_stage_3]:
        say(f"{name}: DeepSpeed ignores {some(ignored, 20)}.")
    return config


def _require_agreement(
    name: str, config: dict[str, Any], settings: Mapping[str, Any], precision: str, cards: int
) -> None:
    def flag(field: str) -> tuple[str, Any]:
        return f"--{field}", settings[field]

    step = settings["per_device_train_batch_size"] * settings[_ACCUMULATION] * cards
    twins = {
        _BATCH: flag("per_device_train_batch_size"),
        _ACCUMULATION: flag("gradient_accumulation_steps"),
        _STEP: ("batch size x accumulation x processes", step),
        "gradient_clipping": flag("max_grad_norm"),
        "bf16.enabled": (f"--dtype {precision}, so bf16", precision == "bf16"),
        "fp16.enabled": (f"--dtype {precision}, so fp16", precision == "fp16"),
        "optimizer.params.lr": flag("learning_rate"),
        "optimizer.params.betas": ("--adam_beta1 and --adam_beta2", [settings["adam_beta1"], settings["adam_beta2"]]),
        "optimizer.params.eps": flag("adam_epsilon"),
        "optimizer.params.weight_decay": flag("weight_decay"),
        "scheduler.params.warmup_max_lr": flag("learning_rate"),
        "scheduler.params.warmup_num_steps": flag("warmup_steps"),
    }
    clashes = []
    for key, (title, value) in twins.items():
        if find(config, key) not in (None, "auto", value):
            clashes.append(f"{key} is {find(config, key)}, but {title} is {value}")
    if str(kind := find(config, "optimizer.type")).lower() not in ("none", "adam", "adamw"):
        clashes.append(f"optimizer.type is {kind}, but --optim chooses the optimizer")
    if clashes:
        raise UserError(f"{name} contradicts the flags: {'; '.join(clashes)}. Remove it there, or change the flag.")


def _unread_keys(config: dict[str, Any], name: str) -> list[str]:
    """Return the top-level keys that DeepSpeed ignores. It accepts any, so its parser is run, to see which it reads."""
    from deepspeed import DeepSpeedConfig

    asked = set()

    class Watched(dict):
        def get(self, key: str, default: Any = None) -> Any:
            asked.add(key)
            return super().get(key, default)

        def __getitem__(self, key: str) -> Any:
            asked.add(key)
            return super().__getitem__(key)

    known = copy.deepcopy(config)  # "auto" is filled in once the model is there
    known["zero_optimization"] = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    try:
        DeepSpeedConfig(Watched(known))
    except Exception as error:  # pydantic's, its own, and bare assertions
        cause = " ".join(str(error).partition("[type=")[0].split())
        raise UserError(
            f"DeepSpeed refuses {name}: {cause or first_line(error)}. Correct or remove that key."
        ) from None
    return [key for key in config if key not in asked]
