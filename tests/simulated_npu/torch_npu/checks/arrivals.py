"""Operators as torch-npu receives them, which is where they are recorded and held against their limits.

torch takes many operators apart before a backend without kernels sees them: `add` becomes `empty` and `add.out`, and
`matmul` becomes `bmm`. The real torch-npu has kernels of its own for most of those. So each such operator is caught
whole here, and the parts that torch then makes of it are not looked at.
"""

import functools
import os
import threading
import traceback
from pathlib import Path

import torch

from . import recording
from .limits import KEPT_WHOLE, LEFT_TO_TORCH, LIMITS, WITHOUT_A_KERNEL

_Key = torch._C.DispatchKey
_PRODUCT = tuple(
    f"{Path(__file__).parents[4] / folder}{os.sep}" for folder in ("common", "ascend_recipes", "recipes", "tools")
)
_library = torch.library.Library("aten", "IMPL")


class UnreadOperator(BaseException):
    """Not an `Exception`, which the product's self-checks would take for a faulty card and pass over."""


class _State(threading.local):
    is_inside = False  # an operator that has been looked at is running


_state = _State()


def receive(operator, kernel, args, kwargs):
    """Look at a call, unless it is a part of another, and return what `kernel` makes of it."""
    if _state.is_inside:
        return kernel(*args, **kwargs)
    _state.is_inside = True
    try:
        _look_at(operator, args, kwargs)
        return kernel(*args, **kwargs)
    finally:
        _state.is_inside = False


def _look_at(operator, args, kwargs):
    name, argument_names = _names(operator)
    arguments = dict(zip(argument_names, args, strict=False), **kwargs)
    is_unread = name not in LIMITS and name not in WITHOUT_A_KERNEL
    if recording.is_on():
        recording.add(name, arguments, is_unread)
    if name in LIMITS:
        LIMITS[name].check(name, arguments)
    elif is_unread and not recording.is_on() and _is_called_by_the_product():
        raise UnreadOperator(
            f"The product sent {name} to the simulated card, and nobody has read that operator. Use one that "
            "tests/simulated_npu/torch_npu/checks/limits.py lists, or read this one in the vendor's source and add it "
            'there, as docs/code.md says under "Recording the operators".'
        )


@functools.cache
def _names(operator):
    return operator.name().removeprefix("aten::"), [argument.name for argument in operator._schema.arguments]


def _is_called_by_the_product():
    """Directly, or by way of a library. A test's own probes, and stock code that a test runs, are free."""
    return any(frame.f_code.co_filename.startswith(_PRODUCT) for frame, _ in traceback.walk_stack(None))


def catch_composites():
    """Have each operator that torch would take apart come through `receive`, unless it has a kernel by now."""
    taken = _registered_for(_Key.PrivateUse1) | {"copy_", *LEFT_TO_TORCH, *WITHOUT_A_KERNEL}  # `copy_` is seen later
    for key in (_Key.CompositeExplicitAutogradNonFunctional, _Key.CompositeExplicitAutograd):
        for name in _registered_for(key) - taken:
            taken.add(name)
            if not _is_a_view(name):
                _library.impl(name, functools.partial(_whole, name, key), "PrivateUse1")
    for name in _registered_for(_Key.CompositeImplicitAutograd).intersection(KEPT_WHOLE) - taken:
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _library.impl(name, functools.partial(_whole, name, _Key.CompositeImplicitAutograd), key)


def _registered_for(key):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key.name)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _is_a_view(name):
    packet, _, overload = name.partition(".")
    schema = torch._C._get_schema(f"aten::{packet}", overload)
    aliases = [result.alias_info for result in schema.returns]
    return any(alias and not alias.is_write for alias in aliases)


def _whole(name, key, *args, **kwargs):
    operator, kernel = _composite(name, key)
    for place in tensor_only_places(operator):
        if isinstance(args[place], int | float):  # the 15 of `tensor & 15` arrives as a bare number
            other = next(value for value in args if isinstance(value, torch.Tensor))
            number = torch.tensor(args[place], dtype=torch.result_type(other, args[place]), device="cpu")
            args = (*args[:place], number, *args[place + 1 :])
    return receive(operator, kernel, args, kwargs)


@functools.cache
def _composite(name, key):
    """Return the operator, and torch's kernel for it."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return operator, functools.partial(operator._op_dk, key)


@functools.cache
def tensor_only_places(operator):
    """Return the positions of the arguments at which the operator takes no bare number for a tensor."""
    if torch._C._should_allow_numbers_as_tensors(operator._schema.name.partition("::")[2]):
        return []
    positional = [argument for argument in operator._schema.arguments if not argument.kwarg_only]
    return [place for place, argument in enumerate(positional) if str(argument.type) == "Tensor"]
