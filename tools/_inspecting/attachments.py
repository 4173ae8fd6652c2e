"""The pictures that a person attaches to a message in a chat."""

import contextlib
import shlex
from pathlib import Path

from ascend_recipes.base.console import UserError, printable
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.pictures import in_messages
from ascend_recipes.data.pictures.store import MISSING, PictureStore, Stored
from ascend_recipes.data.schemas.records import Message
from ascend_recipes.runs.results.finished_run import FinishedRun

_MARK = "<image>"


class Attachments:
    """The pictures that wait for the next message. Those of the whole conversation are kept in `folder`."""

    def __init__(self, run: FinishedRun, folder: Path) -> None:
        self._run, self._folder = run, folder
        self._store = PictureStore(["/"], folder)  # the user names each file, so it may lie anywhere
        self.waiting: list[Stored] = []

    def add(self, names: list[str]) -> None:
        """Add all of these files' pictures, or refuse them and add none."""
        if not self._run.picture_format:
            raise UserError(
                f"{self._run.name} takes no pictures. The recipe qwen3-vl-4b-lora trains a model that does."
            )
        try:
            self.waiting += [picture for name in names for picture in self._store.add(name, Path())]
        except BadRow as fault:
            cause = f"there is no file {fault.detail}" if fault.reason == MISSING else fault
            raise UserError(printable(f"That can't be shown to the model: {cause}.")) from None

    def names_in(self, typed: str) -> list[str]:
        """Return the paths in a typed line. A terminal quotes those of files that are dragged into it."""
        with contextlib.suppress(ValueError):  # a quote that is not closed
            return [typed] if self._store.finds(typed, Path()) else shlex.split(typed)
        return [typed]

    def message(self, text: str) -> Message:
        """Return a user's message with the waiting pictures: where its text has <image>, or else before it."""
        if not (self.waiting and self._run.picture_format):
            return {"role": "user", "content": text}
        pictures = [picture | {"at": max(0, text.find(_MARK))} for picture in self.waiting]
        message = {"role": "user", "content": text.replace(_MARK, "", 1), "pictures": pictures}
        return in_messages.located([message], self._folder, self._run.picture_format)[0]
