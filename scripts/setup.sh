#!/usr/bin/env bash
# Builds .venv with the torch that this machine needs. TORCH and TORCH_NPU override the choice of versions.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=common/env.sh
source common/env.sh
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

source_cann
if [ -n "${ASCEND_HOME_PATH:-}" ] && [ -z "${TORCH_NPU:-}" ]; then
  cann=$(sed -n 's/^version=//p' "$ASCEND_HOME_PATH/$(uname -m)-linux/ascend_toolkit_install.info" 2>/dev/null || true)
  TORCH_NPU=$(awk -v cann="$cann" 'index(cann, $1 ".") == 1 {print $2}' scripts/cann-pairs.txt)
  [ -n "$TORCH_NPU" ] ||
    fail "no torch-npu is known for CANN ${cann:-of unknown version}. Install CANN 8.5, 9.0 or 9.1, or name the one that fits (2.9 or later): TORCH_NPU=2.9.0 make setup"
fi

create_venv .venv
if [ -n "${TORCH_NPU:-}" ]; then
  # torch-npu refuses a torch that was built for CUDA.
  install_cpu_torch .venv "${TORCH:-${TORCH_NPU%%.post*}}"
  .venv/bin/python -m pip install --quiet "torch-npu==$TORCH_NPU" -r requirements-npu.txt
elif [ "$(uname -s)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then
  .venv/bin/python -m pip install "torch==${TORCH:-$TESTED_TORCH}"
else
  install_cpu_torch .venv "${TORCH:-$TESTED_TORCH}"
fi
echo "Installing the other packages"
.venv/bin/python -m pip install --quiet --editable ".[${EXTRAS:-dev,quantize,onnx,deepspeed}]"
