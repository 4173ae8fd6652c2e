"""Calling a user's function with only the keywords that it takes."""

import inspect
from typing import Any


def call_with_what_it_takes(function: Any, keywords: dict[str, Any], *positional: Any) -> Any:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(*positional, **keywords)
    return function(*positional, **{name: value for name, value in keywords.items() if name in parameters})
