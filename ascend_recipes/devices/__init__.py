"""The card that a process trains on, and the other ranks.

In reading order:

    hardware       choosing the device and the precision
    precisions     the names of the floating-point types
    rendezvous     where the processes of one machine meet
    collectives    combining a few numbers over the ranks
    selfcheck      comparing a fast operator with plain PyTorch on the user's device
    npu_attention  SDPA in the shapes that every NPU and CANN takes
    overflow       seeing fp16's overflows on a chip that hides them
    optimizer      which optimizer is safe on the device
    choices        timing a fast operator beside the plain one, and choosing the faster
    quantize       a frozen base in 4 or 8 bits
    safe_loading   reading DeepSpeed's checkpoints without running code from them
"""
