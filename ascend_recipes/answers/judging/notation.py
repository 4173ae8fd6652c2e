"""Bringing the many ways to write a number, in Unicode, LaTeX and Markdown, to the few that `numbers` reads."""

import re
import unicodedata
from collections.abc import Callable

_Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]  # each pattern with its replacement, in order

_FROM_BANK_NUMERALS = str.maketrans("壹贰叁肆伍陆柒捌玖拾佰仟萬億兩", "一二三四五六七八九十百千万亿两")
_AFTER_MONEY = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_THREE_DIGITS = r"(?=\d{3}(?!\d))"
_MONTHS = "January February March April May June July August September October November December"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS.split())})"
_DAY = r"(?P<day>[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?"
_YEAR = r"(?:,? (?P<year>\d{4}))?(?!\w|[.,:]\d)"


def _in_digits(date: re.Match[str]) -> str:
    """Return an English date as Chinese writes it, which needs no names for the months."""
    year = f"{date['year']}年" if date["year"] else ""
    return f"{year}{_MONTHS.split().index(date['month']) + 1}月{date['day']}日"


# NFKC would make 10² into 102, 1½ into eleven halves, and a Chinese list of 100 and 200 into 100,200.
_BEFORE_NFKC: _Rules = [
    ("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_\g<0>"),
    ("[¼-¾⅐-⅞]", r" \g<0>"),
    ("[①-⒛]", " "),
    ("，", ", "),
    ("（", " ("),
    (rf"(?<=\d)[\u00a0\u2009\u202f]{_THREE_DIGITS}", ","),
]
_AFTER_NFKC: _Rules = [
    (r"(?![0-9])\d", lambda digit: str(int(digit[0]))),
    ("[−–‐‒]", "-"),
    ("⁄", "/"),
    (
        "[零一二三四五六七八九壹贰叁肆伍陆柒捌玖拾佰仟万亿萬億兩]{2,}|[萬億]",
        lambda run: run[0].translate(_FROM_BANK_NUMERALS),
    ),
    (r"(?<![A-Za-z])([cdkm]?m)([23])(?![0-9])", r"\1^\2"),
    (r"([$€£¥]\d[\d.,]{0,20})([kKMB]|bn)\b", lambda money: f"{money[1]} {_AFTER_MONEY[money[2].lower()]}"),
    (r"<<[^<>\n]{1,80}>>", ""),  # GSM8K's notes for a calculator
    # LaTeX
    (rf"(?<=\d)(?:\{{,\}}|,\\! ?|\\,){_THREE_DIGITS}", ","),
    (r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf)|mbox) ?\{([^{}]{0,80})\}", r" \1 "),
    (r"\\(?:left|right|displaystyle|q?quad)(?![a-z])|\\[,;:! ()\[\]]", " "),
    (r"\\([$%])", r"\1"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\^ ?(?:\{\\circ\}|\\circ)", "°"),
    (r"\\(?:times|cdot)(?![a-z])", "×"),
    (r"\\approx", "≈"),
    # Markdown's emphasis, and a star or an x as an operator
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\*\*+|`|</?(?:b|strong|em)>", ""),
    (r"(?<![0-9A-Za-z)])\*([^\s*][^*\n]{0,40})\*(?![0-9])", r"\1"),
    (r"[^\S\n]+", " "),
    (r"(?<=\d) ?[x*] ?(?=\d)", "×"),
    (r"(?<=[={]) ?- ", "-"),
    (rf"\b{_MONTH} {_DAY}{_YEAR}", _in_digits),
    (rf"(?<![\w.,]){_DAY} (?:of )?{_MONTH}{_YEAR}", _in_digits),
]


def plain(text: str) -> str:
    """Return `text` in lower case, with ASCII digits and signs, single spaces, and no markup that only sets a style."""
    text = unicodedata.normalize("NFKC", _rewritten(text, _BEFORE_NFKC))
    return _rewritten(text, _AFTER_NFKC).lower()


def _rewritten(text: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
