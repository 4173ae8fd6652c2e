"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B. They have Qwen3's attention, and no shared expert."""

from ascend_recipes.models.families.with_experts import ExpertMemory, WithExperts


class Qwen3MoeMemory(ExpertMemory):
    families = ("qwen3_moe",)


class Qwen3Moe(WithExperts):
    name = "Qwen3 with experts"
    model_types = Qwen3MoeMemory.families
    memory = Qwen3MoeMemory
    lora_blocks = ("self_attn",)
    npu_operators = ("npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul")
