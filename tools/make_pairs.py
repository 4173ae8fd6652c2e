"""Have a large model write checked questions and answers from documents, or answer your own questions.

python tools/make_pairs.py handbook.docx --output pairs.xlsx --endpoint http://127.0.0.1:8000/v1 --limit 5
python tools/make_pairs.py --questions asked.xlsx --output pairs.xlsx --model Qwen/Qwen3-8B
A server's key goes in ENDPOINT_API_KEY. After a kill, the same command goes on.
"""

from argparse import Namespace
from pathlib import Path

import _checkout  # noqa: F401  # isort: skip
import common.preflight  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    add, whole = parser.add_argument, number(int, 1)
    add("documents", nargs="*", metavar="DOCUMENT", help="Word, PDF, HTML, Markdown or text files, or their folders")
    add("--questions", nargs="+", metavar="FILE", help="answer these, in place of asking about documents")
    add("--output", type=Path, required=True, metavar="OUT", help="a .xlsx, .csv or .jsonl file")
    add("--overwrite", action="store_true", help="replace OUT if it exists")
    add("--limit", "--max_rows", type=whole, metavar="N", help="try N passages from all over, or the first N questions")
    add("--wordings", type=number(int, 1, 10), default=3, metavar="N", help="questions for each fact (%(default)s)")
    add("--passage_length", type=number(int, 100), default=1200, metavar="N", help="in English letters (%(default)s)")
    add("--instructions", type=Path, metavar="FILE", help="your own, for writing pairs")
    add("--reasoning", action="store_true", help="with --questions: have the teacher reason, and keep that")
    tool_flags.add_endpoint(parser, "the teacher is this OpenAI-style server")
    add("--model", help="or this model, in this process: a folder, or a Hugging Face or ModelScope id")
    clients.add_flag(parser)
    add("--max_new_tokens", type=whole, metavar="N", help="of a reply (enough for its pairs; 1,024 for an answer)")
    add("--batch_size", type=whole, default=8, metavar="N", help="requests at once (%(default)s)")
    tool_flags.add_device(parser)
    flags.add_reading_flags(parser, skips_rows=False)
    options = parser.read()
    _require_one_job(parser, options)

    from _pairing import making  # only now, so that --help and a mistyped flag don't wait

    making.make(options)


def _require_one_job(parser: Parser, options: Namespace) -> None:
    if bool(options.documents) == bool(options.questions):
        parser.error("Give either documents or --questions FILE")
    if bool(options.endpoint) == bool(options.model):
        parser.error("Give one teacher: --endpoint URL or --model NAME. --endpoint_model chooses among a server's")
    unused = ("instructions",) if options.questions else ("reasoning", "system", "tools", "columns")
    if given := [name for name in unused if getattr(options, name)]:
        parser.error(f"--{given[0]} does not go with {'--questions' if options.questions else 'documents'}")


if __name__ == "__main__":
    console.run(main)
