"""What an evaluation found: the contents of `scores.json`, and the table that is printed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.generation.sampling import Sampling
from ascend_recipes.answers.judging.classes import Classified
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.metrics import is_right
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.answers.judging.scores import Results, Scores
from ascend_recipes.answers.judging.task import LABELS, TEXT
from ascend_recipes.base.console import count, printable
from ascend_recipes.base.score_names import OF_PREFERENCES, REWARD, TITLES, shown
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.runs.results.finished_run import FinishedRun

from _evaluating import cautions, comparing, preferences, reasoning
from _evaluating.before import Before
from _evaluating.judge import Judgement
from _evaluating.prompting import TaskPrompt
from _evaluating.rows import Rows
from _evaluating.wording import ENGLISH, JUDGE, Words

FORMAT_VERSION = 1  # of scores.json and answers.json
_CONFIDENCES = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_WEAKEST_SHOWN = 5  # classes or fields, on the console


@dataclass(frozen=True)
class Asking:
    """How the models were asked."""

    max_new_tokens: int
    answer_set: AnswerSet
    prompt: TaskPrompt | None  # of "before"
    sampling: Sampling | None  # of the answers with reasoning, if any was asked for


class Summary:
    """The figures, which are computed once, and can then be put into words in either language."""

    def __init__(
        self,
        run: FinishedRun,
        before: Before,
        eval_set: EvalSet,
        scores: dict[str, Scores],
        compared: Scores | None,
        rows: Rows,
        asking: Asking,
        rewards: Rewards | None,
        judgement: Judgement | None,
    ) -> None:
        after, telling = scores["after"], (REWARD, OF_PREFERENCES, *eval_set.task.telling_scores)
        self.models, self._has_questions = list(scores), bool(eval_set.questions)
        commonest = _commonest(eval_set)
        self._cautions = [
            *cautions.on_before(before, scores),
            *(cautions.on_the_prompt(run, asking.prompt) if asking.prompt else ()),
            *cautions.on_the_training(run, asking.answer_set),
            *cautions.on_the_rows(run, rows),
            *(cautions.on_the_judge(judgement.figures, rows) if judgement else ()),
            *(cautions.on_the_reward(run, rewards) if rewards else ()),
            *cautions.on_the_answers(eval_set, scores, asking.max_new_tokens),
            *(cautions.on_the_labels(eval_set, after, commonest) if commonest else ()),
        ]
        differences = comparing.compare(compared, after) if compared else {}
        if rows.were_trained:
            differences = {name: change | {"verdict": None} for name, change in differences.items()}
        self.figures: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "data": rows.files,
            "rows": len(eval_set.keys),
            "rows_left_out": rows.left_out,
            "rows_were_trained": rows.were_trained,
            "answers": len(eval_set.questions),
            "max_new_tokens": asking.max_new_tokens,
            "held_to": asking.answer_set.name,
            "task": eval_set.task.kind,
            "against": _describe(before, asking.prompt),
            "against_guessing": None if rewards else _against_guessing(eval_set, after),
            "judge": judgement.figures if judgement else None,
            "judged_by": [name for name in telling if after.means[name] is not None],
            "before": None,
            **{name: one.means | one.details() for name, one in scores.items()},
            "intervals": {name: comparing.intervals(one) for name, one in scores.items()},
            "differences": differences,
            "commonest": commonest,
            "confusion": _confusion(after),
            "by_confidence": _by_confidence(after) if eval_set.task.kind != TEXT and not rows.were_trained else None,
            "preferences": preferences.figures(eval_set, scores),
            "reasoning": None,
            "precision": after.results.precision,
        }
        if asking.sampling:
            self.figures["reasoning"] = reasoning.figures(eval_set, scores, asking.sampling, run.tokenizer())
        if served := scores.get("endpoint"):
            same = sum(map(Answer.says_the_same, after.results.answers, served.results.answers))
            self.figures["deployment"] = {"same_answers": same, "differences": comparing.compare(after, served)}

    def in_words(self, words: Words) -> dict[str, Any]:
        """Return the figures, with the verdicts, their explanations and the cautions."""
        figures = self.figures
        changes = figures["differences"]
        if figures["judge"] and not figures["rows_were_trained"]:
            changes = changes | {JUDGE: figures["judge"]}
        judged = figures | self._verdict(changes, words)
        if judged["verdict"] == "better" and (guessing := figures["against_guessing"]) and guessing != "better":
            judged["verdict"] = comparing.ONLY_GUESSING
        moved = {name for name, change in changes.items() if change["verdict"] in ("better", "worse")}
        only_the_loss_moved = moved & {*figures["judged_by"], JUDGE} - {"perplexity"} == {"loss"}
        only_the_loss_moved &= self._has_questions and judged["verdict"] != comparing.ONLY_GUESSING
        judged["about_before"] = _about_before(figures["against"], words) if changes else ""
        judged["about_the_judge"] = _about_the_judge(figures["judge"], words) if figures["judge"] else []
        judged["about_the_reasoning"] = reasoning.sentences(figures, words)
        judged["qualifier"] = words("only in loss") if only_the_loss_moved else ""
        judged["cautions"] = [
            words(key, **values | {"model": words(values.get("model", "after"))}) for key, values in self._cautions
        ]
        if deployment := figures.get("deployment"):
            judged["deployment"] = deployment | self._verdict(deployment["differences"], words)
        return judged

    def _verdict(self, changes: dict[str, dict[str, Any]], words: Words) -> dict[str, Any]:
        # Beside a reward, the other scores only describe: it may rightly prefer answers that are unlike the expected.
        judged_by = [REWARD] if REWARD in changes else [*self.figures["judged_by"], JUDGE]
        if not (by_verdict := comparing.sort_by_verdict(changes, judged_by)):
            return {"verdict": None, "explanation": ""}
        return {"verdict": comparing.overall(by_verdict), "explanation": words.explain(by_verdict)}


def _describe(before: Before, prompt: TaskPrompt | None) -> dict[str, Any]:
    if prompt:
        return {"kind": "prompted", "name": before.name, "examples": prompt.example_count}
    return {"kind": before.kind, "name": before.name}


def _about_before(against: dict[str, Any], words: Words) -> str:
    return words(f"before is {against['kind']}", name=against["name"], examples=against.get("examples", 0))


def _about_the_judge(figures: dict[str, Any], words: Words) -> list[str]:
    lines = [words("wins", **figures)]
    if figures["interval"]:
        lines.append(
            words("win rate", share=figures["win_rate"], low=figures["interval"][0], high=figures["interval"][1])
        )
    if figures["orders_agree"] is not None:
        lines.append(words("orders agree", share=figures["orders_agree"]))
    return [*lines, words("lengths for the judge", **figures["characters"])]


def _against_guessing(eval_set: EvalSet, after: Scores) -> str | None:
    """Return the verdict against always giving the commonest answer, for labels and JSON."""
    if eval_set.task.kind == TEXT or after.ranking:
        return None
    ((commonest, _),) = Counter(question.expected.text for question in eval_set.questions).most_common(1)
    guessing = Scores(eval_set, Results(answers=[Answer(commonest)] * len(eval_set.questions)))
    of_being_right = ("accuracy", "macro_f1", "all_fields", "field_accuracy")
    changes = comparing.compare(guessing, after, of_being_right)
    return comparing.overall(comparing.sort_by_verdict(changes, of_being_right))


def _commonest(eval_set: EvalSet) -> dict[str, Any] | None:
    """Return the scores of always guessing the label that most of these rows have."""
    if eval_set.task.kind != LABELS:
        return None
    expected = [question.expected.text for question in eval_set.questions]
    ((label, right),) = Counter(expected).most_common(1)
    macro_f1 = Classified(eval_set.task.labels, expected, [label] * len(expected)).macro_f1()
    return {"label": label, "accuracy": right / len(expected), "macro_f1": macro_f1}


def _confusion(scores: Scores) -> dict[str, Any] | None:
    """Return the confusion matrix of the labels that were expected or predicted."""
    if not scores.classified:
        return None
    counts = scores.classified.confusion()
    used = np.flatnonzero(counts.sum(1) + counts.sum(0)[:-1])
    labels = [scores.classified.labels[index] for index in used]
    return {"labels": labels, "counts": counts[np.ix_(used, np.append(used, -1))].tolist()}


def _by_confidence(scores: Scores) -> list[dict[str, Any]] | None:
    """Return how many answers have each confidence or more, and the share of those that is right."""
    pairs = zip(scores.results.answers, map(is_right, scores.metrics), strict=True)
    marked = [(answer.confidence, right) for answer, right in pairs if None not in (answer.confidence, right)]
    if not marked:  # release 0.1 saved its answers without
        return None
    confidences, rights = np.array(marked).T
    levels = []
    for lowest in _CONFIDENCES:
        if len(kept := rights[confidences >= lowest]):
            share, accuracy = len(kept) / len(rights), float(kept.mean())
            levels.append({"at_least": lowest, "answers": len(kept), "share": share, "accuracy": accuracy})
    return levels


def show(summary: Summary) -> None:
    """Print the table of scores, the verdict and the cautions."""
    scores, models = summary.in_words(ENGLISH), summary.models
    compared = "  After, against before" if scores["differences"] else ""
    width = 21 if scores["preferences"] else 17
    print(f"\n{'':{width}}" + "".join(f"{name.capitalize():>10}" for name in models) + compared)
    for name in scores["judged_by"]:
        line = f"{TITLES[name]:{width}}" + "".join(f"{shown(name, scores[model][name]):>10}" for model in models)
        if change := scores["differences"].get(name):
            interval = " to ".join(shown(name, edge, "+") for edge in change["interval"] or [])
            finding = change["verdict"] or shown(name, change["difference"], "+")
            line += f"  {finding} ({interval})" if interval else f"  {finding}"
        print(line)
    lines = ["", *preferences.sentences(scores, ENGLISH), *scores["about_the_judge"], *_details(scores)]
    lines += scores["about_the_reasoning"]
    if scores["differences"]:
        lines.append(scores["about_before"])
    if scores["rows_were_trained"]:
        lines.append(f"{ENGLISH('no verdict')}.")
    elif scores["verdict"]:
        lines.append(f"Verdict on {count(scores['rows'], 'row')}: {scores['verdict']}{scores['qualifier']}.")
        lines.append(scores["explanation"])
    lines += scores["cautions"]
    if deployed := scores.get("deployment"):
        same = f"{deployed['same_answers']:,} times of {scores['answers']:,}"
        lines += [f"\nThe server gave the tuned model's answer {same}.", deployed["explanation"]]
    print(printable("\n".join(lines)), flush=True)


def _details(scores: dict[str, Any]) -> list[str]:
    """Return a line each on the accuracy's range, on guessing, and on the weakest classes or fields."""
    lines, after = [], scores["after"]
    if interval := scores["intervals"]["after"].get(REWARD):
        lines.append(f"The reward is likely between {' and '.join(shown(REWARD, edge) for edge in interval)}.")
    if commonest := scores["commonest"]:
        low, high = scores["intervals"]["after"]["accuracy"]
        lines.append(
            f'The accuracy is likely between {low:.0%} and {high:.0%}. Always guessing "{commonest["label"]}" gives '
            f"{commonest['accuracy']:.1%}."
        )
    by_class = {label: figures["f1"] for label, figures in (after["classes"] or {}).items()}
    for title, values in (("Lowest F1", by_class), ("Least often right", after["fields"] or {})):
        if weakest := sorted((name for name in values if values[name] < 1), key=values.__getitem__)[:_WEAKEST_SHOWN]:
            lines.append(f"{title}: {', '.join(f'{name} {values[name]:.0%}' for name in weakest)}.")
    return lines
