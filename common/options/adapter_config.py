"""What a saved adapter's config says. It needs no torch."""

import json
from pathlib import Path
from typing import Any

from common.base.console import UserError, first_line
from common.readers.columns import Remembered

ROUTED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")  # stacked weights, in the order in which PEFT wraps them
_NOT_PLAIN_LORA = (
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
)
# Values of `init_lora_weights` that leave the base as it is. PiSSA, OLoRA, CorDA, Astra, LoRA-GA and LoftQ change it.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
GIVE = "Give the output folder of a finished LoRA run, or one of its checkpoint-N folders."


def settings(folder: str) -> dict[str, Any]:
    """Return the adapter's model and shape, and a finished run's quantisation and way of reading data, as flags."""
    try:
        config = json.loads(Path(folder, "adapter_config.json").expanduser().read_bytes())
        if unusual(config):
            raise ValueError("it is not plain LoRA")
        targets, model = config["target_modules"], config.get("base_model_name_or_path")
        targets = targets if isinstance(targets, str) else sorted([*targets, *(config.get("target_parameters") or ())])
        shape = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
        if (summary := Path(folder, "summary.json").expanduser()).is_file():
            run = json.loads(summary.read_bytes())["settings"]
            shape |= {name: run.get(name) for name in ("quantize", "system", "tools")}
            shape["columns"] = Remembered(run.get("columns") or {})
        return shape | {"lora_targets": targets, "model": model, "yarn_factor": _yarn_factor(Path(folder).expanduser())}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"--adapter {folder} can't be read: {first_line(error)}. {GIVE}") from None


def _yarn_factor(folder: Path) -> float | None:
    """Return the factor of a finished run or of a checkpoint. An adapter's own config does not record it."""
    for name, section in (("summary.json", "settings"), ("complete.json", "run")):
        if (folder / name).is_file():
            return json.loads((folder / name).read_bytes())[section].get("yarn_factor")
    return None


def unusual(config: dict[str, Any]) -> str:
    """Return the setting that makes an adapter more than plain LoRA, or nothing.

    Raises `UserError` for one that was trained on a changed base: its tensors look plain, but fit no base that we load.
    """
    if config["peft_type"] != "LORA":
        return config["peft_type"]
    if setting := changes_the_base(config):
        raise UserError(
            f"This adapter was made with {setting}, which changes the base's weights, so it is not plain LoRA and "
            "would be wrong on the original base. Merge it with PEFT's merge_and_unload, and give the result as "
            "--model. Except for LoftQ and KaSA, PEFT can also convert it to plain LoRA: pass "
            "path_initial_model_for_weight_conversion to save_pretrained."
        )
    if set(config.get("target_parameters") or ()) - set(ROUTED_EXPERTS):
        return "target_parameters"
    return next(filter(config.get, _NOT_PLAIN_LORA), "")


def changes_the_base(config: dict[str, Any]) -> str:
    """Return the setting of a LoRA config with which PEFT rewrites the base's weights, or nothing."""
    if config.get("kasa_config") is not None:
        return "kasa_config"
    init = str(config.get("init_lora_weights") or False)
    return "" if init.lower() in _INITS_THAT_KEEP_THE_BASE else f"init_lora_weights={init}"
