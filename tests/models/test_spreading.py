"""A model that is larger than one simulated card, against the same model on the CPU."""

import os
import subprocess

import pytest

from tests.helpers import ascend, pictures, results, support, tickets, tiny
from tests.helpers.results import CHAT, EVALUATE, PREDICT, read
from tests.helpers.support import ROOT, read_jsonl, run_script

pytestmark = [pytest.mark.slow, pytest.mark.simulated_npu]


def on_small_cards(model, folder, *argv, cards=3, **more):
    """Each card claims room for half of the model in fp32."""
    reports = (model / "model.safetensors").stat().st_size
    env = {**os.environ, **ascend.machine(folder, sourced=True, cards=cards, reports=reports), **more}
    env |= ascend.warm_simulator()
    command = [env["PYTHON"], *map(str, argv)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)


def assert_was_spread(ended):
    assert (ended.returncode, "The model is spread over" in ended.stderr) == (0, True), ended.stderr


@pytest.mark.parametrize("name", ["Qwen3-32B", "Qwen3.5-35B-A3B"])
def test_evaluate_and_chat_give_what_one_device_gives(name, tmp_path, capsys):
    model = tiny.save_published(tmp_path / "model", name, intermediate_size=256, moe_intermediate_size=64)
    run, flags = results.finished(model, tmp_path), ["--dtype", "fp32", "--max_new_tokens", 4]
    assert_was_spread(on_small_cards(model, tmp_path / "a", EVALUATE, run, *flags, "--output_dir", tmp_path / "npu"))
    run_script(EVALUATE, run, *flags, "--use_cpu")
    for side in ("before", "after"):
        got, want = (read(out / "answers.json")["results"][side] for out in (tmp_path / "npu", run / "evaluation"))
        assert got["losses"] == pytest.approx(want["losses"], rel=1e-4)
        assert [answer["ids"] for answer in got["answers"]] == [answer["ids"] for answer in want["answers"]]
    ended = on_small_cards(model, tmp_path / "b", CHAT, run, *flags, "--prompt", "late")
    assert_was_spread(ended)
    capsys.readouterr()
    run_script(CHAT, run, *flags, "--prompt", "late", "--use_cpu")
    assert ended.stdout.splitlines() == capsys.readouterr().out.splitlines()


def test_predict_spreads_it_whatever_nproc_says_and_one_card_is_refused(tmp_path):
    model = tiny.save_published(tmp_path / "model", "Qwen3-30B-A3B", moe_intermediate_size=64)
    run, sheet = tickets.train(model, tmp_path, "--max_steps", 2), tmp_path / "tickets.xlsx"
    argv = [PREDICT, run, sheet, "--dtype", "fp32", "--output"]
    assert_was_spread(on_small_cards(model, tmp_path / "a", *argv, tmp_path / "npu.jsonl", NPROC="2"))
    run_script(*argv, tmp_path / "cpu.jsonl", "--use_cpu")
    got, want = (read_jsonl(tmp_path / f"{name}.jsonl") for name in ("npu", "cpu"))
    assert [row["confidence"] for row in got] == pytest.approx([row["confidence"] for row in want], abs=1e-3)
    ended = on_small_cards(model, tmp_path / "b", *argv, tmp_path / "none.jsonl", cards=1)
    assert (ended.returncode, "too much for 1 card" in ended.stderr) == (1, True), ended.stderr


def test_the_8_bit_export_simulates_on_several_cards(tmp_path):
    model = tiny.save_published(tmp_path / "model", "GLM-4.5-Air", moe_intermediate_size=128, initializer_range=0.1)
    run, export = results.finished(model, tmp_path, rows=support.conversations(9)), ROOT / "tools/export_w8a8.py"
    ended = on_small_cards(model, tmp_path / "a", export, run, tmp_path / "out", "--max_new_tokens", 2)
    assert (ended.returncode, "spread over 2 cards" in ended.stderr) == (0, True), ended.stderr
    assert 0 < abs(read(tmp_path / "out/w8a8.json")["differences"]["loss"]["difference"]) < 0.05


def test_a_model_for_pictures_is_spread_with_its_tower_on_the_first_card(tmp_path):
    model, run = pictures.save_model(tmp_path / "model"), tmp_path / "run"
    pictures.train(model, support.write_jsonl(tmp_path / "rows.jsonl", pictures.task_rows(tmp_path, 4)), run)
    argv = [PREDICT, run, tmp_path / "scans", "--dtype", "fp32", "--max_new_tokens", 4, "--output"]
    assert_was_spread(on_small_cards(model, tmp_path / "a", *argv, tmp_path / "npu.jsonl", cards=4))
    run_script(*argv, tmp_path / "cpu.jsonl", "--use_cpu")
    got, want = (read_jsonl(tmp_path / f"{name}.jsonl") for name in ("npu", "cpu"))
    assert [row["confidence"] for row in got] == pytest.approx([row["confidence"] for row in want], rel=1e-3)
