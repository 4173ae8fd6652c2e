"""Each private name of a library that we override, assign to or read, held against the installed library."""

import argparse
import ast
import dataclasses
import functools
import inspect
import pkgutil
import re

import pytest
from peft import LoraConfig
from transformers import Trainer

from ascend_recipes.base import upstream
from ascend_recipes.base.console import UserError
from common.training import safe_trainer
from common.training.safe_trainer import SafeTrainer
from common.training.trainer import PackedTrainer
from tests.helpers import support
from tests.helpers.support import ROOT

SOURCE = [path for top in ("common", "ascend_recipes", "recipes", "tools") for path in (ROOT / top).rglob("*.py")]
# Each name, and a module or class whose own source still uses it. Otherwise our change to it would do nothing.
USED_UPSTREAM = {
    "_materialize_copy": "transformers.core_model_loading",
    "_deepstack_process": "transformers.models.qwen3_vl.modeling_qwen3_vl:Qwen3VLTextModel",
    "_n_gpu": "transformers.training_args",
    "_tr_loss": "transformers.trainer",
    "_save": "transformers.trainer",
    "_prepare_inputs": "transformers.trainer",
    "_SummaryWriter": "transformers.integrations.integration_utils",
    "_gradient_checkpointing_func": "transformers.modeling_layers",
    "_attn_implementation": "transformers.configuration_utils",
    "_experts_implementation": "transformers.configuration_utils",
    "apply_rotary_pos_emb": "transformers.models.qwen3.modeling_qwen3:Qwen3Attention",
    "apply_rotary_emb": "transformers.models.deepseek_v2.modeling_deepseek_v2:DeepseekV2Attention",
    "scaled_dot_product_attention": "transformers.integrations.sdpa_attention",
    "_set_sync_gradients": "accelerate.state",
    "scaler": "accelerate.optimizer",
    "tqdm": "modelscope_hub._download",
    "__compatible_ops__": "deepspeed.comm.torch",
    "module_state_dict": "deepspeed.runtime.engine",
    "deepspeed_load_checkpoint": "transformers.trainer",
    "_hf_deepspeed_config_weak_ref": "transformers.integrations.deepspeed",
    "save_only_model": "transformers.trainer",
    "support_avx512bf16_for_cpu": "bitsandbytes.nn.modules",
    "_terminate_process_handler": "torch.distributed.elastic.multiprocessing.api",
    **dict.fromkeys(
        ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"), "torch.nn:Module"
    ),
    **dict.fromkeys(
        ("_actions", "_add_action", "_option_string_actions", "_action_groups", "_group_actions", "_ExtendAction"),
        "argparse",
    ),
    "_worksheet_path": "openpyxl.worksheet._read_only",
    **dict.fromkeys(("_fonts", "_cell_styles", "_number_formats"), "openpyxl.workbook.workbook"),
    "_sh_abs_posn": "xlrd.book",
    **dict.fromkeys(("_rows", "_writer"), "openpyxl.worksheet._write_only"),
}
# Called, so a rename raises. Each of the operators also has a check or a test of its own.
CALLED = {
    "_pytree": "torch.utils._pytree",
    "_reader": "openpyxl.worksheet._reader:WorkSheetParser",
    "_world": "torch.distributed.distributed_c10d:_world.pg_map",
    "_get_default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "_get_backend": "torch.distributed:ProcessGroup._get_backend",
    "_get_sequence_number_for_group": "torch.distributed:ProcessGroupGloo._get_sequence_number_for_group",
    "_grouped_mm": "torch._grouped_mm",
    "_flash_attention_forward": "torch:ops.aten._flash_attention_forward",
    "_linear_pointwise": "torch:ops.mkldnn._linear_pointwise",
}


@functools.cache
def calls_in_trainer():
    nodes = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(Trainer))))
    return [node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]


def overrides():
    return [
        (ours, name)
        for ours in (SafeTrainer, PackedTrainer)
        for name, method in vars(ours).items()
        if inspect.isfunction(method) and hasattr(Trainer, name) and name != "__init__"
    ]


@pytest.mark.parametrize(("ours", "name"), overrides(), ids=lambda value: getattr(value, "__name__", value))
def test_trainer_still_calls_each_method_that_we_override_in_a_way_that_ours_takes(ours, name):
    calls = [call for call in calls_in_trainer() if ast.unparse(call.func) == f"self.{name}"]
    assert calls or name in ("train", "end")  # those two are for a recipe to call
    for call in calls:
        keywords = dict.fromkeys(keyword.arg for keyword in call.keywords if keyword.arg)
        inspect.signature(getattr(ours, name)).bind(None, *call.args, **keywords)


def test_the_run_itself_checks_for_each_private_override(model_folder, chats, tmp_path, monkeypatch):
    assert {name for _, name in overrides() if name.startswith("_")} == set(safe_trainer.PRIVATE_OVERRIDES)
    monkeypatch.delattr(Trainer, "_get_grad_norm")
    said = support.refusal(support.RECIPE / "train.py", *support.recipe_flags(model_folder, chats, tmp_path / "out"))
    assert "The installed Trainer has no _get_grad_norm" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", USED_UPSTREAM)
def test_the_library_still_uses_the_name(name):
    assert re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(USED_UPSTREAM[name])))


@pytest.mark.parametrize("name", CALLED)
def test_what_we_call_exists(name):
    assert pkgutil.resolve_name(CALLED[name]) is not None


def test_no_private_name_is_missing_from_these_lists():
    nodes = [node for path in SOURCE for node in ast.walk(ast.parse(path.read_bytes()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)}
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and hasattr(node.target, "id")}
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    defined |= {node.attr for node in stored if ast.unparse(node.value) == "self"}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("upstream.")]
    used |= {call.args[1].value for call in calls if call.args[1:] and isinstance(call.args[1], ast.Constant)}
    assert {"_tr_loss", "_materialize_copy"} <= used - defined  # it does see both ways of using one
    public = {"_exit", "_replace"}  # of `os`, and of a named tuple
    assert used - defined - public - USED_UPSTREAM.keys() - CALLED.keys() == set()


def test_an_assignment_to_a_name_that_is_gone_raises_and_a_scoped_one_is_undone():
    library = argparse.Namespace(known=1)
    with pytest.raises(UserError, match="has no renamed"):
        upstream.replace(library, "renamed", 2)
    with pytest.raises(ZeroDivisionError), upstream.replaced(library, "known", 0):
        print(1 / library.known)
    assert vars(library) == {"known": 1}


def test_each_option_of_lora_has_been_judged_for_the_fused_layer():
    """If PEFT gains one, decide whether `lora.is_plain_lora` must refuse it, and then list it here."""
    judged = """alora_invocation_tokens alpha_pattern arrow_config astra_config auto_mapping base_model_name_or_path
        bias corda_config ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode
        init_lora_weights kasa_config layer_replication layers_pattern layers_to_transform loftq_config
        lora_alpha lora_bias lora_dropout lora_ga_config megatron_config megatron_core modules_to_save
        monteclora_config peft_type peft_version qalora_group_size r rank_pattern revision
        runtime_config target_modules target_parameters task_type trainable_token_indices use_bdlora
        use_dora use_qalora use_rslora velora_config"""
    assert {field.name for field in dataclasses.fields(LoraConfig)} == set(judged.split())
