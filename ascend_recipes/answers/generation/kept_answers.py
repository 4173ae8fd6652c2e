"""Asking a model for many answers, which are kept beside the output until that is written."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from ascend_recipes.answers.generation import journal
from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.generation.journal import Journal, Numbered
from ascend_recipes.base import known_errors
from ascend_recipes.base.console import UserError, count, first_line, say
from ascend_recipes.base.progress_bar import ProgressBar

_Request = TypeVar("_Request", bound=Numbered)
_LOCK = "lock"


@contextlib.contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """Yield a hidden folder that is private and locked. Afterwards it stays only for the answers that it holds."""
    scratch = out.with_name(f".{out.name}.unfinished")
    try:
        scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(scratch / _LOCK, timeout=0):
            try:
                yield scratch
            except BaseException:
                if _files_of_answers(scratch):
                    say(
                        f"The answers so far are kept in {scratch}. The same command goes on from there. If you "
                        "choose another disk for --output, move that folder beside it."
                    )
                raise
            finally:
                _remove_all_but_answers(scratch)
    except Timeout:
        raise UserError(f"Another command is writing {out}. Wait for it, or give another --output.") from None
    except OSError as error:
        if advice := known_errors.out_of_room(error):
            raise UserError(f"{out} can't be written. {advice}") from None
        if not (error.filename and Path(error.filename).is_relative_to(out.parent)):
            raise
        raise UserError(f"{out} can't be written ({first_line(error)}). Give another --output.") from None


def _files_of_answers(scratch: Path) -> list[Path]:
    return [path for path in scratch.glob("*.answers") if path.stat().st_size]


def _remove_all_but_answers(scratch: Path) -> None:
    """Remove drafts and copies of the input, which may be what filled the disk."""
    if not (answers := _files_of_answers(scratch)):
        shutil.rmtree(scratch, ignore_errors=True)
        return
    for path in set(scratch.iterdir()) - {*answers, scratch / _LOCK}:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def path_for(scratch: Path, conditions: dict[str, Any], version: int = journal.FORMAT_VERSION) -> Path:
    """Return the file for the answers that depend on these conditions, beside their requests."""
    return scratch / f"{journal.name_for(conditions, version)}.answers"


def answer_the_rest(
    kept: Journal,
    requests: Iterable[_Request],
    answer: Callable[[Iterable[_Request]], Iterator[tuple[int, Answer]]],
    unit: str = "row",
) -> None:
    """Have `answer` answer the requests that no earlier command has. If there are none, it is not called."""
    if kept.from_earlier:
        say(f"An earlier command has kept {count(kept.from_earlier, 'answer')}. What they answer is not asked again.")
    elif set(_files_of_answers(kept.path.parent)) - {kept.path}:
        say("An unfinished command had another model, server or flags, so its answers are not used.")
    missing = kept.missing(requests)
    if (first := next(missing, None)) is None:
        return
    with ProgressBar(desc="Answering", total=kept.requests, initial=kept.answered, unit=unit) as progress:
        for number, arrived in answer(chain([first], missing)):
            kept.keep(number, arrived)
            progress.update(kept.answered - progress.n)
        progress.update(kept.answered - progress.n)
    if kept.has_only_failures:
        kept.path.unlink()
    kept.require_an_answer(unit)


def release(kept: Journal, out: Path, is_served: bool, unit: str = "row") -> None:
    """Delete the answers that went into the result. Where a server has left some rows without a whole one, all stay."""
    scratch = kept.path.parent
    if is_served and (kept.failed or kept.cut):
        higher = ", with a higher --max_new_tokens for what was cut off" if kept.cut else ""
        moving = f"move {out} to another folder and " if out.exists() else ""
        say(
            f"The server gave no whole answer for {count(kept.failed + kept.cut, unit)}. To ask again for just what is "
            f"missing, {moving}repeat the command{higher}. The other answers stay in {scratch} for that; delete that "
            "folder if you won't."
        )
        return
    kept.forget_the_used()
    if _files_of_answers(scratch):
        say(f"The answers of an unfinished command stay in {scratch}. Delete that folder if you won't go on with it.")
