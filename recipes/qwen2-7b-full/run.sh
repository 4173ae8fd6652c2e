#!/usr/bin/env bash
# Start or resume, on eight cards: NPROC=8 bash run.sh --data handbook.txt
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# shellcheck source=common/env.sh
source "$here/../../common/env.sh"
launch "$here/train.py" "$@"
