"""The reference of preference tuning: each answer's log-probability under the model as the run started.

It is a few numbers for each row, so no second model is held. Each checkpoint carries them.
"""

import functools
import zipfile
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.data.batches.packing import IGNORE, Sample, Sequence, Side

FILE = "reference.npz"
FORMAT_VERSION = 1


class WithReference:
    """Samples whose sequences have their answer's `reference` among their `extras`.

    With `mismatched_length`, each sample also ends with a mismatched sequence of at most that many tokens.
    """

    def __init__(self, samples: Any, mismatched_length: int = 0) -> None:
        self._samples, self._mismatched_length = samples, mismatched_length
        self.logprobs = np.zeros((len(samples), len(Side)), np.float32)

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        sample = self._samples[index]
        if self._mismatched_length:
            other = self._samples[self._partners[index]]
            sample = [*sample, _mismatched(sample[0], other[0], self._mismatched_length)]
        logprobs = self.logprobs[index].tolist()
        return [replace(one, extras={**one.extras, "reference": logprobs[one.extras["side"]]}) for one in sample]

    def by_prompt(self) -> list[int]:
        """Return the indices in an order that has equal prompts side by side, so that they are computed once."""
        return np.argsort(self._prompts, kind="stable").tolist()

    @functools.cached_property
    def _prompts(self) -> list[int]:
        return [zlib.crc32(_prompt(sample[0])) for sample in self._samples]

    @functools.cached_property
    def _partners(self) -> list[int]:
        """For each row, the nearest one before it that has another prompt. The first row's comes from the end."""
        prompts, last = self._prompts, len(self) - 1
        partners = [next((index for index in range(last, 0, -1) if prompts[index] != prompts[0]), last)]
        for index in range(1, len(self)):
            partners.append(index - 1 if prompts[index - 1] != prompts[index] else partners[-1])
        return partners


def _prompt(sequence: Sequence) -> array:
    return sequence.input_ids[: sequence.target_offsets()[0]]


def _mismatched(asking: Sequence, answering: Sequence, most_tokens: int) -> Sequence:
    prompt, start = _prompt(asking), answering.target_offsets()[0]
    ids, labels = prompt + answering.input_ids[start:], array("i", [IGNORE]) * len(prompt) + answering.labels[start:]
    return Sequence(ids[:most_tokens], labels[:most_tokens], {"side": Side.MISMATCHED})


def save(checkpoint: Path, parts: dict[str, WithReference]) -> None:
    tables: dict[str, Any] = {name: part.logprobs for name, part in parts.items()}
    np.savez(checkpoint / FILE, format_version=FORMAT_VERSION, **tables)


def load(checkpoint: Path, parts: dict[str, WithReference]) -> None:
    """Give each of `parts` the numbers that the checkpoint has for it."""
    try:
        with np.load(checkpoint / FILE) as saved:
            if saved["format_version"] > FORMAT_VERSION:
                raise UserError(f"{checkpoint} was written by a newer Ascend Recipes. Upgrade to continue it.")
            for name, part in parts.items():
                part.logprobs = saved[name].reshape(part.logprobs.shape)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{checkpoint / FILE} can't be read ({first_line(error)}), so the run can't go on toward the same "
            f"reference. Name another checkpoint, or start a new run with --adapter {checkpoint}."
        ) from None
