"""The table of docs/models.md: what each family can do, and the cards that its sizes need. It needs `../shared`."""

import functools
from dataclasses import replace

import torch
from peft import LoraConfig

from ascend_recipes.base import chips
from ascend_recipes.devices.hardware import Device
from ascend_recipes.memory.fitting import AUTO, Fitter
from ascend_recipes.memory.formulas import ModelShape, Setup
from ascend_recipes.memory.workload import Workload
from ascend_recipes.models import adapters, loading
from ascend_recipes.models.families import lora_targets
from ascend_recipes.models.families.known import KNOWN, family_of
from ascend_recipes.models.families.with_a_tower import QwenVL
from tests.helpers import published
from tests.helpers.reference import sequence
from tests.helpers.support import ZERO_CONFIGS

MODELS = ("Qwen2.5-7B-Instruct", "Qwen3-32B", "Qwen3-30B-A3B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "DeepSeek-V2-Lite")
MODELS += ("GLM-4.5-Air",)
CHIPS = ("Ascend910B2", "Ascend910B4")
LENGTH, CARDS = 2048, (1, 2, 4, 8, 16, 32, 64, 128)
TITLES = ["Family", "LoRA goes on", "Samples are", "Model", "Weights, GiB", "LoRA", "QLoRA", "Full tuning"]


def shapes_of(config):
    """Return the model's shape under the default LoRA, and with every weight trained."""
    with torch.device("meta"):
        model = loading.from_config(config)
    whole, targets = ModelShape.of(model), lora_targets.choose(model, lora_targets.AUTO, routed_too=False)
    lora = LoraConfig(r=16, lora_dropout=0.05, target_modules=targets.layers)
    return ModelShape.of(adapters.without_weights(model, lora, None)), whole


@functools.cache
def full_rows():
    return Workload.of([[[sequence(list(range(row, row + LENGTH)), range(1, LENGTH)) for row in range(8)]]], LENGTH)


def fewest_cards(shape, chip, quantize, deepspeed):
    device = Device("npu", chip, "bf16")
    formula = family_of(shape.config).memory(shape, full_rows(), device, zero_configs=ZERO_CONFIGS)
    fitter = Fitter(formula, chips.ASCEND[chip].total_memory, host=None)
    requested = Setup(1, deepspeed, quantize, False, LENGTH, micro_batch_tokens=AUTO, recompute=AUTO)
    if fitter.obstacle(requested):
        return None
    return next((str(cards) for cards in CARDS if fitter.fits(fitter.resolve(replace(requested, cards=cards)))), "–")


def cards_cell(shape, quantize="none", deepspeed="auto"):
    found = [fewest_cards(shape, chip, quantize, deepspeed) for chip in CHIPS]
    return "refused" if None in found else " / ".join(found)


def row_of(name):
    adapted, whole = shapes_of(published.config_of(name))
    family = family_of(whole.config)
    blocks = ", ".join(f"`{block}`" for block in family.lora_blocks or ()) or "All linear layers"
    cells = [family.name, blocks, "padded" if family.pads_pieces else "packed", name, f"{whole.trained / 2**29:.0f}"]
    return [*cells, cards_cell(adapted), cards_cell(adapted, "nf4"), cards_cell(whole, deepspeed="zero3")]


def table():
    rows = [row_of(name) for name in MODELS]
    # The table is of the recipes for text, which refuse that family. Its own recipe's README has its sizes.
    for_text = {family.name for family in KNOWN if not isinstance(family, QwenVL)}
    assert {row[0] for row in rows} == for_text, "Add a model of the new family to MODELS."
    lines = [f"| {' | '.join(cells)} |" for cells in (TITLES, *rows)]
    return "\n".join([lines[0], "|---" * len(TITLES) + "|", *lines[1:]])


if __name__ == "__main__":
    print(table())
