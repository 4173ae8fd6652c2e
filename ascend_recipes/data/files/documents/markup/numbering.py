"""Automatic numbers: spelling one in a list's style, and counting through the lists of a Word file."""

import re
import string
from collections import Counter
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from ascend_recipes.data.files.documents.markup import notation

_LEVELS = 9
_LARGEST = 9999  # that is spelled in letters or words
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
_HAN_DIGITS = "〇一二三四五六七八九"
_CARDINALS = """One Two Three Four Five Six Seven Eight Nine Ten Eleven Twelve Thirteen Fourteen Fifteen Sixteen
    Seventeen Eighteen Nineteen Twenty"""
_ORDINALS = "First Second Third Fourth Fifth Sixth Seventh Eighth Ninth Tenth Eleventh Twelfth"
# Styles with one sign or word for each number. Past the last, digits stand in.
_SERIES = {
    "ideographTraditional": list("甲乙丙丁戊己庚辛壬癸"),
    "ideographZodiac": list("子丑寅卯辰巳午未申酉戌亥"),
    "ideographEnclosedCircle": list("㈠㈡㈢㈣㈤㈥㈦㈧㈨㈩"),
    "decimalEnclosedCircle": [chr(ord("①") + offset) for offset in range(20)],
    "decimalEnclosedCircleChinese": list("①②③④⑤⑥⑦⑧⑨⑩"),
    "decimalEnclosedParen": [chr(ord("⑴") + offset) for offset in range(20)],
    "decimalEnclosedFullstop": [chr(ord("⒈") + offset) for offset in range(20)],
    "cardinalText": _CARDINALS.split(),
    "ordinalText": _ORDINALS.split(),
}


def spelled(number: int, style: str, left_out: Counter[str]) -> str:
    """Return a number in a style, which has Word's name. In a style that we don't know, it is in digits."""
    if style == "none":
        return ""
    if style in ("decimal", "decimalHalfWidth") or not 0 < number <= _LARGEST:
        return str(number)
    if style == "decimalZero":
        return f"{number:02}"
    if style.startswith("decimalFullWidth"):
        return "".join("０１２３４５６７８９"[int(digit)] for digit in str(number))
    if style == "ordinal":
        return f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"
    if style in _SERIES:
        return _SERIES[style][number - 1] if number <= len(_SERIES[style]) else str(number)
    if style.endswith(("erLetter", "erRoman")):
        rounds, letter = divmod(number - 1, 26)
        letters = _roman(number) if style.endswith("Roman") else string.ascii_lowercase[letter] * (rounds + 1)
        return letters.upper() if style.startswith("upper") else letters
    if style in ("chineseLegalSimplified", "ideographLegalTraditional"):
        return _han(number, "零壹贰叁肆伍陆柒捌玖" if "Simplified" in style else "零壹貳參肆伍陸柒捌玖", "拾佰仟")
    if style in ("ideographDigital", "taiwaneseDigital") or (style == "chineseCounting" and number > 99):
        return "".join(_HAN_DIGITS[int(digit)] for digit in str(number))
    if style.startswith(("chineseCounting", "taiwaneseCounting", "japaneseCounting")):
        return re.sub("^一十", "十", _han(number, "零" + _HAN_DIGITS[1:], "十百千"))
    left_out["unknown style of list number"] = 1
    return str(number)


def _roman(number: int) -> str:
    letters = ""
    for value, sign in _ROMAN.items():
        times, number = divmod(number, value)
        letters += sign * times
    return letters


def _han(number: int, digits: str, units: str) -> str:
    places = zip(reversed(str(number)), ["", *units], strict=False)
    parts = [digits[int(digit)] + ("" if digit == "0" else unit) for digit, unit in places]
    return re.sub("零+", "零", "".join(reversed(parts))).rstrip("零")


def integer(value: str | None, default: int) -> int:
    """Return the whole number that an attribute holds, or the default."""
    return int(value) if value and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value) else default


def value_of(element: Element, path: str, default: str = "") -> str:
    """Return a setting of a Word element, which is the attribute `val` of one of its children."""
    found = element.find(path)
    return default if found is None else found.get("val", default)


@dataclass(frozen=True)
class _Level:
    """How one level of a Word list is numbered."""

    start: int = 1
    style: str = "decimal"
    pattern: str = ""  # such as 第%1条
    font: str = ""
    paragraph_style: str = ""
    restarts_after: int = _LEVELS  # the deepest level that restarts it, counted from 1
    all_in_digits: bool = False
    has_a_gap: bool = True

    @classmethod
    def of(cls, level: Element) -> "_Level":
        fonts = level.find("rPr/rFonts")
        is_hidden = level.find("rPr/vanish") is not None and value_of(level, "rPr/vanish") not in ("0", "false")
        style = value_of(level, "numFmt") or value_of(level, ".//Fallback/numFmt", "decimal")
        padded = level.find(".//Choice/numFmt[@format='01, 02, 03, ...']") is not None
        return cls(
            start=integer(value_of(level, "start"), 0),
            style="decimalZero" if padded else style,
            pattern="" if is_hidden else value_of(level, "lvlText")[:100],
            font="" if fonts is None else fonts.get("ascii", ""),
            paragraph_style=value_of(level, "pStyle"),
            restarts_after=integer(value_of(level, "lvlRestart"), _LEVELS),
            all_in_digits=level.find("isLgl") is not None and value_of(level, "isLgl") not in ("0", "false"),
            has_a_gap=value_of(level, "suff") != "nothing",
        )


@dataclass
class _List:
    levels: dict[int, _Level]
    counts: dict[int, int]  # by level; lists with the same definition share them, and so go on from each other
    restarts: dict[int, int]  # by level; each holds for the list's first item there


def _levels(parent: Element, path: str) -> dict[int, _Level]:
    return {integer(level.get("ilvl"), 0): _Level.of(level) for level in parent.iterfind(path)}


class WordLists:
    """Gives each numbered paragraph of a Word file its label. Ask in the order of the text."""

    def __init__(self, numbering: Element, left_out: Counter[str]) -> None:
        self._left_out = left_out
        definitions = {one.get("abstractNumId", ""): one for one in numbering.iterfind("abstractNum")}
        by_list_style = {value_of(one, "styleLink"): key for key, one in definitions.items()}
        by_list_style.pop("", None)
        owners = {key: by_list_style.get(value_of(one, "numStyleLink"), key) for key, one in definitions.items()}
        levels = {key: _levels(one, "lvl") for key, one in definitions.items()}
        counts: dict[str, dict[int, int]] = {key: {} for key in definitions}
        self._lists: dict[str, _List] = {}
        for one in numbering.iterfind("num"):
            if (key := owners.get(value_of(one, "abstractNumId"))) is not None:
                restarts = {
                    integer(override.get("ilvl"), 0): integer(value_of(override, "startOverride"), 1)
                    for override in one.iterfind("lvlOverride[startOverride]")
                }
                own_levels = levels[key] | _levels(one, "lvlOverride/lvl")
                self._lists[one.get("numId", "")] = _List(own_levels, counts[key], restarts)

    def next_label(self, settings: dict[str, str]) -> tuple[str, int]:
        """Count a paragraph with these settings. Return its label with the gap after it, or "", and its level."""
        if (numbered := self._lists.get(settings.get("numId", ""))) is None:
            return "", 0
        levels, counts = numbered.levels, numbered.counts
        linked = (depth for depth, one in levels.items() if one.paragraph_style == settings.get("pStyle"))
        depth = integer(settings.get("ilvl"), next(linked, 0))
        if (level := levels.get(depth)) is None or not 0 <= depth < _LEVELS:
            return "", 0
        for above in range(depth):  # a level that was skipped counts as begun
            if above not in counts:
                counts[above] = numbered.restarts.pop(above, levels.get(above, _Level()).start)
        counts[depth] = numbered.restarts.pop(depth, counts.get(depth, level.start - 1) + 1)
        for below in range(depth + 1, _LEVELS):
            if depth < levels.get(below, _Level()).restarts_after:
                counts.pop(below, None)
        return self._label(level, numbered), depth

    def _label(self, level: _Level, numbered: _List) -> str:
        if level.style == "bullet":
            sign = notation.in_font(level.pattern, level.font, Counter())
            return f"- {sign} " if sign and sign in notation.BOXES else "- "

        def number(found: re.Match[str]) -> str:
            depth = int(found[1]) - 1
            named = numbered.levels.get(depth, _Level())
            style = "decimal" if level.all_in_digits and named.style != "decimalZero" else named.style
            return spelled(numbered.counts.get(depth, named.start), style.replace("bullet", "none"), self._left_out)

        label = re.sub("%([1-9])", number, level.pattern).strip()
        # Without a gap, 1.1 would join a text that starts with a number.
        return f"{label} " if label and (level.has_a_gap or label[-1].isascii()) else label
