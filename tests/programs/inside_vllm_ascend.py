"""Ask vllm-ascend's own code how it would load each layer of some folders. What needs a card is left out of it.

Prints a JSON list with, for each folder, the method that it detects and the weights that it takes for 8-bit ones.
"""

# ruff: noqa: E402

import json
import re
import sys
from pathlib import Path
from unittest import mock

for name in ("torch_npu", "vllm_ascend.logger", "vllm_ascend.utils", "vllm_ascend.quantization.methods"):
    sys.modules[name] = mock.MagicMock(ASCEND_QUANTIZATION_METHOD="ascend", __spec__=None)
del sys.modules["torch_npu"]  # or transformers would look for a card

import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform

vllm.platforms.current_platform = UnspecifiedPlatform()

from safetensors import safe_open
from vllm_ascend.quantization import modelslim_config
from vllm_ascend.quantization.utils import detect_quantization_method

# vLLM's own Qwen2, Qwen3 and Llama bring this mapping. vllm-ascend has those of the other families.
DENSE = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def layer_of(weight, mapping):
    """The name of vLLM's layer that holds this weight, as one of several if it is fused."""
    parent, _, own = weight.removesuffix(".weight").rpartition(".")
    if routed := re.fullmatch(r"(.*\.experts)\.\d+", parent):
        return routed[1]
    fused = next((name for name, parts in mapping.items() if own in parts and name != "fused_qkv_a_proj"), own)
    return f"{parent}.{fused}".lstrip(".")


def inspect(folder):
    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    mapping = modelslim_config.get_packed_modules_mapping(model_type) or DENSE
    config = modelslim_config.AscendModelSlimConfig()
    config.maybe_update_config(folder)
    with safe_open(f"{folder}/model.safetensors", "pt") as opened:
        weights = [name for name in opened.keys() if name.endswith(".weight")]  # noqa: SIM118
    quantised = []
    for weight in weights:
        layer = layer_of(weight, mapping)
        if not config.is_layer_skipped_ascend(layer, mapping):
            assert modelslim_config.get_linear_quant_type(config.quant_description, layer, mapping) == "W8A8_DYNAMIC"
            quantised.append(weight)
    return {"method": detect_quantization_method(folder), "quantised": quantised}


print(json.dumps([inspect(folder) for folder in sys.argv[1:]]))
