"""Imported first by a script that needs no card, so that it works whatever state CANN and torch-npu are in."""

import os
import sys

if "torch" not in sys.modules:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    sys.modules["torch_npu"] = None  # type: ignore[assignment]  # transformers and DeepSpeed then see it as absent
