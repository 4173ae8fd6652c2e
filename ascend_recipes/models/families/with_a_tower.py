"""The text models of Qwen3-VL and Qwen2.5-VL: Qwen3's and Qwen2's layers, with positions on three axes."""

from ascend_recipes.models.families.family import Family


class QwenVL(Family):
    name = "Qwen3-VL, Qwen2.5-VL"
    model_types = ("qwen3_vl_text", "qwen2_5_vl_text")
