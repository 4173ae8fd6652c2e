"""GLM-4.5 and GLM-4.5-Air: a shared expert, dense first layers, and rotary positions on half of each head."""

from ascend_recipes.models.families.with_experts import ExpertMemory, WithExperts


class Glm4MoeMemory(ExpertMemory):
    families = ("glm4_moe",)

    def attention_widths(self) -> tuple[int, int, int]:
        query, key, head_norms = super().attention_widths()
        return query, key, head_norms if self.shape.config.use_qk_norm else 0


class Glm4Moe(WithExperts):
    name = "GLM-4.5"
    model_types = Glm4MoeMemory.families
    memory = Glm4MoeMemory
    lora_blocks = ("self_attn", "shared_experts")
    npu_operators = ("npu_fusion_attention", "npu_rms_norm", "npu_swiglu")  # the fused rotary turns whole heads
