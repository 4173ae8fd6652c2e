"""The flags of `TrainingArguments`. Each is honoured, or refused by name: none is silently ignored."""

import argparse
import sys
from pathlib import Path

from transformers import HfArgumentParser, TrainingArguments

from ascend_recipes import HOME
from ascend_recipes.base import score_names
from ascend_recipes.base.console import UserError
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import automatic, foreign_flags

_REFUSED_BECAUSE = {
    "several cards run under DDP (NPROC=N bash run.sh) or --deepspeed": "fsdp fsdp_config parallelism_config",
    "the loss is the mean over a step's supervised tokens": "label_smoothing_factor average_tokens_across_devices",
    "it would change the step; to save memory, use --micro_batch_tokens or --recompute": "auto_find_batch_size",
    "its noise would depend on how samples are packed": "neftune_noise_alpha",
    "the fast path has its own attention and loss": "use_liger_kernel liger_kernel_config use_cache",
    "pieces differ in size and number from step to step": (
        "torch_compile torch_compile_backend torch_compile_mode ddp_static_graph"
    ),
    "--recompute governs recomputation": "activation_checkpointing_kwargs gradient_checkpointing_kwargs",
    "--dtype governs evaluation too": "bf16_full_eval fp16_full_eval",
    "it would hide a loss that is not a number": "logging_nan_inf_filter",
    "summary.json counts the tokens": "include_num_input_tokens_seen",
    "evaluation keeps only the loss": (
        "eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics "
        "do_predict"
    ),
    "a checkpoint must let the run continue exactly": (
        "enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint"
    ),
    "a run finds out by itself whether the machines share a folder": "save_on_each_node",
    "the output folder holds rows of your data; upload the adapter yourself": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
    ),
    "the recipe builds its own steps": "accelerator_config dataloader_in_order label_names length_column_name",
    "it needs an optimizer or a hook that the recipe does not set up": "optim_args optim_target_modules debug",
}
REFUSED = {name: reason for reason, names in _REFUSED_BECAUSE.items() for name in names.split()}

_DEFAULTS = {
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "eval_strategy": "steps",
    "eval_steps": 0.1,  # of the run
    "save_steps": 0.1,
    "save_total_limit": 2,
    "report_to": ["tensorboard"],
    "disable_tqdm": False,
    "dataloader_pin_memory": False,
    "ddp_find_unused_parameters": False,
    "do_train": True,
    # None tells "not given" from any value.
    **dict.fromkeys(("optim", "bf16", "do_eval", "eval_on_start", "load_best_model_at_end")),
}
_POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
)
_NOT_NEGATIVE = (
    "learning_rate",
    "weight_decay",
    "adam_epsilon",
    "seed",
    "dataloader_num_workers",
    "logging_steps",
    "eval_steps",
    "save_steps",
)
_GROUP = "transformers' TrainingArguments"
# The flags that `--help` shows, each with a name for its value and a line of help.
_USUAL = {
    "output_dir": ("DIR", "where the result goes; the same command resumes a run there"),
    "num_train_epochs": ("X", "passes over the data; auto goes by its size"),
    "max_steps": ("N", "optimizer steps, in place of epochs"),
    "learning_rate": ("X", "at its highest; auto goes by the model and the length of the run"),
    "warmup_steps": ("X", "a number of steps or, below 1, a share of the run; auto is 5%%"),
    "per_device_train_batch_size": ("N", "a step has this x accumulation x cards samples"),
    "gradient_accumulation_steps": ("N", "the accumulation in that product"),
    "eval_steps": ("X", "between evaluations; below 1, a share of the run"),
    "metric_for_best_model": ("SCORE", "ranks checkpoints: accuracy for labels, all_fields for JSON, or else the loss"),
    "save_steps": ("X", "between checkpoints; below 1, a share of the run"),
    "deepspeed": ("NAME", "auto, zero2, zero3, either with _offload, none, or a JSON file"),
    "use_cpu": ("true", "train on the CPU, even if there is a card"),
}


def add(parser: Parser) -> None:
    """Add a flag for each field of `TrainingArguments`, with our defaults. No help lists the refused ones."""
    group = parser.add_argument_group(_GROUP)
    for action in HfArgumentParser(TrainingArguments, add_help=False)._actions:
        text = _USUAL["deepspeed"][1] if action.dest == "deepspeed" else action.help or ""
        action.help = argparse.SUPPRESS if action.dest in REFUSED else f"{text} (%(default)s)"
        if action.dest == "report_to":
            action.nargs = "+"
        elif action.dest in automatic.FLAGS:
            action.type = _auto_or_a_number
        elif action.dest == "save_total_limit":
            action.type = auto_or_a_count
        group._add_action(action)
    # Unlike the other twins, it takes fewer values than our flag, for which 1 is one step.
    ratio = ("--warmup_ratio", "--warmup-ratio")
    parser.add_argument(*ratio, dest="warmup_steps", type=_auto_or_a_share, help=argparse.SUPPRESS)
    parser.twins, parser.advice = foreign_flags.TWINS, foreign_flags.ADVICE
    parser.set_defaults(**_DEFAULTS, output_dir=default_output_dir(Path(sys.argv[0])))
    parser.set_defaults(neutral={name: parser.get_default(name) for name in REFUSED})


def _auto_or_a_number(text: str) -> str | float:
    try:
        return automatic.AUTO if text.lower() == automatic.AUTO else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor auto") from None


def auto_or_a_count(text: str) -> str | int:
    return automatic.AUTO if text.lower() == automatic.AUTO else number(int, 0)(text)


def _auto_or_a_share(text: str) -> str | float:
    return text if text == automatic.AUTO else number(float, 0, 0.999)(text)


def default_output_dir(script: Path) -> str:
    """Return where a script's runs go by default: output/, and then the name of its folder.

    A copy that has kept the name of one of our recipes gets `-copy` too, so that it never meets the original's runs.
    """
    folder = script.resolve().parent
    is_original = folder.parent.name == "recipes" and (folder / "../../tools/doctor.py").is_file()
    if not is_original and (HOME / "recipes" / folder.name / "train.py").is_file():
        return f"output/{folder.name}-copy"
    return f"output/{folder.name}"


def shorten_help(parser: argparse.ArgumentParser) -> None:
    """Leave only the usual flags of `TrainingArguments` in the parser's help, each on one line."""
    (group,) = (group for group in parser._action_groups if group.title == _GROUP)
    for action in group._group_actions:
        if action.dest in _USUAL and action.help != argparse.SUPPRESS:
            action.metavar, text = _USUAL[action.dest]
            action.help, action.option_strings = f"{text} (%(default)s)", [f"--{action.dest}"]
        else:
            action.help = argparse.SUPPRESS


def check_and_resolve(flags: argparse.Namespace, can_generate: bool = False) -> None:
    """Refuse what can't be honoured, and read the stock twins of `--dtype` and `--recompute`. It is part of parsing.

    `can_generate` says that the recipe can answer the held-out rows while it trains.
    """
    refusals = []
    for name, neutral in vars(flags).pop("neutral").items():
        value = getattr(flags, name)
        if value != neutral and not (is_off(value) and is_off(neutral)):
            refusals.append(f"--{name} is not supported: {REFUSED[name]}. Leave it out.")
        setattr(flags, name, neutral)
    if refusals:
        raise UserError("\n".join(refusals))
    for name in (*_POSITIVE, *_NOT_NEGATIVE):
        value = getattr(flags, name)
        if value != automatic.AUTO and not (value > 0 or (value == 0 and name in _NOT_NEGATIVE)):
            raise UserError(f"--{name} {value} makes no sense. Give a positive number.")
    if flags.max_steps == 0 or not flags.do_train:
        raise UserError("--max_steps 0 or --do_train false would train nothing. Leave it out.")
    needs_workers = flags.dataloader_persistent_workers or flags.dataloader_multiprocessing_context
    if needs_workers and not flags.dataloader_num_workers:
        raise UserError("The --dataloader flags that were given need workers. Add --dataloader_num_workers 1.")
    if is_off(flags.deepspeed):
        flags.deepspeed = None
    if flags.patience and "no" in (flags.save_strategy, flags.eval_strategy):
        raise UserError("--patience needs evaluations and checkpoints. Leave out --eval_strategy and --save_strategy.")
    if flags.train_sampling_strategy not in ("random", "sequential"):
        raise UserError("--train_sampling_strategy must be random or sequential: there is no padding to save.")
    _check_the_metric(flags, can_generate)
    for precision in ("bf16", "fp16"):
        if getattr(flags, precision):
            _take_from_twin(flags, "dtype", precision, twin=precision)
    if flags.bf16 is False and flags.dtype == "auto":
        flags.dtype = "fp32"
    for twin in ("activation_checkpointing", "gradient_checkpointing"):
        if getattr(flags, twin) is not None:
            _take_from_twin(flags, "recompute", "all" if getattr(flags, twin) else "none", twin)


def _check_the_metric(flags: argparse.Namespace, can_generate: bool) -> None:
    name = score_names.chosen(flags.metric_for_best_model)
    if name not in score_names.TITLES:
        raise UserError(f"--metric_for_best_model {name} is no score. Choose one of: {', '.join(score_names.TITLES)}.")
    if name != "loss" and not can_generate:
        raise UserError("--metric_for_best_model must be eval_loss, the only score that this recipe computes.")
    if name != "loss" and flags.eval_strategy == "no":
        raise UserError("--metric_for_best_model needs evaluations. Leave out --eval_strategy no.")
    if flags.greater_is_better == (name == "loss"):
        worst = "highest loss" if name == "loss" else f"lowest {name}"
        given = str(flags.greater_is_better).lower()
        raise UserError(f"--greater_is_better {given} would keep the checkpoint with the {worst}. Leave it out.")
    if "perplexity" in (flags.metric_for_best_model or ""):
        flags.metric_for_best_model = "loss"


def is_off(value: object) -> bool:
    """Whether a flag's value, however it was typed, says no."""
    return str(value).lower() in ("", "none", "false", "no", "[]")


def _take_from_twin(flags: argparse.Namespace, ours: str, value: str, twin: str) -> None:
    """Set our flag to the value that its stock twin asks for."""
    if getattr(flags, ours) not in ("auto", value):
        raise UserError(f"--{twin} contradicts --{ours} {getattr(flags, ours)}. Give only --{ours}.")
    setattr(flags, ours, value)
