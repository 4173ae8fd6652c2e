"""GRPO with LoRA on Qwen2.5-1.5B-Instruct: learning from a reward, which is a score or your own function.

Start or resume:  bash run.sh --data problems.xlsx --reward final_number
"""

import common.preflight  # noqa: F401  # explains a broken CANN before `import torch` can crash on it

# isort: split
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from common import recipe
from common.rollouts import memory, options, server
from common.rollouts.trainer import RewardTrainer

from grpo import GRPO  # beside this file


def main() -> None:
    flags = recipe.parse_flags(  # the defaults; any field of transformers' TrainingArguments can be set here too
        __doc__,
        options.add_flags,
        model="Qwen/Qwen2.5-1.5B-Instruct",
        max_length="auto",  # of a prompt
        max_new_tokens=512,
        num_generations=8,
        temperature=1.0,
        beta=0.0,  # above 0, each step also scores its answers as the run started
        mask_truncated=False,
        lora_rank=16,
        lora_alpha=32,
        lora_dropout=0.0,  # the model that is trained should be the one that sampled
        lora_targets="auto",  # all linear layers; in a mixture of experts, attention and the shared experts
        lora_routed_experts=False,
        lora_variant="plain",  # or rslora, or dora
        add_tokens=None,
        quantize="none",  # nf4 makes it QLoRA
        deepspeed="auto",  # ZeRO-3, if the weights don't fit one card
        num_train_epochs=1,
        learning_rate="auto",  # a tenth of the supervised rate
        lr_scheduler_type="constant",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,  # prompts, each with its group of answers
    )
    device = recipe.choose_device(flags)
    inputs = recipe.read_prompts(flags, device, GRPO.of(flags))  # which also tries each reward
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
    vllm = server.connect(inputs, lora)  # None without --rollout_endpoint

    # A run that won't fit the card or the disk fails here, before the weights are fetched. --plan stops here.
    run = recipe.start(inputs, lora, memory.of_rollouts(inputs))
    with recipe.loading(run) as base:
        model = AutoModelForCausalLM.from_pretrained(
            base.folder,
            dtype=device.dtype,
            quantization_config=quantization,
            device_map=base.device_map,
            trust_remote_code=False,
        )
    model = get_peft_model(inputs.new_tokens.give_rows(model), lora)
    ready = recipe.prepare_model(base, model)  # recomputation, --adapter and the fast path

    recipe.train(ready, RewardTrainer(ready, vllm))  # resumes if it can, and saves


if __name__ == "__main__":
    recipe.main(main)
