"""Release 0.1's calls for the device, the plan and the run, which took all the flags or did several things at once."""

import functools
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, core_model_loading

from common.base import upstream
from common.base.parser import pick
from common.base.ranks import Ranks
from common.compat import errors, without_torch
from common.devices import hardware, zero
from common.devices.hardware import Device
from common.fast import fast_path
from common.fast.cards import cuda, npu
from common.fast.cards.operators import Operator, install_checked
from common.fetching.model_files import ModelSource
from common.folder.disk import SaveOptions
from common.options.plan_flags import PlanOptions
from common.sizing import flops, planning
from common.sizing.memory import Job
from common.sizing.plan import Plan
from common.tokenized.data import Data
from common.training import adapters, arguments, models, report, trial
from common.training.trainer import PackedTrainer


def choose_device(precision: str = "auto", use_cpu: bool = False, chip: str | None = None) -> Device:
    """Choose the device. On a chip without bf16, every later load of this process converts on the host."""
    device = hardware.choose_device(precision, use_cpu, chip)
    if not chip and hardware.lacks_bf16(device):
        upstream.replace(core_model_loading, "_materialize_copy", hardware.convert_then_send)
    return device


def ranks_here() -> int:
    return Ranks.current().local_world_size


def outline_adapter(weightless: PreTrainedModel, lora: LoraConfig, flags: Namespace) -> PeftModel:
    return adapters.without_weights(weightless, lora, flags.adapter)


def make_plan(flags: Namespace, device: Device, data: Data, weightless: PreTrainedModel, job: type[Job] = Job) -> Plan:
    """Make the plan, write its choices into `flags`, and hold the run to it. Under `--plan`, the program ends here."""
    options, saving = pick(PlanOptions, flags), pick(SaveOptions, flags)
    plan = planning.make_plan(options, saving, ModelSource(flags.model), device, data, weightless, job)
    flags.deepspeed, flags.micro_batch_tokens = plan.setup.deepspeed, plan.setup.micro_batch_tokens
    if flags.plan:
        planning.show(plan, Path(flags.output_dir), without_torch.inputs(flags))
        sys.exit(0 if plan.fits else 1)
    planning.require_fit(plan, flags.ignore_plan)
    errors.next_setting = plan.next_to_try
    return plan


def settle_zero(flags: Namespace, precision: str) -> dict[str, Any]:
    without_torch.require_shardable(flags.deepspeed, vars(flags).get("quantize", "none"))
    return zero.complete_config(
        flags.deepspeed, without_torch.read_zero_config(flags.deepspeed), vars(flags), precision
    )


def start_zero(flags: Namespace, device: Device) -> dict[str, Any]:
    zero.require_installed()
    config = settle_zero(flags, device.precision)
    zero.start_process_group(device.type, flags.ddp_backend, flags.ddp_timeout)
    return config


def training_arguments(flags: Namespace, device: Device, data: Data) -> TrainingArguments:
    if flags.deepspeed:
        without_torch.require_shardable(flags.deepspeed, vars(flags).get("quantize", "none"))
    args = arguments.start_ranks(arguments.checked_settings(flags, device, data), device, bool(flags.patience))
    arguments.check_fused_optimizer(args, device)
    return args


def enable(
    model: PreTrainedModel | PeftModel,
    longest: int,
    plain: bool = False,
    device: Device | None = None,
    own: Mapping[str, Operator] | None = None,
) -> fast_path.FastPath:
    return models.make_ready(model, longest, plain, device, functools.partial(fast_path.enable, own=own))


def fuse_npu_operators(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, operators: Mapping[str, Operator] | None = None
) -> tuple[str, ...]:
    return install_checked(model, device, dtype, npu.operators_for(model) if operators is None else operators)


def fuse_cuda_operators(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    return install_checked(model, device, dtype, cuda.operators_for(dtype))


def flops_summary(
    trainer: PackedTrainer, counts: Mapping[str, int], seconds: float, flags: Namespace, device: Device
) -> dict[str, Any]:
    work = flops.model_flops(trainer.model, trainer.builder.fast, counts)
    return flops.utilisation(work, seconds * trainer.args.world_size, device, vars(flags).get("peak_tflops"))


def run_trial(trainer: PackedTrainer, plan: Plan, flags: Namespace, device: Device) -> None:
    trial.run(trainer, plan, device, vars(flags).get("peak_tflops"))


def finish(
    trainer: PackedTrainer, tokenizer: PreTrainedTokenizerBase, flags: Namespace, device: Device, data: Data
) -> None:
    facts = report.facts(trainer, device, vars(flags).get("peak_tflops"))
    if trainer.args.should_save:
        used = Namespace(**vars(flags) | {"micro_batch_tokens": trainer.builder.max_tokens})
        generation = trainer.model.generation_config.to_diff_dict()
        without_torch.finish(used, trainer.args, trainer.state, trainer.meter, data, tokenizer, generation, facts)
