"""The files in a run's folder that tell where its held-out rows came from, and which questions it was trained on."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common.readers.reading import Entry

HELDOUT = "heldout.jsonl"
ORIGINS = "heldout_origins.jsonl"  # for each line of HELDOUT, what `Entry.origin` gives
QUESTIONS = "trained_questions.npy"  # sorted hashes


def question_key(record: str) -> int:
    """Return a hash of what a row asks. Neither its answer nor a system prompt changes it."""
    row = json.loads(record)
    texts = [row["text"]] if "text" in row else [m["content"] for m in row["messages"] if m["role"] == "user"]
    return int.from_bytes(hashlib.sha256("\0".join(texts).encode()).digest()[:8], signed=True)


def write_questions(folder: Path, records: Iterable[str], start: str | None = None) -> None:
    """Write the records' keys, and those of the run or checkpoint at `start`, whose weights this run goes on from."""
    keys = [np.fromiter(map(question_key, records), np.int64)]
    if start and (earlier := questions_of(start)) is not None:
        keys.append(earlier)
    np.save(folder / QUESTIONS, np.unique(np.concatenate(keys)))


def questions_of(start: str) -> np.ndarray | None:
    """Return `read_questions` for a run, or for the run of a checkpoint."""
    weights = Path(start).expanduser().resolve()
    return read_questions(weights.parent if weights.name.startswith("checkpoint-") else weights)


def read_questions(folder: Path) -> np.ndarray | None:
    """Return the keys of what a run was trained on, or None for a run of release 0.1, which kept none."""
    try:
        return np.load(folder / QUESTIONS)
    except (OSError, ValueError, EOFError):
        return None


def write_origins(folder: Path, entries: Iterable[Entry]) -> None:
    with (folder / ORIGINS).open("w", encoding="utf-8") as out:
        out.writelines(json.dumps(entry.origin()) + "\n" for entry in entries)


def read_origins(folder: Path) -> list[dict[str, Any]] | None:
    """Return the origin of each held-out row, or None if the run kept none, or if its rows were edited since."""
    try:
        origins = [json.loads(line) for line in (folder / ORIGINS).read_bytes().splitlines()]
        return origins if len(origins) == len((folder / HELDOUT).read_bytes().splitlines()) else None
    except (OSError, ValueError):
        return None
