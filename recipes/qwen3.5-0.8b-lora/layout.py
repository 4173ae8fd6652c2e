"""Naming the adapter's weights as the base checkpoint names its own. A server skips those that it can't place."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import load, save_file
from transformers import AutoConfig

from ascend_recipes.base import patches
from ascend_recipes.models import weight_names


def save_like(model: PeftModel, base: str) -> None:
    """Make the model save its adapter under the names of the checkpoint in `base`, in checkpoints too."""
    if hasattr(AutoConfig.from_pretrained(base, trust_remote_code=False), "vision_config"):
        patches.bind(model, "save_pretrained", _save_beside_a_tower)


def _save_beside_a_tower(model: PeftModel, folder: str, **options: Any) -> None:
    type(model).save_pretrained(model, folder, **options)
    path = Path(folder, "adapter_model.safetensors")
    renamed = {weight_names.beside_a_tower(name): weight for name, weight in load(path.read_bytes()).items()}
    save_file(renamed, path, {"format": "pt"})
