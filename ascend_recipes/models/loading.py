"""Making transformers' model from a config or a folder. Only a recipe makes a `from_pretrained` call of its own.

The class is the language model of the `model_type` that the config records. Of a checkpoint that also has a vision
tower, that is the text model alone, unless the tower is asked for or transformers has no such class. No code from the
model's folder is run.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.pictures.formats import ONLY_WITH_A_TOWER
from ascend_recipes.devices import hardware

_THAT_WRITE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # endings of a class's name


def require_a_language_model(folder: str) -> None:
    """Refuse a sound model of a kind that can't be trained here, and say which kind it is."""
    with model_files.loading(folder):
        config = model_files.read_json(Path(folder, "config.json"))
    if config.get("model_type") in ONLY_WITH_A_TOWER:
        raise UserError(
            f"The model in {folder} is a model for pictures ({config['model_type']}). Train it with the recipe "
            "qwen3-vl-4b-lora, which takes rows of text too."
        )
    if kind := _other_kind(config):
        raise UserError(
            f"The model in {folder} is {kind}, which these recipes can't train. Give a model that writes text, such as "
            "Qwen/Qwen2.5-7B-Instruct. docs/models.md lists the families."
        )


def _other_kind(config: dict[str, Any]) -> str:
    """Return what the model of this config is, unless it is a language model that transformers has."""
    model_type, classes = config.get("model_type"), config.get("architectures") or []
    if not isinstance(model_type, str):  # whoever loads the config says what is wrong with it
        return ""
    if model_type not in CONFIG_MAPPING:
        return f"of a type that the installed transformers lacks ({model_type})"
    if config.get("is_encoder_decoder"):
        return f"an encoder with a decoder ({model_type})"
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "vision_config" in config:
        return f"a model for pictures ({model_type})"
    writes = not classes or any(str(name).endswith(_THAT_WRITE) for name in classes)
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not writes:
        return (
            f"an encoder, a classifier or another model that writes no text ({classes[0] if classes else model_type})"
        )
    return ""


def from_config(config: PreTrainedConfig, with_tower: bool = False, **options: Any) -> PreTrainedModel:
    """Return a model with random weights, or with none on the meta device. `options` go to transformers."""
    return _auto_class(config.model_type, with_tower).from_config(config, trust_remote_code=False, **options)


def from_folder(folder: str | Path, dtype: torch.dtype, with_tower: bool = False, **options: Any) -> PreTrainedModel:
    """Return the model in `folder`, and raise `UserError` if its files are damaged. `options` go to transformers."""
    hardware.keep_bars_out_of_a_log()
    with model_files.loading(str(folder)):
        kind = _auto_class(model_files.read_json(Path(folder, "config.json")).get("model_type"), with_tower)
        return kind.from_pretrained(folder, dtype=dtype, trust_remote_code=False, **options)


def _auto_class(model_type: str | None, with_tower: bool) -> Any:
    return AutoModelForImageTextToText if with_tower or model_type in ONLY_WITH_A_TOWER else AutoModelForCausalLM
