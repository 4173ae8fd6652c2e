"""DPO, SimPO, ORPO or KTO, with LoRA on Qwen2.5-7B-Instruct: learning from pairs of answers, or from ratings.

Start or resume:  bash run.sh --data pairs.xlsx --adapter output/qwen2.5-7b-lora
"""

import common.preflight  # noqa: F401  # explains a broken CANN before `import torch` can crash on it

# isort: split
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from common import recipe
from common.training.preference_trainer import PreferenceTrainer

import methods  # beside this file, as are the losses


def lora_config(flags: recipe.Flags, inputs: recipe.Inputs) -> LoraConfig:
    return LoraConfig(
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


def main() -> None:
    flags = recipe.parse_flags(  # the defaults; any field of transformers' TrainingArguments can be set here too
        __doc__,
        methods.add_flags,
        method="auto",  # DPO for pairs, KTO for rated answers
        model="Qwen/Qwen2.5-7B-Instruct",
        max_length="auto",
        all_weights=False,  # True trains every weight, in place of LoRA
        lora_rank=16,
        lora_alpha=32,
        lora_dropout=0.0,  # its noise would count as a change from the reference
        lora_targets="auto",  # all linear layers; in a mixture of experts, attention and the shared experts
        lora_routed_experts=False,
        lora_variant="plain",  # or rslora, or dora
        add_tokens=None,
        quantize="none",  # nf4 makes it QLoRA
        deepspeed="auto",  # ZeRO-3, if the weights don't fit one card; with all weights, the lightest that fits
        num_train_epochs=1,
        learning_rate="auto",  # a tenth of the supervised rate: these losses are easy to overdo
        lr_scheduler_type="cosine",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
    )
    device = recipe.choose_device(flags)
    inputs = recipe.read_preferences(flags, device, lambda rows: methods.choose(flags, rows))
    methods.announce(inputs)
    lora = None if flags.all_weights else lora_config(flags, inputs)
    quantization = {
        "nf4": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=device.dtype),
        "int8": BitsAndBytesConfig(load_in_8bit=True),
    }.get(flags.quantize)

    # A run that won't fit the card or the disk fails here, before the weights are fetched. --plan stops here.
    run = recipe.start(inputs, lora)
    with recipe.loading(run) as base:
        model = AutoModelForCausalLM.from_pretrained(
            base.folder,
            dtype=device.dtype if lora or run.args.deepspeed else torch.float32,  # 16 bits would lose small updates
            quantization_config=quantization,
            device_map=base.device_map,
            trust_remote_code=False,
        )
    if lora:
        model = get_peft_model(inputs.new_tokens.give_rows(model), lora)
    ready = recipe.prepare_model(base, model)  # recomputation, --adapter and the fast path

    trainer = PreferenceTrainer(**ready.trainer_options)  # the reference is the model as it is now, with --adapter
    recipe.train(ready, trainer)  # resumes if it can, and saves


if __name__ == "__main__":
    recipe.main(main)
