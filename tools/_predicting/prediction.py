"""What `predict.py` does: read the rows, answer those that have no answer yet, and write them all back."""

import functools
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ascend_recipes.answers.generation import kept_answers
from ascend_recipes.answers.generation.answers import Answer, Answerer, Request
from ascend_recipes.answers.generation.endpoint import Endpoint, connect
from ascend_recipes.answers.generation.journal import Journal
from ascend_recipes.answers.generation.local import Batching
from ascend_recipes.answers.holding.held_model import AnswerTokens
from ascend_recipes.answers.holding.held_server import HeldServer
from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, count, say, some
from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.data.files import sources
from ascend_recipes.data.pictures import listing
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.models import cards, run_models
from ascend_recipes.runs.results import opening
from ascend_recipes.runs.results.finished_run import FinishedRun
from ascend_recipes.runs.results.output_file import OutputFile
from ascend_recipes.runs.serving import limits
from common.tokenization.encoder import Tokenization

from _predicting import output
from _predicting.input_copy import InputCopy
from _predicting.questions import AskedRows
from _predicting.table import OutputTable

_WITHOUT_A_HINT = 1024  # tokens of an answer, where the run does not tell how long its own were


def predict(options: Namespace) -> None:
    """Answer every row of the files, and write them to --output."""
    if Ranks.current().rank:  # under a launcher, the first process starts one for each card
        return
    run = opening.open_result(options.run, options, or_any_model=True)
    if sources.prepared_folder(options.data):
        raise UserError("A prepared folder holds tokens, and not the rows' columns. Give the files themselves.")
    if options.prompt and not run.picture_format:
        raise UserError(f"--prompt is the question about a picture, and {run.name} takes none. Leave it out.")
    pictures = listing.find(options.data) if run.picture_format else []
    paths = pictures or sources.find(options.data, heldout=True, hub=options.hub)
    out = OutputFile(options.output or _output_beside(options.data[0]), output.WRITERS, paths, options.overwrite)
    endpoint = connect(options, reasoning=run_models.reasoning_of(run) if run.starts_by_reasoning else None)
    positions = sys.maxsize if endpoint else cards.positions_of(run)
    max_new_tokens = options.max_new_tokens or max(_enough_tokens(run), _room_to_reason(run, positions))
    answer_set = AnswerSet() if options.free_answers else run.answer_set
    if sentence := answer_set.sentence():
        say(sentence)

    def answer(requests: Iterable[Request]) -> Iterator[tuple[int, Answer]]:
        return _answerer(run, options, endpoint, answer_set).answer(requests, max_new_tokens)

    # The copy of the input has no name on the disk, so not even a kill leaves it behind.
    with kept_answers.scratch_beside(out.path) as scratch, tempfile.TemporaryFile(dir=scratch) as store:
        reading = _read_options(run, options, pictures)
        if pictures:
            paths = [listing.write(scratch, pictures, run.training_rows_fact("most_pictures", 1) <= 1)]
        questions = AskedRows(InputCopy(paths, store), reading, run, positions, scratch)
        output.require_room(questions, out.suffix)
        conditions = _conditions(run, options, endpoint)
        held_to = {"held_to": answer_set.name} if answer_set else {}
        kept = Journal(kept_answers.path_for(scratch, conditions | held_to), questions.count, max_new_tokens)
        if endpoint or not answer_set.labels:  # a label that is scored here gets another kind of confidence
            _take_over_version_1(kept, conditions, questions, max_new_tokens, answer_set)
        requests = questions.requests(lambda number, why: kept.keep(number, Answer.none(why)))
        kept_answers.answer_the_rest(kept, requests, answer)
        table, draft = OutputTable(questions, kept), scratch / "draft"
        output.WRITERS[out.suffix](draft, table)
        written = out.deliver(draft)
        _say_result(written, questions.count, table)
        kept_answers.release(kept, out.path, is_served=bool(endpoint))
    out.require_delivered_as_asked(written)
    _say_how_to_ship(run, options.run)


def _read_options(run: FinishedRun, options: Namespace, pictures: list[Path]) -> ReadOptions:
    """Return how to read the rows. `pictures` are those that were given in place of rows."""
    reading = run.read_options(options)
    reading = replace(reading, picture_question=options.prompt or reading.picture_question)
    if not pictures:
        return reading
    if reading.picture_question is None:
        raise UserError(f'{run.name} has no question of its own for a picture. Give one: --prompt "What is the total?"')
    return replace(reading, columns=None, image_dir=list({str(picture.parent) for picture in pictures}))


def _answerer(run: FinishedRun, options: Namespace, endpoint: Endpoint | None, answer_set: AnswerSet) -> Answerer:
    if endpoint:
        return HeldServer(endpoint, answer_set) if answer_set else endpoint
    held_to = functools.partial(AnswerTokens, answer_set, Tokenization(run.tokenizer()), run.closes_reasoning)
    return cards.answerer(run, options, Batching(options.batch_size), held_to if answer_set else None)


def _output_beside(data: str) -> Path:
    """Return the default output: beside the first file or folder, or here if that is a pattern or a hub's id."""
    path = Path(data).expanduser()
    if path.is_dir():
        return Path(f"{path.resolve()}-answered.xlsx")
    return path.with_name(f"{path.stem}-answered.xlsx") if path.exists() else Path("answered.xlsx")


def _conditions(run: FinishedRun, options: Namespace, endpoint: Endpoint | None) -> dict[str, Any]:
    """Return what the answers depend on, beside their requests."""
    return {
        "weights": model_files.sample_of_weights(run.weights, "*model*.safetensors"),
        "server": endpoint and endpoint.identity(),
        **{name: getattr(options, name) for name in ("quantize", "dtype", "model")},
    }


def _take_over_version_1(
    kept: Journal, conditions: dict[str, Any], questions: AskedRows, max_new_tokens: int, answer_set: AnswerSet
) -> None:
    """Use the answers that were kept in format 1, whose file is also named after the input."""
    server = conditions["server"]
    if server and server["body"]:
        return
    more = {"questions": questions.fingerprint(), "max_new_tokens": max_new_tokens}
    more["server"] = server and [server["url"], server["model"]]
    if (path := kept_answers.path_for(kept.path.parent, conditions | more, version=1)).exists():
        kept.take_over_version_1(path, questions.requests(lambda number, why: None), answer_set.allows)


def _enough_tokens(run: FinishedRun) -> int:
    if limit := run.settings.get("max_new_tokens"):  # it wrote its own answers as it trained
        return limit
    if not (longest := run.training_rows_fact("longest_answer", 0)):
        return _WITHOUT_A_HINT
    return longest + 8 if run.chat_settings.answers_with_a_label else max(64, int(1.5 * longest))


def _room_to_reason(run: FinishedRun, positions: int) -> int:
    return run.chat_settings.room_to_reason(positions) if run.starts_by_reasoning else 0


def _say_result(out: Path, rows: int, table: OutputTable) -> None:
    say(f"\nWrote {count(rows, 'row')} to {out}.")
    if changed := table.questions.copy.changed():
        say(f"{some(changed)} changed while this command ran. The output has the rows as they were at the start.")
    for name in (name for name, shown in table.added.items() if shown != name):
        say(f'The input has a column "{name}", so ours is called "{table.added[name]}".')
    if table.reasons:
        unanswered = count(table.reasons.total(), "row")
        say(f'{unanswered} with no whole answer; the column "{table.added["reason"]}" says why:')
        for reason, times in table.reasons.most_common(5):
            say(f"  {count(times, 'row')}: {reason}")
    for note in table.notes:
        say(note)
    if table.has_confidences:
        say("Give the rows with the lowest confidence to a person. For labels, report.html suggests a threshold.")


def _say_how_to_ship(run: FinishedRun, name: str) -> None:
    """Name the commands that put a run to use. `name` is the run as the user typed it."""
    has_its_own_script = not run.is_adapter and run.weights == run.folder and (run.folder / "serve.sh").is_file()
    if not (run.is_merged or has_its_own_script):
        say(f"To serve it with vLLM: {tool('merge', quoted(name), 'my-model')}")
    elif has_its_own_script:  # a maker's own model has none
        say(f"To serve it with vLLM: `bash {quoted(Path(name, 'serve.sh'))}`")
    described_in = model_files.on_this_machine(run.base) if run.is_adapter else run.weights
    if described_in and model_files.read_json(described_in / "config.json").get("model_type") in limits.GGUF_FAMILIES:
        say(f"To run it in Ollama: {tool('export_gguf', quoted(name), 'my-gguf')}")
