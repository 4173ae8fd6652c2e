"""The fused operators of NPUs and GPUs. Each goes into a model only if it is right and faster on that card.

In reading order: `operators`, `npu`, `cuda`, `attention_check`, `backward_checks`.
"""
