"""Which optimizer is safe on a device."""

import re

from ascend_recipes.devices.hardware import Device


def optimizer_for(requested: str | None, device: Device) -> tuple[str, list[str]]:
    """Return the optimizer that the run will use, and the reasons if it is not the one requested."""
    notes = []
    if device.type == "npu" and re.search("paged|[48]bit|bnb", requested or ""):
        notes.append(f"AdamW in place of {requested}, because paged and 8-bit optimizers have no kernels for an NPU")
        requested = None
    # On an NPU, torch's fused AdamW ignores fp16's loss scale, and the chips without bf16 lack it altogether.
    if device.type == "npu" and device.precision != "bf16" and requested in (None, "adamw_torch_fused"):
        return "adamw_torch", [*notes, "plain AdamW, because the fused one is safe on an NPU only with bf16"]
    return requested or "adamw_torch_fused", notes
