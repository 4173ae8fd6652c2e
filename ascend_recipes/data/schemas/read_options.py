"""What decides how files are read and tokenised."""

from dataclasses import dataclass
from typing import Any

# What rows are read for. The objective chooses: one file may serve for both.
ANSWERS, PREFERENCES, PROMPTS = "answers", "preferences", "prompts"


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading and tokenising data. Each field holds the flag of the same name."""

    columns: dict[str, str] | None = None
    encoding: str | None = None
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    max_bad_fraction: float = 0.05
    hub: str | None = None
    # Only tokenising needs these.
    max_length: int = 2048
    model: str = ""
    reads: str = ANSWERS
    # These are no flags.
    longest_allowed: int | None = None  # with it, `max_length` grows to hold the longest row, but only up to this
    # Whether an answer with no reasoning is asked for with thinking off. None is yes, except for prompts.
    closes_reasoning: bool | None = None
    # So that such a run resumes: rewards see the ignored columns, and a column such as `label` is no expected answer.
    prompts_as_in_version_1: bool = False
