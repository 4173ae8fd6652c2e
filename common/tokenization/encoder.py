"""Turning a clean record into the sequences that train it.

Each answer is trained once, after exactly the prompt that inference would send, and ends its turn.
"""

import functools
import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.encoded import ALL_MASKED, CUT_ANSWER, PROMPT_TOO_LONG, Encoded, Span
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.pictures import formats, in_messages
from ascend_recipes.data.pictures.tokens import with_pictures
from ascend_recipes.data.samples.vocabulary import stop_tokens
from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.records import Record, trained_turns
from common.tokenization.history import NeedsWholeHistory, PromptHistory
from common.tokenization.template import Template
from common.tokenization.tokens import Tokens

LOST_TURNS = "too long: the last turns are left out"
SPLIT_TEXT = "too long for one sample: split, with nothing lost"
TYPED_CONTROL = "control tokens in the text, which stay text"
GREETING = "the assistant speaks first, which is context and is not trained"
HIDDEN_TOOLS = "tool definitions, which this chat template never shows the model; describe them in the system prompt"
CALLS_AS_TEXT = "tool calls, which this chat template lacks; they are trained as <tool_call> JSON in the answer's text"


class Encoder:
    """Tokenises records into sequences of at most `max_length` tokens.

    Plain text is split into passages of `text_length`, if that is given. `closes_reasoning` is as in `Template`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        text_length: int | None = None,
        closes_reasoning: bool = True,
    ) -> None:
        self._tokenizer, self.max_length = tokenizer, max_length
        self._text_length, self._closes_reasoning = text_length or max_length, closes_reasoning
        self._tokens, self._picture_format = Tokens(tokenizer), formats.of(tokenizer)
        self._stops = stop_tokens(tokenizer)
        self._start = [i for i in tokenizer.encode("")[:1] if i == tokenizer.bos_token_id]  # if it adds one itself

    @functools.cached_property
    def template(self) -> Template:
        return Template(self._tokenizer, self._closes_reasoning)

    @functools.cached_property
    def end_of_answer(self) -> str:
        """The token that ends a trained answer: the template's end of turn, or a base model's end of text.

        A base model has never seen the end of turn, and LoRA can't teach it, since the head is frozen. It does know its
        own end of text, and every server already stops there. Full tuning makes the end of turn a stop token first.
        """
        return self.template.end_of_turn if self.template.end_of_turn in self._stops else self._stops[0]

    def notice_on_conversations(self) -> str:
        """Return how a base model's answers are ended, or "" for a chat model."""
        if self.end_of_answer == self.template.end_of_turn:
            return ""
        return (
            f"This is a base model, which does not stop on {self.template.end_of_turn}. Its answers are trained to end "
            f"with its own {self.end_of_answer}."
        )

    def encode(self, line: str, kind: RowKind = ANSWERS) -> Encoded:
        """Tokenise a clean record, given as a line of JSON. Raise `BadRow` if the template refuses it."""
        record, has_control = json.loads(line), self._tokens.has_control(line)
        record = self._with_parts(record)
        record = self._tokens.disarm(record) if has_control else record
        encoded = kind.encode(record, self)
        if has_control:
            encoded.notes.append(TYPED_CONTROL)
        return encoded

    def prompt(self, record: Record, thinking: bool = False) -> list[int]:
        """Return the ids that inference sends for a conversation that awaits an answer, or for a text to continue."""
        pictures, record = in_messages.pictures_in(record.get("messages", ())), self._with_parts(record)
        record = self._tokens.disarm(record)
        if "text" in record:
            return self._start + self._tokens.encode_once(record["text"])
        ids = self._tokens.encode(self.template.prompt(record["messages"], record.get("tools"), thinking))
        if not (picture_format := self._picture_format):
            return ids
        seen = [picture_format.picture(one, Path(one["folder"])) for one in pictures]
        return with_pictures(ids, picture_format.placeholder, seen)

    def _with_parts(self, record: Record) -> Record:
        """Return the record with its pictures as parts of their messages, as a chat template takes them."""
        if not (self._picture_format and "messages" in record):
            return record
        messages = in_messages.as_parts(record["messages"], lambda picture: {"type": "image", "size": picture["size"]})
        return record | {"messages": messages}

    def text(self, text: str) -> Encoded:
        """Return the samples that train a plain text, which is split if it is long."""
        # Qwen's chat models stop on two tokens: the end of a turn, then the end of a document.
        ids = self._start + self._tokens.encode_once(text + self._stops[-1])
        # Pieces overlap by one token, because a piece's first token is only read, never predicted.
        pieces = [ids[start : start + self._text_length] for start in range(0, len(ids) - 1, self._text_length - 1)]
        samples = [[Span(piece, [(1, len(piece))])] for piece in pieces]
        return Encoded(samples, min(len(ids), self._text_length), [SPLIT_TEXT] if len(pieces) > 1 else [])

    def conversation(self, record: Record, opens_reasoning: bool = False) -> Encoded:
        """Return the one sample that trains a conversation's answers.

        With `opens_reasoning`, the first trained answer gets the prompt of one that reasons.
        """
        try:
            return self._turns(
                record, PromptHistory(self.template, self._tokens, record, use_window=True), opens_reasoning
            )
        except NeedsWholeHistory:
            return self._turns(
                record, PromptHistory(self.template, self._tokens, record, use_window=False), opens_reasoning
            )

    def _turns(self, record: Record, prompts: PromptHistory, opens_reasoning: bool) -> Encoded:
        messages = record["messages"]
        answers = trained_turns(messages)
        opening = messages[: answers[0]] if answers else messages
        greets = any(m["role"] == "assistant" and m.get("weight") != 0 for m in opening)
        encoded = Encoded(notes=self._notes(record))
        if greets:
            encoded.notes.append(GREETING)
        spans: list[Span] = []
        overflowed = False
        for i in answers:
            thinking = bool(split_reasoning(messages[i])[0]) or (opens_reasoning and i == answers[0])
            is_last = i == answers[-1]
            if overflowed and not is_last and not thinking:
                continue  # only the length is still wanted, and a later turn is longer
            unchanged = prompts.advance(i, thinking, is_last)
            # The two are encoded separately, since at inference no token can reach from the prompt into the answer.
            prompt = prompts.ids
            answer = self._tokens.encode(self.template.answer(messages[i], prompts.ending) + self.end_of_answer)
            length = len(prompt) + len(answer)
            encoded.whole_length = max(encoded.whole_length, length)
            if not overflowed and length > self.max_length:
                overflowed = True
                if spans:
                    encoded.notes.append(LOST_TURNS)
                elif len(prompt) < self.max_length:
                    spans.append(Span((prompt + answer)[: self.max_length], [(len(prompt), self.max_length)]))
                    encoded.notes.append(CUT_ANSWER)
            elif not overflowed:
                # A turn continues the last sequence only if the template left everything before it as it was.
                if spans and prompt[unchanged : len(spans[-1].ids)] == spans[-1].ids[unchanged:]:
                    spans[-1].ids += prompt[len(spans[-1].ids) :] + answer
                    spans[-1].trained.append((len(prompt), length))
                else:
                    spans.append(Span(prompt + answer, [(len(prompt), length)]))
        if not spans:
            return Encoded([], encoded.whole_length, [], PROMPT_TOO_LONG if overflowed else ALL_MASKED)
        encoded.samples = [spans]
        return encoded

    def _notes(self, record: Record) -> list[str]:
        notes = []
        if "tools" in record and not self.template.shows_tools:
            notes.append(HIDDEN_TOOLS)
        if not self.template.writes_calls and any("tool_calls" in message for message in record["messages"]):
            notes.append(CALLS_AS_TEXT)
        return notes


class Tokenization:
    """A tokenizer with the code of this package: the `ChatFormat` that the library takes."""

    source_folder = Path(__file__).parent

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def template(self, closes_reasoning: bool) -> Template:
        return Template(self.tokenizer, closes_reasoning)

    def encoder(self, max_length: int, text_length: int, closes_reasoning: bool) -> Encoder:
        return Encoder(self.tokenizer, max_length, text_length, closes_reasoning)
