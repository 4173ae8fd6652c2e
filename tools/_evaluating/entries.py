"""The models' answers side by side, each with the row that it came from, and `rows.csv`."""

import csv
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.metrics import is_right
from ascend_recipes.answers.judging.scores import Scores
from ascend_recipes.base import private
from ascend_recipes.base.score_names import OF_PREFERENCES, OF_THE_LOSS, TITLES
from ascend_recipes.data.files.writing import cells
from ascend_recipes.data.pictures.store import Stored

from _evaluating.summary import Summary


@dataclass
class ReportEntry:
    """One question or one plain text. Each dict is by model."""

    origin: dict[str, Any]  # as `reading.Entry.origin` gives it
    question: str
    losses: dict[str, float]
    earlier: list[tuple[str, str]] = field(default_factory=list)  # the role and text of each message before it
    answers: dict[str, Answer] = field(default_factory=dict)  # the expected one too
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    judged: str = ""  # the judge's outcome for the tuned model
    pictures: list[Stored] = field(default_factory=list)  # of the question and of the messages before it

    def is_right(self, model: str = "after") -> bool | None:
        return is_right(self.metrics.get(model, {}))

    def gain(self, first: str, second: str, names: list[str]) -> float:
        """Return how much these metrics rose in total from one model to the other. Each counts from 0 to 1."""
        old, new = (self.metrics.get(model, {}) for model in (first, second))
        both = [name for name in names if name in old and name in new]
        return sum((new[name] - old[name]) / (100 if name == "chrf" else 1) for name in both)


def collect(
    eval_set: EvalSet, scores: dict[str, Scores], origins: list[dict[str, Any]], outcomes: list[str]
) -> list[ReportEntry]:
    """Return an entry for each answer and each plain text, in the order of the data. `outcomes` are the judge's."""

    def losses(row: int) -> dict[str, float]:
        sums = {name: one.results.losses for name, one in scores.items()}
        return {name: of_rows[row] / eval_set.tokens[row] for name, of_rows in sums.items() if of_rows}

    found = [(row, ReportEntry(origins[row], text, losses(row))) for row, text in eval_set.texts.items()]
    for number, question in enumerate(eval_set.questions):
        turns = question.turns_as_text()
        row, answers = question.row, {"expected": question.expected}
        metrics = {name: dict(one.metrics[number]) for name, one in scores.items()}
        if row in eval_set.rejected:
            answers["rejected"] = eval_set.rejected[row]
            for name, one in scores.items():
                metrics[name] |= {OF_PREFERENCES: float(one.ranking.wins[row])} if one.ranking else {}
        answers |= {name: one.results.answers[number] for name, one in scores.items()}
        judged = outcomes[number] if outcomes else ""
        entry = ReportEntry(origins[row], turns[-1][1], losses(row), turns[:-1], answers, metrics, judged)
        found.append((row, replace(entry, pictures=question.pictures)))
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def write_table(path: Path, summary: Summary, entries: list[ReportEntry]) -> None:
    """Write `rows.csv`, with a line for every entry."""
    models, after = summary.models, summary.figures["after"]
    has_pairs = any("rejected" in entry.answers for entry in entries)
    of_no_single_row = [*OF_THE_LOSS, "macro_f1"] + ([] if has_pairs else [OF_PREFERENCES])
    metrics = [name for name in TITLES if name not in of_no_single_row and after[name] is not None]
    given = ["expected", "rejected"] if has_pairs else ["expected"]
    first = ["line", "question", *given, *models, "right", "confidence", "file", "sheet"]
    last = ["judge"] if summary.figures["judge"] else []
    last += [f"loss_{model}" for model in models if model != "endpoint"]
    last += [f"{name}_{model}" for name in metrics for model in models]
    others: dict[str, str] = {}  # the source's own columns, and what they are called here
    for name in dict.fromkeys(name for entry in entries for name in entry.origin["columns"]):
        others[name] = cells.free_name(cells.for_excel(name), [*first, *last, *others.values()])
    # Without a BOM, Excel guesses a local code page.
    with private.open_for_writing(path, encoding="utf-8-sig", newline="") as out:
        table = csv.DictWriter(out, [*first, *others.values(), *last])
        table.writeheader()
        table.writerows(_line(entry, others) for entry in entries)


def _line(entry: ReportEntry, others: dict[str, str]) -> dict[str, Any]:
    origin, after = entry.origin, entry.answers.get("after")
    texts = {"question": entry.question, **entry.answers, "file": origin["file"], "sheet": origin["sheet"]}
    texts |= {others[name]: text for name, text in origin["columns"].items()}
    line = {"line": origin["line"]} | {name: cells.for_excel(str(text)) for name, text in texts.items()}
    line["right"] = {True: 1, False: 0, None: ""}[entry.is_right()]
    line["confidence"] = f"{after.confidence:.4g}" if after and after.confidence is not None else ""
    if entry.judged:
        line["judge"] = entry.judged
    line |= {f"loss_{model}": round(loss, 5) for model, loss in entry.losses.items()}
    for model, given in entry.metrics.items():
        line |= {f"{name}_{model}": f"{value:.4g}" for name, value in given.items()}
    return line
