"""Resolving the names in `--data` to files on this machine."""

import contextlib
import io
import json
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError, count, first_line, say, some
from ascend_recipes.data.files import data_files, splits
from ascend_recipes.data.files.documents import formats
from ascend_recipes.data.files.file_rows import SUFFIXES, TEXT_SUFFIXES, suffix

MANIFEST = "prepared.json"  # marks a folder that `preview.py --save` wrote
RUN_MARKER = "run.json"  # marks a folder that a recipe writes to

# Files that describe data, or that a run or a tool of ours writes beside it.
_NOT_ROWS = re.compile(r"(readme|licen[sc]e|dataset_info|dataset_infos|rejected)\b", re.IGNORECASE)
_CARD = "README.md"
_HUB_ID = re.compile(r"([\w-][\w.-]*/[\w-][\w.-]*)(?::(.+))?", re.ASCII)


def is_hub_id(name: str) -> bool:
    """Whether a name has the form `owner/name`, and does not look like a mistyped path."""
    path = Path(name.partition(":")[0])
    is_a_file = suffix(path) in (*SUFFIXES, *formats.SUFFIXES)
    return bool(_HUB_ID.fullmatch(name)) and not Path(path.parts[0]).exists() and not is_a_file


def require_existing(names: list[str]) -> None:
    """Refuse a name that is neither a path that exists nor a hub id, and suggest the closest file."""
    for name in names:
        if not _exists(name) and not is_hub_id(name):
            raise _absent(name)


def _exists(name: str) -> bool:
    return bool(name) and Path(name).expanduser().exists()  # to `Path`, an empty name is the current folder


def _absent(name: str) -> UserError:
    if not name:
        return UserError("The name of the data is empty, as that of an unset variable is. Give a file or a folder.")
    beside = [str(path) for path in Path(name).expanduser().parent.glob("*")]
    close = get_close_matches(name, beside, 1, 0.75)
    hint = f" The closest is {shlex.quote(close[0])}." if close else ""
    return UserError(
        f"There is no file or folder {name}.{hint} Check the path: relative ones start at {Path.cwd()}, and one with a "
        "space needs quotes."
    )


def prepared_folder(names: list[str]) -> Path | None:
    """Return the prepared folder that `names` gives, or None. Refuse one that is mixed with other data."""
    folders = [path for path in (Path(name).expanduser() for name in names) if (path / MANIFEST).is_file()]
    if folders and len(names) > 1:
        raise UserError(f"The prepared folder {folders[0]} can't be mixed with other data. Prepare them together.")
    return folders[0] if folders else None


def find(names: list[str], heldout: bool = False, hub: str | None = None) -> list[Path]:
    """Return the files that the names stand for. With `heldout`, a hub data set gives its split for evaluation."""
    require_existing(names)
    paths = [path for name in names for path in _files(name, heldout, hub)]
    unique = {path.resolve(): path for path in paths}
    if len(unique) < len(paths):
        say(f"{count(len(paths) - len(unique), 'file')} named twice: each is read once.")
    return list(unique.values())


def find_here(names: list[str]) -> list[Path]:
    """Return the files for a first look, in silence. There are none if the data is prepared, or is on a hub."""
    if prepared_folder(names) or not all(map(_exists, names)):
        return []
    with contextlib.redirect_stderr(io.StringIO()):  # `find` says it when the files are read
        return find(names)


def _files(name: str, heldout: bool, hub: str | None) -> list[Path]:
    path = Path(name).expanduser()
    if not path.exists():
        return _download(name, heldout, hub)
    if not path.is_dir():
        return [path]
    if _is_a_saved_data_set(path):
        return _saved_files(path, heldout)
    visible = [file.relative_to(path) for file in walk(path)]
    saved = [file for file in visible if _is_a_saved_data_set(path / file)]
    documents = [file for file in visible if _holds_rows(file, formats.SUFFIXES)]
    # Beside data, a document is as a rule its description.
    chosen = [file for file in visible if _holds_rows(file) or file in saved] or documents
    if others := sorted(set(visible) - set(chosen)):
        say(f"Left out of {name}, as not data: {some(others)}")
    if documents and documents != chosen:
        say(f"To train on its documents too, name them after it: {shlex.quote(str(path))} {_patterns(path, documents)}")
    if not chosen:
        known = " ".join([*SUFFIXES, *formats.SUFFIXES])
        raise UserError(f"The folder {name} holds no data files. Those that are read end in {known}.")
    return [one for file in chosen for one in (_saved_files(path / file, heldout) if file in saved else [path / file])]


def _is_a_saved_data_set(folder: Path) -> bool:
    """Whether `save_to_disk` wrote a folder, for one split or for several."""
    has_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_split or (folder / "dataset_dict.json").is_file()


def _saved_files(folder: Path, heldout: bool) -> list[Path]:
    """Return a saved data set's Arrow files: of several splits, those of the one to train or to evaluate on."""
    try:
        if (folder / "state.json").is_file():  # the folder may also hold what `map` has cached
            return [folder / Path(one["filename"]).name for one in _json_in(folder / "state.json")["_data_files"]]
        names = [Path(name).name for name in _json_in(folder / "dataset_dict.json")["splits"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"The saved data set {folder} is damaged ({first_line(error)}). Save it again.") from None
    usual = splits.usual_names(names, "", heldout)
    if len(usual) != 1:
        raise UserError(f"Name the folder of the split that you mean: {some(folder / name for name in names)}.")
    if len(names) > 1:
        say(f"From {folder}: the split {usual[0]}, of {some(names)}.")
    return _saved_files(folder / usual[0], heldout)


def _json_in(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _patterns(folder: Path, files: list[Path]) -> str:
    """Return the shell's patterns for these files of a folder."""
    patterns = (f"{shlex.quote(str(folder / file.parent))}/*{shlex.quote(file.suffix)}" for file in files)
    return " ".join(dict.fromkeys(patterns))


def find_documents(names: list[str]) -> list[Path]:
    """Return the files that the names stand for: of a folder, its documents and texts."""
    paths = []
    for name in names:
        if not _exists(name):
            raise _absent(name)
        if not (path := Path(name).expanduser()).is_dir():
            paths.append(path)
            continue
        visible = list(walk(path))
        chosen = [file for file in visible if suffix(file) in (*formats.SUFFIXES, *TEXT_SUFFIXES, ".doc")]
        if others := sorted(set(visible) - set(chosen)):
            say(f"Left out of {name}, as no documents: {some(file.relative_to(path) for file in others)}")
        paths += chosen
    return list({path.resolve(): path for path in paths}.values())


def walk(folder: Path) -> Iterator[Path]:
    """Yield the visible files under a folder, in sorted order.

    A linked folder or a run's folder is yielded itself and not entered, so that it is reported as left out. So is a
    saved data set, whose own list tells its files.
    """
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX"))):
        if path.is_dir() and not (path.is_symlink() or (path / RUN_MARKER).exists() or _is_a_saved_data_set(path)):
            yield from walk(path)
        else:
            yield path


def _holds_rows(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> bool:
    return suffix(path) in suffixes and not _NOT_ROWS.match(path.name)


def _download(name: str, heldout: bool, hub: str | None) -> list[Path]:
    """Download a hub data set's own files, which are then read like any others.

    `load_dataset` is not used, because it would guess types, and turn "007" into 7.
    """
    repository = name.partition(":")[0]
    listed = data_files.dataset_files(repository, hub)
    files = [file for file in listed if _holds_rows(Path(file))]
    card, card_error = splits.Card(), None
    try:
        if _CARD in listed:
            card = splits.read_card(data_files.dataset_text(repository, _CARD, hub), files)
    except UserError as error:
        card_error = error
    chosen = splits.choose(name, files, card, heldout) if files else []
    if not chosen:
        raise UserError(f"The data set {name} has no file that can be read. Check its name, or export it as JSONL.")
    if card_error:  # a cache may hold the rows without the card
        if not data_files.is_cached(repository, chosen, hub):
            raise card_error
        say(f"The card of {repository} is out of reach, so the files in the cache are chosen by their names.")
    say(f"From {repository}: {some(chosen)}")
    return data_files.fetch_dataset(repository, chosen, hub)
