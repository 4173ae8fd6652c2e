"""What `sweep.py` does: train each rate for a part of the run, finish the two best, and deliver the better.

The runs lie in OUT.sweep, beside OUT, with `sweep.json`, which records what is settled, and ends up in OUT.
"""

import json
import math
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ascend_recipes import HOME
from ascend_recipes.base import score_names
from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, count, say, some
from ascend_recipes.runs.folder import run_folder

from _choosing.trial_run import COMPARED_AT, Standing, TooHighARate, TrialRun

FORMAT_VERSION = 1  # of sweep.json
_TIMES_THE_FIRST = (0.5, 2, 0.25)
_FINISHED = 2  # rates. An early score favours a high rate, so the second best gets its chance too
_FEW_ROWS = 50
_NO_WHOLE_RUN = ("--plan", "--trial", "--resume_from_checkpoint", "--save_only_model")


@dataclass
class Candidate:
    rate: float | None  # None until the recipe has chosen it
    early: Standing | None = None
    final: Standing | None = None
    has_diverged: bool = False


@dataclass
class SweepState:
    """The contents of `sweep.json`."""

    command: list[str]
    given_rates: list[float] | None
    candidates: list[Candidate] = field(default_factory=list)
    score: str = "loss"

    def cost(self, standing: Standing | None) -> tuple[float, float]:
        """Return what ranks a standing, the best first. Of equal scores, the lower loss wins."""
        if not standing or standing.get(self.score) is None:
            return math.inf, math.inf
        loss = standing.get("loss", 0.0)
        return (loss if self.score == "loss" else -standing[self.score]), loss


def sweep(recipe: str, out: Path, rates: list[float] | None, flags: list[str]) -> None:
    out = out.resolve()
    work, asked = out.with_name(f"{out.name}.sweep"), SweepState(["bash", str(_script_of(recipe)), *flags], rates)
    _check(asked, out, work)
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            state = _resumed(work, asked)
            try:
                if not (out / "summary.json").is_file():  # or only the tidying up was left
                    _train_all(state, work, out.name)
                    _deliver(state, work, out)
            finally:
                has_results = any(one.early for one in state.candidates) or any(work.glob("*/*/checkpoint-*"))
                if (out / "summary.json").is_file() or not has_results:
                    shutil.rmtree(work)
    except Timeout:
        raise UserError(f"Another sweep is working in {work}. Wait for it, or give another --output_dir.") from None
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"{work} can't be written: {error.strerror}. Give another --output_dir.") from None
    _say_result(state, out)


def _script_of(recipe: str) -> Path:
    given = Path(recipe).expanduser()
    for folder in (given.parent if given.name in ("run.sh", "train.py") else given, HOME / "recipes" / recipe):
        if (folder / "run.sh").is_file():
            return (folder / "run.sh").resolve()
    names = some(sorted(path.parent.name for path in HOME.glob("recipes/*/run.sh")), 20)
    raise UserError(f"{recipe} is no recipe. As the first word, give a folder with a run.sh, or one of: {names}.")


def _check(asked: SweepState, out: Path, work: Path) -> None:
    flags = {word.partition("=")[0] for word in asked.command}
    if refused := [flag for flag in _NO_WHOLE_RUN if flag in flags]:
        raise UserError(f"A sweep can't take {refused[0]}. Leave it out, or give it to the recipe itself.")
    if asked.given_rates and len(set(asked.given_rates)) < 2:
        raise UserError("--rates needs two or more different rates.")
    if asked.given_rates and "--learning_rate" in flags:
        raise UserError("Give --rates, or else --learning_rate as the middle of the sweep, but not both.")
    if os.environ.get("NNODES", "1") != "1":
        raise UserError("A sweep runs on one machine. Unset NNODES.")
    is_resumed = (work / "sweep.json").is_file()
    if out.exists() and (not out.is_dir() or any(out.iterdir())) and not (is_resumed and _is_swept(out)):
        raise UserError(f"{out} exists, and is no empty folder. Nothing is overwritten: give another --output_dir.")
    if out.is_mount() or out == Path.cwd():
        raise UserError(f"The best run can't be moved to {out} itself. Give a new folder inside it as --output_dir.")
    if work.exists() and not is_resumed and (not work.is_dir() or {path.name for path in work.iterdir()} - {"lock"}):
        raise UserError(f"A sweep would work in {work}, which holds other files. Give another --output_dir.")


def _is_swept(out: Path) -> bool:
    return (out / "summary.json").is_file() and (out / "sweep.json").is_file()


def _resumed(work: Path, asked: SweepState) -> SweepState:
    """Return the state of the sweep in `work`, which must be the one that is asked for, or else begin that."""
    path = work / "sweep.json"
    if not path.is_file():
        rates = list(dict.fromkeys(asked.given_rates or ()))
        asked.candidates = [Candidate(rate) for rate in rates] or [Candidate(None)]
        _save(asked, work)
        return asked
    saved = json.loads(path.read_bytes())
    if saved.pop("format_version") > FORMAT_VERSION:
        raise UserError(f"{work} was written by a newer Ascend Recipes. Upgrade to continue it.")
    state = SweepState(**saved | {"candidates": [Candidate(**fields) for fields in saved["candidates"]]})
    if (state.command, state.given_rates) != (asked.command, asked.given_rates):
        raise UserError(
            f"{work} holds an unfinished sweep of `{' '.join(map(quoted, state.command))}`. Repeat that one's "
            "command, delete that folder, or give another --output_dir."
        )
    say(f"Continuing the sweep in {work}.")
    return state


def _save(state: SweepState, work: Path) -> None:
    run_folder.write_last(work / "sweep.json", json.dumps({"format_version": FORMAT_VERSION, **asdict(state)}), [])


def _run_of(state: SweepState, number: int, work: Path, name: str) -> TrialRun:
    """Return a candidate's run. Its folder has OUT's name, since `serve.sh` calls the model by that."""
    is_the_recipes_own = not state.given_rates and number == 0
    rate = [] if is_the_recipes_own else ["--learning_rate", str(state.candidates[number].rate)]
    return TrialRun([*state.command, *rate], work / str(number) / name)


def _train_all(state: SweepState, work: Path, name: str) -> None:
    for number, candidate in enumerate(state.candidates):  # the first may add the others
        if not (candidate.early or candidate.has_diverged):
            rate = f"the rate {candidate.rate:g}" if candidate.rate else "the recipe's own rate"
            say(f"\nSweep: trying {rate}, for {COMPARED_AT:.0%} of the run.")
            _train_until_compared(state, candidate, _run_of(state, number, work, name))
            _save(state, work)
    sound = [number for number, candidate in enumerate(state.candidates) if candidate.early]
    finalists = sorted(sound, key=lambda number: state.cost(state.candidates[number].early))[:_FINISHED]
    for number in set(range(len(state.candidates))) - set(finalists):
        shutil.rmtree(work / str(number), ignore_errors=True)
    for number in finalists:
        candidate = state.candidates[number]
        if not (candidate.final or candidate.has_diverged):
            say(f"\nSweep: finishing the run at {candidate.rate:g}.")
            try:
                candidate.final = _run_of(state, number, work, name).finish()
            except TooHighARate:
                candidate.has_diverged = True
            _save(state, work)


def _train_until_compared(state: SweepState, candidate: Candidate, run: TrialRun) -> None:
    try:
        candidate.early = run.train_until_compared()
    except TooHighARate:
        if candidate.rate is None:
            raise UserError("The first rate is too high already. Give lower ones with --rates.") from None
        candidate.has_diverged = True
        return
    began_with = run.began_with()
    state.score = began_with["metric_for_best_model"]
    if candidate.rate is None:
        candidate.rate = first = began_with["learning_rate"]
        state.candidates += [Candidate(float(f"{times * first:.3g}")) for times in _TIMES_THE_FIRST]


def _best_of(state: SweepState) -> int:
    return min(range(len(state.candidates)), key=lambda number: state.cost(state.candidates[number].final))


def _deliver(state: SweepState, work: Path, out: Path) -> None:
    """Move the best run to `out`, with the sweep's figures."""
    best = _best_of(state)
    if not state.candidates[best].final:
        raise UserError(f"No rate gave a sound run. Delete {work}, and give lower ones with --rates.")
    folder = _run_of(state, best, work, out.name).folder
    summary = json.loads((folder / "summary.json").read_bytes())
    summary["settings"]["output_dir"] = str(out)
    _save(state, folder)
    run_folder.write_last(folder / "summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n", [])
    folder.replace(out)


def _say_result(state: SweepState, out: Path) -> None:
    title = f"Held-out {score_names.in_a_sentence(state.score)}"
    print(f"\n{'Rate':<10}{f'{title} at {COMPARED_AT:.0%}':<36}At the end")
    for candidate in sorted(state.candidates, key=lambda one: one.rate or 0):
        missing = "diverged" if candidate.has_diverged else "dropped"
        early, final = (_shown(state.score, one) or missing for one in (candidate.early, candidate.final))
        print(f"{candidate.rate:<10g}{early:<36}{final}", flush=True)
    best, rates = state.candidates[_best_of(state)].rate, [one.rate or 0 for one in state.candidates]
    say(f"\nThe best rate is {best:g}, and its run is in {out}.")
    if best in (min(rates), max(rates)):
        say(f"It is the {'lowest' if best == min(rates) else 'highest'} that was tried. --rates tries others.")
    if (rows := len((out / "heldout.jsonl").read_bytes().splitlines())) < _FEW_ROWS:
        say(f"With only {count(rows, 'row')} held out, the order may be chance. --eval_fraction holds out more.")
    if json.loads((out / "summary.json").read_bytes()).get("undertrained"):
        say("It is undertrained. To go on, give the recipe the same flags and --output_dir, and more epochs or steps.")
    say(f"To see whether it helped: {tool('evaluate', quoted(out))}")


def _shown(score: str, standing: dict[str, Any] | None) -> str:
    if not standing:
        return ""
    loss = f" (loss {standing['loss']:.3f})" if score != "loss" and "loss" in standing else ""
    return score_names.shown(score, standing.get(score)) + loss
