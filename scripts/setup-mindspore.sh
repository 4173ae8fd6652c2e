#!/usr/bin/env bash
# Builds .venv-mindspore. MindSpore needs NumPy 1, and no torch. --print shows the commands, and runs none.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=common/env.sh
source common/env.sh
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

SETUP_TARGET=setup-mindspore
[ "${1:-}" != --print ] || ONLY_PRINT=1

source_cann
allow_python_up_to 12
create_venv .venv-mindspore
say "Installing MindSpore, which takes 3 GB"
# CANN's compiler imports the last three.
pip_install .venv-mindspore -r requirements-mindspore.txt ${ASCEND_HOME_PATH:+attrs decorator sympy}
# Lets its Python import this checkout. Installing the package would make pip ask for torch ever after.
[ -n "$ONLY_PRINT" ] || pwd >"$(echo .venv-mindspore/lib/python*/site-packages)/ascend-recipes.pth"
