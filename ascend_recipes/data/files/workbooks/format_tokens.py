"""The pieces of a number format: a quoted text, a tag in brackets, a part of a date such as `yyyy`, or one sign."""

import re

_TOKEN = re.compile(
    r'"[^"]*"|\\.|[_*].|\[[^]]*\]|general|e[+-]|am/pm|a/p|上午/下午|(?<=[s\]])\.0+|aaaa?|([ymdhsgeb])\1*|.',
    re.IGNORECASE | re.DOTALL,
)
PLACEHOLDERS = frozenset("0#?")  # each stands for a digit


class Unsupported(Exception):
    """We can't tell what Excel shows for this format or value."""


def sections(pattern: str) -> list[list[str]]:
    """Return the tokens of each section of a format. Semicolons part them."""
    found: list[list[str]] = [[]]
    for token in _TOKEN.finditer(pattern):
        if token[0] == ";":
            found.append([])
        else:
            found[-1].append(token[0])
    return found


def literal(token: str) -> str:
    """Return the text of a token that stands for no part of the value."""
    if token[0] == "[":  # a colour, a condition, a locale, or a currency as in [$€-407]
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if token[0] in "_*":  # padding
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")
