"""Workbooks with pictures in them, in each of the three ways in which people put them there."""

import io
import zipfile

import xlsxwriter
from PIL import Image

WAYS = ("floating", "in cells", "wps")
_SCHEMAS = "http://schemas.openxmlformats.org"
_WPS_IMAGES = (
    f'<etc:cellImages xmlns:xdr="{_SCHEMAS}/drawingml/2006/spreadsheetDrawing" '
    f'xmlns:r="{_SCHEMAS}/officeDocument/2006/relationships" xmlns:a="{_SCHEMAS}/drawingml/2006/main" '
    'xmlns:etc="http://www.wps.cn/officeDocument/2017/etCustomData">{}</etc:cellImages>'
)
_WPS_IMAGE = (
    '<etc:cellImage><xdr:pic><xdr:nvPicPr><xdr:cNvPr id="{0}" name="ID_{0}"/></xdr:nvPicPr>'
    '<xdr:blipFill><a:blip r:embed="rId{0}"/></xdr:blipFill></xdr:pic></etc:cellImage>'
)
_LINKS = f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{{}}</Relationships>'
_LINK = (
    f'<Relationship Id="rId{{0}}" Type="{_SCHEMAS}/officeDocument/2006/relationships/image" Target="media/{{0}}.png"/>'
)


def as_png(image):
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def with_pictures(path, way, header, rows):
    """A cell of `rows` is a text, a picture or None. WPS's parts are as in wps.cn's `cellImages` schema."""
    of_wps = []
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.set_column_pixels(0, len(header), 220)
        sheet.write_row(0, 0, header)
        for number, cells in enumerate(rows, 1):
            sheet.set_row_pixels(number, 420)
            for column, cell in enumerate(cells):
                if not isinstance(cell, Image.Image):
                    sheet.write(number, column, cell)
                elif way == "wps":
                    of_wps.append(as_png(cell))
                    formula = f'DISPIMG("ID_{len(of_wps)}",1)'
                    sheet.write_formula(number, column, f"=_xlfn.{formula}", None, f"={formula}")
                else:
                    put = sheet.insert_image if way == "floating" else sheet.embed_image
                    put(number, column, "scan.png", {"image_data": io.BytesIO(as_png(cell))})
    if of_wps:
        numbers = range(1, len(of_wps) + 1)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("xl/cellimages.xml", _WPS_IMAGES.format("".join(map(_WPS_IMAGE.format, numbers))))
            archive.writestr("xl/_rels/cellimages.xml.rels", _LINKS.format("".join(map(_LINK.format, numbers))))
            for number, content in zip(numbers, of_wps, strict=True):
                archive.writestr(f"xl/media/{number}.png", content)
    return path
