"""The system prompt, tools and reasoning that a run was trained with, which a server must repeat."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ChatSettings:
    system: str | None = None  # as the flags gave them, or else those that all rows share
    tools: list[dict[str, Any]] | None = None
    has_tools: bool = False  # in any row
    has_reasoning: bool = False  # in any answer
    mostly_reasons: bool = False  # which decides how a new question is asked
    max_length: int = 2048
    answers_with_a_label: bool = False  # which a server should then not draw at random
    closes_reasoning: bool = True  # as `Template` takes it
    most_pictures: int = 0  # in a training row

    @classmethod
    def of(cls, summary: dict[str, Any]) -> "ChatSettings":
        """Read them from a run's summary. An older one tells less."""
        settings, rows = summary["settings"], summary.get("training_rows", {})
        system, tools = (settings.get(name) or rows.get(name) for name in ("system", "tools"))
        has_tools, has_reasoning = bool(tools or rows.get("has_tools")), rows.get("has_reasoning", False)
        mostly_reasons = rows.get("mostly_reasons", has_reasoning)
        max_length, is_a_label = settings.get("max_length") or 2048, bool(rows.get("labels")) and not has_reasoning
        closes_reasoning = bool(settings.get("closes_reasoning", not settings))  # a maker's model has no settings
        of_the_answers = has_reasoning, mostly_reasons, max_length, is_a_label, closes_reasoning
        return cls(system, tools, has_tools, *of_the_answers, rows.get("most_pictures", 0))

    def context_length(self, config: Any) -> int:
        """Return how many tokens a server should allow: room for a chat, but not the memory of the model's limit."""
        return self._context_within(getattr(config, "max_position_embeddings", 8192))

    def room_to_reason(self, positions: int) -> int:
        """Return the tokens that such a server leaves for an answer behind the longest prompt."""
        context = self._context_within(positions)
        return context - min(self.max_length, context // 2)

    def _context_within(self, positions: int) -> int:
        return min(positions, max(8192, 2 * self.max_length))
