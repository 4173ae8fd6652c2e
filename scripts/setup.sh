#!/usr/bin/env bash
# Builds .venv, with the torch that this machine needs. docs/setup.md lists the variables that change the choice.
#
#   --print         show the commands, one a line, and run none
#   --venv FOLDER   build that folder in place of .venv
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=common/env.sh
source common/env.sh
# shellcheck source=scripts/venv.sh
source scripts/venv.sh
# shellcheck source=scripts/torch.sh
source scripts/torch.sh

venv=.venv lender='' npu_version='' numpy_version=''
while [ $# -gt 0 ]; do
  case $1 in
    --print) ONLY_PRINT=1 ;;
    --venv) venv=${2:?needs a folder} && shift ;;
    -h | --help) sed -n '2,5s/^# \{0,1\}//p' scripts/setup.sh && exit 0 ;;
    *) fail "there is no option $1. There are --print and --venv FOLDER." ;;
  esac
  shift
done
if [ -n "$(ls -A "$venv" 2>/dev/null)" ] && [ ! -e "$venv/pyvenv.cfg" ] && ! is_usable_venv "$venv"; then
  fail "$venv exists, and is no Python environment. Nothing is overwritten: move it away."
fi

source_cann
choose_numpy
if [ -n "${ASCEND_HOME_PATH:-}${TORCH_NPU:-}" ]; then
  choose_for_ascend "$venv"
elif [ -z "${TORCH_BUILD:-}" ] && nvidia-smi -L >/dev/null 2>&1; then
  choose_for_nvidia
else
  choose_for_cpu
  builds=${TORCH_BUILD:-$builds}
  ! command -v npu-smi >/dev/null ||
    say "Warning: this machine has an NPU, but CANN was not found, so torch-npu is left out. Install CANN, or source its set_env.sh, and run \`make setup\` again."
fi

create_venv "$venv" "$lender"
[ ! -d "$venv/borrowed" ] || run rm -r "$venv/borrowed" # links to another Python's torch, as borrow_torch.py makes them
if [ -n "$lender" ]; then
  [ -z "$(installed_version "$venv" torch)" ] || uninstall_torch "$venv" # it would hide the borrowed one
  run "$lender" scripts/borrow_torch.py link "$venv"
  pip_install "$venv" attrs decorator # as in the extra `npu`, whose bounds could replace the image's torch-npu
else
  torch_version=${TORCH:-$torch_version}
  install_torch "$venv" "$torch_version" "$builds"
  [ -z "$npu_version" ] || pip_install "$venv" "torch-npu==$npu_version" attrs decorator -c requirements.txt
fi
say "Installing the other packages"
# DeepSpeed has no wheel, and compiles nothing when it is installed. An old pip would build it inside the environment,
# where its setup.py imports torch-npu, and fails without the driver.
pip_install "$venv" --no-binary=deepspeed --use-pep517 ${numpy_version:+"numpy==$numpy_version"} \
  --editable ".[${EXTRAS:-quantize,onnx,gguf,documents,deepspeed}]"
