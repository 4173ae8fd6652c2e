"""Talk to a run's result, with its own system prompt and tools.

python tools/chat.py output/qwen2.5-7b-lora [--prompt TEXT] [--image FILE]
"""

import _checkout  # noqa: F401  # isort: skip
import common.preflight  # noqa: F401

# isort: split
from ascend_recipes.base import console
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import flags, tool_flags


def main() -> None:
    parser = Parser(__doc__)
    tool_flags.add_run(parser)
    add = parser.add_argument
    add("--prompt", type=flags.typed_text, metavar="TEXT", default=False, help="answer this, and end")
    add("--image", nargs="+", action="extend", metavar="FILE", help="pictures to ask about, or scans.pdf#page=2")
    add("--base", action="store_true", help="start with the model as it was before tuning")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--system", type=flags.typed_text, metavar="TEXT", help="(the run's)")
    add("--tools", type=flags.tools_file, metavar="FILE", help="JSON list of tools (the run's)")
    add("--max_new_tokens", type=number(int, 1), metavar="N", help="of an answer (1024, or room to reason)")
    add("--temperature", type=number(float, 0, 5), help="0 takes the likeliest token (0; the maker's, to reason)")
    tool_flags.add_device(parser)
    options = parser.read()

    from _inspecting import conversation  # only now, so that --help and a mistyped flag don't wait for torch

    conversation.talk(options)


if __name__ == "__main__":
    console.run(main)
