"""Conversations and plain texts, which a supervised recipe trains as they are."""

from collections.abc import Iterable

from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.schemas.records import OF_A_PAIR
from ascend_recipes.data.schemas.shapes.values import NOT_PREFERRED


class AnswerRows(RowKind):
    name = "answers"

    def hint(self, notes: Iterable[str], reasons: Iterable[str]) -> str:
        if OF_A_PAIR not in notes and NOT_PREFERRED not in reasons:
            return ""
        return "That is what a supervised recipe trains. --preferences shows the pairs and ratings of qwen2.5-7b-dpo."


ANSWERS = AnswerRows()
