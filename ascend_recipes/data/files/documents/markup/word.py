"""A Word file as the blocks that a person sees in it, with its tracked changes accepted."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from ascend_recipes.data.files.documents.markup import blocks, notation, numbering, word_fields, word_parts
from ascend_recipes.data.files.documents.markup.blocks import Block, Cell
from ascend_recipes.data.files.documents.markup.notation import LinePart
from ascend_recipes.data.files.documents.markup.numbering import integer, value_of
from ascend_recipes.data.files.documents.markup.word_parts import Settings

_CHARACTERS = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_DRAWINGS = ("drawing", "pict", "object")
_UNREAD_IN_DRAWINGS = {"blip": blocks.UNREAD_PICTURE, "imagedata": blocks.UNREAD_PICTURE}
_UNREAD_IN_DRAWINGS |= {"contentPart": blocks.UNREAD_PICTURE, "chart": "chart", "relIds": "diagram"}
_NOTE_STYLES = {"footnote": "decimal", "endnote": "lowerRoman"}


def read(data: bytes, left_out: Counter[str]) -> list[Block]:
    """Return a Word file's blocks, and count what they leave out."""
    parts = word_parts.WordParts(data)
    document = parts.first("document")
    left_out["unfilled form field"] += _empty_the_placeholders(document)
    found = _Reader(parts, left_out).blocks(document, on_paper=True)
    left_out["comment"] += len(parts.first("comments").findall("comment"))
    for margin in ("header", "footer"):
        left_out[f"page {margin}"] += sum(map(_says_more_than_a_page_number, parts.all(margin)))
    return found


def _empty_the_placeholders(document: Element) -> int:
    """Remove the prompts, such as "Click here to enter text", that unfilled controls show. Return their number."""
    unfilled = [one for one in document.iter("sdt") if word_parts.is_on(one.find("sdtPr/showingPlcHdr"))]
    for control in unfilled:
        for text in control.iter("t"):
            text.text = ""
    return len(unfilled)


def _says_more_than_a_page_number(margin: Element) -> bool:
    words = "".join(text.text or "" for text in margin.iter("t"))
    return bool(re.sub(r"(?i)page|of|[第共页\d\W]", "", words)) or margin.find(".//blip") is not None


def _shown(parent: Element) -> Iterator[Element]:
    """Yield an element's children. Of something that is stored in two forms, yield one."""
    for child in parent:
        if child.tag == "AlternateContent":
            forms = (child.find(path) for path in ("Choice[drawing]", "Fallback", "Choice"))
            yield from _shown(next((form for form in forms if form is not None), child))
        else:
            yield child


def _within(parent: Element, *tags: str) -> Iterator[Element]:
    """Yield the outermost elements with these tags, whatever content controls or other wrappers hold them."""
    for child in _shown(parent):
        if child.tag in tags:
            yield child
        else:
            yield from _within(child, *tags)


@dataclass
class _Paragraph:
    """A paragraph while it is read."""

    settings: Settings
    on_paper: bool  # nothing can be behind it but the white page
    pieces: list[LinePart] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)  # the kind of each passage that was left out
    omitted_at: int = -1
    baseline: int = 0  # in half points
    following: list[Block] = field(default_factory=list)  # its text boxes

    def shift_by_position(self, run: Element, settings: Settings) -> str:
        """Return whether a run of digits was moved up or down by hand, away from the number before it."""
        position = integer(settings.get("position"), 0)
        follows_a_number = bool(self.pieces) and self.pieces[-1].text[-1:].isdigit()
        if follows_a_number and abs(position - self.baseline) >= 4 and run.findtext("t", "").lstrip("-−").isdecimal():
            return notation.RAISED if position > self.baseline else notation.LOWERED
        self.baseline = position
        return ""

    def omit(self, kind: str) -> None:
        if self.omitted_at != len(self.pieces):  # runs that follow each other are one passage
            self.omitted.append(kind)
            self.omitted_at = len(self.pieces)


class _Reader:
    def __init__(self, parts: word_parts.WordParts, left_out: Counter[str]) -> None:
        self._left_out = left_out
        self._styles = word_parts.WordStyles(parts.first("styles"))
        self._lists = numbering.WordLists(parts.first("numbering"), left_out)
        self._notes = {(note.tag, note.get("id")): note for kind in _NOTE_STYLES for note in parts.first(f"{kind}s")}
        self._note_counts: Counter[str] = Counter()
        self._cited: list[Block] = []  # notes that wait for the end of their paragraph or table
        self._fields = word_fields.Fields()

    def blocks(self, parent: Element, on_paper: bool = False) -> list[Block]:
        on_paper = on_paper and parent.find("background") is None
        found: list[Block] = []
        carried: list[LinePart] = []
        for element in _within(parent, "p", "tbl", "altChunk"):
            if element.tag == "p":
                paragraph = _Paragraph(self._styles.of_paragraph(element), on_paper, carried)
                self._read(element, paragraph)
                mark = element.find("pPr/rPr")
                joins_the_next = mark is not None and any(one.tag in ("del", "moveFrom") for one in mark)
                carried = paragraph.pieces if joins_the_next else []
                found += [] if joins_the_next else self._paragraph(element, paragraph)
                found += paragraph.following
                self._left_out.update(paragraph.omitted)
            elif element.tag == "tbl":
                found += blocks.table(self._rows(element))
            else:
                self._left_out[blocks.UNREAD_OBJECT] += 1
            if parent.tag == "document":
                found += self._cited
                self._cited = []
        return [*found, Block("paragraph", notation.joined(carried))] if carried else found

    def _paragraph(self, element: Element, paragraph: _Paragraph) -> list[Block]:
        settings = paragraph.settings
        words = notation.joined(paragraph.pieces).strip()
        self._fields.end_paragraph()
        if not words and self._styles.of_run(element.find("pPr/rPr"), settings["pStyle"]).get("vanish"):
            return []
        label, depth = self._lists.next_label(settings)
        if not words and (paragraph.omitted or not label):
            return []
        if _is_in_the_contents(element, settings, words):
            self._left_out[blocks.CONTENTS] = 1
            return []
        if level := word_parts.heading_level(settings):
            return [Block("heading", (label.removeprefix("- ") + words).strip(), level)]
        return [blocks.labelled(label, words, depth, bool(words) and notation.all_bold(paragraph.pieces))]

    def _rows(self, table: Element) -> list[list[Cell]]:
        rows = []
        above: dict[int, Cell] = {}
        for row in _within(table, "tr"):
            if row.find("trPr/del") is not None:
                self._left_out[blocks.STRUCK] += 1
                continue
            column = integer(value_of(row, "trPr/gridBefore"), 0)
            cells = [Cell([], column)] if column > 0 else []
            here = {}
            for element in _within(row, "tc"):
                width = integer(value_of(element, "tcPr/gridSpan"), 1)
                if column in above and _continues(element, "vMerge"):
                    here[column] = above[column]
                    here[column].rows += 1
                elif cells and _continues(element, "hMerge"):
                    cells[-1].columns += width
                else:
                    here[column] = Cell(self.blocks(element), width)
                    cells.append(here[column])
                column += width
            rows.append(cells)
            above = here
        return rows

    def _read(self, parent: Element, paragraph: _Paragraph) -> None:
        """Add the runs and formulas of a paragraph, or of something in it, to its pieces."""
        for child in _shown(parent):
            if child.tag == "r":
                self._read_run(child, paragraph)
            elif child.tag in ("oMath", "oMathPara"):
                paragraph.pieces.append(LinePart(notation.formula(child, self._left_out)))
            elif child.tag in ("del", "moveFrom"):
                paragraph.omit(blocks.STRUCK)
            elif child.tag == "sdt" and (box := child.find("sdtPr/checkbox")) is not None:
                self._read_tick_box(child, word_parts.is_on(box.find("checked")), paragraph)
            elif child.tag != "pPr":
                self._read(child, paragraph)

    def _read_tick_box(self, control: Element, is_ticked: bool, paragraph: _Paragraph) -> None:
        """Add a content control's box. It may be drawn with any sign of any font, so its state decides."""
        settings = self._styles.of_run(control.find("sdtContent/r/rPr"), paragraph.settings["pStyle"])
        if reason := _why_left_out(settings, paragraph):
            paragraph.omit(reason)
        else:
            paragraph.pieces.append(LinePart(notation.TICKED if is_ticked else notation.UNTICKED))

    def _read_run(self, run: Element, paragraph: _Paragraph) -> None:
        settings = self._styles.of_run(run.find("rPr"), paragraph.settings["pStyle"])
        reason = _why_left_out(settings, paragraph)
        is_only_white = reason == blocks.HIDDEN and not settings.get("vanish")  # which hides no picture or space
        shift = notation.SHIFTS.get(settings.get("vertAlign", "")) or paragraph.shift_by_position(run, settings)
        for child in _shown(run):
            if (content := self._fields.shown_for(child)) is None:
                continue
            if reason and not (is_only_white and content.tag in _DRAWINGS):
                if (content.text or "").strip() or len(content):
                    paragraph.omit(reason)
                elif is_only_white and content.tag == "t":
                    paragraph.pieces.append(LinePart(" "))
            elif content.tag.endswith("noteReference"):
                paragraph.pieces.append(LinePart(self._cite(content), is_bold=True))
            elif words := self._text(content, settings.get("font", ""), paragraph):
                paragraph.pieces.append(
                    LinePart(words, "" if content.tag in _DRAWINGS else shift, bool(settings.get("b")))
                )

    def _text(self, content: Element, font: str, paragraph: _Paragraph) -> str:
        """Return the text for one thing in a run."""
        if content.tag == "t":
            return notation.in_font((content.text or "").replace("\n", " "), font, self._left_out)
        if content.tag == "sym":
            return notation.in_font(chr(int(content.get("char", "20"), 16)), content.get("font", ""), self._left_out)
        if content.tag == "ruby":  # with its pronunciation, which is printed above it
            base, above = ("".join(t.text or "" for t in content.iterfind(f"{part}//t")) for part in ("rubyBase", "rt"))
            return f"{base}({above})"
        if content.tag == "field":
            return word_fields.drawn_by_field(content, self._left_out)
        if content.tag in _DRAWINGS:
            return self._drawing(content, paragraph)
        return _CHARACTERS.get(content.tag, "")

    def _cite(self, reference: Element) -> str:
        """Return a note's mark, and keep the note for the end of the paragraph or table."""
        kind = reference.tag.removesuffix("Reference")
        if (note := self._notes.pop((kind, reference.get("id")), None)) is None:
            return ""
        mark = ""
        if reference.get("customMarkFollows") not in ("1", "true"):
            self._note_counts[kind] += 1
            mark = f"[^{numbering.spelled(self._note_counts[kind], _NOTE_STYLES[kind], self._left_out)}]"
        words = "\n".join(block.text for block in self.blocks(note))
        self._cited.append(Block("paragraph", f"{mark}: {words}" if mark else words))
        return mark

    def _drawing(self, drawing: Element, paragraph: _Paragraph) -> str:
        """Read a drawing's text boxes, and count its pictures. Return what stands for it in the line."""
        if drawing.find("*/docPr[@hidden='1']") is not None:
            return ""
        if (embedded := drawing.find("OLEObject")) is not None:
            if embedded.get("ProgID", "").startswith("Equation"):
                return notation.unread_formula(self._left_out)
            self._left_out[blocks.UNREAD_OBJECT] += 1
            return blocks.PICTURE
        has_a_picture = False
        parts = list(_within(drawing, "txbxContent", "textpath", *_UNREAD_IN_DRAWINGS))
        for part in parts:
            if part.tag == "txbxContent":
                paragraph.following += self.blocks(part)
            elif part.tag == "textpath":
                paragraph.following.append(Block("paragraph", part.get("string", "")))
            elif part.tag != "imagedata" or part.get("id"):  # WPS gives every shape an empty one
                self._left_out[_UNREAD_IN_DRAWINGS[part.tag]] += 1
                has_a_picture = True
        self._left_out["drawn shape"] += all(part.tag == "imagedata" and not part.get("id") for part in parts)
        floats = any(one.tag == "anchor" or "absolute" in one.get("style", "") for one in drawing)
        return blocks.PICTURE if has_a_picture and not floats else ""


def _why_left_out(run: Settings, paragraph: _Paragraph) -> str:
    if run.get("strike") or run.get("dstrike"):
        return blocks.STRUCK
    is_shaded = run.get("shd") or run.get("highlight", "none") != "none" or paragraph.settings.get("shd")
    is_white_on_white = run.get("color", "").upper() == "FFFFFF" and paragraph.on_paper and not is_shaded
    is_blacked_out = run.get("highlight") == "black" and run.get("color", "auto") in ("auto", "000000")
    return blocks.HIDDEN if run.get("vanish") or is_white_on_white or is_blacked_out else ""


def _continues(cell: Element, merge: str) -> bool:
    return cell.find(f"tcPr/{merge}") is not None and value_of(cell, f"tcPr/{merge}") != "restart"


def _is_in_the_contents(paragraph: Element, settings: Settings, words: str) -> bool:
    """Return whether a paragraph is a line of the table of contents, by its style, its page number and its link."""
    has_the_style = bool(re.fullmatch(r"toc \d", settings.get("name", "")))
    has_a_page = words[-1:].isdigit() and paragraph.find(".//r/tab") is not None
    if not has_the_style and not has_a_page:
        return False
    links = [one.get("anchor") or one.text or "" for one in paragraph.iter() if one.tag in ("hyperlink", "instrText")]
    return (has_the_style and has_a_page) or any("_Toc" in link for link in links)
