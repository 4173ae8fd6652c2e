"""Small PDF files, written byte by byte from the format's rules."""

import math
from itertools import takewhile


def drawn(text, left, top, size=10, angle=0, state=""):
    """A line of a PDF's page. Chinese is in a font that the file lacks. `state` holds operators, such as a colour."""
    font, data = ("F1", text.encode("cp1252")) if text.isascii() or "•" in text else ("F2", text.encode("utf-16-be"))
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    place = f"{cos:.4f} {sin:.4f} {-sin:.4f} {cos:.4f} {left} {800 - top} Tm"
    return f"q BT /{font} {size} Tf {state} {place} <{data.hex()}> Tj ET Q\n"


def box(left, top, width, height, paint="S"):
    return f"{left} {800 - top - height} {width} {height} re {paint}\n"


def table(rows, top=100, width=100, height=20):
    """A ruled table. A cell's text may have several lines. The cell "<" joins that to its left, and "^" that above."""
    parts = []
    for y, row in enumerate(rows):
        for x, text in enumerate(row):
            if text not in ("<", "^"):
                across = 1 + len(list(takewhile("<".__eq__, row[x + 1 :])))
                down = 1 + len(list(takewhile("^".__eq__, (below[x] for below in rows[y + 1 : y + 20]))))
                left, upper = 50 + width * x, top + height * y
                parts.append(box(left, upper, width * across, height * down))
                parts += [drawn(line, left + 5, upper + 13 + 12 * n) for n, line in enumerate(text.splitlines())]
    return "".join(parts)


PICTURE = "q 500 0 0 700 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q\n"
_FONTS = """<< /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>
/F2 << /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H /DescendantFonts [<< /Type /Font
/Subtype /CIDFontType0 /BaseFont /STSong-Light /CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 2 >>
/FontDescriptor << /FontBBox [0 -200 1000 800] >> >>] >>
/F3 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding << /Differences [97 /unnamed] >> >>
/F4 << /Type /Font /Subtype /Type1 /BaseFont /Symbol >>
/F5 << /Type /Font /Subtype /Type1 /BaseFont /RupeeForadian /Encoding /WinAnsiEncoding >> >>
/ExtGState << /Sheer << /ca 0.2 >> >> /Properties << /Layer 4 0 R /Shown << /Type /OCG /Name (Final) >> >>
 /XObject << /Group 5 0 R >> >>"""
LOCKED = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >>"


def pdf(path, *pages, trailer="", bookmarks=(), annotations=(), group="", group_entries=""):
    """`bookmarks` has the title and page of each, with a list of those below it. `annotations` are on the first page.

    The layer /Layer is switched off, and `/Group Do` draws `group`.
    """
    kids = " ".join(f"{6 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>", _FONTS, "<< /Type /OCG /Name (Draft) >>"]
    form = "/Subtype /Form /BBox [0 0 600 800] /Group << /S /Transparency >> /Resources 3 0 R"
    objects.append(f"<< {form} {group_entries} /Length {len(group)} >>\nstream\n{group}\nendstream")
    notes = " ".join(f"{6 + 2 * len(pages) + number} 0 R" for number in range(len(annotations)))
    for number, content in enumerate(pages):
        place = f"/Contents {len(objects) + 2} 0 R /Annots [{'' if number else notes}]"
        objects.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Resources 3 0 R {place} >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    objects += annotations
    more = f"/Outlines << {_first_of(bookmarks, objects)} >> /OCProperties << /OCGs [4 0 R] /D << /OFF [4 0 R] >> >>"
    if annotations:
        more += f" /AcroForm << /Fields [{notes}] /NeedAppearances true /DR 3 0 R /DA (/F1 10 Tf 0 g) >>"
    objects[0] = f"<< /Type /Catalog /Pages 2 0 R {more} >>"
    text, index = "%PDF-1.5\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    path.write_text(text + index + end)
    return path


def _first_of(bookmarks, objects):
    """Add the bookmarks to `objects`, and return the entry that leads to the first."""
    following = ""
    for title, page, below in reversed(bookmarks):
        entries = f"/Title <feff{title.encode('utf-16-be').hex()}> /Dest [{4 + 2 * page} 0 R /Fit]"
        objects.append(f"<< {entries} {_first_of(below, objects)} {following} >>")
        following = f"/Next {len(objects)} 0 R"
    return following.replace("Next", "First")
