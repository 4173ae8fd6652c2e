"""A model in this process, which answers requests in batches."""

import functools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from transformers import PreTrainedTokenizerBase

from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.decoding import Completion, Decoder, Guide
from ascend_recipes.answers.generation.sampling import GREEDY, Reasoning, Sampling
from ascend_recipes.data.pictures.tokens import text_of

_BATCHES_SORTED_TOGETHER = 32  # so many are held at a time, however many rows there are
_FEWEST_TO_GROUP = 4  # requests with one system prompt, for them to get batches of their own
FIRST_STAGE = 512  # tokens of an answer, after which the rows that go on are batched anew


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
    reasoning: Reasoning | None = None  # without it, even reasoning takes the likeliest tokens

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        for window in self.batching.windows(requests):
            if reasoning := self.reasoning:
                with_reasoning = list(filter(reasoning.applies_to, window))
                yield from self._in_stages(with_reasoning, max_new_tokens, reasoning.sampling)
                window = [request for request in window if not reasoning.applies_to(request)]
            yield from self._in_stages(window, max_new_tokens, GREEDY)

    def _in_stages(self, requests: list[Request], limit: int, sampling: Sampling) -> Iterator[tuple[int, Answer]]:
        """Write the answers in stages that double, and batch the unfinished ones anew for each.

        A batch with room for a high limit would hold very few rows, and most answers end far sooner.
        """
        by_prompt: dict[tuple[int, ...], list[Request]] = defaultdict(list)
        for request in requests:  # pairs often share a prompt
            by_prompt[tuple(request.ids)].append(request)
        drafts = {same[0].number: _Draft(same, self.new_guide) for same in by_prompt.values()}
        length = 0
        while drafts:
            stage = min(max(length, FIRST_STAGE), limit - length)
            length += stage
            continued = [draft.as_a_request() for draft in drafts.values()]
            for batch in self.batching.batches(continued, stage, self.decoder.positions):
                self._write_on([drafts[request.number] for request in batch], stage, sampling)
                for request in batch:
                    has_room = length < limit and len(request.ids) + stage < self.decoder.positions
                    if drafts[request.number].written.stopped or not has_room:
                        yield from drafts.pop(request.number).answers(self.tokenizer)

    def _write_on(self, drafts: list["_Draft"], tokens: int, sampling: Sampling) -> None:
        prompts = [draft.as_a_request().ids for draft in drafts]
        # So neither the rows' order nor their batch changes a sampled answer.
        seeds = [zlib.crc32(str(prompt).encode()) for prompt in prompts]
        guides = [draft.guide for draft in drafts if draft.guide]
        written = self.decoder.complete(prompts, tokens, sampling, seeds, guides=guides)
        for draft, rest in zip(drafts, written, strict=True):
            draft.written = draft.written.followed_by(rest)


class _Draft:
    """The answer so far, to some requests that have one prompt."""

    def __init__(self, requests: list[Request], new_guide: Callable[[], Guide] | None) -> None:
        self._requests, self._new_guide, self.written = requests, new_guide, Completion()

    @functools.cached_property
    def guide(self) -> Guide | None:
        return self._new_guide() if self._new_guide else None

    def as_a_request(self) -> Request:
        """Return the first request, with the answer so far behind its prompt."""
        return replace(self._requests[0], ids=self._requests[0].ids + self.written.ids)

    def answers(self, tokenizer: PreTrainedTokenizerBase) -> list[tuple[int, Answer]]:
        return [(request.number, read_completion(tokenizer, request, self.written)) for request in self._requests]


def read_completion(tokenizer: PreTrainedTokenizerBase, request: Request, completion: Completion) -> Answer:
    """Return the answer that a completion's tokens spell."""
    text, first = tokenizer.decode(completion.ids), 0
    if tokenizer.decode(text_of(request.ids[-8:])).rstrip().endswith("<think>"):
        text = "<think>" + text  # the prompt opened the reasoning
    if "</think>" in text:  # any wording of the reasoning will do, so its probability is left out
        end_of_reasoning = tokenizer.encode("</think>", add_special_tokens=False)[-1]
        first = completion.ids.index(end_of_reasoning) + 1 if end_of_reasoning in completion.ids else 0
    answer = Answer.of({"content": text}, request.tools, completion.stopped)
    return replace(answer, confidence=math.exp(sum(completion.logprobs[first:])), ids=completion.sampled_ids)
