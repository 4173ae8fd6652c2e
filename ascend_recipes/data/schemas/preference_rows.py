"""Turning a row into a record of a preference.

A pair is `{"messages": [the prompt], "chosen": [...], "rejected": [...]}`, and a rated answer is
`{"messages": [the prompt and the answer], "label": true}`. Either may have `tools`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas import left_out
from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.layouts import RowLayout
from ascend_recipes.data.schemas.records import Cleaner, Record, without_weights
from ascend_recipes.data.schemas.shapes import exchanges, exports, pairs, ratings
from ascend_recipes.data.schemas.shapes.messages import Message
from ascend_recipes.data.schemas.shapes.values import NO_PREFERENCE, NOT_PREFERRED, Unclear, is_empty, shown_as_bad

SAME_ANSWERS = "the chosen and the rejected answer are the same"
_HOLDS_THE_CHOSEN = ("chosen", "response", "messages")


@dataclass
class Counts:
    """How many rows are pairs, answers rated as good, and answers rated as bad."""

    pairs: int = 0
    good: int = 0
    bad: int = 0

    def add(self, record: Record) -> None:
        if "chosen" in record:
            self.pairs += 1
        elif record["label"]:
            self.good += 1
        else:
            self.bad += 1

    def __str__(self) -> str:
        kinds = {"pairs": self.pairs, "answers rated as good": self.good, "answers rated as bad": self.bad}
        return "; ".join(f"{kind}: {rows:,}" for kind, rows in kinds.items() if rows).capitalize()


def conversations(record: Record) -> dict[bool, Record]:
    """Return the conversations of any record, by whether they are preferred. Only their last answers are trained.

    A record that holds no preference is returned as the preferred one.
    """
    if "chosen" not in record:
        return {record.get("label", True): record}
    prompt = as_context(record["messages"])
    tools = {"tools": record["tools"]} if "tools" in record else {}
    return {side == "chosen": {"messages": prompt + record[side], **tools} for side in ("chosen", "rejected")}


class PreferenceColumns(Columns):
    """Finds the columns of pairs and of rated answers."""

    usual_header = "question,chosen,rejected"
    how_to_name = (
        "name them with --columns prompt=NAME,chosen=NAME,rejected=NAME, or --columns "
        "prompt=NAME,response=NAME,rating=NAME, or, if a column says which of two answers is better, --columns "
        "prompt=NAME,candidates=NAME+NAME,winner=NAME"
    )

    def _likely_flag(self, sample: Mapping[str, Any]) -> str:
        return ""  # a wrong guess at which answer is the better one would teach the opposite


class PreferenceCleaner(Cleaner):
    """Turns rows into pairs and rated answers."""

    def plain_rows(self, row: Any) -> list[Any]:
        """Return the rows to clean for one of a file. Several rejected answers make a pair each."""
        rows = super().plain_rows(row)
        choices = self.columns.choices(row) if isinstance(row, dict) and rows == [row] else {}
        if "rejected" not in choices:
            return rows
        chosen = choices["chosen"].columns[0] if "chosen" in choices else None
        return exports.one_rejected_each(row, chosen, choices["rejected"].columns[0])

    def _record(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any], notes: list[str]) -> Record:
        if "text" in cells:
            raise BadRow(NO_PREFERENCE)
        left_out.require_nothing_lost(row, layout.choices, layout.others)
        left_out.require_no_winner(layout.choices, layout.others)
        marks, ignored = _take_marks(cells, layout), self.columns.ignored
        if not is_empty(cells.get("rejected")) and all(is_empty(cells.get(part)) for part in _HOLDS_THE_CHOSEN):
            raise BadRow("there is a rejected answer, and no chosen one")
        record = self._conversation(exchanges.turns_of(cells, ignored), cells, [])
        if rejected := pairs.rejected_turns(cells, ignored):
            self._judge(row, layout, notes)
            _require_no_reasoning_column(cells, layout)
            return _pair(record, self._conversation(rejected, cells, [])["messages"])
        left_out.require_no_reasoning(row, layout.choices, layout.others)
        return _rated(record, self._rating(row, layout, marks))

    def _rating(self, row: dict[str, Any], layout: RowLayout, marks: dict[str, bool]) -> bool:
        """Return whether the row's answer was rated as good."""
        verdicts = dict(marks)
        has_a_sure_rating = any(rule.kind in ("rating", "scale") for rule in layout.rules)
        for rule in layout.rules:
            verdict = _verdict(rule, row[rule.column], may_be_the_rating=not has_a_sure_rating)
            if verdict is False and (rule.kind == "mask" or normalise(rule.column) == "masked"):
                raise BadRow(NOT_PREFERRED, f"{rule.column} is {shown_as_bad(row[rule.column])}")
            if verdict is not None:
                verdicts[rule.column] = verdict
        self.layouts.ratings.update(dict.fromkeys(name for name in verdicts if name not in marks))
        self._note_unused(row, [name for name in layout.others if name not in verdicts])
        if not verdicts:
            raise BadRow(NO_PREFERENCE)
        if len(set(verdicts.values())) > 1:
            raise BadRow("one column rates the answer as good, and another as bad", " and ".join(verdicts))
        return all(verdicts.values())


def _take_marks(cells: dict[str, Any], layout: RowLayout) -> dict[str, bool]:
    """Remove a `chosen` or `rejected` of true or false beside a whole answer, and return it as that answer's rating."""
    marks: dict[str, bool] = {}
    for part in ("chosen", "rejected") if cells.keys() & {"response", "messages"} else ():
        word = str(cells.get(part)).strip().lower()
        if word in ("true", "false") and normalise(layout.choices[part].columns[0]) == part:
            marks[part] = (word == "true") == (part == "chosen")
            del cells[part]
    return marks


def _verdict(rule: ratings.Rule, value: Any, may_be_the_rating: bool) -> bool | None:
    """Judge a value. Where ratings are expected, a `label` of 1 or 0, or of such a word as good, is one."""
    if rule.kind == "doubtful" and may_be_the_rating and ratings.is_plainly_good_or_bad(value):
        rule = replace(rule, kind="rating")
    return rule.is_preferred(value)


def _require_no_reasoning_column(cells: dict[str, Any], layout: RowLayout) -> None:
    if not is_empty(cells.get("reasoning")):
        column = layout.choices["reasoning"].columns[0]
        raise Unclear(
            f'"{column}" holds one reasoning for two answers. Begin each answer with its own, in <think> and </think>.',
            ("To train without it", {"ignore": column}),
        )


def _pair(chosen: Record, rejected: list[Message]) -> Record:
    """Return the pair of two conversations. What both begin with is the prompt."""
    first, second = without_weights(chosen["messages"]), without_weights(rejected)
    shared = next((index for index, (one, two) in enumerate(zip(first, second, strict=False)) if one != two), None)
    if shared is None:
        raise BadRow(SAME_ANSWERS if first == second else "one conversation is only the beginning of the other")
    if {first[shared]["role"], second[shared]["role"]} != {"assistant"}:
        raise BadRow("the chosen and the rejected conversation do not have the same prompt")
    if not pairs.after_the_last_question(first[:shared]):
        raise BadRow("no user message comes before the answer")
    return chosen | {"messages": first[:shared], "chosen": chosen["messages"][shared:], "rejected": rejected[shared:]}


def _rated(record: Record, is_good: bool) -> Record:
    """Return a rated answer. The rating is of what follows the last question, so earlier answers are context."""
    messages = record["messages"]
    start = pairs.after_the_last_question(messages)
    return record | {"messages": as_context(messages[:start]) + messages[start:], "label": is_good}


def as_context(messages: list[Message]) -> list[Message]:
    """Return the messages with no answer among them marked for training."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
