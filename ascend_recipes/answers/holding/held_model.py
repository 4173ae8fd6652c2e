"""A model in this process whose answers are held to a run's labels, or to its JSON schema."""

import functools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from transformers import PreTrainedTokenizerBase

from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.decoding import shared_length
from ascend_recipes.answers.generation.local import LocalModel
from ascend_recipes.answers.holding.json_mask import JsonMasks
from ascend_recipes.answers.holding.label_search import Branch, Detail, LabelSearch
from ascend_recipes.answers.holding.next_tokens import Ids, NextTokens, SharedPrefixes, WholeSequences
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.pictures.tokens import text_of
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.vocabulary import stop_ids

_QUESTION = {"role": "user", "content": "?"}
_END_OF_REASONING = "</think>"


class AnswerTokens:
    """An answer set in one model's tokens. It is costly to make, and serves any number of `HeldModel`s."""

    def __init__(self, answer_set: AnswerSet, chat_format: ChatFormat, closes_reasoning: bool) -> None:
        self.answer_set, self._tokenizer = answer_set, chat_format.tokenizer
        self._encoder = chat_format.encoder(sys.maxsize, sys.maxsize, closes_reasoning)
        any_answer = self._as_trained("a")
        # The empty reasoning block, where the model writes that itself before each answer.
        self.opening = any_answer[: _length_of_reasoning(self._tokenizer, any_answer)]

    @functools.cached_property
    def of_label(self) -> dict[str, Ids]:
        """Each label's tokens as they were trained, after the `opening` and with the end token."""
        trained = {label: self._as_trained(self.answer_set.as_trained(label)) for label in self.answer_set.labels}
        if not self.opening:
            return {label: tuple(ids) for label, ids in trained.items()}
        return {label: tuple(ids[_length_of_reasoning(self._tokenizer, ids) :]) for label, ids in trained.items()}

    @functools.cached_property
    def longest_label(self) -> int:
        return max(map(len, self.of_label.values()))

    def _as_trained(self, answer: str) -> list[int]:
        record = {"messages": [_QUESTION, {"role": "assistant", "content": answer}]}
        (span,) = self._encoder.encode(json.dumps(record, ensure_ascii=False), ANSWERS).samples[0]
        return span.ids[span.trained[0][0] :]

    @functools.cached_property
    def tree(self) -> Branch:
        return Branch.tree_of({ids: label for label, ids in reversed(self.of_label.items())})

    @functools.cached_property
    def masks(self) -> JsonMasks:
        return JsonMasks(self.answer_set.schema or {}, self._tokenizer, stop_ids(self._tokenizer))


@dataclass(frozen=True)
class HeldModel:
    """An `Answerer` that gives only what the answer set allows.

    A model that `may_reason` first writes freely, and is held from the end of its reasoning.
    """

    model: LocalModel
    tokens: AnswerTokens
    may_reason: bool = False
    detail: Detail = Detail.RUNNER_UP  # of labels

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        if not self.tokens.answer_set.labels:
            return self._json_answers(requests, max_new_tokens)
        if self.may_reason:
            return self._labels_after_reasoning(requests, max_new_tokens)
        return ((number, answer) for number, answer, _ in self.score_labels(requests))

    def score_labels(
        self, requests: Iterable[Request], expected: Mapping[int, str] | None = None
    ) -> Iterator[tuple[int, Answer, dict[str, float]]]:
        """Yield each request's number, its likeliest label, and the log-probabilities of the labels that were scored.

        Those include the label that `expected` has for that number.
        """
        opened = (replace(request, ids=request.ids + self._missing_opening(request)) for request in requests)
        return self._scored(opened, expected or {})

    def has_room_behind(self, prompt_length: int) -> bool:
        """Whether the model can read every label behind a prompt of so many tokens. The end token is never read."""
        return prompt_length + self.tokens.longest_label - 1 <= self.model.decoder.positions

    def _missing_opening(self, request: Request) -> list[int]:
        return [] if _ends_reasoning(self.model.tokenizer, request.ids) else self.tokens.opening

    def _scored(
        self, requests: Iterable[Request], expected: Mapping[int, str]
    ) -> Iterator[tuple[int, Answer, dict[str, float]]]:
        decoder, of_label = self.model.decoder, self.tokens.of_label
        tree = self.tokens.tree.up_to_the_choice() if self.detail is Detail.CHOICE else self.tokens.tree
        shared = SharedPrefixes(decoder, self.model.batching.tokens)
        for group in self._groups(requests):
            searches = []
            for request in group:
                if not self.has_room_behind(len(request.ids)):
                    yield request.number, Answer.none("the question leaves the model no room for a label"), {}
                else:
                    wanted = of_label[expected[request.number]] if request.number in expected else ()
                    search = LabelSearch(tuple(request.ids), tree, self.detail, wanted)
                    searches.append((request.number, search))
            shared.keep_only(tuple(group[0].ids))
            can_share = decoder.can_branch(max(len(request.ids) for request in group) + self.tokens.longest_label)
            with decoder.evaluating():
                _finish([search for _, search in searches], shared if can_share else WholeSequences(decoder))
            for number, search in searches:
                yield number, self._answer_of(search), search.logprobs

    def _groups(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Yield the requests in groups whose prompts begin alike."""
        # Each token's attention passes over the whole group, which costs little beside the weights only up to here.
        most_own_tokens = max(256, self.model.decoder.width // 2)
        for window in self.model.batching.windows(requests):
            window.sort(key=lambda request: request.ids)
            group, own_tokens = window[:1], 0
            for earlier, request in pairwise(window):
                own_tokens += len(request.ids) - shared_length([tuple(earlier.ids), tuple(request.ids)])
                if len(group) == self.model.batching.rows or own_tokens > most_own_tokens:
                    yield group
                    group, own_tokens = [], 0
                group.append(request)
            yield group

    def _answer_of(self, search: LabelSearch) -> Answer:
        best = search.best()
        confidence = search.confidence() if self.detail >= Detail.CONFIDENCE else None
        runner_up = search.runner_up() if self.detail is Detail.RUNNER_UP else ""
        return Answer(best, confidence=confidence, ids=list(self.tokens.of_label[best]), runner_up=runner_up)

    def _labels_after_reasoning(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        for window in self.model.batching.windows(requests):
            free = dict(self.model.answer(window, max_new_tokens))
            written = {
                number: self._reasoning_of(answer) for number, answer in free.items() if not answer.is_cut_in_reasoning
            }
            yield from ((number, answer) for number, answer in free.items() if number not in written)
            for number, label, _ in self._scored(_continued(window, written), {}):
                yield number, replace(label, reasoning=free[number].reasoning, ids=written[number] + label.ids)

    def _json_answers(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        """Answer freely, and again under the mask where the answer is not allowed.

        So the mask never changes an answer that is valid, whatever its spacing, its escapes or its tokens.
        """
        for window in self.model.batching.windows(requests):
            by_number, outside = {request.number: request for request in window}, dict[int, Answer]()
            for number, answer in self.model.answer(window, max_new_tokens):
                if (answer.stopped and self.tokens.answer_set.allows(answer.text)) or answer.is_cut_in_reasoning:
                    yield number, answer
                else:
                    outside[number] = answer
            if not outside:
                continue
            written = {
                number: self._reasoning_of(answer) or self._missing_opening(by_number[number])
                for number, answer in outside.items()
            }
            masked = replace(self.model, new_guide=self.tokens.masks.new)
            for number, answer in masked.answer(_continued(window, written), max_new_tokens):
                yield number, replace(answer, reasoning=outside[number].reasoning, ids=written[number] + answer.ids)

    def _reasoning_of(self, answer: Answer) -> list[int]:
        """Return an answer's tokens up to where its visible text begins, or none if it has no reasoning."""
        return answer.ids[: _length_of_reasoning(self.model.tokenizer, answer.ids)]


def _length_of_reasoning(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> int:
    """Return how many of an answer's tokens come before its visible text."""
    if _END_OF_REASONING not in tokenizer.decode(ids):
        return 0
    return next((end for end in range(len(ids), 0, -1) if _ends_reasoning(tokenizer, ids[:end])), 0)


def _ends_reasoning(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> bool:
    return tokenizer.decode(text_of(ids[-12:])).rstrip().endswith(_END_OF_REASONING)


def _continued(requests: list[Request], written: Mapping[int, list[int]]) -> list[Request]:
    """Return the requests whose numbers are in `written`, each with that reasoning after its prompt."""
    chosen = (request for request in requests if request.number in written)
    return [replace(request, ids=request.ids + written[request.number], thinking=False) for request in chosen]


def _finish(searches: list[LabelSearch], model: NextTokens) -> None:
    """Run the searches side by side, so that each forward pass serves them all."""
    while searches:
        asking = [(search, lookups) for search in searches if (lookups := search.next_lookups())]
        results = iter(model.logprobs([lookup for _, lookups in asking for lookup in lookups]))
        for search, lookups in asking:
            search.take(list(islice(results, len(lookups))))
        searches = [search for search, _ in asking]
