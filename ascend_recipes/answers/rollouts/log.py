"""What a run tells of its rollouts: `rollouts.jsonl`, and warnings that it has little to learn from."""

import json
import os
from collections import deque
from pathlib import Path

from ascend_recipes.answers.rollouts import groups
from ascend_recipes.answers.rollouts.groups import Group
from ascend_recipes.answers.rollouts.sampling import RolloutOptions
from ascend_recipes.base import private
from ascend_recipes.base.console import say

FILE = "rollouts.jsonl"
_GROUPS_JUDGED = 16  # the latest ones, or else all of a larger step
_NEARLY_ALL, _MOST = 0.9, 0.5


def forget_after(folder: Path, last_step: int) -> None:
    """Cut the file after that step's lines, so that a resumed run's is the same as an uninterrupted one's."""
    path, kept = folder / FILE, 0
    path.touch(mode=0o600)
    with path.open("rb") as lines:
        for line in lines:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > last_step:
                    break
            except (ValueError, KeyError, TypeError):  # a power cut has left it unfinished
                break
            kept += len(line)
    os.truncate(path, kept)


def append(folder: Path, step: int, drawn: list[Group], advantages: list[list[float]]) -> None:
    """Write a line for each rollout."""
    with private.open_for_writing(folder / FILE, "a", errors="backslashreplace") as out:
        for group, of_the_group in zip(drawn, advantages, strict=True):
            for rollout, advantage in zip(group.rollouts, of_the_group, strict=True):
                line = {
                    "step": step,
                    "row": group.prompt.place,
                    "completion": rollout.reward.text,
                    "reward": rollout.reward.total,
                    "advantage": advantage,
                    "rewards": rollout.reward.by_function,
                    **({"extra": rollout.reward.extra} if rollout.reward.extra else {}),
                    "prompt_ids": group.prompt.ids,
                    "completion_ids": rollout.ids,
                }
                print(json.dumps(line, ensure_ascii=False, default=str), file=out)


class Warnings:
    """Says once that nearly all groups have equal rewards, and once that most answers are cut off."""

    def __init__(self, options: RolloutOptions) -> None:
        self._options, self._earlier, self._said = options, deque[Group](maxlen=_GROUPS_JUDGED), set[str]()

    def consider(self, drawn: list[Group], step: int, is_the_last: bool) -> None:
        self._earlier.extend(drawn)
        latest = drawn if len(drawn) > _GROUPS_JUDGED else list(self._earlier)
        if len(latest) < _GROUPS_JUDGED and not is_the_last:
            return
        found, start = groups.describe(latest), f"Warning at step {step}"
        if found["frac_reward_zero_std"] >= _NEARLY_ALL and "equal" not in self._said:
            self._said.add("equal")
            mean = f"The mean reward is {found['reward']:.3g}." if "reward" in found else "No reward applies to them."
            say(
                f"{start}: in {found['frac_reward_zero_std']:.0%} of the groups, all answers have equal rewards, and "
                f"such a group teaches nothing. {mean} Read some in {FILE}. If they are all wrong, start from a "
                "supervised run with --adapter, reward a part of the task too, or raise --num_generations. If they "
                "are all right, the model needs harder rows. If they are all alike, raise --temperature. Any "
                "such change needs a new --output_dir."
            )
        if found["completions/clipped_ratio"] > _MOST and "cut" not in self._said:
            self._said.add("cut")
            say(
                f"{start}: {found['completions/clipped_ratio']:.0%} of the answers are cut off at "
                f"{self._options.max_new_tokens:,} tokens, so the reward never sees their end. Raise --max_new_tokens, "
                "in a new --output_dir, or ask for a short answer with --system."
            )
