"""What a run's folder keeps about its rows: where the held-out ones came from, and what it was trained on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ascend_recipes.base import private
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.data.reading import Entry
from ascend_recipes.data.schemas.records import Record

HELDOUT = "heldout.jsonl"
ORIGINS = "heldout_origins.jsonl"  # for each line of HELDOUT, what `Entry.origin` gives
EXAMPLES = "training_examples.jsonl"  # a few rows, if the answers are labels or JSON
QUESTIONS = "trained_questions.npy"  # sorted hashes
_SUMMARIES = ("summary.json", "tuning.json")  # of a run, and of its merge


def write_questions(folder: Path, keys: np.ndarray) -> None:
    """Write the hashes of what a run's weights were trained on, as `Questions.to_remember` gives them."""
    with private.open_for_writing(folder / QUESTIONS, "wb") as out:
        np.save(out, np.unique(keys))


def read_questions(folder: Path) -> np.ndarray | None:
    """Return the keys of what a run was trained on, or None for a run of release 0.1, which kept none."""
    try:
        return np.load(folder / QUESTIONS)
    except (OSError, ValueError, EOFError):
        return None


def write_origins(folder: Path, entries: Iterable[Entry]) -> None:
    with private.open_for_writing(folder / ORIGINS) as out:
        out.writelines(json.dumps(entry.origin()) + "\n" for entry in entries)


def read_origins(folder: Path) -> list[dict[str, Any]] | None:
    """Return the origin of each held-out row, or None if the run kept none, or if its rows were edited since."""
    try:
        origins = [json.loads(line) for line in (folder / ORIGINS).read_bytes().splitlines()]
        return origins if len(origins) == len((folder / HELDOUT).read_bytes().splitlines()) else None
    except (OSError, ValueError):
        return None


def write_examples(folder: Path, examples: list[Record]) -> None:
    with private.open_for_writing(folder / EXAMPLES) as out:
        out.writelines(json.dumps(example, ensure_ascii=False) + "\n" for example in examples)


def read_examples(folder: Path) -> list[Record]:
    """Return the training rows that a run has kept as examples. An earlier release kept none, and nor does a merge."""
    try:
        return [json.loads(line) for line in (folder / EXAMPLES).read_bytes().splitlines()]
    except (OSError, ValueError):
        return []


@dataclass(frozen=True)
class EarlierRun:
    """What the run that a new one starts from has learnt. The defaults describe a maker's model."""

    questions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    labels: dict[str, int] = field(default_factory=dict)
    answers_without_reasoning: bool = False
    ignored_columns: str = ""  # as `--columns ignore=` names them
    max_image_tokens: int | None = None
    answer_set: AnswerSet | None = None  # None for a model that no run of ours has tuned

    @classmethod
    def at(cls, start: str | None) -> "EarlierRun":
        """Read the run, checkpoint or merged model that `--adapter` or `--model` names."""
        if not start:
            return cls()
        weights = Path(start).expanduser().resolve()
        folder = weights.parent if weights.name.startswith("checkpoint-") else weights
        summary = _read_summary(folder)
        rows, settings = summary.get("training_rows", {}), summary.get("settings", {})
        questions = read_questions(folder)
        return cls(
            np.empty(0, np.int64) if questions is None else questions,
            rows.get("labels") or {},
            bool(settings.get("closes_reasoning") and rows.get("has_chats") and not rows.get("mostly_reasons")),
            (settings.get("columns") or {}).get("ignore", ""),
            settings.get("max_image_tokens"),
            AnswerSet.of_a_summary(rows) if summary else None,
        )


def _read_summary(folder: Path) -> dict[str, Any]:
    for name in _SUMMARIES:
        try:
            return dict(json.loads((folder / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            continue
    return {}
