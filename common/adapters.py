"""Reading a saved adapter: for a run that starts from it, resumes, or goes back to its best checkpoint."""

import copy
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from common import quantize
from common.console import UserError, first_line, say

_NOT_PLAIN_LORA = (
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "target_parameters",
)
_GIVE = "Give the output folder of a finished LoRA run, or one of its checkpoint-N folders."


def settings(folder: str) -> dict[str, Any]:
    """The adapter's model and shape, and a finished run's quantisation, system prompt and tools, as flags."""
    try:
        config = json.loads(Path(folder, "adapter_config.json").expanduser().read_bytes())
        if unusual(config):
            raise ValueError("it is not plain LoRA")
        targets, model = config["target_modules"], config.get("base_model_name_or_path")
        shape = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
        if (summary := Path(folder, "summary.json").expanduser()).is_file():
            run = json.loads(summary.read_bytes())["settings"]
            shape |= {name: run.get(name) for name in ("quantize", "system", "tools")}
        return shape | {"lora_targets": targets if isinstance(targets, str) else sorted(targets)} | {"model": model}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"--adapter {folder} can't be read: {first_line(error)}. {_GIVE}") from None


def unusual(config: dict[str, Any]) -> str:
    """What makes an adapter more than plain LoRA, or nothing."""
    return next(filter(config.get, _NOT_PLAIN_LORA), "") if config["peft_type"] == "LORA" else config["peft_type"]


def outline(weightless: PreTrainedModel, lora: LoraConfig, flags: Namespace) -> PeftModel:
    """The adapted model without its weights. An earlier adapter that would not fit it is refused."""
    quantize.import_without_the_hub()
    with torch.device("meta"):
        try:
            model = get_peft_model(copy.deepcopy(weightless), copy.deepcopy(lora))
        except ValueError as error:
            raise UserError(
                f"PEFT can't put LoRA on this model: {first_line(error)}. Name other layers, as in --lora_targets "
                "q_proj,o_proj, or try --lora_dropout 0."
            ) from None
    if flags.adapter:
        earlier = settings(flags.adapter)
        if not fits(model, flags.adapter) or earlier["lora_alpha"] != lora.lora_alpha:
            raise UserError(
                f"--adapter {flags.adapter} does not fit this run: it is for {earlier['model']}, with rank "
                f"{earlier['lora_rank']} and alpha {earlier['lora_alpha']}. Give that --model, and leave out "
                "--lora_rank, --lora_alpha and --lora_targets."
            )
        say(f"Starting from the adapter in {flags.adapter}, which was trained on {earlier['model']}.")
    return model


def fits(model: PeftModel, folder: str) -> bool:
    """PEFT would leave a layer that the file lacks as it is, without an error."""
    both = get_peft_model_state_dict(model, save_embedding_layers=False), weights(folder)
    wanted, saved = ({name: weight.shape for name, weight in one.items() if "lora_" in name} for one in both)
    return wanted == saved


def load(model: PeftModel, folder: str) -> None:
    """Through the host. PEFT's own loader goes by way of card 0, from which an NPU may refuse to copy."""
    set_peft_model_state_dict(model, weights(folder))


def weights(folder: str) -> dict[str, torch.Tensor]:
    try:
        return load_file(Path(folder, "adapter_model.safetensors").expanduser(), device="cpu")
    except (OSError, SafetensorError) as error:
        raise UserError(f"The adapter in {folder} can't be read: {first_line(error)}. {_GIVE}") from None
