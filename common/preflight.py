"""Imported first by a script that uses a card: with a broken torch-npu, `import torch` itself would crash."""

import importlib
import importlib.util
import os
import re
import sys

from common import advice, console


def _require_working_npu() -> None:
    if re.search(r"(^| )(-h|--help|--use[_-]cpu(?![ =](false|no|0|f|n)( |$)))([ =]|$)", " ".join(sys.argv[1:]).lower()):
        importlib.import_module("common.host_only")
    if "torch" in sys.modules or not importlib.util.find_spec("torch_npu"):
        return
    others = "tools/doctor.py checks the whole machine, and --use_cpu trains without the NPU."
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        story = advice.chain(error)
        remedy = " ".join(advice.explain(story)) or "Check that CANN's set_env.sh is sourced, and run `make setup`."
        cause = console.first_line(error.__cause__ or error)
        raise console.UserError(f"torch-npu can't be loaded: {cause}. {remedy} {others}") from None
    if not os.environ.get("ASCEND_HOME_PATH"):  # DeepSpeed reads it on import, even when it is not used
        raise console.UserError(f"ASCEND_HOME_PATH is not set. {advice.SOURCE_CANN} {others}")


console.run(_require_working_npu)
