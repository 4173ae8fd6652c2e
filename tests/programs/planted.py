"""A recipe with a fault planted in it: PLANTED="FAULT STEP RANK" python planted.py TRAIN_PY FLAGS..."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import common.preflight  # noqa: F401

# isort: split
import torch

from ascend_recipes.runs.watching import stalls
from common.training.trainer import PackedTrainer


def saturating(model, fault):
    """The second layer's result, or its gradient, passes through numbers that are too large for fp16, and back."""

    def there_and_back(tensor):
        return tensor * 2**15 * 2**-15

    def strike(_, __, result):
        if fault.endswith("forward"):
            return there_and_back(result)
        result.register_hook(there_and_back)

    return model.get_base_model().model.layers[1].register_forward_hook(strike)


def plant(patch, fault, step):
    """`patch` is `setattr`, or pytest's. The fault strikes in step `step`, counted from 1."""
    training_step, compute_loss = PackedTrainer.training_step, PackedTrainer.compute_loss
    save_model = PackedTrainer.save_model

    def faulty_step(trainer, *args, **kwargs):
        if trainer.state.global_step + 1 == step:
            if fault.startswith("SIG"):
                os.kill(
                    os.getppid() if fault.endswith("_launcher") else os.getpid(), signal.Signals[fault.split("_")[0]]
                )
            if fault == "out_of_memory":
                raise torch.OutOfMemoryError("NPU out of memory. Tried to allocate 1.16 GiB")
            if fault == "hang_with_sigterm":
                threading.Timer(1, os.kill, [os.getppid(), signal.SIGTERM]).start()
            if fault.startswith("hang"):
                time.sleep(600)
            if fault == "link_down":
                subprocess.run(["ip", "link", "set", "dev", os.environ["GLOO_SOCKET_IFNAME"], "down"], check=True)
            if fault == "bug":
                raise ZeroDivisionError("the planted one")
        return training_step(trainer, *args, **kwargs)

    def faulty_loss(trainer, *args, **kwargs):
        now = trainer.state.global_step + 1
        with saturating(trainer.model, fault) if now == step and "saturated" in fault else contextlib.nullcontext():
            loss = compute_loss(trainer, *args, **kwargs)
        if fault.endswith("gradient") and (now == step or (now > step and fault.startswith("lasting"))):
            loss.register_hook(lambda gradient: gradient * (torch.inf if "infinite" in fault else torch.nan))
        return loss

    def save_to_a_full_disk(trainer, folder=None, *args, **kwargs):
        save_model(trainer, folder, *args, **kwargs)
        if fault == "full_disk" and trainer.state.global_step == step:
            rank = trainer.args.process_index
            Path(folder).mkdir(exist_ok=True)
            Path(folder, f"rng_state_{rank}.pth" if rank else "scheduler.pt").symlink_to("/dev/full")

    patch(PackedTrainer, "training_step", faulty_step)
    patch(PackedTrainer, "compute_loss", faulty_loss)
    patch(PackedTrainer, "save_model", save_to_a_full_disk)


if __name__ == "__main__":
    fault, step, rank = os.environ["PLANTED"].split()
    stalls.LEAST_PATIENCE = float(os.environ.get("LEAST_PATIENCE", stalls.LEAST_PATIENCE))
    if rank in (os.environ.get("RANK", "0"), "all"):
        plant(setattr, fault, int(step))
    sys.argv.pop(0)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
