"""What decides how files are read and tokenised."""

from dataclasses import dataclass
from typing import Any

from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.row_kind import RowKind

DATA_VERSION = 2  # of how rows are split and masked, which a checkpoint records. One that names none has version 1


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading and tokenising data. Each field holds the flag of the same name."""

    columns: dict[str, str] | None = None
    encoding: str | None = None
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    max_bad_fraction: float = 0.05
    image_dir: list[str] | None = None
    hub: str | None = None
    kind: RowKind = ANSWERS  # which a recipe chooses, and a tool by a flag
    # Only tokenising needs these.
    max_length: int = 2048
    model: str = ""
    # These are no flags.
    longest_allowed: int | None = None  # with it, `max_length` grows to hold the longest row, but only up to this
    # Whether an answer with no reasoning is asked for with thinking off. None is yes, unless the model answers.
    closes_reasoning: bool | None = None
    picture_question: str | None = ""  # for a row with pictures that asks nothing. With None, such a row is refused
    data_version: int = DATA_VERSION  # a resumed run keeps the one that it began with
