"""Qwen3.5's mixtures of experts, such as Qwen3.5-35B-A3B: linear attention, routed experts and a shared one."""

from ascend_recipes.models.families.qwen3_5 import Qwen35, Qwen35Memory
from ascend_recipes.models.families.with_experts import ExpertMemory, WithExperts


class Qwen35MoeMemory(Qwen35Memory, ExpertMemory):
    families = ("qwen3_5_moe_text",)

    def shared_width(self) -> int:
        return self.shape.config.shared_expert_intermediate_size


class Qwen35Moe(WithExperts, Qwen35):
    name = "Qwen3.5 with experts"
    model_types = Qwen35MoeMemory.families
    memory = Qwen35MoeMemory
    lora_blocks = ("self_attn", "linear_attn", "shared_expert")
