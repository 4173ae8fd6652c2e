"""A number in one section of a format: with decimals as `#,##0.00`, as `0.0E+00`, or as a fraction such as `# ?/?`."""

import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

from ascend_recipes.data.files.workbooks.format_tokens import PLACEHOLDERS, Unsupported, literal

# These two match the signs of a section, in which each token is one character.
_FRACTION = re.compile(r"(?:(?P<whole>[0#?][0#?,]*)[^0#?]+)?[0#?]+/(?:(?P<fixed>[1-9]\d*)|(?P<free>[0#?]+))")
_COMMAS = re.compile(r"(?<=[0#?.]),+(?P<grouping>(?=[0#?]))?")


class DigitFormat:
    """Shows numbers that are not negative."""

    def __init__(self, tokens: list[str]) -> None:
        signs = "".join(token if len(token) == 1 else " " for token in tokens)
        self._tokens, self._fraction = tokens, _FRACTION.search(signs)
        self._scale, self._is_grouped = Decimal(100) ** signs.count("%"), False
        tokens = list(tokens)
        for commas in reversed(list(_COMMAS.finditer(signs))):
            if commas["grouping"] is None:  # each comma after the digits divides by a thousand
                self._scale /= 1000 ** len(commas[0])
            else:
                self._is_grouped = True
            del tokens[commas.start() : commas.end()]
        mantissa, self._e, self._exponent = _partition(tokens, ("E+", "E-", "e+", "e-"))
        self._whole, self._point, self._decimals = _partition(mantissa, (".",))
        self._places = sum(token in PLACEHOLDERS for token in self._decimals)
        if PLACEHOLDERS.intersection(_partition(self._decimals, (".",))[2]):
            raise Unsupported

    def show(self, value: Decimal) -> str:
        value *= self._scale
        if self._fraction:
            return self._as_a_fraction(Fraction(value), self._fraction)
        if not self._e:
            return self._with_decimals(value)
        exponent = self._exponent_of(value)
        exponent = self._exponent_of(self._rounded(value.scaleb(-exponent)).scaleb(exponent))  # 9.99 may become 10.0
        sign = "-" if exponent < 0 else self._e[1].strip("-")
        power = _whole_number(self._exponent, str(abs(exponent)), is_grouped=False)
        return self._with_decimals(value.scaleb(-exponent)) + self._e[0] + sign + power

    def shows_more_than_zero(self, value: Decimal) -> bool:
        """Whether a number keeps a digit other than 0, and so its minus sign."""
        if not PLACEHOLDERS.intersection(self._tokens):
            return False
        if self._fraction:
            return self._as_a_fraction(Fraction(value), self._fraction) != self.show(Decimal(0))
        return bool(value if self._e else self._rounded(value * self._scale))

    def _rounded(self, value: Decimal) -> Decimal:
        return value.quantize(Decimal(1).scaleb(-self._places), ROUND_HALF_UP)

    def _with_decimals(self, value: Decimal) -> str:
        whole, _, decimals = f"{self._rounded(value):f}".partition(".")
        shown = _whole_number(self._whole, whole.lstrip("0"), self._is_grouped)
        if not self._point:
            return shown
        if not PLACEHOLDERS.intersection(self._whole) and self._places:  # as in .00
            shown += whole.lstrip("0")
        digits = iter(decimals.rstrip("0"))
        pieces = (
            next(digits, _padding(token)) if token in PLACEHOLDERS else literal(token) for token in self._decimals
        )
        after = "".join(pieces)
        has_decimals = decimals.rstrip("0") or "0" in self._decimals
        return shown + (self._point if has_decimals or not PLACEHOLDERS.intersection(self._whole) else "") + after

    def _exponent_of(self, value: Decimal) -> int:
        """Return the power of ten to show. With ##0.0E+0 it is a multiple of three, as engineers write it."""
        width = sum(token in PLACEHOLDERS for token in self._whole)
        if not value:
            return 0
        return value.adjusted() // width * width if width > 1 and "#" in self._whole else value.adjusted() - width + 1

    def _as_a_fraction(self, value: Fraction, form: re.Match[str]) -> str:
        if form["fixed"]:
            denominator = int(form["fixed"])
            numerator = int(value * denominator + Fraction(1, 2))
        else:
            numerator, denominator = value.limit_denominator(10 ** len(form["free"]) - 1).as_integer_ratio()
        shown = f"{numerator}/{denominator}"
        if form["whole"]:
            whole, numerator = divmod(numerator, denominator)
            shown = f"{whole:,}" if self._is_grouped else str(whole)
            if numerator:
                shown = f"{shown} {numerator}/{denominator}" if whole else f"{numerator}/{denominator}"
        before, after = self._tokens[: form.start()], self._tokens[form.end() :]
        return "".join(map(literal, before)) + shown + "".join(map(literal, after))


def _partition(tokens: list[str], separators: tuple[str, ...]) -> tuple[list[str], str, list[str]]:
    """Split tokens at the first of these separators, as `str.partition` does."""
    for place, token in enumerate(tokens):
        if token in separators:
            return tokens[:place], token, tokens[place + 1 :]
    return tokens, "", []


def _whole_number(tokens: list[str], digits: str, is_grouped: bool) -> str:
    """Put digits into the placeholders from the right, as into 000-0000. The first takes all that are left."""
    placeholders = [token for token in tokens if token in PLACEHOLDERS]
    missing = max(0, len(placeholders) - len(digits))
    figures = [*map(_padding, placeholders[:missing]), *digits]
    if is_grouped:
        for place in range(len(figures) - 4, -1, -3):
            if figures[place]:
                figures[place] += ","
    surplus = len(figures) - len(placeholders)
    pieces = iter(["".join(figures[: surplus + 1]), *figures[surplus + 1 :]])
    return "".join(next(pieces) if token in PLACEHOLDERS else literal(token) for token in tokens)


def _padding(placeholder: str) -> str:
    """Return what stands for a digit that a number lacks. The space of `?` only aligns it."""
    return "0" if placeholder == "0" else ""
