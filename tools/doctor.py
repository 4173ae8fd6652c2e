"""Check this machine, and give a remedy for each fault. It works even when torch can't be imported.

python tools/doctor.py                 driver, CANN, versions, devices and disk
python tools/doctor.py --full          also the operators, a training step and an all-reduce
python tools/doctor.py --report FILE   also a few steps of each objective; FILE is for sending to us
python tools/doctor.py --log FILE      explain the errors in a log
"""

from __future__ import annotations

import json
import os
import platform
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common
from ascend_recipes.base import console, known_errors
from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, printable
from ascend_recipes.base.parser import Parser

from _diagnosing import machine, processes, report, short_runs
from _diagnosing.machine import Finding

FORMAT_VERSION = 1  # of --json and --report
_PROBE = str(Path(__file__).parent / "_diagnosing/probe.py")
_LAUNCHER = str(Path(common.__file__).with_name("launch.py"))
_SETTINGS = "ASCEND_(HOME|OPP|RT|LAUNCH)|HCCL_|RANK_TABLE|PYTORCH_.*ALLOC|TASK_QUEUE|TORCH_DEVICE_BACKEND|CUDA_VISIBLE"


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--full", action="store_true", help="also run operators, a training step and an all-reduce")
    parser.add_argument("--report", type=Path, metavar="FILE", help="try all, and write a report with nothing private")
    parser.add_argument("--log", metavar="FILE", help="explain the errors in a log (- for standard input)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.read()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if options.report:
        if options.log:
            parser.error("--log explains a file, and --report tries this machine. Give one of them")
        report.require_writable(options.report)
    findings = []
    for finding in _explain(options.log) if options.log else _examine(options.full, bool(options.report)):
        findings.append(finding)
        if not options.json:
            _show(finding)
    faults = sum(finding.status == "fault" for finding in findings)
    whole = {
        "format_version": FORMAT_VERSION,
        "ok": not faults,
        "platform": platform.platform(),
        "environment": {name: value for name, value in os.environ.items() if re.match(_SETTINGS, name)},
        "findings": [asdict(finding) for finding in findings],
    }
    if options.report:
        report.write(options.report, whole)
    if options.json:
        print(json.dumps(whole, indent=2))
    elif not options.log:
        print(f"\n{console.count(faults, 'fault')}." if faults else "\nNo fault was found.")
        _say_what_next(options.report, faults)
    sys.exit(1 if faults else 0)


def _say_what_next(written: Path | None, faults: int) -> None:
    if written:
        print(f"Wrote {written}, without your paths, names or addresses. Read it, and attach it to an issue.")
        return
    if not faults:
        print(f"To see what will be trained from your data: {tool('preview', 'FILE')}")
    print(f"To tell us how this machine does: {tool('doctor', '--report hardware-report.json')}")


def _examine(full: bool, with_runs: bool) -> Iterator[Finding]:
    """Yield the findings on the machine and its devices, and then those of the slower checks that are asked for."""
    yield from machine.examine()
    devices = _probe("devices")
    yield from devices
    if not (full or with_runs):
        return
    if devices[-1].status == "fault":
        yield Finding("full check", "warning", "It did not run.", "Mend the fault above first.")
        return
    for name in ("operators", "training step", "LoRA step", "generation"):
        yield from _probe(name)
    if cards := devices[-1].facts["cards"]:
        launcher = ["-P", _LAUNCHER, "--nnodes", "1", "--nproc_per_node", str(len(cards)), "--master_port", "0"]
        yield from _probe("all-reduce", *launcher)
    if with_runs:
        yield from short_runs.examine(len(cards))


def _probe(name: str, *launcher: str) -> list[Finding]:
    """Run one probe and return its findings.

    It gets a process of its own, because a broken install may crash or hang it.
    """
    ended = processes.run([sys.executable, *launcher, _PROBE, name])
    found = [Finding(**json.loads(line)) for line in ended.output.splitlines() if line.startswith('{"name"')]
    return found if found and ended.status == 0 else [*found, ended.as_a_fault(name)]


def _explain(name: str) -> list[Finding]:
    """Return a finding for each known error in the log file `name`, or on standard input for `-`."""
    try:
        raw = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"{name} can't be read: {error.strerror}. Give the file that holds the run's output.") from None
    # The texts to match are ASCII, so without NUL bytes they read the same in UTF-8, UTF-16 and GB18030.
    log = raw.replace(b"\0", b"").decode(errors="replace").replace("\r", "\n")
    known = [Finding("log", "fault", line, remedy) for remedy, line in known_errors.explain(log).items()]
    remedy = "Run again with ASCEND_LAUNCH_BLOCKING=1 for a true stack trace, and look in ~/ascend/log/debug/plog."
    return known or [Finding("log", "warning", "No known error is in it.", remedy)]


def _show(finding: Finding) -> None:
    print(printable(f"{finding.status.upper():8}{finding.name}: {finding.detail}"), flush=True)
    if finding.remedy:
        wrapped = textwrap.fill(finding.remedy, 100, break_on_hyphens=False, break_long_words=False)
        print(textwrap.indent(wrapped, " " * 8))


if __name__ == "__main__":
    console.run(main)
