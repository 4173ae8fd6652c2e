"""A model in this process, which answers requests in batches."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from transformers import PreTrainedTokenizerBase

from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.decoding import Completion, Decoder, Guide

_BATCHES_SORTED_TOGETHER = 32  # so many are held at a time, however many rows there are
_FEWEST_TO_GROUP = 4  # requests with one system prompt, for them to get batches of their own


@dataclass(frozen=True)
class Batching:
    """How many requests run together."""

    rows: int = 16
    tokens: int = 16_384  # of prompts and answers, which bounds the key-value cache

    def batches(self, requests: Iterable[Request], max_new_tokens: int, positions: int) -> Iterator[list[Request]]:
        """Yield batches whose prompts start alike and need little padding. `positions` is the most a model reads."""
        for window in map(_longest_last, self.windows(requests)):
            while window:  # the longest go first, so that a lack of memory shows at once
                batch = [window.pop()]
                while window and self._fits([*batch, window[-1]], max_new_tokens, positions):
                    batch.append(window.pop())
                yield batch

    def windows(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Yield as many requests at a time as are held in memory, and sorted together."""
        waiting = iter(requests)
        while window := list(islice(waiting, self.rows * _BATCHES_SORTED_TOGETHER)):
            yield window

    def _fits(self, batch: list[Request], max_new_tokens: int, positions: int) -> bool:
        longest = max(len(request.ids) for request in batch) + max_new_tokens
        # Beyond `positions`, a long prompt would cut its neighbours' answers short.
        return len(batch) <= self.rows and len(batch) * longest <= self.tokens and longest <= positions


def _longest_last(requests: list[Request]) -> list[Request]:
    """Sort requests by length, within groups that have a system prompt in common."""
    sizes = Counter(request.system for request in requests)

    def place(request: Request) -> tuple[int, str, int]:
        group = request.system if sizes[request.system] >= _FEWEST_TO_GROUP else ""
        return len(group), group, len(request.ids)

    return sorted(requests, key=place)


@dataclass(frozen=True)
class LocalModel:
    """An `Answerer` that runs a model."""

    decoder: Decoder
    tokenizer: PreTrainedTokenizerBase
    batching: Batching
    new_guide: Callable[[], Guide] | None = None  # makes what restricts one answer's tokens

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        for batch in self.batching.batches(requests, max_new_tokens, self.decoder.positions):
            distinct = list(dict.fromkeys(tuple(request.ids) for request in batch))  # pairs often share a prompt
            guides = [self.new_guide() for _ in distinct] if self.new_guide else None
            written = self.decoder.complete([list(ids) for ids in distinct], max_new_tokens, guides=guides)
            completions = dict(zip(distinct, written, strict=True))
            for request in batch:
                yield request.number, read_completion(self.tokenizer, request, completions[tuple(request.ids)])


def read_completion(tokenizer: PreTrainedTokenizerBase, request: Request, completion: Completion) -> Answer:
    """Return the answer that a completion's tokens spell."""
    text, first = tokenizer.decode(completion.ids), 0
    if tokenizer.decode(request.ids[-8:]).rstrip().endswith("<think>"):
        text = "<think>" + text  # the prompt opened the reasoning
    if "</think>" in text:  # any wording of the reasoning will do, so its probability is left out
        end_of_reasoning = tokenizer.encode("</think>", add_special_tokens=False)[-1]
        first = completion.ids.index(end_of_reasoning) + 1 if end_of_reasoning in completion.ids else 0
    answer = Answer.of({"content": text}, request.tools, completion.stopped)
    return replace(answer, confidence=math.exp(sum(completion.logprobs[first:])), ids=completion.sampled_ids)
