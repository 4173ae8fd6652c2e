"""Turning a row in any known schema into a clean record: `{"messages": [...], "tools": [...]}` or `{"text": ...}`."""

from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files.rows import ONLY_TEXT, BadRow
from ascend_recipes.data.schemas import left_out
from ascend_recipes.data.schemas.blanks import Blanks
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.layouts import Layouts, RowLayout
from ascend_recipes.data.schemas.shapes import documents, exchanges, exports, paths, pictures, ratings, written
from ascend_recipes.data.schemas.shapes.calls import clean_tools
from ascend_recipes.data.schemas.shapes.cells import parts_of
from ascend_recipes.data.schemas.shapes.messages import Conversation, Message
from ascend_recipes.data.schemas.shapes.values import (
    NOT_PREFERRED,
    Unclear,
    UnclearColumn,
    is_empty,
    shown_as_bad,
    text_of,
)

Record = dict[str, Any]

ENDS_UNANSWERED = "messages after the last answer, which are left out"
OF_A_PAIR = "a preferred and a rejected answer, of which only the preferred one is trained"
NOT_RATED = "no rating, so the answer is trained"

_ASKING = ("prompt", "input", "messages")


class Doubt(UserError):
    """A row could be read in more than one way. The message has the `--columns` for each."""

    def __init__(self, unclear: Unclear, columns: Columns) -> None:
        ways_on = "".join(f"\n  {case}: {columns.flag_with(**parts)}" for case, parts in unclear.ways_on)
        super().__init__(f"{unclear}{ways_on}")
        self.restated = unclear.restated if isinstance(unclear, UnclearColumn) else None


class Cleaner:
    """Turns rows into records. `system` and `tools` are given to the conversations that have none of their own."""

    text_is_a_question = False  # and no document
    folder = Path()  # of the file that the row at hand is from

    def __init__(self, columns: Columns, system: str | None = None, tools: list[dict[str, Any]] | None = None) -> None:
        self.columns, self.system, self.tools = columns, system, tools
        self.layouts = Layouts(columns)
        self._blanks = Blanks(columns.named)

    def plain_rows(self, row: Any) -> list[Any]:
        """Return the rows to clean for one of a file: as a rule, itself. Raises `BadRow` as `clean` does."""
        return exports.plain_rows(row, self.columns.paths) if isinstance(row, dict) else [row]

    def clean(self, row: Any) -> tuple[Record, list[str]]:
        """Return the row's record, and notes on what was changed.

        Raises `BadRow` if the row can't be used, and `Doubt` if it could be read in more than one way.
        """
        try:
            return self._clean({"messages": row} if isinstance(row, list) else row)
        except Unclear as unclear:
            raise Doubt(unclear, self.columns) from None

    def other_columns(self, row: Any) -> dict[str, Any]:
        """Return the cells of a cleaned row that play no part, such as a ticket's number."""
        if not isinstance(row, dict):
            return {}
        row = self._opened(row)
        return {name: row[name] for name in self.layouts.of_names(tuple(row)).others if not is_empty(row[name])}

    def _clean(self, row: Any) -> tuple[Record, list[str]]:
        if not isinstance(row, dict):
            raise BadRow('not a JSON object, such as {"messages": [...]}')
        row = self._opened(row)
        layout = self.layouts.of_row(row)
        self._refuse_what_is_no_text(row, layout)
        self._blanks.require_one_spelling(row, layout.choices.get("response"))
        parts = parts_of(row, layout.choices, self._blanks.texts)
        unread = row | dict.fromkeys(parts.also_read) if parts.also_read else row
        return self._record(unread, layout, parts.cells, parts.notes), parts.notes

    def _opened(self, row: dict[str, Any]) -> dict[str, Any]:
        return paths.opened(row, self.columns.paths) if self.columns.paths else row

    def _refuse_what_is_no_text(self, row: dict[str, Any], layout: RowLayout) -> None:
        """Raise `BadRow` for a row that brings a picture in any column, or has an object for its question."""
        is_a_document = "text" in layout.choices and not self.text_is_a_question
        for name in layout.others:
            if name in layout.of_pictures:
                has_one = pictures.is_filled(row[name])
            else:  # a document may have come from a scan
                has_one = not is_a_document and pictures.holds_one(row[name]) and not pictures.is_decoration(name)
            if has_one:
                way_on = f'if the answer does not depend on "{name}", pass {self.columns.flag_with(ignore=name)}'
                raise BadRow(f"{ONLY_TEXT}; {way_on}")
        for part in ("prompt", "input") if is_a_document else ("prompt", "input", "text"):
            choice = layout.choices.get(part)
            for name in choice.columns if choice and not (choice.function or choice.is_unopened) else ():
                if pictures.is_the_question(row[name]):
                    raise BadRow(ONLY_TEXT, f"{name} is {row[name][:40]}")
                if choice and len(choice.columns) == 1 and _is_data(row[name]):
                    raise BadRow(
                        f'an object stands where text belongs, in "{name}"; name a key of it as {name}.KEY, or take it '
                        f"whole with {self.columns.flag_with(**{part: f'json({name})'})}"
                    )

    def _record(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any], notes: list[str]) -> Record:
        """Return the record of a row whose parts are in `cells`, and add to `notes`."""
        if "text" in cells:
            return self._text(row, layout, exchanges.text_cell(cells["text"], self.columns.ignored), notes)
        if layout.others:
            left_out.require_nothing_lost(row, layout.choices, layout.others)
            left_out.require_no_winner(layout.choices, layout.others)
            self._require_no_reasoning(row, layout)
            self._judge(row, layout, notes)
        if "worst" in cells:
            notes.append(OF_A_PAIR)
        if "chosen" in cells or "rejected" in cells:
            _judge_pair(cells, notes)
        turns = exchanges.turns_of(cells, self.columns.ignored)
        if text := exchanges.xtuner_document(turns, self.columns.ignored):
            return {"text": text}
        record = self._conversation(turns, cells, notes)
        if OF_A_PAIR in notes and _last_text(cells.get("rejected")) == (record["messages"][-1]["content"] or None):
            raise BadRow(NOT_PREFERRED, "its answer is the rejected one")
        if ENDS_UNANSWERED in notes:
            left_out.require_no_answer(row, layout.others)
        return record

    def _require_no_reasoning(self, row: dict[str, Any], layout: RowLayout) -> None:
        left_out.require_no_reasoning(row, layout.choices, layout.others)

    def _judge(self, row: dict[str, Any], layout: RowLayout, notes: list[str]) -> None:
        """Raise `BadRow` for a row that was rated as bad."""
        verdicts = {rule.column: rule.is_preferred(row[rule.column]) for rule in layout.rules}
        rated = [column for column, verdict in verdicts.items() if verdict is not None]
        self.layouts.ratings.update(dict.fromkeys(rated))
        self._note_unused(row, [name for name in layout.others if name not in rated])
        for column in rated:
            if not verdicts[column]:
                raise BadRow(NOT_PREFERRED, f"{column} is {shown_as_bad(row[column])}")
        can_rate = (rule.kind in ("rating", "scale") or rule.column in self.layouts.ratings for rule in layout.rules)
        if not rated and any(can_rate):
            notes.append(NOT_RATED)

    def _note_unused(self, row: dict[str, Any], names: list[str]) -> None:
        self.layouts.unused.update({name: None for name in names if not is_empty(row[name])})

    def _text(self, row: dict[str, Any], layout: RowLayout, text: str, notes: list[str]) -> Record:
        if not text.strip():
            raise BadRow("the text is empty")
        is_named = "text" in self.layouts.named_parts  # the user has said that it is text
        turns = [] if is_named else written.transcript(text)
        if turns or "rating" in self.columns.named:
            self._judge(row, layout, notes)
        else:
            self._note_unused(row, layout.others)
        if turns:
            notes.append(written.RENDERED)
            return self._conversation(turns, {}, notes)
        if not is_named:
            others = {name: row[name] for name in layout.others if name not in self.layouts.ratings}
            documents.require_document(layout.choices["text"].columns[0], text, others)
        return {"text": text}

    def _question(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any]) -> Record:
        """Return a conversation that awaits an answer. If the row has a last answer already, that is left off."""
        left_out.require_nothing_lost(row, layout.choices, layout.others)
        conversation = Conversation(exchanges.turns_to_answer(cells, self.columns.ignored), self.columns.ignored)
        messages = self._behind_the_system_prompt(conversation.messages, cells)
        if messages and messages[-1]["role"] == "assistant":
            messages.pop()
        questions = [message["content"] for message in messages if message["role"] == "user"]
        if not questions or not questions[-1].strip():
            raise BadRow("the question is empty")
        self._refuse_placeholders(messages)
        return {"messages": messages, "tools": clean_tools(cells.get("tools") or conversation.tools) or self.tools}

    def _refuse_placeholders(self, messages: list[Message]) -> None:
        """Raise `BadRow` if a question marks the place of a picture, unless `--columns` has settled that."""
        if any(message["role"] == "user" and pictures.has_a_placeholder(message["content"]) for message in messages):
            is_plain_text = any(text.startswith("json(") for text in map(self.columns.named.get, _ASKING) if text)
            if not (is_plain_text or any(map(pictures.is_named_for_them, self.columns.ignored))):
                raise BadRow(ONLY_TEXT, "the question marks its place")

    def _behind_the_system_prompt(self, messages: list[Message], cells: dict[str, Any]) -> list[Message]:
        own = exchanges.text_cell(cells.get("system"), self.columns.ignored)
        system = own if own.strip() else self.system
        if system and not any(message["role"] == "system" for message in messages):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def _conversation(self, turns: list[Any], cells: dict[str, Any], notes: list[str]) -> Record:
        conversation = Conversation(turns, self.columns.ignored)
        messages = self._behind_the_system_prompt(conversation.messages, cells)
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers:
            raise BadRow("there is no assistant message")
        kept = messages[: answers[-1] + 1]
        for message in kept:
            if message["role"] != "tool" and not message["content"].strip() and "tool_calls" not in message:
                raise BadRow(f"the {'question' if message['role'] == 'user' else 'answer'} is empty")
        if not any(message["role"] == "user" for message in kept):
            raise BadRow("no user message comes before the answer")
        self._refuse_placeholders(kept)
        if written.read_thought_blocks(kept):
            notes.append(written.THOUGHT_BLOCK)
        if conversation.has_pair:
            notes.append(OF_A_PAIR)
        if len(kept) < len(messages):
            notes.append(ENDS_UNANSWERED)
        tools = clean_tools(cells.get("tools") or conversation.tools) or self.tools
        return {"messages": kept, "tools": tools} if tools else {"messages": kept}


def _is_data(value: Any) -> bool:
    """Whether a question's cell is an object of fields, and neither messages nor a part of one."""
    return isinstance(value, dict) and bool(value) and not value.keys() & {"messages", "type"}


def _judge_pair(cells: dict[str, Any], notes: list[str]) -> None:
    """Note a rejected answer. Beside a whole answer, a `chosen` or `rejected` of true or false is its rating."""
    marks = {part: ratings.yes_or_no(cells[part]) for part in ("chosen", "rejected") if not is_empty(cells.get(part))}
    if cells.keys() & {"response", "messages"} and None not in marks.values():
        for part, mark in marks.items():
            if mark == (part == "rejected"):
                raise BadRow(NOT_PREFERRED, f"{part} is {text_of(cells[part])}")
            del cells[part]
    if not is_empty(cells.get("rejected")):
        if all(is_empty(cells.get(part)) for part in ("chosen", "response", "messages")):
            raise BadRow(NOT_PREFERRED, "it has only a rejected answer")
        notes.append(OF_A_PAIR)


def _last_text(answer: Any) -> Any:
    """Return the text of an answer that is given as a text, a message or a conversation."""
    last = answer[-1] if isinstance(answer, list) and answer else answer
    return last.get("content", last.get("value", False)) if isinstance(last, dict) else last or False


def without_weights(messages: list[Message]) -> list[Message]:
    """Return copies of the messages without `weight`, the key that marks an answer as not to be trained."""
    return [{key: value for key, value in message.items() if key != "weight"} for message in messages]


def trained_turns(messages: list[Message]) -> list[int]:
    """Return the indices of the answers that are trained. A greeting before the first question is not one."""
    first = next(i for i, message in enumerate(messages) if message["role"] == "user")
    return [i for i, m in enumerate(messages) if i > first and m["role"] == "assistant" and m.get("weight") != 0]
