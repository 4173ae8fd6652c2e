"""What `make_pairs.py` does: list the requests, ask those that have no reply yet, check the replies and write rows."""

import functools
import hashlib
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ascend_recipes.answers.generation import kept_answers
from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.generation.endpoint import connect
from ascend_recipes.answers.generation.journal import Journal
from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, count, printable, say
from ascend_recipes.runs.results.output_file import OutputFile

from _pairing import teacher, writing
from _pairing.from_documents import FromDocuments
from _pairing.from_questions import FromQuestions
from _pairing.teacher import Ask

CUT_OFF = "the reply was cut off"
CUT_OFF_IN_REASONING = "the reply was cut off while the teacher was still reasoning"
_LISTED = 20  # of the places that gave nothing

Job = FromDocuments | FromQuestions


@dataclass
class Tally:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    gave_nothing: list[str] = field(default_factory=list)  # the places that gave no row, each with its commonest reason


def make(options: Namespace) -> None:
    job: Job = FromQuestions(options) if options.questions else FromDocuments(options)
    out = OutputFile(options.output, writing.WRITERS, job.paths, options.overwrite)
    with kept_answers.scratch_beside(out.path) as scratch:
        listing = scratch / "items.jsonl"  # since a PDF is slow to read again, and the files may change meanwhile
        total = _list_items(job, listing, options.limit)
        say(f"This takes {count(total, 'request')} to {teacher.where(options)}: one for each {job.unit}.")
        endpoint = connect(options, with_confidence=False)
        model = teacher.ServedTeacher(endpoint) if endpoint else teacher.Local(options)
        replies = Journal(kept_answers.path_for(scratch, model.identity()), total, job.max_new_tokens)
        _take_over_version_1(replies, job, listing, model.name)
        answer = functools.partial(model.answer, max_new_tokens=job.max_new_tokens)
        kept_answers.answer_the_rest(replies, _asks(job, listing), answer, job.unit)

        result, draft = Tally(), scratch / "draft"
        writing.WRITERS[out.suffix](draft, job.columns, _checked_rows(job, listing, replies, result))
        _say_yield(result, job, total)
        written = out.deliver(draft) if result.kept else None
        kept_answers.release(replies, out.path, bool(endpoint), job.unit)
    if not written:
        raise UserError(f"No pair passed, so nothing was written. {_remedy(result)}, with --limit 5 at first.")
    say(f"\nWrote {written}. Its rows are model-written, by {model.name}: have a person read them before you train.")
    out.require_delivered_as_asked(written)
    say(f"To see what will be trained: {tool('preview', quoted(written))}")


def _list_items(job: Job, listing: Path, limit: int | None) -> int:
    """Write the passages or questions that are to be asked to `listing`, and return their number."""
    everything = listing.with_name("all.jsonl")
    if isinstance(job, FromQuestions):
        total = _write_items(islice(job.items(), limit), listing)
    elif total := _write_items(job.items(), everything):
        total = _write_items(job.choose(lambda: _items(everything), limit), listing)
    if not total:
        raise UserError(f"The files hold no {job.unit} to ask about. Check that they are the right ones.")
    return total


def _write_items(items: Iterable[dict[str, Any]], listing: Path) -> int:
    total = 0
    with listing.open("w", encoding="ascii") as out:
        for item in items:
            out.write(json.dumps(item) + "\n")
            total += 1
    return total


def _asks(job: Job, listing: Path) -> Iterator[Ask]:
    return (replace(job.ask(item), number=number) for number, item in enumerate(_items(listing)))


def _take_over_version_1(replies: Journal, job: Job, listing: Path, teachers_name: str) -> None:
    """Use the replies that were kept in format 1, whose file is named after all that was to be asked."""
    scratch = replies.path.parent
    if list(scratch.glob("*.answers")) == [replies.path]:
        return
    digest = hashlib.sha256()
    for ask in _asks(job, listing):
        digest.update(json.dumps({name: value for name, value in vars(ask).items() if name != "number"}).encode())
    conditions = {"requests": digest.hexdigest(), "teacher": teachers_name, "max_new_tokens": job.max_new_tokens}
    if (path := kept_answers.path_for(scratch, conditions, version=1)).exists():
        replies.take_over_version_1(path, _asks(job, listing))


def _items(listing: Path) -> Iterator[dict[str, Any]]:
    with listing.open(encoding="ascii") as lines:
        yield from map(json.loads, lines)


def _checked_rows(job: Job, listing: Path, replies: Journal, result: Tally) -> Iterator[dict[str, Any]]:
    """Yield the rows that pass, in the order of the input, and count all in `result`."""
    for item, reply in zip(_items(listing), replies, strict=True):
        outcomes = list(job.rows(item, reply)) if reply.stopped else [_why_not_whole(reply)]
        rows = [one for one in outcomes if isinstance(one, dict)]
        reasons = Counter(one for one in outcomes if isinstance(one, str))
        result.kept += len(rows)
        result.dropped += reasons
        if not rows:
            result.gave_nothing.append(f"{job.source(item)}: {reasons.most_common(1)[0][0]}")
        yield from rows


def _why_not_whole(reply: Answer) -> str:
    if reply.problem:
        return reply.problem
    return CUT_OFF_IN_REASONING if reply.reasoning and not reply.text else CUT_OFF


def _remedy(result: Tally) -> str:
    """Return what to try when no pair has passed."""
    if CUT_OFF_IN_REASONING in result.dropped:
        return "Raise --max_new_tokens to leave room for the reasoning, or try a teacher that does not reason"
    return "Raise --max_new_tokens" if CUT_OFF in result.dropped else "Try a larger teacher"


def _say_yield(result: Tally, job: Job, total: int) -> None:
    say(f"\nKept {count(result.kept, 'pair')} from {count(total, job.unit)}, and dropped {result.dropped.total():,}.")
    for reason, times in result.dropped.most_common(10):
        say(printable(f"  {times:,}: {reason}"))
    if result.dropped.keys() & {CUT_OFF, CUT_OFF_IN_REASONING}:
        say(f"A reply that is cut off loses all its pairs. Raise --max_new_tokens, which is {job.max_new_tokens:,}.")
    if result.gave_nothing:
        say(f"{count(len(result.gave_nothing), job.unit)} gave nothing:")
        say(printable("\n".join(f"  {place}" for place in result.gave_nothing[:_LISTED])))
    if len(result.gave_nothing) > _LISTED:
        say(f"  and {len(result.gave_nothing) - _LISTED:,} more")
