"""Which of the usual flags this recipe honours. It refuses each of the others by name."""

import argparse
import sys
from argparse import Namespace

from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.parser import Parser
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.runs.options.automatic import AUTO
from ascend_recipes.runs.options.flags import piece_size
from ascend_recipes.runs.options.recipe_flags import Flags

from cluster import Cluster

_TAKEN = """help help_all model hub data eval_data eval_fraction columns encoding system tools max_bad_fraction
    max_length dtype bf16 fp16 use_cpu plain recompute quantize lora_rank lora_alpha lora_dropout lora_targets adapter
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps micro_batch_tokens
    train_sampling_strategy num_train_epochs max_steps seed data_seed learning_rate lr_scheduler_type warmup_steps
    weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm logging_strategy logging_steps logging_first_step
    disable_tqdm report_to eval_strategy eval_steps eval_delay patience output_dir save_strategy save_steps
    save_total_limit load_best_model_at_end resume_from_checkpoint"""
_CHOICES = {
    "quantize": ["none"],
    "recompute": ["auto", "all"],  # a layer's weights are gathered again for the backward pass
    "lr_scheduler_type": ["cosine", "linear", "constant", "constant_with_warmup"],
    "save_strategy": ["steps", "epoch", "no"],
    "report_to": ["tensorboard", "none"],
}


def restrict(parser: Parser) -> None:
    """Take the other flags out of the help, and refuse any of them that was given."""
    given = {word.partition("=")[0] for word in sys.argv[1:]}
    for action in parser._actions:
        action.choices = _CHOICES.get(action.dest, action.choices)
        if action.dest not in _TAKEN.split():
            action.help = argparse.SUPPRESS
            if names := given & set(action.option_strings):
                raise UserError(f"{min(names)} is not supported under MindSpore. Leave it out; see --help_all.")


def checked(flags: Flags) -> Flags:
    """Refuse the values that `TrainingArguments` would, and return the flags with no quantisation."""
    if flags.yarn_factor:  # --adapter brought it
        raise UserError("The adapter was trained with --yarn_factor, which MindSpore's recipe lacks. Use another one.")
    if flags.quantize != "none":  # --adapter brought it
        say(f"The adapter was trained on {flags.quantize} weights. This run goes on with the original ones.")
    for kind in ("logging", "eval", "save"):
        steps = getattr(flags, f"{kind}_steps")
        if not steps or (steps > 1 and steps % 1):
            raise UserError(f"--{kind}_steps {steps:g} makes no sense. Give a whole number, or a share of the run.")
    is_a_warm_up = flags.warmup_steps == AUTO or flags.warmup_steps >= 0
    is_a_beta = flags.adam_beta2 == AUTO or 0 <= flags.adam_beta2 < 1
    if not (is_a_warm_up and 0 <= flags.adam_beta1 < 1 and is_a_beta):
        raise UserError("--warmup_steps can't be negative, and --adam_beta1 and --adam_beta2 lie from 0 to below 1.")
    if flags.load_best_model_at_end and "no" in (flags.save_strategy, flags.eval_strategy):
        raise UserError("--load_best_model_at_end needs evaluations and checkpoints. Leave out the strategy `no`.")
    return flags.replace(quantize="none")


def with_length(flags: Flags, data: Data) -> Flags:
    """Return the flags with the length that the data was prepared for, and the size of a piece, which follows it."""
    length = data.settings["max_length"]
    piece = flags.micro_batch_tokens or piece_size(flags.per_device_train_batch_size, length)
    return flags.replace(max_length=length, micro_batch_tokens=piece)


def training_arguments(flags: Flags, cluster: Cluster, data: Data) -> Namespace:
    """Return what Trainer's callbacks read of `TrainingArguments`, which itself needs torch."""
    wants_best = bool(flags.load_best_model_at_end or flags.patience)
    if wants_best and not data.heldout:
        raise UserError("The flags ask for evaluation, but no row is held out. Give --eval_fraction or --eval_data.")
    resolved = {
        "world_size": cluster.ranks,
        "should_save": not cluster.rank,
        "local_process_index": Ranks.current().local_rank,
        "bf16": cluster.precision == "bf16",
        "fp16": cluster.precision == "fp16",
        "optim": "adamw_mindspore",  # so that neither kind of recipe tries the other's checkpoints
        "eval_strategy": flags.eval_strategy if data.heldout else "no",
        "load_best_model_at_end": wants_best,
    }
    return Namespace(**vars(flags) | resolved)
