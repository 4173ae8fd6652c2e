"""Drawing rollouts from the model that is being trained, in this process."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from transformers.integrations import is_deepspeed_zero3_enabled

from ascend_recipes.answers.generation.decoding import Completion, Decoder
from ascend_recipes.answers.generation.sampling import Sampling
from ascend_recipes.answers.judging.reward_prompts import Prompt

# The limits of one batch. Those in pieces shrink with --micro_batch_tokens, which the plan can then advise.
_MOST_ROWS = 256
_PIECES_CACHED = 32  # a cached token takes far less memory than a trained one
_PIECES_READ = 4  # of the prompts, in their first pass


@dataclass(frozen=True)
class RolloutOptions:
    """How rollouts are drawn. Each field holds the flag of the same name."""

    num_generations: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0


@dataclass(frozen=True)
class Draw:
    """A prompt, and the seed of its rollouts. The nth of them has that seed plus n, as in vLLM."""

    prompt: Prompt
    seed: int

    @classmethod
    def for_a_step(cls, prompts: list[Prompt], seed: int, step: int) -> list["Draw"]:
        """Seed each prompt by its place in the whole step, so that it does not matter which rank draws it."""
        generator = random.Random(f"{seed}/{step}")
        return [cls(prompt, generator.getrandbits(30)) for prompt in prompts]


class Sampler(Protocol):
    """The model in this process, or a server."""

    def using(self, model: Any, step: int) -> contextlib.AbstractContextManager[None]:
        """Sample from these weights inside the block. All ranks enter and leave it together."""

    def sample(self, draws: list[Draw], options: RolloutOptions) -> list[list[Completion]]:
        """Return each prompt's answers."""


def prompts_at_once(longest_prompt: int, options: RolloutOptions, piece_tokens: int) -> int:
    """Return how many prompts are answered in one batch. A group is never split, since it shares its prompt."""
    cached = options.num_generations * (longest_prompt + options.max_new_tokens)
    limits = (_PIECES_CACHED * piece_tokens // cached, _PIECES_READ * piece_tokens // longest_prompt)
    return max(1, min(*limits, _MOST_ROWS // options.num_generations))


class InProcess:
    """A `Sampler` that needs no server."""

    def __init__(self, stops: list[int], piece_tokens: int, plain: bool) -> None:
        self._stops, self._piece_tokens, self._plain = stops, piece_tokens, plain

    @contextlib.contextmanager
    def using(self, model: Any, step: int) -> Iterator[None]:
        self._decoder = Decoder(model, self._stops, self._plain, in_step=is_deepspeed_zero3_enabled())
        yield

    def sample(self, draws: list[Draw], options: RolloutOptions) -> list[list[Completion]]:
        try:
            return self._in_batches(draws, options)
        finally:
            self._decoder.wait_for_the_others()

    def _in_batches(self, draws: list[Draw], options: RolloutOptions) -> list[list[Completion]]:
        size, answers = options.num_generations, dict[int, list[Completion]]()
        waiting = sorted(range(len(draws)), key=lambda index: -len(draws[index].prompt.ids))
        while waiting:
            at_once = prompts_at_once(len(draws[waiting[0]].prompt.ids), options, self._piece_tokens)
            batch, waiting = waiting[:at_once], waiting[at_once:]
            prompts = [draws[index].prompt.ids for index in batch for _ in range(size)]
            seeds = [draws[index].seed + number for index in batch for number in range(size)]
            sampling = Sampling(options.temperature, tempers_logprobs=True)
            written = self._decoder.complete(prompts, options.max_new_tokens, sampling, seeds)
            answers |= {index: written[place * size : (place + 1) * size] for place, index in enumerate(batch)}
        return [answers[index] for index in range(len(draws))]
