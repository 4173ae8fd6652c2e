"""Put commands and requests through vLLM's own code, up to its engine and back from it. No model runs.

Reads a JSON object from the file in the first argument, and writes one with the same keys to that in the second.
Each value has `argv`, the words after `vllm serve`, and `exchanges`: a request, and what the model would write.
It may have `rollouts`: the path, the body and a stand-in's reply, of each request of a run that learns from a reward.
"""

# ruff: noqa: E402

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform


class WithoutKernels(UnspecifiedPlatform):
    device_type = "cpu"


vllm.platforms.current_platform = WithoutKernels()

from vllm.config import LoRAConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai.api_server import init_render_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.lora.peft_helper import PEFTHelper
from vllm.parser import ParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser


async def serve(parser, argv, exchanges, rollouts=()):
    args = parser.parse_args(argv)
    validate_parsed_serve_args(args)
    args.model = args.model_tag
    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    state = SimpleNamespace()
    await init_render_app_state(VllmConfig(model_config=model), state, args)
    return {
        "dtype": str(model.dtype),
        "length": model.max_model_len,
        "adapters": {module.name: scale_of(module, args) for module in args.lora_modules or ()},
        "exchanges": [await exchange(state.openai_serving_render, args, *one) for one in exchanges],
        "logprobs_mode": model.logprobs_mode,
        "rollouts": [await rollout_request(state.openai_serving_render, args, *one) for one in rollouts],
    }


async def rollout_request(renderer, args, path, body, reply):
    kinds = {"load_lora_adapter": LoadLoRAAdapterRequest, "unload_lora_adapter": UnloadLoRAAdapterRequest}
    kind = kinds.get(path.removeprefix("/v1/"), CompletionRequest)
    assert body.keys() <= kind.model_fields.keys(), body  # it would pass over an unknown key
    request = kind(**body)
    if kind is not CompletionRequest:
        return None
    choice = CompletionResponse(**reply).choices[0]
    assert not choice.model_extra and not choice.logprobs.model_extra
    request.model = args.model  # only an engine knows the adapter
    (rendered,) = await renderer.render_completion_request(request)
    names = "n max_tokens temperature seed logprobs stop_token_ids top_p min_p repetition_penalty"
    return {"prompt": rendered.token_ids, **{name: getattr(rendered.sampling_params, name) for name in names.split()}}


def scale_of(module, args):
    adapter = PEFTHelper.from_local_dir(module.path, None)
    adapter.validate_legal(LoRAConfig(max_lora_rank=args.max_lora_rank))
    return adapter.vllm_lora_scaling_factor


async def exchange(renderer, args, body, written):
    request = ChatCompletionRequest(**body)
    rendered = await renderer.render_chat_request(request)
    assert hasattr(rendered, "token_ids"), rendered
    switches = (args.default_chat_template_kwargs or {}) | (request.chat_template_kwargs or {})
    parser = ParserManager.get_parser(args.tool_call_parser, args.reasoning_parser, args.enable_auto_tool_choice)
    parser = parser(renderer.renderer.tokenizer, request.tools, chat_template_kwargs=switches)
    reasoning, content, calls = parser.parse(written, request, args.enable_auto_tool_choice)
    names = ("temperature", "top_p", "top_k", "repetition_penalty")
    return {
        "prompt": rendered.token_ids,
        "sampling": {name: getattr(rendered.sampling_params, name) for name in names},
        "reasoning": (reasoning or "").strip(),
        "content": (content or "").strip(),
        "calls": [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls or ()],
    }


if __name__ == "__main__":
    cases, flags = json.loads(Path(sys.argv[1]).read_bytes()), make_arg_parser(FlexibleArgumentParser())
    Path(sys.argv[2]).write_text(json.dumps({name: asyncio.run(serve(flags, **one)) for name, one in cases.items()}))
