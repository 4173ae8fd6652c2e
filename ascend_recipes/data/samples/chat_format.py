"""What the library needs of a model's tokenizer and chat template. `common.tokenization` provides it."""

from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from ascend_recipes.data.kinds.encoded import Encoded
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.schemas.records import Message


class ChatTemplate(Protocol):
    """Renders prompts and answers as they were trained."""

    needs_parts: bool  # a message's content must be a list of parts
    call_style: str  # how it takes a tool call: "as given", "with JSON arguments" or "in the text"
    writes_calls: bool

    def prompt(self, history: list[Message], tools: list[dict[str, Any]] | None, thinking: bool) -> str:
        """Return the text that inference sends for this history."""

    def answer(self, message: Message, prompt: str) -> str:
        """Return what the model should write after `prompt`."""

    def thinking_switch(self, thinking: bool) -> bool | None:
        """Return the `enable_thinking` that gets this prompt from a server, or None if none need be sent."""


class LineEncoder(Protocol):
    """Tokenises records that are stored as lines of JSON."""

    def encode(self, line: str, kind: RowKind) -> Encoded:
        """Return the samples of one record."""

    def notice_on_conversations(self) -> str:
        """Return what a user who trains this model on conversations should know, if anything."""


class ChatFormat(Protocol):
    """A tokenizer, with the code that applies its chat template."""

    tokenizer: PreTrainedTokenizerBase
    source_folder: Path  # of that code, on which cached tokens depend

    def template(self, closes_reasoning: bool) -> ChatTemplate:
        """Return its chat template. Raise `UserError` if it has none that can be used."""

    def encoder(self, max_length: int, text_length: int, closes_reasoning: bool) -> LineEncoder:
        """Return an encoder for sequences of up to `max_length`, which splits plain text at `text_length`."""
