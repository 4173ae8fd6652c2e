"""From the letters on a PDF's page to lines of text.

A line's places are those that it has once the page is turned so that it stands upright.
"""

import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from ascend_recipes.data.files.documents.markup import notation
from ascend_recipes.data.files.documents.pdf.drawing import UNREAD, Box, Drawing, Glyph, TextStyle
from ascend_recipes.data.files.documents.text import WIDE

IS_WIDE = re.compile(f"[{WIDE}]")

# Ligatures, and the radicals that some programs write in place of the characters that look the same.
_LOOK_ALIKES = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5]")
_RADICALS = str.maketrans(  # those that Unicode's normal form leaves, or turns into a traditional character
    "⺟⺠⻁⻄⻅⻆⻉⻋⻑⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻬⻮⻰⻳⼾",
    "母民虎西见角贝车長长门青韦页风飞食马骨鬼鱼鸟卤麦黄齐齿龙龟户",
)
_LABEL_OF_AN_ITEM = re.compile(r"\W|\(?\w{1,2}[.)、）]|第.{1,4}[条章节]|[A-Z\d]\d?(\.\d{1,2})+")
NUMBER = re.compile(r"[-−+(]?[$¥€£]?\d[\d,.]*[%)]?")
LARGER = 1.12  # times the size of the text: the type of a heading
NEAR = 3  # points. Lines or baselines that are no further apart are one, or meet
SENTENCE_ENDS = tuple(".!?:;。！？：；")

Part = tuple[float, float, str]  # of a line: its left, its right and its text


@dataclass(slots=True)
class Letter:
    text: str
    left: float
    right: float
    baseline: float
    ink: tuple[float, float]  # its left and right
    size: float
    turn: int  # quarter turns against the clock
    style: TextStyle
    follows_a_gap: bool


@dataclass(slots=True)
class Line:
    text: str
    left: float
    right: float
    baseline: float
    size: float  # of most of its letters
    turn: int
    font: bytes
    is_bold: bool
    ends_with_a_space: bool
    order: float  # of drawing
    cells: tuple[Part, ...]  # where wide gaps part it
    pieces: tuple[Part, ...]  # where any gaps part it that are wider than a space

    @property
    def parts(self) -> tuple[Part, ...]:
        """Its pieces or, if it has none, the whole line as one."""
        return self.pieces or ((self.left, self.right, self.text),)


def upright(box: Box, turn: int, drawing: Drawing) -> Box:
    """Return where a box is once the page is turned so that text with this turn stands upright."""
    width, height = drawing.width, drawing.height
    for _ in range(turn):
        box, width, height = Box(height - box.bottom, box.left, height - box.top, box.right), height, width
    return box


def letter_of(glyph: Glyph, drawing: Drawing) -> Letter:
    style, turn = glyph.style, round(glyph.style.angle / 90) % 4
    start, box, ink = Box(glyph.x, glyph.y, glyph.x, glyph.y), glyph.box, glyph.ink
    if turn:
        start, box, ink = (upright(one, turn, drawing) for one in (start, box, ink))
    inked = (ink.left, ink.right)
    return Letter(glyph.text, start.left, box.right, start.top, inked, style.size, turn, style, glyph.follows_a_gap)


def lines_of(letters: Iterable[Letter]) -> list[Line]:
    return [line_of(row) for row in rows_of(letters)]


def rows_of(letters: Iterable[Letter]) -> list[list[Letter]]:
    """Return the letters of each line."""
    rows: list[list[Letter]] = []
    anchor: Letter | None = None  # the last letter that is neither raised nor lowered
    for letter in letters:
        if not anchor or _starts_a_line(letter, anchor):
            rows.append([])
        if not anchor or not rows[-1] or letter.size > 0.88 * anchor.size:
            anchor = letter
        if not _is_under_a_ligature(letter, rows[-1]):
            rows[-1].append(letter)
    rows = [row for row in rows if any(not letter.text.isspace() for letter in row)]
    return [_from_the_left(row) for row in _with_late_parts(rows)]


def _is_under_a_ligature(letter: Letter, row: list[Letter]) -> bool:
    """Whether this is a space that takes no room, as some programs write after "fi"."""
    is_covered = letter.text == " " and len(row) > 1 and letter.left < row[-1].right - 0.1 * letter.size
    return is_covered and (row[-1].text in "ﬀﬁﬂﬃﬄ" or row[-2].left == row[-1].left)


def _starts_a_line(letter: Letter, last: Letter) -> bool:
    smaller, larger = (letter.size, last.size) if letter.size < last.size else (last.size, letter.size)
    is_beside_a_title = larger > 2 * smaller and letter.left - last.right > 3 * larger
    return letter.turn != last.turn or abs(letter.baseline - last.baseline) > 0.7 * larger or is_beside_a_title


def _with_late_parts(rows: list[list[Letter]]) -> list[list[Letter]]:
    """Put into its line what the file draws at another time: a word in another font, a label, or a price."""
    visible = ([letter for letter in row if not letter.text.isspace()] for row in rows)
    spans = [(min(letter.left for letter in row), max(letter.right for letter in row)) for row in visible]
    by_height = defaultdict[tuple[int, int], list[int]](list)
    for place, row in enumerate(rows):
        by_height[row[0].turn, round(row[0].baseline)].append(place)
    owners = list(range(len(rows)))
    for place, row in enumerate(rows):
        first, (left, right) = row[0], spans[place]
        heights = range(round(first.baseline - 0.3 * first.size), round(first.baseline + 0.3 * first.size) + 1)
        beside = [other for height in heights for other in by_height.get((first.turn, height), ()) if other != place]
        to_the_left = to_the_right = 0.6 * first.size
        ends_a_paragraph = (
            place > 0
            and spans[place - 1][1] - spans[place - 1][0] > 12 * first.size
            and abs(spans[place - 1][0] - left) < 3 * first.size
        )
        if beside and not ends_a_paragraph and NUMBER.fullmatch("".join(letter.text for letter in row).strip()):
            nearest = max((spans[other][1] for other in beside if spans[other][1] < left), default=left)
            to_the_left += left - nearest
        if right - left < 12 * first.size and not _has_a_neighbour(rows, place):
            to_the_right = 2.5 * first.size
        for other in beside:
            if left - to_the_left < spans[other][1] and right + to_the_right > spans[other][0]:
                one, another = _owner(owners, place), _owner(owners, other)
                owners[max(one, another)] = min(one, another)
    whole = defaultdict[int, list[Letter]](list)
    for place, row in enumerate(rows):
        whole[_owner(owners, place)] += row
    return list(whole.values())


def _has_a_neighbour(rows: list[list[Letter]], place: int) -> bool:
    """Whether the line that is drawn before or after this one is right above or below it, as in a column of text."""
    first = rows[place][0]
    distances = (abs(row[0].baseline - first.baseline) for row in rows[max(0, place - 1) : place + 2])
    return any(0.7 * first.size < distance < 1.9 * first.size for distance in distances)


def _owner(owners: list[int], place: int) -> int:
    while owners[place] != place:
        place = owners[place]
    return place


def _from_the_left(row: list[Letter]) -> list[Letter]:
    """Return a line's letters as they are read. An accent may step back a little, and Arabic runs the other way."""
    is_in_order = all(letter.left > last.left - 0.5 * last.size for last, letter in pairwise(row))
    if is_in_order or any(unicodedata.bidirectional(letter.text[0]) in ("R", "AL") for letter in row):
        return row
    return sorted(row, key=lambda letter: letter.left)


def line_of(row: list[Letter]) -> Line:
    visible = [letter for letter in row if not letter.text.isspace()]
    size = Counter(round(letter.size, 1) for letter in visible).most_common(1)[0][0]
    usual = next(letter for letter in visible if round(letter.size, 1) == size)
    words = [letter.style for letter in visible if letter.text.isalpha()] or [usual.style]  # not a bullet or a number
    pieces = _parts(row, 0.6)
    return Line(
        text=_text(row),
        left=visible[0].left,
        right=visible[-1].right,
        baseline=usual.baseline,
        size=size,
        turn=usual.turn,
        font=Counter(style.font for style in words).most_common(1)[0][0].rpartition(b"+")[2],
        is_bold=all(style.is_bold for style in words),
        ends_with_a_space=row[-1].text.isspace(),
        order=max(letter.style.order for letter in visible),
        cells=_cells(row, pieces),
        pieces=pieces,
    )


def _text(row: list[Letter]) -> str:
    """Return the letters with their spaces, and with what is raised or lowered kept apart."""
    gaps = [(letter.left - last.right) / max(letter.size, last.size) for last, letter in pairwise(row)]
    usual = max(0, statistics.median_low(gaps or [0]))
    spaced = [row[0].text] + [
        _space(*pair, gap, usual) + pair[1].text for pair, gap in zip(pairwise(row), gaps, strict=True)
    ]
    text = notation.joined(map(notation.LinePart, spaced, _shifts(row)))
    text = " ".join(text.translate(_RADICALS).split())
    text = re.sub(f"(?: ?{re.escape(UNREAD)})+", lambda run: run[0].partition(UNREAD)[0] + UNREAD, text)
    return _LOOK_ALIKES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)


def _space(last: Letter, letter: Letter, gap: float, usual_gap: float) -> str:
    """Return the space between two letters, if there is one. The gaps are in sizes of the type."""
    are_squares = min(last.right - last.left, letter.right - letter.left) > 0.97 * letter.size
    if gap < 0.15 and are_squares and (last.text + letter.text).isascii():
        # Some Chinese fonts give each Latin letter a whole square, so that only the ink tells.
        is_in_a_word = (last.text + letter.text).isalnum() and not (last.text + letter.text).isdigit()
        return " " if is_in_a_word and letter.ink[0] - last.ink[1] > 0.25 * letter.size else ""
    if gap <= 0.15:
        return " " if letter.follows_a_gap and (gap > 0.08 or last.text == "f") and letter.text.isascii() else ""
    is_wide = IS_WIDE.match(last.text) or IS_WIDE.match(letter.text)  # justified Chinese has gaps
    return " " if not is_wide or gap > min(0.8, usual_gap + 0.45) else ""


def _shifts(row: list[Letter]) -> Iterator[str]:
    """Yield for each letter whether it is raised or lowered, or else nothing."""
    start = [letter for letter in row[:5] if not letter.text.isspace()] or row
    base = last = max(start, key=lambda letter: letter.size)
    for letter in row:
        if letter.text.isspace():
            yield ""
            continue
        rise = (base.baseline - letter.baseline) / base.size
        is_smaller = letter.size < 0.88 * base.size
        is_close = letter.left - last.right < 0.5 * base.size
        is_a_shifted_digit = letter.text.isdigit() and base.text.isdigit() and abs(rise) > 0.25
        is_shifted = (is_smaller and (rise > 0.2 or rise < -0.06)) or is_a_shifted_digit
        is_a_bullet = letter is start[0] and not letter.text.isalnum()
        if is_close and is_shifted and not is_a_bullet:
            yield notation.RAISED if rise > 0 else notation.LOWERED
        else:
            base = letter
            yield ""
        last = letter


def _parts(row: list[Letter], gap: float) -> tuple[Part, ...]:
    """Return the parts between gaps of more than so many sizes of the type, or nothing if there is no such gap."""
    places = [place for place, letter in enumerate(row) if not letter.text.isspace()]
    gaps = [(a, b) for a, b in pairwise(places) if row[b].left - row[a].right > gap * max(row[a].size, row[b].size)]
    firsts, lasts = [places[0], *(b for _, b in gaps)], [*(a for a, _ in gaps), places[-1]]
    parts = [row[first : last + 1] for first, last in zip(firsts, lasts, strict=True)] if gaps else []
    return tuple((part[0].left, part[-1].right, _text(part)) for part in parts)


def _cells(row: list[Letter], pieces: tuple[Part, ...]) -> tuple[Part, ...]:
    if len(pieces) > 2 and all(NUMBER.fullmatch(text) for _, _, text in pieces[1:]):
        return pieces
    cells = _parts(row, 1.5) if pieces else ()
    is_an_item = len(cells) == 2 and _LABEL_OF_AN_ITEM.fullmatch(cells[0][2]) and not NUMBER.fullmatch(cells[1][2])
    return () if is_an_item else cells
