"""Loading a model, finding its parts, and the names of its weights."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from ascend_recipes.base.console import UserError
from ascend_recipes.fast import model_parts
from ascend_recipes.models import loading, weight_names
from tests.helpers import tiny


@pytest.fixture(scope="module")
def with_a_tower(tmp_path_factory):
    return tiny.save_published(tmp_path_factory.mktemp("qwen3.5"), "Qwen3.5-0.8B")


def test_the_parts_are_found_through_pefts_wrapper():
    base = tiny.model()
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj", "lm_head"]))
    assert model_parts.of(adapted) == model_parts.of(base) == model_parts.ModelParts(base.model, base.lm_head)
    assert model_parts.of(adapted).layers is base.model.layers
    assert hasattr(model_parts.of(adapted).head, "lora_A")


def test_the_text_model_is_loaded_and_found_beside_a_vision_tower(with_a_tower):
    text = loading.from_folder(with_a_tower, torch.float32)
    whole = AutoModelForImageTextToText.from_pretrained(with_a_tower, dtype=torch.float32)
    assert type(text).__name__ == "Qwen3_5ForCausalLM"
    assert model_parts.of(whole) == model_parts.ModelParts(whole.model.language_model, whole.lm_head)
    assert (weight_names.has_a_tower(text), weight_names.has_a_tower(whole)) == (False, True)
    for name, weight in text.state_dict().items():
        assert torch.equal(whole.state_dict()[weight_names.beside_a_tower(name)], weight)


@pytest.mark.parametrize(
    ("alone", "beside_a_tower"),
    [
        ("model.norm.weight", "model.language_model.norm.weight"),
        ("base_model.model.model.layers.0.lora_A", "base_model.model.model.language_model.layers.0.lora_A"),
        ("base_model.model.lm_head.lora_A.weight", "base_model.model.lm_head.lora_A.weight"),
    ],
)
def test_a_weight_is_renamed_both_ways(alone, beside_a_tower):
    assert (weight_names.beside_a_tower(alone), weight_names.text_only(beside_a_tower)) == (beside_a_tower, alone)


def test_damaged_weights_get_a_remedy(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(UserError, match="download it again"):
        loading.from_folder(tmp_path, torch.float32)
