"""Making a run's plan from its flags, and holding the run to it."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ascend_recipes.base import chips, host
from ascend_recipes.base.console import UserError, say, size
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.data.batches.sampler import samples_in_a_step
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.devices.hardware import Device
from ascend_recipes.devices.optimizer import optimizer_for
from ascend_recipes.fast import recompute
from ascend_recipes.memory import workload
from ascend_recipes.memory.fitting import AUTO, Fitter
from ascend_recipes.memory.formulas import MemoryFormula, ModelShape, Setup
from ascend_recipes.memory.plan import Plan
from ascend_recipes.memory.sharding import ShardingConfigs
from ascend_recipes.runs.folder import checkpoint, disk, run_folder
from ascend_recipes.runs.folder.disk import SaveOptions
from ascend_recipes.runs.options import plan_flags
from ascend_recipes.runs.options.plan_flags import PlanOptions

_DISK_WORTH_ADVICE = 2**30  # bytes
_FOR_LESS_DISK: dict[str, dict[str, Any]] = {
    "--save_total_limit auto": {"save_total_limit": "auto"},
    "--save_only_model": {"save_only_model": True},
    "--save_strategy no": {"save_strategy": "no"},
}


def make_plan(
    options: PlanOptions,
    saving: SaveOptions,
    model: ModelSource,
    device: Device,
    data: Data,
    weightless: PreTrainedModel,
    memory: Callable[..., MemoryFormula],
    zero_configs: ShardingConfigs,
) -> Plan:
    """Choose what the flags leave open, and find the remedies if the run does not fit. It changes nothing.

    `weightless` is the model as it will be trained, adapter included. `memory` has the formulas for its layers.
    """
    is_open = options.recompute == "auto"
    requested = Setup(
        cards=options.cards or plan_flags.cards(options.plan),
        deepspeed=options.deepspeed,
        quantize=options.quantize,
        plain=options.plain,
        max_length=options.max_length,
        micro_batch_tokens=options.micro_batch_tokens or AUTO,
        recompute=AUTO if is_open else recompute.layer_count(weightless, options.recompute, device.type),
    )
    shape, (optimizer, _) = ModelShape.of(weightless), optimizer_for(options.optim, device)
    step_size = samples_in_a_step(options, options.step_cards or requested.cards)
    if options.tokens_per_step:
        step_size = math.ceil(options.tokens_per_step / data.train.tokens().mean())
    for_a_card = math.ceil(step_size / requested.cards)
    formula = memory(shape, workload.survey(data, for_a_card), device, optimizer, zero_configs=zero_configs)
    if requested.deepspeed and requested.deepspeed != "auto":
        zero_configs.require_shardable(requested.deepspeed, requested.quantize)
    fitter = _fitter(formula, options)
    setup = fitter.resolve(requested)

    stage = zero_configs.stage(setup.deepspeed) if setup.deepspeed else None

    def disk_use(**changes: Any) -> disk.DiskUse:
        is_16_bit = device.precision != "fp32"
        return disk.estimate(replace(saving, **changes), shape.trained, is_16_bit, stage, bool(data.heldout))

    use = disk_use()
    savings = {flag: use.checkpoints - disk_use(**changes).checkpoints for flag, changes in _FOR_LESS_DISK.items()}
    less_disk = {flag: saved for flag, saved in savings.items() if saved >= _DISK_WORTH_ADVICE}
    weights = 2 * (shape.frozen + shape.trained) + shape.tower_bytes(2)
    download = weights if options.chip else model.bytes_to_fetch(weights)
    files = {"download": download, "checkpoints": use.checkpoints, "result": use.result}
    remedies = [] if fitter.fits(setup) else fitter.remedies(requested)
    return Plan(fitter, setup, remedies, files, requested, less_disk, were_cards_typed=bool(options.cards))


def require_fit(plan: Plan, goes_on_anyway: bool) -> None:
    """Say what the plan chose. Refuse a run that does not fit, unless it `goes_on_anyway`."""
    if not plan.fits and not goes_on_anyway:
        raise UserError(f"{plan.verdict()}\n--plan shows the parts. It is an estimate: --ignore_plan goes on anyway.")
    say(plan.verdict() if plan.fits else f"{plan.verdict()}\nGoing on anyway, as --ignore_plan asks.")
    if plan.features:
        say(plan.features.sentence())
    setup, requested = plan.setup, plan.requested
    if requested.deepspeed == "auto" and setup.deepspeed:
        stage = plan.fitter.formula.zero_configs.stage(setup.deepspeed)
        why = "as the run began" if stage == plan.fitter.zero_stage else "the lightest that fits"
        say(f"DeepSpeed: {setup.deepspeed}, {why}. --deepspeed chooses another.")
    if requested.micro_batch_tokens == AUTO and setup.micro_batch_tokens > plan.fitter.default_piece(requested):
        say(f"The card has room for pieces of {setup.micro_batch_tokens:,} tokens (--micro_batch_tokens).")
    if requested.micro_batch_tokens == AUTO and setup.micro_batch_tokens < plan.fitter.default_piece(requested):
        say(f"To fit, a step is cut into pieces of {setup.micro_batch_tokens:,} tokens (--micro_batch_tokens).")


def require_whole_weights(plan: Plan, flag: str) -> None:
    """Refuse ZeRO-3 for a flag whose layers PEFT can set up under it only on CUDA."""
    if plan.setup.deepspeed and plan.fitter.formula.zero_configs.stage(plan.setup.deepspeed) == 3:
        raise UserError(
            f"{flag} does not work under ZeRO-3. Pass --deepspeed none and, if the model then does not fit, "
            "--quantize nf4."
        )


def show(plan: Plan, folder: Path, read_paths: list[Path], check: Callable[[], None] | None = None) -> None:
    """Print the plan, and write it into the output folder, but never over `read_paths` or a finished run's plan.

    If it fits, `check` then makes the run's other checks.
    """
    if Ranks.current().rank:
        return
    print(f"\n{plan.table()}\n\n{plan.verdict()}", flush=True)
    if plan.fitter.formula.device.type == "cpu":
        say("To plan for a card that you have yet to rent, add such as --chip Ascend910B2 --cards 2.")
    if (folder / "summary.json").exists():
        say(f"{folder} holds a finished run, which keeps its own plan.json.")
    else:
        with run_folder.claim(folder, read_paths, checkpoint.FORMAT_VERSION):
            plan.write(folder)
        say(f"The plan is also in {folder / 'plan.json'}.")
    if plan.fits and check:
        check()
    if plan.fits:
        say("To measure a few real steps, give --trial in place of --plan, --chip and --cards. To train, give neither.")


def _fitter(formula: MemoryFormula, options: PlanOptions) -> Fitter:
    if options.chip:
        card_bytes, host_bytes = chips.ASCEND[options.chip].total_memory, None
    elif formula.device.type == "cpu":
        card_bytes, host_bytes = host.host_memory(), None
    else:
        card_bytes, host_bytes = _card_memory(formula.device), host.host_memory()
    ranks = Ranks.current()
    cards_here = ranks.local_world_size if ranks.is_launched else plan_flags.asked_for("NPROC")
    cards_in_a_machine = 8 if options.cards else cards_here
    fitter = Fitter(formula, card_bytes, host_bytes, cards_in_a_machine, options.per_device_train_batch_size)
    return replace(fitter, zero_stage=options.zero_stage, may_quantize_beside_experts=options.goes_on)


def _card_memory(device: Device) -> int:
    """Return the card's total, as `--chip` has it if that is about right, so that both decide alike.

    It is never the free memory, which would make one command train differently from day to day.
    """
    reported = torch.get_device_module(device.type).get_device_properties(device.own.index).total_memory
    if chip := chips.like(device.name, reported):
        return chip.total_memory
    if device.name in chips.ASCEND:
        usual = size(chips.ASCEND[device.name].total_memory)
        say(f"This card has {size(reported)}, where --chip {device.name} plans for {usual}. The plan follows the card.")
    return reported
