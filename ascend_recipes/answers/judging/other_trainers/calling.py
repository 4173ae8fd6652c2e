"""Calling a user's function with only the keywords that it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def call_with_what_it_takes(function: Any, keywords: dict[str, Any], *positional: Any) -> Any:
    parameters = parameters_of(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(*positional, **keywords)
    return function(*positional, **{name: value for name, value in keywords.items() if name in parameters})
