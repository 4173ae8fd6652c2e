"""The numbers in a text, however they are written: 1,200 and 1200.0, fourteen, 十四 or 1.5万."""

import re
import unicodedata
from decimal import Decimal

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_VALUES |= {word: value for value, word in enumerate("零一二三四五六七八九")} | {"两": 2, "〇": 0}
_FACTORS = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "亿": 10**8}
_FACTORS |= {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_ENDS_A_GROUP = ("万", "亿", "thousand", "million", "billion")

_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?"
_WORD = "|".join(sorted((word for word in _VALUES | _FACTORS if word.isascii()), key=len, reverse=True))
_HAN = "[零〇一二两三四五六七八九十百千万亿]"
_UNIT = "[个天日年月周次元块岁倍人名件位台份折米克斤吨度号点级条章]|小时|分钟|工作日|公[里斤]|美元"
_NUMBER = re.compile(
    rf"(?P<digits>{_DIGITS})(?: ?(?P<factor>[万亿]|(?:thousand|million|billion)\b))?"
    rf"|(?P<words>\b(?:{_WORD})\b(?:(?:[- ]|(?<=hundred) and )(?:{_WORD})\b)*)"
    rf"|(?:百分之)?(?P<han>{_HAN}+)(?P<unit>(?={_UNIT}))?"
)
_LIST_MARK = re.compile(r"(?m)^\s*\d{1,2}(?:[.)] |、)")


def mentioned(text: str) -> set[Decimal]:
    """Return all that may be a number in a passage."""
    return {value for found in _found(text) for value in _readings(found)}


def claimed(text: str) -> set[Decimal]:
    """Return what surely is a number in an answer: not a list's marks, nor "one" or the 十 of 十分."""
    return {_readings(found)[0] for found in _found(_LIST_MARK.sub("", text)) if _is_sure(found)}


def _found(text: str) -> list[re.Match[str]]:
    return list(_NUMBER.finditer(unicodedata.normalize("NFKC", text).lower()))


def _is_sure(found: re.Match[str]) -> bool:
    if found["han"]:
        return found[0].startswith("百分之") or (found["unit"] is not None and found["han"] != "一")
    return found["words"] != "one"


def _readings(found: re.Match[str]) -> list[Decimal]:
    if found["digits"]:
        value = Decimal(found["digits"].replace(",", ""))
        return [value * _FACTORS.get(found["factor"], 1), value]
    words = re.findall(_WORD, found["words"]) if found["words"] else list(found["han"])
    if found["han"] and not _FACTORS.keys() & words:  # digit by digit, as in a year
        return [Decimal("".join(str(_VALUES[word]) for word in words))]
    total = group = last = 0
    for word in words:
        if word in _VALUES:
            last += _VALUES[word]
        elif word in _ENDS_A_GROUP:
            total, group, last = total + (group + last or 1) * _FACTORS[word], 0, 0
        else:
            group, last = group + (last or 1) * _FACTORS[word], 0
    return [Decimal(total + group + last)]
