#!/usr/bin/env bash
# Start or resume: bash run.sh --data problems.xlsx. On four cards: NPROC=4 bash run.sh --data problems.xlsx
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# shellcheck source=common/env.sh
source "$here/../../common/env.sh"
launch "$here/train.py" "$@"
