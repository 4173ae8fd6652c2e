"""The model families that the fast path serves, by their `model_type`.

A mistake here would train wrongly and look normal, so list a family only once the tests compare it with stock
transformers. In each, the logits must be the head applied to the decoder's output, with no scale or cap.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    has_lean_layer: bool = False  # its decoder layer is the one in `layers.py`, which also takes a card's operators
    has_head_norms: bool = False  # on queries and keys
    has_experts: bool = False


FAMILIES = {
    "llama": Family(has_lean_layer=True),
    "mistral": Family(has_lean_layer=True),
    "qwen2": Family(has_lean_layer=True),
    "qwen3": Family(has_lean_layer=True, has_head_norms=True),
    "qwen3_5_text": Family(has_head_norms=True),
    "qwen3_moe": Family(has_head_norms=True, has_experts=True),
    "deepseek_v2": Family(has_experts=True),
}
WITH_LEAN_LAYER = tuple(name for name, family in FAMILIES.items() if family.has_lean_layer)
WITH_EXPERTS = tuple(name for name, family in FAMILIES.items() if family.has_experts)
