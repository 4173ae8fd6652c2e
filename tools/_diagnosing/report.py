"""The doctor's findings as a file to send us. Paths, the names of the user and the host, and addresses are removed."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import re
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError
from common import HOME

_START = r"(?:file://|<path>|(?<![A-Za-z0-9_./-])(?:~|\.\.?)?/(?=[^\s/]))"
_WORD = r"""[^\s'"`,;:()\[\]]"""
# Without quotes, nothing shows where a path with spaces ends. What could be a part of it is removed too.
_PATH = re.compile(
    rf"""
    (?<=(['"`])) {_START} [^\n]*? (?=\1)
    | {_START} {_WORD}*
      (?: [^\n/'"`;:<]{{1,40}} (?<![\s(\[~]) (?<![\s.]\.) / {_WORD}* )*  # further folders, but no new path
      (?: (?:[ ]{_WORD}+){{0,2}}? [ ]{_WORD}+ \.[A-Za-z]\w{{0,4}}\b )?  # the rest of a file's name
    """,
    re.VERBOSE,
)
_ADDRESS = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)|(?<![\w:])(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b")
_HOLD_VERSIONS = ("driver", "CANN", "pairing")  # findings in which four numbers with dots are no address


def require_writable(path: Path) -> None:
    """Refuse, before the wait, a path that can't be written, or that holds something other than a report."""
    if path.exists():
        with contextlib.suppress(OSError, ValueError, TypeError):
            if "findings" in json.loads(path.read_bytes()):
                return
        raise UserError(f"{path} exists, and is no earlier report. Name a new file.")
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path} can't be written. Name a file in a folder of yours.")


def write(path: Path, whole: dict[str, Any]) -> None:
    path.write_text(json.dumps(without_private_parts(whole), indent=2) + "\n", encoding="utf-8")


def without_private_parts(whole: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the doctor's report that tells nothing of whose machine it is."""
    places, names = _known_places(), _known_names()

    def clean(value: Any, has_addresses: bool = True) -> Any:
        if isinstance(value, dict):
            has_addresses = has_addresses and value.get("name") not in _HOLD_VERSIONS
            return {key: clean(inner, has_addresses) for key, inner in value.items()}
        if isinstance(value, list):
            return [clean(inner, has_addresses) for inner in value]
        if not isinstance(value, str):
            return value
        for place in places:  # first, since these may hold spaces
            value = value.replace(place, "<path>")
        value = _PATH.sub(lambda found: _public_part(found[0]), value)
        value = _ADDRESS.sub("<address>", value) if has_addresses else value
        for name in names:
            value = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "<name>", value)
        return value

    return clean(whole)


def _public_part(path: str) -> str:
    """Return a library's file by its place in its package, which a traceback needs, and nothing of any other path."""
    inside = re.search(
        r"(?:(?:site|dist)-packages/|^<path>/(?=(?:common|ascend_recipes|recipes|tools)/))([\w./-]+\.py)$", path
    )
    return f"<path>/{inside[1]}" if inside else "<path>"


def _known_places() -> list[str]:
    """Return the folders that this process knows, with the longest first."""
    folders = [Path.cwd(), Path.home(), HOME, Path(sys.prefix), Path(tempfile.gettempdir())]
    for value in os.environ.values():
        folders += [Path(part).expanduser() for part in value.split(":") if re.match(r"~?/[^/]", part)]
    resolved = [os.path.realpath(folder) for folder in folders]
    places = {*map(str, folders), *resolved}
    return sorted((place for place in places if place.count("/") > 1 or " " in place), key=len, reverse=True)


def _known_names() -> list[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], os.environ.get("HOSTNAME", ""), os.environ.get("MASTER_ADDR", "")}
    with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
        names.add(getpass.getuser())
    return sorted(filter(None, names), key=len, reverse=True)
