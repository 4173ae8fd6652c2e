"""The list of families."""

from transformers import PreTrainedConfig

from ascend_recipes.models.families.deepseek_v2 import DeepSeekV2
from ascend_recipes.models.families.dense import Dense
from ascend_recipes.models.families.family import Family
from ascend_recipes.models.families.glm4_moe import Glm4Moe
from ascend_recipes.models.families.qwen3_5 import Qwen35
from ascend_recipes.models.families.qwen3_5_moe import Qwen35Moe
from ascend_recipes.models.families.qwen3_moe import Qwen3Moe
from ascend_recipes.models.families.with_a_tower import QwenVL

KNOWN = (Dense(), Qwen3Moe(), Qwen35(), Qwen35Moe(), DeepSeekV2(), Glm4Moe(), QwenVL())


def family_of(config: PreTrainedConfig) -> Family:
    """Return the family of a model that was built from its config, or else the one that runs as stock code."""
    return next((family for family in KNOWN if config.get_text_config().model_type in family.model_types), Family())
