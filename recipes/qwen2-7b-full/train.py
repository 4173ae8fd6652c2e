"""Every weight of Qwen2-7B, on text or chats, with DeepSpeed ZeRO.

Start or resume:  NPROC=8 bash run.sh --data handbook.txt
"""

import common.preflight  # noqa: F401  # explains a broken CANN before `import torch` can crash on it

# isort: split
import torch
from transformers import AutoModelForCausalLM

from common import recipe
from common.objectives import NextToken
from common.training.trainer import PackedTrainer


def main() -> None:
    flags = recipe.parse_flags(  # the defaults; any field of transformers' TrainingArguments can be set here too
        __doc__,
        model="Qwen/Qwen2-7B",
        max_length="auto",
        deepspeed="auto",  # the lightest config that fits
        num_train_epochs="auto",  # by the size of the data
        learning_rate="auto",  # by the model's width and the length of the run
        lr_scheduler_type="auto",  # a cosine, which on plain text ends at a tenth
        warmup_steps="auto",
        weight_decay="auto",  # 0.1 on plain text, and 0 on chats
        adam_beta2="auto",  # 0.95 on plain text, and 0.999 on chats
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
        tokens_per_step="auto",  # on plain text, in place of those two
        save_total_limit="auto",  # the newest, which takes 100 GiB, and the weights of the best
    )
    device = recipe.choose_device(flags)
    # The loss is the mean over a step's trained tokens. With its head trained, a base model can learn to end a turn.
    inputs = recipe.read_inputs(flags, device, NextToken(), trains_the_head=True)

    # A run that won't fit the card or the disk fails here, before the weights are fetched. --plan stops here.
    run = recipe.start(inputs)
    with recipe.loading(run) as base:
        model = AutoModelForCausalLM.from_pretrained(
            base.folder,
            # Small updates vanish in 16 bits. DeepSpeed keeps fp32 masters; without it, the weights are those.
            dtype=device.dtype if run.args.deepspeed else torch.float32,
            device_map=base.device_map,
            trust_remote_code=False,
        )
    ready = recipe.prepare_model(base, model)  # recomputation and the fast path

    trainer = PackedTrainer(**ready.trainer_options)
    recipe.train(ready, trainer)  # resumes if it can, and saves


if __name__ == "__main__":
    recipe.main(main)
