"""What a command must have in common with a checkpoint's run, in order to continue it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ascend_recipes.base import score_names
from ascend_recipes.base.console import UserError, some
from ascend_recipes.base.fetching.model_files import (
    ModelSource,
    has_weights,
    sample_of_an_adapter,
    sample_of_later_shards,
    sample_of_weights,
)
from ascend_recipes.data.batches.sampler import samples_in_a_step
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.runs.folder.run_folder import ELSEWHERE

# A checkpoint would overrule a change to these fields of `TrainingArguments`, or no longer fit.
_FIXED = """learning_rate lr_scheduler_type warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon seed
    data_seed train_sampling_strategy dataloader_drop_last bf16 fp16"""
_FOLLOW_THE_HELDOUT_LOSS = ("reduce_lr_on_plateau", "greedy")  # schedules that each evaluation moves
_LORA_SHAPE = ("lora_rank", "lora_alpha", "lora_targets", "lora_variant")
_OF_LORA = (*_LORA_SHAPE, "lora_dropout")
_MODEL_FILES = ("model config", "model weights", "model shards")
_SHAPE = (*_LORA_SHAPE, "add_tokens", "model", *_MODEL_FILES)  # what saved weights must fit
EDITS = "edits in the script"  # the further setting that has what `edits_in` gives
OBJECTIVE_CLASS = "class of objective"  # a further setting, since a subclass may inherit its name
NEXT_TOKEN = "next_token"  # the objective of a checkpoint that names none
# What a marker means if it lacks the key.
_WHERE_UNSTATED = {"quantize": "none", "adapter": "", "ZeRO stage": 0, "objective": NEXT_TOKEN, "yarn_factor": None}
_WHERE_UNSTATED |= {"lora_variant": "plain", "add_tokens": None, "tokens_per_step": None, "max_image_tokens": None}


@dataclass(frozen=True)
class Tuning:
    """What is trained, and toward what. Each field but the objective's is the flag of that name."""

    quantize: str = "none"
    adapter: str | None = None
    lora_rank: int | None = None
    lora_alpha: int | None = None
    lora_targets: str | list[str] | None = None
    objective: str = NEXT_TOKEN
    lora_dropout: float | None = None
    yarn_factor: float | None = None
    objective_settings: dict[str, Any] = field(default_factory=dict)
    lora_variant: str | None = None
    add_tokens: list[str] | None = None
    tokens_per_step: int | None = None
    max_image_tokens: int | None = None


@dataclass(frozen=True)
class RunIdentity:
    model: ModelSource
    settings: dict[str, Any]
    further_settings: dict[str, Any] = field(default_factory=dict)  # which a marker keeps apart, and older ones lack
    # Compares the real adapter's config with a checkpoint's own. Without it, the marker's flags are compared.
    lora_changes: Callable[[Path], list[str]] | None = None

    @classmethod
    def of(
        cls, model: ModelSource, tuning: Tuning, args: TrainingArguments, data: Data, step_cards: int | None = None
    ) -> "RunIdentity":
        """Describe a run. Its step is that of `step_cards`, where those are not the cards that it runs on."""
        settings = {
            "data": data.fingerprint(),
            "step size": samples_in_a_step(args),
            "quantize": tuning.quantize,
            "adapter": Path(tuning.adapter or "").name,
            "ZeRO stage": args.deepspeed_plugin.zero_stage if args.deepspeed else 0,
            "lora_rank": tuning.lora_rank,
            "lora_alpha": tuning.lora_alpha,
            "lora_targets": tuning.lora_targets,
            **{name: getattr(args, name) for name in _FIXED.split()},
            "world_size": step_cards or args.world_size,
        }
        if tuning.objective != NEXT_TOKEN:  # or release 0.1, which lacks the key, could not read the marker
            settings["objective"] = tuning.objective
        for name in ("yarn_factor", "lora_variant", "add_tokens", "tokens_per_step", "max_image_tokens"):
            if (value := getattr(tuning, name)) and value != _WHERE_UNSTATED[name]:
                settings[name] = value
        further = {
            "lora_dropout": tuning.lora_dropout,
            "max_grad_norm": args.max_grad_norm,
            "metric_for_best_model": score_names.chosen(args.metric_for_best_model),
            "lr_scheduler_kwargs": json.loads(json.dumps(args.lr_scheduler_kwargs or {}, default=str)),  # as read back
            **tuning.objective_settings,
            **data.rules(),
        }
        if tuning.adapter:
            further["start adapter weights"] = sample_of_an_adapter(tuning.adapter)
        if args.lr_scheduler_type in _FOLLOW_THE_HELDOUT_LOSS:
            further |= {name: getattr(args, name) for name in ("eval_strategy", "eval_steps", "eval_delay")}
        return cls(model, settings, further)

    @property
    def step_size(self) -> int:
        """The samples in a step, over all cards."""
        return _with_the_whole_step(self.settings)["step size"]

    def describe(self) -> dict[str, Any]:
        """Return what a checkpoint's marker records. The sample of the weights is empty until they are fetched."""
        folder = self.model.folder()
        return {
            "model": Path(self.model.name).name,
            "model config": hashlib.sha256((folder / "config.json").read_bytes()).hexdigest(),
            "model weights": sample_of_weights(folder),
            **({"model shards": shards} if (shards := sample_of_later_shards(folder)) else {}),
            **self.settings,
        }

    def require_same(self, checkpoint: Path, recorded: dict[str, Any]) -> None:
        """Refuse a checkpoint whose marker describes another run."""
        now = _with_the_whole_step(_WHERE_UNSTATED | self.describe() | self.further_settings)
        earlier = _with_the_whole_step(_WHERE_UNSTATED | recorded)
        if not now["model weights"]:
            earlier.pop("model weights", None)
        if not has_weights(self.model.folder()):  # a download that was cut short has only some
            earlier.pop("model shards", None)
        if earlier.get("model weights"):  # they and the config tell the model, whatever its folder is called
            del earlier["model"]
        if earlier["objective"] != now["objective"]:  # which says it already
            earlier.pop(OBJECTIVE_CLASS, None)
        skipped = (EDITS, *_OF_LORA) if self.lora_changes else (EDITS,)
        changed = [name for name in earlier if name not in skipped and not _is_same(name, earlier[name], now.get(name))]
        if self.lora_changes and not set(_MODEL_FILES) & set(changed):
            is_an_adapter = (checkpoint / "adapter_config.json").exists()
            changed += self.lora_changes(checkpoint) if is_an_adapter else ["lora_rank"]
        refuse_changes(checkpoint, list(dict.fromkeys(changed)))

    def edits_in(self, args: TrainingArguments, step_size: int, more: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a script has changed in its trainer's `args` since this was made, with `more`, as JSON has it."""
        at_first = self.settings | self.further_settings
        now = {name: getattr(args, name) for name in (*_FIXED.split(), "max_grad_norm")}
        now["step size"] = step_size // self.settings["world_size"]
        now["lr_scheduler_kwargs"] = args.lr_scheduler_kwargs or {}
        now = json.loads(json.dumps(now | dict(more), default=str))
        return {name: value for name, value in now.items() if value != at_first.get(name)}


def refuse_changes(checkpoint: Path, changed: list[str]) -> None:
    """Refuse to continue a checkpoint if any of its settings have changed, and name the ways on."""
    if changed:
        message = f"{checkpoint} is of a run with another {some(changed)}. {ELSEWHERE}, or repeat that run's command."
        if not any(name in _SHAPE for name in changed):
            message += f" {starting_from(checkpoint)}"
        if changed == ["data"]:
            message += " If you have upgraded, and the files are the same, see CHANGELOG.md for how to go on."
        raise UserError(message)


def starting_from(checkpoint: Path) -> str:
    """Return the advice for a checkpoint that can't be continued."""
    flag = "--adapter" if (checkpoint / "adapter_config.json").exists() else "--model"
    return f"To start the new run from its weights, add {flag} {checkpoint}."


def _with_the_whole_step(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with the step of all cards together, which is what the result depends on."""
    others = {name: value for name, value in settings.items() if name != "world_size"}
    return others | {"step size": settings["step size"] * settings.get("world_size", 1)}


def _is_same(name: str, earlier: Any, now: Any) -> bool:
    """Whether two values of a setting mean the same. The order of LoRA's targets has no effect."""
    if name == "lora_targets" and isinstance(earlier, list) and isinstance(now, list):
        return set(earlier) == set(now)
    return bool(earlier == now)
