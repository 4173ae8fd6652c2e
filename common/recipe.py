"""The stages of a run, in order. Each takes the result of the one before, so a recipe can't get the order wrong.

    flags  = parse_flags(__doc__, **defaults)
    device = choose_device(flags)
    inputs = read_inputs(flags, device, objective)   reads the data, and builds the model without its weights
    run    = start(inputs, lora)                     chooses what is `auto`, plans, starts the ranks, opens the folder
    with loading(run) as base: ...                   fetches the weights; the recipe calls `from_pretrained`
    ready  = prepare_model(base, model)              recomputation, `--adapter` and the fast path
    train(ready, PackedTrainer(**ready.trainer_options))

Whatever can be wrong with the flags, the data, the memory or the disk fails before `loading`. `main` runs the
function that makes these calls.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import TrainingArguments, set_seed

from ascend_recipes.base import console, trackers
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching.model_files import sample_of_an_adapter
from ascend_recipes.base.parser import Parser, number, pick
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.data.schemas.preference_rows import Counts
from ascend_recipes.devices import hardware, quantize, zero_checkpoints
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import model_parts, recompute
from ascend_recipes.memory import planning
from ascend_recipes.memory.formulas import MemoryFormula
from ascend_recipes.memory.plan import Plan
from ascend_recipes.models import adapters, lora_settings, new_tokens, preparing, sample_answer, weight_names
from ascend_recipes.models.towers import features
from ascend_recipes.models.towers.tower import UNQUANTISED, Tower
from ascend_recipes.runs.folder import agreement, best_model, opening, outputs, resuming
from ascend_recipes.runs.folder.disk import SaveOptions
from ascend_recipes.runs.folder.identity import RunIdentity
from ascend_recipes.runs.folder.peers import Peers
from ascend_recipes.runs.options import recipe_flags
from ascend_recipes.runs.options.recipe_flags import Flags
from ascend_recipes.runs.serving import limits, script
from ascend_recipes.runs.serving.chat_settings import ChatSettings
from ascend_recipes.runs.serving.script import ServedModel
from common import run_checks
from common.ds_config import ZeroConfigs
from common.inputs import (
    Inputs,
    count_preferences,
    fit,
    read_inputs,
    read_preferences,
    read_prompts,
    recorded_settings,
    with_automatic_settings,
)
from common.training import arguments, edits, report, safe_trainer, trial
from common.training.trainer import PackedTrainer

# What a recipe's folder may use that is written elsewhere. `docs/code.md` lists all that it may rely on.
__all__ = [
    "UNQUANTISED",
    "Counts",
    "Flags",
    "Inputs",
    "Parser",
    "UserError",
    "count_preferences",
    "number",
    "read_inputs",
    "read_preferences",
    "read_prompts",
    "recorded_settings",
    "say",
]


@dataclass(frozen=True)
class Run:
    """A run that fits, and has its ranks and its output folder."""

    inputs: Inputs
    lora: LoraConfig | None
    plan: Plan
    args: TrainingArguments
    output: opening.OpenFolder
    identity: RunIdentity
    peers: Peers
    planned_lora: dict[str, Any]  # as `lora_settings.of` gives it
    choices: OperatorChoices


@dataclass(frozen=True)
class BaseWeights:
    """What `from_pretrained` needs."""

    run: Run
    folder: str
    device_map: dict[str, Any] | None


@dataclass(frozen=True)
class Ready:
    """A run whose model is ready to train."""

    run: Run
    trainer_options: dict[str, Any]  # the keywords of `PackedTrainer`: the model, `args`, data sets and callbacks


def main(function: Callable[[], None]) -> None:
    """Run a recipe's `main`. A fault that the user can mend ends it with cause and remedy, and no traceback."""
    console.run(function)


def parse_flags(description: str | None, adjust: recipe_flags.Adjust | None = None, **defaults: Any) -> Flags:
    """Read the command line. `defaults` may name any of our flags, and any field of `TrainingArguments`.

    With a `lora_rank`, the recipe takes LoRA's flags and `--adapter`. `adjust` gets the parser, to add flags to it.
    """
    of_a_config = _zero_configs().as_flags
    return recipe_flags.parse(
        description, defaults, adjust, can_generate=True, flags_of_a_config=of_a_config, stopped_run=recorded_settings
    )


def _zero_configs() -> ZeroConfigs:
    """Return our DeepSpeed configs, with those beside the script that the command line names in their place."""
    return ZeroConfigs(Path(sys.argv[0]).parent)


def hash_of_the_start(flags: Flags) -> str:
    """Return a hash of the weights of `--adapter`, or "" without one."""
    return sample_of_an_adapter(flags.adapter) if flags.adapter else ""


def choose_device(flags: Flags) -> Device:
    """Take this process's NPU, else its CUDA card, else the CPU, and choose the precision."""
    return hardware.choose_device(flags.dtype, flags.use_cpu, flags.chip)


def start(inputs: Inputs, lora: LoraConfig | None = None, memory: Callable[..., MemoryFormula] | None = None) -> Run:
    """Choose the settings that are `auto`, plan the memory, start the ranks and open the output folder.

    Under `--plan`, the program ends here. Without `lora`, every weight is trained. `memory` takes the place of
    the formulas of the model's family.
    """
    flags, device, source = inputs.settings, inputs.device, inputs.source
    weightless = inputs.weightless
    if lora:
        preparing.require_lora_targets(weightless, lora)
        weightless = adapters.without_weights(weightless, lora, flags.adapter)
        inputs = inputs.with_flags(**lora_settings.as_flags(lora))
    keeps_a_tower = lora and weight_names.is_beside_a_tower(source.folder())
    if not keeps_a_tower and (warning := limits.warning_about(type(inputs.weightless).__name__)):
        say(warning)
    saving, configs = pick(SaveOptions, flags), _zero_configs()
    read_paths = opening.paths_read(source, flags.data, flags.eval_data, flags.adapter)

    def plan_for(tried: Inputs) -> Plan:
        formula = memory or inputs.family.memory
        return planning.make_plan(tried.plan_options, saving, source, device, tried.data, weightless, formula, configs)

    inputs, plan = fit(inputs, plan_for)
    inputs = with_automatic_settings(inputs)
    flags, data = inputs.settings, inputs.data
    if lora and getattr(lora, "trainable_token_indices", None):
        planning.require_whole_weights(plan, "--add_tokens")
    plan = plan.with_its_features(flags.num_train_epochs, is_for_this_machine=not flags.chip)
    if flags.plan:
        plan = run_checks.with_its_duration(plan, inputs)
        check = functools.partial(run_checks.check_without_starting, inputs, weightless, plan, configs)
        planning.show(plan, Path(flags.output_dir), read_paths, check)
        sys.exit(0 if plan.fits else 1)
    planning.require_fit(plan, flags.ignore_plan)

    # Under ZeRO-3, `from_pretrained` spreads the weights only if these arguments exist already.
    safe_trainer.require_private_methods()
    settings = arguments.checked_settings(flags, device, data, inputs.step_cards) | {"deepspeed": plan.setup.deepspeed}
    args = arguments.start_ranks(settings, device, configs)
    peers = safe_trainer.peers_of(args)
    planned_lora = lora_settings.of(weightless) if lora else {}
    agreement.require_same(
        peers, run_checks.job_of(inputs, run_checks.identity_of(inputs, weightless, args), args, planned_lora)
    )
    plan = plan.agreed_across_ranks(args)
    recorded_choices = functools.partial(
        OperatorChoices.of_run, resuming.resumed_folder(args), plan.largest_pass.computed
    )
    choices = OperatorChoices(**peers.from_the_first(lambda: vars(recorded_choices())))
    adapter = [weight.shape for weight in weightless.parameters() if weight.requires_grad] if lora else None
    arguments.check_fused_optimizer(args, device, choices, adapter)

    identity = run_checks.identity_of(inputs, weightless, args)  # with the optimizer that passed its check
    output = opening.open_folder(
        args,
        saving,
        identity,
        inputs.steps_in_an_epoch,
        read_paths,
        flags.patience,
        peers,
        zero_checkpoints.to_universal,
    )
    output.require_room(
        run_checks.disk_use(inputs, weightless, args), source, preparing.count_parameters(weightless)[1]
    )
    quantize.require_readable(inputs.weightless, flags.quantize, device.own)

    if args.process_index == 0:
        trackers.start(args.report_to, args.run_name)
    if args.should_save:
        plan.write(Path(args.output_dir))
    quantize.choose_kernels(flags.quantize, device.own, device.dtype, flags.plain)
    return Run(inputs, lora, plan, args, output, identity, peers, planned_lora, choices)


@contextlib.contextmanager
def loading(run: Run) -> Iterator[BaseWeights]:
    """Fetch the weights, for a `from_pretrained` call inside the block.

    The seed is set as the block ends, so that an adapter which is made next starts from the same weights every time.
    """
    folder, device = str(run.inputs.source.folder(weights=True)), run.inputs.device
    if (ranks := Ranks.current()).world_size > ranks.local_world_size:  # one rank of each machine reads its files
        agreement.require_same(run.peers, None if ranks.local_rank else agreement.weights_in(Path(folder)))
    with console.advising_on_memory(run.plan.next_to_try), preparing.loading(folder, device):
        yield BaseWeights(run, folder, preparing.device_map(device))
    set_seed(run.args.seed)


def prepare_model(base: BaseWeights, model: Any, enable: preparing.Enable | None = None) -> Ready:
    """Apply YaRN, recompute layers as planned, load `--adapter`, and switch the fast path on, all in place.

    `enable` takes the place of the fast path of the model's family.
    """
    run, inputs, setup = base.run, base.run.inputs, base.run.plan.setup
    if bool(run.lora) != isinstance(model, PeftModel):
        raise UserError(
            "The run was planned for another model than the one that it got. In train.py, give `recipe.start` the "
            "LoraConfig, and call get_peft_model before `recipe.prepare_model`; or, to train every weight, do neither."
        )
    tower = Tower.taken_from(model) if inputs.data.train.kind.has_pictures else None
    if run.lora:
        lora_settings.require_as_planned(model, run.planned_lora)
        inputs.family.prepare_saving(model, base.folder)
    with console.advising_on_memory(run.plan.next_to_try):
        preparing.apply_yarn(model, inputs.settings.yarn_factor)
        recompute.enable(model_parts.base_of(model), setup.recompute)
        if inputs.new_tokens.tokens:
            new_tokens.save_only_the_new_rows(model)
        if inputs.settings.adapter:
            adapters.load(model, inputs.settings.adapter)
        preparing.add_stop_tokens(model, inputs.tokenizer)
        preparing.say_trainable(model)
        fast = preparing.make_ready(model, inputs.longest, setup.plain, inputs.device, enable, run.choices)
        if tower and (picture_format := inputs.data.train.source.picture_format):
            kept_for = Path(base.folder) if run.plan.keeps_features and not inputs.settings.trial else None
            features.give_sight(model, tower, picture_format, inputs.device, setup.plain, kept_for)
    if run.args.should_save:
        run.choices.write(Path(run.args.output_dir))
    options = {
        "model": model,
        "args": run.args,
        "train_dataset": inputs.data.train,
        "eval_dataset": inputs.data.heldout,
        "run_callbacks": [
            outputs.Metrics(inputs.data, inputs.settings.adapter),
            *run.output.callbacks,
            best_model.BestAfterABadEnd(
                inputs.data.heldout, keeps_the_last=inputs.flags.load_best_model_at_end is False
            ),
        ],
        "step_cards": inputs.step_cards,
        "tokens_per_step": inputs.settings.tokens_per_step,
        "fast": fast,
        "micro_batch_tokens": setup.micro_batch_tokens,
        "held_tokens": setup.held_tokens,
        "objective": inputs.objective,
        "generated_scores": inputs.generated_scores,
    }
    return Ready(run, options)


def train(ready: Ready, trainer: PackedTrainer, afterwards: Callable[[], object] | None = None) -> None:
    """Train, from the last checkpoint if there is one, and save the result. Under `--trial`, only measure.

    `afterwards` runs on the first rank, once all is saved.
    """
    run, inputs, flags = ready.run, ready.run.inputs, ready.run.inputs.settings
    edited = run.identity.edits_in(trainer.args, trainer.step_size, edits.optimizer_of(trainer))
    agreement.require_same(run.peers, edited)
    run.output.checkpoints.record_edits(edited)
    settings = vars(flags) | {"deepspeed": run.plan.setup.deepspeed, "micro_batch_tokens": trainer.builder.max_tokens}
    settings |= {name: value for name, value in edited.items() if name in flags}
    of_the_rewards = {"reward_calls": inputs.rewards.describe_calls()} if inputs.rewards else {}
    known = report.device_and_precision(trainer, inputs.device) | of_the_rewards
    trainer.add_callback(outputs.UnderWay(inputs.data, inputs.source, inputs.chat_format, settings, known))
    with console.advising_on_memory(run.plan.next_to_try):
        if flags.trial:
            trial.run(trainer, run.plan, inputs.device, run_checks.trial_record(inputs, run.plan), flags.peak_tflops)
            return
        trainer.train(resume_from_checkpoint=run.output.resume_from)
        trainer.save_model()
    facts = report.facts(trainer, inputs.device, flags.peak_tflops) | of_the_rewards
    if trainer.args.should_save:
        _write_the_files_beside_the_weights(run, trainer, settings, facts)
        if afterwards:
            afterwards()
        outputs.say_where(trainer.args.output_dir)
    trainer.end()


def _write_the_files_beside_the_weights(
    run: Run, trainer: PackedTrainer, settings: dict[str, Any], facts: dict[str, Any]
) -> None:
    """Write the tokenizer, `serve.sh` and, last since it marks the run as finished, the summary."""
    inputs, args = run.inputs, trainer.args
    data, source, chat_format = inputs.data, inputs.source, inputs.chat_format
    outputs.save_model_files(args, source, inputs.tokenizer, trainer.model.generation_config.to_diff_dict())
    folder, weights = Path(args.output_dir), preparing.count_parameters(inputs.weightless)[1]
    chat = ChatSettings.of({"settings": data.settings, "training_rows": data.describe_training_rows()})
    served = ServedModel(folder.resolve().name, chat_format, chat, weights, inputs.device.name, settings["yarn_factor"])
    if run.lora:
        script.write_for_an_adapter(folder, served, source)
    else:
        script.write_for_a_model(folder, served, is_bf16=trainer.model.dtype == torch.bfloat16)
    outputs.write_summary(args, trainer.state, trainer.meter, data, source, chat_format, settings, facts, inputs.chosen)


def show_an_answer(model: PeftModel, inputs: Inputs, most_tokens: int) -> None:
    """Print the first held-out prompt, and its answers by the model as the run started and as it is now."""
    sample_answer.show(model, inputs.tokenizer, inputs.data.heldout, inputs.settings.adapter, most_tokens)
