"""What the tests of learning from a reward share."""

import random
from collections import defaultdict

from tests.helpers import support, tiny
from tests.helpers.support import GRPO, recipe_flags

RATE = 0.05
SGD = ["--optim", "sgd", "--learning_rate", RATE, "--max_grad_norm", 0, "--report_to", "none"]
SHORT = ["--num_generations", 4, "--max_new_tokens", 7]
# The first prompt's group always has equal rewards, and each group's last answer has none.
REWARDS = """
def checksum(prompts, completion_ids, **_):
    rewards = [0.1 if prompt.startswith("0 ") else sum(ids) % 7 / 3 for prompt, ids in zip(prompts, completion_ids)]
    return [None if number % 4 == 3 else reward for number, reward in enumerate(rewards)]

def low_ids(completion_ids, **_):
    return [sum(token < 256 for token in ids) / len(ids) for ids in completion_ids]

def constant(completions, **_):
    return [1 / 3] * len(completions)
"""


def stopping_model(folder, *args, **sizes):
    return tiny.end_answers_often(tiny.save_model(folder, *args, **sizes))


def prompts(count):
    rng = random.Random(0)
    return [{"prompt": f"{number} {support.sentence(rng)}"} for number in range(count)]


def files(folder, rows):
    """The data, and the start of a value for --reward."""
    (folder / "mine.py").write_text(REWARDS)
    return support.write_jsonl(folder / "rows.jsonl", rows), f"{folder / 'mine.py'}:"


def train(model, rows, out, *flags, **options):
    return support.train(model, rows, out, *flags, recipe=GRPO, **options)


def refusal(model, rows, out, *flags):
    return support.refusal(GRPO / "train.py", *recipe_flags(model, rows, out, *flags))


def metrics(run):
    return support.read_jsonl(run / "metrics.jsonl")


def rollouts(run):
    """For each step, the lines of each prompt."""
    by_step = defaultdict(lambda: defaultdict(list))
    for line in support.read_jsonl(run / "rollouts.jsonl"):
        by_step[line["step"]][tuple(line["prompt_ids"])].append(line)
    return by_step
