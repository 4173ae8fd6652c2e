"""Run by `test_npu.py`, in a process that has the simulated NPU: what its SDPA refuses, our own, and generation."""

import copy
import functools
import json
import runpy

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as stock_attention
from torch_npu import costs, faults, ledger

from ascend_recipes.answers.generation.decoding import Decoder
from ascend_recipes.answers.generation.sampling import GREEDY, Sampling
from ascend_recipes.base import known_errors
from ascend_recipes.base.console import UserError
from ascend_recipes.devices import hardware, npu_attention, selfcheck
from ascend_recipes.fast import attention
from ascend_recipes.models import preparing
from tests.answers.generation.test_decoding import MODELS, STOPS, prompts_behind, stock
from tests.helpers import tiny
from tests.helpers.ascend import CANN_PAIRS
from tests.helpers.support import ROOT

pytest_plugins = ["tests.simulated_npu.fixtures"]
CARD = torch.device("npu:0")
OLD_CHIPS = ["Ascend310P3", "Ascend910B"]
MACHINES = [("Ascend910B2", "8.3"), ("Ascend910B2", "9.1"), ("Ascend310P3", "8.3")]
GROUPED = {"num_attention_heads": 12, "num_key_value_heads": 2}


def stock_generate(prompts, device):
    """Until `choose_device` is called, this is stock SDPA all the way down, as it was in our earlier releases."""
    ids = torch.tensor(prompts, device=device)
    model = tiny.model(**GROUPED).eval().to(device)
    return model.generate(ids, attention_mask=ids.ne(0), max_new_tokens=2, do_sample=False, pad_token_id=0).tolist()


def assert_explained(error, advice):
    (found,) = known_errors.explain(f"RuntimeError: {error.value}")
    assert advice in found


@pytest.mark.parametrize("cann", CANN_PAIRS)
def test_stock_transformers_cannot_decode_a_padded_batch_before_cann_9_1(cann, play):
    play("Ascend910B2", cann)
    padded = [[0, 0, 50, 51], [52, 53, 54, 55]]
    if cann not in ("8.3", "8.5", "9.0"):
        assert stock_generate(padded, CARD) == stock_generate(padded, "cpu")
        return
    said = r"561103: get unsupported atten_mask shape, the shape is \[2, 1, 1, 5\]. B=\[2\], N=\[2\], Sq=\[6\]"
    with pytest.raises(RuntimeError, match=said) as error:
        stock_generate(padded, CARD)
    assert_explained(error, "broadcast")


@pytest.mark.parametrize("name", OLD_CHIPS)
def test_an_older_chip_drops_grouped_heads_with_cann_8_3(name, play):
    lone, layout = [[50, 51, 52]], attention.SegmentLayout([3], [3], torch.arange(3).to(CARD))
    piece = selfcheck.draw([(3, 12, 8), (3, 2, 8), (3, 2, 8)], CARD, torch.float32)
    play(name, "8.5")
    assert stock_generate(lone, CARD) == stock_generate(lone, "cpu")
    play(name, "8.3")
    for call in (lambda: stock_generate(lone, CARD), lambda: attention.by_segments(*piece, layout, 1.0)):
        with pytest.raises(RuntimeError, match=r"tensor a \(12\) must match the size of tensor b \(2\)") as error:
            call()
        assert_explained(error, "grouped")
    hardware.choose_device("fp32")
    want = attention.by_segments(*(t.cpu() for t in piece), attention.SegmentLayout([3], [3], torch.arange(3)), 1.0)
    torch.testing.assert_close(attention.by_segments(*piece, layout, 1.0).cpu(), want)


def mask(*shape):
    """Each query sees the first key, and about half of the others."""
    visible = selfcheck.draw([shape], "cpu", torch.float32)[0] > 0
    visible[..., 0] = True
    return visible


QUERY, KEY = (2, 6, 3, 8), (2, 2, 5, 8)
# The shapes and options of calls that torch takes, and what a 910B says of each with CANN 8.3.
CALLS = {
    "no mask": ([QUERY, KEY, KEY], {}, ""),
    "fewer causal queries than keys": ([QUERY, KEY, KEY], {"is_causal": True}, ""),
    "a whole mask": ([QUERY, KEY, KEY], {"attn_mask": mask(2, 6, 3, 5), "scale": 0.7}, ""),
    "one mask for all rows": ([QUERY, KEY, KEY], {"attn_mask": mask(3, 5)}, ""),
    "a narrow value": ([QUERY, KEY, (2, 2, 5, 4)], {}, ""),
    "one mask for all queries": ([QUERY, KEY, KEY], {"attn_mask": mask(2, 1, 1, 5)}, "unsupported atten_mask shape"),
    "a mask for each head": ([QUERY, KEY, KEY], {"attn_mask": mask(1, 6, 3, 5)}, "unsupported atten_mask shape"),
    "a mask of three axes": ([QUERY, KEY, KEY], {"attn_mask": mask(6, 3, 5)}, "must match the size"),
    "a bias": ([QUERY, KEY, KEY], {"attn_mask": mask(2, 1, 3, 5).log() + torch.arange(5)}, "must match the size"),
    "a large head": ([(2, 6, 3, 520), *[(2, 2, 5, 520)] * 2], {}, "must match the size"),
    "no batch axis": ([QUERY[1:], KEY[1:], KEY[1:]], {}, "must match the size"),
    "a wide value": ([QUERY, KEY, (2, 2, 5, 16)], {}, "only support kD >= vD"),
    "one query for all rows": ([(1, 6, 3, 8), KEY, KEY], {}, "batch sizes"),
}


def on_card(options):
    return {name: value.to(CARD) if torch.is_tensor(value) else value for name, value in options.items()}


def against_the_host(function, shapes, options):
    def on_host(*tensors):
        return stock_attention(*(tensor.cpu() for tensor in tensors), **options, enable_gqa=True)

    return selfcheck.Check(functools.partial(function, **on_card(options), enable_gqa=True), on_host, shapes)


@pytest.mark.parametrize("call", CALLS)
def test_what_the_cards_own_attention_refuses(call, play):
    shapes, options, said = CALLS[call]
    fault = against_the_host(stock_attention, shapes, options).fault(CARD, torch.float32)
    assert said in fault and bool(fault) == bool(said)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"attn_mask": mask(3, 5), "is_causal": True}, "should be none when is_causal"),
        ({"attn_mask": mask(3, 5).half()}, "bool or to match query dtype"),
        ({"dropout_p": 1.0}, "keep_prob"),
    ],
)
def test_what_torch_npu_refuses_before_the_kernel(options, said):
    with pytest.raises(RuntimeError, match=said):
        stock_attention(*selfcheck.draw([QUERY, KEY, KEY], CARD, torch.float32), **on_card(options))


@pytest.mark.parametrize(("name", "cann"), MACHINES)
def test_our_attention_takes_every_call(name, cann, play):
    play(name, cann)
    hardware.choose_device()
    for call, (shapes, options, _) in CALLS.items():
        check = against_the_host(functional.scaled_dot_product_attention, shapes, options)
        assert (call, check.fault(CARD, torch.float32), check.fault(CARD, torch.float16)) == (call, "", "")


@pytest.mark.parametrize(("name", "cann"), MACHINES)
def test_padding_stays_finite_and_dropout_drops(name, cann, play):
    play(name, cann)
    hardware.choose_device()
    query, key = selfcheck.draw([QUERY, KEY], CARD, torch.float16)
    attend = functools.partial(functional.scaled_dot_product_attention, query, key, enable_gqa=True)
    nothing = torch.zeros(2, 1, 3, 5, dtype=torch.bool).to(CARD)
    assert attend(key, nothing).cpu().isfinite().all() and attend(key, nothing.float().log()).cpu().isfinite().all()
    torch.manual_seed(0)
    kept = attend(torch.ones_like(key), dropout_p=0.5).cpu().float()
    assert (kept.std() > 0.2, kept.mean().item()) == (True, pytest.approx(1, abs=0.3))


@functools.cache
def reference(name):
    family, sizes = MODELS[name]
    model = tiny.model(family, **sizes).eval()
    return model, [stock(model, prompt, 4) for prompt in prompts_behind(10)[:3]]


@pytest.mark.parametrize(
    ("family", "name", "cann"),
    [(family, "Ascend910B2", "8.3") for family in MODELS]
    + [(family, "Ascend310P3", "8.3") for family in ("qwen2", "a sliding window", "latent attention")]
    + [("qwen2", "Ascend910B2", "9.1"), ("linear attention", "Ascend910B", "8.3")],
)
def test_answers_are_those_of_stock_transformers_on_the_host(family, name, cann, play, monkeypatch):
    """A padded batch behind a shared prefix and a lone prompt, in a cache that must grow."""
    monkeypatch.setattr("ascend_recipes.answers.generation.key_cache.SPARE_TOKENS", 1)
    play(name, cann)
    device, (on_host, wanted), prompts = hardware.choose_device("fp32"), reference(family), prompts_behind(10)[:3]
    model = copy.deepcopy(on_host).to(CARD)
    preparing.make_ready(model, 32, True, device)
    assert Decoder(model, STOPS, plain=True).complete(prompts, 4) == wanted
    assert Decoder(model, STOPS).complete(prompts, 4) == wanted
    assert Decoder(model, STOPS).complete(prompts[1:2], 4) == wanted[1:2]


def test_a_prompt_of_one_token_does_not_see_the_caches_spare_room(play):
    hardware.choose_device("fp32")
    model = tiny.model().eval()
    wanted = stock(model, [50], 3)
    assert Decoder(model.to(CARD), STOPS).complete([[50]], 3) == [wanted]


def test_a_saved_model_does_not_name_our_attention(play, tmp_path):
    tiny.model().save_pretrained(tmp_path / "host")
    device, model = hardware.choose_device("fp32"), tiny.model().to(CARD)
    preparing.make_ready(model, 32, False, device)
    model.save_pretrained(tmp_path / "card")
    assert (tmp_path / "card/config.json").read_text() == (tmp_path / "host/config.json").read_text()


def cost_of_a_token(prompts, sampling=GREEDY):
    decoder, totals = Decoder(tiny.model(**GROUPED, head_dim=64).to(CARD), [0]), []
    for tokens in (2, 3):
        before = costs.TOTALS.copy()
        decoder.complete(prompts, tokens, sampling, [1, 2])
        totals.append(costs.TOTALS - before)
    return totals[1] - totals[0]


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1.0, top_k=5, top_p=0.9)])
@pytest.mark.parametrize("prompts", [[[50] * 9], [[50] * 9, [60] * 4]])
def test_the_host_waits_once_for_a_token(prompts, sampling, play):
    hardware.choose_device("fp32")
    assert cost_of_a_token(prompts, sampling)["waits"] == 1


def test_a_token_reads_the_keys_and_values_once_and_copies_none(play):
    hardware.choose_device("fp32")
    short, long = (cost_of_a_token([[50] * length, [60] * 4])["bytes"] for length in (10, 110))
    more_in_the_cache = 100 * 2 * 3 * 2 * 2 * 64 * 4  # tokens, rows, layers, key and value, heads, size, bytes
    assert 1 <= (long - short) / more_in_the_cache < 1.1


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("fault", ["", "scale", "no_mask", "not_causal", "nan_in_padding", "exception"])
def test_a_faulty_kernel_gives_way_to_plain_products(fault, dtype, play, monkeypatch, capsys):
    monkeypatch.setitem(faults.PLANTED, "sdpa", fault)
    device = hardware.choose_device(dtype)
    assert ("npu_sdpa is switched off" in capsys.readouterr().err) == bool(fault)
    ledger._counts.clear()
    check = against_the_host(functional.scaled_dot_product_attention, *CALLS["a whole mask"][:2])
    assert check.fault(CARD, device.dtype) == ""
    assert any(what == "aclnnFlashAttentionScore" for _, _, what, _ in ledger._counts) == (not fault)


def test_a_kernel_that_stops_the_card_can_be_left_out(play, monkeypatch):
    monkeypatch.setitem(faults.PLANTED, "sdpa", "launch")
    with monkeypatch.context() as skipping:
        skipping.setenv("SKIP_OPERATORS", npu_attention.NAME)
        hardware.choose_device()
        assert stock_generate([[0, 50], [51, 52]], CARD) == stock_generate([[0, 50], [51, 52]], "cpu")
    with pytest.raises(UserError, match="SKIP_OPERATORS=npu_sdpa"):
        hardware.choose_device()


@pytest.mark.parametrize(
    ("name", "fault", "status"),
    [("Ascend910B2", "", "ok"), ("Ascend310P3", "", "ok"), ("Ascend910B2", "no_mask", "fault")],
)
def test_the_doctor_generates_a_padded_batch(name, fault, status, play, monkeypatch, capsys):
    play(name)
    device = hardware.choose_device()
    monkeypatch.setitem(faults.PLANTED, "sdpa", fault)  # after the check at start-up, which would catch it
    runpy.run_path(str(ROOT / "tools/_diagnosing/probe.py"))["generation"](device)
    finding = json.loads(capsys.readouterr().out)
    assert finding["status"] == status, finding
