"""The fast path: the maths of stock transformers, in less time and memory.

The package `cards` has the fused operators of NPUs and GPUs.
In reading order:

    fast_path      deciding what is exact for a model, and switching it on
    families       the model families that it serves
    model_parts    finding a model's decoder and head
    piece_forward  the model's forward pass over a piece
    attention      attention over a packed piece
    trunk          the keys and values that a piece leaves for those that continue it
    walk           a step's forward passes, and the order in which they are visited
    loss           each target's log-probability, a chunk of positions at a time
    layers         a leaner decoder layer
    functions      its norm, rotary positions and SwiGLU
    lora           LoRA layers with a backward pass of their own
    variants       DoRA and new tokens, without copies of whole weights
    kernels        which of a card's kernels one model uses
    products       matrix products for those backward passes
    recompute      which layers are computed again in the backward pass
"""
