"""The rows to evaluate on, and where each came from. Those whose question was trained on are left out."""

import dataclasses
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascend_recipes.base.console import UserError, count, say
from ascend_recipes.data.files import sources
from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.reading import entries
from ascend_recipes.data.samples import lengths, prepared, row_files
from ascend_recipes.data.samples.questions import Questions
from ascend_recipes.data.samples.row_files import EarlierRun
from ascend_recipes.data.samples.run_data import usable
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.runs.results.finished_run import FinishedRun
from common.tokenization.encoder import Tokenization

_OF_MAKE_PAIRS = {"source", "quote"}  # the columns that it writes beside a question and its answer


@dataclass(frozen=True)
class Rows:
    samples: Samples
    files: list[str]
    origins: list[dict[str, Any]]  # each row's `file`, `sheet`, `line` and other `columns`
    are_heldout: bool  # the run's own, and no --data
    left_out: int  # the rows whose question was trained on
    were_trained: bool  # these are, since no others are left, so no verdict can rest on them
    without_a_list: list[str]  # the names of the runs whose trained questions are not known

    @property
    def are_rewordings(self) -> bool:
        """Whether `make pairs` wrote most of them, which asks each fact in several wordings."""
        return 2 * sum(origin["columns"].keys() >= _OF_MAKE_PAIRS for origin in self.origins) > len(self.origins)


def read(run: FinishedRun, other: FinishedRun | None, options: Namespace) -> Rows:
    """Return the rows that neither the run nor the `other` one was trained on or, if there are none, all of them."""
    files, are_heldout = _files_of(run, options), not options.data
    runs = [run, other] if other else [run]
    samples = usable(files, _read_options(runs, files, options), Tokenization(run.tokenizer()), heldout=True)[0]

    is_trained = _is_trained(samples, runs, are_heldout)
    unlisted = [one for one in runs if row_files.read_questions(one.folder) is None]
    if are_heldout and other in unlisted:
        is_trained |= ~samples.are_among(_heldout_questions(runs[1]))  # only those are surely new to it
    were_trained = bool(is_trained.all()) or any(_shows_trained_rows(one, samples, files) for one in unlisted)
    left_out = 0
    if not is_trained.all():
        left_out, samples = len(samples.where(is_trained).rows()), samples.where(~is_trained)

    if options.max_rows and options.max_rows < len(samples.rows()):
        keys = np.sort(samples.rows().column("key"))[: options.max_rows]
        samples = samples.where(np.isin(samples.column("key"), keys))
        say(f"Evaluating on {count(len(samples.rows()), 'row')} of them.")
    without_a_list = [one.name for one in unlisted if not are_heldout or (one is other and were_trained)]
    return Rows(samples, files, _origins(run, samples, options), are_heldout, left_out, were_trained, without_a_list)


def _files_of(run: FinishedRun, options: Namespace) -> list[str]:
    """Return --data, or else the path of the run's held-out rows. Refuse a run that has none."""
    heldout = run.folder / row_files.HELDOUT
    if not options.data and not (heldout.is_file() and heldout.stat().st_size):
        raise UserError(f"The run in {run.folder} has no held-out rows. Give rows that it has not seen: --data FILE.")
    files = options.data or [str(heldout)]
    sources.require_existing(files)
    return files


def _read_options(runs: list[FinishedRun], files: list[str], options: Namespace) -> ReadOptions:
    """Return how the first of the runs read its own rows. Those of --data may be as long as the models can read."""
    run = runs[0]
    reading = run.read_options(options, is_its_own=not options.data)
    if options.data and not options.max_length:
        limit = min(lengths.limit_of(str(one.config_folder()), one.yarn_factor) for one in runs)
        reading = dataclasses.replace(reading, max_length=min(reading.max_length, limit), longest_allowed=limit)
    if options.max_bad_fraction is None:
        reading = dataclasses.replace(reading, max_bad_fraction=run.settings["max_bad_fraction"])
    if run.kind.has_pictures:
        if options.reward or reading.kind is not ANSWERS:
            raise UserError(f"{run.name} has learnt from pictures, which --reward and --preferences don't take.")
        return dataclasses.replace(reading, kind=run.kind)
    if options.reward or run.kind.model_answers:
        return dataclasses.replace(reading, kind=PROMPTS)
    as_trained = dataclasses.replace(reading, kind=run.kind)
    if run.kind is not ANSWERS and (not options.data or _hold_a_usable_row(files, as_trained)):
        return as_trained
    return reading


def _hold_a_usable_row(files: list[str], options: ReadOptions) -> bool:
    """Whether a row of these files is of that kind. A preference run may as well be judged on plain chats."""
    if folder := sources.prepared_folder(files):
        return prepared.open_folder(folder).kind is options.kind
    rows = entries(sources.find_here(files), options, lambda notice: None)
    return any(not entry.reason for entry in rows)


def _is_trained(samples: Samples, runs: list[FinishedRun], are_heldout: bool) -> np.ndarray:
    """Return whether each sample asks what a run or its base was trained on. A run's list includes its start's."""
    places = [place for run in runs for place in (str(run.folder), run.base)]
    trained = np.concatenate([EarlierRun.at(place).questions for place in places])
    # Held-out rows were parted by their beginnings already, and may be too few to show that one is only a greeting.
    return samples.are_among(trained) if are_heldout else samples.begin_among(trained)


def _heldout_questions(run: FinishedRun) -> np.ndarray:
    heldout = run.folder / row_files.HELDOUT
    lines = heldout.read_bytes().splitlines() if heldout.is_file() else []
    return Questions.of(line.decode() for line in lines).whole


def _shows_trained_rows(run: FinishedRun, samples: Samples, files: list[str]) -> bool:
    """Whether a run that kept no list of its questions was trained on some of these rows, as far as it shows."""
    some_trained = np.frombuffer(bytes.fromhex(run.training_rows_fact("lowest_keys", "")), "<i8")
    return bool(np.isin(some_trained, samples.column("key")).any() or set(files) & set(run.settings["data"]))


def _origins(run: FinishedRun, samples: Samples, options: Namespace) -> list[dict[str, Any]]:
    """Return where each row is: a held-out one, in the training data. An older run may have kept ignored columns."""
    origins = [entry.origin() for entry in samples.source.entries(samples.rows().lines)]
    if not options.data and (kept := row_files.read_origins(run.folder)):
        origins = [kept[origin["line"] - 1] for origin in origins]
    ignored = Columns(run.settings.get("columns")).ignored | Columns(options.columns).ignored
    return [
        origin | {"columns": {name: cell for name, cell in origin["columns"].items() if normalise(name) not in ignored}}
        for origin in origins
    ]
