"""What a reader of the verdict should know: of the rows, of what is compared, and of the answers."""

from collections.abc import Iterator
from typing import Any

from ascend_recipes.answers.judging import reward_functions
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.answers.judging.scores import Scores
from ascend_recipes.answers.judging.task import JSON, LABELS
from ascend_recipes.base.console import some
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.runs.results.finished_run import SWEEP_RECORD, FinishedRun

from _evaluating.before import Before
from _evaluating.prompting import TaskPrompt
from _evaluating.rows import Rows

Caution = tuple[str, dict[str, Any]]  # a sentence's key in `wording`, and what fills it


def on_the_rows(run: FinishedRun, rows: Rows) -> Iterator[Caution]:
    if rows.were_trained:
        yield "trained on these", {}
    elif rows.are_rewordings:
        yield "rewordings", {}
    if rows.left_out:
        yield "left out", {"rows": rows.left_out}
    for name in rows.without_a_list:
        yield "rows unknown", {"name": name}
    is_as_in_training = rows.are_heldout or bool(set(rows.files) & set(run.settings.get("eval_data") or ()))
    if is_as_in_training and run.chosen_checkpoint:
        yield "chosen on these", {"checkpoint": run.chosen_checkpoint}
    if is_as_in_training and (run.folder / SWEEP_RECORD).is_file():
        yield "swept on these", {}


def on_the_training(run: FinishedRun, held_to: AnswerSet) -> Iterator[Caution]:
    if run.summary.get("undertrained") and run.weights == run.folder:
        yield "undertrained", {}
    if run.answer_set and held_to.why_free:
        yield "not held here", {}


def on_the_prompt(run: FinishedRun, prompt: TaskPrompt) -> Iterator[Caution]:
    if not prompt.examples:
        yield "no examples of pictures" if run.picture_format else "no examples", {}
    if prompt.labels_left_out:
        yield "labels left out", {"labels": prompt.labels_left_out}


def on_the_judge(figures: dict[str, Any], rows: Rows) -> Iterator[Caution]:
    if figures["unreadable"]:
        yield "unreadable verdicts", {"rows": figures["unreadable"]}
    if rows.are_rewordings:
        yield "own teacher", {"name": figures["model"]}


def on_the_reward(run: FinishedRun, rewards: Rewards) -> Iterator[Caution]:
    if steps := run.summary.get("reward_changed_at"):
        yield "reward changed in training", {"step": steps[-1]}
    first_versions = {name: 1 for name in run.settings.get("reward") or () if name in reward_functions.SCORES}
    trained_with = run.summary.get("reward_calls", {}).get("code", first_versions)  # an older summary has none
    if changed := [name for name, now in rewards.code_versions().items() if trained_with.get(name, now) != now]:
        yield "reward changed since", {"names": some(changed)}


def on_before(before: Before, scores: dict[str, Scores]) -> Iterator[Caution]:
    if before.lost_start:
        yield "start is lost", {"folder": before.lost_start}
    if before.kind == "other" and scores["after"].results.losses and not scores["before"].results.losses:
        yield "asked otherwise", {"name": before.name}


def on_the_answers(eval_set: EvalSet, scores: dict[str, Scores], max_new_tokens: int) -> Iterator[Caution]:
    if scores["after"].means["final_number"] == 0 and eval_set.task.kind != JSON:
        yield "no right number", {}
    for name, one in scores.items():
        answers = one.results.answers
        pairs = zip(eval_set.questions, answers, strict=True)
        if failed := [(question, answer) for question, answer in pairs if answer.problem]:
            named = some((f'"{question.history[-1]["content"][:40]}"' for question, _ in failed), 3)
            yield "no answer", {"rows": len(failed), "asked": named, "why": failed[0][1].problem}
        cut = sum(not (answer.stopped or answer.problem) for answer in answers)
        if name == "before" and (ties := sum(answer.is_cut_in_reasoning for answer in answers)):
            yield "before was still reasoning", {"rows": ties, "tokens": max_new_tokens}
            cut -= ties
        if cut > 0.2 * len(answers):
            key = "longer than a label" if eval_set.task.kind == LABELS else "cut"
            yield key, {"model": name, "share": cut / len(answers), "tokens": max_new_tokens}


def on_the_labels(eval_set: EvalSet, after: Scores, commonest: dict[str, Any]) -> Iterator[Caution]:
    if (after.means["accuracy"] or 0) <= commonest["accuracy"]:
        yield "no better than guessing", {"label": commonest["label"]}
    asked = {question.expected.text for question in eval_set.questions}
    if untested := [label for label in eval_set.task.labels if label not in asked]:
        yield "labels untested", {"labels": some(untested)}
