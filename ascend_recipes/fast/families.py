"""The decoder layers that the fast path serves, by their `model_type`. `models/families` has the rest of a family.

A mistake here would train wrongly and look normal, so list a family only once the tests compare it with stock
transformers. In each, the logits must be the head applied to the decoder's output, with no scale or cap.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerKind:
    has_lean_layer: bool = False  # its decoder layer is the one in `layers.py`, which also takes a card's operators
    has_head_norms: bool = False  # on queries and keys
    is_only_beside_a_tower: bool = False  # transformers has no language model of it alone


FAMILIES = {
    "llama": LayerKind(has_lean_layer=True),
    "mistral": LayerKind(has_lean_layer=True),
    "qwen2": LayerKind(has_lean_layer=True),
    "qwen3": LayerKind(has_lean_layer=True, has_head_norms=True),
    "qwen2_5_vl_text": LayerKind(has_lean_layer=True, is_only_beside_a_tower=True),
    "qwen3_vl_text": LayerKind(has_lean_layer=True, has_head_norms=True, is_only_beside_a_tower=True),
    "qwen3_5_text": LayerKind(has_head_norms=True),
    "qwen3_5_moe_text": LayerKind(has_head_norms=True),
    "qwen3_moe": LayerKind(has_head_norms=True),
    "deepseek_v2": LayerKind(),
    "glm4_moe": LayerKind(),
}
WITH_LEAN_LAYER = tuple(name for name, family in FAMILIES.items() if family.has_lean_layer)
DENSE_TEXT_MODELS = tuple(name for name in WITH_LEAN_LAYER if not FAMILIES[name].is_only_beside_a_tower)
