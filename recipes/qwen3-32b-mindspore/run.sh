#!/usr/bin/env bash
# Start or resume, on two cards: bash run.sh --data chats.jsonl. Or: mpirun -n 2 bash run.sh --data chats.jsonl
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# Find common/: in a checkout above this folder (/tmp is none), in the current folder, or in the installed package.
[ ! -f "$here/.python-bin" ] || PATH=$(<"$here/.python-bin"):$PATH # where `ascend-recipes copy` had its Python
root=$here
until [[ -z $root || (-f $root/common/preflight.py && ! -k $root) ]]; do root=${root%/*}; done
common=${root:-$PWD}/common
[ -f "$common/preflight.py" ] || common=$("${PYTHON:-python3}" -Pc 'import common; print(common.FOLDER)' 2>/dev/null) || {
  echo "Error: ${PYTHON:-python3} lacks Ascend Recipes. Activate the environment that has it, or name its Python," \
    "as in: PYTHON=CHECKOUT/.venv-mindspore/bin/python bash $0. In a checkout, \`make setup-mindspore\` builds it." >&2
  exit 1
}
# shellcheck source=common/env.sh
source "$common/env.sh"

choose_python mindspore .venv-mindspore setup-mindspore
export NPROC=${NPROC:-2}
require_counts
source_cann
tune_for_ascend
for word in "$@"; do
  [[ ! $word =~ ^(--help|--help_all|-h)$ ]] || exec "$PYTHON" "$here/train.py" "$word"
done
[ "$NPROC/${NNODES:-1}" != 1/1 ] && [ -z "${OMPI_COMM_WORLD_SIZE:-}" ] || exec "$PYTHON" "$here/train.py" "$@"
exec "$PYTHON" "$here/launch.py" "$here/train.py" "$@"
