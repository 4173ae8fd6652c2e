# shellcheck shell=bash
# Sourced before Python starts: with torch-npu installed, `import torch` fails unless CANN's libraries are on the path.

source_cann() {
  local script
  [ -z "${ASCEND_HOME_PATH:-}" ] || return 0
  for script in /usr/local/Ascend/{cann,ascend-toolkit}/set_env.sh; do
    if [ -f "$script" ]; then
      set +eu # the vendor's script is not written for strict mode
      # shellcheck disable=SC1090
      source "$script"
      set -eu
      return 0
    fi
  done
}

# launch SCRIPT ARGS...: one process, or NPROC of them on each of NNODES machines.
launch() {
  local python=${PYTHON:-$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python}
  [ -n "${PYTHON:-}" ] || [ -x "$python" ] || python=python3
  if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("peft"))' 2>/dev/null; then
    echo "Error: $python lacks the packages that recipes need. Run \`make setup\`, or set PYTHON to one that has them." >&2
    exit 1
  fi
  source_cann
  if [ "${NPROC:-1}" = 1 ] && [ "${NNODES:-1}" = 1 ]; then
    exec "$python" "$@"
  fi
  exec "$python" -m torch.distributed.run --nproc_per_node "${NPROC:-1}" --nnodes "${NNODES:-1}" \
    --node_rank "${NODE_RANK:-0}" --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${MASTER_PORT:-29500}" \
    -- "$@"
}
