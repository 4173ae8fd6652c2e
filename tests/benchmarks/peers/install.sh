#!/usr/bin/env bash
# install.sh PEER FOLDER [cpu|cuda]: an environment of its own for one peer, on the same torch as ours.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=scripts/venv.sh
source "$here/../../../scripts/venv.sh"
# shellcheck source=scripts/torch.sh
source "$here/../../../scripts/torch.sh"

build=${3:-cpu}
rm -f "$2/installed"
create_venv "$2"
"$2/bin/python" -m pip uninstall --quiet --yes torch 2>/dev/null # it may be the other build
[ "$build" != cpu ] || install_torch "$2" "$TESTED_TORCH" cpu
"$2/bin/python" -m pip install --quiet "torch==$TESTED_TORCH" -r "$here/$1.txt"
if [ "$1" = llama-factory ]; then
  "$2/bin/python" -m pip install --quiet --no-deps llamafactory==0.9.5
  # It imports torchaudio, and uses it only for sound.
  touch "$("$2/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torchaudio.py"
fi
echo "$build" >"$2/installed"
