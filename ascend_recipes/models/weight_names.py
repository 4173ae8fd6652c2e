"""The two names of a text model's weight: in a model of its own, and in a checkpoint that also has a vision tower."""

import re
from pathlib import Path

from torch.nn import Module

from ascend_recipes.base.fetching.model_files import read_json

_TEXT_MODEL = "language_model"


def beside_a_tower(name: str) -> str:
    """Return the name that a model's or an adapter's weight has beside a vision tower. The head's stays as it is."""
    return re.sub(r"^(base_model\.model\.)?model\.", rf"\g<0>{_TEXT_MODEL}.", name)


def text_only(name: str) -> str:
    """Return the name that a weight has when only the text model is loaded."""
    return name.replace(f".{_TEXT_MODEL}.", ".")


def is_beside_a_tower(folder: str | Path) -> bool:
    """Whether the checkpoint in this folder has a vision tower."""
    return "vision_config" in read_json(Path(folder, "config.json"))


def has_a_tower(model: Module) -> bool:
    """Whether a loaded model names its weights as `beside_a_tower` does."""
    return any(name.endswith(f".{_TEXT_MODEL}") for name, _ in model.named_modules())
