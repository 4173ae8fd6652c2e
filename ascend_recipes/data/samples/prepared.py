"""Tokenised data on disk, memory-mapped. The cache and `preview.py --save` use the same folder format.

`prepared.json` holds the version, settings and notices. `arrow_files` describes and writes the rest.
"""

import dataclasses
import functools
import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from ascend_recipes.base import private
from ascend_recipes.base.console import UserError, first_line, say
from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.data import reading
from ascend_recipes.data.files import sources
from ascend_recipes.data.files.sources import MANIFEST
from ascend_recipes.data.kinds.known import kind_in
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.pictures import formats, in_messages, listing, store
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.pictures.store import PictureStore
from ascend_recipes.data.pictures.tokens import Picture
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.reading import Entry
from ascend_recipes.data.samples import arrow_files, cache, vocabulary
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.mapped_table import MappedTable
from ascend_recipes.data.samples.questions import Questions
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.records import Message

# Version 2 added preferences and prompts. In version 3, an empty reasoning block is part of the prompt.
FORMAT_VERSION = 3

_OR_PREPARE_AGAIN = "or prepare the data again from its files"
_SETTINGS = ("columns", "encoding", "system", "tools", "max_length")
# Writes the rows' entries to a path, adds notices to a list, and returns whether any row is a conversation.
_RecordWriter = Callable[[Path, list[str]], bool]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """An open folder of tokenised data: its manifest, and its table of samples and rejected rows."""

    folder: Path
    manifest: dict[str, Any]
    table: MappedTable

    @functools.cached_property
    def kind(self) -> RowKind:
        return kind_in(self.manifest["settings"])

    @functools.cached_property
    def picture_format(self) -> PictureFormat | None:
        return formats.recorded_in(self.manifest["settings"])

    def pictures_of(self, record: dict[str, Any]) -> list[Picture]:
        """Return a record's pictures, in order, as the model gets them."""
        stored, picture_format = in_messages.pictures_in(record.get("messages", ())), self.picture_format
        return [picture_format.picture(one, self.folder / store.FOLDER) for one in stored] if picture_format else []

    def located(self, messages: list[Message]) -> list[Message]:
        """Return a record's messages with all that it takes to read their pictures."""
        if not self.picture_format:
            return messages
        return in_messages.located(messages, self.folder / store.FOLDER, self.picture_format)

    @functools.cached_property
    def starts_row(self) -> np.ndarray:
        """Whether each line of the table is the first of its row."""
        return self.table.for_each_line(lambda batch: pc.greater(pc.binary_length(batch["record"]), 0))

    @functools.cached_property
    def is_usable(self) -> np.ndarray:
        """Whether each line of the table is a sample, and no rejected row."""
        return self.table.for_each_line(lambda batch: pc.equal(batch["reason"], ""))

    @functools.cached_property
    def starts_text(self) -> np.ndarray:
        """Whether each line of the table is the first of a plain text."""
        return self.table.for_each_line(lambda batch: pc.starts_with(batch["record"], '{"text"'))

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        """The number of tokens in each line of the table, summed over its sequences."""
        return self.table.for_each_line(_tokens_of_each_line)

    def notes(self) -> Counter[str]:
        """Return the number of rows that have each note."""
        return Counter(note for batch in self.table.batches() for note in batch["notes"].flatten().to_pylist())

    @functools.cached_property
    def questions(self) -> Questions:
        """What the usable rows ask."""
        return Questions.of(self.table.values(np.flatnonzero(self.starts_row & self.is_usable), "record"))

    @functools.cached_property
    def row_of_line(self) -> np.ndarray:
        """For each line that is a sample, the number of its row in `questions`."""
        return (self.starts_row & self.is_usable).cumsum() - 1

    def entries(self, lines: np.ndarray) -> Iterator[Entry]:
        """Return the rows at these lines of the table."""
        names = [name for name in arrow_files.READ.names if name in self.table.schema.names]
        entries = (Entry(**fields) for batch in self.table.select(lines, names) for fields in batch.to_pylist())
        if self.manifest["format_version"] < 3 and (ignored := Columns(self.manifest["settings"]["columns"]).ignored):
            return (reading.without_ignored(entry, ignored) for entry in entries)
        return entries


def _tokens_of_each_line(batch: pa.RecordBatch) -> np.ndarray:
    ids = batch["input_ids"]
    return np.bincount(pc.list_parent_indices(ids), pc.list_value_length(ids.flatten()), len(ids)).astype(float)


def load(names: list[str], options: ReadOptions, chat_format: ChatFormat, heldout: bool = False) -> Prepared:
    """Open a prepared folder or the cache, or else read and tokenise. `heldout` is as in `sources.find`."""
    tokenizer, closes_reasoning = chat_format.tokenizer, options.closes_reasoning
    if closes_reasoning is None:
        closes_reasoning = not options.kind.model_answers
    settings, of_pictures = {name: getattr(options, name) for name in _SETTINGS}, {}
    if folder := sources.prepared_folder(names):
        prepared = open_folder(folder)
        if folder.resolve().parent == cache.root().resolve():  # an entry of the cache, given by its path
            cache.hold(folder, prepared)
        _require_match(prepared, options, tokenizer)
        settings = {name: prepared.manifest["settings"][name] for name in _SETTINGS}
        was_closed = prepared.manifest["settings"].get("closes_reasoning", False)
        if was_closed == closes_reasoning or not _can_close_reasoning(tokenizer):
            return prepared
        # Its rows are tokenised again, since the empty reasoning block must change sides.
        paths, longest_allowed = [folder / name for name in prepared.manifest["shards"]], None
        write_records = functools.partial(_copy_records, prepared)
    else:
        if options.kind.has_pictures:
            listing.require_rows(names)
        paths, longest_allowed = sources.find(names, heldout, options.hub), options.longest_allowed
        pictures = PictureStore(options.image_dir)
        if options.kind.has_pictures:
            of_pictures = {"pictures": _hash_of_the_rows(paths, options, pictures)}
        write_records = functools.partial(_write_records, paths, options, pictures)
    if options.kind.has_pictures:
        settings |= formats.as_settings(formats.of(tokenizer))
    manifest = {
        "format_version": FORMAT_VERSION,
        "model": options.model,
        "tokenizer": vocabulary.fingerprint(tokenizer),
        "settings": settings | {"reads": options.kind.name, "closes_reasoning": closes_reasoning},
        "longest_allowed": longest_allowed,
        "data_version": options.data_version,
        **of_pictures,
    }
    try:
        return _cached(paths, manifest, write_records, chat_format)
    except OSError as error:
        raise UserError(
            f"The data could not be prepared: {first_line(error)}. Check the files' permissions and the space in "
            f"{cache.root()}, which HF_DATASETS_CACHE moves."
        ) from None


def _hash_of_the_rows(paths: list[Path], options: ReadOptions, pictures: PictureStore) -> str:
    """Return a hash that changes with any picture that the rows name. It reads the pictures, but decodes none."""
    digest = hashlib.sha256()
    for entry in reading.entries(paths, options, lambda notice: None, pictures):
        digest.update(f"{entry.record}\n{entry.reason}\n".encode())
    return digest.hexdigest()


def _can_close_reasoning(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "<think>" in str(tokenizer.chat_template)


def open_folder(folder: Path) -> Prepared:
    """Open a prepared folder. Refuse one that is damaged, or that a newer release wrote."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was prepared by a newer Ascend Recipes. Upgrade, or prepare the data again.")
        table = MappedTable([folder / name for name in manifest["shards"]])
        if len(table) != manifest["lines"]:
            raise ValueError("part of it is missing")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"The prepared folder {folder} is damaged ({first_line(error)}). Prepare it again.") from None
    return Prepared(folder, manifest, table)


def require_same_system_and_tools(prepared: Prepared, options: ReadOptions) -> None:
    """Refuse a `--system` or `--tools` that differs from the one that the folder was prepared with."""
    for name in ("system", "tools"):
        if getattr(options, name) not in (None, prepared.manifest["settings"][name]):
            raise UserError(
                f"{prepared.folder} was prepared with another --{name}. Leave the flag out, {_OR_PREPARE_AGAIN}."
            )


def _require_match(prepared: Prepared, options: ReadOptions, tokenizer: PreTrainedTokenizerBase) -> None:
    manifest = prepared.manifest
    if prepared.kind is options.kind and prepared.picture_format not in (None, formats.of(tokenizer)):
        raise UserError(
            f"{prepared.folder} was prepared for pictures of another size, or for another model. Give the --model "
            f"and the --max_image_tokens that it was prepared with, {_OR_PREPARE_AGAIN}."
        )
    if manifest["tokenizer"] != vocabulary.fingerprint(tokenizer):
        raise UserError(
            f"{prepared.folder} was prepared with the tokenizer of {manifest['model']}, which differs from this "
            f"model's in its vocabulary, chat template or end token. Use that model, {_OR_PREPARE_AGAIN}."
        )
    if prepared.kind is not options.kind:
        had, wanted = prepared.kind.name, options.kind.name
        flag = f"with --{wanted}" if options.kind.description else f"without --{had}"
        raise UserError(
            f"{prepared.folder} was prepared as {had}, and {wanted} are needed here. Give the data's own files, or "
            f"prepare them again {flag}."
        )
    require_same_system_and_tools(prepared, options)
    length = manifest["settings"]["max_length"]
    if options.longest_allowed:  # no length was given, so the folder's stands
        return
    if length > options.max_length:
        raise UserError(
            f"{prepared.folder} was prepared for longer sequences. Pass --max_length {length}, {_OR_PREPARE_AGAIN}."
        )
    if length < options.max_length:
        say(f"{prepared.folder} was prepared with --max_length {length}, which stands.")


def _cached(
    paths: list[Path], manifest: dict[str, Any], write_records: _RecordWriter, chat_format: ChatFormat
) -> Prepared:
    """Open the cache's entry for these files and settings, building it first if need be."""
    folder = cache.root() / cache.key(paths, manifest, chat_format.source_folder)
    private.make_folder(cache.root())
    cache.remove_leftovers()
    # The first process of a machine does the work. The others wait on a file: a device barrier would time out.
    with cache.lock(folder):
        try:
            prepared, is_new = open_folder(folder), False
            say(f"Using the tokens cached in {folder}.")
        except UserError:
            _build(folder, manifest, write_records, chat_format)
            prepared, is_new = open_folder(folder), True
        cache.hold(folder, prepared)
    if is_new:
        cache.trim()
    return prepared


def _build(folder: Path, manifest: dict[str, Any], write_records: _RecordWriter, chat_format: ChatFormat) -> None:
    """Read and tokenise the files into `folder`. The manifest is written last, so a folder with one is complete."""
    shutil.rmtree(folder, ignore_errors=True)
    private.make_folder(folder)
    settings = manifest["settings"]
    try:
        notices: list[str] = []
        has_chats = write_records(folder / "records.tmp", notices)
        limit = manifest["longest_allowed"] or settings["max_length"]
        encoder = chat_format.encoder(limit, settings["max_length"], settings["closes_reasoning"])
        if has_chats and (notice := encoder.notice_on_conversations()):
            notices.append(notice)
        kind = kind_in(settings)
        lines, longest = arrow_files.write_samples(folder / "samples.arrow", folder / "records.tmp", encoder, kind)
        (folder / "records.tmp").unlink()
        settings = settings | {"max_length": max(settings["max_length"], longest)}
        whole = {**manifest, "settings": settings, "notices": notices, "shards": ["samples.arrow"], "lines": lines}
        (folder / MANIFEST).write_text(json.dumps(whole, indent=2), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_records(
    paths: list[Path], options: ReadOptions, pictures: PictureStore, path: Path, notices: list[str]
) -> bool:
    """Write every row's entry to `path`, and return whether any row is a conversation.

    Data with too many bad rows is refused here, before the slow tokenising.
    """
    pictures.folder = path.parent / store.FOLDER
    entries = reading.entries(paths, options, notices.append, pictures)
    if options.kind.has_pictures:
        entries = iter(ProgressBar(entries, "Checking the pictures", unit=" rows", leave=False, delay=2))
    bad, rows, has_chats = arrow_files.write_entries(path, entries)
    reading.require_usable(bad, rows, options.max_bad_fraction, notices)
    return has_chats


def _copy_records(prepared: Prepared, path: Path, notices: list[str]) -> bool:
    """Write the entries of a prepared folder to `path`, as `_write_records` once did. Its notices say all there is."""
    notices += prepared.manifest["notices"]
    arrow_files.write_entries(path, prepared.entries(np.flatnonzero(prepared.starts_row)))
    return False
