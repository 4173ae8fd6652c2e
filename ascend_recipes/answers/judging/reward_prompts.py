"""A row that the model is to answer, with all that a reward may read of it."""

import json
from dataclasses import dataclass
from typing import Any

from ascend_recipes.answers.generation.answers import Answer, Request, Tools
from ascend_recipes.data.batches.packing import Sample
from ascend_recipes.data.schemas.prompt_rows import COLUMNS
from ascend_recipes.data.schemas.records import Message, without_weights


@dataclass(frozen=True)
class Prompt:
    place: str  # its file and line, for messages
    ids: list[int]
    messages: list[Message]
    tools: Tools
    expected: Answer | None
    columns: dict[str, Any]

    @classmethod
    def of(cls, sample: Sample) -> "Prompt":
        """Return the prompt of a sample that was read as one."""
        (sequence,) = sample
        entry, ids = sequence.extras["entry"], sequence.input_ids[: sequence.target_offsets()[0]].tolist()
        record = json.loads(entry.record)
        messages, tools, expected = record["messages"], record.get("tools"), expected_in(record)
        asked = without_weights(messages[:-1] if expected else messages)
        return cls(f"{entry.file}:{entry.line}", ids, asked, tools, expected, record[COLUMNS])

    @property
    def request(self) -> Request:
        return Request(0, self.ids, self.messages, self.tools)


def expected_in(record: dict[str, Any]) -> Answer | None:
    """Return the expected answer of a prompt's record, if it has one."""
    last = record["messages"][-1]
    return Answer.of(last, record.get("tools")) if last["role"] == "assistant" else None
