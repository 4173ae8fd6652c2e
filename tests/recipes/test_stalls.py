"""Runs that hang: each says what it waits for, and ends on a signal or at its limit."""

import pytest

from tests.helpers import support, warm
from tests.helpers.support import GRPO, RECIPE, recipe_flags
from tests.stand_ins import clusters

pytestmark = pytest.mark.slow
FLAGS = ["--max_steps", 12, "--eval_fraction", 0, "--save_steps", 99, "--report_to", "none"]
FLAGS += ["--gradient_accumulation_steps", 1]
HANGING_REWARD = """
import os, time

def slow(completions, trainer_state, **_):
    if trainer_state.global_step == 5 and os.environ.get("RANK") == "1":
        time.sleep(600)
    return [float(len(str(one))) for one in completions]
"""


def test_a_reward_that_hangs_is_named_and_the_limit_ends_the_run(model_folder, chats, tmp_path):
    (tmp_path / "mine.py").write_text(HANGING_REWARD)
    flags = [*FLAGS, "--reward", f"{tmp_path}/mine.py:slow", "--max_new_tokens", 2, "--ddp_timeout", 20]
    flags = recipe_flags(model_folder, chats, tmp_path / "out", *flags, "--num_generations", 2)
    ended = support.launch_with_fault("none 0 0", GRPO, flags, 2, LEAST_PATIENCE="6", **warm.variables())
    notice, _, error = ended.stderr.partition("Error: ")
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), ended.stderr
    assert "Step 6 has taken" in notice and "It waits for rank 1." in notice and "is in the reward slow" in notice
    assert "raise --ddp_timeout" in error


def test_sigterm_ends_a_run_in_which_a_rank_hangs(model_folder, chats, tmp_path):
    flags = recipe_flags(model_folder, chats, tmp_path / "out", *FLAGS)
    ended = support.launch_with_fault("hang_with_sigterm 6 1", RECIPE, flags, 2, LEAST_PATIENCE="6")
    assert (ended.returncode, ended.stderr.count("Stopped without saving")) == (143, 1), ended.stderr
    assert "It waits for rank 1." in ended.stderr


def test_with_the_link_down_each_machine_gives_a_notice_and_then_the_cause(model_folder, chats, tmp_path):
    """The launcher has to find the interface too: neither machine's name resolves to the link's address."""

    def flags_of(machine):
        return recipe_flags(model_folder, chats, tmp_path / str(machine), *FLAGS, "--ddp_timeout", 30)

    with clusters.namespaces() as inside:
        ends = clusters.launch(flags_of, fault="link_down 6 1", inside=inside, LEAST_PATIENCE="10")
    for ended, other in zip(ends, (1, 0), strict=True):
        notice, _, error = ended.stderr.partition("Error: ")
        assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), ended.stderr
        assert f"It waits for rank {other}, from which no word comes" in notice, ended.stderr
        assert "The network between the machines may be down" in error
