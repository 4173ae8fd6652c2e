"""What is more than a row of letters, as plain text: superscripts, subscripts, symbol fonts and formulas."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ascend_recipes.data.files.documents.markup.blocks import UNREAD_FORMULA

RAISED, LOWERED = "^", "_"
SHIFTS = {"superscript": RAISED, "subscript": LOWERED}  # as Word and Excel name them
TICKED, UNTICKED = "☑", "☐"
BOXES = "☑☐☒□"

_NEEDS_NO_SIGN = re.compile(r"st|nd|rd|th|[®™℠©°*†‡′″+]+")
_LOWERED_DIGITS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def _from(code: int, characters: str) -> dict[int, str]:
    return dict(enumerate(characters, code))


# These fonts draw their own signs for the codes of ordinary letters.
_SYMBOL_FONTS = {
    "symbol": _from(0x20, " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾")
    | _from(0x61, "αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼")
    | _from(0xA0, "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑")
    | _from(0xF1, "⟩∫"),
    "wingdings": _from(0x20, " ✎✂")
    | _from(0x28, "☎✆✉")
    | _from(0x45, "☜☞☝☟✋☺😐☹")
    | _from(0x6C, "●❍■☐☐☐☐⬧⧫◆❖⬥☒")
    | _from(0x80, "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿")
    | _from(0x9E, "·•▪○○○◉◎○▪☐▲✦★")
    | _from(0xD8, "➢")
    | _from(0xDF, "←→↑↓↖↗↙↘←→↑↓↖↗↙↘⇦⇨⇧⇩⬄⇳")
    | _from(0xFB, "✗✓☒☑"),
    "wingdings 2": _from(0x20, " ")
    | _from(0x2A, "☐")
    | _from(0x4F, "✗✓☒☑☒☒")
    | _from(0x69, "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿")
    | _from(0x97, "•●○")
    | _from(0xA2, "■☐"),
    "wingdings 3": _from(0x20, " "),
    "webdings": _from(0x20, " ") | _from(0x61, "✓") | _from(0x63, "☐") | _from(0x72, "✗"),
}
_SYMBOL_AREA = range(0xF020, 0xF100)  # where Word keeps their codes

# Word's formulas, whose parts have names. Each {part} is one term, in brackets if it needs them.
_WORD_FORMS = {
    "f": "{num}/{den}",
    "sSup": "{e}^{sup}",
    "sSub": "{e}_{sub}",
    "sSubSup": "{e}_{sub}^{sup}",
    "limLow": "{e}_{lim}",
    "limUpp": "{e}^{lim}",
}
# MathML, whose parts have places.
_WEB_FORMS = {
    "mfrac": "{}/{}",
    "mroot": "{}^(1/{})",
    **dict.fromkeys(["msup", "mover"], "{}^{}"),
    **dict.fromkeys(["msub", "munder"], "{}_{}"),
    **dict.fromkeys(["msubsup", "munderover"], "{}_{}^{}"),
}
_WORD_GROUPS = {"oMath", "r", "e", "num", "den", "sub", "sup", "deg", "lim", "fName", "box", "borderBox", "ins"}
_WEB_GROUPS = {"math", "mrow", "mstyle", "mpadded", "mspace", "semantics"}
_WORD_SEPARATORS = {"oMathPara": "; ", "eqArr": "; ", "m": "; ", "mr": ", "}


class LinePart(NamedTuple):
    """Part of a line."""

    text: str
    shift: str = ""  # RAISED, LOWERED or neither
    is_bold: bool = False


def joined(pieces: Iterable[LinePart]) -> str:
    """Return a line's text, in which nothing that is raised or lowered joins its neighbours: 10^6, x^(2)y, CO₂."""
    groups = [(shift, "".join(piece.text for piece in same)) for shift, same in groupby(pieces, lambda p: p.shift)]
    parts = []
    for number, (shift, words) in enumerate(groups):
        core = words.strip()
        before = groups[number - 1][1][-1:] if number else ""
        following = groups[number + 1][1][:2] if number + 1 < len(groups) else ""
        after = words[len(words.rstrip()) :] + following
        if not shift or not core or (shift == RAISED and _NEEDS_NO_SIGN.fullmatch(core)):
            parts.append(words)
        elif shift == LOWERED and core.isdecimal() and before.isalpha() and not after[:1].isdigit():
            parts.append(words.translate(_LOWERED_DIGITS))
        else:
            stands_alone = re.fullmatch(r"[-−]?[A-Za-z\d]+", core) and not re.match(r"[A-Za-z\d]|[.,]\d", after)
            in_brackets = re.fullmatch(r"\[[^]]*]|\([^)]*\)", core)
            parts.append(words.replace(core, shift + (core if stands_alone or in_brackets else f"({core})"), 1))
    return "".join(parts)


def all_bold(pieces: Iterable[LinePart]) -> bool:
    return all(piece.is_bold or not piece.text.strip() for piece in pieces)


def in_font(words: str, font: str, left_out: Counter[str]) -> str:
    """Return the characters that a font draws for a text. A sign that we don't know becomes [symbol]."""
    signs = _SYMBOL_FONTS.get(font.lower())
    if signs is None and not re.search("[\uf020-\uf0ff]", words):
        return words
    drawn = []
    for character in words:
        code = ord(character)
        if code in _SYMBOL_AREA or (signs and code < 0x100 and not character.isspace()):
            sign = (signs or {}).get(code % 0x100)
            if sign is None:
                left_out["symbol"] += 1
            drawn.append(sign or "[symbol]")
        else:
            drawn.append(character)
    return "".join(drawn)


class _UnknownFormError(Exception):
    pass


def formula(element: Element, left_out: Counter[str]) -> str:
    """Return a formula of Word or of MathML on one line, or else [formula]. Its tags have no namespaces."""
    try:
        return _web_formula(element) if element.tag == "math" else _word_formula(element)
    except (_UnknownFormError, IndexError, KeyError):
        return unread_formula(left_out)


def unread_formula(left_out: Counter[str]) -> str:
    """Count a formula, and return what marks the gap in its sentence."""
    left_out[UNREAD_FORMULA] += 1
    return "[formula]"


def _term(words: str) -> str:
    return words if re.fullmatch(r"[\d.]+|.|lim|max|min|log|ln|sin|cos|tan|\([^()]*\)", words) else f"({words})"


def _side_by_side(parts: list[tuple[str, bool]]) -> str:
    """Join a formula's parts, given with whether each is built up. A space keeps 1 1/2 from reading as 11/2."""
    line: list[str] = []
    was_built_up = False
    for words, is_built_up in parts:
        if not words:
            continue
        follows_a_term = was_built_up and (words[0].isalnum() or words[0] in "(√")
        if line and (follows_a_term or (is_built_up and line[-1][-1].isalnum())):
            line.append(" ")
        line.append(words)
        was_built_up = is_built_up
    return "".join(line)


def _word_formula(element: Element) -> str:
    tag = element.tag
    if tag == "t":
        return element.text or ""
    if tag.endswith("Pr") or tag.startswith(("bookmark", "comment")) or tag in ("del", "br", "lastRenderedPageBreak"):
        return ""
    children = [(child.tag, _word_formula(child)) for child in element if not child.tag.endswith("Pr")]
    parts = dict(children)
    settings = {setting.tag: setting.get("val", "") for setting in element.iterfind(f"{tag}Pr/*")}
    if tag == "r" and any(element.find(f"rPr/{name}") is not None for name in ("vanish", "strike", "dstrike")):
        raise _UnknownFormError
    if tag in _WORD_GROUPS:
        return _side_by_side([(words, name != "r") for name, words in children])
    if tag in _WORD_SEPARATORS:
        return _WORD_SEPARATORS[tag].join(words for _, words in children if words)
    if tag == "func":
        return parts["fName"] + (parts["e"] if parts["e"].startswith("(") else f"({parts['e']})")
    if tag in _WORD_FORMS and settings.get("type") != "noBar":
        return _WORD_FORMS[tag].format(**{name: _term(words) for name, words in children})
    if tag == "d":
        inside = settings.get("sepChr", "|").join(words for _, words in children)
        return settings.get("begChr", "(") + inside + settings.get("endChr", ")")
    if tag == "rad":
        return f"{_term(parts['e'])}^(1/{_term(parts['deg'])})" if parts.get("deg") else f"√({parts['e']})"
    if tag == "nary":
        limits = [sign + _term(parts[name]) for sign, name in ((LOWERED, "sub"), (RAISED, "sup")) if parts.get(name)]
        return f"{settings.get('chr', '∫')}{''.join(limits)} {parts['e']}"
    if tag == "acc":
        return _term(parts["e"]) + settings.get("chr", "\u0302")
    raise _UnknownFormError


def _web_formula(element: Element) -> str:
    tag = element.tag
    if tag in ("mi", "mn", "mo", "mtext"):
        return re.sub("[\u2061-\u2064]", " ", (element.text or "").strip())  # operators that draw nothing
    if tag == "semantics" and (source := element.findtext("annotation[@encoding='application/x-tex']")):
        return f"${source.strip()}$"
    children = [(_web_formula(child), len(child) > 0) for child in element if not child.tag.startswith("annotation")]
    if tag in _WEB_FORMS and element.get("linethickness") is None:
        return _WEB_FORMS[tag].format(*(_term(words) for words, _ in children))
    if tag == "msqrt":
        return f"√({_side_by_side(children)})"
    if tag in _WEB_GROUPS:
        return _side_by_side(children)
    raise _UnknownFormError
