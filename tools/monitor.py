"""Watch the cards while a run trains: memory, utilisation and temperature, with what to try when one is off.

python tools/monitor.py
"""

import dataclasses
import json
import sys
import time
from collections import deque

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import _checkout  # noqa: F401  # isort: skip
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser, number

from _diagnosing import smi
from _diagnosing.smi import ChipReading

_READINGS_AVERAGED = 5  # utilisation dips between steps, so one reading would raise false alarms
_IDLE_MB = 4_096  # an Ascend card's runtime holds about 3.4 GB with no job on it


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--once", action="store_true", help="print one reading, and end")
    parser.add_argument("--json", action="store_true", help="print each reading as a line of JSON")
    parser.add_argument("--interval", type=number(float, 0.1), default=2, help="seconds between readings (2)")
    options = parser.read()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII console has no degree sign
    screen, readings = Console(), deque[list[ChipReading]](maxlen=_READINGS_AVERAGED)
    live = Live(console=screen, auto_refresh=False)
    try:
        while True:
            readings.append(smi.read())
            if options.json:
                print(json.dumps([dataclasses.asdict(chip) for chip in readings[-1]]), flush=True)
            elif options.once or not screen.is_terminal:
                screen.print(_picture(list(readings)))
            else:
                live.start()
                live.update(_picture(list(readings)), refresh=True)
            if options.once:
                return
            time.sleep(options.interval)
    except KeyboardInterrupt:  # the usual way to end it
        return
    finally:
        live.stop()


def warnings(readings: list[list[ChipReading]]) -> dict[str, list[int]]:
    """Return each warning that applies, with the chips that it is about."""
    found: dict[str, list[int]] = {}
    for chip in readings[-1]:
        loads = [
            c.utilization for past in readings for c in past if c.index == chip.index and c.utilization is not None
        ]
        used, load = chip.memory_used_mb or 0, sum(loads) / len(loads) if loads else 100
        in_use = load > 0 or used > _IDLE_MB
        is_unhealthy = chip.health not in ("OK", None)
        conditions = {
            "Utilisation is under 85%. If the run is past loading, the card waits for the host or for other cards: "
            "raise --micro_batch_tokens or the batch size, or leave DeepSpeed's offload out.": load < 85 and in_use,
            "Utilisation is under 85%, and no job seems to be there. To train on more cards, set NPROC.": not in_use,
            "Memory is over 90% full, so a long sample may end the run. Lower --micro_batch_tokens or --max_length, "
            "or use --recompute all or --quantize nf4.": used > 0.9 * (chip.memory_total_mb or float("inf")),
            "Temperature is over 85 °C, at which a card may slow down. Check the fans and the airflow, or tell the "
            "machine's provider.": (chip.temperature or 0) > 85,
            f"Health is {chip.health}. Use another card, and tell the machine's provider.": is_unhealthy,
        }
        for warning, applies in conditions.items():
            if applies:
                found.setdefault(warning, []).append(chip.index)
    return found


def _picture(readings: list[list[ChipReading]]) -> Group:
    """Return the table of the latest reading, with the warnings under it."""
    table = Table("Chip", "Name", "Memory, MB", "Utilisation, %", "Temp., °C", "Power, W", box=None)
    for chip in readings[-1]:
        memory = f"{_shown(chip.memory_used_mb)} / {_shown(chip.memory_total_mb)}"
        figures = map(_shown, (chip.utilization, chip.temperature, chip.power_w))
        table.add_row(str(chip.index), Text(chip.name), memory, *figures)
    notes = [
        Text(f"\nChip {', '.join(map(str, chips))}: {warning}", "yellow")
        for warning, chips in warnings(readings).items()
    ]
    return Group(table, *notes)


def _shown(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:,.0f}"


if __name__ == "__main__":
    console.run(main)
