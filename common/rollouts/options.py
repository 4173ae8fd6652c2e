"""The flags that name a run's rewards, and say how its rollouts are drawn."""

from transformers.hf_argparser import string_to_bool

from ascend_recipes.base.parser import Parser, number
from ascend_recipes.runs.options import flags


def add_flags(parser: Parser) -> None:
    parser.explain_anew("--max_length", "most tokens in a prompt (%(default)s)")
    flags.add_reward_flags(parser.group("data"), "as the expected answers suggest")
    add = parser.group("running").add_argument
    add("--num_generations", type=number(int, 2), metavar="N", help="answers to each prompt (%(default)s)")
    add("--max_new_tokens", type=number(int, 1), metavar="N", help="of an answer (%(default)s)")
    add("--temperature", type=number(float, 0.01), metavar="X", help="of the sampling (%(default)s)")
    add("--beta", type=number(float, 0), metavar="X", help="of the KL term, toward where the run started (%(default)s)")
    switch = {"type": string_to_bool, "nargs": "?", "const": True}
    add("--mask_truncated", **switch, metavar="true", help="don't train on answers that were cut off (%(default)s)")
    add("--rollout_endpoint", metavar="URL", help="sample on this vLLM server, and not in this process")
