"""Run by `test_npu_limits.py`, in a process that has the simulated NPU: the table of limits, and the recording."""

import json

import pytest
import torch
from torch.nn import functional
from torch_npu import chip, ledger
from torch_npu.checks import arrivals, limits

from ascend_recipes.devices import selfcheck
from tests.helpers.support import ROOT

A2, OLD_CHIP, FIRST_910 = "Ascend910B2", "Ascend310P3", "Ascend910B"


@pytest.fixture(autouse=True)
def play(monkeypatch):
    """Turns the card into another chip, or gives it another CANN."""

    def choose(name, cann="8.3"):
        monkeypatch.setenv("SIMULATED_NPU_CHIP", name)
        monkeypatch.setenv("SIMULATED_NPU_CANN", cann)
        chip.choose()

    monkeypatch.delenv("SIMULATED_NPU_RECORD", raising=False)
    choose(A2)
    yield choose
    choose(A2)


def ones(*shape, dtype=torch.float32, device="npu"):
    return torch.ones(shape, dtype=dtype).to(device)


def matrix_times_batch(device):
    return ones(1, 2, 3, device=device).requires_grad_() @ ones(4, 3, 2, device=device)


# Each takes a device. The host's kernel does the work, and the card refuses with these words.
REFUSED_BY_EVERY_CANN = [
    (lambda on: -ones(2, dtype=torch.uint8, device=on), "neg is not implemented for torch.uint8; see math:neg"),
    (lambda on: ones(2, dtype=torch.int32, device=on).exp(), "exp is not implemented for torch.int32"),
    (lambda on: ones(2, 2, dtype=torch.int32, device=on).max(0), "max.dim is not implemented for torch.int32"),
    (lambda on: torch.arange(4, dtype=torch.uint8, device=on), "arange is not implemented for torch.uint8"),
    (lambda on: torch.matmul(*[ones(2, 2, dtype=torch.int64, device=on)] * 2), "matmul is not implemented"),
    (lambda on: torch._foreach_add_([ones(2, dtype=torch.int64, device=on)], 1), "_foreach_add_.Scalar is not"),
    (lambda on: ones(2, dtype=torch.uint8, device=on).masked_fill(ones(2, device=on) > 0, 0), "masked_fill_.Scalar"),
    (lambda on: ones(*[1] * 9, device=on) + 1, "at most 8 axes"),
    (lambda on: torch.matmul(*[ones(*[1] * 7, device=on)] * 2), "matmul takes at most 6 axes"),
    (lambda on: torch.conv1d(ones(1, 1, 2, device=on), ones(1, 1, 2, device=on), padding=256), "at most 255"),
    (lambda on: torch.conv1d(ones(1, 2**16, 1, device=on), ones(2**16, 1, 1, device=on), groups=2**16), "groups"),
]
REFUSED_BY_CANN_8_3 = [
    (matrix_times_batch, "the gradient of one matrix times a batch of matrices is wrong"),
    (lambda on: torch.ones_like(ones(2, dtype=torch.int64, device=on), device=on), "has the default dtype"),
    (lambda on: (ones(2, device=on) > 0).sort().values, "sort is not implemented for torch.bool"),
]


@pytest.mark.parametrize("cann", ["8.3", "9.1"])
@pytest.mark.parametrize(("work", "said"), REFUSED_BY_EVERY_CANN)
def test_the_card_refuses_what_the_host_takes(work, said, cann, play):
    play(A2, cann)
    work("cpu")
    with pytest.raises(RuntimeError, match=said):
        work("npu")


@pytest.mark.parametrize("cann", ["8.3", "9.1"])
def test_the_card_pads_no_tensor_that_stays_empty(cann, play):
    play(A2, cann)
    if torch.__version__ >= "2.13":  # torch 2.7 refuses it on the host too
        functional.pad(ones(2, 0, device="cpu"), (0, 0, 0, 1))
    with pytest.raises(RuntimeError, match="while another is left empty"):
        functional.pad(ones(2, 0, device="npu"), (0, 0, 0, 1))


@pytest.mark.parametrize(("work", "said"), REFUSED_BY_CANN_8_3)
def test_a_later_cann_takes_what_the_oldest_refuses(work, said, play):
    with pytest.raises(RuntimeError, match=said):
        work("npu")
    play(A2, "8.5")
    assert torch.equal(work("npu").cpu(), work("cpu"))


def test_a_matrix_may_meet_a_batch_where_it_needs_no_gradient():
    with torch.no_grad():
        assert matrix_times_batch("npu").shape == (4, 2, 2)
    assert (ones(2, 3) @ ones(4, 3, 2).requires_grad_()).requires_grad


def test_a_backward_pass_is_held_to_the_limits_too():
    picked = ones(2, 2, dtype=torch.complex64).requires_grad_().index_select(0, ones(1, dtype=torch.int64))
    with pytest.raises(RuntimeError, match=r"index_add\.out is not implemented for torch\.complex64"):
        picked.backward(picked.detach())


def test_a_layer_norm_of_mixed_dtypes_needs_its_bias_until_cann_9(play):
    rows, weight = ones(2, 4, dtype=torch.bfloat16), ones(4)
    functional.layer_norm(rows, [4], weight, weight)
    functional.layer_norm(rows, [4], weight.bfloat16())
    play(A2, "8.5")
    with pytest.raises(RuntimeError, match="a weight and a bias of one dtype"):
        functional.layer_norm(rows, [4], weight)
    play(A2, "9.0")
    functional.layer_norm(rows, [4], weight)


@pytest.mark.parametrize(("width", "kernel", "said"), [(4097, 16, "picture with a side"), (256, 256, "kernel with a")])
def test_a_310p_convolves_only_smaller_pictures_and_kernels(width, kernel, said, play):
    picture, weight = ones(1, 1, 1, width), ones(1, 1, 1, kernel)
    torch.conv2d(picture, weight)
    play(OLD_CHIP)
    torch.conv2d(picture[..., 1:], weight[..., 1:])
    with pytest.raises(RuntimeError, match=said):
        torch.conv2d(picture, weight)


def test_fused_adamw_needs_a2(play):
    weight = ones(3)
    weight.grad = ones(3)
    play(OLD_CHIP)
    with pytest.raises(RuntimeError, match="does not support this chip"):
        torch.optim.AdamW([weight], fused=True).step()


@pytest.mark.parametrize(
    ("name", "product", "largest"), [(A2, 2e5, 1e5), (OLD_CHIP, 131_008, 1e5), (FIRST_910, 131_008, 65_504)]
)
def test_the_older_chips_read_fp32_as_fp16(name, product, largest, play):
    play(name)
    large = ones(1, 2) * 1e5
    assert ((large @ ones(2, 1)).item(), large.sort().values[0, 0].item()) == (product, largest)


def scatter_in_rows(rows, length):
    ones(rows, length).scatter_(1, ones(rows, 1, dtype=torch.int64), 2.0)


@pytest.mark.parametrize(
    ("name", "work", "is_slow"),
    [
        (A2, lambda: functional.pad(ones(2, dtype=torch.int64), (0, 1)), True),
        (A2, lambda: functional.pad(ones(2, dtype=torch.bool), (0, 1)), False),
        (A2, lambda: ones(2, dtype=torch.int32).cumsum(0), True),
        (A2, lambda: ones(2, dtype=torch.int64).cumsum(0, dtype=torch.int32), False),
        (A2, lambda: ones(2, 2)[ones(2, 1, dtype=torch.int64), ones(1, 2, dtype=torch.int64)], True),
        (A2, lambda: ones(2, 2)[ones(2, dtype=torch.int64), ones(2, dtype=torch.int64)], False),
        (A2, lambda: torch.isin(ones(1, dtype=torch.int64), ones(10, dtype=torch.int64)), True),
        (A2, lambda: torch.isin(ones(1, dtype=torch.int64), ones(9, dtype=torch.int64)), False),
        (A2, lambda: ones(2, dtype=torch.int64).float(), False),
        (OLD_CHIP, lambda: ones(2, dtype=torch.int64).float(), True),
        (A2, lambda: scatter_in_rows(3, 152_064), False),
        (OLD_CHIP, lambda: scatter_in_rows(3, 152_064), True),
        (OLD_CHIP, lambda: scatter_in_rows(3, 512), False),
    ],
)
def test_the_ledger_names_what_runs_on_the_ai_cpu(name, work, is_slow, play):
    play(name)
    ledger._counts.clear()
    work()
    assert any(kind == "ai cpu" for _, kind, *_ in ledger._counts) == is_slow


def as_the_product(source):
    """Return a function of one tensor, which seems to stand in a file of the product."""
    return eval(compile(f"lambda tensor: {source}", str(ROOT / "common/new.py"), "eval"))


# One has a kernel on the host, one is made of listed operators there, and one is taken apart before autograd.
@pytest.mark.parametrize(
    ("source", "name"),
    [("tensor.histc()", "histc"), ("tensor.logsumexp(0)", "logsumexp"), ("tensor.isclose(tensor)", "isclose")],
)
def test_an_unread_operator_stops_the_product_and_nothing_else(source, name):
    with pytest.raises(arrivals.UnreadOperator, match=rf"sent {name} to .*limits\.py.*docs/code\.md"):
        as_the_product(source)(ones(2))
    assert torch.equal(eval(source, {"tensor": ones(2)}).cpu(), eval(source, {"tensor": torch.ones(2)}))


@pytest.mark.parametrize(
    "source",
    ["functional.gelu(tensor)", "functional.gelu(tensor, approximate='tanh')", "torch.layer_norm(tensor, [2])"],
)
def test_the_layers_of_a_vision_tower_arrive_under_listed_names(source):
    assert as_the_product(source)(ones(2)).shape == (2,)


def test_a_self_check_does_not_pass_over_an_unread_operator():
    check = selfcheck.Check(torch.erf, torch.erf, [(2, 2)])
    with pytest.raises(arrivals.UnreadOperator, match="erf"):
        check.fault(torch.device("npu:0"), torch.float32)


def test_the_recording_has_each_operator_as_torch_npu_receives_it(monkeypatch, tmp_path):
    left, right = ones(2, 3, 4).requires_grad_(), ones(5, 4).T
    monkeypatch.setenv("SIMULATED_NPU_RECORD", str(tmp_path))
    for _ in range(2):
        result = functional.silu(left @ right)
    result.backward(result.detach())
    as_the_product("tensor.logsumexp(0)")(right)
    (file,) = tmp_path.iterdir()
    calls = [json.loads(line) for line in file.read_text().splitlines()]
    assert [call["operator"] for call in calls[:3]] == ["matmul", "silu", "silu_backward"]
    assert calls[0]["arguments"] == {
        "self": {"dtype": "float32", "shape": [2, 3, 4], "layout": "contiguous"},
        "other": {"dtype": "float32", "shape": [4, 5], "layout": "strided"},
    }
    assert (calls[0]["chip"], calls[0]["cann"], calls[0]["caller"].partition(":")[0]) == (A2, "8.3", __file__)
    assert [call["operator"] for call in calls if call["unread"]] == ["logsumexp"]


def test_each_listed_name_is_an_operator_and_stands_in_one_list():
    names = [name for words in limits._TABLE for name in words.split()]
    names += [*limits.WITHOUT_A_KERNEL, *limits.LEFT_TO_TORCH]
    assert len(set(names)) == len(names)
    assert [name for name in names if not torch._C._dispatch_has_kernel(f"aten::{name}")] == []
