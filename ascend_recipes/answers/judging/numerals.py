"""The value of one numeral without a sign: 1,200.5, twenty-five, 2 million, 两千五 or 1.5万."""

import re
from fractions import Fraction

_BELOW_TWENTY = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ENGLISH = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_ENGLISH |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_ENGLISH |= {"a": 1}  # as in "a hundred"
_FACTORS = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "亿": 10**8}
_FACTORS |= {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_TO_DIGITS = str.maketrans("零〇一二两三四五六七八九点", "001223456789.", ", 多余")

# Patterns to build on, under re.ASCII. A repeat never gives back what it took, which keeps the time linear.
DIGITS = r"(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.)])\.\d++)"
_SPACED_DIGITS = r"\d{1,2}(?: \d{3}(?![\d/]))++(?:\.\d++)?"
_HAN_DIGIT = "[零〇一二两三四五六七八九]"
_HAN_FACTOR = "(?:[十万亿]|百(?!分[点比])|千(?![克米瓦卡焦帕伏]))"  # 千克 is a unit
_NOT_PER = "(?!(?<=[百千万亿])一[个件年月天次台人位套份斤吨米平])"  # 3万一年 is 30,000 a year
_HAN_REST = rf"(?:{_NOT_PER}{_HAN_DIGIT}|{_HAN_FACTOR}|(?<=[百千万亿零]){DIGITS})*+"
_CHINESE = (
    rf"(?:{DIGITS} ?[多余]?(?!十){_HAN_FACTOR}|{_HAN_DIGIT}|{_HAN_FACTOR}){_HAN_REST}"
    rf"(?:点{_HAN_DIGIT}++[万亿]{{0,2}})?"
)
_ONES = "(?:{})".format("|".join(_BELOW_TWENTY.split()[1:10]))
_BELOW_100 = r"(?:(?:{})(?:[- ]{}\b)?|{})\b".format("|".join(_TENS.split()), _ONES, "|".join(_BELOW_TWENTY.split()))
_FACTOR = r" ?(?:hundred|thousand|million|billion|trillion)\b"
_IN_ENGLISH = rf"(?:\b{_BELOW_100}|\ba(?= {_FACTOR})|{DIGITS}(?={_FACTOR}))(?:{_FACTOR}(?: (?:and )?{_BELOW_100})?)*+"
NUMERAL = rf"(?>{_CHINESE}|{_IN_ENGLISH}|{_SPACED_DIGITS}|{DIGITS})"


def value_of(numeral: str) -> Fraction:
    """Return the value of a text that `NUMERAL` matches."""
    factors = [word for word in _FACTORS if word in numeral]
    if not factors:
        if words := re.findall("[a-z]+", numeral):
            return Fraction(sum(_ENGLISH[word] for word in words if word != "and"))
        return Fraction(numeral.translate(_TO_DIGITS).strip() or 0)
    largest = max(factors, key=_FACTORS.__getitem__)
    times, _, rest = numeral.rpartition(largest)
    remainder = value_of(rest)
    if re.fullmatch("[1-9一二三四五六七八九]", rest):  # 两千五 is 2,500, and 两千零五 is 2,005
        remainder *= _FACTORS[largest] // 10
    return (value_of(times) if times.strip() else 1) * _FACTORS[largest] + remainder
