"""Machines that share no folder, and runs that go on with other cards, each against a run that nothing disturbed."""

import functools
import shutil

import pytest

from ascend_recipes.runs.folder import checkpoint
from tests.helpers import support, warm
from tests.helpers.reference import assert_close
from tests.helpers.support import DPO, FULL, RECIPE, losses, recipe_flags
from tests.recipes.test_ranks import ROWS, STEPS, TWO, summary, weights
from tests.stand_ins import clusters

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags_for(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    chats, pairs = (
        support.write_jsonl(folder / "a.jsonl", ROWS),
        support.write_jsonl(folder / "b.jsonl", support.pairs(16)),
    )

    def flags(recipe, config, dropout, out, *more):
        of_lora = [] if recipe == FULL else ["--lora_dropout", dropout]
        more = [*STEPS, *TWO, *of_lora, "--deepspeed", config, "--load_best_model_at_end", "--report_to", "none", *more]
        return recipe_flags(model_folder, pairs if recipe == DPO else chats, out, *more)

    return flags


@pytest.fixture(scope="module")
def undisturbed(flags_for, tmp_path_factory):
    @functools.cache
    def run(recipe, config, dropout):
        out = tmp_path_factory.mktemp("undisturbed") / "out"
        ended = support.launch(flags_for(recipe, config, dropout, out), recipe=recipe, NPROC="2", **warm.variables())
        assert ended.returncode == 0, ended.stderr
        return out

    return run


@pytest.fixture(scope="module")
def apart():
    with clusters.namespaces() as inside:
        yield inside


def assert_all_finished(ends):
    assert [ended.returncode for ended in ends] == [0, 0], "\n".join(ended.stderr for ended in ends)


def assert_all_stopped(ends, *said):
    for ended, words in zip(ends, said, strict=True):
        assert (ended.returncode, words in ended.stderr, "Traceback" in ended.stderr) == (1, True, False), ended.stderr


@pytest.mark.parametrize(
    ("recipe", "config"),
    [(RECIPE, "none"), (DPO, "none"), (FULL, "zero2"), (FULL, "zero3")],
    ids=["lora", "dpo", "full-zero2", "full-zero3"],
)
def test_killed_on_one_machine_and_on_both_it_resumes_exactly(recipe, config, flags_for, undisturbed, apart, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    launch = functools.partial(
        clusters.launch, lambda own: flags_for(recipe, config, 0.3, folders[own]), recipe, inside=apart
    )
    assert_all_stopped(launch(fault="SIGKILL 3 1"), "Another process of this run has ended", "ended by SIGKILL")
    assert all(ended.returncode for ended in launch(fault="SIGKILL 5 all"))
    if config == "none":  # the second machine holds nothing, so another may take its place
        assert not list(folders[1].glob("checkpoint-*"))
        shutil.rmtree(folders[1])
    ends = launch()
    assert_all_finished(ends)
    assert all("checkpoint-4." in ended.stderr.partition("Continuing from")[2] for ended in ends)
    assert losses(folders[0]) == losses(undisturbed(recipe, config, 0.3))
    assert_close(weights(folders[0]), weights(undisturbed(recipe, config, 0.3)), tolerance=0)
    left = {path.name for path in folders[1].iterdir()}
    assert left == ({"run.json"} if config == "none" else {"run.json", "checkpoint-6"})
    assert not (folders[0] / ".resuming").exists()


def test_lost_shards_swapped_machines_and_a_full_disk_cost_no_checkpoint(flags_for, undisturbed, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"

    def launch(*folders, **more):
        return clusters.launch(lambda own: flags_for(FULL, "zero2", 0.3, folders[own]), FULL, **more)

    assert_all_stopped(launch(first, second, fault="full_disk 4 1"), "Another process", "The disk is full")
    assert_all_stopped(launch(second, first), *["give it NODE_RANK=0 again"] * 2)
    assert_all_stopped(launch(first, tmp_path / "empty"), *["the shards of rank 1 are missing or damaged"] * 2)
    assert_all_stopped(launch(tmp_path / "unmounted", second), *["check machine 0's --output_dir"] * 2)
    assert [path.name for path in checkpoint.whole_in(first)] == ["checkpoint-2"]

    # On two cards of each machine, so the shards are gathered, converted and sent back.
    assert_all_finished(launch(first, second, cards=2))
    assert summary(first)["world_size"] == 4
    assert losses(first) == pytest.approx(losses(undisturbed(FULL, "zero2", 0.3)), abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "config"),
    [(RECIPE, "none"), (RECIPE, "zero2"), (FULL, "zero2"), (FULL, "zero3")],
    ids=["lora", "lora-zero2", "full-zero2", "full-zero3"],
)
def test_the_same_command_goes_from_two_cards_to_one_and_back(recipe, config, flags_for, undisturbed, tmp_path):
    dropout = 0.3 if recipe == FULL else 0  # which full tuning lacks, so the earlier run serves again
    flags = flags_for(recipe, config, dropout, tmp_path / "out")
    for cards, fault, said in (
        (2, "SIGKILL 3 0", "ended by SIGKILL"),
        (1, "SIGTERM 4 0", "The run began on 2 cards, and keeps its step of 6 samples on 1."),
        (2, "none 0 0", "Continuing from"),
    ):
        ended = support.launch_with_fault(fault, recipe, flags, cards, **warm.variables())
        assert said in ended.stderr and "Traceback" not in ended.stderr, ended.stderr
    assert ended.returncode == 0, ended.stderr
    assert losses(tmp_path / "out") == pytest.approx(losses(undisturbed(recipe, config, dropout)), abs=1e-5)
    assert_close(weights(tmp_path / "out"), weights(undisturbed(recipe, config, dropout)))
