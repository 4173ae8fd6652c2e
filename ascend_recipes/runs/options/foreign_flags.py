"""The flag names of other trainers and of older transformers. `docs/coming-from.md` has the same for users."""

from collections.abc import Mapping
from typing import Any

from ascend_recipes.base.console import UserError

# Each of our flags, and the names that mean exactly the same. Those are accepted.
_SAME_AS = {
    "model": "model_name_or_path",
    "data": "data_path train_file",
    "eval_data": "validation_file",
    "eval_fraction": "val_size split_dataset_ratio",
    "system": "default_system",
    "max_length": "cutoff_len max_seq_length model_max_length",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target target_modules lora_target_modules",
    "adapter": "adapter_name_or_path adapters",
    "eval_strategy": "evaluation_strategy",
    "warmup_steps": "warmup_ratio",
    "method": "rlhf_type",
    "beta": "pref_beta",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
    "max_new_tokens": "max_completion_length",
    "mask_truncated": "overlong_filter mask_truncated_completions",
}
TWINS = {twin: ours for ours, twins in _SAME_AS.items() for twin in twins.split()}

# What to use, and the names that are refused with that advice, since their values or their effect differ from ours.
_IN_PLACE_OF = {
    "--data, with the file itself": "dataset dataset_name dataset_dir",
    "--eval_data, with the file itself": "eval_dataset val_dataset",
    "--learning_rate": "lr",
    "--num_train_epochs": "epochs num_epochs",
    "--per_device_train_batch_size": "batch_size",
    "--columns text=NAME": "dataset_text_field",
    "--yarn_factor X": "rope_scaling",
    "--lora_variant rslora": "use_rslora",
    "--lora_variant dora": "use_dora",
    "--add_tokens A,B": "new_special_tokens",
    "--quantize nf4": "load_in_4bit",
    "--quantize int8": "load_in_8bit",
    "--quantize nf4 or int8": "quantization_bit quant_bits",
    "--dtype bf16, fp16 or fp32": "torch_dtype",
    "--hub huggingface or modelscope": "use_hf",
    "--use_cpu": "no_cuda",
    "--method dpo, simpo, orpo or kto": "pref_loss",
    "--sft_weight X": "pref_ftx rpo_alpha cpo_alpha loss_weights",
    "--reward NAME or FILE.py:FUNCTION": "reward_funcs external_plugins",
    "--rollout_endpoint URL": "use_vllm",
    "a new --output_dir, since the same one resumes its run": "overwrite_output_dir",
    "the recipe for that kind of training": "stage finetuning_type tuner_type train_type",
    "the preference recipe's --method; GRPO's loss is always dapo": "loss_type",
    "nothing: the model's own chat template is used": "template",
    "nothing: samples are packed wherever that is exact": "packing neat_packing padding_free group_by_length",
    "nothing: the attention is chosen, and checked on your card": "flash_attn attn_impl attn_implementation",
    "nothing: the reference is the model as the run starts": (
        "ref_model ref_model_adapters ref_adapters precompute_ref_log_probs"
    ),
    "nothing: code that comes with a model is never run": "trust_remote_code",
}
ADVICE = {name: advice for advice, names in _IN_PLACE_OF.items() for name in names.split()}


def with_our_names(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a script's defaults, with each twin under the name of our flag."""
    if not 0 <= defaults.get("warmup_ratio", 0) < 1:  # as warmup_steps, 1 would mean one step
        raise UserError("The recipe's warmup_ratio must be from 0 to below 1. Correct it in train.py.")
    renamed: dict[str, Any] = {}
    for name, value in defaults.items():
        ours = TWINS.get(name, name)
        if ours in renamed:
            both = " and ".join(one for one in defaults if TWINS.get(one, one) == ours)
            raise UserError(f"The recipe sets {both}, which mean the same. Keep one of them in train.py.")
        renamed[ours] = value
    return renamed
