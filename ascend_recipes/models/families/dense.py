"""Dense decoders whose layer is Llama's: Qwen2, Qwen2.5, Qwen3, Llama and Mistral. They get the whole fast path."""

from ascend_recipes.fast.families import WITH_LEAN_LAYER
from ascend_recipes.models.families.family import Family


class Dense(Family):
    name = "Dense Qwen2 to Qwen3, Llama, Mistral"
    model_types = WITH_LEAN_LAYER
