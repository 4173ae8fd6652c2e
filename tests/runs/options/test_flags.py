"""Bad flags, data and models end with cause and remedy, before any weights are fetched."""

import dataclasses
import json
import shutil
import types

import pytest
import torch
from transformers import TrainingArguments

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.devices import hardware
from ascend_recipes.devices.optimizer import optimizer_for
from ascend_recipes.fast.fast_path import FastPath
from ascend_recipes.runs.options import stock_flags
from ascend_recipes.runs.options.recipe_flags import parse
from common.training import arguments
from common.training.trainer import PackedTrainer
from tests.helpers import support, tiny
from tests.helpers.support import RECIPE, chat, launch, recipe_flags, refusal, script, write_jsonl

# Each with a value that is not its default, and that must arrive in the trainer.
PASSED_ON = {
    **{"output_dir": "elsewhere", "per_device_train_batch_size": 3, "per_device_eval_batch_size": 5, "max_steps": 7},
    **{"num_train_epochs": 2.5, "learning_rate": 0.25, "lr_scheduler_type": "cosine_with_min_lr", "warmup_steps": 2},
    **{"lr_scheduler_kwargs": {"min_lr": 0.01}, "optim": "adamw_torch", "weight_decay": 0.3, "max_grad_norm": 4.0},
    **{"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 0.1, "bf16": True, "tf32": False, "seed": 3},
    **{"torch_empty_cache_steps": 4, "logging_strategy": "epoch", "logging_steps": 3, "logging_first_step": True},
    **{"log_on_each_node": False, "log_level": "warning", "log_level_replica": "error", "disable_tqdm": True},
    **{"run_name": "a", "project": "b", "trackio_space_id": "c", "trackio_bucket_id": "d", "data_seed": 4},
    **{"trackio_static_space_id": "e", "eval_strategy": "epoch", "eval_steps": 3, "eval_delay": 2, "do_eval": True},
    **{"eval_on_start": True, "prediction_loss_only": True, "save_strategy": "epoch", "save_steps": 3},
    **{"save_total_limit": 5, "load_best_model_at_end": True, "metric_for_best_model": "eval_loss"},
    **{"greater_is_better": False, "resume_from_checkpoint": "f", "train_sampling_strategy": "sequential"},
    **{"dataloader_drop_last": True, "dataloader_num_workers": 2, "use_cpu": True},
    **{"dataloader_persistent_workers": True, "dataloader_prefetch_factor": 3, "remove_unused_columns": False},
    **{"dataloader_multiprocessing_context": "spawn", "ddp_find_unused_parameters": True, "ddp_bucket_cap_mb": 9},
    **{"ddp_broadcast_buffers": False, "ddp_timeout": 9, "skip_memory_metrics": False},
}
# These have tests of their own, need a card, or would change this process for the tests that follow.
OTHERWISE_HONOURED = """gradient_accumulation_steps fp16 activation_checkpointing gradient_checkpointing report_to
    deepspeed do_train dataloader_pin_memory full_determinism ddp_backend local_rank save_only_model"""


@pytest.fixture
def refused(model_folder, chats, tmp_path, monkeypatch):
    stock = model_files.fetch

    def fetch(model, weights=True, *where):
        assert not weights, "the weights were asked for"
        return stock(model, weights, *where)

    monkeypatch.setattr(model_files, "fetch", fetch)

    def message(*more, model=model_folder, data=chats):
        return refusal(RECIPE / "train.py", *recipe_flags(model, data, tmp_path / "out", *more))

    return message


def test_every_stock_flag_is_either_honoured_or_refused():
    names = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    assert sorted([*PASSED_ON, *OTHERWISE_HONOURED.split(), *stock_flags.REFUSED]) == sorted(names)


def test_honoured_flags_arrive_in_the_trainer_and_in_the_loaders_that_we_build(tokenizer, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    argv = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in PASSED_ON.items()]
    given, defaults = (parse(None, {}, argv=["--data", str(chats), *more]) for more in (argv, []))
    assert [name for name in PASSED_ON if getattr(given, name) == getattr(defaults, name)] == []
    device, data = hardware.choose_device(given.dtype, use_cpu=True), support.prepare(tokenizer, chats)
    args = arguments.start_ranks(
        arguments.checked_settings(given.replace(report_to=["none"]), device, data, 1), device, support.ZERO_CONFIGS
    )
    sets = {"train_dataset": data.train, "eval_dataset": data.heldout}
    trainer = PackedTrainer(model=tiny.model(), args=args, fast=FastPath(), micro_batch_tokens=9, **sets)
    assert {name: getattr(trainer.args, name) for name in PASSED_ON} == PASSED_ON
    loader = trainer.get_train_dataloader()
    assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (2, 3, True)
    assert loader.multiprocessing_context.get_start_method() == "spawn"
    assert list(loader.batch_sampler) == [[start, start + 1, start + 2] for start in range(0, 18, 3)]
    assert trainer.get_eval_dataloader().batch_sampler.step_size == 5


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("--learning_rte 1", "Unknown flag --learning_rte; the closest is --learning_rate"),
        ("--lora_rnak 8", "the closest is --lora_rank"),
        ("--fsdp full_shard", "--fsdp is not supported"),
        ("--label_smoothing_factor 0.1", "--label_smoothing_factor is not supported"),
        ("--auto_find_batch_size", "--auto_find_batch_size is not supported"),
        ("--average_tokens_across_devices false", "--average_tokens_across_devices is not supported"),
        ("--push_to_hub", "rows of your data"),
        ("--bf16 --dtype fp32", "--bf16 contradicts --dtype fp32"),
        ("--gradient_checkpointing true --recompute none", "contradicts --recompute none"),
        ("--fp16", "use --dtype fp32"),
        ("--recompute some", "auto, all, none or a number"),
        ("--recompute 4", "this model's 3 layers"),
        ("--lora_rank 0", "--lora_rank: '0' is not a whole number of at least 1"),
        ("--lora_targets q_proj,w_proj", "no linear layer w_proj. It has down_proj"),
        ("--lora_targets input_layernorm", "no linear layer input_layernorm"),
        ("--eval_fraction 5", "from 0 to 0.9"),
        ("--eval_fraction 0 --load_best_model_at_end", "no row is held out"),
        ("--gradient_accumulation_steps 0", "Give a positive number"),
        ("--learning_rate nan", "Give a positive number"),
        ("--greater_is_better true --patience 1", "the highest loss"),
        ("--max_steps 0", "would train nothing"),
        ("--do_train false", "would train nothing"),
        ("--eval_on_start false", "Use --eval_fraction 0"),
        ("--save_strategy best --eval_strategy no", "no best checkpoint"),
        ("--dataloader_persistent_workers true", "need workers"),
        ("--report_to none tensorboard", "use only"),
        ("--optim_args a=1", "--optim_args is not supported"),
        ("--adam_beta1 7", "beta"),
        ("--logging_steps 2.5", "--logging_steps"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("--report_to wandb", "wandb is not installed"),
        ("--dataloader_drop_last --gradient_accumulation_steps 64", "would drop every sample"),
        ("--resume_from_checkpoint nowhere", "not a whole checkpoint"),
        ("--encoding klingon", "is not an encoding"),
        ("--columns question", "PART=COLUMN"),
        ("--tools nowhere.json", "nowhere.json: No such file"),
        ("--eval_data data/nowhere.jsonl", "no file or folder data/nowhere.jsonl"),
        ("--max_length 8", "would keep 99% of the rows whole"),
        ("--model ./nowhere", "no model folder ./nowhere"),
    ],
)
def test_bad_flags(given, said, refused):
    assert said in refused(*given.split())


def test_a_refused_flag_may_be_given_its_neutral_value_and_twins_are_read(chats):
    given = (
        f"--data {chats} --label_smoothing_factor 0 --auto_find_batch_size false --bf16 --gradient_checkpointing false"
    )
    parsed = parse(None, {}, argv=given.split())
    assert (parsed.dtype, parsed.recompute) == ("bf16", "none")


def test_bf16_false_means_fp32_unless_fp16_is_asked_for(chats):
    given = ["--data", str(chats), "--bf16", "false"]
    assert [parse(None, {}, argv=given + more).dtype for more in ([], ["--fp16"])] == ["fp32", "fp16"]


def test_a_misspelt_default_in_a_recipe_is_refused():
    with pytest.raises(UserError, match="sets learning_rte"):
        parse(None, {"learning_rte": 1}, argv=[])


@pytest.mark.parametrize("name", ["README.md", "config.json", "heldout.jsonl", "rejected.jsonl"])
def test_the_users_own_files_are_not_written_over(name, refused, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert name in refused()
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [(name, "mine")]


def test_the_data_folder_is_no_output_folder(refused, chats):
    assert "Choose another --output_dir" in refused("--output_dir", chats.parent, data=chats.parent)


def test_a_broken_line_is_named(refused, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [chat("a", "b"), chat("c", "d")])
    data.write_text(data.read_text() + '{"messages": [{"role": "user"\n')
    message = refused(data=data)
    assert all(words in message for words in ("rows.jsonl:3", "not valid JSON", "--max_bad_fraction 0.34"))


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "can't be loaded"),
        ("config.json", json.dumps({"model_type": "unheard_of"}), "transformers lacks (unheard_of)"),
        ("config.json", json.dumps({"model_type": "vit"}), "writes no text (vit)"),
        ("config.json", json.dumps({"model_type": "qwen2", "vocab_size": 9}), "the model's own tokenizer"),
        ("config.json", json.dumps({"model_type": "qwen2", "max_position_embeddings": 30}), "--max_length 30"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("chat_template.jinja", None, "has no chat template"),
    ],
)
def test_bad_model_folders(file, content, said, refused, model_folder, tmp_path):
    path = shutil.copytree(model_folder, tmp_path / "model") / file
    path.write_text(content) if content else path.unlink()
    assert said in refused(model=path.parent)


@pytest.mark.parametrize(("size", "said"), [(130, "Git LFS pointer"), (5_000, "can't be loaded")])
def test_damaged_weights(size, said, model_folder, chats, tmp_path):
    path = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    assert said in refusal(RECIPE / "train.py", *recipe_flags(path.parent, chats, tmp_path / "out"))


@pytest.mark.slow
def test_a_real_process_ends_without_a_traceback(tmp_path):
    ended = launch(["--data", "nowhere.jsonl"], cwd=tmp_path)
    assert ended.returncode == 1
    assert ended.stderr.startswith("Error: There is no file or folder nowhere.jsonl")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "has_bf16", "precision", "optimizer"),
    [
        ("npu", True, "bf16", "adamw_torch_fused"),
        ("npu", False, "fp16", "adamw_torch"),
        ("cuda", True, "bf16", "adamw_torch_fused"),
        ("cuda", False, "fp16", "adamw_torch_fused"),
    ],
)
def test_precision_and_optimizer_follow_what_the_card_reports(kind, has_bf16, precision, optimizer, monkeypatch):
    card = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda index: None,
        set_compile_mode=lambda jit_compile: None,
        get_device_name=lambda index: "Ascend910B",
        is_bf16_supported=lambda **_: has_bf16,
    )
    monkeypatch.setattr(torch, kind, card, raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)  # or a real operator would be tried on this stand-in
    monkeypatch.setattr(hardware, "is_torch_npu_available", lambda: kind == "npu")
    monkeypatch.setattr(hardware.Device, "own", torch.device("cpu"))  # torch knows no "npu" without torch-npu
    monkeypatch.setattr(hardware.npu_attention, "install", lambda device, dtype: None)
    device = hardware.choose_device()
    assert (device.type, device.precision, optimizer_for(None, device)[0]) == (kind, precision, optimizer)
    assert hardware.choose_device(use_cpu=True).type == "cpu"
    if not has_bf16:
        with pytest.raises(UserError, match="has no bf16"):
            hardware.choose_device("bf16")


@pytest.mark.parametrize(
    ("cuda", "visible", "cause"),
    [
        (None, None, "build for the CPU"),
        ("13.0", None, "built for CUDA 13.0"),
        ("12.6", "7", "DEVICES=7 names no card"),
    ],
)
def test_a_machine_with_an_unusable_gpu_does_not_train_on_the_cpu_unasked(cuda, visible, cause, monkeypatch, tmp_path):
    script(tmp_path / "nvidia-smi", "echo 'GPU 0: Tesla T4'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UserError, match=rf"{cause}.*make setup.*--use_cpu"):
        hardware.choose_device()
    assert hardware.choose_device(use_cpu=True).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the usual way to ask for the CPU
    assert hardware.choose_device().type == "cpu"


def test_a_gpu_that_the_build_has_no_kernels_for_is_refused_at_the_start(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    card = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, set_device=lambda index: None)
    monkeypatch.setattr(torch, "cuda", card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(UserError, match=r"no kernel image.*make setup"):
        hardware.choose_device()


def test_a_machine_with_an_unusable_npu_does_not_train_on_the_cpu_unasked(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "_ASCEND_DRIVER", tmp_path)
    monkeypatch.setattr(hardware, "is_torch_npu_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"set_env\.sh"):
        hardware.choose_device()
