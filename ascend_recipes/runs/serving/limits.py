"""What vLLM and vllm-ascend can't serve, by their sources at release 0.23, and what the export for Ollama takes."""

from typing import Any

from ascend_recipes.base.fetching import adapter_config

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
# vllm-ascend's LoRA kernels end here. Above it, the adapter is copied for each token, which takes gigabytes.
HIGHEST_RANK_ON_ASCEND = 64
NO_ADAPTERS_ON_A_310P = "vllm-ascend serves no unmerged adapter on a 310P"
CONFIG_ON_A_310P = {"ascend_compilation_config": {"enable_npugraph_ex": False}}  # for --additional-config
FIRST_VLLM_FOR_TEXT_ONLY_QWEN3_5 = "0.27"
GGUF_FAMILIES = ("qwen2", "qwen3", "llama")  # llama.cpp's names for them are transformers'
_TEXT_ONLY_QWEN3_5 = ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")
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


def rank_obstacle_on_ascend(rank: int) -> str:
    """Return why vllm-ascend can't serve an adapter of this rank unmerged on any chip, or nothing."""
    if rank <= HIGHEST_RANK_ON_ASCEND:
        return ""
    return f"vllm-ascend's LoRA kernels end at rank {HIGHEST_RANK_ON_ASCEND}, and this adapter has rank {rank}"


def obstacle_on_device(device_name: str, rank: int) -> str:
    """Return why this kind of card can't serve an adapter that vLLM itself takes unmerged, or nothing."""
    if device_name.startswith("Ascend310P"):
        return NO_ADAPTERS_ON_A_310P
    return rank_obstacle_on_ascend(rank) if device_name.startswith("Ascend") else ""


def is_text_only_qwen3_5(architecture: str) -> bool:
    return architecture in _TEXT_ONLY_QWEN3_5


def warning_about(architecture: str) -> str:
    """Return a warning if only a newer vLLM has a class for a whole model of this architecture, or nothing."""
    if not is_text_only_qwen3_5(architecture):
        return ""
    return (
        f"Warning: serve.sh will need vLLM {FIRST_VLLM_FOR_TEXT_ONLY_QWEN3_5} or later. Earlier ones have no class for "
        f"{architecture}, which is Qwen3.5 without its vision tower. If the run began on the maker's whole model, and "
        "that is on this machine, merging the run puts the tower back, and they can serve the result."
    )
