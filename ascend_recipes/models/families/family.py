"""What the library asks of a model's family. The answers here are those for a model that runs as stock code."""

from collections.abc import Mapping

from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel

from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import fast_path, model_parts
from ascend_recipes.fast.cards.operators import Operator
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.memory.formulas import MemoryFormula


class Family:
    name = "Any other"
    model_types: tuple[str, ...] = ()  # of the text model's config
    memory: type[MemoryFormula] = MemoryFormula
    # The blocks whose linear layers get LoRA by default, or None for all linear layers.
    lora_blocks: tuple[str, ...] | None = None
    pads_pieces = False  # in place of packing them

    def adjust_config(self, config: PreTrainedConfig) -> str:
        """Switch off what can't be trained in pieces, and return a sentence on that, or nothing."""
        return ""

    def operators(self, model: PreTrainedModel, device: Device) -> Mapping[str, Operator] | None:
        """Return the fused operators to try on this device, or None for the usual ones."""
        return None

    def prepare_blocks(self, model: PreTrainedModel, plain: bool, device: Device | None) -> None:
        """Give the family's own blocks what they need on any device."""

    def enable(
        self,
        model: PreTrainedModel | PeftModel,
        longest: int,
        plain: bool = False,
        device: Device | None = None,
        choices: OperatorChoices | None = None,
    ) -> FastPath:
        """Switch the family's fast path on, in place, as `fast_path.enable` does."""
        base = model_parts.base_of(model)
        self.adjust_config(model_parts.config_of(base))
        operators = self.operators(base, device) if device else None
        fast = fast_path.enable(model, longest, plain, device, choices, operators, self.pads_pieces)
        self.prepare_blocks(base, plain, device)
        return fast

    def prepare_saving(self, model: PeftModel, base_folder: str) -> None:
        """Have the model save its adapter under the names that a server of that base looks for."""
