"""Numbers in Chinese characters, as Excel's formats [DBNum1] and [DBNum2] show them."""

ORDINARY, FINANCIAL = "[dbnum1]", "[dbnum2]"
_DIGITS = {ORDINARY: "〇一二三四五六七八九", FINANCIAL: "零壹贰叁肆伍陆柒捌玖"}
_UNITS = {ORDINARY: "亿万千百十", FINANCIAL: "亿万仟佰拾"}
_SIZES = (10**8, 10**4, 1000, 100, 10)  # of those units


def in_digits(text: str, style: str) -> str:
    """Write each digit as a Chinese one: 2024 is 二〇二四."""
    return text.translate(str.maketrans("0123456789", _DIGITS[style]))


def in_words(number: int, style: str) -> str:
    """Write a whole number as it is spoken: 105 is 一百〇五."""
    for size, unit in zip(_SIZES, _UNITS[style], strict=True):
        if number >= size:
            high, rest = divmod(number, size)
            gap = _DIGITS[style][0] if 0 < rest < size // 10 else ""
            return in_words(high, style) + unit + gap + (in_words(rest, style) if rest else "")
    return _DIGITS[style][number]


def in_a_date(number: int, style: str) -> str:
    """Write the number of a month, a day or an hour: 12 is 十二, and not 一十二."""
    words = in_words(number, style)
    return words[1:] if words.startswith("一十") else words
