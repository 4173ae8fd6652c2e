"""The recipe for pictures, against stock transformers with its own processors, one sample at a time."""

import functools
import random
import shutil

import pytest
import torch
from transformers import BitsAndBytesConfig

from ascend_recipes.models.towers.tower import Tower
from tests.helpers import ascend, pictures, proof, results, support, warm
from tests.helpers.pictures import FAMILIES, MOST_TOKENS, QWEN, RECIPE, row
from tests.helpers.reference import random_step, with_lora

SIZE = ["--max_image_tokens", MOST_TOKENS]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: pictures.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return pictures.six_rows(tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="module")
def first_steps(models, six, tmp_path_factory):
    return functools.cache(lambda family: pictures.first_step(models(family), six, tmp_path_factory.mktemp("first")))


@pytest.fixture
def tower_runs(monkeypatch):
    """A list that grows whenever the tower runs."""
    runs, call = [], Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda tower, pixels: runs.append(1) or call(tower, pixels))
    return runs


WAYS = {
    "fast": ["--micro_batch_tokens", 2048],
    "plain": ["--plain"],
    "in small pieces": ["--micro_batch_tokens", 16, "--recompute", "all"],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_step_equals_stock_transformers(family, way, first_steps, tmp_path):
    step = first_steps(family)
    summary = pictures.train(step.model, step.rows, tmp_path, *step.flags(), *WAYS[way])
    step.assert_taken_in(tmp_path)
    if way == "fast" and family != "qwen3_5":  # whose pieces are padded, as for text
        assert summary["fast_paths"] == support.PORTABLE
    assert summary["format_version"] == 3  # or an earlier release would ask it without the pictures


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_random_steps_of_text_equal_stock_transformers(family, seed, models, tmp_path):
    rng, model = random.Random(seed), with_lora(proof.stock_model(models(family)), pictures.IN_THE_TEXT_MODEL)
    proof.check_step(model, random_step(rng, vocabulary=480), tmp_path, [16, 64, 2048][seed], recomputed=seed)


def test_qlora_leaves_the_tower_whole(models, six, tmp_path):
    nf4 = {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["model.visual", "lm_head"]}
    in_four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **nf4)
    step = pictures.first_step(models("qwen3_vl"), six, tmp_path, quantization_config=in_four_bits)
    pictures.train(step.model, six, tmp_path / "run", *step.flags(), "--quantize", "nf4")
    step.assert_taken_in(tmp_path / "run")


def test_questions_on_one_page_cost_one_page_and_other_pages_are_not_shared(models, tmp_path):
    def computed(name, pages):
        for page in set(pages):
            pictures.save(tmp_path / f"{page}.png", page)
        rows = [row([f"{page}.png"], f"<image>{number}", "late") for number, page in enumerate(pages)]
        data = support.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        return pictures.train(models("qwen3_vl"), data, tmp_path / name, "--eval_fraction", 0)["computed_tokens"]

    of_a_page = 5 * 3 + 1  # its grid, and the token that closes it
    assert computed("four", [0, 1, 2, 3]) - computed("one", [0, 0, 0, 0]) == 3 * of_a_page


def test_lora_stays_off_the_tower_which_runs_once_for_each_picture(models, tower_runs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ascend_recipes.data.samples.cache.root", lambda: tmp_path / "cache")
    model = models("qwen2_5_vl")  # whose tower has layers with the names of the text model's
    data = support.write_jsonl(tmp_path / "rows.jsonl", pictures.task_rows(tmp_path, 12))
    pictures.train(model, data, tmp_path / "run", "--num_train_epochs", 3, "--lora_targets", "up_proj,q_proj")
    assert len(tower_runs) == 12
    assert "12 pictures, of up to 18 tokens. The tower runs once for each" in capsys.readouterr().err
    assert all(".language_model.layers." in name for name in support.adapter(tmp_path / "run"))
    pictures.train(model, data, tmp_path / "again", "--num_train_epochs", 2)
    assert len(tower_runs) == 12


def test_a_run_resumes_to_the_same_weights_unless_a_picture_has_changed(models, tmp_path):
    model, data = models("qwen3_vl"), support.write_jsonl(tmp_path / "rows.jsonl", pictures.task_rows(tmp_path, 9))
    flags = [*support.EXACT, "--max_steps", 4, "--save_steps", 2, "--gradient_accumulation_steps", 3]
    pictures.train(model, data, tmp_path / "whole", *flags)
    stopped = shutil.copytree(tmp_path / "whole", tmp_path / "stopped", ignore=shutil.ignore_patterns("checkpoint-4"))
    (stopped / "summary.json").unlink()

    pictures.save(tmp_path / "scans/3.png", seed=99)
    argv = support.recipe_flags(model, data, stopped, *flags)  # without the size, which the run remembers
    assert "data" in support.refusal(RECIPE / "train.py", *argv)
    pictures.save(tmp_path / "scans/3.png", seed=3)
    support.train(model, data, stopped, *flags, recipe=RECIPE)
    torch.testing.assert_close(support.adapter(stopped), support.adapter(tmp_path / "whole"))


def test_the_wrong_model_or_recipe_is_named_at_once(models, model_folder, six, chats, tmp_path):
    def refusal(recipe, model, rows):
        return support.refusal(recipe / "train.py", *support.recipe_flags(model, rows, tmp_path / "run"))

    assert "can't be given pictures" in refusal(RECIPE, model_folder, six)
    assert "qwen3-vl-4b-lora" in refusal(support.RECIPE, models("qwen3_vl"), chats)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
@pytest.mark.parametrize("family", QWEN)
def test_a_rank_with_only_text_beside_a_rank_with_pictures(family, stage, models, six, tmp_path):
    with_pictures = row([str(six.parent / "tall.png"), str(six.parent / "a.png")], "<image>late<image>", "my order")
    rows = support.write_jsonl(tmp_path / "two.jsonl", [with_pictures, row([], "where is my parcel", "thanks")])
    step = pictures.first_step(models(family), rows, tmp_path)
    flags = [*step.flags(), *SIZE, "--gradient_accumulation_steps", 1, "--deepspeed", stage, "--image_dir", six.parent]
    argv = support.recipe_flags(step.model, rows, tmp_path / "run", *flags)
    ended = support.launch(argv, recipe=RECIPE, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert results.read(tmp_path / "run/summary.json")["world_size"] == 2
    step.assert_taken_in(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize("family", QWEN)
def test_the_first_step_on_a_simulated_910b(family, first_steps, tmp_path):
    step = first_steps(family)
    run = ascend.train_on_npu(step.model, step.rows, tmp_path, *step.flags(), *SIZE, recipe=RECIPE)
    step.assert_taken_in(run.folder)
    assert not run.lines("ai cpu", step=1)


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_in_bf16_on_a_simulated_910b_with_its_fused_operators_and_then_a_chat(first_steps, six, tmp_path):
    step = first_steps("qwen3_vl")
    run = ascend.train_on_npu(step.model, six, tmp_path, *step.flags(), *SIZE, "--dtype", "auto", recipe=RECIPE)
    assert (run.summary["dtype"], set(ascend.FUSED) - set(run.summary["fast_paths"])) == ("bf16", set()), run.said
    assert support.losses(run.folder) == pytest.approx([step.loss], rel=0.01)
    chat = [results.CHAT, run.folder, "--image", six.parent / "a.png", "--prompt", "late", "--max_new_tokens", 3]
    assert ascend.tool_on_npu(chat, tmp_path / "chat").strip()
