"""What a kind of row gets from the chat template, and what it makes of a record."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from ascend_recipes.data.schemas.records import Record

CUT_ANSWER = "too long: the answer is cut, and gets no end token"
PROMPT_TOO_LONG = "the prompt fills --max_length, which leaves no token to train"
ANSWER_TOO_LONG = "an answer does not fit --max_length, and cutting it would bias the comparison"
ALL_MASKED = "no answer is marked for training"


@dataclass
class Span:
    """Token ids, and the `(start, end)` ranges of them that are trained."""

    ids: list[int]
    trained: list[tuple[int, int]]
    stored: dict[str, Any] = field(default_factory=dict)  # a value for each of its kind's `stored_fields`


@dataclass
class Encoded:
    """The samples that one record gives, with notes on what was changed, or the reason why it gives none."""

    samples: list[list[Span]] = field(default_factory=list)
    whole_length: int = 0  # the `max_length` that this row needs in order to lose nothing
    notes: list[str] = field(default_factory=list)
    empty_because: str = ""


class RecordEncoder(Protocol):
    """Tokenises with one model's chat template. `common.tokenization` has the one that runs use."""

    max_length: int

    def conversation(self, record: Record, opens_reasoning: bool = False) -> Encoded:
        """Return the one sample that trains a conversation's answers."""

    def text(self, text: str) -> Encoded:
        """Return the samples that train a plain text."""
