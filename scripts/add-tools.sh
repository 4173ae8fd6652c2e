#!/usr/bin/env bash
# Adds a developer's tools to an environment that setup.sh has built: add-tools.sh test|lint [FOLDER]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

say "Installing the tools for \`make $1\`"
venv=${2:-.venv}
numpy_version=$(installed_version "$venv" numpy) # it may have been chosen for CANN, so no tool may replace it
# The pip that comes with Python 3.11 can't read dependency groups.
"$venv/bin/python" -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["dependency-groups"][sys.argv[1]], sep="\n")' \
  "$1" <pyproject.toml >"$venv/$1-tools.txt"
pip_install "$venv" -r "$venv/$1-tools.txt" -c requirements.txt ${numpy_version:+"numpy==$numpy_version"}
