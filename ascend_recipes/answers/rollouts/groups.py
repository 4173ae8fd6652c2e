"""Rollouts with their rewards, and the metrics of some groups of them, under TRL's names."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from ascend_recipes.answers.generation.decoding import Completion
from ascend_recipes.answers.judging.reward_prompts import Prompt
from ascend_recipes.answers.judging.rewards import Rewarded
from ascend_recipes.data.batches.packing import IGNORE, Sequence


@dataclass(frozen=True)
class Rollout:
    completion: Completion
    reward: Rewarded

    @property
    def ids(self) -> list[int]:
        return self.completion.sampled_ids


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float | None]:
        return [rollout.reward.total for rollout in self.rollouts]

    @property
    def has_signal(self) -> bool:
        """Whether some of its answers are better than others."""
        return len(set(self.rewards) - {None}) > 1

    def sequence(self, answer_ids: list[int], **extras: Any) -> Sequence:
        """Return the prompt and these ids as one sequence, in which the ids are the targets."""
        prompt, answer = array("i", self.prompt.ids), array("i", answer_ids)
        return Sequence(prompt + answer, array("i", [IGNORE]) * len(prompt) + answer, extras)


def describe(groups: list[Group]) -> dict[str, float]:
    """Return what is logged of these groups. Of single answers, as in an evaluation, there is no group to describe."""
    rollouts, values = [rollout for group in groups for rollout in group.rollouts], defaultdict(list)
    for rollout in rollouts:
        named = {f"rewards/{name}/mean": value for name, value in rollout.reward.by_function.items()}
        named |= rollout.reward.metrics | {"reward": rollout.reward.total}
        named |= {"completions/mean_length": len(rollout.ids)}
        named |= {"completions/clipped_ratio": not rollout.completion.stopped}
        for name, value in named.items():
            if value is not None:
                values[name].append(value)
    found = {name: fmean(some) for name, some in values.items()}
    if len(rollouts) > len(groups):
        found["reward_std"] = stdev(values["reward"]) if len(values["reward"]) > 1 else 0.0
        found["frac_reward_zero_std"] = fmean(not group.has_signal for group in groups)
        found["completions/max_length"] = max(values["completions/mean_length"])
        # An estimate: the surprise at a sampled token has the entropy as its mean.
        found["entropy"] = -fmean(logprob for rollout in rollouts for logprob in rollout.completion.logprobs)
    return found
