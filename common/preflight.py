"""Checks on import that torch-npu loads, and explains why if it does not.

A script that uses a card imports this first: with a broken torch-npu, `import torch` itself would crash.
"""

from __future__ import annotations  # the doctor may run under an old Python

import argparse
import importlib
import importlib.util
import os
import sys

from ascend_recipes.base import console, host, known_errors
from ascend_recipes.base.commands import SET_UP, tool


def _needs_no_card(words: list[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--use_cpu", "--use-cpu", "--help", "-h", "--help_all", nargs="?", const="true", default="false"
    )
    parser.add_argument("--chip", dest="use_cpu", action="store_const", const="true", default="false")
    words = ["--chip" if word.startswith("--chip=") else word for word in words if word != "--" and " " not in word]
    given = parser.parse_known_args(words)[0].use_cpu
    return given.lower() not in ("false", "f", "no", "n", "0")


def _require_working_npu() -> None:
    if _needs_no_card(sys.argv[1:]):
        importlib.import_module("common.host_only")
    if "torch" in sys.modules or not importlib.util.find_spec("torch_npu"):
        return
    others = f"{tool('doctor')} checks the whole machine, and --use_cpu trains without the NPU."
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        story = known_errors.chain(error)
        remedy = " ".join(known_errors.explain(story)) or f"Check that CANN's set_env.sh is sourced, and {SET_UP}."
        cause = console.first_line(error.__cause__ or error)
        raise console.UserError(f"torch-npu can't be loaded: {cause}. {remedy} {others}") from None
    if not os.environ.get("ASCEND_HOME_PATH"):  # DeepSpeed reads it on import, even when it is not used
        raise console.UserError(f"ASCEND_HOME_PATH is not set. {known_errors.SOURCE_CANN} {others}")


host.put_off_full_collections()
console.run(_require_working_npu)
