"""DeepSpeed's ZeRO configs: finding one, completing it from the run's settings, and starting its group over HCCL."""

import copy
import json
import os
import re
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from ascend_recipes.base import upstream
from ascend_recipes.base.commands import missing_extra
from ascend_recipes.base.console import UserError, first_line, say, some
from ascend_recipes.base.host import LOOPBACK
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.data.files import opening
from ascend_recipes.devices import rendezvous, safe_loading
from ascend_recipes.memory.sharding import Sharding
from common import HOME

CONFIGS = HOME / "ds_configs"
_BATCH, _ACCUMULATION, _STEP = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
_FLAG_FOR = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}


class ZeroConfigs:
    """Reads a config by its path or, from whichever folder the run starts in, by the name of one of ours.

    A copied recipe has its own `ds_configs`, which its user may edit. `recipe_folder` is where that is looked for.
    """

    def __init__(self, recipe_folder: Path) -> None:
        folders = CONFIGS, recipe_folder / CONFIGS.name
        self._named = {path.stem: path for folder in folders for path in sorted(folder.glob("*.json"))}
        self._sections: dict[str, dict[str, Any]] = {}

    def read(self, name: str) -> dict[str, Any]:
        """Return a fresh copy of the config. Raises `UserError` unless it is JSON with a ZeRO stage."""
        path = Path(name).expanduser()
        if not path.is_file() and str(path.parent) in (".", "ds_configs"):
            path = self._named.get(path.stem, path)
        remedy = f"Give a JSON file, or one of {some(self._named)}."
        try:
            text = opening.text_of_file(path, None, say)
            text = re.sub(r"(?m)^[ \t]*(//|#).*", "", text)  # tutorials begin a config with its name, as a comment
            # Only plain types: DeepSpeed pickles the config into each checkpoint, which must open without our package.
            config = json.loads(text, object_pairs_hook=_without_repeats)
        except OSError as error:
            raise UserError(f"--deepspeed {name}: {error.strerror}. {remedy}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"--deepspeed {name} is not valid JSON: {first_line(error)}. {remedy}") from None
        if find(config, "zero_optimization.stage") not in (1, 2, 3):
            raise UserError(f"--deepspeed {name} has no zero_optimization.stage from 1 to 3. {remedy}")
        return config

    def stage(self, name: str) -> int:
        return self._section(name)["stage"]

    def sharding(self, name: str, hidden_size: int) -> Sharding:
        """Return what the config means for the memory of a model of that width."""
        section = self._section(name)

        def size(key: str, default: float, auto: float = 0) -> float:
            """Return the number, or what transformers makes of "auto". DeepSpeed refuses any other text later."""
            value = section.get(key, default)
            return value if isinstance(value, int | float) else auto or default

        return Sharding(
            stage=section["stage"],
            offloads_optimizer=find(section, "offload_optimizer.device") in ("cpu", "nvme"),
            offloads_weights=find(section, "offload_param.device") in ("cpu", "nvme") and section["stage"] == 3,
            bucket=size("reduce_bucket_size", 5e8, hidden_size**2),
            prefetch=size("stage3_prefetch_bucket_size", 5e7, 0.9 * hidden_size**2),
            live=min(size("stage3_max_live_parameters", 1e9), size("stage3_max_reuse_distance", 1e9)),
            group=size("sub_group_size", 1e9),
        )

    def as_flags(self, name: str, batch_size: int, cards: int) -> dict[str, Any]:
        """Return the flags to which the config gives a value. `batch_size` serves where it has none of its own."""
        config = self.read(name)
        found = {flag: find(config, key) for key, flag in _FLAG_FOR.items() if _is_a_number(find(config, key))}
        betas = find(config, "optimizer.params.betas")
        if isinstance(betas, list) and len(betas) == 2 and all(map(_is_a_number, betas)):
            found["adam_beta1"], found["adam_beta2"] = betas
        for section, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
            if find(config, f"{section}.enabled") is True:
                found["dtype"] = precision
        step, in_a_pass = config.get("train_batch_size"), found.get("per_device_train_batch_size", batch_size) * cards
        if isinstance(step, int) and in_a_pass > 0 and step % in_a_pass == 0:
            found.setdefault("gradient_accumulation_steps", step // in_a_pass)
        return found

    def require_shardable(self, name: str, quantize: str) -> None:
        if self.stage(name) == 3 and quantize != "none":
            raise UserError(
                "ZeRO-3 can't spread a quantised model over cards. Pass --quantize none, or no --deepspeed."
            )

    def _section(self, name: str) -> dict[str, Any]:
        """Return `zero_optimization`. It is read once, since the plan asks thousands of times."""
        if name not in self._sections:
            self._sections[name] = self.read(name)["zero_optimization"]
        return self._sections[name]


def _is_a_number(value: Any) -> bool:
    return type(value) in (int, float)


def find(config: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return dict(pairs)


def require_installed() -> None:
    if missing := missing_extra("deepspeed", "deepspeed"):
        raise UserError(f"--deepspeed {missing}")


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


def start_process_group(device_type: str, backend: str | None, timeout_seconds: int) -> None:
    """Start the process group as DeepSpeed wants it. All ranks must call this."""
    import deepspeed

    safe_loading.restrict_deepspeed()
    upstream.require(deepspeed.ops, "__compatible_ops__")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, it would compile for two minutes
    warnings.filterwarnings("ignore", ".*(reduce_scatter_tensor|all_gather_into_tensor)", FutureWarning)  # at each call
    if "RANK" not in os.environ:  # one process needs no launcher, but DeepSpeed reads a launcher's variables
        os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(rendezvous.listen_on_the_loopback()))
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    timeout = timedelta(seconds=timeout_seconds)
    deepspeed.init_distributed(backend or _BACKENDS[device_type], auto_mpi_discovery=False, timeout=timeout)
