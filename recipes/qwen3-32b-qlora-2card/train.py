"""QLoRA on Qwen3-32B, on two 64 GB cards. Each holds its own 4-bit copy of the model.

Start or resume:  bash run.sh --data chats.xlsx
"""

import common.preflight  # noqa: F401  # explains a broken CANN before `import torch` can crash on it

# isort: split
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from common import recipe
from common.objectives import NextToken
from common.training.trainer import PackedTrainer


def main() -> None:
    flags = recipe.parse_flags(  # the defaults; any field of transformers' TrainingArguments can be set here too
        __doc__,
        model="Qwen/Qwen3-32B",
        max_length="auto",
        lora_rank=16,
        lora_alpha=32,
        lora_dropout=0.05,
        lora_targets="auto",  # all linear layers; in a mixture of experts, attention and the shared experts
        lora_routed_experts=False,
        lora_variant="plain",  # or rslora, or dora
        add_tokens=None,
        quantize="nf4",  # or none, for unquantised weights
        deepspeed="auto",  # ZeRO-3, if the weights don't fit one card
        num_train_epochs="auto",  # by the size of the data
        learning_rate="auto",  # by the model's width and the length of the run
        warmup_steps="auto",
        lr_scheduler_type="cosine",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
        tokens_per_step="auto",  # on plain text, in place of those two
    )
    device = recipe.choose_device(flags)
    inputs = recipe.read_inputs(flags, device, NextToken())  # the loss: the mean over a step's answer tokens
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=flags.lora_rank,
        lora_alpha=flags.lora_alpha,
        lora_dropout=flags.lora_dropout,
        target_modules=inputs.lora_targets.layers,
        target_parameters=inputs.lora_targets.experts,
        use_rslora=flags.lora_variant == "rslora",
        use_dora=flags.lora_variant == "dora",
        trainable_token_indices=inputs.new_tokens.indices,
    )
    quantization = {
        "nf4": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=device.dtype),
        "int8": BitsAndBytesConfig(load_in_8bit=True),
    }.get(flags.quantize)

    # A run that won't fit the card or the disk fails here, before the weights are fetched. --plan stops here.
    run = recipe.start(inputs, lora)
    with recipe.loading(run) as base:  # each weight is quantised as it is read, so the 16-bit model is never held
        model = AutoModelForCausalLM.from_pretrained(
            base.folder,
            dtype=device.dtype,
            quantization_config=quantization,
            device_map=base.device_map,
            trust_remote_code=False,
        )
    model = get_peft_model(inputs.new_tokens.give_rows(model), lora)
    ready = recipe.prepare_model(base, model)  # recomputation, --adapter and the fast path

    trainer = PackedTrainer(**ready.trainer_options)
    recipe.train(ready, trainer)  # resumes if it can, and saves


if __name__ == "__main__":
    recipe.main(main)
