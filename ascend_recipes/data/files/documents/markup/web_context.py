"""What an element of a web page passes on to the text inside it."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any
from xml.etree.ElementTree import Element

import tinycss2.color3

from ascend_recipes.data.files.documents.markup import notation
from ascend_recipes.data.files.documents.markup.web_styles import Style

_LIST_TYPES = {"1": "decimal", "a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman"}


@dataclass(frozen=True, slots=True)
class Context:
    """Where a text stands, and how it is set."""

    heading: int = 0
    list_depth: int = -1
    list_style: str = "disc"
    list_step: int = 1
    shift: str = ""
    font: str = ""
    is_bold: bool = False
    keeps_breaks: bool = False
    is_code: bool = False
    is_in_main: bool = False
    is_in_a_cell: bool = False
    colour: str = ""
    background: str = ""  # nothing, if it is not known

    @property
    def is_invisible(self) -> bool:
        """Whether text has the very colour of what lies behind it."""
        colour = _parsed_colour(self.colour)
        return isinstance(colour, tuple) and colour == _parsed_colour(self.background)

    def inside(self, element: Element, style: Style) -> "Context":
        """Return the context within an element that has this one around it."""
        changes: dict = {}
        if re.fullmatch("h[1-6]", element.tag):
            changes["heading"] = int(element.tag[1])
        if element.tag in ("ol", "ul", "menu"):
            changes |= {"list_depth": self.list_depth + 1, "list_step": -1 if "reversed" in element.attrib else 1}
        if element.tag == "main" or element.get("role") == "main":
            changes["is_in_main"] = True
        if element.tag in ("td", "th"):
            changes["is_in_a_cell"] = True
        if colour := style.get("color") or element.get("color"):
            changes["colour"] = colour
        if element.tag == "a" and "color" not in style:  # a link has a colour of its own
            changes["colour"] = ""
        background = style.get("background") or element.get("bgcolor") or element.get("background")
        if background and background not in ("none", "transparent"):
            changes["background"] = background
        if element.tag == "pre":
            changes["is_code"] = True
        if "list-style-type" in style:
            named = [word for word in style["list-style-type"].split() if word not in ("inside", "outside")]
            changes["list_style"] = named[0] if named else self.list_style
        if changes.get("list_style", "decimal") == "decimal" and element.tag in ("ol", "li"):
            changes["list_style"] = _LIST_TYPES.get(element.get("type", ""), changes.get("list_style", self.list_style))
        if shift := _shift(element, style):
            changes["shift"] = shift
        if font := style.get("font-family") or element.get("face"):
            changes["font"] = font.split(",")[0].strip("'\" ")
        if "font-weight" in style:
            changes["is_bold"] = bool(re.match("bold|[6-9]00", style["font-weight"]))
        if "white-space" in style:
            changes["keeps_breaks"] = style["white-space"].startswith("pre")
        return replace(self, **changes) if changes else self


@functools.lru_cache(256)
def _parsed_colour(text: str) -> Any:
    return tinycss2.color3.parse_color(text) if text else None


def _shift(element: Element, style: Style) -> str:
    """Return whether an element is raised or lowered in its line, as the cents of a price often are."""
    place = style.get("vertical-align", "")
    if element.tag in ("sup", "sub") or style.get("display", "inline").startswith("inline"):
        if element.tag == "sub" or place == "sub":
            return notation.LOWERED
        is_small_and_high = place in ("top", "text-top") and "font-size" in style and (element.text or "").isdecimal()
        if element.tag == "sup" or place == "super" or is_small_and_high:
            return notation.RAISED
    return ""
