"""The card that a process trains on, and the other ranks.

In reading order: `hardware`, `precisions`, `rendezvous`, `collectives`, `roll_call`, `selfcheck`, `npu_attention`,
`overflow`, `optimizer`, `choices`, `quantize`, `safe_loading`, `zero_checkpoints`.
"""
