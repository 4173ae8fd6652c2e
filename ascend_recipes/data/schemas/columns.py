"""Which column of a row plays which part."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ascend_recipes.base.console import some
from ascend_recipes.base.parser import Remembered
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import (
    USUAL_NAMES,
    ColumnChoice,
    by_usual_names,
    flag,
    normalise,
    numbered_answers,
    only_choice,
)
from ascend_recipes.data.schemas.shapes import proposals, ratings
from ascend_recipes.data.schemas.shapes.values import means_nothing

_RULES = ("rating", "nothing", "ignore")  # the parts of `--columns` that choose no column to read
PARTS = (*USUAL_NAMES, "winner", "image", *_RULES)
JOINABLE = (
    "prompt",
    "input",
    "response",
    "chosen",
    "candidates",
    "image",
    "ignore",
)  # which several columns can make up

_PREFERENCE = ("chosen", "rejected", "candidates", "winner")
_CONVERSATION = ("messages", "system", "tools", *_PREFERENCE)
_QUESTION_AND_ANSWER = ("prompt", "input", "response", "reasoning", "system", "history", "tools", *_PREFERENCE)
OF_THE_ANSWER = ("response", "reasoning", *_PREFERENCE, "rating", "nothing")
# The columns that say which of two answers is the better one, the likeliest first.
_WINNERS = """betterresponseid betterresponse betteranswer better winner overallresponse
    更好的回答 哪个更好 更好 胜出 胜者"""
_SPEAKER = {"role", "from", "speaker", "角色"}


class Columns:
    """Finds columns by their usual names, or by those given with `--columns`, whatever their case and spacing.

    It is what the file readers know as `Wanted`, and never changes. `Layouts` keeps the account of what was met.
    """

    splits_at_lines = keeps_every_cell = keeps_every_row = takes_pictures = False
    # For the messages about columns that are not known.
    usual_header = "question,answer"
    how_to_name = "name them with --columns prompt=NAME,response=NAME, or --columns text=NAME"

    def __init__(self, named: dict[str, str] | None = None) -> None:
        self.named = named or {}
        self.named_columns = {part: text for part, text in self.named.items() if part not in _RULES}
        self.ignored = {normalise(name) for name in self.named.get("ignore", "").split("+") if name}
        self.paths = _paths_in(self.named)  # which may reach into an object
        self._cache: dict[tuple[str, ...], dict[str, ColumnChoice]] = {}

    def choices(self, names: Iterable[str]) -> dict[str, ColumnChoice]:
        """Map each part of the matching schema to its columns. The result is empty if the names fit no schema."""
        key = tuple(names)
        if key not in self._cache:
            self._cache[key] = self._match(key)
        return self._cache[key]

    def parts_by_column(self, names: Iterable[str]) -> dict[str, str]:
        return {column: part for part, choice in self.choices(names).items() for column in choice.columns}

    def with_pictures_under(self, names: Iterable[str]) -> "Columns":
        """Return the columns for a table that has pictures under these names."""
        return self

    def names_a_picture(self, cell: str) -> bool:
        """Whether a cell is the path of a picture, or holds its bytes."""
        return False

    def names_nothing(self, cell: str) -> bool:
        """Whether a cell is one of the ways to say that it is empty."""
        return means_nothing(cell)

    def recognises(self, names: Iterable[str]) -> bool:
        """Whether these column names fit a schema."""
        try:
            return bool(self.choices(names))
        except BadRow:  # two columns compete for one part, which `choices` will report
            return True

    def is_part(self, name: str) -> bool:
        """Whether this is one of the usual names of any part."""
        return any(normalise(name) in " ".join(groups).split() for groups in USUAL_NAMES.values())

    def is_named(self, name: str) -> bool:
        """Whether `--columns` gives this column a part, alone or as in `A+B`, `json(A)`, `A.key` or `A>=4`."""
        as_a_piece = rf"(^|[+＋(（]){re.escape(normalise(name))}($|[+＋)）.\[]|[>=]=)"
        texts = (normalise(text) for part, text in self.named.items() if part != "ignore")
        return bool(name) and any(re.search(as_a_piece, text) for text in texts)

    def is_ignored(self, name: str) -> bool:
        return normalise(name) in self.ignored

    def named_parts_in(self, names: tuple[str, ...]) -> set[str]:
        """Return the parts that `--columns` finds among these names. `A.key` takes a row, not only a header."""
        try:
            return {part for part, choice in self._named_among(names).items() if not choice.is_unopened}
        except BadRow:  # a named column is there twice, which `choices` will report
            return set(self.named_columns)

    def flag_with(self, **more: str) -> str:
        """Return the `--columns` that was given, with these parts added, ready to paste into a shell."""
        if "ignore" in more and "ignore" in self.named:
            more["ignore"] = f"{self.named['ignore']}+{more['ignore']}"
        named = {part: text for part, text in {**self.named, **more}.items() if text}
        if re.split("[>=!]=", named.get("rating", ""))[0] in named.get("ignore", "no column").split("+"):
            del named["rating"]
        return flag(named)

    def unknown_row(self, row: Mapping[str, Any]) -> str:
        """Return the reason and the remedy for a row whose columns fit no schema."""
        likely = self._likely_flag(row)
        remedy = f"{self.how_to_name}; perhaps {likely}" if likely else self.how_to_name
        return f"no known columns among {some(row, 12) or 'none'}; {remedy}"

    def unknown_header(self, file: str, seen: str, sample: Mapping[str, str]) -> str:
        """Return the same for a table. `seen` tells what its header seems to be, and `sample` has a cell of each."""
        likely = self._likely_flag(sample)
        perhaps = f" Perhaps: {likely}" if likely else ""
        return (
            f"{file} has no columns that are known to hold training text. {seen} If that is data, add a header such as "
            f"{self.usual_header}. Otherwise {self.how_to_name}.{perhaps}"
        )

    def hidden_columns_fault(self, file: str, hidden: list[str], has_others: bool) -> str | None:
        """Return why a sheet can't be read without its hidden columns, or None. `has_others`: some known ones show."""
        if not has_others:
            return (
                f"{file} has no known columns but hidden ones: {', '.join(hidden)}. Unhide those to be read, or "
                f"{self.how_to_name}."
            )
        for rule in ratings.rules_for(hidden, None):
            if rule.kind != "doubtful" and not self.is_ignored(rule.column):
                return (
                    f'In {file}, the hidden column "{rule.column}" may say which answers are bad. To have it read, '
                    f"unhide it. To train every row: {self.flag_with(ignore=rule.column)}"
                )
        return None

    def _likely_flag(self, sample: Mapping[str, Any]) -> str:
        return proposals.likely_flag(sample)

    def _match(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        named, found = self._candidates(names)
        present = found.keys() | named.keys()

        # Beside a question, an answer or a speaker, `text` is more likely part of a dialogue than a document.
        in_dialogue = present & {"prompt", "input", "response", "reasoning"} or _SPEAKER & set(map(normalise, names))
        # With no rejected answer beside it, a column called `chosen` may only say which of several it is.
        is_pair = present >= {"chosen", "rejected"}
        has_chosen = "chosen" in named or any(normalise(name) != "chosen" for name in found.get("chosen", ()))
        has_question, has_answer = present & {"prompt", "input"}, present & {"response", "candidates"} or has_chosen
        schemas = [
            (*_CONVERSATION, *named.keys() & {"reasoning"}) if "messages" in present else (),
            _QUESTION_AND_ANSWER if (has_question and has_answer) or is_pair else (),
            ("text",) if "text" in named or ("text" in present and not in_dialogue) else (),
        ]
        schema = max(filter(None, schemas), key=lambda parts: len(named.keys() & parts), default=())
        return {part: named.get(part) or only_choice(part, found[part]) for part in schema if part in present}

    def _match_a_question(self, names: tuple[str, ...], leaving_out: tuple[str, ...]) -> dict[str, ColumnChoice]:
        """Match a schema that needs only a question. A text is taken for one."""
        named, found = self._candidates(names)
        present = found.keys() | named.keys()
        is_pair = present.difference(leaving_out) >= {"chosen", "rejected"}  # whose conversations hold the question
        schemas = [
            (*_CONVERSATION, "response") if "messages" in present else (),
            _QUESTION_AND_ANSWER if present & {"prompt", "input"} or is_pair else (),
            ("text", "system", "response") if "text" in present else (),
        ]
        schema = max(filter(None, schemas), key=lambda parts: len(named.keys() & parts), default=())
        parts = [part for part in schema if part in present and part not in leaving_out]
        return {part: named.get(part) or only_choice(part, found[part]) for part in parts}

    def _candidates(self, names: tuple[str, ...]) -> tuple[dict[str, ColumnChoice], dict[str, list[str]]]:
        """Return the parts that `--columns` names, and the columns whose usual names fit each of the others."""
        named = self._named_among(names)
        taken = {column for choice in named.values() for column in choice.columns}
        free = [name for name in names if name not in taken and normalise(name) not in self.ignored]
        found = by_usual_names(free, named)
        if named.keys() & {"candidates", "winner"}:  # which take the answer's place
            found = {part: columns for part, columns in found.items() if part not in OF_THE_ANSWER}
        elif (found.keys() | named.keys()) & {"response", "chosen", "rejected"}:
            return named, {part: columns for part, columns in found.items() if part != "candidates"}
        if "messages" in found:  # a conversation has its own answer, unless `--columns` says otherwise
            found.pop("candidates", None)
        return _with_a_winner(named, free), found

    def _named_among(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        named = {part: choice for part, text in self.named_columns.items() if (choice := _choose(part, text, names))}
        # Columns that an earlier run was given count only in a file that has them all.
        return {} if isinstance(self.named, Remembered) and len(named) < len(self.named_columns) else named


def _choose(part: str, text: str, names: tuple[str, ...]) -> ColumnChoice | None:
    """Return the columns that a value of `--columns` means, or None unless all of them are among `names`."""
    readings = [("", [text])]  # first as it stands, since a column's own name may hold a plus or brackets
    if called := re.fullmatch(r"(json|first)[(（](.+)[)）]", text):
        readings.append((called[1], [called[2]]))
    if part in JOINABLE:
        readings.append(("", re.split("[+＋]", text)))
        readings.append(("", re.split("[+＋]", re.sub(r"json[(（](.+?)[)）]", r"\1", text))))  # JSON is what A+B makes
    for function, wanted in readings:
        matches = [[name for name in names if normalise(name) == normalise(one)] for one in wanted]
        if all(matches):
            return ColumnChoice(tuple(only_choice(part, match).columns[0] for match in matches), function)
    holders = [_holder_of(wanted, names) for wanted in _names_in(text)]
    return ColumnChoice(tuple(dict.fromkeys(holders)), is_unopened=True) if "." in text and all(holders) else None


def _names_in(text: str) -> list[str]:
    """Return the columns in a value of `--columns`, without the function or the rule around them."""
    names = re.split("[+＋]", re.split("[>＞=!]=", text)[0])
    return [re.sub(r"^(?:json|first)[(（](.+)[)）]$", r"\1", name) for name in names]


def _paths_in(named: dict[str, str]) -> set[str]:
    texts = (text for part, text in named.items() if part != "nothing")
    return {normalise(name) for text in texts for name in _names_in(text) if "." in name}


def _holder_of(path: str, names: tuple[str, ...]) -> str:
    """Return the column that `path` names or reaches into, or nothing."""
    return next((name for name in names if f"{normalise(path)}.".startswith(f"{normalise(name)}.")), "")


def _with_a_winner(named: dict[str, ColumnChoice], free: list[str]) -> dict[str, ColumnChoice]:
    """Return the named parts, and with them two numbered answers and the column that chooses, if all are there."""
    answers = named.get("candidates") or ColumnChoice(tuple(numbered_answers(free)))
    winners = [ColumnChoice((name,)) for usual in _WINNERS.split() for name in free if normalise(name) == usual]
    winner = named.get("winner") or next(iter(winners), None)
    if winner and len(answers.columns) == 2:
        return named | {"candidates": answers, "winner": winner}
    return {part: choice for part, choice in named.items() if part != "winner"}
