"""Answers kept on disk as they arrive, so that a command which was stopped goes on where it was.

An answer is filed under a hash of what was asked, and not under its row's number. So it is found again, and only for
its own question, even if the rows have been sorted or added to since.
"""

import dataclasses
import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.base import private
from ascend_recipes.base.console import UserError

FORMAT_VERSION = 2
_ABSENT = -1


class Numbered(Protocol):
    """A request: a dataclass whose other fields are all that is asked."""

    @property
    def number(self) -> int: ...


_Request = TypeVar("_Request", bound=Numbered)


def name_for(conditions: dict[str, Any], version: int = FORMAT_VERSION) -> str:
    """Return a name that differs whenever the answers could: `conditions` is all that they depend on."""
    return _hash([version, conditions])


class Journal:
    """A file with a line for each answered request. Only the lines' places are held in memory.

    A whole answer is used again whatever `max_new_tokens` is then, and a cut one only under the same limit. A request
    that has failed is asked again by the next command.
    """

    def __init__(self, path: Path, requests: int, max_new_tokens: int) -> None:
        self.path, self.requests, self._max_new_tokens = path, requests, max_new_tokens
        self._places = array("q", [_ABSENT]) * requests
        self._earlier: dict[str, int] = {}  # by hash, the places of earlier commands' answers
        self._under_way: dict[int, str] = {}  # by number, the hashes of the requests that wait for their answer
        self.answered = 0  # requests whose answer is here, or whose problem is
        self.failed = 0  # requests that this command has asked, and that got no answer
        self.cut = 0  # requests whose answer ends at `max_new_tokens`
        self._cut_places: set[int] = set()
        self._has_an_answer, self._first_problem = False, ""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        for place, line, answer in _read(path):
            if not answer.problem and (answer.stopped or line["max_new_tokens"] == max_new_tokens):
                self._earlier[line["request"]] = place
                if not answer.stopped:
                    self._cut_places.add(place)

    @property
    def from_earlier(self) -> int:
        """The number of answers that earlier commands have left."""
        return len(self._earlier)

    def missing(self, requests: Iterable[_Request]) -> Iterator[_Request]:
        """Yield the requests that are still to be asked. The others get their earlier answer."""
        for request in requests:
            key = _key_of(request)
            if key in self._earlier:
                self._place(request.number, self._earlier[key])
                self._has_an_answer = True
            else:
                self._under_way[request.number] = key
                yield request

    def keep(self, number: int, answer: Answer) -> None:
        """Write down the answer to a request that `missing` has yielded, or the problem of a row that has none."""
        key = self._under_way.pop(number, "")
        self._place(number, self._append(key, answer))
        if not answer.problem:
            self._has_an_answer = True
            self.cut += not answer.stopped
        elif key:
            self.failed += 1
            self._first_problem = self._first_problem or answer.problem

    @property
    def has_only_failures(self) -> bool:
        """Whether requests were asked, and the file holds no answer to any, from this command or an earlier one."""
        return bool(self.failed) and not (self._has_an_answer or self._earlier)

    def require_an_answer(self, unit: str) -> None:
        """Refuse a job whose every request has failed."""
        if self.failed and not self._has_an_answer:
            raise UserError(
                f"No {unit} got an answer. For the first, {self._first_problem}\nIf the prompts are too long, raise "
                "the server's limit or lower --max_new_tokens."
            )

    def __iter__(self) -> Iterator[Answer]:
        """Yield the answers in the order of their requests, all of which must have one."""
        with self.path.open("rb") as lines:
            for place in self._places:
                lines.seek(place)
                yield Answer(**json.loads(lines.readline())["answer"])

    def forget_the_used(self) -> None:
        """Remove these requests' answers from the file, or the whole file if it holds no others."""
        others = set(self._earlier.values()).difference(self._places) if self._earlier else set()
        if not others:
            self.path.unlink()
            return
        draft = self.path.with_suffix(".draft")
        with private.open_for_writing(draft) as out:
            out.writelines("\n" + json.dumps(line) for place, line, _ in _read(self.path) if place in others)
        draft.replace(self.path)

    def take_over_version_1(
        self, path: Path, requests: Iterable[Numbered], allows: Callable[[str], bool] = lambda text: True
    ) -> None:
        """Move here the answers of a file of format 1, which has them by number, for these very requests.

        They were given freely, so only those whose text the run now `allows` are taken.
        """
        answers = {line["number"]: one for _, line, one in _read(path) if not one.problem and allows(one.text)}
        for request in requests:
            if request.number in answers:
                key = _key_of(request)
                self._earlier[key] = self._append(key, answers[request.number])
        path.unlink()

    def _place(self, number: int, place: int) -> None:
        self._places[number] = place
        self.answered += 1
        self.cut += place in self._cut_places

    def _append(self, key: str, answer: Answer) -> int:
        """Add a line to the file, and return its place."""
        fields = {"request": key, "max_new_tokens": self._max_new_tokens, "answer": dataclasses.asdict(answer)}
        line = json.dumps(fields).encode()
        with self.path.open("ab") as out:
            out.write(b"\n" + line)  # which also ends a line that was cut short
            return out.tell() - len(line)


def _read(path: Path) -> Iterator[tuple[int, dict[str, Any], Answer]]:
    """Yield the place, the fields and the answer of each whole line."""
    with path.open("rb") as lines:
        place = 0
        for line in lines:
            try:
                fields = json.loads(line)
                yield place, fields, Answer(**fields["answer"])
            except (ValueError, LookupError, TypeError):  # a kill or a full disk has cut it short
                pass
            place += len(line)


def _key_of(request: Numbered) -> str:
    return _hash(vars(request) | {"number": None}, sort_keys=False)  # the order of a tool's keys shows in its prompt


def _hash(value: Any, sort_keys: bool = True) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()[:32]
