"""The flags that several tools share. It imports nothing heavy."""

import argparse
import json
from pathlib import Path
from typing import Any

from ascend_recipes.base.fetching import clients
from ascend_recipes.base.parser import Parser


def add_run(parser: Parser) -> None:
    """Add the arguments that name a run and its base model."""
    parser.add_argument(
        "run", metavar="RUN", help="a finished run's output folder, one of its checkpoints, or its merge"
    )
    parser.add_argument("--model", help="where the base model is now, if it has moved")
    clients.add_flag(parser)


def add_data(parser: Parser, meaning: str) -> None:
    parser.add_argument("data", nargs="+", metavar="FILE", help=meaning)


def add_output_folder(parser: Parser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")


def add_free_answers(parser: Parser) -> None:
    parser.add_argument("--free_answers", action="store_true", help="don't hold answers to the run's labels or keys")


def add_judge(parser: Parser) -> None:
    parser.add_argument("--judge", metavar="URL", help="an OpenAI-style server whose model compares free answers")
    parser.add_argument("--judge_model", metavar="NAME", help="if it serves several")
    parser.add_argument("--judge_body", type=_fields, metavar="JSON", help="further fields for each request to it")


def add_endpoint(parser: Parser, purpose: str) -> None:
    parser.add_argument("--endpoint", metavar="URL", help=f"{purpose}, such as http://127.0.0.1:8000/v1")
    parser.add_argument("--endpoint_model", metavar="NAME", help="if it serves several")
    parser.add_argument("--endpoint_body", type=_fields, metavar="JSON", help="further fields for each request to it")


def _fields(text: str) -> dict[str, Any]:
    """Return the JSON object of --endpoint_body."""
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(
            f"""{text} is no JSON object. Put it in single quotes, as in '{{"top_k": 1}}'. Inside Make's ARGS="...", """
            'also write each " as \\"'
        )
    if ours := [name for name in ("model", "messages", "stream", "n") if name in fields]:
        raise argparse.ArgumentTypeError(f'"{ours[0]}" is set by the command itself. Leave it out')
    if not isinstance(fields.get("chat_template_kwargs", {}), dict | None):
        raise argparse.ArgumentTypeError('"chat_template_kwargs" must be an object, or null')
    return fields


def add_device(parser: Parser) -> None:
    """Add the flags that say where and how the model runs."""
    add = parser.add_argument
    add("--dtype", choices=["auto", "bf16", "fp16", "fp32"], default="auto", help="precision (%(default)s)")
    add("--quantize", choices=["none", "nf4", "int8"], help="how the base is held (as in training)")
    add("--use_cpu", action="store_true", help="even if there is a card")
    add("--plain", action="store_true", help="stock attention, loss and operators")
