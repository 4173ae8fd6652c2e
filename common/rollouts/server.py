"""Connecting a run to the vLLM server of `--rollout_endpoint`, and the command that starts one for it."""

import shlex
from pathlib import Path
from urllib.parse import urlsplit

from peft import LoraConfig

from ascend_recipes.answers.generation.address import api_key, is_this_machine
from ascend_recipes.answers.rollouts.vllm import WITHOUT_A_SERVER, Server
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.host import LOOPBACK
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.runs.serving import access, limits
from common.recipe import Inputs

_FOLDER = "rollout_adapters"  # in the run's
_MIDDLEWARE_FOLDER = "rollout_server"  # likewise


def connect(inputs: Inputs, lora: LoraConfig) -> Server | None:
    """Return the server of `--rollout_endpoint`, if that is given. Refuse a run that it could not serve."""
    flags = inputs.settings
    if not flags.rollout_endpoint:
        return None
    if obstacle := limits.obstacle_to_serving_unmerged(lora.to_dict()):
        raise UserError(f"vLLM can't load an adapter with {obstacle}. {WITHOUT_A_SERVER}.")
    if obstacle := limits.obstacle_on_device(inputs.device.name, lora.r):
        raise UserError(f"{obstacle}. {WITHOUT_A_SERVER}.")
    if flags.yarn_factor:
        raise UserError(f"--yarn_factor does not work with a server. {WITHOUT_A_SERVER}.")
    if limits.is_text_only_qwen3_5(type(inputs.weightless).__name__):
        raise UserError(f"vLLM would not find this adapter's layers in a Qwen3.5 model. {WITHOUT_A_SERVER}.")
    from ascend_recipes.answers.generation.client import Client  # only now, since it is slow to import

    client = Client(flags.rollout_endpoint, "--rollout_endpoint")
    if _is_on_another_machine(client.url):
        _require_a_key(client.url)
        _write_middleware(inputs)
    command = start_command(client.url, inputs, lora.r)
    vocabulary = inputs.weightless.get_input_embeddings().num_embeddings
    server = Server(client, command, Path(flags.output_dir).resolve() / _FOLDER, stop_ids(inputs.tokenizer), vocabulary)
    if not flags.plan:
        server.require_room(inputs.longest)
        if flags.temperature != 1:
            server.require_logprobs_after_the_temperature()
    say(f"Rollouts come from {client.url}, which must see {flags.output_dir}. {server.how_to_start}")
    if flags.quantize != "none":
        say(
            f"The server holds the base in 16 bits, and this run as {flags.quantize}. Training corrects for that, but "
            "the held-out reward is the server's, and the log-probabilities will differ."
        )
    return server


def _is_on_another_machine(url: str) -> bool:
    return not is_this_machine(urlsplit(url).hostname or "")


def _require_a_key(url: str) -> None:
    if not api_key():
        raise UserError(
            f"{url} is on another machine, and without a key anyone could use that server and load files into it. "
            "Make up a long key, and export it as ENDPOINT_API_KEY on both machines. If the server has no certificate, "
            "begin its address with http://."
        )


def _middleware_folder(inputs: Inputs) -> Path:
    return Path(inputs.settings.output_dir).resolve() / _MIDDLEWARE_FOLDER


def _write_middleware(inputs: Inputs) -> None:
    """Put the check of the key into the run's folder, which the server sees."""
    folder = _middleware_folder(inputs)
    try:
        access.write_middleware(folder)
    except OSError as error:
        raise UserError(f"{folder} can't be written: {error.strerror}. Choose another --output_dir.") from None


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


def start_command(url: str, inputs: Inputs, rank: int) -> str:
    """Return the command that starts a server for this run."""
    variables = [f"{name}={value}" for name, value in access.ON_ONE_MACHINE.items()]
    folder = inputs.source.folder()
    model = str(folder)
    if not any(folder.glob("*.safetensors")):  # vLLM will download it, and must do so from the same hub
        model = inputs.source.name
        if clients.is_from_modelscope(folder):
            variables.append("VLLM_USE_MODELSCOPE=true")
    words = ["vllm", "serve", model, *_address_flags(url)]
    if _is_on_another_machine(url):
        middleware = shlex.quote(str(_middleware_folder(inputs)))
        variables += ['VLLM_API_KEY="${ENDPOINT_API_KEY:?}"', f'PYTHONPATH={middleware}"${{PYTHONPATH:+:$PYTHONPATH}}"']
        words += ["--middleware", access.MIDDLEWARE]
    words += ["--dtype", "float16" if inputs.device.precision == "fp16" else "bfloat16"]
    words += ["--max-model-len", str(inputs.longest), "--enable-lora", "--max-loras", "2"]
    words += ["--max-lora-rank", str(limits.lora_rank_for(rank))]
    words += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    return " ".join([*variables, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", shlex.join(words)])
