"""Tiny random models, and small tokenizers that carry the makers' real chat templates."""

import copy
import functools
import importlib.util
import json
import shutil
from pathlib import Path

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from tests.helpers import published
from tests.helpers.support import SHARED, WORDS

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # large enough that attending to a wrong token shows in the loss
}
VOCABULARY = 512
SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152_064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
# Of NF4, as bitsandbytes needs on an AVX-512 CPU.
IN_WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}

_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_DEEPSEEK = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
_DEEPSEEK_ROLES = ["<｜User｜>", "<｜Assistant｜>"]
_DEEPSEEK_TOOLS = ["<｜tool▁sep｜>"] + [
    f"<｜tool▁{what}▁{edge}｜>" for what in ("calls", "call", "outputs", "output") for edge in ("begin", "end")
]
_GLM = ["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
_LLAMA = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
_LLAMAS_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@functools.cache
def trained_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=480, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    # With "\n\n" as one token, as in the real vocabularies, a token can reach from a prompt into its answer.
    backend.train_from_iterator([" ".join(WORDS), *WORDS, "system", "user", "assistant", "\n\n"] * 3, trainer)
    backend.decoder = decoders.ByteLevel()
    return backend.to_str()


def _llama_tokenizer():
    backend = Tokenizer.from_str(trained_bpe())
    words = pre_tokenizers.Split(Regex(_LLAMAS_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.add_special_tokens(_LLAMA)
    start = _LLAMA[0]
    backend.post_processor = processors.TemplateProcessing(f"{start} $A", None, [(start, backend.token_to_id(start))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=start, eos_token=_LLAMA[1])


def tokenizer(template="qwen2_5"):
    if template.startswith("deepseek"):
        made = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(trained_bpe()), bos_token=_DEEPSEEK[0], eos_token=_DEEPSEEK[1]
        )
        own = _DEEPSEEK_ROLES if "distill" in template else _DEEPSEEK_ROLES + _DEEPSEEK_TOOLS  # that one has Qwen's
        made.add_tokens([AddedToken(token, normalized=False) for token in own])  # not special, as published
    elif template.startswith("glm"):
        backend = _llama_tokenizer().backend_tokenizer  # whose way of cutting words GLM has too
        backend.post_processor = processors.ByteLevel()
        made = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_GLM[0], extra_special_tokens=_GLM)
    elif template.startswith("llama3"):
        made = _llama_tokenizer()
    else:
        bpe = json.loads(trained_bpe())["model"]
        made = Qwen2Tokenizer(vocab=bpe["vocab"], merges=[tuple(pair) for pair in bpe["merges"]], unk_token=None)
        made.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": _CHATML})
    made.add_tokens([AddedToken(t, normalized=False) for t in ("<think>", "</think>", "<tool_call>", "</tool_call>")])
    made.chat_template = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return made


def model(family="qwen2", **changes):
    torch.manual_seed(0)
    settings = {**SIZES, "vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **{**settings, **changes}), dtype=torch.float32
    )


def save_model(folder, family="qwen2", template="qwen2_5", stop="<|im_end|>", **changes):
    made = tokenizer(template)
    made.save_pretrained(folder)
    model(family, eos_token_id=made.convert_tokens_to_ids(stop), **changes).save_pretrained(folder)
    return folder


def end_answers_often(folder):
    """Change a saved model so that it does, where a random one hardly ever ends an answer."""
    saved = AutoModelForCausalLM.from_pretrained(folder)
    saved.lm_head.weight.data[saved.config.eos_token_id] *= 6
    saved.save_pretrained(folder)
    return folder


LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    **{f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")},
    **{f"linear_{name}_head_dim": 8 for name in ("key", "value")},
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
QWEN_EXPERTS = _EXPERTS | {"num_experts": 8}
HYBRID_EXPERTS = LINEAR_ATTENTION | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}
GLM = _EXPERTS | {"n_routed_experts": 8}
DEEPSEEK = _EXPERTS | {"n_routed_experts": 8, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": None}
DEEPSEEK |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
# For each published config: its chat template, and what is made small beside `SIZES`.
_SHRUNK = {
    "Qwen2.5-7B-Instruct": ("qwen2_5", {"head_dim": 128}),  # the only size at which the older chips have rotary
    "Qwen3-32B": ("qwen3", {}),
    "Qwen3-30B-A3B": ("qwen3", QWEN_EXPERTS),
    "Qwen3.5-0.8B": ("qwen3_5_nothink", LINEAR_ATTENTION | {"linear_num_value_heads": 4}),
    "Qwen3.5-35B-A3B": ("qwen3_5_think", HYBRID_EXPERTS | {"linear_num_value_heads": 4}),
    "GLM-4.5-Air": ("glm4moe", GLM),
    "DeepSeek-V2-Lite": ("deepseekv3", DEEPSEEK),
}


def made_small(config, name, **changes):
    config = copy.deepcopy(config)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    config.get("text_config", config).update(SIZES | _SHRUNK[name][1] | tokens | changes)
    if "vision_config" in config:
        config["vision_config"] |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    return config


def save_published(folder, name, **changes):
    """A published model with small sizes and a small vocabulary, and random weights in bf16, laid out as published."""
    made, has_a_tower = tokenizer(_SHRUNK[name][0]), "vision_config" in published.SETTINGS[name]
    made.save_pretrained(folder)
    stop = "<|endoftext|>" if has_a_tower else made.eos_token  # Qwen3.5's config has the other EOS
    stops = made.convert_tokens_to_ids(_GLM[:3] if name.startswith("GLM") else stop)
    config = made_small(published.SETTINGS[name], name, eos_token_id=stops, **changes)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if has_a_tower else AutoModelForCausalLM
    built = kind.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    for name, weight in built.named_parameters():
        weight.data += 0.2 * torch.randn_like(weight) * ("norm" in name)  # or ignoring a norm's weight would pass
        if name.endswith("dt_bias"):  # at its initial 1 the state is gone in a token, and gradients are noisy to 3e-4
            weight.data.fill_(-4)
    for name, bias in built.named_buffers():
        if name.endswith("e_score_correction_bias"):  # or ignoring it would pass
            bias.normal_(std=0.2)
    built.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_shrunk(folder, name, tokenizer_name):
    """A published config with its real tokenizer and vocabulary, and everything else made small."""
    folder.mkdir(exist_ok=True)
    for source in (SHARED / "models" / name, SHARED / "models" / tokenizer_name):
        for file in source.iterdir():
            shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **SIZES}))
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    kept = {path: path.read_bytes() for path in folder.glob("*config.json")}
    made.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    for path, published_bytes in kept.items():
        path.write_bytes(published_bytes)
    return folder
