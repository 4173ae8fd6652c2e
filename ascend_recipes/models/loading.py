"""Making transformers' model from a config or a folder. Only a recipe makes a `from_pretrained` call of its own.

The class is the language model of the `model_type` that the config records. Of a checkpoint that also has a vision
tower, that is the text model alone. No code from the model's folder is run.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ascend_recipes.base.fetching import model_files
from ascend_recipes.devices import hardware


def from_config(config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Return a model with random weights, or with none on the meta device. `options` go to transformers."""
    return AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)


def from_folder(folder: str | Path, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """Return the model in `folder`, and raise `UserError` if its files are damaged. `options` go to transformers."""
    hardware.keep_bars_out_of_a_log()
    with model_files.loading(str(folder)):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False, **options)
