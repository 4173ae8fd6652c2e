"""Reaching into a cell that holds an object, as `--columns prompt=data.text` does."""

from collections.abc import Collection, Iterator
from typing import Any

from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.shapes.values import structure_in


def opened(row: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """Return the row with a column for each key along the `paths`, which are normalised.

    For `data.text`, the column `data` gives way to `data.text` and to its other keys, such as `data.title`.
    """
    return {name: value for column, cell in row.items() for name, value in _columns(column, cell, paths)}


def _columns(name: str, value: Any, paths: Collection[str]) -> Iterator[tuple[str, Any]]:
    prefix = f"{normalise(name)}."
    rests = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    holder = structure_in(value) if rests else None
    if not isinstance(holder, dict | list) or normalise(name) in paths:
        yield name, value
    if isinstance(holder, dict | list):
        for key, inner in _keys(holder, is_by_position=rests[0].partition(".")[0].isdecimal()).items():
            yield from _columns(f"{name}.{key}", inner, paths)


def _keys(value: Any, is_by_position: bool) -> dict[str, Any]:
    """Return an object's values by key. Of a list, return its items by position, or else each key's values."""
    if not isinstance(value, list):
        return value if isinstance(value, dict) else {}
    if is_by_position:
        return {str(position): item for position, item in enumerate(value)}
    items = [_keys(item, is_by_position=False) for item in value]
    if len(items) == 1:
        return items[0]
    return {key: [item.get(key) for item in items] for key in dict.fromkeys(key for item in items for key in item)}


def is_ignored(name: str, ignored: Collection[str]) -> bool:
    """Whether a column is among the `ignored`, or is a key of an object that is, or is itself such a key."""
    steps = normalise(name).split(".")
    return steps[-1] in ignored or any(".".join(steps[:end]) in ignored for end in range(1, len(steps) + 1))


def without(ignored: Collection[str], value: Any, path: str = "") -> Any:
    """Return a row without the ignored keys, which may also be those of an object or a message inside it."""
    if path and any(name.startswith(path) for name in ignored):
        value = structure_in(value)
    if isinstance(value, list):
        return [without(ignored, inner, path) for inner in value]
    if not isinstance(value, dict):
        return value
    names = {key: normalise(str(key)) for key in value}
    return {
        key: without(ignored, value[key], f"{path}{name}.")
        for key, name in names.items()
        if name not in ignored and path + name not in ignored
    }
