"""Connecting a run to the vLLM server of `--rollout_endpoint`."""

from pathlib import Path

from peft import LoraConfig

from ascend_recipes.answers.rollouts import vllm_start
from ascend_recipes.answers.rollouts.vllm import WITHOUT_A_SERVER, Server
from ascend_recipes.base.console import UserError, say
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.models import weight_names
from ascend_recipes.runs.serving import limits
from common.recipe import Inputs

_FOLDER = "rollout_adapters"  # in the run's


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
    is_text_only = not weight_names.is_beside_a_tower(inputs.source.folder())
    if is_text_only and limits.is_text_only_qwen3_5(type(inputs.weightless).__name__):
        raise UserError(f"Give --model the maker's whole Qwen3.5, with its vision tower. Or: {WITHOUT_A_SERVER}.")
    from ascend_recipes.answers.generation.client import Client  # only now, since it is slow to import

    client = Client(flags.rollout_endpoint, "--rollout_endpoint")
    folder = Path(flags.output_dir).resolve()
    vllm_start.require_a_key_beyond_this_machine(client.url, folder)
    command = vllm_start.command(client.url, inputs.source, folder, inputs.device.precision, inputs.longest, lora.r)
    vocabulary = inputs.weightless.get_input_embeddings().num_embeddings
    server = Server(client, command, folder / _FOLDER, stop_ids(inputs.tokenizer), vocabulary)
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
