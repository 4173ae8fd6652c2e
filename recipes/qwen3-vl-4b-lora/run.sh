#!/usr/bin/env bash
# Start or resume: bash run.sh --data chats.jsonl
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# Find common/: in a checkout above this folder (/tmp is none), in the current folder, or in the installed package.
[ ! -f "$here/.python-bin" ] || PATH=$(<"$here/.python-bin"):$PATH # where `ascend-recipes copy` had its Python
root=$here
until [[ -z $root || (-f $root/common/preflight.py && ! -k $root) ]]; do root=${root%/*}; done
common=${root:-$PWD}/common
[ -f "$common/preflight.py" ] || common=$("${PYTHON:-python3}" -Pc 'import common; print(common.FOLDER)' 2>/dev/null) || {
  echo "Error: ${PYTHON:-python3} lacks Ascend Recipes. Activate the environment that has it, or name its Python," \
    "as in: PYTHON=CHECKOUT/.venv/bin/python bash $0. In a checkout, \`make setup\` builds it." >&2
  exit 1
}
# shellcheck source=common/env.sh
source "$common/env.sh"

launch "$here/train.py" "$@"
