"""Turning a row with pictures into a record whose user messages list them. Rows without any are read as ever."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ascend_recipes.base.console import count
from ascend_recipes.data.files.rows import ONLY_TEXT, PICTURE_SUFFIX, BadRow, PictureCell
from ascend_recipes.data.pictures.store import MOST_IN_A_ROW, PictureStore, Source, Stored
from ascend_recipes.data.schemas.column_names import ROW_NUMBER, ColumnChoice, normalise
from ascend_recipes.data.schemas.columns import OF_THE_ANSWER, Columns
from ascend_recipes.data.schemas.layouts import RowLayout
from ascend_recipes.data.schemas.picture_marks import NO_TEXT, PictureMarks, sources_in
from ascend_recipes.data.schemas.question_rows import PredictionColumns, QuestionCleaner
from ascend_recipes.data.schemas.records import Cleaner, Record
from ascend_recipes.data.schemas.shapes import pictures, ratings
from ascend_recipes.data.schemas.shapes.messages import Message
from ascend_recipes.data.schemas.shapes.values import Unclear, is_empty, means_nothing, text_of

NO_PICTURE = "the row has no picture"
TEXT_ALONE = "no picture, so it is trained as text; to ask about the picture above, merge the two cells"
NO_QUESTION = "the row asks nothing, and the model has no question of its own; add a column named question"
_DOCUMENT = re.compile(r"\.(pdf|tiff?)$", re.IGNORECASE)
_PAGED = re.compile(r"[^\n,;，；。？！?!<>\"]{1,1000}\.(pdf|tiff?)(#(page=)?\d+)?", re.IGNORECASE)
_BETWEEN_NAMES = re.compile(r"\s*[\n,;|，；、]\s*")
_PAGE_COLUMNS = ("page", "pageno", "pagenumber", "页", "页码", "页号")
_OF_A_SOURCE = ("source", "来源", "出处")
_ABOUT_THE_SHEET = re.compile("file(name)?|文件名称?|annotator|labell?er|标注[人员]")
_ASKING = ("messages", "prompt", "input")


class PictureColumns(Columns):
    """Also finds the columns of pictures. Beside them, a row needs no question, and the others are the answer."""

    takes_pictures = True
    usual_header = "image,question,answer"
    how_to_name = "name them with --columns image=NAME,response=NAME. The first must hold pictures or their paths"
    _known_by_content: frozenset[str] = frozenset()

    def with_pictures_under(self, names: Iterable[str]) -> "PictureColumns":
        of_a_table = copy.copy(self)
        of_a_table._known_by_content, of_a_table._cache = frozenset(names), {}
        return of_a_table

    def names_a_picture(self, cell: Any) -> bool:
        return pictures.holds_one(cell) or (isinstance(cell, str) and bool(_PAGED.fullmatch(cell)))

    def of_pictures(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the columns that `--columns image=` names, or else those whose name or content says so."""
        names = tuple(names)
        if named := self._named_among(names).get("image"):
            return named.columns
        free = [name for name in names if not self.is_ignored(name) and not self.is_named(name)]
        return tuple(filter(self._is_for_pictures, free))

    def may_hold_pictures(self, name: str) -> bool:
        """Whether a column with paths would hold the row's pictures, and no text, logo or note of a source."""
        return not (self.is_part(name) or pictures.is_decoration(name) or normalise(name) in _OF_A_SOURCE)

    def _is_for_pictures(self, name: str) -> bool:
        if pictures.is_decoration(name) or pictures.is_named_for_sound_or_film(name):
            return False
        is_found = name.endswith(PICTURE_SUFFIX) or (name in self._known_by_content and self.may_hold_pictures(name))
        return is_found or pictures.is_named_for_them(name)

    def _match(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        if not (of_pictures := self.of_pictures(names)):
            return super()._match(names)
        beside = self._match_beside_pictures(tuple(name for name in names if name and name not in of_pictures))
        return {} if beside is None else {"image": ColumnChoice(of_pictures)} | beside

    def _match_beside_pictures(self, names: tuple[str, ...]) -> dict[str, ColumnChoice] | None:
        usual = super()._match(names)
        if usual and "text" not in usual:
            return usual
        named, found = self._candidates(names)
        parts = {part: ColumnChoice(tuple(columns[:1])) for part, columns in found.items()} | named
        parts = {part: one for part, one in parts.items() if part in (*_ASKING, "system", "reasoning", "response")}
        taken = {column for choice in parts.values() for column in choice.columns}
        fields = tuple(name for name in names if name not in taken and self._may_be_a_field(name))
        if "response" not in parts and fields:
            if any(name[-1].isdigit() and self.is_part(name.rstrip("0123456789 _")) for name in fields):
                return None  # several questions and answers side by side, which are no fields
            parts["response"] = ColumnChoice(fields)
        return parts if "response" in parts else None

    def _may_be_a_field(self, name: str) -> bool:
        rates = any(rule.kind != "doubtful" for rule in ratings.rules_for([name], self.named.get("rating")))
        is_of_a_file = pictures.is_named_for_them(name) or pictures.is_decoration(name)
        is_bookkeeping = ROW_NUMBER.fullmatch(normalise(name)) or _ABOUT_THE_SHEET.fullmatch(normalise(name))
        return not (rates or is_of_a_file or is_bookkeeping or self.is_ignored(name))

    def _likely_flag(self, sample: Mapping[str, Any]) -> str:
        """Propose nothing: a question and an answer would be trained without the pictures."""
        return ""


class PicturePredictionColumns(PictureColumns, PredictionColumns):
    """Finds the columns of rows that are yet to be answered, for which a picture is enough."""

    def _match_beside_pictures(self, names: tuple[str, ...]) -> dict[str, ColumnChoice] | None:
        asked = self._match_a_question(names, leaving_out=OF_THE_ANSWER)
        return {} if "text" in asked else asked


class PictureCleaner(Cleaner):
    """Turns rows into records, and puts their pictures into its `store`.

    A row that asks nothing gets `question`, and is refused if that is None.
    """

    columns: PictureColumns
    question: str | None = ""

    def __init__(self, columns: Columns, system: str | None = None, tools: list[dict[str, Any]] | None = None) -> None:
        super().__init__(columns, system, tools)
        self.store = PictureStore()
        self._blind_answers: dict[int, int] = {}  # of a table's rows with no picture, as hashes and by their questions
        self._previous: list[Message] = []

    def other_columns(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, dict):
            return {}
        prepared = self._split(row)[0]
        names = {name: prepared[name] for name in self.columns.of_pictures(prepared) if prepared[name]}
        return {name.removesuffix(PICTURE_SUFFIX): text for name, text in names.items()} | super().other_columns(
            prepared
        )

    def _clean(self, row: Any) -> tuple[Record, list[str]]:
        if not isinstance(row, dict):
            return super()._clean(row)
        is_of_a_table = any(isinstance(cell, PictureCell) for cell in row.values())
        (row, listed), marks = self._split(row), PictureMarks()
        answers = self.layouts.of_names(tuple(row)).choices.get("response", ColumnChoice(())).columns
        has_a_column = bool(self.columns.of_pictures(row))
        row = {name: cell if name in answers else marks.in_place_of_parts(cell) for name, cell in row.items()}
        try:
            record, notes = super()._clean(row)
        except BadRow as fault:
            reason = fault.reason.replace(ONLY_TEXT, "brings a sound, a film or a picture in a form that is not read")
            raise BadRow(reason, fault.detail) from None
        if "messages" not in record:
            return record, notes
        messages = record["messages"]
        asked = hash(tuple(message["content"] for message in messages if message["role"] == "user"))
        if self._place_pictures(messages, marks, listed):
            self.store.questions.add(asked)
            self._refuse_line_items(messages if len(answers) > 1 else [])
        elif asked in self.store.questions or not any(one["content"] for one in messages if one["role"] == "user"):
            raise BadRow(NO_PICTURE)  # and the model would learn to invent what it can't see
        else:
            super()._refuse_placeholders(messages)
            if is_of_a_table and messages[-1]["role"] == "assistant":
                self._refuse_another_blind_answer(asked, messages[-1]["content"])
            notes = [*notes, TEXT_ALONE] if has_a_column else notes
        return record, notes

    def _refuse_line_items(self, messages: list[Message]) -> None:
        """Stop at a row of fields that gives the row above's picture and question another answer."""
        previous, self._previous = self._previous, messages
        if previous and previous[:-1] == messages[:-1] and previous != messages:
            raise Unclear(
                "The row has the picture of the row above, and other fields, so the model could not know which to "
                "give. If they are the items of one invoice, write them in one row, as a JSON list in a column named "
                "answer. Otherwise add a column named question, which tells the rows apart."
            )

    def _refuse_another_blind_answer(self, asked: int, answer: str) -> None:
        if self._blind_answers.setdefault(asked, hash(answer)) != hash(answer):
            raise Unclear(
                "The row has no picture, and an earlier one without any gives its question another answer. If they ask "
                "about the pictures above them, merge each picture's cell over its rows, or repeat its path."
            )

    def _refuse_placeholders(self, messages: list[Message]) -> None:
        """Accept them, until it is known whether the row has pictures."""

    def _record(self, row: dict[str, Any], layout: RowLayout, cells: dict[str, Any], notes: list[str]) -> Record:
        if "image" in cells and all(is_empty(cells.get(part)) for part in _ASKING):
            if cells["image"] and self.question is None:
                raise BadRow(NO_QUESTION)
            cells = cells | {"prompt": self.question if cells["image"] and self.question else NO_TEXT}
        return super()._record(row, layout, cells, notes)

    def _split(self, row: dict[str, Any]) -> tuple[dict[str, Any], list[Source]]:
        """Return the row with only the names of its pictures in their columns, and those pictures' sources."""
        row = self._with_found_columns_marked(self._opened(row))
        by_column = {name: self._sources(row[name]) for name in self.columns.of_pictures(row)}
        page = next((name for name in row if normalise(name) in _PAGE_COLUMNS and not self.columns.is_named(name)), "")
        for sources in by_column.values() if page else ():
            if len(sources) == 1 and isinstance(sources[0], str) and _DOCUMENT.search(sources[0]) and page in row:
                number = text_of(row.pop(page)).removesuffix(".0")
                sources[0] += f"#page={number}" if number else ""
        names = {name: ", ".join(map(_name_of, sources)) for name, sources in by_column.items()}
        return row | names, [source for sources in by_column.values() for source in sources]

    def _with_found_columns_marked(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of the row in which each column of pictures has a name that says so.

        Beside pictures that a workbook holds, or a column that is named for them, a file's name is only a name.
        """
        columns, known = self.columns, self.columns.of_pictures(row)
        found = [name for name in row if name not in known and self._holds_pictures(name, row)]
        inside = [name for name in (*known, *found) if isinstance(row[name], PictureCell) and _is_inside(row[name])]
        only_names = [name for name in found if name not in inside and (inside or known)]
        only_names += [name for name in known if inside and name not in inside and not self._are_files(row[name])]
        self.layouts.unused.update(dict.fromkeys(name for name in only_names if not is_empty(row[name])))
        is_named = "image" in columns.named_columns and bool(known)
        return {
            name + PICTURE_SUFFIX if name in found else name: cell
            for name, cell in row.items()
            if name not in only_names and not (is_named and name in found)
        }

    def _holds_pictures(self, name: str, row: dict[str, Any]) -> bool:
        """Whether a column whose name does not say so holds the row's pictures."""
        columns, cell = self.columns, row[name]
        if isinstance(cell, PictureCell):
            return not pictures.is_decoration(name)
        if columns.is_ignored(name) or columns.is_named(name) or not columns.may_hold_pictures(name):
            return False
        return not pictures.is_named_for_them(name) and columns.names_a_picture(cell)

    def _are_files(self, cell: Any) -> bool:
        return any(isinstance(source, str) and self.store.finds(source, self.folder) for source in self._sources(cell))

    def _sources(self, cell: Any) -> list[Source]:
        """Return the pictures of a cell, which may list several paths in one text."""
        found = list[Source]()
        for source in sources_in(cell):
            if not isinstance(source, str) or source.startswith("data:") or self.store.finds(source, self.folder):
                found.append(source)
            elif not means_nothing(source):
                names = list(filter(None, _BETWEEN_NAMES.split(source)))
                found += names if all(map(self.columns.names_a_picture, names)) else [source]
        return found

    def _place_pictures(self, messages: list[Message], marks: PictureMarks, listed: list[Source]) -> bool:
        """Give each user message its pictures, in place of its marks. Return whether the row has any."""
        questions = [message for message in messages if message["role"] == "user"]
        if any(marks.in_order(message["content"]) for message in messages if message["role"] != "user"):
            raise BadRow("a picture stands in an answer or a system prompt; only a user's message can hold one")
        if not marks.sources:  # beside parts, a typed mark is text
            for message in questions:
                if listed or pictures.has_a_placeholder(message["content"]):
                    message["content"] = marks.in_place_of_typed(message["content"])
        if not marks.sources:
            questions[0]["content"] = marks.at_the_start(questions[0]["content"], len(listed))
        sources = [source for message in questions for source in marks.in_order(message["content"])]
        if sources.count(None) != len(listed):
            raise Unclear(
                f"The row marks the place of {count(len(sources), 'picture')}, and brings "
                f"{len(listed) + len(sources) - sources.count(None):,}. Give it one mark, such as <image>, for each "
                "picture, or no mark at all: its pictures then come first."
            )
        remaining, total = iter(listed), 0

        def pictures_of(source: Source | None) -> list[Stored]:
            return self.store.add(next(remaining) if source is None else source, self.folder)

        for message in questions:
            message["content"], own = marks.placed(message["content"], pictures_of)
            message.update({"pictures": own} if own else {})
            total += len(own)
        if total > MOST_IN_A_ROW:
            raise BadRow(f"more than {MOST_IN_A_ROW} pictures; split the row")
        return bool(total)


class PictureQuestionCleaner(PictureCleaner, QuestionCleaner):
    """Turns rows with pictures into questions."""


def _is_inside(cell: PictureCell) -> bool:
    return any(not isinstance(source, str) for source in cell)


def _name_of(source: Source) -> str:
    """Return how a person would find a picture again."""
    return "inside the file" if isinstance(source, bytes) or len(str(source)) > 1_000 else str(source)
