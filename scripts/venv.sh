# shellcheck shell=bash
# What the scripts that build an environment share.

# shellcheck disable=SC2034
TESTED_TORCH=2.13.0

fail() {
  echo "Error: $1" >&2
  exit 1
}

# create_venv FOLDER
create_venv() {
  local python
  [ ! -x "$1/bin/pip" ] || return 0
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" -m venv "$1"
      return 0
    fi
  done
  fail "Python 3.11 or later is needed. Install it, or say where it is: PYTHON=/path/to/python make setup"
}

# install_cpu_torch FOLDER VERSION: from pip's configured sources if they have that build, else from PyTorch's own.
install_cpu_torch() {
  echo "Installing the CPU build of torch $2 into $1"
  "$1/bin/python" -m pip install --quiet "torch==$2+cpu" 2>/dev/null ||
    "$1/bin/python" -m pip install "torch==$2+cpu" --index-url "${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}" ||
    fail "the CPU build of torch $2 could not be installed. Set TORCH_INDEX_URL to a mirror that has it."
}
