"""`--trial`: a few real steps, to measure memory and time before the night is spent."""

import contextlib
from typing import Any

import torch
from transformers import TrainerCallback

from ascend_recipes.base.console import count, size
from ascend_recipes.data.batches.sampler import total_steps
from ascend_recipes.data.batches.tree import TreePiece
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.devices.hardware import Device
from ascend_recipes.memory import flops, workload
from ascend_recipes.memory.duration import TrialRecord, in_words
from ascend_recipes.memory.plan import Plan
from common.training import report
from common.training.trainer import PackedTrainer

_TIMED_STEPS = 3


class _Laps(TrainerCallback):
    """Records the meter's seconds and counts at the end of each step."""

    def __init__(self, trainer: PackedTrainer) -> None:
        self._meter, self.laps = trainer.meter, list[Any]()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.laps.append((self._meter.seconds, self._meter.counts.copy()))


def run(
    trainer: PackedTrainer, plan: Plan, device: Device, record: TrialRecord, peak_tflops: float | None = None
) -> None:
    """Take five steps, and print the peak memory and the time of the whole run.

    One step warms up, three are timed, and the largest comes last, when the optimizer's state is there too.
    """
    args, samples = trainer.args, trainer.train_dataset
    in_an_epoch = len(trainer.get_train_dataloader())
    step_size = len(samples) // in_an_epoch if trainer.tokens_per_step else trainer.step_size
    total = total_steps(args.max_steps, args.num_train_epochs, in_an_epoch)
    usual = workload.usual_steps(samples, step_size, 16)
    timed = (usual * _TIMED_STEPS)[:_TIMED_STEPS]
    steps = [usual[-1], *timed, _largest(samples, [workload.longest_step(samples, step_size), *usual], trainer)]

    laps = _Laps(trainer)
    trainer.add_callback(laps)
    if device.type != "cpu":
        torch.get_device_module(device.type).reset_peak_memory_stats()
    trainer.try_steps([[samples[index] for index in step] for step in steps])
    peak = report.peak_memory(trainer, device)

    (start, before), (end, after) = laps.laps[0], laps.laps[_TIMED_STEPS]
    seconds, counts, lengths = end - start, after - before, samples.tokens()
    an_epoch = seconds * lengths.sum() / sum(lengths[step].sum() for step in timed)
    at_first = trainer.seconds_before_the_steps * lengths.sum() / sum(lengths[step].sum() for step in steps)
    hours = (at_first + an_epoch * total / in_an_epoch) / 3600
    work = flops.model_flops(trainer.model, trainer.builder.fast, counts)
    share = flops.utilisation(work, seconds * args.world_size, device, peak_tflops)["model_flops_utilization"]
    caveat = " The process's own size is in the first, and not in the second." if device.type == "cpu" else ""
    if trainer.meter.counts["skipped_steps"] >= len(steps) - 1:
        caveat += " The loss scale was still settling, so the first may lack the optimizer's state."
    if args.should_save:
        with contextlib.suppress(OSError):  # it only serves a later --plan
            record.write(at_first, an_epoch)
        print(
            f"\nPeak memory: {size(peak)}, and {size(plan.peak_bytes)} by the plan.{caveat}\n"
            f"Speed: {counts['tokens'] / seconds:,.0f} tokens/s"
            + (f", {share:.0%} of the peak FLOPs" if share else "")
            + f".\nThe whole run: {count(total, 'step')} in about {in_words(hours)}, "
            "without evaluation and saving.\nThis was a trial, and nothing is saved. To train, leave out --trial.",
            flush=True,
        )
    trainer.end()


def _largest(samples: Samples, steps: list[list[int]], trainer: PackedTrainer) -> list[int]:
    """Return the step with the longest trunk beyond a piece's size, or else with the largest piece.

    Shorter samples may fill a piece better than the longest do.
    """

    def largest_piece(step: list[int]) -> tuple[int, int]:
        sequences = [sequence for index in step for sequence in samples[index]]
        pieces = trainer.builder.passes(sequences)
        stored = max(piece.stored if isinstance(piece, TreePiece) else 0 for piece in pieces)
        size = max(len(piece.input_ids) for piece in pieces)
        return max(stored - size, 0), size

    return max(steps, key=largest_piece)
