#!/usr/bin/env bash
# Start or resume, on eight cards: bash run.sh --data chats.jsonl
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# shellcheck source=common/env.sh
source "$here/../../common/env.sh"
NPROC=${NPROC:-8} launch "$here/train.py" "$@"
