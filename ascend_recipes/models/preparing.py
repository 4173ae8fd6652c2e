"""Checking a model before it is loaded, and making it ready for the device afterwards."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from torch.nn import Embedding, Linear
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.pytorch_utils import Conv1D

from ascend_recipes.base import host
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import model_checks, model_files, yarn
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.samples.vocabulary import learnt_stops, stop_ids
from ascend_recipes.devices import hardware, quantize
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import model_parts
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.memory.pictures import TowerShape
from ascend_recipes.models.families.known import family_of
from ascend_recipes.models.loading import from_config, require_a_language_model
from ascend_recipes.models.towers.tower import Tower

# Takes the model, the longest sequence, `--plain`, the device and the run's choices, as `Family.enable` does.
Enable = Callable[[Any, int, bool, Any, OperatorChoices | None], FastPath]


def without_weights(
    folder: str, tokenizer: PreTrainedTokenizerBase, longest: int, yarn_factor: float | None = None
) -> PreTrainedModel:
    """Build the model on the meta device, which costs no memory and no download, and check that it suits the data.

    For a tokenizer that writes pictures, the tower is taken out, and leaves its `tower_shape` behind.
    """
    if not Path(folder, "config.json").is_file():
        raise UserError(f"{folder} has no config.json. Give the base model's own folder, not an adapter's.")
    if not (with_tower := bool(formats.of(tokenizer))):
        require_a_language_model(folder)
    with model_files.loading(folder), torch.device("meta"):
        config = yarn.stretch(AutoConfig.from_pretrained(folder, trust_remote_code=False), yarn_factor)
        model = from_config(config, with_tower)
    if with_tower:
        model.tower_shape = TowerShape.of(config, count_parameters(Tower.taken_from(model).parts)[1])
    model_checks.require_suited(folder, config, len(tokenizer), longest)
    return model


def require_room_to_answer(model: PreTrainedModel, longest_prompt: int, max_new_tokens: int) -> None:
    """Refuse prompts whose answers would run past the last position that the model reads."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and longest_prompt + max_new_tokens > positions:
        raise UserError(
            f"The longest prompt has {longest_prompt:,} tokens and --max_new_tokens adds {max_new_tokens:,}, but this "
            f"model reads {positions:,}. Lower --max_new_tokens, or skip the longest prompts with a lower --max_length."
        )


def require_lora_targets(model: PreTrainedModel, lora: LoraConfig) -> None:
    """Refuse a target that the model lacks. PEFT accepts a misspelt name as long as another one matches."""
    if lora.is_prompt_learning:
        raise UserError("Prompt tuning is not supported: it adds positions that no sample has. Use a LoraConfig.")
    names = [name for name, module in model.named_modules() if isinstance(module, Linear | Embedding | Conv1D)]
    for target in () if isinstance(lora.target_modules, str) else lora.target_modules:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.split(".")[-1] for name in names}))
            raise UserError(f"--lora_targets: this model has no linear layer {target}. It has {known}.")


def device_map(device: Device) -> dict[str, torch.device] | None:
    """Return where `from_pretrained` puts the weights: on this process's card, unless ZeRO-3 spreads them."""
    return None if is_deepspeed_zero3_enabled() else {"": device.own}


@contextlib.contextmanager
def loading(folder: str, device: Device) -> Iterator[None]:
    """Wrap a `from_pretrained` call: explain a damaged file, and keep bf16 off a chip that lacks it."""
    with model_files.loading(folder, _is_a_mistake_in_the_block), hardware.converting_on_the_host(device):
        yield


def _is_a_mistake_in_the_block(error: Exception) -> bool:
    """Whether an error is of the code that a user has edited: raised outside `from_pretrained`, or by its arguments.

    The config was read long before, and damaged weights raise none of these types.
    """
    is_inside = any(frame.f_code.co_name == "from_pretrained" for frame, _ in traceback.walk_tb(error.__traceback__))
    return not is_inside or isinstance(error, TypeError | AttributeError | NameError)


def apply_yarn(model: Any, factor: float | None) -> None:
    """Give a loaded model the config and the rotary frequencies that it would have had with YaRN at that factor."""
    if not factor:
        return
    base = model_parts.base_of(model)
    yarn.stretch(base.config, factor)
    for name, module in list(base.named_modules()):
        if type(module).__name__.endswith("RotaryEmbedding") and "Vision" not in type(module).__name__:
            base.set_submodule(name, type(module)(base.config.get_text_config()).to(module.inv_freq.device))


def make_ready(
    model: Any,
    longest: int,
    plain: bool,
    device: Device | None,
    enable: Enable | None = None,
    choices: OperatorChoices | None = None,
) -> FastPath:
    """Adapt a loaded model's layers to the device, as `--plain` needs too, and then `enable` its family's fast path."""
    base = model_parts.base_of(model)
    quantized_kernels = quantize.adapt(base, plain)
    if quantized_kernels:
        say(f"Quantised layers: {', '.join(quantized_kernels)}.")
    if (
        device
        and device.type == "npu"
        and model_parts.config_of(base)._experts_implementation in ("auto", "grouped_mm")
    ):
        base.set_experts_implementation("eager")  # torch's grouped product has no kernel there
    fast = (enable or family_of(base.config).enable)(model, longest, plain, device, choices)
    host.release_freed_memory()  # joining weights has freed the copies that the loader's threads made
    return replace(fast, operators=(*quantized_kernels, *fast.operators))


def count_parameters(model: PreTrainedModel | PeftModel) -> tuple[int, int]:
    """Return the number of weights that are trained, and of all."""
    if isinstance(model, PeftModel):
        return model.get_nb_trainable_parameters()
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, is_trained in sizes if is_trained), sum(size for size, _ in sizes)


def add_stop_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Have the model's generation config list a stop token that the run teaches, so that each checkpoint's does."""
    if learnt_stops(tokenizer):
        model.generation_config.eos_token_id = stop_ids(tokenizer)


def say_trainable(model: PreTrainedModel | PeftModel) -> None:
    trainable, total = count_parameters(model)
    share = f"all {total:,}" if trainable == total else f"{trainable:,} of {total:,} ({trainable / total:.2%})"
    say(f"Trainable parameters: {share}.")
