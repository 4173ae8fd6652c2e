"""Machines for `scripts/setup.sh` to run on: a copy of the scripts, and stand-ins for what they ask about a machine."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.helpers.support import ROOT, script


@dataclass
class Machine:
    folder: Path
    env: dict

    @classmethod
    def at(cls, folder, processor="x86_64", cann=None, gpu=None):
        """`gpu` is the driver's version, then each card's compute capability. Its pip knows no source of packages."""
        for name in ("scripts", "common", "ascend_recipes"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        for path in (*ROOT.glob("requirements*.txt"), ROOT / "Makefile", ROOT / "pyproject.toml"):
            shutil.copyfile(path, folder / path.name)
        script(folder / "bin/uname", f'[ "$1" = -m ] && echo {processor} || echo Linux')
        driver, *cards = gpu.split() if gpu else [""]
        answers = f"*driver_version*) echo {driver};; *compute_cap*) printf '%s\\n' {' '.join(cards)};;"
        script(folder / "bin/nvidia-smi", f'case "$1" in {answers} esac' if gpu else "exit 9")
        script(folder / "bin/python3", f'exec {Path(sys.base_prefix, "bin/python3")} "$@"')
        env = {"HOME": str(folder), "PATH": f"{folder / 'bin'}:/usr/bin:/bin", "PIP_CONFIG_FILE": "/dev/null"}
        env |= {"PIP_INDEX_URL": "http://127.0.0.1:9", "TORCH_INDEX_URL": "http://127.0.0.1:9", "PIP_RETRIES": "0"}
        if cann:
            script(folder / f"cann/{processor}-linux/ascend_toolkit_install.info", f"version={cann}")
            env["ASCEND_HOME_PATH"] = str(folder / "cann")
        return cls(folder, env)

    def run(self, *command, **env):
        options = {"cwd": self.folder, "capture_output": True, "text": True, "check": False}
        return subprocess.run(command, env=self.env | env, **options)

    def printed(self, **env):
        """`--print` as a machine with Python 3.11 would see it, whichever Python runs the tests."""
        if "PYTHON" not in env:
            env["PYTHON"] = self.python("3.11")
        return self.run("bash", "scripts/setup.sh", "--print", **env)

    def python(self, version, name=None):
        """One that claims another version, as far as `-c` and `--version` tell."""
        real, path = Path(sys.base_prefix, "bin/python3"), self.folder / "bin" / (name or f"python-{version}")
        claim = f"import sys; sys.version_info = ({version.replace('.', ', ')}, 0)"
        cases = f'-c) exec {real} -c "{claim}; $2";; --version) echo Python {version}.0;; *) exec {real} -S "$@";;'
        script(path, f'case "$1" in {cases} esac')
        return str(path)


def pins(commands):
    return list(dict.fromkeys(re.findall(r"[\w-]+==[\w.+]+", commands)))
