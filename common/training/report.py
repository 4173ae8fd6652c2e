"""What torch knows of a finished run, for its summary."""

import resource
import sys
from importlib.metadata import version
from typing import Any

import torch

from ascend_recipes.devices.hardware import Device
from ascend_recipes.memory import flops
from common.training.trainer import PackedTrainer


def facts(trainer: PackedTrainer, device: Device, peak_tflops: float | None = None) -> dict[str, Any]:
    """Return the entries of `summary.json` that depend on the framework. All ranks must call this."""
    args, meter, fast = trainer.args, trainer.meter, trainer.builder.fast
    checked_adamw = ["fused_adamw"] if device.type == "npu" and args.optim == "adamw_torch_fused" else []
    work = flops.model_flops(trainer.model, fast, meter.counts)
    return {
        **device_and_precision(trainer, device),
        **flops.utilisation(work, meter.seconds * args.world_size, device, peak_tflops),
        "peak_memory_bytes": peak_memory(trainer, device),
        "fast_paths": fast.names + checked_adamw,
        "versions": {name: version(name) for name in ("torch", "transformers", "peft", "accelerate", "datasets")},
    }


def device_and_precision(trainer: PackedTrainer, device: Device) -> dict[str, Any]:
    """Return the summary's entries on the device, the precision and the quantisation."""
    quantization = getattr(trainer.model.config, "quantization_config", None)
    return {
        "device": device.type,
        "device_name": device.name,
        "dtype": device.precision,
        "quantization": quantization.to_dict() if quantization else None,  # as train.py made it, for the tools
    }


def peak_memory(trainer: PackedTrainer, device: Device) -> int:
    """Return the highest peak of any rank, in bytes. All ranks must call this."""
    if device.type == "cpu":
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    else:
        own = getattr(torch, device.type).max_memory_allocated()
    return int(trainer.accelerator.gather(torch.tensor([own], device=trainer.args.device)).max())
