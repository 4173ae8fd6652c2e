"""What is particular to the QLoRA and the full-tuning recipe, in one process."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from ascend_recipes.base.console import UserError
from ascend_recipes.devices import quantize
from tests.helpers import results, support, tiny
from tests.helpers.reference import stock_loss, stock_sequences
from tests.helpers.support import FULL, QLORA, read_jsonl, train
from tests.helpers.tracing import LiveBytes


def test_qlora_defaults_and_its_adapter_in_stock_peft(chats, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3", **tiny.IN_WHOLE_BLOCKS)
    summary = train(model, chats, tmp_path / "out", "--learning_rate", 1e-2, recipe=QLORA)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (16, 32, 7)
    assert (summary["settings"]["quantize"], summary["steps"]) == ("nf4", 3)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4)
    heldout = list(stock_sequences(read_jsonl(tmp_path / "out/heldout.jsonl"), AutoTokenizer.from_pretrained(model)))
    tuned = PeftModel.from_pretrained(base, tmp_path / "out").train()
    for layer in tuned.modules():  # in training mode, where bitsandbytes leaves the weights' format alone
        layer.p = 0
    assert stock_loss(tuned, heldout).item() == pytest.approx(summary["eval_loss_after"], rel=1e-5)
    assert summary["eval_loss_after"] != pytest.approx(summary["eval_loss_before"], rel=1e-3)


def test_the_tools_quantise_as_an_edited_recipe_did(chats, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3", **tiny.IN_WHOLE_BLOCKS)
    (tmp_path / "train.py").write_text((QLORA / "train.py").read_text().replace('quant_type="nf4"', 'quant_type="fp4"'))
    summary = train(model, chats, tmp_path / "out", "--max_steps", 1, recipe=tmp_path)
    support.run_script(results.EVALUATE, tmp_path / "out", "--max_new_tokens", 1)
    scores = results.read(tmp_path / "out/evaluation/scores.json")
    assert summary["quantization"]["bnb_4bit_quant_type"] == "fp4"
    assert scores["after"]["loss"] == pytest.approx(summary["eval_loss_after"], rel=1e-5)


def test_qlora_never_holds_the_unquantised_model(chats, tmp_path, monkeypatch):
    """The file is bf16 and the run fp32, so that each weight that is read is a new tensor, which is counted."""
    folder = tiny.save_model(tmp_path / "model", "qwen3")
    model = tiny.model("qwen3", hidden_size=128, intermediate_size=512, head_dim=16, num_hidden_layers=24)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="2MB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    peak, load = LiveBytes(views_count=False), AutoModelForCausalLM.from_pretrained

    def watched(*args, **kwargs):
        assert kwargs["device_map"] == {"": torch.device("cpu")}
        with peak:
            return load(*args, **kwargs)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", watched)
    train(folder, chats, tmp_path / "out", "--max_steps", 1, "--eval_fraction", 0, recipe=QLORA)
    assert 0.5 < peak.peak / model.num_parameters() < 1.2  # bytes for each weight; 16 bits would be 2


def test_evaluation_does_not_repack_4_bit_weights_for_recent_cpus(tmp_path, monkeypatch):
    model_folder = tiny.save_model(tmp_path, **tiny.IN_WHOLE_BLOCKS)
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = AutoModelForCausalLM.from_pretrained(
        model_folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    quantize.adapt(model)
    model.eval()(torch.tensor([[1, 2]]))
    assert not getattr(model.model.layers[0].self_attn.q_proj.weight.quant_state, "packing_format_for_cpu", False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_full_tuning_on_text_gives_a_stock_model_with_fp32_weights(precision, tmp_path):
    model = tiny.save_model(tmp_path / "base", template="qwen2", stop="<|endoftext|>")
    rows = support.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"{i} where is my order " * 9} for i in range(20)])
    summary = train(model, rows, tmp_path / "out", "--dtype", precision, "--max_length", 32, recipe=FULL)
    assert (summary["settings"]["learning_rate"], summary["settings"]["deepspeed"]) == (2e-5, None)
    assert summary["eval_loss_after"] < summary["eval_loss_before"]
    before, after = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (model, tmp_path / "out"))
    assert all(after[name].dtype == torch.float32 and not torch.equal(after[name], before[name]) for name in before)


def test_full_tuning_starts_from_a_checkpoint_and_never_writes_over_its_base(chats, tmp_path):
    train(tiny.save_model(tmp_path / "base"), chats, tmp_path / "out", recipe=FULL)
    again = support.recipe_flags(tmp_path / "out", chats, tmp_path / "out", "--num_train_epochs", 2)
    train(tmp_path / "out/checkpoint-3", chats, tmp_path / "next", "--max_steps", 1, recipe=FULL)
    assert "would write into or over" in support.refusal(FULL / "train.py", *again)


def test_4_bit_layers_that_this_cpu_would_misread_are_refused(model_folder, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    nf4, cpu = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), torch.device("cpu")
    with pytest.raises(UserError, match=r"width 32.*no multiple of 64.*--quantize none"):
        quantize.adapt(AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=nf4))
    with pytest.raises(UserError, match="no multiple of 64"):
        quantize.require_readable(tiny.model(), "nf4", cpu)
    quantize.require_readable(tiny.model(), "int8", cpu)
    quantize.require_readable(tiny.model(), "nf4", torch.device("cuda"))
    quantize.require_readable(tiny.model(**tiny.IN_WHOLE_BLOCKS), "nf4", cpu)
