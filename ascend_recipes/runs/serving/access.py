"""Who can reach a vLLM server that we start: this machine, or else whoever has its key."""

from pathlib import Path

from ascend_recipes.base.host import COLLECTIVES_ON_THE_LOOPBACK, LOOPBACK

MIDDLEWARE = "require_key.RequireKey"  # for vLLM's --middleware
_MIDDLEWARE_FILE = Path(__file__).with_name("require_key.py")
# With these, vLLM's own processes talk to each other on the loopback.
ON_ONE_MACHINE = {"VLLM_HOST_IP": LOOPBACK, **COLLECTIVES_ON_THE_LOOPBACK}

_SHELL = r"""host=${{SERVE_HOST:-{loopback}}} previous='' spans_machines=${{VLLM_HOST_IP:-}}
for word in "$@"; do  # vLLM takes the last --host, and any abbreviation of a flag
  case $previous in --ho | --hos | --host) host=$word ;; esac
  case $word in
    --ho=* | --hos=* | --host=*) host=${{word#*=}} ;;
    --nnodes* | -n | --data[-_]parallel[-_]* | -dp* | --distributed[-_]* | --config*) spans_machines=perhaps ;;
  esac
  previous=$word
done
if [ -z "$spans_machines" ]; then
{exports}
fi
flags+=(--host "$host" --port "${{PORT:-8000}}")
if ! [[ $host =~ ^(localhost|::1|127(\.[0-9]+){{3}})$ ]]; then
  [ -n "${{VLLM_API_KEY:-}}" ] ||
    fail "Other machines could reach '$host', so it needs a key. Export it as VLLM_API_KEY, which ps does not show."
  middleware_folder=$(mktemp -d)
  cat >"$middleware_folder/{file}" <<'PYTHON'
{source}PYTHON
  export PYTHONPATH=$middleware_folder${{PYTHONPATH:+:$PYTHONPATH}}
  flags+=(--middleware {middleware})
fi"""


def shell() -> str:
    """Return the part of `serve.sh` that adds the address to `flags`, and refuses an open one without a key."""
    return _SHELL.format(
        loopback=LOOPBACK,
        exports="\n".join(f"  export {name}=${{{name}:-{value}}}" for name, value in ON_ONE_MACHINE.items()),
        file=_MIDDLEWARE_FILE.name,
        source=_MIDDLEWARE_FILE.read_text(encoding="utf-8"),
        middleware=MIDDLEWARE,
    )


def write_middleware(folder: Path) -> None:
    """Write the module of `MIDDLEWARE` into a folder, for the server's PYTHONPATH."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MIDDLEWARE_FILE.name).write_bytes(_MIDDLEWARE_FILE.read_bytes())
