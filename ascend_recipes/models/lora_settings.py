"""The settings of the adapter that a script really makes, which an edit may set apart from its flags."""

import json
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel

from ascend_recipes.base.console import UserError, some
from ascend_recipes.base.fetching import adapter_config
from ascend_recipes.models import adapters
from ascend_recipes.runs.folder.checkpoint import damaged_file

_FLAG_FOR = {
    "r": "lora_rank",
    "use_rslora": "lora_variant",
    "use_dora": "lora_variant",
    "trainable_token_indices": "add_tokens",
    "target_modules": "lora_targets",
    "target_parameters": "lora_targets",
}


def as_flags(lora: LoraConfig) -> dict[str, Any]:
    """Return the flags that say what this config does, for the checkpoints and the summary."""
    targets = lora.target_modules
    if not isinstance(targets, str):
        targets = sorted([*(targets or ()), *(lora.target_parameters or ())])
    variant = "dora" if lora.use_dora else "rslora" if lora.use_rslora else "plain"
    shape = {"lora_rank": lora.r, "lora_alpha": lora.lora_alpha, "lora_dropout": lora.lora_dropout}
    return shape | {"lora_targets": targets, "lora_variant": variant}


def of(model: PeftModel) -> dict[str, Any]:
    """Return all that the model's adapter config decides, as JSON has it."""
    saved = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
    return _decisive(saved) | {"target_modules": sorted(model.base_model.targeted_module_names)}


def changes_since(model: PeftModel, checkpoint: Path) -> list[str]:
    """Return the settings in which the model's adapter differs from the checkpoint's, named as their flags are."""
    now = of(model)
    earlier = _decisive(adapter_config.read(checkpoint)) | {"target_modules": now["target_modules"]}
    if changed := _differing(earlier, now):
        return changed
    if damaged_file(checkpoint, prefix="adapter_model"):  # it will be set aside, and the one before it compared
        return []
    return [] if adapters.fits(model, str(checkpoint)) else ["lora_targets"]


def require_as_planned(model: PeftModel, planned: dict[str, Any]) -> None:
    """Refuse a model whose adapter is not the one that the run was planned and checked for."""
    if changed := _differing(planned, of(model)):
        raise UserError(
            f"The model's adapter differs from the LoraConfig that `recipe.start` got, in {some(changed)}. In "
            "train.py, give both the same config."
        )


def _decisive(config: dict[str, Any]) -> dict[str, Any]:
    """Return what a saved config decides about training, other than which layers it adapts."""
    found: dict[str, Any] = {name: config.get(name) for name in ("r", "lora_alpha", "lora_dropout")}
    found |= adapter_config.extras(config)
    if setting := adapter_config.changes_the_base(config):
        found["init_lora_weights"] = setting
    for name in found.keys() & {"modules_to_save", "target_parameters"}:  # PEFT saves them in any order
        found[name] = sorted(set(found[name]))
    return found


def _differing(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    names = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    return list(dict.fromkeys(_FLAG_FOR.get(name, name) for name in names))
