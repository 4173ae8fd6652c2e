"""`export_onnx.py`, in onnxruntime against stock transformers."""

import os
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from tests.helpers import results, support, tiny
from tests.helpers.results import EXPORT
from tests.helpers.support import SHARED, needs_shared, refusal, run_script, tool_module


def greedy(path, prompts, most):
    """Left-padded, as a client would batch them, and knowing only what the file says of its inputs."""
    session, width = onnxruntime.InferenceSession(path), max(map(len, prompts))
    ids = np.array([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    inputs, written = session.get_inputs(), []
    past = [np.zeros((len(ids), one.shape[1], 0, one.shape[3]), np.float32) for one in inputs[3:]]
    for _ in range(most):
        feed = [ids, mask, (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :], *past]
        logits, *past = session.run(None, {one.name: value for one, value in zip(inputs, feed, strict=True)})
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        written.append(ids)
    return np.hstack(written).tolist()


def assert_answers(out, model):
    prompts = [list(range(5, 30)), [7], list(range(40, 49))]
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    want = [model.generate(input_ids=torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]
    assert greedy(out / "model.onnx", prompts, 8) == want


@pytest.mark.parametrize("kind", results.KINDS)
def test_a_run_gives_its_greedy_answers_in_onnxruntime(kind, runs, tmp_path):
    run_script(EXPORT, runs(kind), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["atc.sh", "model.onnx"]
    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph)
    assert ([(one.domain, one.version) for one in graph.opset_import], {n.domain for n in graph.graph.node}) == (
        [("", 17)],
        {""},
    )
    assert_answers(tmp_path, results.stock(runs(kind)))


def test_external_data_is_gathered_into_one_file(tmp_path, monkeypatch):
    def as_above_2_gb(model, example, path, export=torch.onnx.export, **options):
        export(model, example, path, **options)
        onnx.save(onnx.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)

    monkeypatch.setattr(torch.onnx, "export", as_above_2_gb)
    model = tiny.save_model(tmp_path / "model", "qwen3", "qwen3", tie_word_embeddings=True)
    run_script(EXPORT, model, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["atc.sh", "model.onnx", "model.onnx.data"]
    assert "--external_weight=1" in (tmp_path / "out/atc.sh").read_text()
    assert_answers(tmp_path / "out", results.stock(model))


def test_atc_is_run_with_a_shape_for_every_input(model_folder, tmp_path, monkeypatch):
    support.script(tmp_path / "bin/atc", 'printf "%s\\n" "$@" > given')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    run_script(EXPORT, model_folder, tmp_path / "a b", "--chip", "310p3", "--max_length", 99, "--dtype", "fp16")
    given = dict(line.split("=") for line in (tmp_path / "a b/given").read_text().splitlines())
    assert [given[f"--{n}"] for n in ("framework", "soc_version", "precision_mode_v2")] == [
        "5",
        "Ascend310P3",
        "origin",
    ]
    sizes = {"batch": "1", "new": "1~99", "past": "1~99", "total": "2~100"}
    inputs = onnxruntime.InferenceSession(tmp_path / "a b" / given["--model"]).get_inputs()
    assert given["--input_shape"] == ";".join(
        f"{i.name}:{','.join(str(sizes.get(n, n)) for n in i.shape)}" for i in inputs
    )

    support.script(tmp_path / "bin/atc", "exit 1")
    assert "model.onnx is whole" in refusal(EXPORT, model_folder, tmp_path / "failed")
    assert (tmp_path / "failed/model.onnx").exists()


def test_a_310b_gets_fixed_shapes_in_which_the_graph_gives_the_same_answer(model_folder, tmp_path, monkeypatch):
    support.script(tmp_path / "bin/atc", 'printf "%s\\n" "$@" > given')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    run_script(EXPORT, model_folder, tmp_path / "out", "--chip", "Ascend310B1", "--max_length", 16)
    given = dict(line.split("=") for line in (tmp_path / "out/given").read_text().splitlines())
    named = (one.split(":") for one in given["--input_shape"].split(";"))
    shapes = {name: tuple(map(int, sizes.split(","))) for name, sizes in named}
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")

    prompt = [5, 6, 7, 8]
    ids, past = list(prompt), [np.zeros(shape, np.float32) for shape in list(shapes.values())[3:]]
    for position in range(15):  # as docs/shipping.md tells a client to
        mask = [0] * (16 - position) + [1] * (position + 1)
        feed = dict(zip(shapes, [*map(np.array, ([[ids[position]]], [mask], [[position]])), *past], strict=True))
        assert {name: value.shape for name, value in feed.items()} == shapes
        logits, *present = session.run(None, feed)
        past = [one[:, :, 1:] for one in present]
        if position + 1 == len(ids):
            ids.append(int(logits.argmax()))
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
    assert ids == results.stock(model_folder).generate(input_ids=torch.tensor([prompt]), **options)[0].tolist()


@pytest.mark.parametrize(
    ("atc_writes", "is_tied_to_the_host", "has_weights"),
    [("touch model.om", False, False), ("touch model_linux_x86_64.om; mkdir weight", True, True)],
)
def test_atc_sh_says_where_its_result_runs_and_what_goes_with_it(
    atc_writes, is_tied_to_the_host, has_weights, tmp_path
):
    tool_module("_exporting.atc_script").write(tmp_path, "Ascend910B2", tiny.model().config, 8, "fp32")
    support.script(tmp_path / "bin/atc", f'{atc_writes}; echo "$@"')
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    words = [tmp_path / "atc.sh", "--host_env_os=linux", "--host_env_cpu=x86_64"]
    ended = subprocess.run(words, env=env, capture_output=True, text=True, check=True)
    assert ended.stdout.split()[-2:] == words[1:]
    assert ("--host_env_cpu" in ended.stderr, "weight/" in ended.stderr) == (is_tied_to_the_host, has_weights)


def test_a_graph_that_disagrees_is_not_kept(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tool_module("_exporting.onnx_graph"), "_HIDDEN", 0.0)
    assert "differ from PyTorch's" in refusal(EXPORT, model_folder, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@needs_shared
@pytest.mark.parametrize(("name", "is_warned"), [("Qwen3-32B", True), ("Qwen2.5-7B-Instruct", False)])
def test_a_model_too_large_for_the_chip_is_named_before_its_weights(name, is_warned, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ascend_recipes.base.host.host_memory", lambda: 2**34)
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    shutil.copyfile(SHARED / "models" / name / "config.json", tmp_path / "model/config.json")
    assert "host memory" in refusal(EXPORT, tmp_path / "model", tmp_path / "out", "--chip", "Ascend910B2")
    said = capsys.readouterr().err
    assert ("can't fit one Ascend910B2" in said, "serve.sh" in said) == (is_warned, is_warned)


def test_what_is_refused(model_folder, tmp_path):
    assert "--chip $(x) is not known" in refusal(EXPORT, model_folder, tmp_path / "out", "--chip", "$(x)")
    sliding = tiny.save_model(tmp_path / "model", "mistral", sliding_window=8)
    assert "full attention" in refusal(EXPORT, sliding, tmp_path / "out")
