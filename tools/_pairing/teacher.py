"""The teacher: a server, or a model in this process. Either way, the user's text is no control token to it."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ascend_recipes.answers.generation.address import address_of
from ascend_recipes.answers.generation.answers import Answer, Request, Tools
from ascend_recipes.answers.generation.endpoint import Endpoint
from ascend_recipes.data.schemas.records import Message

# A server reads these in a message as its own tokens. We don't have its tokenizer, so they are known by their form.
_START_OF_A_TOKEN = re.compile(
    r"<(?=[|｜][^<>\s]*>|/?(?:think|tool_call|tool_response|s|start_of_turn|end_of_turn)>)|\[(?=/?INST\])"
)


@dataclass(frozen=True)
class Ask:
    messages: list[Message]
    tools: Tools = None
    reasons: bool = False
    schema: dict[str, Any] | None = None  # of the JSON that the reply should be
    number: int = 0  # which comes back with the reply


def where(options: Namespace) -> str:
    """Return where the requests will go, in words. Nothing is contacted."""
    if options.endpoint:
        return urlsplit(address_of(options.endpoint)).netloc
    return f"{options.model}, on this machine"


class ServedTeacher:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.name = endpoint, endpoint.model

    def identity(self) -> dict[str, Any]:
        """Return what the replies depend on, beside what is asked."""
        return self._endpoint.identity()

    def answer(self, asks: Iterable[Ask], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        requests = (
            Request(ask.number, [], list(map(_with_tokens_as_text, ask.messages)), ask.tools, ask.reasons, ask.schema)
            for ask in asks
        )
        return self._endpoint.answer(requests, max_new_tokens)


def _with_tokens_as_text(message: Message) -> Message:
    return message | {"content": _START_OF_A_TOKEN.sub(r"\g<0> ", message["content"])}


class Local:
    """A teacher that runs in this process. It imports torch only once it is made, so a served teacher needs none."""

    def __init__(self, options: Namespace) -> None:
        from ascend_recipes.base.fetching import model_files
        from ascend_recipes.runs.results import finished_run, opening
        from common.tokenization.encoder import Encoder

        self._options, self.name = options, options.model
        if (Path(options.model).expanduser() / "summary.json").is_file():
            self._run = opening.open_result(options.model, options, moved_base=False)
        else:
            folder = Path(model_files.fetch(options.model, True, options.hub))
            self._run = finished_run.FinishedRun(folder, folder, {"settings": {}}, str(folder), False, options.hub)
        tokenizer = self._run.tokenizer()
        self._encoder = Encoder(tokenizer, sys.maxsize)
        # Where the template opens the reasoning and has no switch, we close it for the teacher.
        prompt = self._encoder.template.prompt([{"role": "user", "content": "?"}], None, thinking=False)
        start = self._encoder.template.answer({"role": "assistant", "content": "!"}, prompt).partition("!")[0]
        self._without_reasoning = tokenizer.encode(start, add_special_tokens=False) if "</think>" in start else []

    def identity(self) -> dict[str, Any]:
        """Return what the replies depend on, beside what is asked."""
        from ascend_recipes.base.fetching import model_files

        weights = model_files.sample_of_weights(self._run.weights, "*model*.safetensors")
        return {
            "model": self.name,
            "weights": weights,
            "quantize": self._options.quantize,
            "dtype": self._options.dtype,
        }

    def answer(self, asks: Iterable[Ask], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        from ascend_recipes.answers.generation.local import Batching
        from ascend_recipes.models import cards

        positions, too_long = cards.positions_of(self._run), list[int]()

        def requests() -> Iterator[Request]:
            for ask in asks:
                ids = self._ids(ask)
                if len(ids) < positions:
                    yield Request(ask.number, ids, ask.messages, ask.tools)
                else:
                    too_long.append(ask.number)

        batching = Batching(self._options.batch_size, tokens=65_536)
        yield from cards.answerer(self._run, self._options, batching).answer(requests(), max_new_tokens)
        yield from ((number, Answer.none("the prompt is longer than the teacher reads")) for number in too_long)

    def _ids(self, ask: Ask) -> list[int]:
        ids = self._encoder.prompt({"messages": ask.messages, "tools": ask.tools}, ask.reasons)
        return ids if ask.reasons else ids + self._without_reasoning
