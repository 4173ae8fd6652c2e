"""Pairs of a chosen and a rejected answer, and answers that were rated as good or bad."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ascend_recipes.base import score_names
from ascend_recipes.data.batches.packing import Side
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.kinds.encoded import ALL_MASKED, ANSWER_TOO_LONG, Encoded, RecordEncoder
from ascend_recipes.data.kinds.row_kind import Plots, RowKind, Stored
from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.preference_rows import (
    SAME_ANSWERS,
    Counts,
    PreferenceCleaner,
    PreferenceColumns,
    conversations,
)
from ascend_recipes.data.schemas.records import Message, Record, trained_turns

PREFERRED = "preferred"  # the stored field: whether a sequence is of a chosen or a good answer


class PreferenceRows(RowKind):
    name = "preferences"
    description = "read pairs and rated answers whole; otherwise only the preferred answers"
    recipe = "qwen2.5-7b-dpo"
    columns = PreferenceColumns
    cleaner = PreferenceCleaner
    one_answer_is_right = False
    stored_fields: ClassVar[Mapping[str, str]] = {PREFERRED: "bool"}
    ranking_field = PREFERRED
    plots: ClassVar[Plots] = {
        "Reward": ("rewards/chosen", "rewards/rejected"),
        "Margin": ("rewards/margins", "kl"),
        "Share of pairs with a positive margin": ("rewards/accuracies",),
        "Log-probability": ("logps/chosen", "logps/rejected"),
    }
    own_score = score_names.OF_PREFERENCES

    def encode(self, record: Record, encoder: RecordEncoder) -> Encoded:
        """Encode a pair or a rated answer as one sample, or as none if any of it would be cut."""
        sides = conversations(record)
        # A template may write the prompt by whether the answer reasons, and a pair needs one prompt for both.
        first_answers = [side["messages"][i] for side in sides.values() for i in trained_turns(side["messages"])[:1]]
        opens_reasoning = any(split_reasoning(answer)[0] for answer in first_answers)
        encoded = {is_preferred: encoder.conversation(side, opens_reasoning) for is_preferred, side in sides.items()}
        whole_length = max(one.whole_length for one in encoded.values())
        if whole_length > encoder.max_length:
            return Encoded([], whole_length, [], ANSWER_TOO_LONG)
        if not all(one.samples for one in encoded.values()):
            return Encoded([], whole_length, [], ALL_MASKED)
        if len(encoded) == 2 and encoded[True].samples == encoded[False].samples:
            raise BadRow(SAME_ANSWERS)  # once the template has trimmed them
        sample, notes = [], []
        for is_preferred, one in encoded.items():
            sample += [replace(span, stored={PREFERRED: is_preferred}) for span in one.samples[0]]
            notes += one.notes
        return Encoded([sample], whole_length, notes)

    def extras(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"side": Side.PREFERRED if stored[PREFERRED] else Side.DISPREFERRED}

    def to_imitate(self, record: Record) -> Record | None:
        return conversations(record).get(True)

    def to_avoid(self, record: Record) -> Message | None:
        return record["rejected"][0] if "rejected" in record else None

    def strata(self, stored: Stored) -> list[int]:
        return [int(sides[0]) for sides in stored[PREFERRED]]

    def describe(self, stored: Stored) -> str:
        return str(self.count(stored))

    def count(self, stored: Stored) -> Counts:
        """Return how many samples are pairs, good answers and bad ones."""
        good = sum(all(sides) for sides in stored[PREFERRED])
        bad = sum(not any(sides) for sides in stored[PREFERRED])
        return Counts(len(stored[PREFERRED]) - good - bad, good, bad)


PREFERENCES = PreferenceRows()
