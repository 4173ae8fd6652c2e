"""Making a loaded model compute as the 8-bit one will: with the written weights, and with rounded inputs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ascend_recipes.fast.blocks import experts

from _exporting.weight_files import Weights
from _w8a8.rounding import rounded_by_token


@torch.no_grad()
def use_the_files(model: Any, targets: list[str], folder: Path) -> None:
    """Give the model these weights as `folder` has them, in place. Their adapters go, since the files hold them too."""
    files = Weights(folder)

    def matrix(name: str) -> Tensor:
        return files[name].float() * files[f"{name}_scale"]

    for target in targets:
        owner, _, attribute = target.rpartition(".")
        module = model.get_submodule(owner)
        module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        model.set_submodule(owner, module)
        weight = getattr(module, attribute)
        if stored := files.find(target):
            weight.copy_(matrix(stored).to(weight.dtype))
            module.register_forward_pre_hook(_round_the_input)
        for number, parts in enumerate(files.experts(target)):
            weight[number].copy_(torch.cat([matrix(part) for part in parts]).to(weight.dtype))
    experts.use(model, _product_of_rounded_rows)


def _round_the_input(module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return rounded_by_token(inputs[0])


def _product_of_rounded_rows(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return experts.one_by_one(rounded_by_token(rows), weights, counts)
