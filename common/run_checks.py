"""What `recipe.start` holds a run against: its checkpoints, the other ranks, the disk and an earlier trial."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import TrainingArguments

from ascend_recipes.base.parser import pick
from ascend_recipes.data.batches.sampler import total_steps
from ascend_recipes.devices import quantize
from ascend_recipes.memory import duration
from ascend_recipes.memory.duration import TrialRecord
from ascend_recipes.memory.plan import Plan
from ascend_recipes.models import lora_settings, preparing
from ascend_recipes.runs.folder import agreement, checkpoint, disk, resuming
from ascend_recipes.runs.folder.disk import SaveOptions
from ascend_recipes.runs.folder.identity import OBJECTIVE_CLASS, RunIdentity, Tuning
from common.ds_config import ZeroConfigs
from common.inputs import Inputs
from common.training import arguments


def identity_of(inputs: Inputs, weightless: Any, args: Any) -> RunIdentity:
    """Return what a checkpoint must have in common with this run, if it is to be resumed."""
    toward = inputs.objective.settings() | (inputs.rewards.identity() if inputs.rewards else {})
    toward[OBJECTIVE_CLASS] = type(inputs.objective).__name__
    tuning = pick(Tuning, inputs.settings, objective=inputs.objective.name, objective_settings=toward)
    identity = RunIdentity.of(inputs.source, tuning, args, inputs.data, inputs.step_cards)
    if isinstance(weightless, PeftModel):
        return replace(identity, lora_changes=functools.partial(lora_settings.changes_since, weightless))
    return identity


def job_of(inputs: Inputs, identity: RunIdentity, args: TrainingArguments, lora: dict[str, Any]) -> dict[str, Any]:
    """Return what every rank must have alike."""
    job = agreement.job_of(vars(inputs.settings), identity.describe() | identity.further_settings)
    reward_code = inputs.rewards.code_versions() if inputs.rewards else {}
    return job | {"LoraConfig": lora, "DeepSpeed config": args.deepspeed, "reward code": reward_code}


def disk_use(inputs: Inputs, weightless: Any, args: Any) -> disk.DiskUse:
    saving, stage = pick(SaveOptions, inputs.settings), args.deepspeed_plugin.zero_stage if args.deepspeed else None
    trained = preparing.count_parameters(weightless)[0]
    return disk.estimate(saving, trained, args.bf16 or args.fp16, stage, bool(inputs.data.heldout))


def check_without_starting(inputs: Inputs, weightless: Any, plan: Plan, configs: ZeroConfigs) -> None:
    """Make the checks that follow the plan in a run. With --chip, this machine's folder and disk say nothing."""
    flags, device, cards = inputs.settings, inputs.device, plan.setup.cards
    settings = arguments.checked_settings(flags, device, inputs.data, inputs.step_cards)
    settings["deepspeed"] = plan.setup.deepspeed
    args: Any = arguments.rehearse(settings, device, configs, cards, is_for_another_machine=bool(flags.chip))
    if flags.chip:
        return
    if device.type == "npu" and inputs.recorded.get("optim") == "adamw_torch":
        args.optim = "adamw_torch"  # which takes the fused one's place after a check on the card
    folder = Path(flags.output_dir)
    resuming.candidate(
        args, identity_of(inputs, weightless, args), inputs.steps_in_an_epoch, checkpoint.whole_in(folder)
    )
    disk.require_room(
        disk_use(inputs, weightless, args), folder, inputs.source, preparing.count_parameters(weightless)[1]
    )
    quantize.require_readable(inputs.weightless, flags.quantize, device.own)


def trial_record(inputs: Inputs, plan: Plan) -> TrialRecord:
    job = inputs.data.fingerprint(), inputs.objective.name, inputs.steps_in_an_epoch
    return TrialRecord.of(plan.fitter.formula, plan.setup, *job)


def with_its_duration(plan: Plan, inputs: Inputs) -> Plan:
    """Return the plan with the steps, tokens and hours of the run, whose length must be chosen by now."""
    flags, in_an_epoch = inputs.settings, max(1, inputs.steps_in_an_epoch)
    steps, trial = total_steps(flags.max_steps, flags.num_train_epochs, in_an_epoch), trial_record(inputs, plan)
    epochs, samples, kept = steps / in_an_epoch, inputs.data.train, plan.keeps_features
    found = duration.estimate(plan.fitter, plan.setup, samples, steps, epochs, trial, flags.peak_tflops, kept)
    return replace(plan, duration=found)
