"""Excel's number formats: which section of one shows a value, and how.

No library does this for us. `ssf` needs packages under the LGPL and the Waqf licence, and `xlfmt` 0.1 shows 10 as
1.0E-1 and drops minus signs.
"""

import datetime
import functools
import operator
import re
from decimal import Decimal
from typing import Any

from openpyxl.utils.datetime import from_excel

from ascend_recipes.data.files.workbooks import chinese_numerals, dates, format_tokens
from ascend_recipes.data.files.workbooks.dates import DateFormat
from ascend_recipes.data.files.workbooks.digits import DigitFormat
from ascend_recipes.data.files.workbooks.format_tokens import PLACEHOLDERS, Unsupported, literal

GENERAL = "General"
# Built-in formats that depend on the locale, as Chinese Excel has them, and one that openpyxl misspells.
BUILT_IN = {
    14: "yyyy-mm-dd",
    22: "yyyy-mm-dd h:mm",
    30: "m-d-yy",
    31: "yyyy年m月d日",
    32: "h时mm分",
    33: "h时mm分ss秒",
    44: '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)',
    **dict.fromkeys((27, 36, 50, 52, 57), "yyyy年m月"),
    **dict.fromkeys((28, 29, 51, 53, 54, 58), "m月d日"),
    **dict.fromkeys((34, 55), "上午/下午h时mm分"),
    **dict.fromkeys((35, 56), "上午/下午h时mm分ss秒"),
}
_CONDITION = re.compile(r"\[(<=|>=|<>|[<>=]) *(-?\d*\.?\d+(?:e[-+]?\d+)?)\]", re.IGNORECASE)
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}
_LOCALE = re.compile(r"\[\$[^-]*-(.*)\]")
_ENGLISH_ID, _CHINESE_ID = 0x09, 0x804  # of a language, and of a locale
# These show a date or a time as the reader's own system does, and what follows the mark is only America's way.
_OF_THE_SYSTEM = {("[$-f800]", "[$-x-sysdate]"): "yyyy-mm-dd", ("[$-f400]", "[$-x-systime]"): "h:mm:ss"}
_OTHER_CALENDAR = "other calendar"  # in place of a language
_WESTERN = (0, 1, 2, 0x100, 0x101, 0x102)  # a locale's leading digits, if they keep our calendar and our digits


class _Section:
    """One of the parts of a format that semicolons divide."""

    def __init__(self, tokens: list[str]) -> None:
        conditions = (found for token in tokens if (found := _CONDITION.fullmatch(token)))
        self.condition = next(((found[1], float(found[2])) for found in conditions), None)
        self._tokens = tokens
        lowered = [token.lower() for token in tokens]
        self._numerals = next((token for token in lowered if token.startswith(("[dbnum", "[natnum"))), "")
        self._language = _language(lowered)
        self._is_general = "general" in lowered
        self._has_date_fields = any(map(dates.FIELD.fullmatch, tokens))
        is_a_date = self._has_date_fields and not PLACEHOLDERS.intersection(tokens) and not self._is_general
        self.date = DateFormat(tokens, self._language or dates.ENGLISH, self._numerals) if is_a_date else None

    def show(self, value: Any, keeps_its_sign: bool) -> str:
        """Return the text for a number, or for a date if this section is one for dates."""
        if self._language == _OTHER_CALENDAR:
            raise Unsupported
        styles = (chinese_numerals.ORDINARY, chinese_numerals.FINANCIAL)
        if self._numerals and (self._numerals not in styles or self._language not in ("", dates.CHINESE)):
            raise Unsupported
        if self.date:
            return self.date.show(value)
        if self._has_date_fields:  # as in 0kg, which Excel would refuse
            raise Unsupported
        size = abs(Decimal(plain(value)))
        has_a_sign = value < 0 and keeps_its_sign and (self._is_general or self._digits.shows_more_than_zero(size))
        sign = "-" if has_a_sign else ""
        if self._is_general:
            number = self._in_general(size)
            return sign + "".join(number if token.lower() == "general" else literal(token) for token in self._tokens)
        shown = self._digits.show(size)
        return sign + (chinese_numerals.in_digits(shown, self._numerals) if self._numerals else shown).lstrip()

    @functools.cached_property
    def _digits(self) -> DigitFormat:
        return DigitFormat(self._tokens)

    def _in_general(self, size: Decimal) -> str:
        if not self._numerals:
            return f"{size:f}"
        whole, point, decimals = f"{size:f}".partition(".")
        words = chinese_numerals.in_words(int(whole), self._numerals)
        return words + point + chinese_numerals.in_digits(decimals, self._numerals)


class NumberFormat:
    """A format, taken apart once for all its cells."""

    def __init__(self, pattern: str) -> None:
        pattern = next((own for mark, own in _OF_THE_SYSTEM.items() if pattern.lower().startswith(mark)), pattern)
        sections = format_tokens.sections(pattern)[:4]
        self._for_text = sections.pop() if len(sections) == 4 or "@" in sections[-1] else ["@"]
        is_general = not sections or pattern.lower() in ("", "general")
        self._sections = [] if is_general else [_Section(tokens) for tokens in sections]
        self.is_for_dates = any(section.date for section in self._sections)

    def text(self, value: str) -> str:
        """Return a text in this format, which may add to it or hide it."""
        if self._for_text == ["@"]:
            return value
        pieces = [value if token == "@" or token.lower() == "general" else literal(token) for token in self._for_text]
        return value if "".join(pieces).strip() == value.strip() else "".join(pieces).strip()

    def number(self, value: float, epoch: datetime.datetime) -> tuple[Any, str | None]:
        """Return a number, as a date if it is shown as one, and its text, which is None if we can't show this format.

        Raise `OverflowError` if no date has this number. `epoch` is the workbook's day 0.
        """
        if not self._sections:
            return value, plain(value)
        if not (chosen := self._section_for(value)):
            return value, None
        section, keeps_its_sign = chosen
        typed = value
        if section.date:
            if value < 0:
                raise OverflowError
            typed = from_excel(value, epoch, timedelta=section.date.is_a_duration)
        try:
            return typed, section.show(typed, keeps_its_sign).strip()
        except (Unsupported, ArithmeticError):
            return typed, None

    def _section_for(self, value: float) -> tuple[_Section, bool] | None:
        """Return the section for a number, and whether it keeps its sign. One only for negatives writes its own.

        Unless they say otherwise, the sections are for positive numbers, negative ones and zero.
        """
        has_conditions = any(section.condition for section in self._sections)
        defaults: list[tuple[str, float] | None] = [None]
        if len(self._sections) == 2:
            defaults = [(">=", 0), None if has_conditions else ("<", 0)]
        elif len(self._sections) == 3:
            defaults = [(">", 0), ("<", 0), None]
        for section, default in zip(self._sections, defaults, strict=True):
            if not (condition := section.condition or default):
                return section, True
            test, limit = condition
            if _TESTS[test](value, limit):
                is_for_negatives = (test == "<" and limit <= 0) or (test in ("<=", "=") and limit < 0)
                return section, not is_for_negatives
        return None


@functools.lru_cache(maxsize=1024)
def parse(pattern: str) -> NumberFormat:
    return NumberFormat(pattern)


def plain(value: Any) -> str:
    """Return a number or a date with no format. A long whole number keeps all its digits, as an id must."""
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).removesuffix(" 00:00:00")


def _language(tokens: list[str]) -> str:
    """Return the language that a tag such as [$-804] or [$-en-US] gives a section, or "" if it has none."""
    tag = next((found[1] for token in tokens if (found := _LOCALE.fullmatch(token))), "")
    if not re.fullmatch(r"[0-9a-f]+", tag):
        if "," in tag:
            return _OTHER_CALENDAR
        return dates.ENGLISH if tag.startswith("en-") else {"zh-cn": dates.CHINESE}.get(tag, tag)
    calendar, locale = divmod(int(tag, 16), 0x10000)
    if calendar not in _WESTERN:
        return _OTHER_CALENDAR
    if locale % 0x400 == _ENGLISH_ID:
        return dates.ENGLISH
    return dates.CHINESE if locale == _CHINESE_ID else tag
