"""The fast path: the maths of stock transformers, in less time and memory.

The package `cards` has the fused operators of NPUs and GPUs, and `blocks` experts, linear attention and pictures.
In reading order: `fast_path`, `families`, `model_parts`, `piece_forward`, `attention`, `trunk`, `walk`, `loss`,
`layers`, `functions`, `lora`, `variants`, `kernels`, `products`, `recompute`.
"""
