"""Dense decoders whose layer is Llama's: Qwen2, Qwen2.5, Qwen3, Llama and Mistral. They get the whole fast path."""

from ascend_recipes.fast.families import DENSE_TEXT_MODELS
from ascend_recipes.models.families.family import Family


class Dense(Family):
    name = "Dense Qwen2 to Qwen3, Llama, Mistral"
    model_types = DENSE_TEXT_MODELS
