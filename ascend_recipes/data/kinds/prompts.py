"""Prompts that the model answers itself, with the columns that a reward reads."""

from typing import Any, ClassVar

from ascend_recipes.base import score_names
from ascend_recipes.data.kinds.encoded import CUT_ANSWER, Encoded, RecordEncoder
from ascend_recipes.data.kinds.row_kind import Plots, RowKind
from ascend_recipes.data.schemas.prompt_rows import COLUMNS, PromptCleaner, PromptColumns
from ascend_recipes.data.schemas.records import Cleaner, Record
from ascend_recipes.data.schemas.shapes.paths import without


class _CleanerWithoutIgnored(PromptCleaner):
    """Keeps the columns of `--columns ignore=` from the reward, and so out of the run's files."""

    def clean(self, row: Any) -> tuple[Record, list[str]]:
        record, notes = super().clean(row)
        if self.columns.ignored:
            record[COLUMNS] = without(self.columns.ignored, record[COLUMNS])
        return record, notes


class PromptRows(RowKind):
    name = "prompts"
    description = "read prompts for a reward, which need no answer"
    recipe = "qwen2.5-1.5b-grpo"
    columns = PromptColumns
    cleaner = _CleanerWithoutIgnored
    usual_length = 1024
    model_answers = True
    plots: ClassVar[Plots] = {
        "Reward": ("reward",),
        "Tokens in an answer": ("completions/mean_length",),
        "Share of groups with no signal, and of answers that were cut off": (
            "frac_reward_zero_std",
            "completions/clipped_ratio",
        ),
    }
    own_score = score_names.REWARD

    def make_cleaner(
        self, named: dict[str, str] | None, system: str | None, tools: list[dict[str, Any]] | None, data_version: int
    ) -> Cleaner:
        if data_version == 1:  # rewards saw the ignored columns, and one such as `label` was no expected answer
            return PromptCleaner(PromptColumns(named, finds_expected=False), system, tools)
        return super().make_cleaner(named, system, tools, data_version)

    def encode(self, record: Record, encoder: RecordEncoder) -> Encoded:
        """Encode a prompt with its expected answer, or with an empty one. The first target shows where it ends."""
        if record["messages"][-1]["role"] != "assistant":
            record = record | {"messages": [*record["messages"], {"role": "assistant", "content": ""}]}
        encoded = encoder.conversation(record)
        if CUT_ANSWER in encoded.notes:  # which loses nothing, since a reward reads the answer's text
            encoded.notes.remove(CUT_ANSWER)
            encoded.whole_length = encoder.max_length
        return encoded


PROMPTS = PromptRows()
