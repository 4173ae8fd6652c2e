"""The stage of a run that reads its data, and checks the model against it. A recipe calls it through `recipe`."""

import functools
import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ascend_recipes.answers.judging import generated_scores, reward_functions
from ascend_recipes.answers.judging.generated_scores import GeneratedScores
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.base import score_names
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import adapter_config, model_files
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.base.parser import pick
from ascend_recipes.data import reading
from ascend_recipes.data.batches import sampler
from ascend_recipes.data.files import sources
from ascend_recipes.data.kinds import known
from ascend_recipes.data.kinds.preferences import PREFERENCES
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import lengths, vocabulary
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.schemas.preference_rows import Counts
from ascend_recipes.devices import rendezvous
from ascend_recipes.devices.hardware import Device
from ascend_recipes.memory.plan import Plan
from ascend_recipes.models import loading, new_tokens, preparing
from ascend_recipes.models.families import lora_targets
from ascend_recipes.models.families.family import Family
from ascend_recipes.models.families.known import family_of
from ascend_recipes.models.families.lora_targets import LoraTargets
from ascend_recipes.models.new_tokens import NewTokens
from ascend_recipes.runs.folder import began_with, best_model
from ascend_recipes.runs.options import automatic, plan_flags
from ascend_recipes.runs.options.automatic import Chosen, ModelFacts
from ascend_recipes.runs.options.plan_flags import PlanOptions
from ascend_recipes.runs.options.recipe_flags import Flags
from common.objectives import Objective, Preference
from common.tokenization.encoder import Tokenization


@dataclass(frozen=True)
class Inputs:
    """What a run is made from. None of it needs the weights or the other ranks."""

    flags: Flags  # as they were parsed
    device: Device
    objective: Objective
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: Data
    weightless: PreTrainedModel  # on the meta device
    recorded: Mapping[str, Any] = field(default_factory=dict)  # the settings of the stopped run that it resumes
    worked_out: Mapping[str, Any] = field(default_factory=dict)  # by flag, what the data or the model has decided
    chosen: Mapping[str, Chosen] = field(default_factory=dict)  # by flag, the settings that have chosen themselves
    generated_scores: GeneratedScores | None = None  # if the checkpoints are ranked by one
    new_tokens: NewTokens = field(default_factory=NewTokens)  # of --add_tokens, which `tokenizer` has
    rewards: Rewards | None = None  # of `read_prompts`
    generated_tokens: int = 0  # the most that a run adds to a prompt
    prepare_shorter: Callable[[int], Data] | None = None  # under `--max_length auto`, the data within a lower limit

    @property
    def settings(self) -> Flags:
        """The flags with what was worked out, such as the number for `--max_length auto`. Later stages read these."""
        return self.flags.replace(**{name: one.value for name, one in self.chosen.items()} | dict(self.worked_out))

    @property
    def chat_format(self) -> Tokenization:
        return Tokenization(self.tokenizer)

    @property
    def family(self) -> Family:
        return family_of(self.weightless.config)

    @property
    def lora_targets(self) -> LoraTargets:
        """Where the flags put LoRA in this model. A resumed run keeps what it gave PEFT at first."""
        flags, wanted = self.settings, self.settings.lora_targets
        if wanted == self.recorded.get("lora_targets") and not flags.lora_routed_experts:
            return LoraTargets.as_recorded(wanted)
        if flags.adapter and "target_parameters" in adapter_config.extras(adapter_config.read(flags.adapter)):
            return LoraTargets(lora_targets.ALL)  # as PEFT itself reads that: with the router and the routed experts
        chosen = lora_targets.choose(self.weightless, wanted, flags.lora_routed_experts)
        return lora_targets.in_the_text_model(self.weightless, chosen) if self.data.train.kind.has_pictures else chosen

    @property
    def plan_options(self) -> PlanOptions:
        stage = self.recorded.get("ZeRO stage", 0) if self.recorded else None
        goes_on = bool(self.recorded or self.flags.adapter)
        return pick(PlanOptions, self.settings, step_cards=self.step_cards, zero_stage=stage, goes_on=goes_on)

    @property
    def longest(self) -> int:
        """The most tokens in a sequence."""
        if self.generated_tokens:
            return self.data.longest_prompt + self.generated_tokens
        return self.data.longest

    @property
    def cards(self) -> int:
        """The cards of the run, or of the plan."""
        return self.flags.cards or plan_flags.cards(self.flags.plan)

    @property
    def step_cards(self) -> int:
        """The cards in the step's size. A run that is resumed on others keeps those that it began with."""
        return began_with.step_cards(self.settings, self.cards, self.recorded)

    @property
    def steps_in_an_epoch(self) -> int:
        return sampler.steps_in_an_epoch(self.data.train, self.settings, self.step_cards)

    def with_flags(self, **values: Any) -> "Inputs":
        """Return a copy whose `settings` have these values, for flags that depend on the data or the model."""
        return replace(self, worked_out={**self.worked_out, **values})


def recorded_settings(flags: Namespace) -> dict[str, Any]:
    """Return the settings of the stopped run that this command would resume, or nothing for a new run."""
    return rendezvous.from_the_first_machine("began with", lambda: began_with.settings(flags))


def read_inputs(
    flags: Flags, device: Device, objective: Objective, kind: str = "answers", trains_the_head: bool = False
) -> Inputs:
    """Read and tokenise the data, and check the model against it. Only the config and the tokenizer are fetched.

    `kind` names what the rows are read as. With `trains_the_head`, a base model learns its template's end of turn.
    """
    return _read(flags, device, known.named(kind), lambda data: objective, trains_the_head=trains_the_head)


def read_preferences(flags: Flags, device: Device, choose: Callable[[Counts], Preference]) -> Inputs:
    """Do as `read_inputs` does, for pairs or rated answers. `choose` returns the objective for them, or refuses them.

    It first gets the counts of the first few rows, so that the wrong kind of file is refused before any download.
    """
    if paths := sources.find_here(flags.data):
        choose(_first_preferences(paths, replace(pick(ReadOptions, flags), kind=PREFERENCES)))
    inputs = _read(flags, device, PREFERENCES, lambda data: choose(count_preferences(data.train)))
    _check_heldout_preferences(inputs.data, score_names.chosen(flags.metric_for_best_model))
    return inputs.with_flags(**inputs.objective.settings())


def read_prompts(flags: Flags, device: Device, objective: Objective) -> Inputs:
    """Do as `read_inputs` does, for prompts that the model will answer itself, and try each `--reward` on them."""
    if score_names.chosen(flags.metric_for_best_model or score_names.REWARD) != score_names.REWARD:
        raise UserError("This recipe judges its checkpoints by their reward. Leave out --metric_for_best_model.")
    functions = reward_functions.load(flags.reward or [], flags.reward_weights)
    inputs = _read(flags, device, PROMPTS, lambda data: objective, flags.max_new_tokens)
    rewards = Rewards(functions, [inputs.data.train, inputs.data.heldout], inputs.tokenizer)
    preparing.require_room_to_answer(inputs.weightless, inputs.data.longest_prompt, flags.max_new_tokens)
    return replace(inputs, rewards=rewards).with_flags(metric_for_best_model=score_names.REWARD, **rewards.flags())


def count_preferences(samples: Samples) -> Counts:
    """Return how many of the samples of `read_preferences` are pairs, good answers and bad ones."""
    return PREFERENCES.count(samples.stored())


def _first_preferences(paths: list[Path], options: ReadOptions) -> Counts:
    """Count the preferences up to the first pair, or until both a good and a bad answer were met.

    That is quick, and tells what kind of rows the files hold. Files with no usable preference are refused.
    """
    counts, bad, notices = Counts(), list[reading.Entry](), list[str]()
    for entry in reading.entries(paths, options, notices.append):
        if entry.reason:
            bad.append(entry)
            continue
        counts.add(json.loads(entry.record))
        if counts.pairs or (counts.good and counts.bad):
            break
    if counts == Counts():
        reading.require_usable(bad, len(bad), options.max_bad_fraction, notices)
    return counts


def _check_heldout_preferences(data: Data, score: str) -> None:
    """Refuse held-out rows of another kind than the training rows, or that can't give the `score` to judge by."""
    trained, held = count_preferences(data.train), count_preferences(data.heldout)
    if (held.good or held.bad) if trained.pairs else held.pairs:
        raise UserError(
            f"The held-out rows are of another kind than the training rows. {held}. Give only pairs, or only rated "
            "answers, in --data and --eval_data."
        )
    if score == score_names.OF_PREFERENCES and not (held.pairs or (held.good and held.bad)):
        raise UserError(
            f"--metric_for_best_model {score} needs held-out pairs, or held-out answers of both ratings. Raise "
            "--eval_fraction, or give --eval_data."
        )


def _read(
    flags: Flags,
    device: Device,
    kind: RowKind,
    objective_for: Callable[[Data], Objective],
    generated: int = 0,
    trains_the_head: bool = False,
) -> Inputs:
    """Return the inputs for rows of one kind. The run adds up to `generated` tokens to each."""
    source = ModelSource(flags.model, flags.hub, model_files.TrainedOn.of_an_adapter(flags.adapter))
    folder, recorded = str(source.folder()), recorded_settings(flags)
    if kind.has_pictures:
        flags = flags.replace(max_image_tokens=began_with.max_image_tokens(flags, recorded))
        picture_format = PictureFormat.of_a_model(folder, flags.max_image_tokens)
    else:
        picture_format = None
        loading.require_a_language_model(folder)
    own_tokenizer = formats.attach(model_files.load_tokenizer(folder), picture_format)
    tokenizer, added = new_tokens.add(own_tokenizer, flags.add_tokens)
    positions = lengths.limit_of(folder, flags.yarn_factor)
    if generated >= positions:
        raise UserError(
            f"--max_new_tokens leaves no room for a prompt, since this model reads {positions:,}. Lower it."
        )
    options = replace(pick(ReadOptions, flags), kind=kind)
    for_chats = _stopping_on_the_end_of_turn(flags, recorded, tokenizer) if trains_the_head else tokenizer
    prepare = functools.partial(began_with.prepare_data, flags, recorded, options, Tokenization(for_chats))
    try:
        data = prepare(positions - generated)
    except lengths.RowsTooLong as refusal:
        raise UserError(f"{refusal}{lengths.how_to_read_more(folder, refusal.longest + generated)}") from None
    tokenizer = for_chats if data.has_chats else tokenizer
    added.say_if_unused(data.train)
    objective = objective_for(data)
    weightless = added.give_rows(preparing.without_weights(folder, own_tokenizer, data.longest, flags.yarn_factor))
    inputs = Inputs(flags, device, objective, source, tokenizer, data, weightless, recorded)
    inputs = replace(inputs, new_tokens=added, generated_tokens=generated)
    if change := inputs.family.adjust_config(weightless.config.get_text_config()):
        say(change)
    if flags.max_length != lengths.AUTO:
        return _with_data(inputs, data)
    if (length := data.settings["max_length"]) > kind.usual_length:
        say(f"--max_length is {length:,}, which holds the longest row.")
    is_open = not (recorded or sources.prepared_folder(flags.data) or flags.ignore_plan)
    inputs = replace(inputs, prepare_shorter=prepare if is_open else None)
    return _with_data(inputs.with_flags(max_length=length), data)


def _stopping_on_the_end_of_turn(
    flags: Flags, recorded: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase
) -> PreTrainedTokenizerBase:
    """Return a base model's tokenizer as its chat model has it. Data that was prepared earlier keeps its ending."""
    is_settled = sources.prepared_folder(flags.data) or (recorded and "data_version" not in recorded)
    if is_settled or not tokenizer.chat_template:
        return tokenizer
    try:
        end_of_turn = Tokenization(tokenizer).template(closes_reasoning=True).end_of_turn
    except UserError:  # which reading a chat will raise again. Plain text needs no template
        return tokenizer
    is_known = end_of_turn in vocabulary.stop_tokens(tokenizer)
    return tokenizer if is_known else vocabulary.also_stopping_on(end_of_turn, tokenizer)


def _with_data(inputs: Inputs, data: Data) -> Inputs:
    """Return the inputs with this data, and with the scores that are generated from its held-out rows."""
    flags, recorded, generated = inputs.flags, inputs.recorded, None
    by_default = generated_scores.automatic_score(flags, data, recorded)
    score = by_default.value if by_default else score_names.chosen(flags.metric_for_best_model)
    if score not in ("loss", data.train.kind.own_score):
        generated = GeneratedScores(score, data, inputs.chat_format, bool(flags.adapter), flags.free_answers)
    chosen = {"metric_for_best_model": by_default} if by_default and generated else {}
    if flags.tokens_per_step == automatic.AUTO:  # the plan needs it, and so it is chosen before the others
        if step := automatic.tokens_per_step(data, recorded):
            chosen["tokens_per_step"] = step
        else:
            inputs = inputs.with_flags(tokens_per_step=None)
    return replace(inputs, data=data, generated_scores=generated, chosen=chosen)


def with_automatic_settings(inputs: Inputs) -> Inputs:
    """Return the inputs with a value for each flag that is `auto`, and say what was chosen."""
    flags, config = inputs.settings, inputs.weightless.config.get_text_config()
    weights = preparing.count_parameters(inputs.weightless)[1]
    model = ModelFacts(config.hidden_size, weights, config.model_type, inputs.device.precision)
    began_with.say_if_on_other_cards(flags, inputs.cards, inputs.step_cards)
    chosen = automatic.choose(flags, model, inputs.data, inputs.step_cards, inputs.recorded)
    chosen |= dict(inputs.chosen) | best_model.automatic_delivery(flags, inputs.data.heldout)
    automatic.announce(chosen)
    if flags.tokens_per_step and (usual := inputs.data.train.tokens().mean()) > flags.tokens_per_step:
        say(f"A step is one sample, of about {usual:,.0f} tokens. For smaller steps, also lower --max_length.")
    return replace(inputs, chosen=chosen)


def fit(inputs: Inputs, plan_for: Callable[[Inputs], Plan]) -> tuple[Inputs, Plan]:
    """Return the inputs that the run will train on, and their plan.

    Under `--max_length auto`, a few rows that are too long for the card are cut. If many are, the plan does not fit.
    """
    plan = plan_for(inputs)
    if plan.fits or not inputs.prepare_shorter:
        return inputs, plan
    for length in _shorter_lengths(inputs.data):
        if plan_for(_without_longer_samples(inputs, length)).fits:
            say(f"\nThe longest rows don't fit the memory, so the data is read again with --max_length {length:,}.")
            shorter = _with_data(inputs.with_flags(max_length=length), inputs.prepare_shorter(length))
            if (its_plan := plan_for(shorter)).fits:  # the rows that are now cut may tip it
                return shorter, its_plan
    return inputs, plan


def _shorter_lengths(data: Data) -> list[int]:
    """Return the lengths that lose few enough rows, from the longest down. Each loses twice those of the last."""
    needed = np.sort(lengths.needed(data.train.source))[::-1]
    most = min(lengths.may_be_lost(len(needed)), len(needed) - 1)
    lost = [*(2**power for power in range(most.bit_length())), most]
    usual = data.train.kind.usual_length
    found = {max(usual, int(needed[rows])) for rows in lost}
    return sorted((length for length in found if length < data.longest), reverse=True)


def _without_longer_samples(inputs: Inputs, length: int) -> Inputs:
    """Return about what the inputs would be at that length, without tokenising again."""
    train, heldout = (part.where(part.column("length") <= length) for part in (inputs.data.train, inputs.data.heldout))
    data = replace(inputs.data, train=train or inputs.data.train, heldout=heldout)
    return replace(inputs.with_flags(max_length=length), data=data)
