#!/usr/bin/env bash
# Builds the image, and runs a command in it, or a shell: with the cards, the driver, this folder and the hubs' caches.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/venv.sh
source "$here/venv.sh"

command -v docker >/dev/null || fail "Docker is not installed. Install it, or do without: make setup"
chip=${CHIP:-910b} host=${HOST_ROOT:-} # tests lay out a machine in a folder
[[ $chip =~ ^(910b|a3|310p|910)$ ]] || fail "CHIP is 910b (910B1 to B4), a3, 310p or 910 (the first generation), not $chip."

options=()
for card in "$host"/dev/davinci[0-9]*; do
  [ -e "$card" ] || fail "this machine has no /dev/davinci0. Install the Ascend driver, and check it with npu-smi info."
  options+=(--device "$card")
done
for device in davinci_manager devmm_svm hisi_hdc; do
  [ ! -e "$host/dev/$device" ] || options+=(--device "$host/dev/$device")
done
# Only what exists: Docker would make an empty folder in the place of a missing file.
for path in /usr/local/{dcmi,bin/npu-smi,sbin/npu-smi,Ascend/driver/{lib64,version.info}} /etc/ascend_install.info; do
  [ ! -e "$host$path" ] || options+=(--volume "$host$path:$path:ro")
done
mkdir -p "$HOME/.cache"
options+=(--volume "$HOME/.cache:/root/.cache" --volume "$PWD:/workspace" --ipc host)
for name in HF_{ENDPOINT,TOKEN} {HF_HUB,TRANSFORMERS}_OFFLINE MODELSCOPE_{ENDPOINT,API_TOKEN}; do
  options+=(--env "$name")
done
for name in HF_HOME HF_HUB_CACHE MODELSCOPE_CACHE; do
  [ -z "${!name:-}" ] || options+=(--env "$name=/caches/$name" --volume "$(realpath -m "${!name}"):/caches/$name")
done
[ ! -t 0 ] || options+=(--interactive --tty)

docker build --tag "ascend-recipes:$chip" --build-arg "CHIP=$chip" ${CANN:+--build-arg "CANN=$CANN"} \
  --build-arg PIP_INDEX_URL --build-arg TORCH_INDEX_URL "$here/.."
exec docker run --rm "${options[@]}" "ascend-recipes:$chip" "$@"
