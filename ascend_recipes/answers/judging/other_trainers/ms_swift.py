"""ms-swift's reward classes. Their files import `swift`, which as a rule is not installed beside us."""

import contextlib
import importlib.abc
import importlib.machinery
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ascend_recipes.answers.judging.other_trainers.calling import call_with_what_it_takes

_REGISTRIES = ("orms", "prms", "rm_plugins", "multi_turns", "envs", "context_managers")


def registered(module: ModuleType) -> dict[str, Any]:
    """Return the classes that a file has put into `orms`, by the names that ms-swift's command line uses."""
    orms = vars(module).get("orms")
    found = orms.items() if isinstance(orms, dict) else ()
    return {name: one for name, one in found if getattr(one, "__module__", "") == module.__name__}


def adapted(reward_class: type) -> Callable[..., Any]:
    """Return a function that takes each answer as a list of one message, and calls one instance as ms-swift does."""
    args = inspect.signature(reward_class).parameters.get("args")
    takes_args = args and args.kind is not args.VAR_POSITIONAL
    instance = reward_class(args=None) if takes_args else reward_class()

    def reward(completions: list[Any], prompts: list[Any], **keywords: Any) -> Any:
        keywords["messages"] = [prompt + answer for prompt, answer in zip(prompts, completions, strict=True)]
        keywords["response_token_ids"] = keywords["completion_ids"]
        keywords.setdefault("solution", keywords["expected"])
        return call_with_what_it_takes(instance, keywords, [answer[0]["content"] for answer in completions])

    return reward


class _Reward:
    """What `ORM` and `AsyncORM` do for a subclass."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class _Absent:
    """Any other name of ms-swift. A file may import it and derive from it, but only ms-swift could use it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise ImportError(f"{type(self).__name__} needs ms-swift itself, which is not installed")


class _StandIn(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes each module of `swift` that is imported."""

    def __init__(self) -> None:
        self._names: dict[str, Any] = {name: {} for name in _REGISTRIES}
        self._names |= {"ORM": _Reward, "AsyncORM": _Reward, "get_logger": lambda *_, **__: logging.getLogger("swift")}

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        is_ours = name.partition(".")[0] == "swift"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._names, __getattr__=_absent)


def _absent(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (_Absent,), {})


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Let a file import from `swift` meanwhile. The real package, or a module of the user's, is found first."""
    stand_in = _StandIn()
    sys.meta_path.append(stand_in)
    try:
        yield
    finally:
        sys.meta_path.remove(stand_in)
        for name in [name for name in sys.modules if name.partition(".")[0] == "swift"]:
            if sys.modules[name].__loader__ is stand_in:  # or a library would take ms-swift for installed
                del sys.modules[name]
