#!/usr/bin/env bash
# Start or resume: bash run.sh --data pairs.jsonl. On four cards: NPROC=4 bash run.sh --data pairs.jsonl
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# shellcheck source=common/env.sh
source "$here/../../common/env.sh"
launch "$here/train.py" "$@"
