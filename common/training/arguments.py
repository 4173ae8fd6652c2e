"""Building transformers' `TrainingArguments` from the flags, the device and the data."""

import dataclasses
import json
import os
from argparse import Namespace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.training_args import OptimizerNames

from ascend_recipes.base import host, score_names, upstream
from ascend_recipes.base.commands import missing_extra
from ascend_recipes.base.console import UserError, first_line, say
from ascend_recipes.base.parser import pick
from ascend_recipes.data.batches.sampler import samples_in_a_step
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.optimizer import optimizer_for
from ascend_recipes.devices.selfcheck import passes_self_check
from ascend_recipes.fast.cards import npu
from ascend_recipes.runs.folder.disk import SaveOptions
from common import ds_config
from common.ds_config import ZeroConfigs


def checked_settings(flags: Namespace, device: Device, data: Data, step_cards: int) -> dict[str, Any]:
    """Return the fields of `TrainingArguments` for this run, and refuse flags that the data can't honour."""
    settings = {field.name: getattr(flags, field.name) for field in dataclasses.fields(TrainingArguments) if field.init}
    needs_best = flags.load_best_model_at_end or flags.save_strategy == "best"
    _check_evaluation(flags, needs_best, has_heldout=bool(data.heldout))
    if flags.dataloader_drop_last and not flags.tokens_per_step:  # whose steps are never short
        _check_dropping(len(data.train), samples_in_a_step(flags, step_cards))
    missing = set(flags.report_to) - set(get_available_reporting_integrations())
    if missing and flags.report_to not in (["none"], ["all"]):
        raise UserError(f"--report_to {min(missing)} is not installed. Install it, or use only tensorboard or none.")
    follows_the_score = flags.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    if follows_the_score and score_names.chosen(flags.metric_for_best_model) != "loss":
        given = flags.lr_scheduler_kwargs or {}
        settings["lr_scheduler_kwargs"] = {"mode": "max"} | (json.loads(given) if isinstance(given, str) else given)
    return settings | {
        "use_cpu": device.type == "cpu",
        "bf16": device.precision == "bf16",
        "fp16": device.precision == "fp16",
        "activation_checkpointing": False,  # `recompute.enable` chooses the layers
        "gradient_checkpointing": None,
        "load_best_model_at_end": bool(flags.load_best_model_at_end or flags.patience),
        "save_total_limit": pick(SaveOptions, flags).limit,
        "optim": _optimizer(flags.optim, device),
        "eval_strategy": flags.eval_strategy if data.heldout else "no",
        "metric_for_best_model": flags.metric_for_best_model or ("loss" if needs_best or flags.patience else None),
    }


def start_ranks(settings: dict[str, Any], device: Device, configs: ZeroConfigs) -> TrainingArguments:
    """Start the process group, and return the `TrainingArguments`, whose construction does that.

    All ranks must call this, after the data is prepared: no rank should wait on a card for that.
    """
    if device.type == "npu":
        host.let_hccl_wait(settings["ddp_timeout"])
    if name := settings["deepspeed"]:
        ds_config.require_installed()
        config = ds_config.complete_config(name, configs.read(name), settings, device.precision)
        ds_config.start_process_group(device.type, settings["ddp_backend"], settings["ddp_timeout"])
        settings = settings | {"deepspeed": config}
    elif device.type == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        # On a CPU, transformers would not pass --ddp_timeout on.
        dist.init_process_group(settings["ddp_backend"] or "gloo", timeout=timedelta(seconds=settings["ddp_timeout"]))
    args = _tried(settings)
    upstream.replace(args, "_n_gpu", min(args.n_gpu, 1))  # or Trainer would spread each piece over all visible cards
    return args


def rehearse(
    settings: dict[str, Any], device: Device, configs: ZeroConfigs, cards: int, is_for_another_machine: bool
) -> Namespace:
    """Make the checks of `start_ranks` for that many cards, and start none. Return what the arguments would hold."""
    name, stage = settings["deepspeed"], 0
    if name:
        config, stage = configs.read(name), configs.stage(name)
        can_parse = not (is_for_another_machine and missing_extra("deepspeed", "deepspeed"))
        if can_parse:
            ds_config.require_installed()
        else:
            say(f"DeepSpeed is not installed here, so only the run itself can check all the keys of {name}.")
        ds_config.complete_config(name, config, settings, device.precision, cards, can_parse)
    on_this_host = {"use_cpu": True, "deepspeed": None, "bf16": False, "fp16": False, "tf32": None, "ddp_backend": None}
    args = _tried(settings | on_this_host)
    as_planned = {name: settings[name] for name in on_this_host}
    more = {"world_size": cards, "deepspeed_plugin": Namespace(zero_stage=stage)}
    return Namespace(**vars(args) | as_planned | more)


def _tried(settings: dict[str, Any]) -> TrainingArguments:
    try:
        # The constructor would want saves in step with evaluations, which our choice of the best does not need.
        args = TrainingArguments(**settings | {"load_best_model_at_end": False})
        args.load_best_model_at_end = settings["load_best_model_at_end"]
        _try_optimizer_and_schedule(args)
    except (ValueError, TypeError, ImportError, AssertionError) as error:
        raise UserError(f"transformers can't use these flags: {first_line(error)}. Change or drop that flag.") from None
    return args


def check_fused_optimizer(
    args: TrainingArguments, device: Device, choices: OperatorChoices, adapter: list[torch.Size] | None = None
) -> None:
    """Fall back on plain AdamW unless an NPU's fused one passes its check on every rank.

    With the shapes of an `adapter`, it must also be faster. For a whole model, the plain one needs too much memory.
    """
    if device.type != "npu" or args.optim != "adamw_torch_fused":
        return
    if not passes_self_check("fused_adamw", [npu.FUSED_ADAMW], device.own, torch.float32):
        args.optim = OptimizerNames.ADAMW_TORCH
    elif adapter and not args.deepspeed:  # which flattens them
        benchmark = npu.adamw_benchmark([tuple(shape) for shape in adapter])
        if not choices.is_faster("fused_adamw", benchmark, device.own, torch.float32):
            say("fused_adamw is switched off, because it is slower on this card. Plain PyTorch takes its place.")
            args.optim = OptimizerNames.ADAMW_TORCH


def _check_evaluation(flags: Namespace, needs_best: bool, has_heldout: bool) -> None:
    switches = (flags.do_eval, flags.eval_on_start)
    if not has_heldout and (needs_best or flags.patience or any(switches)):
        raise UserError("The flags ask for evaluation, but no row is held out. Give --eval_fraction or --eval_data.")
    if has_heldout and False in switches:
        raise UserError("--do_eval and --eval_on_start can't be false while rows are held out. Use --eval_fraction 0.")
    for name in ("eval_strategy", "save_strategy"):
        if needs_best and getattr(flags, name) == "no":
            raise UserError(f"With --{name} no, there is no best checkpoint to keep. Use steps or epoch.")


def _check_dropping(samples: int, step_size: int) -> None:
    if samples < step_size:
        raise UserError(
            f"--dataloader_drop_last would drop every sample, since a step takes {step_size}. Leave it out."
        )
    if dropped := samples % step_size:
        say(f"--dataloader_drop_last leaves {dropped} of the samples out of each epoch.")


def _optimizer(wanted: str | None, device: Device) -> str:
    if wanted in ("lomo", "adalomo"):
        raise UserError(f"--optim {wanted} changes the weights in the middle of a step. Use adamw_torch.")
    name, notes = optimizer_for(wanted, device)
    for note in notes:
        say(f"Optimizer: {note}.")
    return name


def _try_optimizer_and_schedule(args: TrainingArguments) -> None:
    """Build both on a stand-in weight, so that a bad value shows now, and not after the download."""
    kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
    optimizer = kind([torch.zeros(1, 1, requires_grad=True)], **options)
    get_scheduler(
        args.lr_scheduler_type,
        optimizer,
        num_warmup_steps=1,
        num_training_steps=10,
        scheduler_specific_kwargs=args.lr_scheduler_kwargs,
    )
