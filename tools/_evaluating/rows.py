"""The rows to evaluate on, and where each came from."""

import dataclasses
from argparse import Namespace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from common.base.console import UserError, count, say
from common.readers import sources
from common.readers.read_options import PREFERENCES, PROMPTS, ReadOptions
from common.readers.reading import entries
from common.tokenized import prepared, row_files
from common.tokenized.data import Samples, usable

from _shared.finished_run import Run


def files_of(run: Run, options: Namespace) -> list[str]:
    """Return --data, or else the path of the run's held-out rows. Refuse a run that has none."""
    heldout = run.folder / row_files.HELDOUT
    if not options.data and not (heldout.is_file() and heldout.stat().st_size):
        raise UserError(f"The run in {run.folder} has no held-out rows. Give rows that it has not seen: --data FILE.")
    return options.data or [str(heldout)]


def read(run: Run, other: Run | None, tokenizer: PreTrainedTokenizerBase, options: Namespace) -> Samples:
    """Return the samples, read as the run read its own, and no more than --max_rows of them.

    Beside an `other` run, they are those that neither was trained on.
    """
    files, reading = files_of(run, options), run.read_options(options, is_its_own=not options.data)
    sources.require_existing(files)
    if options.max_bad_fraction is None:
        reading = dataclasses.replace(reading, max_bad_fraction=run.settings["max_bad_fraction"])
    if options.reward or run.learnt_from_a_reward:
        reading = dataclasses.replace(reading, reads=PROMPTS)
    elif run.settings.get("reads") == PREFERENCES and (not options.data or _hold_preferences(files, reading)):
        reading = dataclasses.replace(reading, reads=PREFERENCES)
    samples = usable(files, reading, tokenizer, heldout=True)[0]
    if other:
        samples = _new_to_both(samples, run, other, are_heldout=not options.data)
    if options.max_rows and options.max_rows < len(samples.rows()):
        samples = _with_keys(samples, np.sort(samples.rows().column("key"))[: options.max_rows])
        say(f"Evaluating on {count(len(samples.rows()), 'row')} of them.")
    return samples


def _hold_preferences(files: list[str], options: ReadOptions) -> bool:
    """Whether a row of these files is a pair or is rated. A preference run may as well be judged on plain chats."""
    if folder := sources.prepared_folder(files):
        return prepared.open_folder(folder).reads == PREFERENCES
    rows = entries(sources.find_here(files), dataclasses.replace(options, reads=PREFERENCES), lambda notice: None)
    return any(not entry.reason for entry in rows)


def origins(run: Run, samples: Samples, are_heldout: bool) -> list[dict[str, Any]]:
    """Return each row's `file`, `sheet`, `line` and other `columns`: of a held-out row, those in the training data."""
    here = [entry.origin() for entry in samples.source.entries(samples.rows().lines)]
    kept = row_files.read_origins(run.folder) if are_heldout else None
    return [kept[origin["line"] - 1] for origin in here] if kept else here


def question_keys(samples: Samples) -> np.ndarray:
    return np.fromiter(map(row_files.question_key, samples.records()), np.int64)


def _new_to_both(samples: Samples, run: Run, other: Run, are_heldout: bool) -> Samples:
    keys = question_keys(samples)
    is_new = np.ones(len(keys), bool)
    for one in (run, other):
        if (trained := row_files.read_questions(one.folder)) is not None:
            is_new &= ~np.isin(keys, trained)
    if are_heldout and row_files.read_questions(other.folder) is None:  # then only its own held-out rows are sure
        heldout = other.folder / row_files.HELDOUT
        lines = heldout.read_bytes().splitlines() if heldout.is_file() else []
        is_new &= np.isin(keys, [row_files.question_key(line.decode()) for line in lines])
    if not is_new.any():
        raise UserError(f"None of these rows is surely new to both {run.name} and {other.name}. Give some as --data.")
    if not is_new.all():
        say(f"Left out: {count(int((~is_new).sum()), 'row')} whose question one of the runs may have been trained on.")
    return _with_keys(samples, samples.rows().column("key")[is_new])


def _with_keys(samples: Samples, keys: np.ndarray) -> Samples:
    return samples.where(np.isin(samples.column("key"), keys))
