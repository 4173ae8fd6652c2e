"""LoRA on Qwen3-VL-4B-Instruct, to learn from pictures: invoices, forms and photos.

Start or resume:  bash run.sh --data receipts.xlsx
"""

import common.preflight  # noqa: F401  # explains a broken CANN before `import torch` can crash on it

# isort: split
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from common import recipe
from common.objectives import NextToken
from common.training.trainer import PackedTrainer


def main() -> None:
    flags = recipe.parse_flags(  # the defaults; any field of transformers' TrainingArguments can be set here too
        __doc__,
        model="Qwen/Qwen3-VL-4B-Instruct",  # or Qwen2.5-VL, Qwen3.5, or SmolVLM for a CPU
        max_image_tokens="auto",  # 1,280, at which the small print of an A4 page can be read
        max_length="auto",
        lora_rank=16,
        lora_alpha=32,
        lora_dropout=0.05,
        lora_targets="auto",  # the linear layers of the text model. The vision tower stays as it is
        lora_routed_experts=False,
        lora_variant="plain",  # or rslora, or dora
        add_tokens=None,
        quantize="none",  # nf4 makes it QLoRA
        deepspeed="auto",  # ZeRO-3, if the weights don't fit one card
        num_train_epochs="auto",  # by the size of the data
        learning_rate="auto",  # by the model's width and the length of the run
        warmup_steps="auto",
        lr_scheduler_type="cosine",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
    )
    device = recipe.choose_device(flags)
    inputs = recipe.read_inputs(flags, device, NextToken(), kind="pictures")  # the loss is the mean over answer tokens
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
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": device.dtype}
    quantization = {  # the tower and the head keep their precision
        "nf4": BitsAndBytesConfig(**nf4, llm_int8_skip_modules=recipe.UNQUANTISED),
        "int8": BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=recipe.UNQUANTISED),
    }.get(flags.quantize)

    # A run that won't fit the card or the disk fails here, before the weights are fetched. --plan stops here.
    run = recipe.start(inputs, lora)
    with recipe.loading(run) as base:
        model = AutoModelForImageTextToText.from_pretrained(
            base.folder,
            dtype=device.dtype,
            quantization_config=quantization,
            device_map=base.device_map,
            trust_remote_code=False,
        )
    model = get_peft_model(inputs.new_tokens.give_rows(model), lora)
    ready = recipe.prepare_model(base, model)  # recomputation, --adapter, the fast path, and the tower set apart

    trainer = PackedTrainer(**ready.trainer_options)
    recipe.train(ready, trainer)  # resumes if it can, and saves


if __name__ == "__main__":
    recipe.main(main)
