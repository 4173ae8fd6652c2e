"""Reading `npu-smi info` and `nvidia-smi`. Only the standard library is used, since the doctor depends on it."""

from __future__ import annotations

import csv
import re
import shutil
import subprocess
from dataclasses import dataclass

from ascend_recipes.base import known_errors
from ascend_recipes.base.console import UserError, first_line

_NVIDIA = "--query-gpu=index,name,memory.used,memory.total,utilization.gpu,temperature.gpu,power.draw"
_SEND = "Attach the output of `{}` to a bug report, and the layout can be added."


@dataclass(frozen=True)
class ChipReading:
    """One reading of one chip. A figure that the tool does not give is None."""

    index: int  # on an NPU machine, the place in the table
    name: str
    memory_used_mb: int | None
    memory_total_mb: int | None
    utilization: int | None
    temperature: int | None
    power_w: float | None
    health: str | None = None


def read() -> list[ChipReading]:
    """Return a reading of every chip, from npu-smi or else nvidia-smi."""
    if shutil.which("npu-smi"):
        return parse_npu(_output(["npu-smi", "info"]))
    if shutil.which("nvidia-smi"):
        return parse_nvidia(_output(["nvidia-smi", _NVIDIA, "--format=csv,noheader,nounits"]))
    raise UserError(
        "Neither npu-smi nor nvidia-smi is on the PATH. Install the card's driver or, in a container, mount "
        "/usr/local/bin/npu-smi from the host."
    )


def parse_npu(table: str) -> list[ChipReading]:
    """Return the chips in the table that `npu-smi info` prints.

    Each chip takes two rows. Its memory is the last `used / total` pair: HBM, where the chip has it.
    """
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in map(str.strip, table.splitlines())]
    rows = [row for row in rows if len(row) > 1]
    processes_start = next((i for i, row in enumerate(rows) if "Process id" in row), len(rows))
    rows = rows[:processes_start]
    header = " ".join(" ".join(cell for row in rows[:2] for cell in row).split())
    known = (
        r"NPU Name Health Power\(W\) Temp\(C\) \S+ Chip (\S+ )?Bus-Id AICore\(%\) Memory-Usage\(MB\)( HBM-Usage\(MB\))?"
    )
    chips = []
    try:
        if not re.fullmatch(known, header) or len(rows) < 4 or len(rows) % 2:
            raise ValueError
        for index in range(len(rows) // 2 - 1):
            (card, health, heat), (_, _, load) = rows[2 + 2 * index : 4 + 2 * index]
            power, temperature = heat.split()[:2]
            used, total = re.findall(r"([^\s/]+)\s*/\s*([^\s/]+)", load)[-1]
            figures = (_whole(used), _whole(total), _whole(load.split()[0]), _whole(temperature))
            chips.append(ChipReading(index, card.split(None, 1)[1], *figures, _number(power), health))
    except (ValueError, IndexError):
        raise UserError(f"npu-smi printed a layout that is not known here. {_SEND.format('npu-smi info')}") from None
    return chips


def parse_nvidia(lines: str) -> list[ChipReading]:
    """Return the chips in the CSV that nvidia-smi prints."""
    try:
        return [
            ChipReading(int(index), name, _whole(used), _whole(total), _whole(load), _whole(heat), _number(power))
            for index, name, used, total, load, heat, power in csv.reader(
                lines.strip().splitlines(), skipinitialspace=True
            )
        ]
    except ValueError:
        raise UserError(f"nvidia-smi printed a layout that is not known here. {_SEND.format('nvidia-smi')}") from None


def _output(command: list[str]) -> str:
    """Run `command` and return its standard output. A failure becomes an error with a remedy."""
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{command[0]} did not answer: {first_line(error)}. Check the card's driver.") from None
    said = f"{ended.stdout}\n{ended.stderr}"
    remedy = " ".join(known_errors.explain(said))
    if ended.returncode or (remedy and "|" not in ended.stdout):
        remedy = remedy or "Check the driver and, in a container, that the devices and the driver are mounted."
        raise UserError(f"{command[0]} failed: {' '.join(said.split())[:300] or 'it printed nothing'}. {remedy}")
    return ended.stdout


def _number(text: str) -> float | None:
    """Return the figure in a cell, or None if the tool marks it as not available."""
    return None if text in ("NA", "-") or text.startswith("[") else float(text)


def _whole(text: str) -> int | None:
    """Return `_number(text)`, rounded to a whole number."""
    number = _number(text)
    return None if number is None else round(number)
