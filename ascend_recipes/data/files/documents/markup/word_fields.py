"""Word's fields: references, dates, tick boxes and the like."""

import re
from collections import Counter
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from ascend_recipes.data.files.documents.markup import notation
from ascend_recipes.data.files.documents.markup.numbering import integer, value_of
from ascend_recipes.data.files.documents.markup.word_parts import is_on


@dataclass
class _Field:
    start: Element
    instruction: list[str] = field(default_factory=list)
    is_past_instruction: bool = False
    has_text: bool = False


class Fields:
    """Follows the fields that are open. Each has an instruction, which is not shown, and then a result."""

    def __init__(self) -> None:
        self._open: list[_Field] = []
        self._instructions = 0  # that are open; a field inside an instruction is not shown either

    def shown_for(self, content: Element) -> Element | None:
        """Take the next thing in a run, and return it if it is shown.

        For the end of a field that has no stored text, return an element `field`, for `drawn_by_field`.
        """
        shown = None
        mark = content.get("fldCharType") if content.tag == "fldChar" else None
        if mark == "begin":
            self._open.append(_Field(content))
            self._instructions += 1
        elif self._open and mark:
            current = self._open[-1]
            if not current.is_past_instruction:
                current.is_past_instruction = True
                self._instructions -= 1
            if mark == "end" and not self._open.pop().has_text:
                shown = Element("field", instruction="".join(current.instruction))
                shown.extend(current.start)
        elif self._open and content.tag == "instrText":
            self._open[-1].instruction.append(content.text or "")
        elif content.tag != "rPr":
            shown = content
            if self._open and (content.text or content.tag == "sym"):
                self._open[-1].has_text = True
        return None if self._instructions else shown

    def end_paragraph(self) -> None:
        """Close the instructions that are still open, so that a broken field can't hide the rest of the text."""
        if self._instructions:
            self._open, self._instructions = [], 0


def drawn_by_field(whole: Element, left_out: Counter[str]) -> str:
    """Return what Word shows for a field whose result is not stored as text."""
    if (box := whole.find("ffData/checkBox")) is not None:
        state = box.find("default") if box.find("checked") is None else box.find("checked")
        return notation.TICKED if is_on(state) else notation.UNTICKED
    if entries := whole.findall("ffData/ddList/listEntry"):
        chosen = integer(value_of(whole, "ffData/ddList/result") or value_of(whole, "ffData/ddList/default"), 0)
        return entries[chosen % len(entries)].get("val", "")
    name, _, arguments = whole.get("instruction", "").strip().partition(" ")
    name = name.upper()
    if name == "MACROBUTTON":
        return arguments.strip().partition(" ")[2]
    if name == "SYMBOL" and (symbol := re.match(r'\s*(\d{1,4})\s+\\f\s*"([^"]*)"', arguments)):
        return notation.in_font(chr(int(symbol[1])), symbol[2], left_out)
    if name == "EQ":
        return notation.unread_formula(left_out)
    if name.startswith(("AUTONUM", "LISTNUM", "SYMBOL")):
        left_out["field"] += 1
        return "[field]"
    return ""
