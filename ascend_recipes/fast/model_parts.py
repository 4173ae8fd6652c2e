"""Finding a model's decoder and head. No other code needs to know under which attributes a model keeps them."""

from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel


@dataclass(frozen=True)
class ModelParts:
    decoder: Any  # turns token ids into hidden states
    head: Any  # turns hidden states into logits

    @property
    def layers(self) -> Any:
        """The decoder's layers, in order."""
        return self.decoder.layers


def of(model: PreTrainedModel | PeftModel) -> ModelParts:
    """Return the model's decoder and head. Beside a vision tower, the decoder is the text model."""
    base = base_of(model)
    return ModelParts(base.get_decoder(), base.get_output_embeddings())


def base_of(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """Return transformers' model, with or without PEFT's wrapper around it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def config_of(model: PreTrainedModel | PeftModel) -> Any:
    """Return the config of the text model, which a model for pictures keeps inside its own."""
    return model.config.get_text_config()
