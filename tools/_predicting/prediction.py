"""What `predict.py` does: read the rows, answer those that have no answer yet, and write them all back."""

import contextlib
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm
from transformers import AutoConfig

from common.base.console import UserError, count, first_line, say
from common.base.ranks import Ranks
from common.fetching import model_files, yarn
from common.folder import log_lines, run_folder
from common.generation import journal
from common.generation.answers import Answer, Answerer
from common.generation.endpoint import Endpoint
from common.generation.journal import Journal
from common.generation.local import Batching
from common.readers import sources

from _predicting import cards, output
from _predicting.questions import Questions
from _shared import finished_run
from _shared.finished_run import Run

_WITHOUT_A_HINT = 1024  # tokens of an answer, where the run does not tell how long its own were


def predict(options: Namespace) -> None:
    """Answer every row of the files, and write them to --output."""
    if Ranks.current().rank:  # under a launcher, the first process starts one for each card
        return
    log_lines.replace_bars()
    run, out = finished_run.open_result(options.run, options, or_any_model=True), options.output.expanduser()
    if sources.prepared_folder(options.data):
        raise UserError("A prepared folder holds tokens, and not the rows' columns. Give the files themselves.")
    paths = sources.find(options.data, heldout=True, hub=options.hub)
    _check_output(out, paths, options.overwrite)
    endpoint = Endpoint(options.endpoint, options.endpoint_model, options.batch_size) if options.endpoint else None
    positions = sys.maxsize if endpoint else _positions(run)
    questions = Questions(paths, run.read_options(options), run, positions)
    if out.suffix.lower() == ".xlsx" and questions.count > output.ROWS_IN_A_SHEET:
        raise UserError(f"A sheet can't hold {questions.count:,} rows. Give --output a .csv or .jsonl file.")
    max_new_tokens = options.max_new_tokens or _enough_tokens(run)
    conditions = {
        "questions": questions.fingerprint(),
        "weights": model_files.sample_of_weights(run.weights, "*model*.safetensors"),
        "server": endpoint and [endpoint.url, endpoint.model],
        "max_new_tokens": max_new_tokens,
        **{name: getattr(options, name) for name in ("quantize", "dtype", "model")},
    }

    with _scratch_beside(out) as scratch:
        kept = _open_journal(scratch / f"{journal.name_for(conditions)}.answers", questions.count)
        if len(kept) < questions.count:
            _answer_the_rest(endpoint or _local(run, options, positions), questions, kept, max_new_tokens)
        table, draft = output.Table(questions.columns, kept), scratch / "draft"
        output.WRITERS[out.suffix.lower()](draft, table, table.lines(questions.rows(), kept))
        run_folder.flush(draft)
        draft.replace(out)
    _say_result(out, questions.count, table)


def _check_output(out: Path, inputs: list[Path], may_replace: bool) -> None:
    if out.suffix.lower() not in output.WRITERS or out.is_dir():
        raise UserError(f"--output {out} must be a file whose name ends in {', '.join(output.WRITERS)}.")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise UserError(f"--output {out} is an input, which is never written over. Give another name.")
    if os.path.lexists(out) and not may_replace:
        raise UserError(f"{out} exists, and may hold someone's corrections. Give another name, or --overwrite.")


def _positions(run: Run) -> int:
    """Return the most tokens that the model reads. Only its config is fetched for that."""
    folder = str(run.base_folder(weights=False) if run.is_adapter else run.weights)
    with model_files.loading(folder):
        config = yarn.stretch(AutoConfig.from_pretrained(folder, trust_remote_code=False), run.yarn_factor)
    return getattr(config.get_text_config(), "max_position_embeddings", sys.maxsize)


def _enough_tokens(run: Run) -> int:
    if not (longest := run.training_rows_fact("longest_answer", 0)):
        return _WITHOUT_A_HINT
    answers_with_a_label = run.training_rows_fact("labels", {}) and not run.habits.has_reasoning
    return longest + 8 if answers_with_a_label else max(64, int(1.5 * longest))


def _local(run: Run, options: Namespace, positions: int) -> Answerer:
    batching = Batching(options.batch_size)
    if (wanted := cards.wanted()) == 1:
        return cards.load(run, options, batching)
    if run.is_adapter:
        run.base_folder()  # fetched once, and not by every card
    return cards.SeveralCards(wanted, run, options, batching, positions)


@contextlib.contextmanager
def _scratch_beside(out: Path) -> Iterator[Path]:
    """Yield a hidden folder for the answers so far, locked. It stays if the block fails with answers in it."""
    scratch = out.with_name(f".{out.name}.unfinished")
    try:
        with FileLock(scratch / "lock", timeout=0):
            try:
                yield scratch
            except BaseException:
                if any(path.stat().st_size for path in scratch.glob("*.answers")):
                    say("The answers so far are kept. The same command goes on from there.")
                else:
                    shutil.rmtree(scratch, ignore_errors=True)
                raise
            shutil.rmtree(scratch, ignore_errors=True)
    except Timeout:
        raise UserError(f"Another command is writing {out}. Wait for it, or give another --output.") from None
    except OSError as error:
        if not str(error.filename).startswith(str(out.parent)) or isinstance(error, BrokenPipeError):
            raise
        raise UserError(f"{out} can't be written ({first_line(error)}). Give another --output.") from None


def _open_journal(path: Path, rows: int) -> Journal:
    kept = Journal(path, rows)
    if len(kept):
        say(f"Going on from the {count(len(kept), 'row')} that an unfinished command has answered.")
    elif any(other.stat().st_size for other in path.parent.glob("*.answers")):
        say("An unfinished command had other rows, weights or flags, so its answers are not used.")
    return kept


def _answer_the_rest(answerer: Answerer, questions: Questions, kept: Journal, max_new_tokens: int) -> None:
    with tqdm(desc="Answering", total=questions.count, initial=len(kept), unit="row") as progress:

        def keep(number: int, answer: Answer) -> None:
            kept.keep([(number, answer)])
            progress.update()

        requests = questions.requests(kept.__contains__, lambda number, why: keep(number, Answer.none(why)))
        for number, answer in answerer.answer(requests, max_new_tokens):
            keep(number, answer)


def _say_result(out: Path, rows: int, table: output.Table) -> None:
    say(f"\nWrote {count(rows, 'row')} to {out}.")
    for name in (name for name, shown in table.added.items() if shown != name):
        say(f'The input has a column "{name}", so ours is called "{table.added[name]}".')
    if table.reasons:
        unanswered = count(table.reasons.total(), "row")
        say(f'{unanswered} with no whole answer; the column "{table.added["reason"]}" says why:')
        for reason, times in table.reasons.most_common(5):
            say(f"  {count(times, 'row')}: {reason}")
    if out.suffix.lower() == ".csv":
        say("Excel would drop the leading zeros of ids in a CSV file. For Excel, write .xlsx.")
    say("Give the rows with the lowest confidence to a person. The evaluation's page shows where to draw the line.")
