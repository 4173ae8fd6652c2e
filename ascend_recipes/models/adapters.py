"""Reading a saved adapter: for a run that starts from it, resumes, or goes back to its best checkpoint."""

import contextlib
import copy
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, first_line, say, some
from ascend_recipes.base.fetching import adapter_config, model_files
from ascend_recipes.base.fetching.adapter_config import GIVE, changes_the_base, settings
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.base.fetching.revisions import TrainedOn
from ascend_recipes.devices import quantize
from ascend_recipes.models import weight_names
from ascend_recipes.runs.folder import checkpoint
from ascend_recipes.runs.serving import limits

_PEFTS_WRAPPERS = ("base_layer", "token_adapter", "modules_to_save", "original_module")


def without_weights(weightless: PreTrainedModel, lora: LoraConfig, start: str | None = None) -> PeftModel:
    """Put LoRA on a copy of a model without weights. Refuse an adapter to `start` from that would not fit it."""
    quantize.import_without_the_hub()
    with torch.device("meta"):
        try:
            model = get_peft_model(copy.deepcopy(weightless), copy.deepcopy(lora))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"PEFT can't put LoRA on this model: {first_line(error)}. Name other layers, as in --lora_targets "
                "q_proj,o_proj, or try --lora_dropout 0."
            ) from None
    _say_how_it_can_be_used(model)
    if start:
        _require_the_same_kind(model, start)
        _require_the_same_base(weightless.config.name_or_path, start)
        say(f"Starting from the adapter in {start}, which was trained on {settings(start)['model']}.")
    return model


def _say_how_it_can_be_used(model: PeftModel) -> None:
    config = model.peft_config["default"].to_dict()
    if setting := changes_the_base(config):
        say(
            f"Warning: {setting} changes the base's weights, so the tools and --adapter will refuse the result. It "
            "will load in PEFT itself."
        )
    elif adapter_config.extras(config) and (obstacle := obstacle_to_merging(model)):
        say(
            f"Warning: this adapter can't be merged ({obstacle}), so it can't be served or exported either. "
            "Evaluating, predicting and chatting will work."
        )
    elif obstacle := limits.obstacle_to_serving_unmerged(config):
        say(f"vLLM can't load an adapter with {obstacle}. To be served, the result will need {tool('merge')}.")
    elif obstacle := limits.rank_obstacle_on_ascend(config["r"]):
        say(f"{obstacle}. To be served on Ascend, the result will need {tool('merge')}.")


def obstacle_to_merging(weightless: PeftModel) -> str:
    """Return why PEFT can't merge this kind of adapter into one model of the base's shape, or nothing."""
    if getattr(weightless.peft_config["default"], "layer_replication", None):
        return "layer_replication gives the model more layers"
    try:
        with warnings.catch_warnings(action="ignore"):
            copy.deepcopy(weightless).merge_and_unload()
    except Exception as error:  # each method raises what it likes
        return first_line(error)
    return ""


def _require_the_same_kind(model: PeftModel, start: str) -> None:
    earlier, lora = settings(start), model.peft_config["default"]
    as_saved = json.loads(json.dumps(lora.to_dict(), default=list))
    theirs, ours = (adapter_config.extras(config) for config in (adapter_config.read(start), as_saved))
    if differing := [name for name in theirs | ours if not _is_same(name, theirs.get(name), ours.get(name))]:
        raise UserError(
            f"--adapter {start} differs from this run's LoraConfig in {some(differing)}. Leave out --lora_variant and "
            "--add_tokens, which the adapter brings along, and use the recipe that trained it. Or merge it, and give "
            "the result as --model."
        )
    if not fits(model, start) or earlier["lora_alpha"] != lora.lora_alpha:
        raise UserError(
            f"--adapter {start} does not fit this run: it is for {earlier['model']}, with rank "
            f"{earlier['lora_rank']} and alpha {earlier['lora_alpha']}. Give that --model, and leave out "
            "--lora_rank, --lora_alpha and --lora_targets."
        )


def _require_the_same_base(folder: str, start: str) -> None:
    """Refuse other weights than those that the adapter was trained on. Any still to be fetched are checked then."""
    if folder and model_files.has_weights(Path(folder)):
        ModelSource(folder, trained_on=TrainedOn.of_an_adapter(start)).require_unchanged(Path(folder))


def _is_same(name: str, earlier: Any, now: Any) -> bool:
    return set(earlier or ()) == set(now or ()) if name == "modules_to_save" else earlier == now


def fits(model: PeftModel, folder: str) -> bool:
    """Whether the saved adapter has just the model's layers and shapes. PEFT would pass over a missing layer."""
    wanted = {name: one.shape for name, one in get_peft_model_state_dict(model, save_embedding_layers=False).items()}
    saved = {name: one.shape for name, one in weights(folder, model).items()}
    # PEFT adds a frozen embedding or head to the file if LoRA is on it.
    return wanted == {name: shape for name, shape in saved.items() if name in wanted or not _is_whole_matrix(name)}


def vocabulary_rows(folder: str, base_rows: int) -> int:
    """Return how many rows the embedding had when the adapter was trained. The base's own has `base_rows`."""
    for name, weight in weights(folder).items():
        if _is_whole_matrix(name):
            return len(weight)
    indices = adapter_config.read(folder).get("trainable_token_indices") or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    return max([base_rows, *(index + 1 for one in lists for index in one)])


def _is_whole_matrix(name: str) -> bool:
    """Whether a key of an adapter's file holds the whole embedding or head."""
    parts = [part for part in name.split(".") if part not in _PEFTS_WRAPPERS]
    return parts[-1] == "weight" and parts[-2] in adapter_config.VOCABULARY_MATRICES


def load(model: PeftModel, folder: str) -> None:
    """Load a saved adapter through the host. PEFT's loader goes by way of card 0, which an NPU may refuse."""
    set_peft_model_state_dict(model, weights(folder, model))


@contextlib.contextmanager
def swapped_in(model: PeftModel, folder: str) -> Iterator[None]:
    """Give the model the adapter in `folder` for the length of the block, and then its own again."""
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    own = {name: weight.detach().clone() for name, weight in own.items()}
    try:
        load(model, folder)
        yield
    finally:
        set_peft_model_state_dict(model, own)


def weights(folder: str, model: torch.nn.Module | None = None) -> dict[str, torch.Tensor]:
    """Read a saved adapter, under the names that `model` has: it may lack the checkpoint's vision tower."""
    if name := checkpoint.damaged_file(Path(folder).expanduser(), prefix="adapter_model"):
        raise UserError(f"{folder} is damaged: its {name} has changed since it was saved. Give another checkpoint.")
    try:
        saved = load_file(Path(folder, "adapter_model.safetensors").expanduser(), device="cpu")
    except (OSError, SafetensorError) as error:
        raise UserError(f"The adapter in {folder} can't be read: {first_line(error)}. {GIVE}") from None
    if model is None or weight_names.has_a_tower(model):
        return saved
    return {weight_names.text_only(name): weight for name, weight in saved.items()}
