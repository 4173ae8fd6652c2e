"""Refusing a model that does not suit the run, from its config alone and so before its weights are fetched."""

import math
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import yarn

W8A8_DESCRIPTION = "quant_model_description.json"  # by which vllm-ascend knows an 8-bit model


def refuse_an_8_bit_export(folder: Path) -> None:
    if (folder / W8A8_DESCRIPTION).is_file():
        raise UserError(
            f"The model in {folder} is in 8 bits, which only vllm-ascend can run. Give its run or its 16-bit version "
            "or, to predict, the --endpoint that serves it."
        )


def require_suited(folder: str, config: Any, tokens: int, longest: int) -> None:
    """Refuse a model that is quantised, or too small for a tokenizer of `tokens` or for the `longest` sample."""
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        raise UserError(f"The model in {folder} is quantised. Give its 16-bit version.")
    refuse_an_8_bit_export(Path(folder))
    rows = getattr(text, "vocab_size", tokens)
    if tokens > rows:
        raise UserError(
            f"The tokenizer has {tokens:,} tokens and the model {rows:,}. Use the model's own tokenizer files."
        )
    limit = getattr(text, "max_position_embeddings", longest)
    if longest > limit:
        native = yarn.native_length(config)
        longer = f" Or train with --yarn_factor {math.ceil(longest / native)}, to read more." if native else ""
        raise UserError(
            f"A sample has {longest:,} tokens, and this model reads {limit:,}. Pass --max_length {limit}.{longer}"
        )
