"""What `make_pairs.py` does: list the requests, ask those that have no reply yet, check the replies and write rows."""

import hashlib
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.base.commands import quoted, tool
from common.base.console import UserError, count, printable, say
from common.folder import log_lines, run_folder
from common.generation import journal
from common.generation.journal import Journal

from _pairing import teacher, writing
from _pairing.from_documents import FromDocuments
from _pairing.from_questions import FromQuestions
from _shared import kept_answers

CUT_OFF = "the reply was cut off"
_LISTED = 20  # of the places that gave nothing

Job = FromDocuments | FromQuestions


@dataclass
class Tally:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    gave_nothing: list[str] = field(default_factory=list)  # the places that gave no row, each with its commonest reason


def make(options: Namespace) -> None:
    log_lines.replace_bars()
    job: Job = FromQuestions(options) if options.questions else FromDocuments(options)
    out = options.output.expanduser()
    kept_answers.check_output(out, writing.WRITERS, job.paths, options.overwrite)
    with kept_answers.scratch_beside(out) as scratch:
        listing = scratch / "items.jsonl"  # since a PDF is slow to read again
        total, digest = _list_items(job, listing, options.limit)
        say(f"This takes {count(total, 'request')} to {teacher.where(options)}: one for each {job.unit}.")
        model = teacher.Served(options) if options.endpoint else teacher.Local(options)
        conditions = {"requests": digest, "teacher": model.name, "max_new_tokens": job.max_new_tokens}
        replies = kept_answers.open_journal(scratch / f"{journal.name_for(conditions)}.answers", total, job.unit)
        if len(replies) < total:
            asks = ((number, job.ask(item)) for number, item in enumerate(_items(listing)) if number not in replies)
            with tqdm(desc="Asking", total=total, initial=len(replies), unit=job.unit) as progress:
                for reply in model.answer(asks, job.max_new_tokens):
                    replies.keep([reply])
                    progress.update()
        result, draft = Tally(), scratch / "draft"
        writing.WRITERS[out.suffix.lower()](draft, job.columns, _checked_rows(job, listing, replies, result))
        _say_yield(result, job, total)
        if result.kept:
            run_folder.flush(draft)
            draft.replace(out)
    if not result.kept:
        remedy = "Raise --max_new_tokens" if CUT_OFF in result.dropped else "Try a larger teacher"
        raise UserError(f"No pair passed, so nothing was written. {remedy}, with --limit 5 at first.")
    say(f"\nWrote {out}. Its rows are model-written, by {model.name}: have a person read them before you train.")
    say(f"To see what will be trained: {tool('preview', quoted(out))}")


def _list_items(job: Job, listing: Path, limit: int | None) -> tuple[int, str]:
    """Write the passages or questions to `listing`. Return their number, and a hash of all that will be asked."""
    total, digest = 0, hashlib.sha256()
    with listing.open("w", encoding="ascii") as out:
        for item in islice(job.items(), limit):
            out.write(json.dumps(item) + "\n")
            digest.update(json.dumps(asdict(job.ask(item))).encode())
            total += 1
    if not total:
        raise UserError(f"The files hold no {job.unit} to ask about. Check that they are the right ones.")
    return total, digest.hexdigest()


def _items(listing: Path) -> Iterator[dict[str, Any]]:
    with listing.open(encoding="ascii") as lines:
        yield from map(json.loads, lines)


def _checked_rows(job: Job, listing: Path, replies: Journal, result: Tally) -> Iterator[dict[str, Any]]:
    """Yield the rows that pass, in the order of the input, and count all in `result`."""
    for item, reply in zip(_items(listing), replies, strict=True):
        outcomes = list(job.rows(item, reply)) if reply.stopped else [reply.problem or CUT_OFF]
        rows = [one for one in outcomes if isinstance(one, dict)]
        reasons = Counter(one for one in outcomes if isinstance(one, str))
        result.kept += len(rows)
        result.dropped += reasons
        if not rows:
            result.gave_nothing.append(f"{job.source(item)}: {reasons.most_common(1)[0][0]}")
        yield from rows


def _say_yield(result: Tally, job: Job, total: int) -> None:
    say(f"\nKept {count(result.kept, 'pair')} from {count(total, job.unit)}, and dropped {result.dropped.total():,}.")
    for reason, times in result.dropped.most_common(10):
        say(printable(f"  {times:,}: {reason}"))
    if CUT_OFF in result.dropped:
        say(f"A reply that is cut off loses all its pairs. Raise --max_new_tokens, which is {job.max_new_tokens:,}.")
    if result.gave_nothing:
        say(f"{count(len(result.gave_nothing), job.unit)} gave nothing:")
        say(printable("\n".join(f"  {place}" for place in result.gave_nothing[:_LISTED])))
    if len(result.gave_nothing) > _LISTED:
        say(f"  and {len(result.gave_nothing) - _LISTED:,} more")
