"""A date, a time or a duration in one section of a format, with English or Chinese names."""

import datetime
import re

from ascend_recipes.data.files.workbooks import chinese_numerals
from ascend_recipes.data.files.workbooks.format_tokens import Unsupported, literal

FIELD = re.compile(r"[ymdhsgeb]+|aaaa?|am/pm|a/p|上午/下午|\[(h+|m+|s+)\]", re.IGNORECASE)
ENGLISH, CHINESE = "en", "zh"

_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_LETTERS_OF_A_NAME = {"mmm": 3, "ddd": 3, "mmmmm": 1}  # the other fields show the whole name
_ATTRIBUTES = {"m": "month", "d": "day", "h": "hour", "n": "minute", "s": "second"}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}

Moment = datetime.datetime | datetime.time | datetime.timedelta


class DateFormat:
    """Shows dates. `language` is that of its names, and `numerals` a style of Chinese ones, or ""."""

    def __init__(self, tokens: list[str], language: str, numerals: str) -> None:
        self._language, self._numerals = language, numerals
        self._fields = _fields(tokens)
        self._literals = [literal(token) for token in tokens]
        self._has_twelve_hours = any("/" in field for field in self._fields)
        self._has_a_day = any(field[:1] in ("y", "m", "d", "a") and "/" not in field for field in self._fields)
        decimals = max((len(field) - 1 for field in self._fields if field.startswith(".")), default=0)
        self._rounding = datetime.timedelta(seconds=0.5 / 10**decimals)  # of the last digit of the seconds
        self.is_a_duration = any(field.startswith("[") for field in self._fields)

    def show(self, value: Moment) -> str:
        if isinstance(value, datetime.datetime):
            moment = value
        elif self._has_a_day:  # Excel shows the 0th of January
            raise Unsupported
        elif isinstance(value, datetime.time):
            moment = datetime.datetime.combine(datetime.date.min, value)
        else:
            moment = datetime.datetime.min + value
        moment += self._rounding
        pairs = zip(self._fields, self._literals, strict=True)
        return "".join(self._field(moment, field) if field else text for field, text in pairs)

    def _field(self, moment: datetime.datetime, field: str) -> str:
        letter = field[0]
        if letter in "geb":  # an era, or its year
            raise Unsupported
        if "/" in field or letter == "a" or (letter in "md" and len(field) > 2):
            return self._name(moment, field)
        if letter == ".":
            return f".{moment.microsecond:06}"[: len(field)]
        if letter == "y":
            year = str(moment.year) if len(field) > 2 else f"{moment.year % 100:02}"
            return chinese_numerals.in_digits(year, self._numerals) if self._numerals else year
        if letter == "[":
            field = field.strip("[]")
            number = int((moment - datetime.datetime.min).total_seconds()) // _SECONDS_IN[field[0]]
        elif letter == "h" and self._has_twelve_hours:
            number = moment.hour % 12 or 12
        else:
            number = getattr(moment, _ATTRIBUTES[letter])
        if self._numerals:
            return chinese_numerals.in_a_date(number, self._numerals)
        return f"{number:02}" if len(field) > 1 else str(number)

    def _name(self, moment: datetime.datetime, field: str) -> str:
        """Return the name of a month, a day of the week, or a half of the day."""
        if self._language not in (ENGLISH, CHINESE):
            raise Unsupported
        is_chinese = self._language == CHINESE or field in ("上午/下午", "aaa", "aaaa")
        if "/" in field:
            halves = {"am/pm": "上午/下午" if is_chinese else "AM/PM"}.get(field, field)
            return halves.split("/")[moment.hour >= 12]
        if not is_chinese:
            name = _MONTHS.split()[moment.month - 1] if field[0] == "m" else _DAYS.split()[moment.weekday()]
            return name[: _LETTERS_OF_A_NAME.get(field)]
        if field[0] != "m":
            return {"aaa": "", "ddd": "周"}.get(field, "星期") + "一二三四五六日"[moment.weekday()]
        month = chinese_numerals.in_a_date(moment.month, chinese_numerals.ORDINARY)
        return {"mmm": f"{moment.month}月", "mmmmm": month}.get(field, f"{month}月")


def _fields(tokens: list[str]) -> list[str]:
    """Return the part of a date that each token stands for, or "". Minutes, an `m` beside `h` or `s`, become `n`."""
    fields = [token.lower() if FIELD.fullmatch(token) or re.fullmatch(r"\.0+", token) else "" for token in tokens]
    places = [place for place, field in enumerate(fields) if field]
    letters = ["", *(fields[place].lstrip("[")[0] for place in places), ""]
    for before, place, after in zip(letters, places, letters[2:], strict=False):
        if fields[place] in ("m", "mm") and (before == "h" or after == "s"):
            fields[place] = fields[place].replace("m", "n")
    return fields
