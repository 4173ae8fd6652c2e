"""What sets each recipe's default model apart, other than its sizes, so that its tests need no published file.

`test_published.py` holds these settings against the makers' own configs, where those are at hand.
"""

import copy

from transformers import AutoConfig

from tests.helpers.support import SHARED

_QWEN = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_PARTIAL_ROTARY = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}

# Their configs are not at hand. Their sizes are the defaults of transformers' config classes, which name these models.
FROM_OTHER_SOURCES = {"Qwen3.5-35B-A3B": {}, "GLM-4.5-Air": {"head_dim": 128}}
SETTINGS = {
    "Qwen2.5-7B-Instruct": _QWEN
    | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "max_position_embeddings": 32_768}
    | {"sliding_window": 131_072, "use_sliding_window": False},
    "Qwen3-32B": _QWEN
    | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "max_position_embeddings": 40_960},
    "Qwen3-30B-A3B": _QWEN
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "max_position_embeddings": 40_960}
    | {"norm_topk_prob": True},
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": {
            "model_type": "qwen3_5_text",
            "dtype": "bfloat16",
            "max_position_embeddings": 262_144,
            "tie_word_embeddings": True,
            "rope_parameters": _PARTIAL_ROTARY | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        },
        "vision_config": {"model_type": "qwen3_5", "out_hidden_size": 1024},
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": {
            "model_type": "qwen3_5_moe_text",
            "dtype": "bfloat16",
            "max_position_embeddings": 262_144,
            "rope_parameters": _PARTIAL_ROTARY | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        },
        "vision_config": {"model_type": "qwen3_5_moe", "out_hidden_size": 2048},
    },
    "GLM-4.5-Air": {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "torch_dtype": "bfloat16",
        "attention_bias": True,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131_072,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e6,
        "use_qk_norm": False,
    },
    "DeepSeek-V2-Lite": {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV2ForCausalLM"},  # which must not be run
        "torch_dtype": "bfloat16",
        "max_position_embeddings": 163_840,
        "first_k_dense_replace": 1,
        "n_shared_experts": 2,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": None,
        "rope_theta": 1e4,
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
}


def config_of(name):
    """The model's config at its real sizes. Most need `../shared`."""
    if name in FROM_OTHER_SOURCES:
        return AutoConfig.for_model(**copy.deepcopy(SETTINGS[name] | FROM_OTHER_SOURCES[name]))
    return AutoConfig.from_pretrained(SHARED / "models" / name)
