"""What an edited script gives its trainer: refusing what would have no effect, and describing its optimizer."""

from typing import Any

from transformers import TrainingArguments

from ascend_recipes.base.console import UserError
from ascend_recipes.runs.options import stock_flags

# Arguments of Trainer that would have no effect here, each with what to do instead.
_NOT_HONOURED = {
    "compute_metrics": (
        "evaluation never holds the logits. Name a score with --metric_for_best_model, or compute your own in a "
        "callback's on_evaluate"
    ),
    "preprocess_logits_for_metrics": "evaluation never holds the logits. Leave it out",
    "compute_loss_func": "a step never holds the logits. Write an Objective, as docs/code.md shows",
    "data_collator": "samples are packed without padding. Leave it out, or give a `builder` of your own",
    "model_init": "the run is planned for one model. Leave it out, and start one run for each trial",
}
# Refused flags whose fields are on by default, or that we or transformers set.
_FILLED_IN = """average_tokens_across_devices eval_do_concat_batches dataloader_in_order length_column_name hub_strategy
    accelerator_config fsdp_config use_cache save_on_each_node logging_nan_inf_filter"""


def refuse_unhonoured(arguments: dict[str, Any]) -> None:
    """Refuse those of Trainer's arguments that our steps would ignore."""
    for name, instead in _NOT_HONOURED.items():
        if arguments.get(name) is not None:
            raise UserError(f"The trainer can't honour {name}, since {instead}.")


def refuse_unsupported(args: TrainingArguments) -> None:
    """Refuse the fields of `args` that a script has switched on, and that are refused as flags."""
    for name, reason in stock_flags.REFUSED.items():
        value = getattr(args, name, None)
        if name not in _FILLED_IN.split() and value and not stock_flags.is_off(value):
            raise UserError(f"The trainer can't honour {name}: {reason}. Leave it out of train.py.")


def optimizer_of(trainer: Any) -> dict[str, Any]:
    """Return the optimizer and the schedule that the script has given the trainer, if it has."""
    given: dict[str, Any] = {}
    if trainer.optimizer:
        groups = [
            {name: value for name, value in group.items() if isinstance(value, int | float | tuple)}
            for group in trainer.optimizer.param_groups
        ]
        given["optimizer"] = [type(trainer.optimizer).__name__, groups]
    if trainer.optimizer_cls_and_kwargs:
        kind, options = trainer.optimizer_cls_and_kwargs
        given["optimizer"] = [kind.__name__, {name: value for name, value in options.items() if name != "params"}]
    if trainer.lr_scheduler:
        given["lr_scheduler"] = type(trainer.lr_scheduler).__name__
    return given
