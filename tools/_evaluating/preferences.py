"""What an evaluation on pairs or rated answers adds: baselines for its accuracy, and the answers' length."""

from statistics import fmean
from typing import Any

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.ranking import Ranking
from ascend_recipes.answers.judging.scores import Scores

from _evaluating import comparing
from _evaluating.wording import Words


def figures(eval_set: EvalSet, scores: dict[str, Scores]) -> dict[str, Any] | None:
    """Return the `preferences` of `scores.json`, or None for other rows."""
    tokens, after, before = eval_set.answer_tokens, scores["after"], scores.get("before")
    if tokens is None:
        return None
    longer, expected = Ranking(tokens, tokens), [question.expected for question in eval_set.questions]
    answers = {"expected": expected} | {name: one.results.answers for name, one in scores.items()}
    found: dict[str, Any] = {
        "kind": "pairs" if longer.has_pairs else "ratings",
        "prompts": len(set(eval_set.keys)),
        "always_the_longer": longer.accuracy() if longer.is_defined else None,
        "reward_accuracy": None,
        "answer_characters": {name: fmean(map(_characters, some)) for name, some in answers.items() if some},
    }
    if before and before.ranking and after.ranking:
        gains = Ranking(after.logprobs - before.logprobs, tokens)
        interval = comparing.interval_of_ranking(gains, after.row_groups)
        found["reward_accuracy"] = {"value": gains.accuracy(), "interval": interval}
    return found


def _characters(answer: Answer) -> int:
    return len(answer.reasoning) + len(str(answer))


def sentences(scores: dict[str, Any], words: Words) -> list[str]:
    """Put those figures into words. `scores` is all of `scores.json`."""
    if not (found := scores["preferences"]):
        return []
    lines, lengths = [], found["answer_characters"]
    if found["always_the_longer"] is None:
        lines.append(words("one rating only"))
    else:
        if interval := scores["intervals"]["after"].get("preference_accuracy"):
            lines.append(words("preference interval", low=interval[0], high=interval[1], prompts=found["prompts"]))
        lines.append(words("always the longer", share=found["always_the_longer"]))
    if reward := found["reward_accuracy"]:
        low, high = reward["interval"]
        lines.append(words("reward accuracy", share=reward["value"], low=low, high=high))
    if lengths:
        lines.append(words("length moved" if "before" in lengths else "length", **lengths))
    return lines
