"""The fused operators of NPUs and GPUs. Each goes into a model only if it is right and faster on that card.

In reading order:

    operators        what an operator is, and installing those that pass
    npu              Ascend's
    cuda             NVIDIA's
    attention_check  the check of an attention kernel
    backward_checks  the checks of our own backward passes
"""
