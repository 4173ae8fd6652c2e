"""The settings that a stopped run began with, for those defaults that a run works out by itself."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import count, say
from ascend_recipes.base.fetching.model_files import read_json
from ascend_recipes.data.batches.sampler import samples_in_a_step
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.read_options import DATA_VERSION, ReadOptions
from ascend_recipes.data.samples import lengths, run_data
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.row_files import EarlierRun
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.runs.folder import checkpoint, resuming
from ascend_recipes.runs.options.recipe_flags import Flags

_STATE = "trainer_state.json"


def settings(flags: Namespace) -> dict[str, Any]:
    """Return what the checkpoint that this command would continue has recorded, or nothing for a new run.

    `steps` is the length that the run was to have.
    """
    candidates = _checkpoints(flags)
    marker = checkpoint.read_marker(candidates[-1]) if candidates else {}
    recorded = marker.get("run", {}) | marker.get("further_settings", {})
    if limit := marker.get("save_total_limit"):
        recorded["save_total_limit"] = int(limit)
    for path in reversed(candidates if recorded else []):
        if not checkpoint.damaged_file(path, prefix=_STATE) and (steps := read_json(path / _STATE).get("max_steps")):
            return recorded | {"steps": steps}
    return recorded


def step_cards(flags: Namespace, cards: int, recorded: Mapping[str, Any]) -> int:
    """Return the number of cards in a step's size. The same command keeps its run's step on any number of cards."""
    if flags.tokens_per_step:  # which has no cards in it
        return 1
    is_the_same_command = recorded.get("step size") == samples_in_a_step(flags)
    return recorded.get("world_size", cards) if is_the_same_command else cards


def max_image_tokens(flags: Namespace, recorded: Mapping[str, Any]) -> int:
    """Return the flag or, if it is `auto`, what the stopped run or the start was trained with, or else the usual."""
    if flags.max_image_tokens != "auto":
        return flags.max_image_tokens
    earlier = recorded.get("max_image_tokens") or EarlierRun.at(flags.adapter or flags.model).max_image_tokens
    return earlier or formats.USUAL_TOKENS


def say_if_on_other_cards(flags: Namespace, cards: int, step_cards: int) -> None:
    if step_cards != cards and not flags.tokens_per_step:
        step = count(samples_in_a_step(flags, step_cards), "sample")
        say(f"The run began on {count(step_cards, 'card')}, and keeps its step of {step} on {cards}.")


def _checkpoints(flags: Namespace) -> list[Path]:
    named = resuming.named_checkpoint(flags)
    return [named] if named else checkpoint.whole_in(Path(flags.output_dir).expanduser())


def prepare_data(
    flags: Flags, recorded: Mapping[str, Any], options: ReadOptions, chat_format: ChatFormat, limit: int
) -> Data:
    """Prepare the data of the flags, with `--max_length auto` up to `limit`. A resumed run gets it as it first did."""
    version = recorded.get("data_version", 1) if recorded else DATA_VERSION
    options = replace(options, data_version=version)
    if flags.max_length == lengths.AUTO and version == 1:  # which had no `auto`
        options = replace(options, max_length=options.kind.usual_length)
    elif flags.max_length == lengths.AUTO:
        options = replace(options, **lengths.up_to(recorded.get("max_length", limit), options.kind))
    start = flags.adapter or flags.model
    return run_data.prepare(flags.data, options, chat_format, flags.eval_data, flags.eval_fraction, start)
