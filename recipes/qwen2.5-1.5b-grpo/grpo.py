"""GRPO: an answer is made likelier if its reward is above its group's mean, and less likely if it is below."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch

from common import recipe
from common.objectives import MISMATCH, LossSum, PolicyGradient, ScoredTargets, Sequence

_EPSILON = 1e-4  # added to a group's standard deviation
_HIGHEST_CORRECTION = 2.0  # of a token that a server sampled, so that no rare one outweighs the rest


@dataclass(frozen=True, kw_only=True)
class GRPO(PolicyGradient):
    """The fields are flags. A run that is resumed must keep them."""

    num_generations: int
    max_new_tokens: int
    temperature: float = 1.0
    beta: float = 0.0
    mask_truncated: bool = False
    reference: str = ""  # with `beta`, a hash of the adapter that the run starts from
    name = "grpo"
    metrics = ("kl", "mismatch", "served_tokens")

    @classmethod
    def of(cls, flags: recipe.Flags) -> "GRPO":
        return cls(
            num_generations=flags.num_generations,
            max_new_tokens=flags.max_new_tokens,
            temperature=flags.temperature,
            beta=flags.beta,
            mask_truncated=flags.mask_truncated,
            reference=recipe.hash_of_the_start(flags) if flags.beta else "",
        )

    def settings(self) -> dict[str, Any]:
        return dict(vars(self))

    def advantages(self, rewards: list[float | None]) -> list[float]:
        known = [reward for reward in rewards if reward is not None]
        if len(set(known)) < 2:
            return [0.0] * len(rewards)
        mean, spread = fmean(known), stdev(known) + _EPSILON
        return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    def has_gradient(self, sequence: Sequence) -> bool:
        return self.needs_reference or sequence.extras["advantage"] != 0

    def loss_sum(self, scored: ScoredTargets) -> LossSum:
        logprobs = scored.logprobs
        # The ratio to the policy that sampled. With one update for each batch, that is this one: the ratio is 1 and
        # needs no clipping, and its gradient is that of the log-probability.
        ratio = torch.exp(logprobs - logprobs.detach())
        losses = -ratio * scored.for_each_target("advantage")
        metrics = dict.fromkeys(self.metrics, logprobs.new_zeros(()))
        if "sampler_logprobs" in scored.sequences[0].extras:  # a server computes a little differently
            mismatch = logprobs.detach() - scored.for_each_target("sampler_logprobs")
            losses = losses * mismatch.exp().clamp(max=_HIGHEST_CORRECTION)
            metrics |= {"mismatch": mismatch.abs().sum(), "served_tokens": ratio.sum()}
        if self.needs_reference:
            difference = scored.for_each_target("reference_logprobs") - logprobs
            kl = ratio * (difference.exp() - difference - 1)
            losses, metrics["kl"] = losses + self.beta * kl, kl.sum()
        return LossSum(losses.sum(), metrics)

    def logged(self, means: dict[str, float]) -> dict[str, float]:
        logged = {"kl": means["kl"]} if self.needs_reference else {}
        if means["served_tokens"]:
            logged[MISMATCH] = means["mismatch"] / means["served_tokens"]
        return logged
