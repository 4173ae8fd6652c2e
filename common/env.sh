# shellcheck shell=bash
# Sourced before Python starts: with torch-npu installed, `import torch` fails unless CANN's libraries are on the path.

# The script that ASCEND_HOME_PATH points to, else the one that the installer recorded, else one in a usual place.
find_cann() {
  local home=${ASCEND_HOME_PATH:-} roots=() root script
  for script in ${home:+"$home/set_env.sh" "$home/../set_env.sh"}; do
    [ ! -f "$script" ] || { echo "$script" && return 0; }
  done
  [ -z "$home" ] || return 0
  while IFS= read -r root; do roots+=("$root"); done \
    < <(sed -n 's/^Install_Path=//p' {"${HOME:-}",/etc}/Ascend/ascend_cann_install.info 2>/dev/null)
  for root in ${roots[@]+"${roots[@]}"} "${HOME:-}/Ascend" /usr/local/Ascend; do
    for script in "$root"/{cann,ascend-toolkit}/set_env.sh; do
      [ ! -f "$script" ] || { echo "$script" && return 0; }
    done
  done
}

source_cann() {
  local script strict=$-
  [ -z "${ASCEND_HOME_PATH:-}" ] || [ -z "${ASCEND_OPP_PATH:-}" ] || return 0 # it is sourced already
  script=$(find_cann)
  [ -n "$script" ] || return 0
  set +eu # the vendor's script is not written for strict mode
  # shellcheck disable=SC1090
  source "$script"
  [[ $strict != *e* ]] || set -e
  [[ $strict != *u* ]] || set -u
}

# A setting that the user has made is left alone, and so is any that would contradict it.
tune_for_ascend() {
  [ -n "${ASCEND_HOME_PATH:-}" ] || return 0
  # Pieces differ in size, which would fragment fixed segments. Setting both of these names is fatal.
  [ -n "${PYTORCH_ALLOC_CONF+set}" ] || export PYTORCH_NPU_ALLOC_CONF=${PYTORCH_NPU_ALLOC_CONF-expandable_segments:True}
  # Machines finish preparing data minutes apart, and the default of 120 s would end the run.
  export HCCL_CONNECT_TIMEOUT=${HCCL_CONNECT_TIMEOUT-1800}
  # Jobs on different cards of one machine would want the same port. Between machines, a firewall needs fixed ones.
  if [ "${NNODES:-1}" = 1 ] && [ -z "${HCCL_IF_BASE_PORT+set}" ]; then
    export HCCL_HOST_SOCKET_PORT_RANGE=${HCCL_HOST_SOCKET_PORT_RANGE-auto}
  fi
  # A rented notebook sets this by itself, to a table of all its cards.
  if [ "${NNODES:-1}" = 1 ] && [ -n "${RANK_TABLE_FILE:-}" ]; then
    echo "RANK_TABLE_FILE is ignored: one machine needs none, and HCCL would wait for every card in it." >&2
    unset RANK_TABLE_FILE
  fi
}

# A CPU's activations are in the heap, which glibc would give back after each step and fault in again in the next.
tune_for_a_cpu() {
  [ -z "${ASCEND_HOME_PATH:-}${MALLOC_TRIM_THRESHOLD_:-}${MALLOC_MMAP_THRESHOLD_:-}" ] || return 0
  command -v nvidia-smi >/dev/null || export MALLOC_TRIM_THRESHOLD_=$((1 << 34)) MALLOC_MMAP_THRESHOLD_=$((1 << 25))
}

require_counts() {
  if ! [[ ${NPROC:-1} =~ ^([1-9][0-9]*|auto|gpu|cpu)$ && ${NNODES:-1}/${NODE_RANK:-0} =~ ^[1-9][0-9]*/[0-9]+$ ]]; then
    echo "Error: NPROC, NNODES and NODE_RANK must be whole numbers, as in NPROC=8 NNODES=2 NODE_RANK=0." >&2
    exit 1
  elif [ "${NNODES:-1}" != 1 ] && [ "${NODE_RANK:-0}" -ge "$NNODES" ]; then
    echo "Error: NNODES=$NNODES needs a NODE_RANK from 0 to $((NNODES - 1)) on each machine, and machine 0's MASTER_ADDR." >&2
    exit 1
  fi
}

# choose_python MODULE VENV TARGET: sets PYTHON, if the user has not, to the checkout's VENV or else to python3.
# It must have MODULE, which `make TARGET` installs.
choose_python() {
  local root remedy="Install them there"
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  if [ ! -d "$root/ascend_recipes/bundled" ]; then # a checkout, whose code serves any Python, installed there or not
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
    [ ! -x "$root/$2/bin/python" ] || PYTHON=${PYTHON:-$root/$2/bin/python}
    remedy="Run \`make $3\`"
  fi
  PYTHON=${PYTHON:-python3}
  if ! "$PYTHON" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$1'))" 2>/dev/null; then
    echo "Error: $PYTHON lacks the packages that this needs, such as $1. $remedy, or set PYTHON to one that has them." >&2
    exit 1
  fi
}

# launch SCRIPT ARGS...: one process, or NPROC of them on each of NNODES machines.
launch() {
  local word port=29500
  choose_python peft .venv setup
  require_counts
  source_cann
  tune_for_ascend
  tune_for_a_cpu
  [ "${NPROC:-1}/${NNODES:-1}" != 1/1 ] || exec "$PYTHON" "$@"
  for word in "$@"; do # one process makes the plan, or prints the help, for them all
    [[ ! $word =~ ^(--plan|--help|--help_all|-h)$ ]] || NPROC=${NPROC:-1} NNODES=${NNODES:-1} exec "$PYTHON" "$@"
  done
  [ "${NNODES:-1}/${NODE_RANK:-0}" != 1/0 ] || port=0 # any free one
  exec "$PYTHON" -P "$(dirname "${BASH_SOURCE[0]}")/launch.py" --nproc_per_node "${NPROC:-1}" --nnodes "${NNODES:-1}" \
    --node_rank "${NODE_RANK:-0}" --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${MASTER_PORT:-$port}" \
    -- "$@"
}
