"""What an encoder makes of a record: token ids, with the ranges of them that are trained."""

from dataclasses import dataclass, field

CUT_ANSWER = "too long: the answer is cut, and gets no end token"
PROMPT_TOO_LONG = "the prompt fills --max_length, which leaves no token to train"
ANSWER_TOO_LONG = "an answer does not fit --max_length, and cutting it would bias the comparison"
ALL_MASKED = "no answer is marked for training"


@dataclass
class Span:
    """Token ids, and the `(start, end)` ranges of them that are trained."""

    ids: list[int]
    trained: list[tuple[int, int]]
    is_preferred: bool = True


@dataclass
class Encoded:
    """The samples that one record gives, with notes on what was changed, or the reason why it gives none."""

    samples: list[list[Span]] = field(default_factory=list)
    whole_length: int = 0  # the `max_length` that this row needs in order to lose nothing
    notes: list[str] = field(default_factory=list)
    empty_because: str = ""
