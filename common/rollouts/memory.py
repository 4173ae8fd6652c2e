"""The memory of a run that generates what it trains on. It is planned for answers that all reach their limit."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ascend_recipes.answers.generation.key_cache import SPARE_TOKENS
from ascend_recipes.answers.rollouts.sampling import RolloutOptions, prompts_at_once
from ascend_recipes.base.parser import pick
from ascend_recipes.devices.hardware import Device
from ascend_recipes.memory.formulas import Estimate, MemoryFormula, ModelShape, Setup
from ascend_recipes.memory.workload import PassSize, Workload
from common.recipe import Inputs

_COPIES_OF_THE_LOGITS = 5  # in fp32, while a token is drawn


def of_rollouts(inputs: Inputs) -> Callable[..., MemoryFormula]:
    """Return what `recipe.start` takes as `memory`."""
    flags, options = inputs.settings, pick(RolloutOptions, inputs.settings)

    # The family's formula comes second, so that it describes the layers.
    of_the_family = type("RolloutMemory", (RolloutMemory, inputs.family.memory), {})

    def formula(shape: ModelShape, prompts: Workload, device: Device, optimizer: str, **others: Any) -> MemoryFormula:
        return of_the_family(
            shape,
            _with_rollouts(prompts, inputs.data.longest_prompt, options),
            device,
            optimizer,
            options=options,
            heldout=len(inputs.data.heldout),
            generates=not flags.rollout_endpoint,
            has_reference=bool(flags.beta),
            **others,
        )

    return formula


def _with_rollouts(prompts: Workload, longest_prompt: int, options: RolloutOptions) -> Workload:
    """Return the workload of these prompts, each with its group of answers."""
    most, size, length = prompts.per_card_max, options.num_generations, options.max_new_tokens
    distinct, whole = (min(tokens, most.segments * longest_prompt) for tokens in (most.computed, most.keys))
    answers = most.segments * size * length
    step = PassSize(distinct + answers, size * whole + answers, answers, most.segments * size)
    return Workload(longest_prompt + length, step, longest_prompt, longest_prompt, length)


@dataclass(frozen=True, kw_only=True)
class RolloutMemory(MemoryFormula):
    """A step generates, frees its cache, and then trains, so its peak is the larger of the two."""

    options: RolloutOptions = field(default_factory=RolloutOptions)
    heldout: int = 0  # prompts, which are answered once each
    generates: bool = True
    has_reference: bool = False
    other_remedies = "A lower --max_new_tokens or --num_generations also needs less."

    def largest_pass(self, setup: Setup) -> PassSize:
        return super().largest_pass(self._uncut(setup))

    def estimate(self, setup: Setup) -> Estimate:
        training = super().estimate(self._uncut(setup))
        reference = 8 * self.shape.trained if self.has_reference else 0  # the adapter as it started, and a copy
        parts = training.parts | {"generation": self._generation(setup) if self.generates else 0}
        parts["weights"] += reference
        generating = sum(parts[name] for name in ("weights", "gradients", "optimizer", "buffers", "generation"))
        return replace(training, parts=parts, peak=max(training.peak + reference, generating))

    def _uncut(self, setup: Setup) -> Setup:
        """`--max_length` limits only the prompts."""
        return replace(setup, max_length=self.workload.longest)

    def _generation(self, setup: Setup) -> int:
        """Return the bytes of the larger batch: one of a step's groups, or one of held-out prompts."""
        in_a_step = self.workload.per_card_max.segments // self.options.num_generations
        batches = []
        for options, most in ((self.options, in_a_step), (replace(self.options, num_generations=1), self.heldout)):
            prompts = prompts_at_once(self.workload.longest_prompt, options, setup.micro_batch_tokens)
            batches.append(self._batch(setup, min(prompts, most), options.num_generations))
        return max(batches)

    def _batch(self, setup: Setup, prompts: int, answers_each: int) -> int:
        shape, width, prompt = self.shape, self.device.dtype.itemsize, self.workload.longest_prompt
        hidden, _, _, inner = shape.widths
        rows, length = prompts * answers_each, self.workload.longest + SPARE_TOKENS
        # One layer's keys and values are copied as the cache grows or drops rows.
        cached = rows * length * width * (shape.layers + 1) * shape.keys_and_values
        decoding = cached + rows * shape.config.vocab_size * 4 * _COPIES_OF_THE_LOGITS
        read = prompt * (prompts if self.path(setup).chunked_loss else rows)  # stock `generate` reads every row's
        scores = 0 if self.device.has_fused_attention else 3 * 4 * shape.config.num_attention_heads * prompt
        mask = (1 + width) * prompt
        for_each_token = width * (shape.layers * shape.keys_and_values + 4 * inner + 4 * hidden) + mask + scores
        return max(decoding, read * for_each_token)
