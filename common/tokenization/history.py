"""The prompts of one conversation, each made from the one before it.

A template renders a whole history, so rendering it for every answer takes time that grows with the square of the turns.
But a new turn changes only the end of the prompt. In a long conversation, that change is therefore found on a window of
recent messages, and applied to the whole prompt. The result is checked against a rendering of the whole history.
"""

import functools
from bisect import bisect_left

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.records import Message, Record
from common.tokenization.template import Template
from common.tokenization.tokens import Tokens

_SHORT_HISTORY = 32  # messages; up to here, a window would save nothing
_SPARE_MESSAGES = 12  # how far a window grows before it is cut back, which costs a rendering


class NeedsWholeHistory(Exception):
    """The template looks further back than a window does, so the prompts made so far can't be used."""


class PromptHistory:
    """Holds the ids of the prompt for one answer after another. With `use_window` off, each is rendered whole."""

    def __init__(self, template: Template, tokens: Tokens, record: Record, use_window: bool) -> None:
        self.ids: list[int] = []
        self.ending = ""  # a text that ends as the prompt does
        self._template, self._tokens, self._use_window = template, tokens, use_window
        self._messages, self._tools = record["messages"], record.get("tools")
        self._turn, self._thinking = 0, False  # the answer that the prompt is for
        self._segments: list[str] = []  # the prompt's text, cut at control tokens
        self._offsets = [0]  # where each segment starts in `ids`, and where the last one ends
        self._is_checked = True  # whether the prompt is known to be the template's own
        self._window: list[int] = []  # indices of messages
        self._window_segments: list[str] = []

    def advance(self, turn: int, thinking: bool, is_last: bool) -> int:
        """Make `ids` the prompt for the answer at index `turn`, and return how many of its first ids are unchanged.

        The earlier prompts are certain only once the last has been made: that may raise `NeedsWholeHistory`.
        """
        if is_last and not self._turn:  # most rows have one answer, and need no account of their segments
            self.ending = self._template.prompt(self._messages[:turn], self._tools, thinking)
            self.ids = self._tokens.encode(self.ending)
            return 0
        change = None
        if self._use_window and self._turn > _SHORT_HISTORY and not is_last:
            change = self._change_in_window(turn, thinking)
            self._use_window = change is not None
        kept, added = change or self._change_in_whole(turn, thinking)
        self._turn, self._thinking = turn, thinking
        del self.ids[self._offsets[kept] :], self._offsets[kept + 1 :], self._segments[kept:]
        self._segments += added
        for segment in added:
            self.ids += self._tokens.encode_segment(segment)
            self._offsets.append(len(self.ids))
        return self._offsets[kept]

    def _change_in_whole(self, turn: int, thinking: bool) -> tuple[int, list[str]]:
        """Return how many segments of the prompt stay, and those that follow them."""
        if not self._is_checked and self._render(self._messages[: self._turn], self._thinking) != self._segments:
            raise NeedsWholeHistory
        self._is_checked = True
        segments = self._render(self._messages[:turn], thinking)
        kept = _shared_length(self._segments, segments)
        return kept, segments[kept:]

    def _change_in_window(self, turn: int, thinking: bool) -> tuple[int, list[str]] | None:
        """Return the change as `_change_in_whole` does, or None if the window's change does not fit the prompt."""
        needed = sorted({*self._needed_messages(turn), *(i for i in self._first_call if i < self._turn)})
        try:
            if len(self._window) > len(needed) + _SPARE_MESSAGES or not set(needed).issubset(self._window):
                self._window = needed
                self._window_segments = self._render([self._messages[i] for i in needed], self._thinking)
            self._window += range(self._turn, turn)
            before = self._window_segments
            self._window_segments = self._render([self._messages[i] for i in self._window], thinking)
        except BadRow:
            return None
        shared = _shared_length(before, self._window_segments)
        # As with a patch, what is replaced and the segment before it must be found in the prompt.
        if not shared or self._segments[shared - 1 - len(before) :] != before[shared - 1 :]:
            return None
        self._is_checked = False
        return len(self._segments) - len(before) + shared, self._window_segments[shared:]

    def _needed_messages(self, turn: int) -> list[int]:
        """Return the indices of the earlier messages that a template may read or rewrite as it goes on to `turn`."""
        asked = bisect_left(self._questions, self._turn)
        if not asked:
            return list(range(self._turn))
        opening, question = range(self._questions[0]), self._questions[asked - 1]
        if bisect_left(self._questions, turn) > asked:  # a new question may drop all reasoning since the last one
            return [*opening, *range(self._questions[max(0, asked - 2)], self._turn)]
        answers_since = (i for i in range(self._turn - 1, question, -1) if self._messages[i]["role"] == "assistant")
        return [*opening, question, *range(next(answers_since, question + 1), self._turn)]

    @functools.cached_property
    def _questions(self) -> list[int]:
        return [i for i, message in enumerate(self._messages) if _is_question(message)]

    @functools.cached_property
    def _first_call(self) -> list[int]:
        """The indices of the first tool call and its result, which DeepSeek's templates write unlike later ones."""
        results = [i for i, message in enumerate(self._messages) if i and message["role"] == "tool"]
        return [results[0] - 1, results[0]] if results else []

    def _render(self, history: list[Message], thinking: bool) -> list[str]:
        self.ending = self._template.prompt(history, self._tools, thinking)
        return self._tokens.segments(self.ending)


def _is_question(message: Message) -> bool:
    """Whether the user asks something. Qwen's templates take a user's <tool_response> for a tool's message."""
    text = str(message["content"]).strip()  # with pictures, it is a list
    return message["role"] == "user" and not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))


def _shared_length(first: list[str], second: list[str]) -> int:
    """Return the number of items that two lists start with alike."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
