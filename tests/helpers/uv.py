"""uv, for the packages that a test fetches. It takes seconds where pip takes most of a minute."""

import re
import subprocess
import sys


def pip(command, *words, typed=""):
    """Run `uv pip COMMAND` with wheels alone, on the mirror that pip would ask, and return its output."""
    settings = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    named = re.search(r"\.index-url='(.*)'", settings)  # the environment's comes first
    options = ["--no-config", "--no-cache", "--system-certs", "--only-binary=:all:", f"--python={sys.executable}"]
    options += [f"--default-index={named[1]}"] if named else []
    argv = [sys.executable, "-m", "uv", "pip", command, *options, *words]
    return subprocess.check_output(argv, input=typed, text=True)


def install(folder, packages):
    """Put exactly these packages into a folder, for PYTHONPATH."""
    pip("install", "--no-deps", "--target", folder, *packages)
