"""Answering the held-out rows at each evaluation of a run, and scoring the answers."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from ascend_recipes.answers.generation.answers import Answerer
from ascend_recipes.answers.generation.decoding import Decoder
from ascend_recipes.answers.generation.local import Batching, LocalModel
from ascend_recipes.answers.generation.sampling import Reasoning, Sampling
from ascend_recipes.answers.holding.held_model import AnswerTokens, HeldModel
from ascend_recipes.answers.holding.label_search import Detail
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.scores import Results, Scores
from ascend_recipes.answers.judging.task import JSON, LABELS
from ascend_recipes.base.console import UserError
from ascend_recipes.data.kinds.answers import AnswerRows
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.devices import collectives
from ascend_recipes.runs.options.automatic import KEPT, Chosen
from ascend_recipes.runs.watching.progress import bar

_ROWS_AT_ONCE = 32
_PIECES_IN_A_BATCH = 2  # without gradients, that many take less memory than the plan has for one piece of a step
_MOST_TOKENS_UNASKED = 20_000  # of JSON answers at each evaluation. More would take a large share of the run's time


def automatic_score(flags: Namespace, data: Data, began_with: Mapping[str, Any]) -> Chosen | None:
    """Return the score that should rank the checkpoints of a run that names none, unless that is the loss.

    On labels and JSON, the loss rises as the model grows sure of itself, often while more answers come out right.
    """
    if flags.metric_for_best_model or flags.greater_is_better is False or flags.eval_strategy == "no":
        return None
    if began_with:
        score = began_with.get("metric_for_best_model", "loss")
        return Chosen(score, KEPT) if score != "loss" and data.heldout else None
    if not (data.heldout and isinstance(data.train.kind, AnswerRows) and data.answer_set) or data.has_reasoning:
        return None
    eval_set = EvalSet(data.heldout, data.labels)
    if eval_set.task.kind == LABELS:
        return Chosen("accuracy", "the answers are labels")
    if eval_set.task.kind == JSON and eval_set.tokens.sum() <= _MOST_TOKENS_UNASKED:
        return Chosen("all_fields", "the answers are JSON")
    return None


class GeneratedScores:
    """Scores the model that is being trained, as `evaluate.py` will. Refuses a score that the rows don't call for."""

    def __init__(self, wanted: str, data: Data, chat_format: ChatFormat, is_tuned: bool, is_free: bool = False) -> None:
        if not data.heldout:
            raise UserError(
                f"--metric_for_best_model {wanted} needs held-out rows. Give --eval_fraction or --eval_data."
            )
        self._eval_set = EvalSet(data.heldout, data.labels)
        is_held, self._may_reason = data.answer_set and not is_free, data.has_reasoning
        closes_reasoning = self._eval_set.closes_reasoning
        self._held_to = AnswerTokens(data.answer_set, chat_format, closes_reasoning) if is_held else None
        self._chat_format, self._tokenizer = chat_format, chat_format.tokenizer
        self._starts_tuned, self._max_new_tokens = is_tuned, self._eval_set.enough_tokens(data.train.longest_answer())
        perfect = Scores(self._eval_set, Results(answers=[question.expected for question in self._eval_set.questions]))
        possible = [name for name, value in perfect.means.items() if value is not None]
        if wanted not in possible:
            raise UserError(
                f"--metric_for_best_model {wanted} does not apply to the held-out rows' answers. Choose one of: "
                f"{', '.join(['loss', *possible])}."
            )
        self._names = [name for name in possible if name == wanted or name in self._eval_set.task.telling_scores]

    def measure(self, model: Any, args: TrainingArguments, step: int, piece_tokens: int, plain: bool) -> dict[str, Any]:
        """Return the scores by name. All ranks must call this, and each answers its share of the questions."""
        requests = self._eval_set.requests(self._chat_format, is_tuned=self._starts_tuned or step > 0)
        decoder = Decoder(model, stop_ids(self._tokenizer), plain, in_step=is_deepspeed_zero3_enabled())
        batching = Batching(_ROWS_AT_ONCE, _PIECES_IN_A_BATCH * piece_tokens)
        reasoning = Reasoning(Sampling.for_reasoning(model.generation_config.to_diff_dict()))
        free = LocalModel(decoder, self._tokenizer, batching, reasoning=reasoning)
        answerer: Answerer = free
        if self._held_to:
            answerer = HeldModel(free, self._held_to, self._may_reason, Detail.BEST)
        numbers = range(len(self._eval_set.questions))
        own = numbers[args.process_index :: args.world_size]
        arriving = answerer.answer((one for one in requests if one.number in own), self._max_new_tokens)
        by_number = dict(iter(bar(args, "Answering", iterable=arriving, total=len(own), leave=False, delay=2)))
        decoder.wait_for_the_others()
        for of_a_rank in collectives.gather(by_number):
            by_number = by_number | of_a_rank
        answers = [by_number[number] for number in numbers]
        means = Scores(self._eval_set, Results(answers=answers)).means
        return {name: means[name] for name in self._names}
