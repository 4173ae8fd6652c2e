"""How a shipped model chooses its tokens, as a generation config says it."""

import json
from pathlib import Path
from typing import Any

from ascend_recipes.runs.serving.chat_settings import ChatSettings

FILE = "generation_config.json"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
_MAKERS = "makers_sampling"  # kept beside a classifier's settings, for a run that starts from it and is none


def as_judged(folder: Path, chat_settings: ChatSettings) -> dict[str, Any]:
    """Return the folder's generation config, without a penalty for repeats, and without sampling for a classifier."""
    config = json.loads((folder / FILE).read_bytes()) if (folder / FILE).is_file() else {}
    sampling = config.get(_MAKERS, {name: config[name] for name in _SAMPLING if name in config})
    others = {name: value for name, value in config.items() if name not in (*_SAMPLING, _MAKERS)}
    if "repetition_penalty" in others:
        others["repetition_penalty"] = 1.0
    if not chat_settings.answers_with_a_label:
        return others | sampling
    others.pop("_from_model_config", None)  # with it, transformers 4 may rebuild these settings from config.json
    # transformers goes by the first, and vLLM and llama.cpp by the second.
    return others | {"do_sample": False, "temperature": 0.0, _MAKERS: sampling}
