"""A model that runs in fp32 with one layer in memory at a time, for checking a result that would not fit whole."""

import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig

from ascend_recipes.devices import quantize
from ascend_recipes.fast import model_parts, recompute
from ascend_recipes.models import adapters, loading

from _exporting.weight_files import EMBEDDING, HEAD, Weights, with_mean_rows

Read = Callable[[str], Tensor]  # gives a weight by transformers' name for it


def from_disk(folder: Path, scratch: Path, adapter: Path | None = None) -> Any:
    """Return the model in `folder`, with the `adapter` on it. It may write into `scratch`."""
    files, config = Weights(folder), AutoConfig.from_pretrained(folder)
    if adapter and files.rows:
        config.get_text_config().vocab_size = adapters.vocabulary_rows(str(adapter), files.rows)
    model = _weightless(config)
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    stored = {name: files.find(EMBEDDING if name == HEAD and is_tied else name) for name in model.state_dict()}
    if not all(key or files.experts(name) for name, key in stored.items()):
        model = _offloaded(folder, model, scratch)
        return _with_adapter(model, adapter) if adapter else model

    def read(name: str) -> Tensor:
        key = stored[name]
        return files[key] if key else files.stacked(name)

    return _reading_as_it_runs(model, read, adapter)


def from_function(config: Any, read: Read) -> Any:
    """Return the model of that config, with the weights that `read` makes."""
    return _reading_as_it_runs(_weightless(config), read)


def _weightless(config: Any) -> Any:
    with init_empty_weights():
        return loading.from_config(config, dtype=torch.float32).eval()


def _reading_as_it_runs(model: Any, read: Read, adapter: Path | None = None) -> Any:
    """Return `model`, each of whose layers now reads its weights when it runs, and then frees them."""

    def fill(slots: list[tuple[Any, str, str]], is_needed: bool, *_: Any) -> None:
        """Read these weights if `is_needed`, and otherwise free them."""
        for owner, name, key in slots:
            empty = getattr(owner, name)
            weight = read(key).float() if is_needed else empty.to("meta")
            if weight.shape != empty.shape:  # it lacks the rows of new tokens
                weight = with_mean_rows(weight, len(empty))
            setattr(owner, name, torch.nn.Parameter(weight, requires_grad=False))

    for key in model.state_dict().keys() & dict(model.named_buffers()):  # such as a router's bias. They are small
        model.get_buffer(key).copy_(read(key))
    layers, units = set(recompute.layers(model)), dict[str, list[Any]]()
    for key, _ in model.named_parameters(remove_duplicate=False):
        *path, name = key.split(".")
        owners = [".".join(path[: depth + 1]) for depth in range(len(path))]
        unit = next((owner for owner in owners if model.get_submodule(owner) in layers), owners[-1])
        units.setdefault(unit, []).append((model.get_submodule(owners[-1]), name, key))
    adapted = _with_adapter(model, adapter) if adapter else model
    for unit, slots in units.items():  # by name, since PEFT's wrapper may read a weight and never call its owner
        model.get_submodule(unit).register_forward_pre_hook(functools.partial(fill, slots, True))
        model.get_submodule(unit).register_forward_hook(functools.partial(fill, slots, False))
    # SmolVLM sends its embeddings to the device of its first weight, which must then be a real one.
    model.base_model.register_parameter("on_the_host", torch.nn.Parameter(torch.empty(0), requires_grad=False))
    return adapted


def _offloaded(folder: Path, weightless: Any, scratch: Path) -> Any:
    """Return the model in `folder`, with its large parts offloaded to the disk by transformers.

    This is for files that transformers rearranges as it loads, such as Mixtral's. It is slower than `from_disk`, and
    maps the files whole.
    """
    head = model_parts.of(weightless).head
    parts = {name: part for name, part in weightless.named_modules() if name.count(".") == 1 or part is head}
    is_small = {name: sum(weight.numel() for weight in part.parameters()) < 10**5 for name, part in parts.items()}
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    places = {name: "cpu" if small else "disk" for name, small in is_small.items()}
    return loading.from_folder(folder, torch.float32, device_map=places, offload_folder=tempfile.mkdtemp(dir=scratch))


def _with_adapter(model: Any, folder: Path) -> Any:
    """Return `model` with the adapter in `folder`. PEFT's own loader would copy every weight that is on the disk."""
    quantize.import_without_the_hub()
    config = PeftConfig.from_pretrained(str(folder))
    config.base_model_name_or_path = None
    adapted = get_peft_model(model, config, low_cpu_mem_usage=True).eval()
    named = {}
    for key, weight in adapters.weights(str(folder), model).items():  # in a model, the adapter's name is in each key
        if ".lora_" in key or key.endswith(".trainable_tokens_delta"):
            suffix = ".weight" if key.endswith((".weight", ".lora_magnitude_vector")) else ""
            named[f"{key.removesuffix('.weight')}.default{suffix}"] = weight.float()
    adapted.load_state_dict(named, strict=False, assign=True)
    return adapted
