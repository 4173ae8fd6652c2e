"""What differs between kinds of model: LoRA's targets, the fast path, the batching and the memory formula.

In reading order: `family`, `known`, `lora_targets`, `dense`, `with_experts`, `qwen3_moe`, `deepseek_v2`, `glm4_moe`,
`qwen3_5`, `qwen3_5_moe`, `with_a_tower`.
"""
