"""Taking the vision tower out of a model, and running it on one picture."""

from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import vision_utils

from ascend_recipes.base import patches
from ascend_recipes.base.console import UserError
from ascend_recipes.devices import npu_attention, selfcheck
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import model_parts
from ascend_recipes.fast.products import product

_OF_QWEN, _OF_SMOLVLM = ["model.visual"], ["model.vision_model", "model.connector"]
UNQUANTISED = [*_OF_QWEN, *_OF_SMOLVLM, "lm_head"]


def names_in(config: Any) -> list[str]:
    """Return the names of the modules that make up the tower in a model of this config."""
    return _OF_SMOLVLM if config.model_type == "idefics3" else _OF_QWEN


class Tower:
    """The modules that were taken out of one model. They are never trained, quantised or spread over cards."""

    def __init__(self, parts: nn.ModuleDict, config: Any) -> None:
        self.parts, self._config = parts.eval().requires_grad_(False), config

    @classmethod
    def taken_from(cls, model: Any) -> "Tower":
        """Remove the tower from a model, and return it. Under ZeRO-3, all ranks must call this."""
        owner = model_parts.base_of(model).model
        names = [name.removeprefix("model.") for name in names_in(owner.config)]
        parts = nn.ModuleDict({name: getattr(owner, name) for name in names})
        for name in parts:
            delattr(owner, name)
        if any(hasattr(module, "base_layer") for module in parts.modules()):
            raise UserError(
                "LoRA is on the vision tower, which is never trained. In train.py, give the LoraConfig "
                "target_modules=inputs.lora_targets.layers."
            )
        remove_hook_from_module(parts, recurse=True)  # in a spread model, they would send the grid to the card
        _gather(parts)
        return cls(parts, owner.config.vision_config)

    def move_to(self, device: Device, plain: bool) -> None:
        """Put the tower on a device, and adapt it to that. On an NPU, all ranks must call this."""
        self.parts.to(device.own)
        if "visual" in self.parts:  # torch-npu supports Conv3d only in part, and torch 2.9's is very slow
            patches.replace_forward(self.parts["visual"].patch_embed, _patches_by_a_product)
        for layer in self.parts.modules() if device.type == "cpu" and not plain else ():
            if type(layer) is nn.Linear:
                patches.replace_forward(layer, _by_our_product)
        if device.type == "npu" and not selfcheck.why_not_offered(npu_attention.NAME, device.own):
            check = npu_attention.check_for_a_tower(self._config.hidden_size // self._config.num_attention_heads)
            if not selfcheck.passes_self_check("npu_sdpa_in_the_tower", [check], device.own, device.dtype):
                with_attention: Any = next(iter(self.parts.values()))
                with_attention.set_attn_implementation("eager")

    @torch.no_grad()
    def __call__(self, pixels: dict[str, Tensor]) -> Tensor:
        """Return one picture's features, as [levels, tokens, width], given what the image processor made of it."""
        weight = next(self.parts.parameters())
        values = pixels["pixel_values"].to(weight.dtype).to(weight.device)
        with torch.autocast(weight.device.type, enabled=False):  # or the features would depend on who asks first
            if "visual" not in self.parts:
                return torch.cat([self._of_a_tile(tile) for tile in values[0].split(1)], 1)
            grid = pixels["image_grid_thw"]
            result = self.parts["visual"](values, grid_thw=grid, **self._indices(grid, weight.device))
        return torch.stack([result.pooler_output, *(result.get("deepstack_features") or ())])

    def _of_a_tile(self, tile: Tensor) -> Tensor:
        return self.parts["connector"](self.parts["vision_model"](tile).last_hidden_state)

    def _indices(self, grid: Tensor, device: torch.device) -> dict[str, Tensor]:
        """Work out on the host what follows from a picture's grid. The lengths stay there, so no layer waits."""
        visual, merged = self.parts["visual"], self._config.spatial_merge_size
        indices = {"position_ids": vision_utils.get_vision_position_ids(grid, merged).to(device)}
        if hasattr(visual, "pos_embed"):
            side, mode, aligned = (
                visual.num_grid_per_side,
                visual.interpolation_mode,
                visual.interpolation_align_corners,
            )
            rows, weights = vision_utils.get_vision_interpolation_indices_and_weights(grid, side, mode, aligned, merged)
            indices |= {"interp_indices": rows.to(device), "interp_weights": weights.to(device)}
        return indices


def _gather(parts: nn.Module) -> None:
    """Give each rank the whole of every weight that ZeRO-3 has spread as the model was loaded."""
    for module in parts.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if hasattr(weight, "ds_id"):
                from deepspeed.runtime.zero import GatheredParameters

                with GatheredParameters(weight):
                    setattr(module, name, nn.Parameter(weight.data.clone(), requires_grad=False))


def _patches_by_a_product(embedding: Any, patches: Tensor) -> Tensor:
    """Compute the convolution whose kernel is a whole patch."""
    return linear(patches, embedding.proj.weight.flatten(1), embedding.proj.bias)


def _by_our_product(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.dtype != torch.float32:  # a bias that is added apart would be rounded twice
        return linear(x, layer.weight, layer.bias)
    result = product(x.flatten(0, -2), layer.weight.T).unflatten(0, x.shape[:-1])
    return result if layer.bias is None else result.add_(layer.bias)
