"""Each model's losses and answers on the rows. Those that cost time and can't have changed are kept."""

import contextlib
import dataclasses
import functools
import gc
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ascend_recipes.answers.generation import answer_cache, journal
from ascend_recipes.answers.generation.answers import Answer, Answerer, Request
from ascend_recipes.answers.generation.endpoint import Endpoint
from ascend_recipes.answers.generation.local import Batching
from ascend_recipes.answers.holding.held_model import AnswerTokens, HeldModel
from ascend_recipes.answers.holding.held_server import HeldServer
from ascend_recipes.answers.holding.label_search import Detail
from ascend_recipes.answers.judging.eval_set import EvalSet, of_side
from ascend_recipes.answers.judging.scores import Results
from ascend_recipes.base import private
from ascend_recipes.base.console import UserError, count, say
from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.data.batches.packing import Side
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.samples import vocabulary
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.devices import hardware
from ascend_recipes.models.run_models import Models, reasoning_of
from ascend_recipes.runs.results.finished_run import FinishedRun
from common.tokenization.encoder import Encoder, Tokenization
from common.tokenization.template import Template
from common.training.steps import TreeSteps

from _evaluating.before import Before
from _evaluating.prompting import TaskPrompt
from _evaluating.summary import FORMAT_VERSION


class Answering:
    """Has the models answer one set of rows, each held to the same `answer_set`. "Before" gets the `prompt`, if any."""

    def __init__(
        self,
        run: FinishedRun,
        before: Before,
        eval_set: EvalSet,
        options: Namespace,
        max_new_tokens: int,
        answer_set: AnswerSet,
        prompt: TaskPrompt | None,
    ) -> None:
        self._run, self._before, self._eval_set = run, before, eval_set
        self._options, self.max_new_tokens = options, max_new_tokens
        self.answer_set, self.prompt = answer_set, prompt
        self.sampling = reasoning_of(run).sampling if is_asked_to_reason(run, eval_set) else None
        self._asked = {
            "format_version": FORMAT_VERSION,
            "rows": Data(eval_set.samples, eval_set.samples, []).fingerprint(),
            "max_new_tokens": max_new_tokens,
            **({"sampling": self.sampling.describe()} if self.sampling else {}),
            **({"may_reason": True} if eval_set.may_reason else {}),
            **({"closes_reasoning": True} if eval_set.closes_reasoning else {}),  # which changes prompts and losses
            **({"held_to": journal.name_for(dataclasses.asdict(answer_set))} if answer_set else {}),
        }
        self._told = {"prompted": journal.name_for(dataclasses.asdict(prompt))} if prompt else {}

    def conditions(self) -> dict[str, Any]:
        """Return what the local answers depend on. Saved ones are used again only if all of it is unchanged."""
        flags = {name: getattr(self._options, name) for name in ("quantize", "dtype", "model")}
        conditions = self._asked | self._told | {"weights": _weights_of(self._run)} | flags
        if self._before.kind != "base":  # which release 0.1 took for granted
            conditions["against"] = _weights_of(self._before.run) if self._before.run else self._before.kind
        return conditions

    def local(self) -> dict[str, Results]:
        """Return the results before and after. Only one model is on the card at a time."""
        results = {}
        if other := self._before.run:
            results["before"] = self._of_another_run(other)
            gc.collect()
        models = self._models(self._run)
        if self._before.kind == "base":
            results["before"] = self._of_the_base(models)
        return results | {"after": self.results(models, "After", tuned=True)}

    def served(self, endpoint: Endpoint) -> Results:
        """Return a server's results. Its answers are kept until `forget_served`, for the next try after a failure."""
        kept = journal.Journal(self._journal_of(endpoint), len(self._eval_set.questions), self.max_new_tokens)
        tokenizer = self._run.tokenizer()
        as_in_version_1 = {name: one for name, one in self.conditions().items() if name not in ("held_to", "prompted")}
        of_version_1 = answer_cache.path_for(as_in_version_1 | {"url": endpoint.url, "served": endpoint.model})
        if of_version_1.exists():
            kept.take_over_version_1(
                of_version_1, self._eval_set.requests(Tokenization(tokenizer)), self.answer_set.allows
            )
        if earlier := kept.from_earlier:
            say(f"Going on from the {count(earlier, 'answer')} that the server gave in an unfinished evaluation.")
        server: Answerer = HeldServer(endpoint, self.answer_set) if self.answer_set else endpoint
        answers = server.answer(kept.missing(self._eval_set.requests(Tokenization(tokenizer))), self.max_new_tokens)
        try:
            for number, answer in self._with_progress(answers, "Endpoint", earlier):
                kept.keep(number, answer)
        except (UserError, KeyboardInterrupt):
            if earlier or kept.answered > kept.failed:
                say("The server's answers so far are kept. The same command goes on from there.")
            raise
        kept.require_an_answer("row")
        return Results(answers=list(kept))

    def forget_served(self, endpoint: Endpoint) -> None:
        """Next time, the same address may serve other weights."""
        self._journal_of(endpoint).unlink(missing_ok=True)

    def _journal_of(self, endpoint: Endpoint) -> Path:
        conditions = {"weights": _weights_of(self._run), "rows": self._asked["rows"], "server": endpoint.identity()}
        if self.answer_set:
            conditions["held_to"] = self._asked["held_to"]
        return answer_cache.path_for(conditions, journal.FORMAT_VERSION)

    @functools.cached_property
    def _device(self) -> hardware.Device:
        return hardware.choose_device(self._options.dtype, self._options.use_cpu)

    def _models(self, run: FinishedRun) -> Models:
        longest = int(self._eval_set.samples.column("length").max())
        return Models(run, self._options, longest, self._device, keeps_features=True)  # both models read each picture

    def _of_the_base(self, models: Models) -> Results:
        """Return the base model's results, which are the same for every run on it."""
        weights = self._run.base_weights
        how = {"precision": models.precision, "device": self._device.type, "plain": self._options.plain}
        how |= {"quantization": self._run.summary.get("quantization"), "transformers": version("transformers")}
        path = answer_cache.path_for(
            self._asked | self._told | how | {"base": self._run.base, "files": self._run.summary.get("base_model")}
        )
        may_be_kept = weights and not self._run.is_base_named
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if may_be_kept:
                kept = results_from(json.loads(path.read_bytes()))
                say("The base model's answers are those of an earlier evaluation on these rows.")
                return kept
        if self.prompt:
            results = self._prompted(models, self.prompt, tuned=False)
        elif models.base_tokenizer is models.tokenizer:
            results = self.results(models, "Before", tuned=False)
        else:
            say("The run added tokens. The base is asked in its own, so the two losses can't be compared.")
            models.use(tuned=False)
            answerer = self._answerer(models, self._eval_set.closes_reasoning, self._run.may_reason)
            results = Results(
                [], self._answers(answerer, self._in_the_bases_tokens(models), "Before"), models.precision
            )
        with contextlib.suppress(OSError):  # they only save time
            if may_be_kept:
                with private.open_for_writing(path) as out:
                    json.dump(dataclasses.asdict(results), out)
        return results

    def _prompted(self, models: Models, prompt: TaskPrompt, tuned: bool) -> Results:
        """Return the answers of a model that is told the task. Its prompts allow no loss."""
        models.use(tuned)
        encoder = Encoder(models.tokenizer_in_use, sys.maxsize)
        requests = prompt.requests(self._eval_set.requests(Tokenization(self._run.tokenizer())), encoder)
        answerer = self._answerer(models, closes_reasoning=True, may_reason=bool(self.sampling), detail=Detail.CHOICE)
        answers = [dataclasses.replace(answer, ids=[]) for answer in self._answers(answerer, requests, "Before")]
        return Results([], answers, models.precision)

    def _in_the_bases_tokens(self, models: Models) -> Iterator[Request]:
        encoder = Encoder(models.base_tokenizer, sys.maxsize, closes_reasoning=self._eval_set.closes_reasoning)
        tuned, untuned = (
            self._eval_set.requests(Tokenization(models.tokenizer), is_tuned) for is_tuned in (True, False)
        )
        for request, longer in zip(tuned, untuned, strict=True):
            ids = encoder.prompt({"messages": request.messages, "tools": request.tools}, bool(request.thinking))
            yield dataclasses.replace(request, ids=ids + longer.ids[len(request.ids) :])

    def _of_another_run(self, other: FinishedRun) -> Results:
        """Return another run's results. If its prompts or tokens differ, so would its loss, which is then left out."""
        models = self._models(other)
        if self.prompt:
            return self._prompted(models, self.prompt, tuned=True)
        if self._is_asked_alike(other):
            return self.results(models, "Before", tuned=True)
        if not self._eval_set.questions:
            raise UserError(f"These rows are plain text, and {other.name} has other tokens: losses can't be compared.")
        models.use(tuned=True)
        answerer = self._answerer(models, other.closes_reasoning, other.may_reason)
        answers = self._answers(answerer, self._as_asked_of(other), "Before")
        without_its_tokens = [dataclasses.replace(answer, ids=[]) for answer in answers]
        return Results([], without_its_tokens, models.precision)

    def _is_asked_alike(self, other: FinishedRun) -> bool:
        """Whether another run was trained behind the very tokens that this one's prompts have."""
        tokenizer = self._run.tokenizer()
        if other.prompt != self._run.prompt or vocabulary.fingerprint(other.tokenizer()) != vocabulary.fingerprint(
            tokenizer
        ):
            return False
        if not self._eval_set.questions:
            return True
        ours, theirs = (Template(tokenizer, run.closes_reasoning) for run in (self._run, other))
        return ours.thinking_switch(False) == theirs.thinking_switch(False)

    def _as_asked_of(self, other: FinishedRun) -> Iterator[Request]:
        """Yield the questions in another run's tokens, with its system prompt and tools in place of this run's."""
        encoder = Encoder(other.tokenizer(), sys.maxsize, closes_reasoning=other.closes_reasoning)
        ours, theirs = self._run.prompt, other.prompt
        for request in self._eval_set.requests(Tokenization(self._run.tokenizer())):
            messages, tools = request.messages, theirs["tools"] if request.tools == ours["tools"] else request.tools
            if request.system == (ours["system"] or ""):
                system = [{"role": "system", "content": theirs["system"]}] if theirs["system"] else []
                messages = system + messages[bool(request.system) :]
            try:
                ids = encoder.prompt({"messages": messages, "tools": tools}, other.reasons)
            except BadRow as fault:
                raise UserError(f"{other.name} can't be asked a row: {fault.reason}. Give other --data.") from None
            yield Request(request.number, ids, messages, tools, encoder.template.thinking_switch(other.reasons))

    def results(self, models: Models, title: str, tuned: bool) -> Results:
        """Return the losses and the answers of the tuned model, or of its base."""
        models.use(tuned)
        eval_set, others = self._eval_set, []
        may_reason = self._run.may_reason or any(question.expected.reasoning for question in eval_set.questions)
        answerer = self._answerer(models, eval_set.closes_reasoning, may_reason)
        requests = eval_set.requests(Tokenization(models.tokenizer), tuned)
        if isinstance(answerer, HeldModel) and not may_reason and self._scores_give_the_losses(answerer):
            return self._labels_with_their_losses(answerer, requests, title, models.precision)
        # A reward asks for no wording, so the loss of the expected answer says nothing.
        losses = [] if eval_set.prompts else self._losses(models, Side.PREFERRED, f"{title}: loss")
        if eval_set.answer_tokens is not None:
            others = self._losses(models, Side.DISPREFERRED, f"{title}: loss of the worse answers")
        return Results(losses, self._answers(answerer, requests, title), models.precision, others)

    def _scores_give_the_losses(self, answerer: HeldModel) -> bool:
        """Whether each row's loss is just that of its labels, and all can be scored. The loss then costs nothing."""
        eval_set, of_label = self._eval_set, answerer.tokens.of_label
        if eval_set.texts or eval_set.prompts or eval_set.answer_tokens is not None:
            return False
        for question in eval_set.questions:
            targets = eval_set.samples[question.sample][question.sequence].labels
            trained = tuple(targets[question.start : question.start + question.length])
            if trained != of_label.get(question.expected.text) or not answerer.has_room_behind(question.start):
                return False
        return True

    def _labels_with_their_losses(
        self, answerer: HeldModel, requests: Iterable[Request], title: str, precision: str
    ) -> Results:
        questions = self._eval_set.questions
        expected = {number: question.expected.text for number, question in enumerate(questions)}
        answers, losses = dict[int, Answer](), [0.0] * len(self._eval_set.keys)
        for number, answer, logprobs in self._with_progress(answerer.score_labels(requests, expected), title):
            answers[number] = answer
            losses[questions[number].row] -= logprobs[expected[number]]
        return Results(losses, [answers[number] for number in range(len(questions))], precision)

    def _losses(self, models: Models, side: Side, title: str) -> list[float]:
        """Return the summed loss of each row's answers of that side."""
        builder, sums = TreeSteps(models.fast, 2048), []
        for sample in ProgressBar(self._eval_set.samples, title, unit="sample"):
            passes = builder([own]).walk.passes if (own := of_side(sample, side)) else []
            sums.append(sum(models.loss(one.inputs) * one.supervised for one in passes))
        return np.bincount(self._eval_set.row_of_sample, sums).tolist()

    def _answerer(
        self, models: Models, closes_reasoning: bool, may_reason: bool, detail: Detail = Detail.CONFIDENCE
    ) -> Answerer:
        free = models.answerer(Batching(self._options.batch_size))
        if not self.answer_set:
            return free
        tokens = AnswerTokens(self.answer_set, Tokenization(models.tokenizer_in_use), closes_reasoning)
        return HeldModel(dataclasses.replace(free, tokenizer=models.tokenizer_in_use), tokens, may_reason, detail)

    def _answers(self, answerer: Answerer, requests: Iterable[Request], title: str) -> list[Answer]:
        by_number = dict(self._with_progress(answerer.answer(requests, self.max_new_tokens), title))
        return [by_number[number] for number in range(len(by_number))]

    def _with_progress(self, answers: Iterator[Any], title: str, done: int = 0) -> Iterable[Any]:
        total = len(self._eval_set.questions)
        return ProgressBar(answers, f"{title}: answers", total, initial=done, unit="answer", disable=not total)


def is_asked_to_reason(run: FinishedRun, eval_set: EvalSet) -> bool:
    """Whether any of these questions is asked with thinking on."""
    return any(run.reasons_unasked or question.expected.reasoning for question in eval_set.questions)


def results_from(fields: dict[str, Any]) -> Results:
    """Return the results that `dataclasses.asdict` made these fields of."""
    answers = [Answer(**answer) for answer in fields["answers"]]
    return Results(fields["losses"], answers, fields["precision"], fields.get("dispreferred_losses", []))


def _weights_of(run: FinishedRun) -> str:
    return model_files.sample_of_weights(run.weights, "*model*.safetensors")
