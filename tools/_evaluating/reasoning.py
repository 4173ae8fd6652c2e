"""What an evaluation says of models that reason: how long they did, and how a cut "before" is compared."""

import dataclasses
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.generation.sampling import Sampling
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.answers.judging.scores import Scores

from _evaluating.wording import Words


def before_with_ties(eval_set: EvalSet, scores: dict[str, Scores], rewards: Rewards | None) -> Scores | None:
    """Return the scores that "after" is compared with, if there is a "before".

    Where that was still reasoning at the limit, nobody knows its answer. It gets the other's, so that the row is a tie.
    """
    before = scores.get("before")
    if not (before and any(answer.is_cut_in_reasoning for answer in before.results.answers)):
        return before
    pairs = zip(before.results.answers, scores["after"].results.answers, strict=True)
    answers = [other if own.is_cut_in_reasoning else own for own, other in pairs]
    return Scores(eval_set, dataclasses.replace(before.results, answers=answers), rewards)


def figures(
    eval_set: EvalSet, scores: dict[str, Scores], sampling: Sampling, tokenizer: PreTrainedTokenizerBase
) -> dict[str, Any]:
    """Return the sampling, and the lengths of the expected reasoning and of each model's."""
    answers = {"expected": [question.expected for question in eval_set.questions]}
    answers |= {name: one.results.answers for name, one in scores.items()}
    lengths = {name: _lengths(given, tokenizer) for name, given in answers.items()}
    return {"sampling": sampling.describe(), "lengths": {name: one for name, one in lengths.items() if one}}


def _lengths(answers: list[Answer], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any] | None:
    texts = [answer.reasoning for answer in answers if answer.reasoning]
    if not texts:
        return None
    tokens = [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    cut = sum(answer.is_cut_in_reasoning for answer in answers)
    return {"answers": len(texts), "mean_tokens": float(np.mean(tokens)), "most_tokens": max(tokens), "cut": cut}


def sentences(scores: dict[str, Any], words: Words) -> list[str]:
    """Return those figures in words, or nothing if no model was asked to reason."""
    if not (found := scores["reasoning"]):
        return []
    lines = [words("sampled", **found["sampling"], tokens=scores["max_new_tokens"])]
    for name in ("expected", "before", "after", "endpoint"):
        if lengths := found["lengths"].get(name):
            lines.append(words("reasoning length", model=words(name), total=scores["answers"], **lengths))
        elif scores.get(name):
            lines.append(words("no reasoning", model=words(name)))
    return lines
