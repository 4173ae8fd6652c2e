"""What a reader is told about the columns to look for, and its error when a header does not have them."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from ascend_recipes.base.console import UserError


class Wanted(Protocol):
    """The columns that a caller wants. Readers only ask: the same question always gets the same answer."""

    named: dict[str, str]  # by the user, with `--columns`
    splits_at_lines: bool  # whether each line of plain text is a row
    keeps_every_cell: bool  # also one under no heading, one that holds only an error, and those of a bad row
    keeps_every_row: bool  # also titles, blank rows and totals, each with its role
    takes_pictures: bool  # or a row that has one is refused

    def with_pictures_under(self, names: Iterable[str]) -> "Wanted": ...
    def names_a_picture(self, cell: str) -> bool: ...
    def names_nothing(self, cell: str) -> bool: ...
    def recognises(self, names: Iterable[str]) -> bool: ...
    def parts_by_column(self, names: Iterable[str]) -> dict[str, str]: ...
    def is_part(self, name: str) -> bool: ...
    def is_named(self, name: str) -> bool: ...
    def is_ignored(self, name: str) -> bool: ...

    # The words for messages.
    def flag_with(self, **more: str) -> str: ...
    def unknown_header(self, file: str, seen: str, sample: Mapping[str, str]) -> str: ...
    def hidden_columns_fault(self, file: str, hidden: list[str], has_others: bool) -> str | None: ...


class HeaderError(UserError):
    """A file has no header that can be used. `headers` has the names in each row that might have been one."""

    def __init__(self, message: str, headers: Iterable[list[str]]) -> None:
        super().__init__(message)
        self.headers = list(headers)
