"""Changing a method of one module of a model, in a way that can be undone and that a copy of the model keeps."""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_RECORD = "replaced_forward"  # the attribute under which a module keeps its `_Replacement`


@dataclass(frozen=True)
class _Replacement:
    function: Callable[..., Any]
    earlier: Callable[..., Any] | None  # the module's own `forward`, if someone had given it one


def bind(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Make `function(owner, ...)` a method of this one object.

    `copy.deepcopy` binds a method to the copy. A closure would go on running the original's weights.
    """
    setattr(owner, name, types.MethodType(function, owner))


def replace_forward(module: Any, function: Callable[..., Any]) -> None:
    """Make `function(module, ...)` this module's forward. A second call takes the place of the first."""
    record = vars(module).get(_RECORD)
    earlier = record.earlier if record else vars(module).get("forward")
    setattr(module, _RECORD, _Replacement(function, earlier))
    bind(module, "forward", function)


def earlier_forward(module: Any) -> Callable[..., Any]:
    """Return the forward that the module had before `replace_forward`."""
    return vars(module)[_RECORD].earlier or types.MethodType(type(module).forward, module)


def forward_function(module: Any) -> Callable[..., Any] | None:
    """Return the function that runs in place of the class's forward, whoever put it there, or None."""
    forward = vars(module).get("forward")
    return getattr(forward, "__func__", forward)


def restore_forwards(model: Any) -> None:
    """Undo `replace_forward` on every module of the model."""
    for module in model.modules():
        if record := vars(module).pop(_RECORD, None):
            del module.forward
            if record.earlier:
                module.forward = record.earlier
