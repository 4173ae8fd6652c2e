"""A run is held to the base that it was trained on, and a failure to load one is blamed on the right party."""

import json
import shutil
from itertools import pairwise

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from tests.base.test_hub import server  # noqa: F401  # a fixture
from tests.helpers import results, serving, support
from tests.helpers.results import CHAT, EVALUATE, EXPORT, GGUF, MERGE, PREDICT, read
from tests.helpers.support import RECIPE, recipe_flags, refusal, run_script
from tests.stand_ins import hub_servers
from tests.stand_ins.hub_servers import HuggingFaceMirror, files_of

CHANGED = "are not the files that"


def change_weights(folder):
    model = results.stock(folder)
    for weight in model.parameters():
        weight.data *= 1.01
    model.save_pretrained(folder)
    return folder


def test_a_changed_base_is_refused_everywhere(model_folder, chats, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    run, out = results.finished(base, tmp_path, rows=support.conversations(6)), tmp_path / "out"
    change_weights(base)
    for start in (run, max(run.glob("checkpoint-*"))):
        assert CHANGED in refusal(RECIPE / "train.py", *recipe_flags(base, chats, out, "--adapter", start))
    answering = ["--use_cpu", "--max_new_tokens", 1]
    commands = [[EVALUATE, run, *answering], [CHAT, run, *answering]]
    commands.append([PREDICT, run, chats, "--output", f"{out}.jsonl", *answering])
    for command in [*commands, *([tool, run, out] for tool in (MERGE, GGUF, EXPORT))]:
        assert CHANGED in refusal(*command)
        assert CHANGED in refusal(*command, "--model", base)
    assert not out.exists()

    for named in ({}, {"MODEL": str(base)}):
        ended = serving.start(run, **named)
        assert (ended.returncode, ended.stdout, CHANGED in ended.stderr) == (1, "", True)
    assert serving.command(run, MODEL=str(model_folder))[1] == str(model_folder)
    shutil.rmtree(base)
    assert "is no longer in" in serving.start(run).stderr


def test_a_base_whose_last_shard_or_config_has_changed_is_refused(model_folder, chats, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    results.stock(model_folder).save_pretrained(base, max_shard_size="80KB")
    run, out = tmp_path / "run", tmp_path / "out"
    support.train(base, chats, run, "--max_steps", 1)
    assert serving.command(run)[1] == str(base)
    further = [RECIPE / "train.py", *recipe_flags(base, chats, out, "--adapter", run)]

    config = (base / "config.json").read_text()
    (base / "config.json").write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.5}))
    for command in ([MERGE, run, out], further):
        assert "rms_norm_eps was 1e-06" in refusal(*command)
    (base / "config.json").write_text(config)

    last = max(base.glob("model-*.safetensors"))
    save_file({name: -weight for name, weight in load_file(last).items()}, last, {"format": "pt"})
    for command in ([MERGE, run, out], further, [*further[:-1], run / "checkpoint-1"]):
        assert CHANGED in refusal(*command)
    assert "model shards" in refusal(RECIPE / "train.py", *recipe_flags(base, chats, run, "--max_steps", 2))
    assert CHANGED in serving.start(run).stderr


def test_the_revision_that_was_trained_on_is_fetched_again(server, model_folder, chats, tmp_path, monkeypatch):  # noqa: F811
    run, first = results.finished("acme/tiny", tmp_path, rows=support.conversations(3)), hub_servers.COMMIT
    recorded = read(run / "summary.json")["base_model"]
    assert (recorded["hub"], recorded["revision"]) == ("huggingface", first)

    # The owner replaces the weights, and the run moves to a machine with an empty cache.
    newer = files_of(change_weights(shutil.copytree(model_folder, tmp_path / "newer")))
    by_commit, answer = {first: server.repositories["acme/tiny"], "b" * 40: newer}, HuggingFaceMirror.answer

    def answer_for_the_commit(handler, path, query):
        if not path.startswith("/storage/"):
            monkeypatch.setattr(hub_servers, "COMMIT", first if first in path else "b" * 40)
            server.repositories["acme/tiny"] = by_commit[hub_servers.COMMIT]
        return answer(handler, path, query)

    monkeypatch.setattr(HuggingFaceMirror, "answer", answer_for_the_commit)
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    given = dict(pairwise(serving.command(run)))
    assert (given["serve"], given["--revision"]) == ("acme/tiny", first)
    run_script(MERGE, run, tmp_path / "out")
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    further = support.train("acme/tiny", chats, tmp_path / "further", "--adapter", run, "--max_steps", 1)
    assert further["base_model"] == recorded


@pytest.mark.parametrize(
    ("typo", "error"),
    [("dtype=dtpye", NameError), ("dtpye=device.dtype", TypeError), ("dtype={}['dtype']", KeyError)],
)
def test_a_typo_where_a_recipe_loads_its_model_shows_its_own_traceback(typo, error, model_folder, chats, tmp_path):
    edited = shutil.copytree(RECIPE, tmp_path / "recipe") / "train.py"
    edited.write_text(edited.read_text().replace(" dtype=device.dtype", f" {typo}"))
    with pytest.raises(error) as raised:
        run_script(edited, *recipe_flags(model_folder, chats, tmp_path / "out"))
    assert any(entry.path == edited and typo in str(entry.statement) for entry in raised.traceback)


def test_damaged_weights_are_still_blamed_on_the_model(model_folder, chats, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    (base / "model.safetensors").write_bytes(bytes(999))
    assert "download it again" in refusal(RECIPE / "train.py", *recipe_flags(base, chats, tmp_path / "out"))
