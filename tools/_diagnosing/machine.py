"""The doctor's checks that need only the standard library: driver, CANN, packages, settings and disk."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from ascend_recipes.base import known_errors
from ascend_recipes.base.commands import SET_UP, pip_install, requirements_of
from ascend_recipes.base.console import UserError
from common import FOLDER, HOME

from _diagnosing import smi

_DRIVER = Path("/usr/local/Ascend/driver/version.info")
_SETUP = f"To mend it, {SET_UP}."
_ROOMY_GIB = 20  # a 7B model's weights, and some checkpoints of its adapter


@dataclass
class Finding:
    """The result of one check."""

    name: str
    status: str  # ok, warning or fault
    detail: str
    remedy: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


def examine() -> Iterator[Finding]:
    """Yield the findings of every check that applies to this machine."""
    is_too_old = sys.version_info[:2] < (3, 11)
    remedy = f"Install Python 3.11 or later, and {SET_UP}." if is_too_old else ""
    yield _verdict("python", f"{platform.python_version()} on {platform.machine()}", remedy)
    yield from _packages(with_extras=not is_too_old)  # an old Python can't read pyproject.toml
    if _version("torch_npu") or shutil.which("npu-smi") or Path("/dev/davinci_manager").exists():
        chips = _driver()
        yield chips
        yield from _cann()
        yield from _settings(len(chips.facts.get("chips", ())))
    elif shutil.which("nvidia-smi"):
        yield _driver()
    for purpose, folder in (
        ("runs", "."),
        ("models", os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME", "~")),
    ):
        yield _disk(purpose, Path(folder).expanduser().resolve())


def _verdict(name: str, detail: str, remedy: str, severity: str = "fault", **facts: Any) -> Finding:
    """Return a finding that is ok if `remedy` is empty, and otherwise has the status `severity`."""
    return Finding(name, severity if remedy else "ok", detail, remedy, facts)


def _version(package: str) -> str:
    """Return the package's installed version, or "" if it is missing."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> tuple[int, ...]:
    """Return a version's first three numbers, filled up with zeros and without any suffix."""
    without_suffix = re.split(r"[^\d.]", version)[0]
    numbers = [int(number) for number in re.findall(r"\d+", without_suffix)]
    return tuple([*numbers, 0, 0][:3])


def _packages(with_extras: bool) -> Iterator[Finding]:
    """Check the installed versions against our requirements, and against the extras that a recipe's flags need."""
    wanted = (HOME / "requirements.txt").read_text(encoding="utf-8")
    yield _versions("packages", wanted, _SETUP, "fault")
    if not with_extras:
        return
    for extra in ("quantize", "deepspeed"):
        remedy = f"Run: {pip_install(extra)}" if _version("torch") else _SETUP
        yield _versions(f"for --{extra}", "\n".join(requirements_of(extra)), remedy, "warning")


def _versions(purpose: str, requirements: str, remedy: str, severity: str) -> Finding:
    """Check the installed version of each requirement that has both bounds."""
    versions, wrong = {}, []
    for name, lowest, beyond in re.findall(r"^([\w-]+)>=([\d.]+),<([\d.]+)", requirements, re.MULTILINE):
        versions[name] = version = _version(name)
        if not version or not _release(lowest) <= _release(version) < _release(beyond):
            wrong.append(f"{name} is {version}, not >={lowest},<{beyond}" if version else f"{name} is missing")
    detail = "; ".join(wrong) or ", ".join(f"{name} {version}" for name, version in list(versions.items())[:3])
    return _verdict(purpose, detail, remedy if wrong else "", severity, **versions)


def _driver() -> Finding:
    """Check that npu-smi or nvidia-smi answers, and that every chip is healthy."""
    try:
        chips = smi.read()
    except UserError as error:  # a card can work without the tool that describes it
        cause, _, remedy = str(error).partition(". ")
        return Finding("driver", "fault" if " failed: " in cause else "warning", f"{cause}.", remedy)
    version = _field(_DRIVER, "version")
    names = ", ".join(sorted({chip.name for chip in chips}))
    detail = f"{len(chips)} x {names}"
    if version:
        detail = f"{version}, {detail}"
    sick = ", ".join(f"chip {chip.index} ({chip.health})" for chip in chips if chip.health not in ("OK", None))
    remedy = f"These are not healthy: {sick}. Use other cards, and tell the machine's provider." if sick else ""
    return _verdict("driver", detail, remedy, "warning", chips=[asdict(chip) for chip in chips])


def _field(path: Path, name: str) -> str:
    """Return the value on the file's `name=value` line, or "" if the line or the file can't be read."""
    try:
        found = re.search(rf"(?im)^{name}=(.*)", path.read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return ""
    return found[1].strip() if found else ""


def _cann() -> Iterator[Finding]:
    """Check that CANN is sourced, and that it, torch and torch-npu go together."""
    home, cann = os.environ.get("ASCEND_HOME_PATH"), ""
    if home and Path(home).is_dir():
        cann = _field(Path(home, f"{platform.machine()}-linux", "ascend_toolkit_install.info"), "version")
        yield Finding("CANN", "ok", f"{cann or 'unknown version'} in {home}", facts={"version": cann})
    else:
        find = ["bash", "-c", 'source "$0" && ASCEND_HOME_PATH= find_cann', str(FOLDER / "env.sh")]
        script = subprocess.run(find, capture_output=True, text=True, check=False).stdout.strip()
        remedy = f"Run `source {script}`, which run.sh does by itself." if script else known_errors.SOURCE_CANN
        yield Finding("CANN", "fault", f"{home} does not exist." if home else "ASCEND_HOME_PATH is not set.", remedy)

    torch, npu = _version("torch"), _version("torch_npu")
    lines = (HOME / "scripts/cann-pairs.txt").read_text(encoding="utf-8").splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    listed = next((row[1:] for row in rows if f"{cann}.".startswith(f"{row[0]}.")), [])
    detail = f"torch {torch or 'missing'}, torch-npu {npu or 'missing'}, CANN {cann or 'unknown'}"
    if not npu or _release(npu)[:2] != _release(torch)[:2]:
        yield Finding("pairing", "fault", detail, f"torch and torch-npu must be of one release. {_SETUP}")
    elif "+cu" in torch or _is_built_for_cuda():
        yield Finding("pairing", "fault", detail, f"torch-npu needs torch's CPU build. Uninstall torch, then {SET_UP}.")
    else:
        known = f"It covers CANN {rows[-1][0]} to {rows[0][0]}."
        if listed:
            known = f"For this CANN it lists torch-npu {', '.join(listed)}. Set TORCH_NPU={listed[0]}, and {SET_UP}."
        remedy = "" if npu in listed else f"The vendor's table lacks this pair. {known}"
        yield _verdict("pairing", detail, remedy, "warning")


def _is_built_for_cuda() -> bool:
    """Whether the installed torch is a CUDA build.

    The ordinary wheel's metadata has a bare version. Only `torch/version.py` names its build.
    """
    version_file = Path(str(metadata.distribution("torch").locate_file("torch/version.py")))
    return "+cu" in _field(version_file, "__version__ ")


def _settings(chips: int) -> Iterator[Finding]:
    """Check the environment variables that choose the cards and configure HCCL and the allocator."""
    visible, remedy = os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), ""
    if visible is not None:
        ids = [int(word) for word in visible.split(",")] if re.fullmatch("[0-9]+(,[0-9]+)*", visible) else []
        if not ids or ids != sorted(set(ids)):
            remedy = "Give ascending numbers, with commas and no spaces, as in 0,1. The rest would be ignored."
        elif 0 < chips <= ids[-1]:
            remedy = f"The chips here are 0 to {chips - 1}. In a container, count the mounted ones from 0."
    yield _verdict("ASCEND_RT_VISIBLE_DEVICES", "not set" if visible is None else repr(visible), remedy)
    if visible is None and "CUDA_VISIBLE_DEVICES" in os.environ:
        yield Finding("CUDA_VISIBLE_DEVICES", "warning", "It does not choose NPUs.", "Set ASCEND_RT_VISIBLE_DEVICES.")
    if table := os.environ.get("RANK_TABLE_FILE"):
        remedy = "A run on one machine ignores it. On several, unset it unless it lists just the cards of the run."
        yield Finding("RANK_TABLE_FILE", "warning", f"HCCL waits for every card in {table}.", remedy)
    allocator = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
    if allocator and "PYTORCH_ALLOC_CONF" in os.environ:
        yield Finding("allocator", "fault", "It is set under two names.", "Unset PYTORCH_ALLOC_CONF.")
    elif "expandable_segments:True" in allocator and re.search("max_split_size_mb|garbage_collection", allocator):
        yield Finding("allocator", "fault", allocator, "In PYTORCH_NPU_ALLOC_CONF, keep only expandable_segments:True.")


def _disk(purpose: str, folder: Path) -> Finding:
    """Check the free space on the disk that holds `folder`, or will hold it."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free / 2**30
    remedy = ""
    if free < _ROOMY_GIB:
        remedy = "A 7B model takes 15 GiB. Free some space, or move HF_HOME, MODELSCOPE_CACHE and --output_dir."
    severity = "fault" if free < 1 else "warning"
    return _verdict(f"disk for {purpose}", f"{free:,.0f} GiB free in {folder}", remedy, severity)
