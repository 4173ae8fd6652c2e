"""What `predict.py` does: read the rows, answer those that have no answer yet, and write them all back."""

import sys
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from common.base.console import UserError, count, say
from common.base.ranks import Ranks
from common.fetching import model_files
from common.folder import log_lines, run_folder
from common.generation import journal
from common.generation.answers import Answer, Answerer
from common.generation.endpoint import Endpoint
from common.generation.journal import Journal
from common.generation.local import Batching
from common.readers import sources

from _predicting import output
from _predicting.questions import Questions
from _shared import cards, finished_run, kept_answers
from _shared.finished_run import Run, say_how_to_ship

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
    kept_answers.check_output(out, output.WRITERS, paths, options.overwrite)
    endpoint = Endpoint(options.endpoint, options.endpoint_model, options.batch_size) if options.endpoint else None
    positions = sys.maxsize if endpoint else cards.positions_of(run)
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

    with kept_answers.scratch_beside(out) as scratch:
        kept = kept_answers.open_journal(scratch / f"{journal.name_for(conditions)}.answers", questions.count)
        if len(kept) < questions.count:
            answerer = endpoint or cards.answerer(run, options, Batching(options.batch_size))
            _answer_the_rest(answerer, questions, kept, max_new_tokens)
        table, draft = output.Table(questions.columns, kept), scratch / "draft"
        output.WRITERS[out.suffix.lower()](draft, table, table.lines(questions.rows(), kept))
        run_folder.flush(draft)
        draft.replace(out)
    _say_result(out, questions.count, table)
    say_how_to_ship(run, options.run)


def _enough_tokens(run: Run) -> int:
    if limit := run.settings.get("max_new_tokens"):  # it wrote its own answers as it trained
        return limit
    if not (longest := run.training_rows_fact("longest_answer", 0)):
        return _WITHOUT_A_HINT
    return longest + 8 if run.chat_settings.answers_with_a_label else max(64, int(1.5 * longest))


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
    say("Give the rows with the lowest confidence to a person. For labels, report.html suggests a threshold.")
