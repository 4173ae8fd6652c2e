"""Small Word files, written byte by byte from the format's rules."""

import zipfile
from xml.sax.saxutils import escape

from ascend_recipes.data.files.documents import formats

_NAMESPACES = """xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"
xmlns:w14="http://schemas.microsoft.com/office/word/2010/wordml"
xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"
xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"
xmlns:wp="http://schemas.openxmlformats.org/drawingml/2006/wordprocessingDrawing"
xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"
xmlns:c="http://schemas.openxmlformats.org/drawingml/2006/chart"
xmlns:o="urn:schemas-microsoft-com:office:office"
"""
_STYLES = """<w:style w:type="paragraph" w:styleId="h"><w:name w:val="heading 1"/></w:style>
<w:style w:type="paragraph" w:styleId="own"><w:name w:val="章标题"/>
<w:pPr><w:outlineLvl w:val="1"/></w:pPr></w:style>"""
_BULLETS = """<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0"><w:numFmt w:val="bullet"/></w:lvl>
</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>"""


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{escape(text)}</w:t></w:r>'


def line(*parts, properties=""):
    """A paragraph of these parts. One that is no XML becomes a run."""
    content = "".join(part if part.startswith("<") else run(part) for part in parts)
    return f"<w:p><w:pPr>{properties}</w:pPr>{content}</w:p>"


def in_list(number, level=0):
    return f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{number}"/></w:numPr>'


def paragraph(text, style=""):
    named = f'<w:pStyle w:val="{style}"/>' if style else ""
    return line(run(text), properties=in_list(1) if style == "item" else named)


def cell(text, properties=""):
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(text)}</w:tc>"


def table(*rows):
    lines = ("".join(one if one.startswith("<w:tc>") else cell(one) for one in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{cells}</w:tr>' for cells in lines)}</w:tbl>"


def word(path, *parts, styles="", numbering="", **other_parts):
    contents = {"document": f"<w:body>{''.join(parts)}</w:body>", "styles": _STYLES + styles}
    contents |= {"numbering": _BULLETS + numbering, **other_parts}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(f"word/{name}.xml", f"<w:{name} {_NAMESPACES}>{content}</w:{name}>")
    return path


def read(path):
    """A document's blocks of Markdown, and what its notice says was left out."""
    notices = []
    kind = formats.kind_of(path.read_bytes(), path.suffix)
    content = path.read_text("utf-8") if kind == formats.HTML else path.read_bytes()
    (page,) = formats.pages(str(path), kind, content, notices.append)
    return page.markdown.strip().split("\n\n"), "".join(notices).removeprefix(f"Left out of {path}: ").rstrip(".")
