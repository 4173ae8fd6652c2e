"""A web page as the blocks that a person sees in it, with every folded panel and tab opened."""

import re
from collections import Counter
from dataclasses import replace
from xml.etree.ElementTree import Element

from selectolax.lexbor import LexborHTMLParser, LexborNode

from ascend_recipes.data.files.documents import text
from ascend_recipes.data.files.documents.markup import blocks, notation, numbering, web_styles
from ascend_recipes.data.files.documents.markup.blocks import Block, Cell
from ascend_recipes.data.files.documents.markup.notation import LinePart
from ascend_recipes.data.files.documents.markup.web_context import Context
from ascend_recipes.data.files.documents.markup.web_counters import Counters
from ascend_recipes.data.files.documents.markup.web_styles import Node, Style

_BREAK = "\x00"  # a break that is shown, unlike those of the source; the parser lets no such character through
_ICON = re.compile(r"\b(fa|bi|mdi|glyphicon|icon)-")
_ALWAYS_BLOCKS = ("table", "tr", "td", "th")
_UNREAD = dict.fromkeys(["img", "svg", "canvas"], blocks.UNREAD_PICTURE)
_UNREAD |= dict.fromkeys(["iframe", "frame", "object", "embed", "video", "audio"], blocks.UNREAD_OBJECT)


def read(source: str, left_out: Counter[str]) -> list[Block]:
    """Return the blocks of a page's main content, and count what they leave out."""
    root = LexborHTMLParser(source).root
    page = Element("html") if root is None else _element(root)
    reader = _Reader(page, left_out)
    reader.read(Node.from_html_root(page), Context(background="" if reader.styles.has_other_sheets else "white"))
    reader.end_block(Context())
    if reader.main:
        left_out["part around the main content"] += any(block.text for block in reader.blocks)
    return reader.main or reader.blocks


def _element(node: LexborNode) -> Element:
    """Return the tree that a browser builds, in the form that the selectors' library takes."""
    element = Element(node.tag or "", {name: value or "" for name, value in node.attributes.items()})
    texts: list[list[str]] = [[]]
    for child in node.iter(include_text=True):
        if child.is_element_node:
            element.append(_element(child))
            texts.append([])
        elif child.is_text_node:
            texts[-1].append(child.text_content or "")
    element.text = "".join(texts[0])
    for inner, tail in zip(element, texts[1:], strict=True):
        inner.tail = "".join(tail)
    return element


class _Reader:
    def __init__(self, page: Element, left_out: Counter[str]) -> None:
        self.blocks: list[Block] = []
        self.main: list[Block] = []
        self._left_out = left_out
        self.styles = web_styles.PageStyles(page)
        self._counters = Counters(left_out)
        self._pieces: list[LinePart] = []
        self._label = ""  # of an item whose text is still to come
        self._awaits_a_heading = False  # one that is never closed holds the paragraphs after it too
        self._rows: list[list[Cell]] = []

    def read(self, node: Node, outer: Context, is_in_a_row: bool = False) -> None:
        """Read an element with all that it holds."""
        element = node.etree_element
        styles = self.styles.of(node)
        style = styles[None]
        if self._leaves_out(node, style, outer):
            return
        context = outer.inside(element, style)
        display = style.get("display", "inline")
        if display == "none":  # until a click
            display = "inline-block" if element.tag in ("span", "a") else "block"
        is_main = context.is_in_main and not outer.is_in_main
        is_part_of_a_heading = outer.heading and self._awaits_a_heading and element.tag not in ("p", "li")
        is_inline = display.startswith(("inline", "contents")) or is_part_of_a_heading
        is_a_block = not is_inline or is_main or element.tag in _ALWAYS_BLOCKS
        gap = " " if is_in_a_row or display != "inline" else ""

        self._separate(is_a_block, gap, outer)
        self._awaits_a_heading |= bool(re.fullmatch("h[1-6]", element.tag))
        around = self.blocks, self._rows
        if is_main or element.tag in ("td", "th"):
            self.blocks = []
        if element.tag == "table":
            self._rows = []
        elif element.tag == "tr":
            self._rows.append([])
        self._read_content(node, styles, display, context)
        self._separate(is_a_block, gap, context)
        if element.tag == "table":
            self.blocks += blocks.table(self._rows)
        if is_main:
            self.main += self.blocks
        elif element.tag in ("td", "th"):
            self._add_cell(node, self.blocks)
        self.blocks, self._rows = around
        if element.tag == "li":
            self._label = ""

    def _read_content(self, node: Node, styles: dict[str | None, Style], display: str, context: Context) -> None:
        element = node.etree_element
        self._counters.apply(styles[None])
        self._counters.enter()
        self._number(element, display, context)
        self._add_generated(styles.get("before"), element, context)
        if (replacement := self._replacement(element, context)) is not None:
            self._add(replacement, replace(context, shift="", font=""))
        else:
            self._add(element.text, context)
            for child in sorted(node.iter_children(), key=lambda child: child.local_name == "tfoot"):
                self.read(child, context, display.endswith(("flex", "grid")))
                self._add(child.etree_element.tail, context)
        self._add_generated(styles.get("after"), element, context)
        self._counters.leave()

    def _separate(self, is_a_block: bool, gap: str, context: Context) -> None:
        if is_a_block:
            self.end_block(context)
        else:
            self._add(gap, context)

    def _add_cell(self, cell: Node, content: list[Block]) -> None:
        columns, rows = (numbering.integer(cell.etree_element.get(name), 1) for name in ("colspan", "rowspan"))
        rows_left = len(cell.parent.etree_siblings) - cell.parent.index  # in its group, such as the table's head
        if self._rows:
            self._rows[-1].append(Cell(content, columns, min(rows or rows_left, rows_left)))

    def _leaves_out(self, node: Node, style: Style, outer: Context) -> bool:
        """Return whether an element is not read, and count it if it has any text."""
        element = node.etree_element
        if element.tag == "script" and element.get("type", "").startswith("math/tex"):
            self._add(f"${element.text}$", outer)
        if style.get("content-role") == "none":
            return True
        if style.get("content-role") == "navigation":
            reason = "navigation block"
        elif "line-through" in style.get("text-decoration", ""):
            reason = blocks.STRUCK
        elif web_styles.is_hidden(element, style):
            if self.styles.a_click_shows(node) or self.styles.a_script_shows(element, style):
                return False
            reason = blocks.HIDDEN
        else:
            return False
        self._left_out[reason] += any(words.strip() for words in element.itertext())
        if element.tag in ("td", "th") and style.get("display") != "none":  # it keeps its place
            self._add_cell(node, [])
        return True

    def _number(self, element: Element, display: str, context: Context) -> None:
        """Start a list's count, or give an item its label."""
        step = context.list_step
        if element.tag in ("ol", "ul", "menu"):
            first = numbering.integer(element.get("start"), 1 if step > 0 else len(element.findall("li")))
            self._counters.reset("list-item", first - step)
        elif element.tag == "li":
            number = self._counters.add("list-item", step)
            number = self._counters.add("list-item", numbering.integer(element.get("value"), number) - number)
            if display != "list-item" or not re.match(r"decimal|lower|upper|cjk|\w+-chinese", context.list_style):
                self._label = "- "
            else:
                label = self._counters.spelled(number, context.list_style)
                self._label = f"{label}. " if label.isascii() else f"{label}、"

    def _add_generated(self, style: Style | None, element: Element, context: Context) -> None:
        if style and style.get("display") != "none" and (words := self._counters.content(style, element)):
            if self._label == "- " and "counter" in style["content"]:
                self._label = f"{words.strip()} "
            else:
                self._add(f" {words} " if re.search(r"\w", words) else words, context)

    def _replacement(self, element: Element, context: Context) -> str | None:
        """Return what is shown in place of an element's own content, or None if that is shown itself."""
        tag, kind = element.tag, element.get("type", "").lower()
        if tag == "br":
            return _BREAK
        if tag == "math":
            return notation.formula(element, self._left_out)
        if tag == "rt":
            return f"({''.join(element.itertext())})"
        if tag in _UNREAD:
            self._left_out[_UNREAD[tag]] += 1
            has_a_meaning = element.get("alt") != "" if tag == "img" else tag == "svg" and context.is_in_a_cell
            return blocks.PICTURE if has_a_meaning else ""
        if context.is_in_a_cell and not (element.text or len(element)) and _ICON.search(element.get("class", "")):
            return self._icon(element.get("class", ""))
        if tag == "input" and kind in ("checkbox", "radio"):
            return notation.TICKED if "checked" in element.attrib else notation.UNTICKED
        if tag == "input":
            return "" if kind in ("password", "range", "color", "image") else element.get("value", "")
        if tag == "select":
            chosen = element.findall(".//option[@selected]") or element.findall(".//option")[:1]
            return ", ".join("".join(option.itertext()).strip() for option in chosen)
        return None

    def _icon(self, classes: str) -> str:
        """Return what an icon font draws in a table's cell, where a tick is the whole value."""
        if re.search(r"-(check|ok|tick)\b", classes):
            return "✓"
        if re.search(r"-(times|close|xmark|x|remove|cross)\b", classes):
            return "✗"
        self._left_out[blocks.UNREAD_PICTURE] += 1
        return blocks.PICTURE

    def _add(self, words: str | None, context: Context) -> None:
        if words and context.is_invisible and words.strip(f" \n\t{_BREAK}{blocks.PICTURE}"):
            self._left_out[blocks.HIDDEN] += 1
        elif words:
            words = notation.in_font(words, context.font, self._left_out)
            shown = words.replace("\n", _BREAK) if context.keeps_breaks else words
            self._pieces.append(LinePart(shown, context.shift, context.is_bold))

    def end_block(self, context: Context) -> None:
        """Make a block of the text since the last one."""
        pieces, self._pieces = self._pieces, []
        words = notation.joined(pieces)
        if not words.replace(_BREAK, "").strip():
            return
        if context.is_code:
            self.blocks.append(Block("code", words.replace(_BREAK, "\n").strip("\n")))
            return
        lines = text.unwrapped(re.sub(r"[ \t\r\f]+", " ", words)).split(_BREAK)
        words = "\n".join(line.strip() for line in lines).strip()
        label = self._label
        if not words.strip(blocks.PICTURE + " \n"):
            self.blocks.append(Block("paragraph", words))
            return
        self._label = ""
        if context.heading and self._awaits_a_heading:
            self._awaits_a_heading = False
            self.blocks.append(Block("heading", label.removeprefix("- ") + words, context.heading))
        else:
            self.blocks.append(blocks.labelled(label, words, max(context.list_depth, 0), notation.all_bold(pieces)))
