"""Turning a clean record into the sequences that train it.

Each answer is trained once, after exactly the prompt that inference would send, and ends its turn.
"""

import functools
import json
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.samples.encoded import ALL_MASKED, ANSWER_TOO_LONG, CUT_ANSWER, PROMPT_TOO_LONG, Encoded, Span
from ascend_recipes.data.samples.vocabulary import stop_tokens
from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.preference_rows import SAME_ANSWERS, conversations
from ascend_recipes.data.schemas.prompt_rows import COLUMNS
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
        self._tokenizer, self._max_length = tokenizer, max_length
        self._text_length, self._closes_reasoning = text_length or max_length, closes_reasoning
        self._tokens = Tokens(tokenizer)
        self._stops = stop_tokens(tokenizer)
        self._start = [i for i in tokenizer.encode("")[:1] if i == tokenizer.bos_token_id]  # if it adds one itself

    @functools.cached_property
    def template(self) -> Template:
        return Template(self._tokenizer, self._closes_reasoning)

    @functools.cached_property
    def end_of_answer(self) -> str:
        """The token that ends a trained answer: the template's end of turn, or a base model's end of text.

        A base model has never seen the end of turn, and LoRA can't teach it, since the head is frozen. It does know its
        own end of text, and every server already stops there.
        """
        return self.template.end_of_turn if self.template.end_of_turn in self._stops else self._stops[0]

    def encode(self, line: str) -> Encoded:
        """Tokenise a clean record, given as a line of JSON. Raise `BadRow` if the template refuses it."""
        record, has_control = json.loads(line), self._tokens.has_control(line)
        record = self._tokens.disarm(record) if has_control else record
        if "text" in record:
            encoded = self._text(record["text"])
        elif record.keys() & {"chosen", "label"}:
            encoded = self._preference(record)
        elif COLUMNS in record:
            encoded = self._prompt_for_a_reward(record)
        else:
            encoded = self._conversation(record)
        if has_control:
            encoded.notes.append(TYPED_CONTROL)
        return encoded

    def prompt(self, record: Record, thinking: bool = False) -> list[int]:
        """Return the ids that inference sends for a conversation that awaits an answer, or for a text to continue."""
        record = self._tokens.disarm(record)
        if "text" in record:
            return self._start + self._tokens.encode_once(record["text"])
        return self._tokens.encode(self.template.prompt(record["messages"], record.get("tools"), thinking))

    def _text(self, text: str) -> Encoded:
        # Qwen's chat models stop on two tokens: the end of a turn, then the end of a document.
        ids = self._start + self._tokens.encode_once(text + self._stops[-1])
        # Pieces overlap by one token, because a piece's first token is only read, never predicted.
        pieces = [ids[start : start + self._text_length] for start in range(0, len(ids) - 1, self._text_length - 1)]
        samples = [[Span(piece, [(1, len(piece))])] for piece in pieces]
        return Encoded(samples, min(len(ids), self._text_length), [SPLIT_TEXT] if len(pieces) > 1 else [])

    def _preference(self, record: Record) -> Encoded:
        """Encode a pair or a rated answer as one sample, or as none if any of it would be cut."""
        sides = conversations(record)
        # A template may write the prompt by whether the answer reasons, and a pair needs one prompt for both.
        first_answers = [side["messages"][i] for side in sides.values() for i in trained_turns(side["messages"])[:1]]
        opens_reasoning = any(split_reasoning(answer)[0] for answer in first_answers)
        encoded = {is_preferred: self._conversation(side, opens_reasoning) for is_preferred, side in sides.items()}
        whole_length = max(one.whole_length for one in encoded.values())
        if whole_length > self._max_length:
            return Encoded([], whole_length, [], ANSWER_TOO_LONG)
        if not all(one.samples for one in encoded.values()):
            return Encoded([], whole_length, [], ALL_MASKED)
        if len(encoded) == 2 and encoded[True].samples == encoded[False].samples:
            raise BadRow(SAME_ANSWERS)  # once the template has trimmed them
        sample = [replace(span, is_preferred=side) for side, one in encoded.items() for span in one.samples[0]]
        return Encoded([sample], whole_length, list(dict.fromkeys(n for one in encoded.values() for n in one.notes)))

    def _prompt_for_a_reward(self, record: Record) -> Encoded:
        """Encode a prompt with its expected answer, or with an empty one. The first target shows where it ends."""
        if record["messages"][-1]["role"] != "assistant":
            record = record | {"messages": [*record["messages"], {"role": "assistant", "content": ""}]}
        encoded = self._conversation(record)
        if CUT_ANSWER in encoded.notes:  # which loses nothing, since a reward reads the answer's text
            encoded.notes.remove(CUT_ANSWER)
            encoded.whole_length = self._max_length
        return encoded

    def _conversation(self, record: Record, opens_reasoning: bool = False) -> Encoded:
        """With `opens_reasoning`, the first trained answer gets the prompt of one that reasons."""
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
            if not overflowed and length > self._max_length:
                overflowed = True
                if spans:
                    encoded.notes.append(LOST_TURNS)
                elif len(prompt) < self._max_length:
                    spans.append(Span((prompt + answer)[: self._max_length], [(len(prompt), self._max_length)]))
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
