"""Which letters a font's codes stand for, where the file names the wrong ones or none."""

import functools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from itertools import pairwise

from ascend_recipes.data.files.documents.markup import notation
from ascend_recipes.data.files.documents.pdf.drawing import Glyph

_USUAL_SCRIPTS = ("LATIN", "CJK", "HIRAGANA", "KATAKANA", "FULLWIDTH", "MATHEMATICAL", "KANGXI", "IDEOGRAPHIC")
# The width and height of the ink of OpenSymbol's signs, in hundredths of the type's size.
_OPEN_SYMBOL_INK = {
    **dict.fromkeys("☐☒", (72, 72)),
    **dict.fromkeys("≤≥×±●", (58, 58)),
    **{"☑": (78, 76), "✓": (68, 64), "✗": (47, 57), "°": (22, 22), "μ": (48, 65), "Ω": (66, 67), "Δ": (57, 67)},
    **{"α": (57, 46), "β": (43, 89), "δ": (42, 71), "λ": (52, 70), "π": (50, 48)},
}


def as_shown_if_inked(space: Glyph) -> str:
    """Return a space, or what stands for it if it has ink. Visio names a space for a sign such as an apostrophe."""
    style, ink = space.style, space.ink
    if not (style.is_embedded and style.is_painted and style.font) or abs(style.angle) > 1:
        return space.text
    if min(ink.width, ink.height) < 0.03 * style.size or ink.width > 0.99 * space.box.width:
        return space.text
    is_raised = space.y - ink.bottom > 0.35 * style.size
    return "’" if is_raised and ink.width < 0.16 * style.size else ""


def as_shown(glyph: Glyph, last: Glyph | None, following: Glyph | None) -> str:
    """Return what a letter looks like, where the file plainly names another."""
    text, style, ink = glyph.text, glyph.style, glyph.ink
    if len(text) != 1 or not style.is_painted:
        return text
    if text == "`" and re.search(rb"(?i)rupee", style.font):  # such fonts are older than the sign's own code
        return "₹"
    is_private = "\uf000" <= text <= "\uf0ff"
    family = _family_of_signs(style.font)
    is_misnamed = text <= "\xff" if "dings" in family else family and text.isascii() and text.isalpha()
    if b"OpenSymbol" in style.font and style.size and (is_private or text <= "\xff"):
        if sign := _in_open_symbol(glyph):
            return sign
        is_misnamed = text.isalpha() or (text > "\xa0" and text not in "±×÷¬·°")
    if is_private or is_misnamed:
        sign = notation.in_font(text, family, Counter())
        is_too_small = sign.isdigit() and not sign.isascii() and glyph.extent.width < 0.55 * style.size  # for a ❺
        if len(sign) == 1 and sign != text and not is_too_small:
            return sign
        starts_a_line = not last or abs(last.y - glyph.y) > style.size / 2 or abs(last.x - glyph.x) > 3 * style.size
        is_before_text = following and following.style.font != style.font and 0 < following.x - glyph.x < 4 * style.size
        return "•" if starts_a_line and is_before_text else ""
    if text.isascii() and style.is_embedded and abs(style.angle) < 1 and style.font:
        height, width = ink.height / style.size, ink.width / style.size
        if height < 0.01 < width and abs(ink.bottom - glyph.y) < 0.01 * style.size:  # it has no ink
            return " "
        if height < 0.12 and width > 2 * height and text not in "_~^`":
            return "-"
    return text


def _in_open_symbol(glyph: Glyph) -> str:
    """Return the sign that LibreOffice draws for a missing font of signs. It names only the code, so the ink tells."""
    ink = (100 * glyph.ink.width / glyph.style.size, 100 * glyph.ink.height / glyph.style.size)
    signs = (notation.in_font(glyph.text, family, Counter()) for family in ("symbol", "wingdings", "wingdings 2"))
    return next((sign for sign in signs if sign in _OPEN_SYMBOL_INK and math.dist(_OPEN_SYMBOL_INK[sign], ink) < 2), "")


@functools.cache
def _family_of_signs(font: bytes) -> str:
    """Return the usual name of a font that has signs in the places of letters, or nothing for another font."""
    found = re.match(r"(?:\w+\+)?(symbol|webdings|wingdings)\W?([23]?)", font.decode("latin-1").lower())
    return f"{found[1]} {found[2]}".strip() if found else ""


def is_known(glyph: Glyph) -> bool:
    if len(glyph.text) != 1 or glyph.text == "\ufffd":
        return False
    return glyph.is_blank or unicodedata.category(glyph.text) not in ("Cc", "Cn", "Co")


def garbled(glyphs: list[Glyph]) -> set[bytes]:
    """Return the fonts that name the wrong letters: the script changes all the time, or they are merely numbered."""
    letters = defaultdict[bytes, list[str]](list)
    for glyph in glyphs:
        if len(glyph.text) == 1 and not glyph.is_blank:
            letters[glyph.style.font].append(glyph.text)
    found = set()
    for font, text in letters.items():
        scripts = [_script(letter) for letter in text if not letter.isascii()]
        changes = sum(one != following for one, following in pairwise(scripts))
        codes = sorted(map(ord, set(text)))
        are_numbered = len(codes) > 1 and codes == list(range(ord("!"), ord("!") + len(codes))) and len(codes) < 60
        if are_numbered or (len(set(scripts)) > 3 and changes > len(scripts) / 2):
            found.add(font)
    return found


@functools.cache
def _script(letter: str) -> str:
    """Return the name of a letter's script, or nothing for the usual ones and for signs."""
    name = unicodedata.name(letter, "").partition(" ")[0]
    return name if unicodedata.category(letter)[0] in "LM" and name not in _USUAL_SCRIPTS else ""
