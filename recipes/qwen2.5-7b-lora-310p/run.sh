#!/usr/bin/env bash
# Try the card: bash run.sh --probe. Start or resume: bash run.sh --data chats.jsonl. On both chips of a Duo: NPROC=2
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# shellcheck source=common/env.sh
source "$here/../../common/env.sh"
for word in "$@"; do
  [ "$word" != --probe ] || launch "$here/probe.py" "$@"
done
launch "$here/train.py" "$@"
