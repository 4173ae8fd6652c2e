"""What a saved adapter's config says. It needs no torch."""

import json
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.base.parser import Remembered

ROUTED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")  # stacked weights, in the order in which PEFT wraps them
VOCABULARY_MATRICES = ("embed_tokens", "lm_head")
VARIANTS = ("plain", "rslora", "dora")
# Whatever these say, the adapter computes plain LoRA. A setting that PEFT gains later is not here, and so is an extra.
_PLAIN = """peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode runtime_config
    r lora_alpha lora_dropout target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out
    init_lora_weights eva_config megatron_core qalora_group_size"""
# Values of `init_lora_weights` that leave the base as it is. PiSSA, OLoRA, CorDA, Astra, LoRA-GA and LoftQ change it.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
GIVE = "Give the output folder of a finished LoRA run, or one of its checkpoint-N folders."


def read(folder: str | Path) -> dict[str, Any]:
    return json.loads(Path(folder, "adapter_config.json").expanduser().read_bytes())


def settings(folder: str) -> dict[str, Any]:
    """Return the adapter's model and shape, and a finished run's quantisation and way of reading data, as flags."""
    try:
        config = read(folder)
        require_the_original_base(config)
        targets, model = config["target_modules"], config.get("base_model_name_or_path")
        targets = targets if isinstance(targets, str) else sorted([*targets, *(config.get("target_parameters") or ())])
        shape = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"], "lora_targets": targets}
        shape["lora_variant"] = "dora" if config.get("use_dora") else "rslora" if config.get("use_rslora") else None
        recorded = _recorded_beside(Path(folder).expanduser())
        if Path(folder, "summary.json").expanduser().is_file():
            shape |= {name: recorded.get(name) for name in ("quantize", "system", "tools")}
            shape["columns"] = Remembered(recorded.get("columns") or {})
        return shape | {"model": model} | {name: recorded.get(name) for name in ("yarn_factor", "add_tokens")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"--adapter {folder} can't be read: {first_line(error)}. {GIVE}") from None


def _recorded_beside(folder: Path) -> dict[str, Any]:
    """Return the settings of a finished run or of a checkpoint, which an adapter's own config does not all record."""
    for name, section in (("summary.json", "settings"), ("complete.json", "run")):
        if (folder / name).is_file():
            return json.loads((folder / name).read_bytes())[section]
    return {}


def extras(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that make an adapter other than plain LoRA. `config` is a saved one, or `vars` of PEFT's."""
    if config["peft_type"] != "LORA":
        return {"peft_type": config["peft_type"]}
    found = {name: value for name, value in config.items() if value and name not in _PLAIN.split()}
    if found.get("bias") == "none":
        del found["bias"]
    if set(found.get("target_parameters", ())) <= set(ROUTED_EXPERTS):
        found.pop("target_parameters", None)
    return {name: value for name, value in found.items() if not name.startswith("_")}


def unusual(config: dict[str, Any]) -> str:
    """Return the setting that makes an adapter more than plain LoRA, or nothing.

    Raises `UserError` for one that was trained on a changed base.
    """
    if config["peft_type"] != "LORA":
        return config["peft_type"]
    require_the_original_base(config)
    return next(iter(extras(config)), "")


def require_the_original_base(config: dict[str, Any]) -> None:
    """Refuse an adapter that was trained on a changed base: its tensors look plain, but fit no base that we load."""
    if setting := changes_the_base(config):
        raise UserError(
            f"This adapter was made with {setting}, which changes the base's weights, so it is not plain LoRA and "
            "would be wrong on the original base. Merge it with PEFT's merge_and_unload, and give the result as "
            "--model. Except for LoftQ and KaSA, PEFT can also convert it to plain LoRA: pass "
            "path_initial_model_for_weight_conversion to save_pretrained."
        )


def changes_the_base(config: dict[str, Any]) -> str:
    """Return the setting of a LoRA config with which PEFT rewrites the base's weights, or nothing."""
    if config.get("kasa_config") is not None:
        return "kasa_config"
    init = str(config.get("init_lora_weights") or False)
    return "" if init.lower() in _INITS_THAT_KEEP_THE_BASE else f"init_lora_weights={init}"
