"""Run by `test_npu.py`, in a process that has the simulated NPU: its own traps, the self-check and the NF4 kernels."""

import json
import runpy

import bitsandbytes.functional as bnb
import pytest
import torch
import torch_npu
from torch.nn.functional import scaled_dot_product_attention
from torch_npu import chip, faults, ledger

from common import attention, npu, quantize, selfcheck
from common.console import UserError
from common.env import Device
from tests import tiny
from tests.ascend import FUSED
from tests.support import ROOT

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
    assert {kind for _, kind, *_ in ledger._counts} - {"aten"} == kinds


def test_fused_adamw_ignores_an_overflow():
    weight = torch.ones(3).npu()
    weight.grad, optimizer = torch.ones(3).npu(), torch.optim.AdamW([weight], fused=True)
    optimizer.found_inf = torch.ones(()).npu()
    optimizer.step()
    assert weight.cpu().lt(1).all()


def fuse(dtype, family="qwen3", **changes):
    model = tiny.model(family, **changes)
    attention.use_packed_attention(model)
    return list(npu.fuse_operators(model, CARD, dtype))


@pytest.mark.parametrize(("family", "dtype"), list(zip(npu.FAMILIES, [*DTYPES, torch.bfloat16], strict=True)))
def test_sound_operators_pass(family, dtype):
    assert fuse(dtype, family, head_dim=128) == FUSED


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("operator", "fault"),
    [(name, fault) for name in FUSED for fault in ("scale", "gradient", "no_autograd", "nan", "exception")]
    + [("npu_fusion_attention", fault) for fault in ("inverted_mask", "top_left", "not_causal", "short_sight")],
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


def test_a_fault_that_stops_the_cards_queue_ends_the_run_with_the_way_past_it(monkeypatch):
    monkeypatch.setitem(faults.PLANTED, "npu_swiglu", "exception")
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    try:
        with pytest.raises(UserError, match="SKIP_OPERATORS=npu_swiglu"):
            fuse(torch.float32)
    finally:
        chip.STOPPED.clear()
    monkeypatch.setenv("SKIP_OPERATORS", "npu_swiglu")
    assert fuse(torch.float32) == FUSED[:3]


def test_the_doctors_training_step_sees_samples_that_leak_into_each_other(monkeypatch, capsys):
    probe = runpy.run_path(str(ROOT / "tools/_probe.py"))
    monkeypatch.setenv("SKIP_OPERATORS", "npu_fusion_attention")

    def across_the_piece(module, query, key, value, _):
        everything = attention.Layout([len(query)], [len(query)], torch.arange(1).to(query.device))
        return attention.attend(module, query, key, value, everything)

    monkeypatch.setattr("common.layers.attend", across_the_piece)
    probe["training_step"](Device("npu", "", "bf16"))
    assert json.loads(capsys.readouterr().out)["status"] == "fault"


def test_an_operator_that_would_change_the_maths_is_left_out():
    assert fuse(torch.float32, hidden_act="gelu", attention_dropout=0.1) == ["npu_rms_norm", "npu_rotary_mul"]
    assert fuse(torch.float32, "gemma2") == []


def test_checking_leaves_the_random_numbers_alone():
    model, before = tiny.model(), torch.get_rng_state()
    npu.fuse_operators(model, CARD, torch.float32)
    quantize.prepare("nf4", CARD, torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


def dequantized_as_one_row(packed, state):
    """The AVX-512 kernel of bitsandbytes goes wrong where a block of weights runs on into the next row."""
    shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
    return bnb.dequantize_4bit(packed, state).view(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(512, 256), (48, 32), (7, 9), (3, 64)])
@pytest.mark.parametrize("options", [{}, {"blocksize": 128}])
def test_nf4_weights_equal_bitsandbytes_bit_for_bit(options, shape, dtype):
    quantize.prepare("nf4", CARD, dtype)
    (weight,) = selfcheck.draw([shape], "cpu", dtype)
    weight.view(-1)[64:128] = 0  # a block with no scale
    theirs, ours = (bnb.quantize_4bit(w, quant_type="nf4", **options) for w in (weight, weight.npu()))
    assert torch.equal(ours[0].cpu(), theirs[0])
    assert torch.equal(ours[1].absmax.cpu(), theirs[1].absmax)
    ledger._counts.clear()
    got = bnb.dequantize_4bit(*ours)
    assert {kind for _, kind, *_ in ledger._counts} == {"aten"}
    assert torch.equal(got.cpu().view(torch.uint8), dequantized_as_one_row(*theirs).view(torch.uint8))


def test_a_recipe_that_is_edited_to_fp4_works_too():
    quantize.prepare("nf4", CARD, torch.float32)
    (weight,) = selfcheck.draw([(48, 64)], "cpu", torch.float32)
    theirs, ours = (bnb.dequantize_4bit(*bnb.quantize_4bit(w, quant_type="fp4")).cpu() for w in (weight, weight.npu()))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)  # its C++ and Python tables of FP4 differ that much


def test_faulty_nf4_kernels_give_way_to_those_of_bitsandbytes(monkeypatch, capsys):
    monkeypatch.setattr(quantize, "_registered", [])
    monkeypatch.setattr(quantize, "_dequantize_4bit", lambda *a, sound=quantize._dequantize_4bit: sound(*a).flip(1))
    quantize.prepare("nf4", CARD, torch.float32)
    assert not quantize._registered
    assert "npu_nf4 is switched off, because its result differs" in capsys.readouterr().err


def test_a_library_that_raises_is_met_before_the_download(monkeypatch):
    monkeypatch.setattr("bitsandbytes.matmul_4bit", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match=r"raised ZeroDivisionError.*--quantize none"):
        quantize.prepare("nf4", CARD, torch.float32)
