"""What an edited script really trains with, where that is not what its flags say."""

import json
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel
from transformers import TrainingArguments

from ascend_recipes.base.console import UserError, some
from ascend_recipes.base.fetching import adapter_config
from ascend_recipes.models import adapters
from ascend_recipes.runs.folder.checkpoint import damaged_file
from ascend_recipes.runs.options import stock_flags

_FLAG_FOR = {
    "r": "lora_rank",
    "use_rslora": "lora_variant",
    "use_dora": "lora_variant",
    "trainable_token_indices": "add_tokens",
    "target_modules": "lora_targets",
    "target_parameters": "lora_targets",
}
# Arguments of Trainer that would have no effect here, each with what to do instead.
_NOT_HONOURED = {
    "compute_metrics": (
        "evaluation never holds the logits. Name a score with --metric_for_best_model, or compute your own in a "
        "callback's on_evaluate"
    ),
    "preprocess_logits_for_metrics": "evaluation never holds the logits. Leave it out",
    "compute_loss_func": "a step never holds the logits. Write an Objective, as docs/code.md shows",
    "data_collator": "samples are packed without padding. Leave it out, or give a `builder` of your own",
    "model_init": "the run is planned for one model. Leave it out, and start one run for each trial",
}
# Refused flags whose fields are on by default, or that we or transformers set.
_FILLED_IN = """average_tokens_across_devices eval_do_concat_batches dataloader_in_order length_column_name hub_strategy
    accelerator_config fsdp_config use_cache save_on_each_node logging_nan_inf_filter"""


def refuse_unhonoured(arguments: dict[str, Any]) -> None:
    """Refuse those of Trainer's arguments that our steps would ignore."""
    for name, instead in _NOT_HONOURED.items():
        if arguments.get(name) is not None:
            raise UserError(f"The trainer can't honour {name}, since {instead}.")


def refuse_unsupported(args: TrainingArguments) -> None:
    """Refuse the fields of `args` that a script has switched on, and that are refused as flags."""
    for name, reason in stock_flags.REFUSED.items():
        value = getattr(args, name, None)
        if name not in _FILLED_IN.split() and value and not stock_flags.is_off(value):
            raise UserError(f"The trainer can't honour {name}: {reason}. Leave it out of train.py.")


def lora_flags(lora: LoraConfig) -> dict[str, Any]:
    """Return the flags that say what this config does, for the checkpoints and the summary."""
    targets = lora.target_modules
    if not isinstance(targets, str):
        targets = sorted([*(targets or ()), *(lora.target_parameters or ())])
    variant = "dora" if lora.use_dora else "rslora" if lora.use_rslora else "plain"
    shape = {"lora_rank": lora.r, "lora_alpha": lora.lora_alpha, "lora_dropout": lora.lora_dropout}
    return shape | {"lora_targets": targets, "lora_variant": variant}


def lora_of(model: PeftModel) -> dict[str, Any]:
    """Return all that the model's adapter config decides, as JSON has it."""
    saved = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
    return _decisive(saved) | {"target_modules": sorted(model.base_model.targeted_module_names)}


def changes_since(model: PeftModel, checkpoint: Path) -> list[str]:
    """Return the settings in which the model's adapter differs from the checkpoint's, named as their flags are."""
    now = lora_of(model)
    earlier = _decisive(adapter_config.read(checkpoint)) | {"target_modules": now["target_modules"]}
    if changed := _differing(earlier, now):
        return changed
    if damaged_file(checkpoint, prefix="adapter_model"):  # it will be set aside, and the one before it compared
        return []
    return [] if adapters.fits(model, str(checkpoint)) else ["lora_targets"]


def require_as_planned(model: PeftModel, planned: dict[str, Any]) -> None:
    """Refuse a model whose adapter is not the one that the run was planned and checked for."""
    if changed := _differing(planned, lora_of(model)):
        raise UserError(
            f"The model's adapter differs from the LoraConfig that `recipe.start` got, in {some(changed)}. In "
            "train.py, give both the same config."
        )


def optimizer_of(trainer: Any) -> dict[str, Any]:
    """Return the optimizer and the schedule that the script has given the trainer, if it has."""
    given: dict[str, Any] = {}
    if trainer.optimizer:
        groups = [
            {name: value for name, value in group.items() if isinstance(value, int | float | tuple)}
            for group in trainer.optimizer.param_groups
        ]
        given["optimizer"] = [type(trainer.optimizer).__name__, groups]
    if trainer.optimizer_cls_and_kwargs:
        kind, options = trainer.optimizer_cls_and_kwargs
        given["optimizer"] = [kind.__name__, {name: value for name, value in options.items() if name != "params"}]
    if trainer.lr_scheduler:
        given["lr_scheduler"] = type(trainer.lr_scheduler).__name__
    return given


def _decisive(config: dict[str, Any]) -> dict[str, Any]:
    """Return what a saved config decides about training, other than which layers it adapts."""
    found = {name: config.get(name) for name in ("r", "lora_alpha", "lora_dropout")} | adapter_config.extras(config)
    if setting := adapter_config.changes_the_base(config):
        found["init_lora_weights"] = setting
    if modules := found.get("modules_to_save"):
        found["modules_to_save"] = sorted(set(modules))
    return found


def _differing(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    names = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    return list(dict.fromkeys(_FLAG_FOR.get(name, name) for name in names))
