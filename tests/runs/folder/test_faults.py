"""The output folder against what users bring: others' adapters and files, odd names, damage, and changed flags."""

import dataclasses
import json
import os
import shutil
import types
from pathlib import Path
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import TrainerState, TrainingArguments

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import adapter_config
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.models import adapters
from ascend_recipes.runs.folder import best_model, checkpoint, resuming, run_folder
from ascend_recipes.runs.folder.identity import RunIdentity, Tuning
from ascend_recipes.runs.folder.machines import Machines
from ascend_recipes.runs.folder.peers import Peers
from ascend_recipes.runs.watching.curves import Curves
from tests.helpers import support, tiny
from tests.helpers.support import RECIPE, ROOT, recipe_flags, refusal, train
from tests.stand_ins.clusters import played_by_threads

GBK = os.fsdecode("订单".encode("gbk"))  # as `unzip` leaves the names of a Windows archive
TUNING = Tuning(lora_rank=2, lora_alpha=4, lora_dropout=0.1, lora_targets=["q_proj", "v_proj"])


def merge_reads(folder, base):
    weights = support.tool_module("_exporting.weight_files").Weights(base)
    return support.tool_module("_exporting.tuned")._update_of(types.SimpleNamespace(weights=folder), weights)


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_changed_its_base_is_refused_until_peft_converts_it(init, model_folder, chats, tmp_path):
    model = get_peft_model(tiny.model(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=init))
    model.save_pretrained(tmp_path / "raw")
    argv = recipe_flags(model_folder, chats, tmp_path / "out", "--adapter", tmp_path / "raw")
    said = refusal(RECIPE / "train.py", *argv)
    assert all(words in said for words in (init, "changes the base", "path_initial_model_for_weight_conversion"))
    with pytest.raises(UserError, match="changes the base"):
        merge_reads(tmp_path / "raw", model_folder)

    start = shutil.copytree(tmp_path / "raw", tmp_path / "start")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(start))
    assert adapter_config.settings(str(tmp_path / "plain"))["lora_rank"] == 4
    assert len(merge_reads(tmp_path / "plain", model_folder).targets) == 3


@pytest.mark.parametrize("init", ["corda", "astra", "loftq", "lora_ga", "OLoRA", "yet_to_be_invented"])
def test_every_other_init_that_may_change_the_base_is_refused(init):
    with pytest.raises(UserError, match=init):
        adapter_config.unusual(LoraConfig().to_dict() | {"init_lora_weights": init})


@pytest.mark.parametrize("init", [True, False, "gaussian", "orthogonal", "mica", "nora"])
def test_an_init_that_keeps_the_base_is_taken(init):
    model = tiny.model()
    weight = model.model.layers[0].self_attn.v_proj.weight
    before, config = weight.detach().clone(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=init)
    get_peft_model(model, config)
    assert weight.equal(before)
    assert adapter_config.unusual(config.to_dict()) == ""


@pytest.mark.parametrize("text", ['{"id": 7}', '{"format_version": 1, "id": 7}', "[2]", "mine", "", None])
def test_another_programs_run_json_does_not_make_a_folder_ours(text, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    if text is None:
        (tmp_path / "run.json").mkdir()
    else:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(UserError, match="Choose another --output_dir"):
        run_folder.claim(tmp_path, [], 2)
    assert text is None or (tmp_path / "run.json").read_text() == text


@pytest.mark.parametrize("text", ['{"format_version": 1}\n', '{"format_version": 2}\n' * 2, ""])
def test_a_folder_of_an_earlier_release_is_ours(text, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "out")
    (folder / "run.json").write_text(text)
    run_folder.claim(folder, [], 2).close()


@pytest.fixture(scope="module")
def odd_run(model_folder, tmp_path_factory):
    """The flags and folder of a finished run, with bytes that are not UTF-8 wherever a name can hold them."""
    folder = tmp_path_factory.mktemp("odd")
    rows = support.write_jsonl(folder / f"{GBK}.jsonl", [*support.conversations(20), support.chat("no answer", "")])
    (folder / f"{GBK}.json").write_text('[{"name": "track"}]')
    flags = ["--tools", folder / f"{GBK}.json", "--run_name", GBK, "--max_steps", 2, "--save_steps", 1]
    flags += ["--gradient_accumulation_steps", 1]
    (folder / GBK).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / GBK)
        train(model_folder, rows, Path("out"), *flags)
    return rows, folder / GBK / "out", flags


def test_an_output_folder_whose_name_is_not_utf8_is_refused_before_the_start(tmp_path):
    with pytest.raises(UserError, match=r"not UTF-8.*Choose another --output_dir"):
        run_folder.claim(tmp_path / GBK, [], 2)
    assert not list(tmp_path.iterdir())


def test_names_that_are_not_utf8_break_no_file(odd_run):
    rows, folder, _ = odd_run
    for path in folder.rglob("*.json*"):
        text = path.read_text(encoding="utf-8")
        for document in text.splitlines() if path.suffix == ".jsonl" else [text]:
            json.loads(document)
    assert json.loads((folder / "summary.json").read_bytes())["settings"]["data"] == [str(rows)]
    assert len(support.read_jsonl(folder / "rejected.jsonl")) == 1
    assert (folder / "tokenizer.json").is_file()


def test_each_file_that_a_run_writes_is_guarded(odd_run, tmp_path):
    finished = [odd_run[1], ROOT / "tests/stored/release-0.1/finished"]
    names = {path.name for folder in finished for path in folder.iterdir()} | {"loss.png", "summary.tmp"}
    for number, name in enumerate(names):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / name).write_text("mine")
        with pytest.raises(UserError, match=name):
            run_folder.claim(folder, [], 2)
        assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "mine")]


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-4096].ljust(path.stat().st_size, b"\0"))


def test_a_run_resumes_from_before_damage_that_keeps_the_size(odd_run, model_folder, tmp_path, capsys):
    rows, finished, flags = odd_run
    out = shutil.copytree(finished, tmp_path / "out")
    (out / "summary.json").unlink()
    zero_the_end(out / "checkpoint-2/adapter_model.safetensors")
    with pytest.raises(UserError, match="is damaged"):
        adapters.weights(str(out / "checkpoint-2"))
    train(shutil.copytree(model_folder, tmp_path / "renamed"), rows, out, *flags)
    said = capsys.readouterr().err
    assert "its adapter_model.safetensors has changed" in said
    assert "/checkpoint-1." in said.partition("Continuing from")[2]
    assert (out / "adapter_model.safetensors").read_bytes() == (finished / "adapter_model.safetensors").read_bytes()


def identity(model, args, **tuning):
    data = types.SimpleNamespace(fingerprint=lambda: "rows", rules=dict)
    return RunIdentity.of(ModelSource(str(model)), dataclasses.replace(TUNING, **tuning), args, data)


@pytest.fixture
def args(tmp_path):
    return TrainingArguments(str(tmp_path / "out"), use_cpu=True, max_steps=9)


@pytest.fixture
def saved(model_folder, args):
    """Three marked checkpoints, oldest first."""
    run, folders = identity(model_folder, args), [Path(args.output_dir, f"checkpoint-{step}") for step in (1, 2, 3)]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "optimizer.pt").write_bytes(b"moments!" * 100)
        checkpoint.write_marker(folder, run.describe(), run.further_settings)
    return folders


def choose(model, args, peers=None, **tuning):
    folders = Machines(Path(args.output_dir), peers or Peers())
    return str(resuming.choose_checkpoint(args, identity(model, args, **tuning), 99, folders).path)


def drop_from_marker(folder, *keys):
    marker = json.loads((folder / checkpoint.MARKER).read_bytes())
    (folder / checkpoint.MARKER).write_text(json.dumps({key: marker[key] for key in marker.keys() - keys}))


def test_only_the_candidates_for_resuming_are_read(saved, model_folder, args):
    zero_the_end(saved[2] / "optimizer.pt")
    with mock.patch.object(checkpoint, "checksum_of", wraps=checkpoint.checksum_of) as read:
        assert choose(model_folder, args) == str(saved[1])
    assert [call.args[0].parent for call in read.call_args_list] == [saved[2], saved[1]]
    assert len(list(saved[2].parent.glob("set-aside-checkpoint-3-*"))) == 1


def test_the_other_ranks_follow_the_first_without_reading(saved, model_folder, args):
    zero_the_end(saved[2] / "optimizer.pt")
    with mock.patch.object(checkpoint, "checksum_of", wraps=checkpoint.checksum_of) as read:
        assert played_by_threads(3, lambda peers: choose(model_folder, args, peers)) == [str(saved[1])] * 3
    assert read.call_count == 2


def test_a_damaged_checkpoint_that_was_named_is_refused_and_kept(saved, model_folder, args):
    zero_the_end(saved[1] / "optimizer.pt")
    args.resume_from_checkpoint = str(saved[1])
    with pytest.raises(UserError, match=r"checkpoint-2 is damaged.*Name another"):
        choose(model_folder, args)
    assert all(folder.is_dir() for folder in saved)


def test_an_older_marker_resumes_unless_a_file_is_all_zeros(saved, model_folder, args):
    drop_from_marker(saved[1], "crc32", "further_settings", "files")
    drop_from_marker(saved[2], "crc32", "further_settings")
    assert choose(model_folder, args, lora_dropout=0.5) == str(saved[2])
    zero_the_end(saved[2] / "optimizer.pt")
    assert choose(model_folder, args, lora_dropout=0.5) == str(saved[1])


def test_release_0_1_knows_every_setting_that_it_would_compare(saved):
    old = json.loads((ROOT / "tests/stored/release-0.1/stopped/lora/checkpoint-2/complete.json").read_bytes())
    new = checkpoint.read_marker(saved[0])
    assert (new["format_version"], new["run"].keys()) == (old["format_version"], old["run"].keys())


def test_a_damaged_best_checkpoint_is_not_delivered(saved, args):
    history = [{"step": 1, "eval_loss": 2.0}, {"step": 2, "eval_loss": 1.0}]
    state = TrainerState(log_history=history, best_model_checkpoint=str(saved[1]))
    args.load_best_model_at_end = True
    zero_the_end(saved[1] / "optimizer.pt")
    assert best_model.announce_delivery(args, state, Peers()) == state.best_model_checkpoint == str(saved[0])
    zero_the_end(saved[0] / "optimizer.pt")
    assert best_model.announce_delivery(args, state, Peers()) is state.best_model_checkpoint is None


@pytest.mark.parametrize(
    ("name", "value"), [("max_grad_norm", 0.5), ("lr_scheduler_kwargs", {"num_cycles": 2}), ("lora_dropout", 0.2)]
)
def test_a_flag_that_changes_the_maths_is_refused_on_resuming(name, value, saved, model_folder, args):
    tuning = {name: value} if name == "lora_dropout" else {}
    setattr(args, name, value)
    with pytest.raises(UserError, match=f"another {name}. Choose another .* To start the new run from its weights"):
        choose(model_folder, args, **tuning)


def test_a_renamed_base_and_reordered_targets_resume(saved, model_folder, args, tmp_path):
    renamed = shutil.copytree(model_folder, tmp_path / "renamed")
    assert choose(renamed, args, lora_targets=["v_proj", "q_proj"]) == str(saved[2])
    with pytest.raises(UserError, match="another lora_targets"):
        choose(renamed, args, lora_targets=["v_proj"])
    (renamed / "model.safetensors").unlink()  # as before a download: only the name tells it from its twin
    with pytest.raises(UserError, match=r"another model\."):
        choose(renamed, args)


FALLING = [3 - step / 20 for step in range(40)]


@pytest.mark.parametrize(
    ("training", "heldout", "rows", "verdicts"),
    [
        ([1.0, 1.1, 0.9], {0: 1.0, 1: 0.99, 3: 1.03}, 10, ["may be chance"]),
        ([1.0, 1.1, 0.9], {0: 1.0, 1: 0.5, 3: 0.9}, 500, []),
        (FALLING, {0: 3.0, 20: 1.0, 40: 1.05}, 10, []),
        (FALLING, {0: 3.0, 20: 1.0, 40: 1.05}, 500, ["overfitted"]),
        (FALLING, {0: 3.0, 20: 1.0, 40: 2.5}, 2, []),
        (FALLING, {0: 3.0, 20: 1.0, 40: 3.5}, 10, ["worse", "overfitted"]),
        (FALLING, {0: 1.0, 20: 1.5, 40: 2.0}, 10, ["worse"]),
        ([3.0, 14.0, 21.0], {}, 0, ["diverged"]),
        ([*FALLING, *[9.0] * 5], {0: 3.0, 20: 1.0, 45: 9.0}, 10, ["diverged", "worse"]),
        ([*FALLING, 9.0], {}, 0, []),
        ([0.2, 1.5, 1.9, 1.4], {}, 0, []),
        ([], {}, 0, []),
    ],
)
def test_advice_goes_no_further_than_the_evidence(training, heldout, rows, verdicts):
    curves = Curves(list(enumerate(training, 1)), list(heldout.items()), rows, 50 * rows)
    said = " ".join(curves.advice(delivers_best=False, best_checkpoint=None))
    assert [word for word in ("diverged", "worse", "may be chance", "overfitted") if word in said] == verdicts
    assert curves.has_overfitted() == ("overfitted" in verdicts)
