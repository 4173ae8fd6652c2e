"""What `evaluate.py` does: choose the rows, have each model answer them, and write the verdict."""

import contextlib
import dataclasses
import functools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ascend_recipes.answers.generation import answer_cache, journal
from ascend_recipes.answers.generation.endpoint import Endpoint, connect
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.scores import Results, Scores
from ascend_recipes.base import private
from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, say
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.data.samples import lengths
from ascend_recipes.models import run_models
from ascend_recipes.runs.results import finished_run, opening, result_folder

from _evaluating import (
    before,
    entries,
    judge,
    reasoning,
    report_page,
    rows,
    run_rewards,
    summary,
    wording,
)
from _evaluating.answering import Answering, is_asked_to_reason, results_from
from _evaluating.prompting import TaskPrompt


def evaluate(options: Namespace) -> None:
    """Score the model before and after tuning, and the endpoint if there is one. Write and print the result."""
    run = opening.open_result(options.run, options)
    against = before.choose(run, options)
    folder = (options.output_dir or run.weights / "evaluation").expanduser()
    is_an_evaluation = all((folder / name).is_file() for name in ("scores.json", "answers.json", "report.html"))
    if not is_an_evaluation:  # an earlier one may be replaced
        result_folder.require_empty(folder)
    functions = run_rewards.load(run, options)
    endpoint = connect(options, reasoning=run_models.reasoning_of(run))
    chosen = rows.read(run, against.run if against.kind == "other" else None, options)
    samples = chosen.samples
    eval_set = EvalSet(samples, run.training_rows_fact("labels", {}), may_reason=run.kind.model_answers)
    rewards = run_rewards.try_on(samples, functions, run) if samples.kind.model_answers else None
    if endpoint and not eval_set.questions:
        raise UserError("These rows are plain text, and a server is scored on its answers. Give chats as --data.")
    if against.kind == "base" and not eval_set.questions and len(run.base_tokenizer()) < len(run.tokenizer()):
        say("These rows are plain text, and the run added tokens, so the base's loss can't be compared.")
        against = before.Before("none")
    against = before.told_the_task(against, run, eval_set.task, options.against)
    judging_server = judge.connect(options, eval_set, against)

    # A server probably holds the card, so the local answers are not made again.
    saved_conditions, saved = _earlier(folder) if endpoint or judging_server else ({}, {})
    answering = answering_for(run, against, eval_set, options, saved_conditions)

    with result_folder.draft(folder, 2**20 + 1000 * len(eval_set.questions)) as draft:
        private.make_folder(folder)  # each file holds the user's rows, or answers to them
        served = {"endpoint": answering.served(endpoint)} if endpoint else {}
        if answering.conditions() == saved_conditions:
            say(f"The answers before and after tuning are those of the earlier evaluation in {folder}.")
            results = saved
        else:
            results = answering.local()
        kept = {name: dataclasses.asdict(one) for name, one in results.items()}
        _write_json(draft / "answers.json", {"conditions": answering.conditions(), "results": kept})

        scores = {name: Scores(eval_set, one, rewards) for name, one in (results | served).items()}
        compared = reasoning.before_with_ties(eval_set, scores, rewards)
        judgement, failure = _judgement(judging_server, eval_set, compared, scores["after"])
        asking = summary.Asking(answering.max_new_tokens, answering.answer_set, answering.prompt, answering.sampling)
        judged = summary.Summary(run, against, eval_set, scores, compared, chosen, asking, rewards, judgement)
        _write_json(draft / "scores.json", judged.in_words(wording.ENGLISH), indent=2)
        side_by_side = entries.collect(eval_set, scores, chosen.origins, judgement.outcomes if judgement else [])
        entries.write_table(draft / "rows.csv", judged, side_by_side)
        words = wording.for_language(options.language, samples)
        report_page.write(draft / "report.html", run, judged, side_by_side, words)
    if endpoint:
        answering.forget_served(endpoint)
    summary.show(judged)
    say(f"\nOpen {folder / 'report.html'}. rows.csv and scores.json are beside it.")
    if failure:
        raise UserError(
            f"{failure}\nThe evaluation lacks only the judge's verdict. The same command asks for just that."
        )
    if eval_set.questions:
        say(f"To answer new rows: {tool('predict', quoted(options.run), 'FILE --output answered.xlsx')}")
    else:
        say(f"To try it: {tool('chat', quoted(options.run), '--raw')}")


def _judgement(
    server: Endpoint | None, eval_set: EvalSet, before: Scores | None, after: Scores
) -> tuple[judge.Judgement | None, UserError | None]:
    """Return the judge's verdicts, or else its failure, which must not cost the answers that were just made."""
    if not (server and before):
        return None, None
    kept_in = answer_cache.path_for(
        {"judge": server.identity(), "rows": eval_set.keys.tolist()}, journal.FORMAT_VERSION
    )
    try:
        return judge.compare(server, eval_set, before, after, kept_in), None
    except UserError as failure:
        return None, failure


def answering_for(
    run: finished_run.FinishedRun,
    against: before.Before,
    eval_set: EvalSet,
    options: Namespace,
    earlier: dict[str, Any],
) -> Answering:
    """Return what asks the models. Without --max_new_tokens, an `earlier` limit stays if its answers then serve."""
    expected = [question.expected.text for question in eval_set.questions if not question.expected.problem]
    is_free = options.free_answers or not eval_set.questions or eval_set.task.has_tools
    answer_set = AnswerSet() if is_free else run.answer_set.fitted_to(expected)
    if sentence := answer_set.sentence():
        say(sentence)
    usual = run.settings.get("max_new_tokens") or eval_set.enough_tokens(run.training_rows_fact("longest_answer", 0))
    if is_asked_to_reason(run, eval_set):
        usual = max(usual, run.chat_settings.room_to_reason(_positions_of(run)))
    prompt = _task_prompt(run, eval_set, options.max_new_tokens or usual) if against.is_prompted else None
    with_limit = functools.partial(Answering, run, against, eval_set, options, answer_set=answer_set, prompt=prompt)
    answering = with_limit(options.max_new_tokens or earlier.get("max_new_tokens", 0))
    if options.max_new_tokens or answering.conditions() == earlier:
        return answering
    return with_limit(usual)


def _task_prompt(run: finished_run.FinishedRun, eval_set: EvalSet, max_new_tokens: int) -> TaskPrompt:
    """Return the prompt for "before", in the language of the rows, and short enough for the longest of them."""
    room = _positions_of(run) - max(question.start for question in eval_set.questions) - max_new_tokens
    return TaskPrompt.of(run, eval_set.task, wording.for_language("auto", eval_set.samples), room)


def _positions_of(run: finished_run.FinishedRun) -> int:
    return lengths.limit_of(str(run.config_folder()), run.yarn_factor)


def _earlier(folder: Path) -> tuple[dict[str, Any], dict[str, Results]]:
    """Return the conditions and the local results of the evaluation that `folder` holds, or two empty dicts."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        saved = json.loads((folder / "answers.json").read_bytes())
        return dict(saved["conditions"]), {name: results_from(fields) for name, fields in saved["results"].items()}
    return {}, {}


def _write_json(path: Path, value: Any, indent: int | None = None) -> None:
    # A server may send half an emoji. Escaped, it is still JSON.
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
    with private.open_for_writing(path, errors="backslashreplace") as out:
        out.write(text)
