"""Switching between a run's base model and its tuned model, against stock transformers and PEFT."""

from argparse import Namespace

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ascend_recipes.models.run_models import Models
from ascend_recipes.runs.results import opening

IDS = [[5, 9, 17, 4, 11]]


def opened(run, dtype):
    options = Namespace(plain=False, quantize=None, dtype=dtype, use_cpu=True, model=None, hub="auto")
    return Models(opening.open_result(str(run), options), options)


def merged_layers(models):
    return [name for name, layer in models._model.named_modules() if getattr(layer, "merged_adapters", None)]


def test_an_adapter_is_merged_in_fp32_and_can_still_be_switched_off(labeller, model_folder):
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32), labeller)
    with torch.no_grad():
        expected = {True: stock(torch.tensor(IDS)).logits}
        with stock.disable_adapter():
            expected[False] = stock(torch.tensor(IDS)).logits
    assert not torch.allclose(expected[True], expected[False], atol=1e-2)

    models = opened(labeller, "fp32")
    for tuned in (True, False, True, True, False):
        models.use(tuned)
        torch.testing.assert_close(
            models.decoder.logits(IDS, [range(len(IDS[0]))]), expected[tuned], atol=1e-4, rtol=1e-4
        )
        assert bool(merged_layers(models)) == tuned
        assert "lm_head" not in merged_layers(models)  # which may be the embedding too


def test_an_adapter_is_not_rounded_into_16_bit_weights(labeller):
    models = opened(labeller, "bf16")
    models.use(tuned=True)
    assert not merged_layers(models)
