"""Every ATen operator on the NPU: checked, counted, and then run by the host's kernel on the same bytes."""

import functools

import torch

from . import costs, faults, ledger
from .allocated import Allocated
from .checks import arrivals, rules
from .chip import CHIP, STOPPED, require
from .memory import card, describe_as, to_card, to_host

_ANSWERS_ON_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive"}
_UNWRITTEN = {"empty", "empty_strided"}  # what they return holds no numbers yet, and may be DeepSpeed's huge bucket
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _mapped(function, value):
    """torch's own `tree_map` would take most of the simulator's time."""
    return type(value)([_mapped(function, v) for v in value]) if type(value) in (list, tuple) else function(value)


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _require_dtypes(tensors):
    require(CHIP.is_a2 or all(t.dtype != torch.bfloat16 for t in tensors), "Tensor not implemented for DT_BFLOAT16")


def one_card(name, tensors, asked=None):
    """The card that an operator runs on."""
    cards = {tensor.device for tensor in tensors if _is_on_card(tensor)}
    if len(cards) > 1:
        raise RuntimeError(
            f"{name}: Expected all tensors to be on the same device, but found {sorted(map(str, cards))}"
        )
    device = cards.pop() if cards and asked is None else card(asked)
    ledger.note("memory", str(device))
    return device


def _account(name, args, tensors):
    masked = name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in _ANSWERS_ON_HOST or masked:
        ledger.note("host read", f"{name} of {tensors[0].numel()}")
        costs.add(launches=0, waits=1)
    if masked:
        ledger.note("ai cpu", name)


def _saturate(host):
    """The older chips have no infinity and no NaN in fp16. Their overflow flag is not simulated."""
    if not CHIP.is_a2 and host.dtype == torch.float16 and not host.isfinite().all():
        host.nan_to_num_(0)


def _in_range_of_fp16(args, places):
    """Saturate the tensors at these places, as a cast to fp16 does on the older chips. Its rounding is left out."""
    most = torch.finfo(torch.float16).max
    return [
        value.clamp(-most, most) if place in places and value.dtype == torch.float32 else value
        for place, value in enumerate(args)
    ]


def _on_host(operator, name, args, kwargs):
    """Products in half precision go by way of fp32, in which they are summed anyway: thirty times as fast."""
    is_product = name in ("mm", "bmm", "addmm") and "out" in kwargs  # torch sends their other forms here as this one
    if not is_product or {tensor.dtype for tensor in (*args, kwargs["out"])} not in ({torch.half}, {torch.bfloat16}):
        return operator(*args, **kwargs)
    result = getattr(torch, name)(*(tensor.float() for tensor in args), **kwargs | {"out": None})
    return kwargs["out"].resize_(result.shape).copy_(result)


def run(operator, *args, **kwargs):
    schema = operator._schema
    name = schema.name.partition("::")[2]
    ledger.note("aten", operator.name())
    tensor_places = arrivals.tensor_only_places(operator)  # the 15 of `tensor & 15` arrives as a bare number
    args = [torch.tensor(a) if i in tensor_places and isinstance(a, int | float) else a for i, a in enumerate(args)]
    tensors = []
    _mapped(lambda leaf: isinstance(leaf, torch.Tensor) and tensors.append(leaf), [args, list(kwargs.values())])
    if name not in _INDEXING and any(tensor.dim() and not _is_on_card(tensor) for tensor in tensors):
        raise RuntimeError(f"{name}: Expected NPU tensor, please check whether the input tensor device is correct")
    device = one_card(name, tensors, kwargs.get("device"))
    _account(name, args, tensors)
    if name in ("addmm", "addmm_") and args[0].dim() == 2 and args[0].element_size() == 2:
        Allocated.require_room(8 * args[0].numel())  # the product and the addend, both in fp32
    require(name != "_grouped_mm", "the real torch-npu has no kernel for _grouped_mm")
    if name == "_fused_adamw_":
        costs.add(launches=10**4 if faults.PLANTED.get("fused_adamw") == "slow" else 0)
        kwargs = faults.in_adamw({k: v for k, v in kwargs.items() if k not in ("grad_scale", "found_inf")})

    pairs = {}  # by the id of the host's view: that view, and the NPU tensor that it stands for

    def lower(value):
        if _is_on_card(value):
            host = to_host(value)
            pairs[id(host)] = (host, value)
            return host
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == "npu" else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        _require_dtypes([value])
        if STOPPED:
            value.zero_()
        if name not in _UNWRITTEN:
            _saturate(value)
        return pairs[id(value)][1] if id(value) in pairs else to_card(value, device)

    args = _mapped(lower, args)
    inputs = _in_range_of_fp16(args, places) if (places := rules.inputs_read_in_fp16(name)) else args
    result = _on_host(operator, name, inputs, {k: _mapped(lower, value) for k, value in kwargs.items()})
    costs.of_aten(name, args, result)
    result = faults.in_aten(name, result) if name in faults.PLANTED else result
    if schema.is_mutable:  # `out=` and `resize_` may have changed the shape or the bytes
        for host, tensor in pairs.values():
            describe_as(tensor, host)
    return _mapped(lift, tuple(result) if isinstance(result, tuple) else result)


def _copy(source, target, non_blocking=False):
    if _is_on_card(source) and _is_on_card(target):
        costs.add(moved=costs.size(source) + costs.size(target))
    else:  # a blocking copy, either way, first waits for all that is queued
        costs.add(moved=costs.size(target), waits=int(not non_blocking))
    if not _is_on_card(target):
        ledger.note("host read", f"copy of {source.numel()}")
        return target.copy_(to_host(source))
    _require_dtypes([source])  # a copy converts on the card
    _saturate(to_host(target).copy_(to_host(source) if _is_on_card(source) else source))
    return target


def _receive(operator, *args, **kwargs):
    return arrivals.receive(operator, functools.partial(run, operator), args, kwargs)


def _receive_copy(source, target, non_blocking=False):
    copy = functools.partial(_copy, source, target, non_blocking)
    return arrivals.receive(torch.ops.aten.copy_.default, lambda *_: copy(), (target, source), {})


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(_receive, "PrivateUse1")
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _receive_copy, "PrivateUse1")
for _name in ("convolution", "convolution_backward"):  # torch would not hand these to the fallback
    _library.impl(_name, functools.partial(_receive, getattr(torch.ops.aten, _name).default), "PrivateUse1")
arrivals.catch_composites()
