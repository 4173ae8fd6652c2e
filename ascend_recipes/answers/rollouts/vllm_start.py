"""The command that starts a vLLM server for a run's rollouts, and who can reach that server."""

import shlex
from pathlib import Path
from urllib.parse import urlsplit

from ascend_recipes.answers.generation.address import api_key, is_this_machine
from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.base.host import LOOPBACK
from ascend_recipes.runs.serving import access, limits

_MIDDLEWARE_FOLDER = "rollout_server"  # inside the run's folder


def require_a_key_beyond_this_machine(url: str, run_folder: Path) -> None:
    """Refuse a server on another machine that has no key, and put the check of that key into the run's folder."""
    if not _is_on_another_machine(url):
        return
    if not api_key():
        raise UserError(
            f"{url} is on another machine, and without a key anyone could use that server and load files into it. "
            "Make up a long key, and export it as ENDPOINT_API_KEY on both machines. If the server has no certificate, "
            "begin its address with http://."
        )
    folder = run_folder / _MIDDLEWARE_FOLDER
    try:
        access.write_middleware(folder)
    except OSError as error:
        raise UserError(f"{folder} can't be written: {error.strerror}. Choose another --output_dir.") from None


def _is_on_another_machine(url: str) -> bool:
    return not is_this_machine(urlsplit(url).hostname or "")


def _address_flags(url: str) -> list[str]:
    """Return the flags with which a server listens at that address."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if not parts.port:  # a proxy in front of it has the usual one
        return ["--host", LOOPBACK, "--port", "8000"]
    if is_this_machine(host) and not host.startswith("127."):  # 0.0.0.0 would be open to the network
        host = "::1" if host in ("::", "::1") else LOOPBACK
    flags = ["--host", host, "--port", str(parts.port)]
    if parts.scheme == "https":
        flags += ["--ssl-certfile", "CERTIFICATE.pem", "--ssl-keyfile", "PRIVATE_KEY.pem"]
    return flags


def command(url: str, source: ModelSource, run_folder: Path, precision: str, longest: int, rank: int) -> str:
    """Return the command that starts a server for sequences of `longest` tokens, and an adapter of that `rank`."""
    variables = [f"{name}={value}" for name, value in access.ON_ONE_MACHINE.items()]
    folder = source.folder()
    model = str(folder)
    if not any(folder.glob("*.safetensors")):  # vLLM will download it, and must do so from the same hub
        model = source.name
        if clients.is_from_modelscope(folder):
            variables.append("VLLM_USE_MODELSCOPE=true")
    words = ["vllm", "serve", model, *_address_flags(url)]
    if _is_on_another_machine(url):
        middleware = shlex.quote(str(run_folder / _MIDDLEWARE_FOLDER))
        variables += ['VLLM_API_KEY="${ENDPOINT_API_KEY:?}"', f'PYTHONPATH={middleware}"${{PYTHONPATH:+:$PYTHONPATH}}"']
        words += ["--middleware", access.MIDDLEWARE]
    words += ["--dtype", "float16" if precision == "fp16" else "bfloat16"]
    words += ["--max-model-len", str(longest), "--enable-lora", "--max-loras", "2"]
    words += ["--max-lora-rank", str(limits.lora_rank_for(rank))]
    words += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    return " ".join([*variables, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", shlex.join(words)])
