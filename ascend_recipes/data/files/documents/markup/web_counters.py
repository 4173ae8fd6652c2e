"""The numbers and words that a web page's styles add to its text."""

import re
from collections import Counter, defaultdict
from xml.etree.ElementTree import Element

import tinycss2

from ascend_recipes.data.files.documents.markup import notation, numbering
from ascend_recipes.data.files.documents.markup.web_styles import Style

# Word's names for the styles of numbers.
_NUMBER_STYLES = {
    "decimal": "decimal",
    "decimal-leading-zero": "decimalZero",
    "lower-roman": "lowerRoman",
    "upper-roman": "upperRoman",
    "cjk-decimal": "ideographDigital",
    "cjk-heavenly-stem": "ideographTraditional",
    "cjk-earthly-branch": "ideographZodiac",
    "simp-chinese-formal": "chineseLegalSimplified",
    **dict.fromkeys(["lower-alpha", "lower-latin"], "lowerLetter"),
    **dict.fromkeys(["upper-alpha", "upper-latin"], "upperLetter"),
    **dict.fromkeys(["cjk-ideographic", "simp-chinese-informal", "trad-chinese-informal"], "chineseCountingThousand"),
}


class Counters:
    """The counters of CSS, which number the items of lists and whatever a page's own rules say."""

    def __init__(self, left_out: Counter[str]) -> None:
        self._values: dict[str, list[int]] = defaultdict(list)  # with the innermost last
        self._scopes: list[set[str]] = [set()]  # the counters that each open element's children began
        self._left_out = left_out

    def enter(self) -> None:
        self._scopes.append(set())

    def leave(self) -> None:
        for name in self._scopes.pop():
            self._values[name].pop()

    def reset(self, name: str, value: int) -> None:
        if name in self._scopes[-1]:
            self._values[name].pop()
        self._scopes[-1].add(name)
        self._values[name].append(value)

    def add(self, name: str, step: int) -> int:
        if not self._values[name]:
            self.reset(name, 0)
        self._values[name][-1] += step
        return self._values[name][-1]

    def apply(self, style: Style) -> None:
        for setting, change, default in (("counter-reset", self.reset, 0), ("counter-increment", self.add, 1)):
            for name, value in re.findall(r"(\S+)(?:\s+(-?\d+))?", style.get(setting, "")):
                change(name, numbering.integer(value, default))

    def spelled(self, number: int, style: str) -> str:
        return numbering.spelled(number, _NUMBER_STYLES.get(style, style), self._left_out)

    def content(self, style: Style, element: Element) -> str:
        """Return the text that a rule puts before or after an element, unless it is only an ornament."""
        self.apply(style)
        parts = []
        for token in tinycss2.parse_component_value_list(style.get("content", "")):
            if token.type == "string":
                parts.append(token.value)
            elif token.type == "function" and token.lower_name in ("attr", "counter", "counters"):
                name, *kind = [one.value for one in token.arguments if one.type == "ident"] or [""]
                values = [self.spelled(value, kind[0] if kind else "decimal") for value in self._values[name] or [0]]
                joint = "".join(one.value for one in token.arguments if one.type == "string")
                shown = {"attr": element.get(name, ""), "counter": values[-1], "counters": joint.join(values)}
                parts.append(shown[token.lower_name])
        words = "".join(parts)
        return words if re.search(rf"[\w¥￥$€£%✓✔✗✘{notation.BOXES}]", words) else ""
