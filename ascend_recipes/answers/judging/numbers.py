"""The numbers in a text, each read as a whole: -$5, 3/4, 百分之五, 1.5e4, 10:30 or 2024-03-05.

The score `final_number`, the reward of that name and the checks on a teacher's pairs all read numbers with `find`.
It needs only the standard library.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

from ascend_recipes.answers.judging.numerals import DIGITS, NUMERAL, value_of

Value = Fraction | str  # a text for what is no single amount, such as a time or a date

HAN_UNIT = "[个只天日年月周次元块岁倍人名件位台份折米克斤吨度号点级条章本张辆页种]"
HAN_UNIT += "|小时|分钟|工作日|[公千厘毫][里斤米克升]|平方|美元"
_LONGEST = 100  # characters. A longer number is compared as text, since computing with it could take very long
_DENOMINATORS = {"half": 2, "third": 3, "fourth": 4, "quarter": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
# Each unit, with those that may follow it in one quantity.
_SMALLER_UNITS = {
    "年": "个?月",
    "月": "[日号]",
    "天": "个?小时",
    "个?小时": "分",
    "分钟?": "秒",
    "[元块]": "[角毛]",
    "[角毛]": "分",
    "米": "[分厘]米",
    "years?": "month",
    "hours?|hrs?|h": "min",
    "minutes?|min": "s",
    "feet|foot|ft": "in",
    "dollars?": "cent",
}
_NEXT_PART = "|".join(rf"(?:{unit})(?: and)? ?\d++(?= ?{smaller})" for unit, smaller in _SMALLER_UNITS.items())
_ON_A_CLOCK = r"(?:\d{1,2}+|[零一二两三四五六七八九十]{1,3}+)"
_AM_OR_PM = r" ?[ap]\.?m\b"
_EXPONENT = r"(?:\{ ?[-+]?\d++ ?\}|\([-+]?\d++\)|[-+]?\d++(?!\.\d))"

# The forms of a number. The first that fits is taken.
_SKIPPED = rf"(?P<skipped>[\^_]{_EXPONENT})"  # a unit's exponent, or an index
_WITH_A_REMAINDER = r"\d++(?:[一-鿿]{0,2}?(?<!剩)余|[一-鿿]?\.{3,6}| remainder | ?r ?)\d++"
_SERIES = rf"(?P<series>\d++(?P<mark>[-/.])\d++(?:(?P=mark)\d++)++|\d++(?: ?(?:{_NEXT_PART}))++|{_WITH_A_REMAINDER})"
_TIME = (
    r"(?:(?P<period>凌晨|早上|上午|下午|傍晚|晚上) ?)?"
    rf"(?P<hour>\d++(?=:\d)|{_ON_A_CLOCK})"
    r"(?::(?P<minutes>\d++(?::\d++)?)"
    rf"| ?[点时] ?(?P<han_minutes>半|[一三]刻|{_ON_A_CLOCK}(?= ?分)|\d\d|[二三四五]?十[一二三四五六七八九]?)"
    rf"|(?={_AM_OR_PM})|(?(period) ?[点时]|(?!)))"
    rf"(?P<am_or_pm>{_AM_OR_PM})?"
)
_SIGN = r"(?:(?<![\w)}%°-])(?<![\d)] )(?:(?<!\d[一-鿿])[-+]|负|\bnegative |\bminus )|零下 ?)"
_CURRENCY = r"(?:[$¥€£] ?|\b(?:rmb|cny|usd|eur|gbp) ?)"
_FRACTION = (
    rf"(?:(?P<whole>\d++|{NUMERAL}(?=又))(?:又| and | |(?=\\frac)))?"
    rf"(?:\\frac ?(?P<latex>(?:\{{ ?-?{DIGITS} ?\}}|\d) ?(?:\{{ ?-?{DIGITS} ?\}}|\d))"
    rf"|(?P<over>{DIGITS}) ?/ ?(?P<under>{DIGITS})"
    rf"|(?P<han_under>{NUMERAL})分之(?P<han_over>{NUMERAL})"
    rf"|(?=[a-z])(?P<word_over>{NUMERAL})[- ](?P<word_under>{'|'.join(_DENOMINATORS)})s?\b)"
)
_AMOUNT = (
    rf"(?P<numeral>{NUMERAL})"
    rf"(?:(?: ?× ?10\^|e)(?P<tens>{_EXPONENT})|\^(?P<power>{_EXPONENT})"
    r"|(?P<half> and a half\b|个半(?=小时|月)|[天年岁倍]半))?"
)
_PERCENT = r"(?P<percent> ?(?:[%‰]|per ?cent\b))"
_NUMBER = re.compile(
    rf"{_SKIPPED}|{_SERIES}|{_TIME}|(?P<sign>{_SIGN})?{_CURRENCY}?(?:{_FRACTION}|{_AMOUNT}){_PERCENT}?", re.ASCII
)


@dataclass(frozen=True)
class NumberInText:
    """A number, and its place in the text."""

    start: int
    end: int
    written: str
    value: Value
    bare: Value | None = None  # what it is without its percent sign, or its am or pm
    is_series: bool = False  # a date, a version, 7 remainder 2, or an amount such as 2 hours 30 minutes
    is_sure: bool = True  # false for a word that often is no number, such as "one" or the 十 of 十分

    @property
    def is_in_words(self) -> bool:
        return not re.search("[0-9]", self.written)

    def equals(self, other: "NumberInText") -> bool:
        """Whether the values are equal. One of the two may leave out the other's percent sign, or its am or pm."""
        if self.value == other.value:
            return True
        if self.bare is not None and other.bare is not None:
            return False
        if self.value != other.bare and self.bare != other.value:
            return False
        shared = other.value if self.bare is not None else self.value
        return isinstance(shared, str) or abs(shared) >= 1  # 0.5 means 50% sooner than it means 0.5%


def find(text: str) -> list[NumberInText]:
    """Return the numbers in a text that `notation.plain` has returned. The time is linear in its length."""
    numbers = []
    for found in _NUMBER.finditer(text):
        if found["skipped"]:
            continue
        try:
            value, bare = _read(found)
        except (ValueError, ZeroDivisionError):
            value, bare = found[0], None
        numbers.append(NumberInText(*found.span(), found[0], value, bare, bool(found["series"]), _is_sure(found)))
    return numbers


def _read(found: re.Match[str]) -> tuple[Value, Value | None]:
    """Return a number's `value` and `bare`."""
    if len(found[0]) > _LONGEST:
        raise ValueError("too long to compute with")
    if found["series"]:
        return "-".join(str(int(part)) for part in re.findall(r"\d+", found[0])), None
    if found["hour"]:
        return _time(found)
    value = _amount(found) if found["numeral"] else _fraction(found)
    if found["sign"] and found["sign"] != "+":
        value = -value
    if found["han_under"] == "百":
        return value, 100 * value
    if found["percent"]:
        return value / (1000 if "‰" in found["percent"] else 100), value
    return value, None


def _amount(found: re.Match[str]) -> Fraction:
    value = value_of(found["numeral"])
    if found["half"]:
        return value + Fraction(1, 2)
    if not (written := found["tens"] or found["power"]):
        return value
    exponent = int(written.strip("{}() "))
    if abs(exponent) > _LONGEST:
        raise ValueError("too large to compute with")
    return value * Fraction(10) ** exponent if found["tens"] else value**exponent


def _fraction(found: re.Match[str]) -> Fraction:
    if found["latex"]:
        over, under = (part.strip("{} ") for part in re.findall(r"\{.*?\}|\d", found["latex"]))
        value = Fraction(over.replace(",", "")) / Fraction(under.replace(",", ""))
    elif found["word_over"]:
        value = value_of(found["word_over"]) / _DENOMINATORS[found["word_under"]]
    else:
        value = value_of(found["over"] or found["han_over"]) / value_of(found["under"] or found["han_under"])
    return value + value_of(found["whole"] or "0")


def _time(found: re.Match[str]) -> tuple[Value, Value | None]:
    """Return a time of day on a clock of 24 hours, and as it is written. A ratio such as 3:4 is read the same way."""
    hour = int(value_of(found["hour"]))
    minutes = found["minutes"] or "00"
    if words := found["han_minutes"]:
        minutes = f"{int({'半': 30, '一刻': 15, '三刻': 45}.get(words) or value_of(words)):02}"
    minutes = minutes.removesuffix(":00")

    def at(hour: int) -> Value:
        return Fraction(hour) if minutes == "00" else f"{hour}:{minutes}"  # 10:00 is 10 o'clock

    period = found["period"] or found["am_or_pm"]
    if not period:
        return at(hour), None
    is_pm = "p" in period or period in ("下午", "傍晚") or (period == "晚上" and hour != 12)  # 晚上12点 is midnight
    return at(hour % 12 + 12 * is_pm), at(hour)


def _is_sure(found: re.Match[str]) -> bool:
    numeral = found["numeral"]
    if not numeral or found[0] != numeral or re.search("[0-9]", numeral):
        return True
    if numeral.isascii():
        return numeral != "one"
    has_unit = re.match(f"{HAN_UNIT}| ?[a-z°]", found.string[found.end() : found.end() + 3])
    has_digit_and_factor = re.search("[一二两三四五六七八九][十百千万亿]|十[一二三四五六七八九]", numeral)
    return bool(has_digit_and_factor or (has_unit and numeral not in ("一", "百", "千", "万", "亿")))
