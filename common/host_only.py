"""Hides torch-npu on import. A script that needs no card imports this first, so that a broken CANN can't stop it."""

import os
import sys

from ascend_recipes.base import host

host.put_off_full_collections()
if "torch" not in sys.modules:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    sys.modules["torch_npu"] = None  # type: ignore[assignment]  # transformers and DeepSpeed then see it as absent
