"""What `compare.py` prints: a row for each run."""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from ascend_recipes.base import score_names
from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, printable, say, some
from ascend_recipes.data.samples import row_files
from ascend_recipes.runs.results import opening

# Settings that don't change what a run learns.
_INCIDENTAL = """output_dir run_name hub resume_from_checkpoint report_to logging_dir logging_steps disable_tqdm
    ignore_plan micro_batch_tokens recompute local_rank rollout_endpoint save_total_limit"""
_LONGEST_CELL = 40  # characters


@dataclass(frozen=True)
class ListedRun:
    name: str
    summary: dict[str, Any]
    heldout: str  # a hash of those rows
    evaluation: dict[str, Any]  # its scores.json, if that is of these weights and of rows that were given as --data

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary["settings"] | {"cards": self.summary.get("world_size", 1)}

    def scores(self) -> dict[str, str]:
        """Return the scores of the delivered weights by their titles: the held-out ones, and then the evaluation's."""
        last = (self.summary.get("evaluations") or [{"loss": self.summary.get("eval_loss_after")}])[-1]
        found = {f"Held-out {score_names.in_a_sentence(name)}": (name, last.get(name)) for name in score_names.TITLES}
        for name in self.evaluation.get("judged_by", ()):
            title = f"{score_names.TITLES[name]} on {self._evaluated_rows()}"
            found[title] = name, None if name == "perplexity" else self.evaluation["after"][name]
        return {title: score_names.shown(name, value) for title, (name, value) in found.items() if value is not None}

    def _evaluated_rows(self) -> str:
        """Name the evaluation's rows, so that only scores which can be compared share a column."""
        is_free = self.evaluation.get("task", "text") != "text" and not self.evaluation.get("held_to")
        return f"{self.evaluation['rows']:,} of {some(self.evaluation['data'])}{', freely' if is_free else ''}"


def show(folders: list[Path]) -> None:
    """Print the table. What is no finished run is named and passed over, so that `output/*` works."""
    folders = [folder.expanduser() for folder in dict.fromkeys(folders)]
    finished = [folder for folder in folders if (folder / "summary.json").is_file()]
    if not finished:
        raise UserError(f"None of {some(folders)} holds a finished run. Give the --output_dir of each run.")
    if others := [folder for folder in folders if folder not in finished]:
        say(f"Left out, since they hold no finished run: {some(others)}.")
    runs = [_read(folder) for folder in finished]
    differing = _differing_settings(runs)
    scores = [run.scores() for run in runs]
    titles = list(dict.fromkeys(title for of_a_run in scores for title in of_a_run))
    rows = [["Run", *differing, *titles, "Steps", "Time"]]
    for run, own in zip(runs, scores, strict=True):
        settings = [_as_a_cell(run.settings.get(name)) for name in differing]
        length = [f"{run.summary['steps']:,}", _as_a_time(run.summary["train_seconds"])]
        rows.append([run.name, *settings, *(own.get(title, "-") for title in titles), *length])
    print_aligned(rows)
    if len({run.heldout for run in runs}) > 1:
        say(
            "\nThese runs held out different rows, so their held-out scores can't be compared. To judge two of them on "
            f"the same rows: {tool('evaluate', 'RUN --against OTHER --data FILE')}"
        )
    elif len({_as_a_cell(run.settings.get("model")) for run in runs}) > 1:
        say("\nThese runs have different models. Losses can be compared only between models with the same tokenizer.")


def print_aligned(rows: list[list[str]]) -> None:
    """Print rows of cells in columns. A Chinese character takes two places."""
    rows = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(set_cell_size(cell, width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _read(folder: Path) -> ListedRun:
    summary, heldout = opening.read_summary(folder / "summary.json")[0], folder / row_files.HELDOUT
    digest = hashlib.sha256(heldout.read_bytes()).hexdigest() if heldout.is_file() else ""
    evaluation, path = {}, folder / "evaluation/scores.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        scores = json.loads(path.read_bytes())
        is_current = path.stat().st_mtime >= (folder / "summary.json").stat().st_mtime
        are_other_rows = [Path(name).name for name in scores["data"]] != [row_files.HELDOUT]
        if is_current and are_other_rows and not scores.get("rows_were_trained"):
            evaluation = scores
    return ListedRun(str(folder), summary, digest, evaluation)


def _differing_settings(runs: list[ListedRun]) -> list[str]:
    """Return the settings with several values. One that an older run did not record is no difference."""
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in _INCIDENTAL.split())
    values = {name: {json.dumps(_plain(run.settings[name])) for run in runs if name in run.settings} for name in names}
    return [name for name in names if len(values[name]) > 1]


def _plain(value: Any) -> Any:
    """Return a setting in one spelling: 3.0 is 3, and a switch that was left out is off."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return None if value is False else value


def _as_a_cell(value: Any) -> str:
    if isinstance(value, list):
        text = ",".join(map(str, value))
    elif isinstance(value, float):
        text = f"{value:g}"
    else:
        text = "-" if value is None else str(value)
    if len(text) <= _LONGEST_CELL:
        return text
    half = _LONGEST_CELL // 2 - 2
    return f"{text[:half]}...{text[-half:]}"


def _as_a_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
