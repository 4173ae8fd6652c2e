"""`--yarn_factor`: YaRN position encoding, with which a model reads more tokens than it was made for."""

from typing import Any

from ascend_recipes.base.console import UserError

# Qwen3's config adds room for an answer to the length on which it was trained.
_TRAINED_LENGTHS = {("qwen3", 40960): 32768, ("qwen3_moe", 40960): 32768}


def native_length(config: Any) -> int | None:
    """Return the length that `--yarn_factor` multiplies, or None if the model can't take it."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "default":
        return _TRAINED_LENGTHS.get((text.model_type, text.max_position_embeddings), text.max_position_embeddings)
    is_as_we_set_it = rope.get("rope_type") == "yarn" and not {"mscale_all_dim", "attention_factor"} & rope.keys()
    return rope["original_max_position_embeddings"] if is_as_we_set_it else None


def settings(config: Any, factor: float) -> tuple[dict[str, Any], int]:
    """Return the entries of the config's rope section for that factor, and the length that the model then reads."""
    native = native_length(config)
    if native is None:
        raise UserError(
            "--yarn_factor needs a model with plain rotary positions. This one has another kind, or scales them "
            "already. Leave the flag out."
        )
    rope = {"rope_type": "yarn", "factor": float(factor), "original_max_position_embeddings": native}
    return rope, int(native * factor)


def stretch(config: Any, factor: float | None) -> Any:
    """Change a config to that factor, in place, and return it. Without a factor, it stays as it is."""
    if factor:
        text = config.get_text_config()
        rope, text.max_position_embeddings = settings(config, factor)
        text.rope_parameters = text.rope_parameters | rope
    return config
