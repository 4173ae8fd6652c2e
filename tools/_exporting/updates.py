"""What an adapter does to each of the base's weights."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ascend_recipes.base import host
from ascend_recipes.base.console import UserError, first_line, say, size
from ascend_recipes.base.fetching import adapter_config
from ascend_recipes.base.fetching.adapter_config import ROUTED_EXPERTS
from ascend_recipes.fast import model_parts
from ascend_recipes.models import adapters, loading, preparing, run_models
from ascend_recipes.runs.results.finished_run import FinishedRun

from _exporting.weight_files import EMBEDDING, HEAD, Weights

_NEW_ROWS = ".token_adapter.trainable_tokens_delta"  # which replace the base's, whatever the name says


def is_known(config: dict[str, Any]) -> bool:
    """Whether `SavedAdapter` can merge an adapter with this config."""
    extras = adapter_config.extras(config).keys()
    targets = config.get("target_modules") or ()
    is_on_linear_layers = not (
        config.get("fan_in_fan_out") or config.get("target_parameters") or "embed" in str(targets)
    )
    return extras <= {"use_rslora", "trainable_token_indices", *(["use_dora"] if is_on_linear_layers else [])}


class SavedAdapter:
    """LoRA, rsLoRA or DoRA, and the rows of new tokens. It needs only the weight that it changes in memory."""

    def __init__(self, folder: Path, base: Weights) -> None:
        config, tensors = adapter_config.read(folder), adapters.weights(str(folder))
        self._scaling = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
        self._factors, self._lengths = dict[str, tuple[Tensor, Tensor]](), dict[str, Tensor]()
        self._new_rows = dict[str, tuple[list[int], Tensor]]()
        routed = [name for name in ROUTED_EXPERTS if name in (config.get("target_parameters") or ())]
        for key, tensor in tensors.items():
            name = key.removeprefix("base_model.model.")
            layer, _, part = name.partition(".lora_")
            if name.endswith(_NEW_ROWS):
                layer = name.removesuffix(_NEW_ROWS)
                self._new_rows[f"{layer}.weight"] = _indices(config["trainable_token_indices"], layer), tensor
            elif part == "magnitude_vector":
                self._lengths[f"{layer}.weight"] = tensor
            elif part in ("A.weight", "embedding_A"):
                up, down = tensors[key.removesuffix(part) + part.replace("A", "B")], tensor
                if routed and (wrapped := re.fullmatch(r"(.*\.)experts(\.base_layer)?", layer)):
                    self._add_experts(wrapped[1] + routed[0 if wrapped[2] else -1], up, down, config["r"], base)
                else:
                    is_turned = part == "embedding_A" or (config.get("fan_in_fan_out") and layer != "lm_head")
                    self._factors[f"{layer}.weight"] = (down.T, up.T) if is_turned else (up, down)
        self.targets = [*self._factors, *self._new_rows]  # the weights that it changes, by transformers' names
        self.rows = adapters.vocabulary_rows(str(folder), base.rows)  # of the embedding and the head
        matrices = {HEAD, EMBEDDING, base.find(EMBEDDING)}
        # If it changes only one of those two, or both in different ways, they can't stay tied.
        self.changes_only_one_matrix = bool(matrices & self._factors.keys()) or HEAD in self._new_rows

    def _add_experts(self, name: str, up: Tensor, down: Tensor, rank: int, base: Weights) -> None:
        """Add the factors of routed experts, stacked or apart as the base's files hold them.

        PEFT lays the experts' A matrices end to end, and interleaves the columns of their B matrices.
        """
        ups, downs = up.unflatten(1, (rank, -1)).permute(2, 0, 1), down.unflatten(0, (-1, rank))
        if len(experts := base.experts(name)) != len(ups):
            self._factors[name] = ups, downs
            return
        for parts, one_up, one_down in zip(experts, ups, downs, strict=True):
            self._factors |= {
                part: (rows, one_down) for part, rows in zip(parts, one_up.chunk(len(parts)), strict=True)
            }

    def merged(self, target: str, weight: Tensor) -> Tensor:
        """Return `weight` with the adapter's update to `target`. It is in fp32, so that it is rounded once."""
        if target in self._new_rows:
            indices, rows = self._new_rows[target]
            _require_fit(target, weight.shape[1:] == rows.shape[1:])
            return weight.float().index_copy_(0, torch.tensor(indices), rows.float())
        left, right = self._factors[target]
        _require_fit(target, weight.shape == (*left.shape[:-1], right.shape[-1]))
        add_product = Tensor.addmm_ if weight.dim() == 2 else Tensor.baddbmm_
        weight = add_product(weight.float(), left.float(), right.float(), alpha=self._scaling)
        if target in self._lengths:  # DoRA has learnt the length of each row
            weight *= (self._lengths[target].float() / torch.linalg.vector_norm(weight, dim=1))[:, None]
        return weight


class MergedByPeft:
    """Any other adapter that PEFT can merge, with the attributes of `SavedAdapter`. The whole model is in memory.

    `logits` are those of `ids` before the merge, with the adapter and without.
    """

    def __init__(self, run: FinishedRun, base: Weights, ids: Tensor) -> None:
        dtype = torch.float32  # in fewer digits, the update could be lost before it is checked
        extras = ", ".join(adapter_config.extras(adapter_config.read(run.weights)))
        needed = sum(base.sizes.values()) * dtype.itemsize
        say(f"This adapter uses {extras}, so PEFT merges it, with the whole model in memory ({size(needed)}).")
        if needed > 0.9 * host.host_memory():
            raise UserError(f"This machine has {size(host.host_memory())}, which is too little. Merge on a larger one.")
        model = loading.from_folder(base.folder, dtype)
        preparing.apply_yarn(model, run.yarn_factor)
        adapted = run_models.with_adapter(model, run.weights)
        with torch.no_grad():
            with adapted.disable_adapter():
                untuned = adapted(ids, use_cache=False).logits[0]
            self.logits = adapted(ids, use_cache=False).logits[0], untuned
        merged = merge_in_memory(adapted)
        self._weights, embedding = merged.state_dict(), merged.get_input_embeddings().weight
        self.rows = len(self._weights[HEAD])
        self.changes_only_one_matrix = not torch.equal(self._weights[HEAD], embedding)
        if not self.changes_only_one_matrix and not base.find(HEAD):
            del self._weights[HEAD]
        for name in list(self._weights):
            for expert, parts in enumerate(base.experts(name)):
                self._weights |= dict(zip(parts, self._weights[name][expert].chunk(len(parts)), strict=True))
        self.targets = [name for name in self._weights if name == HEAD or base.find(name)]

    def merged(self, target: str, weight: Tensor) -> Tensor:
        return self._weights[target].clone()  # safetensors refuses parts of one tensor


def merge_in_memory(adapted: Any) -> Any:
    """Return transformers' model, with the adapter merged into it by PEFT. Refuse one that PEFT can't merge."""
    if getattr(adapted.peft_config["default"], "layer_replication", None):
        raise _unmergeable("layer_replication gives the model more layers")
    for part in model_parts.of(adapted).head.modules():
        if isinstance(part, torch.nn.Linear):  # it may be tied to the embedding, which changes in its own way
            part.weight = torch.nn.Parameter(part.weight.clone(), requires_grad=False)
    try:
        return adapted.merge_and_unload()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise _unmergeable(first_line(error)) from None


def _unmergeable(cause: str) -> UserError:
    return UserError(f"This adapter can't be merged: {cause}. Use it with our chat and predict, or load it in PEFT.")


def _indices(setting: list[int] | dict[str, list[int]], layer: str) -> list[int]:
    return next(ids for name, ids in setting.items() if layer.endswith(name)) if isinstance(setting, dict) else setting


def _require_fit(target: str, fits: bool) -> None:
    if not fits:
        raise UserError(f"The adapter does not fit the base model's {target}. Give the run's own base as --model.")
