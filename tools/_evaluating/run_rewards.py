"""The rewards that an evaluation scores with. Code that only a run's summary names is never run."""

from argparse import Namespace
from pathlib import Path

from transformers import TrainerState

from ascend_recipes.answers.judging import reward_code, reward_functions
from ascend_recipes.answers.judging.reward_functions import RewardFunction
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.base.commands import quoted
from ascend_recipes.base.console import UserError, printable
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.runs.results.finished_run import FinishedRun


def load(run: FinishedRun, options: Namespace) -> list[RewardFunction]:
    """Return the rewards of --reward, or else those that the run learnt from, if it did."""
    if options.reward:
        return reward_functions.load(options.reward, options.reward_weights)
    if not run.kind.model_answers:
        return []
    if not (named := run.settings.get("reward")):
        raise UserError("A merged model does not keep your own reward functions. Give them again with --reward.")
    weights = options.reward_weights or run.settings["reward_weights"]
    for flag in named:
        if doubt := _why_not_to_run(flag):
            words = ["--reward", *named]
            if not options.reward_weights and set(weights or [1]) != {1}:
                words += ["--reward_weights", *weights]
            raise UserError(printable(f"{doubt} {' '.join(map(quoted, words))}"))
    return reward_functions.load(named, weights)


def _why_not_to_run(flag: str) -> str:
    """Return cause and remedy, unless `flag` is a score, or code that this user has trained with as it now is."""
    if flag in reward_functions.SCORES:
        return ""
    file = Path(flag.rpartition(":")[0] or flag)
    if not file.is_file():
        return f"The reward's file {file} is not there. Add this flag, with the path that it now has:"
    versions = reward_code.trained_versions(flag)
    if reward_code.version_of(reward_code.hashes_of(file)) in versions:
        return ""
    if versions:
        cause = f"{file}, or a module beside it, has changed since you trained with it."
    else:
        cause = f"The run names the reward file {file}, and there is no record here that you trained with it."
    return f"{cause} Evaluating would run its code. Read it and, if you trust it, add:"


def try_on(samples: Samples, functions: list[RewardFunction], run: FinishedRun) -> Rewards:
    """Return the rewards, which are called as at the run's last step."""
    steps = run.summary.get("steps", 1)
    state = TrainerState(global_step=steps, max_steps=steps)
    return Rewards(functions, [samples], run.tokenizer(), state, run.summary.get("reward_calls"))
