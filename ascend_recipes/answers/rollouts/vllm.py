"""Drawing rollouts from a vLLM or vllm-ascend server, which loads the adapter anew for each step.

Token ids go both ways, since text that is tokenised again may give other ids than were sampled.
"""

import contextlib
import functools
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascend_recipes.answers.generation import chat_api
from ascend_recipes.answers.generation.decoding import Completion
from ascend_recipes.answers.generation.server_errors import NotFound
from ascend_recipes.answers.rollouts.sampling import Draw, RolloutOptions
from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.devices import collectives

if TYPE_CHECKING:
    from ascend_recipes.answers.generation.client import Client

_REQUESTS_AT_ONCE = 64
_SECONDS_TO_LOAD = 600  # it must end before the waiting ranks' collective times out
_TRIES_FOR_KNOWN_TOKENS = 3
_PROBING_TEMPERATURES = (0.1, 2.0)
_MORE_THAN_ROUNDING = 0.1  # nats
WITHOUT_A_SERVER = "Leave out --rollout_endpoint, to sample in this process"
# Sent with each request, so that no default of the model's changes the distribution that is trained on.
_NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class Server:
    """A `Sampler` that asks a server. The adapter gets there by way of `folder`."""

    def __init__(self, client: "Client", command: str, folder: Path, stops: list[int], vocabulary: int) -> None:
        self._client, self._folder, self._stops, self._adapter = client, folder, stops, ""
        self._vocabulary = vocabulary
        self.how_to_start = f"To start the server, on a card that the run does not use:\n  {command}"

    def require_room(self, longest: int) -> None:
        """Refuse a server that does not answer, or that takes fewer tokens than a prompt and its answer may have."""
        most = max((entry.get("max_model_len") or 0 for entry in self._models()), default=0)
        if 0 < most < longest:
            raise UserError(f"The server takes {most:,} tokens, and this run needs {longest:,}. {self.how_to_start}")

    def require_logprobs_after_the_temperature(self) -> None:
        """Refuse a server whose log-probabilities ignore the temperature, as those of vllm-ascend 0.23 do.

        Training weights each token by our probability over the server's, so both must be those that were sampled from.
        """
        cold, hot = (self._logprob_of_the_likeliest_token(temperature) for temperature in _PROBING_TEMPERATURES)
        if cold - hot < _MORE_THAN_ROUNDING:
            raise UserError(
                "The server gives log-probabilities from before the temperature, so training would weight its tokens "
                f"wrongly. Use --temperature 1. Or: {WITHOUT_A_SERVER}. On vLLM itself, --logprobs-mode "
                f"processed_logprobs mends this; vllm-ascend 0.23 ignores that flag. {self.how_to_start}"
            )

    def _logprob_of_the_likeliest_token(self, temperature: float) -> float:
        """Ask the base model for one token, after a prompt that says too little for it to be sure."""
        base = next((entry["id"] for entry in self._models() if not chat_api.is_an_adapter(entry)), None)
        body = {"model": base, "prompt": [0], "max_tokens": 1, "temperature": temperature, "logprobs": 1, **_NEUTRAL}
        with self._explaining("completions"):
            reply = self._client.call("completions", body | {"return_tokens_as_token_ids": True})
        try:
            return max(map(float, reply["choices"][0]["logprobs"]["top_logprobs"][0].values()))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise UserError(f"The server gives no log-probabilities. It must be a vLLM. {self.how_to_start}") from None

    def _models(self) -> list[dict[str, Any]]:
        with self._explaining("models"):
            return chat_api.served_models(self._client.call("models", seconds=15))

    @contextlib.contextmanager
    def using(self, model: Any, step: int) -> Iterator[None]:
        is_first = not Ranks.current().rank
        name, problem = collectives.gather(self._load(model, step) if is_first else ("", ""))[0]
        try:
            if problem:
                raise UserError(problem)
            self._adapter = name
            yield
            if is_first:
                with contextlib.suppress(UserError):  # a server that has died shows in the next step, on all ranks
                    self._client.send("unload_lora_adapter", {"lora_name": name}, 60)
        finally:
            if is_first:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, model: Any, step: int) -> tuple[str, str]:
        """Have the server load the adapter. Return its name there, and what went wrong, if anything did."""
        name = f"step-{step}-{secrets.token_hex(4)}"  # under an earlier name, vLLM would use that one's cached keys
        try:
            model.save_pretrained(self._folder / name, save_embedding_layers=False)
            body = {"lora_name": name, "lora_path": str(self._folder / name)}
            with self._explaining("load_lora_adapter"):
                self._client.send("load_lora_adapter", body, _SECONDS_TO_LOAD)
        except OSError as error:
            return name, f"The adapter can't be written for the server, in {self._folder}: {first_line(error)}."
        except UserError as error:
            return name, str(error)
        return name, ""

    def sample(self, draws: list[Draw], options: RolloutOptions) -> list[list[Completion]]:
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            return list(pool.map(functools.partial(self._ask_for_known_tokens, options=options), draws))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask_for_known_tokens(self, draw: Draw, options: RolloutOptions) -> list[Completion]:
        """Return a prompt's answers. Ask again if an id is no token's, as after a race in vllm-ascend's sampler."""
        for _ in range(_TRIES_FOR_KNOWN_TOKENS):
            completions = self._ask(draw, options)
            if all(0 <= token < self._vocabulary for one in completions for token in one.sampled_ids):
                return completions
        raise UserError(
            f"The server's answers to the row {draw.prompt.place} have token ids beyond the model's "
            f"{self._vocabulary:,}. Check that it serves this run's --model, or upgrade it. {self.how_to_start}"
        )

    def _ask(self, draw: Draw, options: RolloutOptions) -> list[Completion]:
        body = {
            "model": self._adapter,
            "prompt": draw.prompt.ids,
            "n": options.num_generations,
            "max_tokens": options.max_new_tokens,
            "temperature": options.temperature,
            "seed": draw.seed,
            "stop_token_ids": self._stops,
            "logprobs": 0,
            "return_token_ids": True,
            **_NEUTRAL,
        }
        with self._explaining("completions"):
            reply = self._client.call("completions", body)
        try:
            completions = [self._completion(choice) for choice in reply["choices"]]
            if len(completions) != options.num_generations:
                raise ValueError(f"{len(completions)} answers came, and {options.num_generations} were asked for")
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"The server's reply to the row {draw.prompt.place} can't be trained on ({first_line(error)}). It must "
                f"be a vLLM that returns token ids. {self.how_to_start}"
            ) from None
        return completions

    def _completion(self, choice: dict[str, Any]) -> Completion:
        if choice["finish_reason"] not in ("stop", "length"):
            raise ValueError(f"an answer ended with {choice['finish_reason']}")
        ids, logprobs = list(choice["token_ids"]), [float(one) for one in choice["logprobs"]["token_logprobs"]]
        if not ids or len(ids) != len(logprobs):
            raise ValueError(f"an answer has {len(ids)} tokens and {len(logprobs)} log-probabilities")
        if choice["finish_reason"] == "length":
            return Completion(ids, logprobs)
        return Completion(ids[:-1], logprobs, stopped=True, stop_id=ids[-1])

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        """Add to the failure of a call to `path` how the server should be started."""
        try:
            yield
        except NotFound as error:
            causes = "It may have been started anew, or the address is not a vLLM's"
            if path == "load_lora_adapter":
                causes = f"Either it was started without the variable below, or it can't read {self._folder}"
            raise UserError(f"{first_line(error)}\n{causes}. {self.how_to_start}") from None
        except UserError as error:
            raise UserError(f"{error}\n{self.how_to_start}") from None
