"""Training a model with grouped heads and then answering with it, as real processes on each chip and CANN."""

import pytest

from tests.helpers import ascend, results, support, tickets
from tests.helpers.results import CHAT, EVALUATE, PREDICT
from tests.helpers.support import GRPO, read_jsonl

pytestmark = pytest.mark.simulated_npu
slow = pytest.mark.slow
SHORT = ["--max_new_tokens", 3, "--dtype", "fp32"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Their questions differ in length, so a batch of them is padded."""
    chats = [support.chat("late " * n + topic, team) for n in range(2) for topic, team in tickets.TEAMS.items()]
    return support.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", chats)


@pytest.fixture(scope="module")
def run(model_folder, rows, tmp_path_factory):
    flags = ["--max_steps", 1, "--eval_fraction", 0]
    return ascend.train_on_npu(model_folder, rows, tmp_path_factory.mktemp("lora"), *flags).folder


@pytest.mark.parametrize(
    ("chip", "cann", "flags"),
    [
        ("Ascend910B2", "8.3", []),
        pytest.param("Ascend910B2", "8.3", ["--plain"], marks=slow),
        pytest.param("Ascend910B2", "9.1", [], marks=slow),
        pytest.param("Ascend310P3", "8.3", [], marks=slow),
    ],
    ids=str,
)
def test_predict_answers_as_on_the_cpu(chip, cann, flags, run, rows, tmp_path):
    argv = [PREDICT, run, rows, *SHORT, *flags, "--output"]
    ascend.tool_on_npu([*argv, tmp_path / "npu.jsonl"], tmp_path, chip=chip, cann=cann)
    support.run_script(*argv, tmp_path / "cpu.jsonl", "--use_cpu")
    on_cpu = read_jsonl(tmp_path / "cpu.jsonl")
    assert all(row["prediction"] for row in on_cpu)
    close = [row | {"confidence": pytest.approx(row["confidence"], rel=1e-3)} for row in on_cpu]
    assert read_jsonl(tmp_path / "npu.jsonl") == close


@slow
def test_evaluate_answers_as_on_the_cpu(run, rows, tmp_path):
    def texts(folder):
        models = results.read(folder / "answers.json")["results"].values()
        return [answer["text"] for model in models for answer in model["answers"]]

    argv = [EVALUATE, run, "--data", rows, *SHORT, "--output_dir"]
    ascend.tool_on_npu([*argv, tmp_path / "npu"], tmp_path)
    support.run_script(*argv, tmp_path / "cpu", "--use_cpu")
    assert texts(tmp_path / "npu") == texts(tmp_path / "cpu") != []


@slow
def test_the_mask_of_json_answers_as_on_the_cpu(model_folder, rows, tmp_path):
    chats = [support.chat(f"{n} late", f'{{"id": {n}}}') for n in range(4)]
    run = results.finished(model_folder, tmp_path, "lora", "--eval_fraction", 0, rows=chats)
    argv = [PREDICT, run, rows, *SHORT, "--output"]
    ascend.tool_on_npu([*argv, tmp_path / "npu.jsonl"], tmp_path)
    support.run_script(*argv, tmp_path / "cpu.jsonl", "--use_cpu")
    on_npu, on_cpu = ([row["prediction"] for row in read_jsonl(tmp_path / name)] for name in ("npu.jsonl", "cpu.jsonl"))
    assert on_npu == on_cpu
    assert {text[:1] for text in on_cpu} == {"{"}


@slow
def test_chat_answers_on_an_older_chip(run, tmp_path):
    said = ascend.tool_on_npu([CHAT, run, *SHORT], tmp_path, typed="late refund\n", chip="Ascend310P3")
    assert said.strip()


@slow
def test_plain_grpo_samples_and_trains(model_folder, rows, tmp_path):
    flags = ["--plain", "--reward", "chrf", "--num_generations", 2, "--max_steps", 1, "--eval_fraction", 0, *SHORT]
    run = ascend.train_on_npu(model_folder, rows, tmp_path, *flags, recipe=GRPO)
    assert len(read_jsonl(run.folder / "rollouts.jsonl")) >= 4
    assert run.count("aten", what="aclnnFlashAttentionScore") > 4  # more than the checks at start-up
