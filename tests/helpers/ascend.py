"""A machine with a simulated NPU, for real processes to run on."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.helpers import warm
from tests.helpers.support import RECIPE, ROOT, launch, read_jsonl, recipe_flags

SIMULATOR = ROOT / "tests/simulated_npu"
FUSED = ["npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"]
_ROWS = [line.split() for line in (ROOT / "scripts/cann-pairs.txt").read_text().splitlines() if line[0] != "#"]
CANN_PAIRS = {cann: pairs for cann, *pairs in _ROWS}
NEWEST_CANN, *_, OLDEST_CANN = CANN_PAIRS
# The simulated card's memory is the host's. glibc would give each large tensor back, and fault in the next.
KEEP_THE_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


def install_cann(folder, version="9.1.0"):
    """All that the product reads of a CANN install."""
    (folder / f"{platform.machine()}-linux").mkdir(parents=True, exist_ok=True)
    (folder / f"{platform.machine()}-linux/ascend_toolkit_install.info").write_text(f"version={version}\n")
    paths = f'export ASCEND_HOME_PATH="{folder}" ASCEND_OPP_PATH="{folder}/opp" LD_LIBRARY_PATH=$LD_LIBRARY_PATH\n'
    (folder / "set_env.sh").write_text(paths)
    return folder


def machine(folder, cann=OLDEST_CANN, sourced=False, **settings):
    """The variables of such a machine. Its CANN, unless `cann` is False, is where a user without root has it."""
    (folder / "ledger").mkdir(parents=True)
    env = {"PYTHONPATH": str(SIMULATOR), "HOME": str(folder), "SIMULATED_NPU_LEDGER": str(folder / "ledger")}
    env |= {"XDG_CACHE_HOME": str(folder / ".cache"), **KEEP_THE_HEAP}
    if cann:
        home = install_cann(folder / "Ascend/cann", f"{cann}.0")
        env |= {"SIMULATED_NPU_CANN": cann}
        env |= {"ASCEND_HOME_PATH": str(home)} if sourced else {}
    return env | {f"SIMULATED_NPU_{name.upper()}": str(value) for name, value in settings.items()}


def warm_simulator():
    return warm.variables(PYTHONPATH=str(SIMULATOR), ASCEND_HOME_PATH="anywhere", DS_ACCELERATOR="npu", **KEEP_THE_HEAP)


def python(*argv, **env):
    """A fresh Python, unless the variables are those of a warm one."""
    command = [env.get("PYTHON", sys.executable), *map(str, argv)]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **env}
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False)


@dataclass
class Run:
    folder: Path
    said: str
    summary: dict
    ledgers: list

    def lines(self, kind, step=None, rank=0):
        return [line for line in self.ledgers[rank] if line["kind"] == kind and step in (None, line["step"])]

    def count(self, kind, step=None, what=""):
        return sum(line["count"] for line in self.lines(kind, step) if str(line["what"]).startswith(what))


def train_on_npu(model, data, folder, *flags, recipe=RECIPE, cards=1, fresh=False, **settings):
    """Through `run.sh`, which has to find CANN by itself."""
    argv = [word for word in recipe_flags(model, data, folder / "out", *flags) if word != "--use_cpu"]
    env = machine(folder, cards=cards, **settings) | ({} if fresh else warm_simulator())
    ended = launch(argv, recipe=recipe, NPROC=str(cards), **env)
    assert ended.returncode == 0, ended.stderr
    summary = json.loads((folder / "out/summary.json").read_text())
    assert (summary["device"], summary["world_size"]) == ("npu", cards)
    ledgers = [read_jsonl(folder / f"ledger/{rank}.jsonl") for rank in range(cards)]
    return Run(folder / "out", ended.stderr, summary, ledgers)


def tool_on_npu(argv, folder, typed="", chip="Ascend910B2", **settings):
    """Run a tool on such a machine, and return its standard output."""
    env = {**os.environ, **machine(folder, sourced=True, chip=chip, **settings), **warm_simulator()}
    command = [env["PYTHON"], *map(str, argv)]
    ended = subprocess.run(command, env=env, input=typed, capture_output=True, text=True, timeout=600, check=False)
    assert (ended.returncode, f"Device: NPU ({chip})" in ended.stderr) == (0, True), ended.stderr
    return ended.stdout
