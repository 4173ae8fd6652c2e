"""Write any data as clean JSONL, on standard output.

python tools/convert.py faq.xlsx > faq.jsonl
"""

import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common.host_only  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, count, say
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.parser import Parser, pick
from ascend_recipes.data import reading
from ascend_recipes.data.files import sources
from ascend_recipes.data.kinds.known import KINDS
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.reading import Entry
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_data(parser, "files, folders, a prepared folder or a hub id")
    parser.add_argument("--rejected", type=Path, metavar="FILE", help="a new file to list the skipped rows in")
    flags.add_kind_flags(parser, [kind for kind in KINDS.values() if not kind.has_pictures])
    flags.add_reading_flags(parser)
    clients.add_flag(parser)
    options = parser.read()
    if options.rejected and (options.rejected.exists() or not options.rejected.parent.is_dir()):
        raise UserError(f"--rejected {options.rejected} exists already, or its folder does not. Name a new file.")

    read_options = pick(ReadOptions, options)
    notices, bad, notes, rows = list[str](), list[Entry](), Counter[str](), 0
    with tempfile.TemporaryFile() as spool:  # a refused file leaves no half of itself in the output
        for entry in _entries(options.data, read_options, notices):
            rows += 1
            notes.update(entry.notes)
            if entry.reason:
                bad.append(entry)
            else:
                spool.write(entry.record.encode() + b"\n")
        if options.rejected and bad:
            reading.write_rejected(options.rejected, bad)
        reading.require_usable(bad, rows, options.max_bad_fraction, notices)
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout.buffer)
    for notice in notices:
        say(notice)
    say(f"Wrote {count(rows - len(bad), 'row')}.")
    reading.say_changes(notes, bad)
    if hint := options.kind.hint(notes, [entry.reason for entry in bad]):
        say(hint)
    say(f"Any recipe takes them as --data. To see their tokens: {tool('preview', 'FILE')}")


def _entries(names: list[str], options: ReadOptions, notices: list[str]) -> Iterator[Entry]:
    """Return the rows of the named files, or of a prepared folder. What the readers notice goes into `notices`."""
    if not (folder := sources.prepared_folder(names)):
        return reading.entries(sources.find(names, hub=options.hub), options, notices.append)
    from ascend_recipes.data.samples import prepared  # slow to import

    source = prepared.open_folder(folder)
    prepared.require_same_system_and_tools(source, options)
    return (replace(entry, notes=[]) for entry in source.entries(source.starts_row.nonzero()[0]))


if __name__ == "__main__":
    console.run(main)
