"""What vLLM 0.23, the release that vllm-ascend builds on, can't load."""

from typing import Any

from common.options import adapter_config

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
_WITHOUT_A_CLASS = ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")
_IN_PLAIN_WORDS = {"use_dora": "DoRA", "trainable_token_indices": "added tokens"}


def obstacle_to_serving_unmerged(config: dict[str, Any]) -> str:
    """Return what vLLM would refuse in this adapter, or pass over without a word, or nothing."""
    if extras := [name for name in adapter_config.extras(config) if name != "use_rslora"]:
        return _IN_PLAIN_WORDS.get(extras[0], extras[0])
    if config["r"] > LORA_RANKS[-1]:
        return f"a rank above {LORA_RANKS[-1]}"
    if config.get("target_parameters"):
        return "LoRA on routed experts"
    targets = config["target_modules"]
    targets = [targets] if isinstance(targets, str) else targets
    if any(name in target for target in targets for name in adapter_config.VOCABULARY_MATRICES):
        return "LoRA on the embedding or the head"  # it takes that only for some families
    return ""


def lora_rank_for(rank: int) -> int:
    """Return the lowest --max-lora-rank that takes an adapter of this rank."""
    return next(allowed for allowed in LORA_RANKS if allowed >= rank)


def warning_about(architecture: str) -> str:
    """Return a warning if vLLM has no class for a whole model of this architecture, or nothing."""
    if architecture not in _WITHOUT_A_CLASS:
        return ""
    return (
        f"Warning: vLLM 0.23 has no class for {architecture}, which is Qwen3.5 without its vision tower, so serve.sh "
        "may not start. A LoRA run on the maker's whole model keeps the tower, and can be served."
    )
