"""Run by `test_npu.py`, in a process that has the simulated NPU: its own traps, the self-check and the NF4 kernels."""

import copy
import json
import random
import runpy

import bitsandbytes.functional as bnb
import pytest
import torch
import torch_npu
from peft import LoraConfig, get_peft_model
from torch.nn.functional import scaled_dot_product_attention
from torch_npu import chip, costs, faults, ledger
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainingArguments

from ascend_recipes.base.console import UserError
from ascend_recipes.devices import quantize, selfcheck
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import attention, fast_path, functions, lora, recompute
from ascend_recipes.fast.cards import backward_checks, npu
from ascend_recipes.fast.cards.operators import install_checked
from ascend_recipes.fast.families import DENSE_TEXT_MODELS
from ascend_recipes.models import preparing
from common.training.steps import TreeSteps
from common.training.trainer import PackedTrainer
from tests.helpers import tiny
from tests.helpers.ascend import FUSED
from tests.helpers.reference import assert_close, gradients, random_step, sequence, stock_loss, with_lora
from tests.helpers.support import ROOT

pytest_plugins = ["tests.simulated_npu.fixtures"]
CARD = torch.device("npu:0")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def attend(query, key, **options):
    options = {"actual_seq_qlen": [len(query)], "actual_seq_kvlen": [len(key)], **options}
    return torch_npu.npu_fusion_attention(query.npu(), key.npu(), key.npu(), 4, "TND", **options)[0].cpu()


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"sparse_mode": 3}, torch.ones(3, 5)),  # no mask, no causality
        ({"sparse_mode": 2, "atten_mask": MASK}, torch.ones(3, 5).tril()),
        ({"sparse_mode": 3, "atten_mask": MASK}, torch.ones(3, 5).tril(2)),
        ({"atten_mask": torch.eye(3, 5).bool()}, 1 - torch.eye(3, 5)),
    ],
)
def test_attention_has_a_scale_of_one_and_an_inverted_mask(options, visible):
    query, key = selfcheck.draw([(3, 4, 8), (5, 2, 8)], "cpu", torch.float32)
    q, k = query.transpose(0, 1), key.transpose(0, 1)
    want = scaled_dot_product_attention(q, k, k, visible.bool(), scale=1, enable_gqa=True).transpose(0, 1)
    options = {name: value.npu() if torch.is_tensor(value) else value for name, value in options.items()}
    torch.testing.assert_close(attend(query, key, **options), want)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (lambda: {"sparse_mode": 3, "atten_mask": MASK[:3, :3].npu()}, "2048"),
        (lambda: {"sparse_mode": 3, "atten_mask": MASK.float().npu()}, "mask"),
        (lambda: {"sparse_mode": 3, "atten_mask": MASK}, "Expected NPU tensor"),
        (lambda: {"actual_seq_qlen": [0, 3]}, "leading 0"),
        (lambda: {"actual_seq_qlen": [1, 2]}, "cumulative"),
        (lambda: {"actual_seq_qlen": torch.tensor([3]).npu()}, "on the host"),
        (lambda: {"pre_tokens": 3}, "pre_tokens"),
        (lambda: {"softmax_layout": "BSND"}, "softmax_layout"),
        (lambda: {"sparse_mode": 3, "actual_seq_qlen": [2, 3], "actual_seq_kvlen": [1, 3]}, "more queries than keys"),
    ],
)
def test_attention_refuses(options, said):
    with pytest.raises((RuntimeError, TypeError), match=said):
        attend(torch.ones(3, 4, 8), torch.ones(3, 2, 8), **options())


@pytest.mark.parametrize(
    ("work", "kinds"),
    [
        (lambda t: t >> 4, {"ai cpu"}),
        (lambda t: t & 15, {"ai cpu"}),
        (lambda t: t.int() & 15, set()),
        (lambda t: torch.bucketize(t, t), {"ai cpu"}),
        (lambda t: t[t > 1], {"ai cpu", "host read"}),
        (lambda t: t.tolist(), {"host read"}),
        (lambda t: bool(t.any()), {"host read"}),
    ],
)
def test_the_ledger_sees_slow_work(work, kinds):
    ledger._counts.clear()
    work(torch.arange(4, dtype=torch.uint8).npu())
    assert {kind for _, kind, *_ in ledger._counts} - {"aten", "memory"} == kinds


def test_fused_adamw_ignores_an_overflow():
    weight = torch.ones(3).npu()
    weight.grad, optimizer = torch.ones(3).npu(), torch.optim.AdamW([weight], fused=True)
    optimizer.found_inf = torch.ones(()).npu()
    optimizer.step()
    assert weight.cpu().lt(1).all()


def fuse(dtype, family="qwen3", **changes):
    model = tiny.model(family, **changes)
    attention.use_packed_attention(model)
    return list(install_checked(model, CARD, dtype, npu.operators_for(model)))


@pytest.mark.parametrize(("family", "dtype"), list(zip(DENSE_TEXT_MODELS, [*DTYPES, torch.bfloat16], strict=True)))
def test_sound_operators_pass(family, dtype):
    assert fuse(dtype, family, head_dim=128) == FUSED


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("operator", "fault"),
    [(name, fault) for name in FUSED for fault in ("scale", "gradient", "no_autograd", "nan", "exception")]
    + [
        ("npu_fusion_attention", fault)
        for fault in ("inverted_mask", "top_left", "not_causal", "short_sight", "long_prefix")
    ],
)
def test_every_fault_is_caught_in_every_precision(operator, fault, dtype, monkeypatch, capsys):
    monkeypatch.setitem(faults.PLANTED, operator, fault)
    monkeypatch.setattr(npu, "OPERATORS", {operator: npu.OPERATORS[operator]})
    assert fuse(dtype) == []
    assert f"{operator} is switched off" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["", "scale", "nan", "exception"])
def test_fused_adamw_is_checked(fault, monkeypatch):
    monkeypatch.setitem(faults.PLANTED, "fused_adamw", fault)
    assert bool(npu.FUSED_ADAMW.fault(CARD, torch.float32)) == bool(fault)


@pytest.mark.parametrize(("fault", "level"), [("exception", "2"), ("launch", "1")])
def test_a_fault_that_stops_the_cards_queue_ends_the_run_with_the_way_past_it(fault, level, monkeypatch):
    monkeypatch.setitem(faults.PLANTED, "npu_swiglu", fault)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", level)
    try:
        with pytest.raises(UserError, match="SKIP_OPERATORS=npu_swiglu"):
            fuse(torch.float32)
    finally:
        chip.STOPPED.clear()
    monkeypatch.setenv("SKIP_OPERATORS", "npu_swiglu")
    assert fuse(torch.float32) == FUSED[:3]


def test_the_doctors_training_step_sees_samples_that_leak_into_each_other(monkeypatch, capsys):
    probe = runpy.run_path(str(ROOT / "tools/_diagnosing/probe.py"))
    monkeypatch.setenv("SKIP_OPERATORS", "npu_fusion_attention")

    def across_the_piece(module, query, key, value, _):
        everything = attention.SegmentLayout([len(query)], [len(query)], torch.arange(1).to(query.device))
        return attention.attend(module, query, key, value, everything)

    monkeypatch.setattr("ascend_recipes.fast.layers.attend", across_the_piece)
    probe["training_step"](Device("npu", "", "bf16"))
    assert json.loads(capsys.readouterr().out)["status"] == "fault"


@pytest.mark.parametrize("level", ["1", "2"])
@pytest.mark.parametrize(("name", "fused"), [("Ascend310P3", ["npu_rms_norm", "npu_swiglu"]), ("Ascend910B", [])])
def test_nothing_is_tried_that_would_stop_an_older_chip(name, fused, level, play, monkeypatch, capsys):
    play(name)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", level)
    assert fuse(torch.float16, head_dim=128) == fused
    assert "npu_rotary_mul is switched off, because the vendor does not offer it" in capsys.readouterr().err
    runpy.run_path(str(ROOT / "tools/_diagnosing/probe.py"))["_operator"](
        "npu_rotary_mul", [], Device("npu", name, "fp16"), None
    )
    assert json.loads(capsys.readouterr().out)["status"] == "warning"
    assert not chip.STOPPED
    with pytest.raises(RuntimeError, match="JIT is off"):
        npu.rotary(torch.ones(1, 2, 3, 128).npu(), *[torch.ones(1, 3, 128).npu()] * 2)
    assert chip.STOPPED


def test_rotary_takes_tokens_before_heads_too():
    x, cos, sin = selfcheck.draw([(1, 5, 2, 8), (1, 5, 1, 8), (1, 5, 1, 8)], CARD, torch.float32)
    heads_first = torch_npu.npu_rotary_mul(*(tensor.transpose(1, 2) for tensor in (x, cos, sin)))
    assert torch.equal(torch_npu.npu_rotary_mul(x, cos, sin), heads_first.transpose(1, 2))


def test_a_dropout_mask_is_packed_into_bits():
    ones = torch.ones(3, 50).npu()
    kept, mask = torch.native_dropout(ones, 0.5, True)
    assert (mask.dtype, mask.shape) == (torch.uint8, (256 // 8,))
    assert torch.equal(torch.ops.aten.native_dropout_backward(ones, mask, 2), kept)
    with pytest.raises(RuntimeError, match="packed mask"):
        torch.ops.aten.native_dropout_backward(ones, kept.bool(), 2)


def test_autocast_follows_the_vendors_table():
    wide = torch.ones(2, 2, 2).npu()
    narrow = wide.bfloat16()
    with torch.autocast("npu", torch.bfloat16):
        widened = [
            narrow.sum(),
            narrow.softmax(0),
            narrow.cumsum(0),
            narrow.exp(),
            narrow.log(),
            narrow.addcmul(wide, wide),
        ]
        narrowed = [torch.conv1d(wide, wide), torch.einsum("abc,abd", wide, wide), narrow.softmax(0, torch.bfloat16)]
    assert [{result.dtype for result in results} for results in (widened, narrowed)] == [
        {torch.float32},
        {torch.bfloat16},
    ]


def test_each_card_has_its_number(monkeypatch):
    monkeypatch.setenv("SIMULATED_NPU_CARDS", "2")
    first = torch.ones(2).npu()
    torch.npu.set_device(1)
    try:
        assert {torch.ones(2).to("npu").device.index, torch.ones(2, device="npu").exp().device.index} == {1}
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([first, torch.ones(2).npu()])
    finally:
        torch.npu.set_device(0)


def test_the_memory_ends_for_tensors_and_for_workspaces(monkeypatch):
    result, rows = torch.ones(512, 512, dtype=torch.bfloat16).npu(), torch.ones(512, 1, dtype=torch.bfloat16).npu()
    monkeypatch.setenv("SIMULATED_NPU_FREE_MIB", str(torch.npu.memory_allocated() / 2**20 + 1))
    assert (result + rows @ rows.T)[0, 0] == 2
    for too_much in (lambda: result.repeat(8, 1), lambda: result.addmm_(rows, rows.T)):
        with pytest.raises(RuntimeError, match=r"NPU out of memory.*60\.97 GiB total capacity"):
            too_much()


def enabled(precision="bf16", dropout=0.05):
    device = Device("npu", "Ascend910B2", precision)
    adapter = LoraConfig(target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    model = get_peft_model(tiny.model().to(device.dtype), adapter).to(CARD)
    return model, fast_path.enable(model, 99, device=device, own={})


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_our_own_backward_passes_are_checked_with_dropout(precision, capsys):
    ledger._counts.clear()
    assert enabled(precision)[1].fused_lora
    assert "switched off" not in capsys.readouterr().err
    ran = {what for _, kind, what, _ in ledger._counts if kind == "aten"}
    assert "aten::native_dropout_backward" in ran
    assert ("aten::scatter_add.out" in ran) == (precision != "fp16")


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_equal_stock_on_the_host(seed, tmp_path):
    rng = random.Random(seed)
    model, sequences = with_lora(tiny.model(["qwen2", "qwen3"][seed % 2])).train(), random_step(rng)
    stock = copy.deepcopy(model)
    want = stock_loss(stock, sequences)
    want.backward()
    recompute.enable(model.get_base_model(), rng.randint(0, 3))
    fast = fast_path.enable(model.to(CARD), 999, device=Device("npu", "Ascend910B2", "fp32"))
    assert "npu_fusion_attention" in fast.names
    args = TrainingArguments(tmp_path, disable_tqdm=True)
    trainer = PackedTrainer(model=model, args=args, fast=fast, micro_batch_tokens=rng.choice([12, 30, 64]))
    trainer.current_gradient_accumulation_steps, step = 1, trainer.builder([[one] for one in sequences])
    waits = costs.TOTALS["waits"]
    loss = trainer.train_on(model, step)
    assert costs.TOTALS["waits"] - waits == 1  # for all its pieces
    assert loss.item() == pytest.approx(want.item(), rel=1e-4)
    assert_close({name: gradient.cpu() for name, gradient in gradients(model).items()}, gradients(stock))


def test_fused_lora_gives_way_to_peft_where_the_card_gets_it_wrong(monkeypatch, capsys):
    monkeypatch.setitem(faults.PLANTED, "addmm", "scale")
    model, fast = enabled()
    assert "fused_lora" not in fast.names
    assert not any("forward" in vars(layer) for layer in model.modules() if lora.is_plain_lora(layer))
    assert "fused_lora is switched off, because its result differs" in capsys.readouterr().err


def test_a_mask_that_is_misread_on_the_way_back_ends_the_run_unless_dropout_is_off(monkeypatch):
    monkeypatch.setitem(faults.PLANTED, "native_dropout_backward", "other_bits")
    with pytest.raises(UserError, match=r"its gradient differs.*--lora_dropout 0"):
        enabled()
    assert enabled(dropout=0)[1].fused_lora


def test_the_frozen_heads_loss_gives_way_to_autograd_where_the_card_gets_it_wrong(monkeypatch, capsys):
    monkeypatch.setitem(faults.PLANTED, "scatter_add", "scale")
    model, _ = enabled("fp32", dropout=0)
    assert "frozen_head_loss is switched off, because its gradient differs" in capsys.readouterr().err
    head, targets = model.get_output_embeddings(), torch.arange(5).npu()
    hidden = torch.randn(5, head.in_features).npu().requires_grad_()
    losses = -head(hidden, targets=targets).mean(), torch.nn.functional.cross_entropy(head(hidden), targets)
    torch.testing.assert_close(*(torch.autograd.grad(loss, hidden)[0].cpu() for loss in losses))


@pytest.mark.parametrize(("scale", "status"), [(1, "ok"), (1.2, "fault")])
def test_the_doctors_lora_step_sees_a_wrong_gradient(scale, status, monkeypatch, capsys):
    def spoilt(*args, sound=functions._JoinedSwiGLU.backward):
        return scale * sound(*args)

    monkeypatch.setenv("SKIP_OPERATORS", "npu_swiglu")
    monkeypatch.setattr(functions._JoinedSwiGLU, "backward", staticmethod(spoilt))
    runpy.run_path(str(ROOT / "tools/_diagnosing/probe.py"))["lora_step"](Device("npu", "", "bf16"))
    finding = json.loads(capsys.readouterr().out)
    assert (finding["status"], "fused_lora" in finding["facts"]["fast_paths"]) == (status, True)


def test_an_operator_that_would_change_the_maths_is_left_out():
    assert fuse(torch.float32, hidden_act="gelu", attention_dropout=0.1) == ["npu_rms_norm", "npu_rotary_mul"]
    assert fuse(torch.float32, "gemma2") == []


def test_checking_leaves_the_random_numbers_alone():
    model, before = tiny.model(), torch.get_rng_state()
    install_checked(model, CARD, torch.float32, npu.OPERATORS)
    quantize.choose_kernels("nf4", CARD, torch.float32)
    assert not backward_checks.lora_check(32, 0.1, torch.float32).fault(CARD, torch.float32)
    assert not backward_checks.loss_check(100, torch.float32).fault(CARD, torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


def dequantized_as_one_row(packed, state):
    """The AVX-512 kernel of bitsandbytes goes wrong where a block of weights runs on into the next row."""
    shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
    return bnb.dequantize_4bit(packed, state).view(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(512, 256), (48, 32), (7, 9), (3, 64)])
@pytest.mark.parametrize("options", [{}, {"blocksize": 128}])
def test_nf4_weights_equal_bitsandbytes_bit_for_bit(options, shape, dtype):
    quantize.choose_kernels("nf4", CARD, dtype)
    (weight,) = selfcheck.draw([shape], "cpu", dtype)
    weight.view(-1)[64:128] = 0  # a block with no scale
    theirs, ours = (bnb.quantize_4bit(w, quant_type="nf4", **options) for w in (weight, weight.npu()))
    assert torch.equal(ours[0].cpu(), theirs[0])
    assert torch.equal(ours[1].absmax.cpu(), theirs[1].absmax)
    ledger._counts.clear()
    got = bnb.dequantize_4bit(*ours)
    assert {kind for _, kind, *_ in ledger._counts} == {"aten", "memory"}
    assert torch.equal(got.cpu().view(torch.uint8), dequantized_as_one_row(*theirs).view(torch.uint8))


def test_a_recomputed_layer_unpacks_nf4_twice_and_has_the_same_gradient(tmp_path):
    quantize.choose_kernels("nf4", CARD, torch.float32)
    folder, found, unpacked = tiny.save_model(tmp_path, **tiny.IN_WHOLE_BLOCKS), [], []
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for recomputed in (0, 3):
        base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map={"": CARD})
        recompute.enable(base, recomputed)
        model = with_lora(base, ["q_proj", "v_proj"]).train()
        fast = preparing.make_ready(model, 99, False, None)
        step = TreeSteps(fast, 99)([[sequence(list(range(20)), range(20))]])
        ledger._counts.clear()
        model(**step.walk.on(CARD).passes[0].inputs).loss.backward()
        unpacked.append(sum(n for (_, _, what, _), n in ledger._counts.items() if "index_select" in str(what)))
        found.append({name: gradient.cpu() for name, gradient in gradients(model).items()})
    assert_close(*found)
    assert (
        2 * 21 - 3 <= unpacked[0] <= unpacked[1] < 2.5 * 21
    )  # three layers of seven matrices, and a few other look-ups


def test_a_recipe_that_is_edited_to_fp4_works_too():
    quantize.choose_kernels("nf4", CARD, torch.float32)
    (weight,) = selfcheck.draw([(48, 64)], "cpu", torch.float32)
    theirs, ours = (bnb.dequantize_4bit(*bnb.quantize_4bit(w, quant_type="fp4")).cpu() for w in (weight, weight.npu()))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)  # its C++ and Python tables of FP4 differ that much


def test_faulty_nf4_kernels_give_way_to_those_of_bitsandbytes(monkeypatch, capsys):
    monkeypatch.setattr(quantize, "_registered", [])
    monkeypatch.setattr(quantize, "_dequantize_4bit", lambda *a, sound=quantize._dequantize_4bit: sound(*a).flip(1))
    quantize.choose_kernels("nf4", CARD, torch.float32)
    assert not quantize._registered
    assert "npu_nf4 is switched off, because its result differs" in capsys.readouterr().err


def test_a_library_that_raises_is_met_before_the_download(monkeypatch):
    monkeypatch.setattr("bitsandbytes.matmul_4bit", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match=r"raised ZeroDivisionError.*--quantize none"):
        quantize.choose_kernels("nf4", CARD, torch.float32)
