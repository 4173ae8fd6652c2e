"""From a batch of prompts' ids to the answers' ids, on the model's own forward pass and transformers' cache.

Unlike stock `generate`, it computes the prompts' shared prefix once, skips most padding, and drops a finished row. It
all runs on the calling thread, since another has no NPU context, and draws nothing from torch's random generators.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, GenerationConfig, LogitsProcessor

from ascend_recipes.answers.generation.key_cache import new_cache
from ascend_recipes.answers.generation.sampling import GREEDY, Sampling
from ascend_recipes.base.console import UserError
from ascend_recipes.data.pictures.tokens import positions_of
from ascend_recipes.devices import collectives
from ascend_recipes.fast import fast_path, model_parts
from ascend_recipes.fast.blocks import pictures
from ascend_recipes.fast.families import FAMILIES

_PADDING_WORTH_A_PASS = 256  # tokens. Another pass has to read the weights and copy the cache again
_DRAWN_AHEAD = 256  # tokens. Sending random numbers to a card waits for it, so they go in blocks


@dataclass
class Completion:
    """The tokens that a model wrote, without the one that stopped it."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of each of those, and of the stop token if there was one
    stopped: bool = False
    stop_id: int | None = field(default=None, compare=False)  # the token that stopped it

    @property
    def sampled_ids(self) -> list[int]:
        """All tokens that were chosen, with the one that stopped it."""
        return self.ids if self.stop_id is None else [*self.ids, self.stop_id]

    def followed_by(self, rest: "Completion") -> "Completion":
        return Completion(self.ids + rest.ids, self.logprobs + rest.logprobs, rest.stopped, rest.stop_id)


class Guide(Protocol):
    """Restricts the tokens of one answer, and follows it as it is written."""

    def accepts(self, token: int) -> bool:
        """Go on by this token if it may come next, and return whether it may."""

    def take_the_best(self, logprobs: np.ndarray) -> int:
        """Go on by the likeliest token that may come next, and return it."""


class Decoder:
    """Writes answers with one model.

    With `plain`, or for a family that we don't know, stock `generate` runs the model. With `in_step`, as ZeRO-3 needs,
    all ranks make the same number of forward passes, and each must call `wait_for_the_others` when it is done.
    """

    def __init__(self, model: Any, stops: list[int], plain: bool = False, in_step: bool = False) -> None:
        self._model, self._stops, self._in_step = model, stops, in_step
        self._config = model_parts.config_of(model)
        self._is_stock = plain or self._config.model_type not in FAMILIES
        self.positions: int = getattr(self._config, "max_position_embeddings", 2**31)  # the most that it can read

    @torch.no_grad()
    def complete(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        seeds: list[int] | None = None,
        on_token: Callable[[int], None] | None = None,
        guides: list[Guide] | None = None,
    ) -> list[Completion]:
        """Return each prompt's answer. `on_token` gets the tokens of a lone prompt's answer as they come."""
        room = max(1, min(max_new_tokens, self.positions - max(map(len, prompts))))
        writer = _Writer(len(prompts), self._stops, sampling, seeds, on_token, guides)
        with self.evaluating():
            if self._is_stock and min(map(min, prompts)) >= 0:  # `generate` can't take a picture's tokens
                self._decode_with_generate(prompts, room, writer)
            else:
                self._decode(prompts, room, writer)
        return writer.completions

    @torch.no_grad()
    def wait_for_the_others(self) -> None:
        """Run empty passes for as long as another rank needs this one's share of the weights."""
        with self.evaluating():
            while self._in_step and collectives.total(0, self._model.device):
                self._model(input_ids=self._tensor([self._stops[:1]]), use_cache=False)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off within the block."""
        if not any(module.training for module in self._model.modules()):  # switching takes ten times as long
            yield
            return
        was_training = self._model.training
        self._model.eval()
        try:
            yield
        finally:
            self._model.train(was_training)

    @property
    def width(self) -> int:
        return self._config.hidden_size

    def can_branch(self, longest: int) -> bool:
        """Whether sequences of up to that length may lie in one row of a cache, kept apart by a mask."""
        return not self._is_stock and self._allows_gaps(longest)

    def new_cache(self) -> DynamicCache:
        return new_cache(self._config, self._model.device)

    @torch.no_grad()
    def logits(self, rows: list[list[int]], positions: Any, cache: DynamicCache | None = None, **inputs: Any) -> Tensor:
        """Run one forward pass, within `evaluating`. Each list or array among its `inputs` is sent as a tensor."""
        self._announce_a_pass()
        sent = self._tokens(rows, positions)
        sent |= {name: value if isinstance(value, int) else self._tensor(value) for name, value in inputs.items()}
        if cache is None:
            return self._model(**pictures.without_default_positions(sent), use_cache=False).logits
        return self._model(**sent, cache=cache, use_cache=True).logits

    def _decode(self, prompts: list[list[int]], room: int, writer: "_Writer") -> None:
        logits, cache, mask, positions = self._read_prompts(prompts, room)
        for written in range(1, room + 1):
            tokens = writer.choose(logits)
            if written == room or all(completion.stopped for completion in writer.completions):
                return
            if (kept := writer.drop_finished_rows(tokens.device)) is not None:
                tokens, mask, positions = _keep_rows(kept, cache, tokens, mask, positions)
            mask, positions = pad(mask, (0, 1), value=1), positions + 1
            logits = self._forward({"input_ids": tokens, "position_ids": positions}, mask, cache)

    def _read_prompts(self, prompts: list[list[int]], room: int) -> tuple[Tensor, DynamicCache, Tensor, Tensor]:
        """Return each row's first logits, the cache, the mask over the cache, and each row's last position.

        Equal prompts are read once. The cache holds the shared prefix, then padding, then the rest of the prompt.
        """
        distinct = sorted(dict.fromkeys(map(tuple, prompts)), key=len, reverse=True)
        allows_gaps = self._allows_gaps(len(distinct[0]) + room)
        shared = shared_length(distinct) if allows_gaps else 0
        cache = self.new_cache()
        rests = [list(prompt[shared:]) for prompt in distinct]
        ids, mask = self._padded(rests)
        mask = pad(mask, (shared, 0), value=1)
        if shared:
            prefix = prompts[0][:shared]
            self._forward(self._tokens([prefix], positions_of(prefix)[:-1]), mask[:1, :shared], cache)
        own = [positions_of(prompt)[shared:-1] for prompt in distinct]
        numbered = np.array([row[:1] * (len(own[0]) - len(row)) + row for row in own])
        held, start = 1, 0
        for rows, end in _passes(rests) if allows_gaps else [(len(rests), len(rests[0]))]:
            if shared or start:  # a row that joins copies the first: its mask hides all of that but the prefix
                cache.reorder_cache(self._tensor([*range(held)] + [0] * (rows - held)))
            tokens = self._tokens([row[start:end] for row in ids[:rows]], numbered[:rows, start:end])
            logits = self._forward(tokens, mask[:rows, : shared + end], cache)
            held, start = rows, end
        positions = self._tensor(numbered[:, -1:])
        places = [distinct.index(tuple(prompt)) for prompt in prompts]
        if places != list(range(len(prompts))):
            logits, mask, positions = _keep_rows(self._tensor(places), cache, logits, mask, positions)
        return logits, cache, mask, positions

    def _allows_gaps(self, longest: int) -> bool:
        """Whether padding may stand in the middle of a row. What stands in the way of packing forbids that too."""
        return fast_path.predict_fast_path(self._config, longest, self._is_stock).packing

    def _tokens(self, rows: list[list[int]], positions: Any) -> dict[str, Any]:
        """Return the model's inputs for some rows of ids, which may hold pictures, on its device."""
        inputs = pictures.model_inputs(rows, positions)
        return {name: one.to(self._model.device) if torch.is_tensor(one) else one for name, one in inputs.items()}

    def _forward(self, tokens: dict[str, Any], mask: Tensor, cache: DynamicCache) -> Tensor:
        self._announce_a_pass()
        return self._model(**tokens, attention_mask=mask, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]

    def _announce_a_pass(self, *_: Any) -> None:
        if self._in_step:
            collectives.total(1, self._model.device)

    def _decode_with_generate(self, prompts: list[list[int]], room: int, writer: "_Writer") -> None:
        ids, mask = self._padded(prompts)
        base = model_parts.base_of(self._model)
        # `generate` fills a config's gaps from the model's own, and Qwen's samples and penalises repeats.
        own_config, base.generation_config = base.generation_config, GenerationConfig()
        try:
            with base.register_forward_pre_hook(self._announce_a_pass):
                self._model.generate(
                    input_ids=self._tensor(ids),
                    attention_mask=mask,
                    max_new_tokens=room,
                    eos_token_id=self._stops,
                    pad_token_id=self._stops[0],
                    logits_processor=[_ChosenBy(writer)],
                    use_cache=True,
                    synced_gpus=False,
                )
        finally:
            base.generation_config = own_config

    def _padded(self, rows: list[list[int]]) -> tuple[list[list[int]], Tensor]:
        """Return the rows padded on the left, and the mask of their real tokens."""
        width = max(map(len, rows))
        ids = [[self._stops[0]] * (width - len(row)) + row for row in rows]
        return ids, self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])

    def _tensor(self, numbers: list[Any] | np.ndarray) -> Tensor:
        return torch.tensor(numbers, device=self._model.device)


class NotANumber(UserError):
    """The model's output is NaN or infinite."""


def require_finite(value: float) -> float:
    """Return a loss or a log-probability, or refuse it if it is NaN or infinite."""
    if not math.isfinite(value):
        raise NotANumber(
            "The model's output is not a number. Under fp16 that is an overflow: use --dtype bf16 or fp32. Otherwise "
            "try --plain and, in a tool, --batch_size 1. If it lasts, the weights are damaged."
        )
    return value


class _Writer:
    """Chooses each row's next token, and keeps what the rows have written."""

    def __init__(
        self,
        rows: int,
        stops: list[int],
        sampling: Sampling,
        seeds: list[int] | None,
        on_token: Callable[[int], None] | None,
        guides: list[Guide] | None,
    ) -> None:
        self.completions = [Completion() for _ in range(rows)]
        self._stops, self._sampling, self._on_token, self._guides = stops, sampling, on_token, guides
        self._generators = [random.Random(seeds[row] if seeds else None) for row in range(rows)]
        self._rows = list(range(rows))  # those that are still in the batch
        self._draws = torch.empty(0, rows)  # for each of their next tokens, a number in (0, 1]

    def choose(self, logits: Tensor) -> Tensor:
        """Add a token to each row in the batch, and return the tokens as a column. It reads from the device once."""
        temperature, logits = self._sampling.temperature, logits.float()
        tempered = (logits / temperature if temperature else logits).log_softmax(-1)
        chosen = (self._draw(tempered) if temperature else tempered.argmax(-1))[:, None]
        logprobs = logits.log_softmax(-1) if temperature and not self._sampling.tempers_logprobs else tempered
        both = torch.cat([chosen.float(), logprobs.gather(1, chosen)], 1).tolist()  # fp32 holds any token's id
        if self._guides:
            both = [self._guided(self._guides, place, pair, logprobs) for place, pair in enumerate(both)]
            chosen = torch.tensor([[int(token)] for token, _ in both], device=chosen.device)
        for row, (token, logprob) in zip(self._rows, both, strict=True):
            self._add(self.completions[row], int(token), logprob)
        return chosen

    def _guided(self, guides: list[Guide], place: int, chosen: list[float], logprobs: Tensor) -> list[float]:
        """Return a row's chosen token with its log-probability or, if its guide refuses that, the best allowed one."""
        row, (token, logprob) = self._rows[place], chosen
        require_finite(logprob)
        if self.completions[row].stopped or guides[row].accepts(int(token)):
            return chosen
        of_the_row = logprobs[place].cpu().numpy()
        best = guides[row].take_the_best(of_the_row)
        return [best, float(of_the_row[best])]

    def drop_finished_rows(self, device: torch.device) -> Tensor | None:
        """Take the rows that have stopped out of the batch. Return the places of the others, or None if none has."""
        places = [place for place, row in enumerate(self._rows) if not self.completions[row].stopped]
        if len(places) == len(self._rows):
            return None
        kept, self._rows = torch.tensor(places, device=device), [self._rows[place] for place in places]
        if len(self._draws):
            self._draws = self._draws.index_select(1, kept)
        return kept

    def _draw(self, logprobs: Tensor) -> Tensor:
        if not len(self._draws):
            numbers = [[1 - self._generators[row].random() for row in self._rows] for _ in range(_DRAWN_AHEAD)]
            self._draws = torch.tensor(numbers, device=logprobs.device)
        draws, self._draws = self._draws[0, :, None], self._draws[1:]
        weights = logprobs.exp()
        if top_k := self._sampling.top_k:
            weights = weights * (weights >= _least_weight(weights, top_k, self._sampling.top_p))
        totals = weights.cumsum(1)
        return (totals < draws * totals[:, -1:]).sum(1)

    def _add(self, completion: Completion, token: int, logprob: float) -> None:
        if completion.stopped:  # stock `generate` runs a finished row on
            return
        completion.logprobs.append(require_finite(logprob))
        completion.stopped = token in self._stops
        if completion.stopped:
            completion.stop_id = token
        else:
            completion.ids.append(token)
            if self._on_token:
                self._on_token(token)


def _least_weight(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Return, as a column, each row's lowest weight that may be drawn."""
    best = weights.topk(min(top_k, weights.shape[1])).values
    totals = best.cumsum(1)
    return best.gather(1, (totals < top_p * totals[:, -1:]).sum(1, keepdim=True))


class _ChosenBy(LogitsProcessor):
    """Makes stock `generate` take the tokens that a writer chooses."""

    def __init__(self, writer: _Writer) -> None:
        self._writer = writer

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter_(1, self._writer.choose(scores), 1.0)


def shared_length(prompts: list[tuple[int, ...]]) -> int:
    """Return how many first tokens several prompts share. Each keeps one of its own, for its first logits."""
    first, last, most = min(prompts), max(prompts), min(map(len, prompts)) - 1
    return next((i for i in range(most) if first[i] != last[i]), most) if len(prompts) > 1 else 0


def _passes(rows: list[list[int]]) -> Iterator[tuple[int, int]]:
    """Yield, for each pass over rows that come longest first, how many of them it reads, and up to which column.

    The rows are padded on the left, so the shorter ones can sit out the first columns.
    """
    width, start = len(rows[0]), 0
    for longer, row in enumerate(rows):
        padding = width - len(row)
        if (len(rows) - longer) * (padding - start) >= _PADDING_WORTH_A_PASS:
            yield longer, padding
            start = padding
    yield len(rows), width


def _keep_rows(rows: Tensor, cache: DynamicCache, *tensors: Tensor) -> list[Tensor]:
    """Leave just these rows in the cache, and return them of each tensor. A row may be named several times."""
    cache.reorder_cache(rows)
    return [tensor.index_select(0, rows) for tensor in tensors]
