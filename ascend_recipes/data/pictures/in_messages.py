"""The pictures of a record's messages.

A user's message keeps its text in `content`, and lists its `pictures` beside that. Each is as the store gave it, with
the offset in the text `at` which it stands. Once `located`, each also has its `folder`, and the size that is `shown`.
"""

import base64
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from ascend_recipes.data.pictures import decoding, store
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.pictures.store import Stored

Message = dict[str, Any]


def pictures_in(messages: Iterable[Message]) -> list[Stored]:
    """Return the messages' pictures, in order."""
    return [picture for message in messages for picture in message.get("pictures", ())]


def located(messages: list[Message], folder: Path, picture_format: PictureFormat) -> list[Message]:
    """Return the messages with all that it takes to read their pictures, which are kept in `folder`."""

    def of_one(picture: Stored) -> Stored:
        shown, resample = picture_format.shown_size(*picture["size"]), picture_format.settings["resample"]
        return picture | {"folder": str(folder), "shown": list(shown), "resample": resample}

    return [one | {"pictures": list(map(of_one, one["pictures"]))} if "pictures" in one else one for one in messages]


def as_parts(messages: list[Message], part_for: Callable[[Stored], dict[str, Any]]) -> list[Message]:
    """Return the messages with a list of parts as the content of each that has pictures."""
    return [_in_parts(message, part_for) if "pictures" in message else message for message in messages]


def _in_parts(message: Message, part_for: Callable[[Stored], dict[str, Any]]) -> Message:
    text, start, parts = message["content"], 0, []
    for picture in message["pictures"]:
        parts += [{"type": "text", "text": text[start : picture["at"]]}, part_for(picture)]
        start = picture["at"]
    parts.append({"type": "text", "text": text[start:]})
    others = {key: value for key, value in message.items() if key != "pictures"}
    return others | {"content": [part for part in parts if part.get("text") != ""]}


def as_shown(picture: Stored) -> Image.Image:
    """Return the pixels of a located picture, at the size at which the model gets them."""
    image = store.read(Path(picture["folder"], picture["digest"]), picture["page"])
    return image.resize(tuple(picture["shown"]), picture["resample"])


def as_an_address(image: Image.Image, kind: str = "PNG") -> str:
    """Return a picture as a `data:` address, for a server or a page."""
    return f"data:image/{kind.lower()};base64,{base64.b64encode(decoding.encoded(image, kind)).decode()}"
