"""The flags that recipes and tools share: for reading data, and for naming a model."""

import argparse
import codecs
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import say
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.data.files import json_rows, opening
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.known import KINDS
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.schemas.columns import JOINABLE, PARTS
from ascend_recipes.data.schemas.shapes import calls, ratings


def add_reading_flags(parser: Parser, skips_rows: bool = True) -> None:
    """Add the flags that `ReadOptions` is picked from. A tool that keeps every row has no limit on bad ones."""
    add = parser.group("data").add_argument
    add(
        "--columns", type=_columns, metavar="PART=NAME,...", help="such as prompt=Mail,response=Reply; see docs/data.md"
    )
    add("--encoding", type=_encoding, metavar="NAME", help="of text files (as found, such as UTF-8 or GB18030)")
    add("--system", type=typed_text, metavar="TEXT", help="system prompt for rows that bring none")
    add("--tools", type=tools_file, metavar="FILE", help="JSON list of tools for rows that bring none")
    if not skips_rows:
        return
    add(
        "--max_bad_fraction",
        type=number(float, 0, 1),
        default=0.05,
        metavar="X",
        help="share of bad rows to skip (0.05; in evaluation, the run's)",
    )


def add_picture_flags(parser: Parser, with_size: bool = True) -> None:
    """Add the flags for reading pictures. A tool that uses a run's model takes their size from that run."""
    add = parser.group("data").add_argument
    add("--image_dir", nargs="+", action="extend", metavar="DIR", help="where else the rows' pictures may lie")
    if with_size:
        text = "most tokens of a picture; a larger one is scaled down (auto is 1,280, or as the start was trained)"
        add("--max_image_tokens", type=_length, default="auto", metavar="auto|N", help=text)


def add_kind_flags(parser: Parser, kinds: Iterable[RowKind] = KINDS.values()) -> None:
    """Add the flags, such as --preferences, with which a tool reads rows as another recipe does."""
    for kind in kinds:
        if kind.description:
            parser.add_argument(f"--{kind.name}", dest="kind", action="store_const", const=kind, help=kind.description)
    parser.set_defaults(kind=ANSWERS)


def add_reward_flags(parser: Any, default: str) -> None:
    """Add the flags that name rewards, to a parser or one of its groups. `default` says what serves without them."""
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    text = f"a score such as final_number, or FILE.py:FUNCTION; several add up ({default})"
    parser.add_argument("--reward", **several, metavar="NAME", help=text)
    weight = number(float, -1_000_000, 1_000_000)
    parser.add_argument("--reward_weights", **several, type=weight, metavar="X", help="one for each --reward (1)")


def add_eval_fraction(parser: Any) -> None:
    """Add the flag for the held-out share, to a parser or one of its groups. Its default is None."""
    text = "share to hold out (0.05, and at most 1,000 rows)"
    parser.add_argument("--eval_fraction", type=number(float, 0, 0.9), metavar="X", help=text)


def add_model_flags(parser: Parser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default="Qwen/Qwen2.5-7B-Instruct", help="folder, or Hugging Face or ModelScope id (%(default)s)")
    length = "most tokens in a sequence (%(default)s; auto is as many as the longest row has)"
    add("--max_length", type=_length, default="auto", metavar="auto|N", help=length)
    add(
        "--micro_batch_tokens",
        type=number(int, 1),
        metavar="N",
        help="most tokens in one forward pass (2,048 or batch x max_length; more or fewer, to suit the card)",
    )


def piece_size(batch_size: int, max_length: int) -> int:
    """Return the default of `--micro_batch_tokens`."""
    return max(2048, batch_size * max_length)


def _length(text: str) -> int | str:
    return text if text == "auto" else number(int, 2)(text)


def _columns(text: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in re.split(r"[,，](?=[^,，=＝]*[=＝])", text):  # a column's name may hold a comma
        part, _, name = (word.strip() for word in pair.replace("＝", "=").partition("="))
        if part.lower() not in PARTS or not name:
            raise argparse.ArgumentTypeError(f"{pair!r} is not PART=COLUMN, with PART one of {', '.join(PARTS)}")
        if part.lower() in named:
            remedy = f"join them, as in {part}={named[part.lower()]}+{name}" if part in JOINABLE else "keep one"
            raise argparse.ArgumentTypeError(f"{part} is named twice, as {named[part.lower()]} and {name}; {remedy}")
        named[part.lower()] = name
    try:
        ratings.Rule.parse(named.get("rating", ""))
    except ValueError:
        raise argparse.ArgumentTypeError("rating=NAME>= needs a number, as in 'rating=score>=4'") from None
    return named


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding, as utf-8, gb18030 and big5 are") from None
    return codecs.lookup(text).name


def typed_text(text: str) -> str | None:
    """Read a flag that takes text. Blank text is None."""
    if re.search("[\ud800-\udfff]", text):
        raise argparse.ArgumentTypeError("the text is not UTF-8; check the terminal's encoding")
    return text if text.strip() else None


def tools_file(name: str) -> list[dict[str, Any]]:
    """Read a flag that names a JSON file of tool definitions."""
    try:
        text = opening.text_of_file(Path(name), None, say)
        value = json_rows.loads(text, "it")
        tools = calls.clean_tools(value.get("tools", value) if isinstance(value, dict) else value)
    except (OSError, BadRow) as error:
        cause = getattr(error, "strerror", error)
        raise argparse.ArgumentTypeError(f"{name}: {cause}; give a JSON file that lists the tools") from None
    if not tools:
        raise argparse.ArgumentTypeError(f"{name} lists no tools")
    return tools
