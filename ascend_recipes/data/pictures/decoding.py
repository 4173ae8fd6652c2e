"""From a picture's file to its pixels as a person sees them: upright, in RGB, and on white."""

import contextlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ascend_recipes.base.commands import missing_extra
from ascend_recipes.base.console import UserError, first_line
from ascend_recipes.data.files.rows import BadRow, Embedded

MAX_PIXELS = 80_000_000  # an A3 sheet at 600 dots an inch has 70 million
MAX_RATIO = 200  # of the longer side to the shorter. Qwen's processor takes no more
TOO_MANY_PIXELS = f"a picture has more than {MAX_PIXELS:,} pixels; save it smaller"
UNREADABLE = "a picture is no JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or PDF; save it as one of those"
DAMAGED = "a picture is cut short or damaged; copy it again"

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")  # for some others, Pillow would start a program
_PIXELS_OF_A_PAGE = 2**22  # of a PDF, whose own sizes say little. That is A4 at 200 dots an inch
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF's orientations
_PDFIUM = threading.Lock()  # which must not be called from two threads at once


def count_pages(file: BinaryIO) -> int:
    """Return how many pages a PDF or a TIFF has. Any other file is one picture, even an animated one."""
    if _is_a_pdf(file):
        with _pdf(file) as pdf:
            return len(pdf)
    with _header(file, 0) as image:
        return image.n_frames if image.format == "TIFF" else 1


def checked_size(file: BinaryIO, page: int) -> tuple[int, int]:
    """Return a page's width and height once it is upright. Raise `BadRow` unless all of it can be decoded."""
    if _is_a_pdf(file):
        with _pdf(file) as pdf:
            width, height = (math.ceil(side * _scale_of(pdf[page])) for side in pdf[page].get_size())
    else:
        with _header(file, page) as image:
            width, height = _decoded_size(image)
    if max(width, height) > MAX_RATIO * min(width, height):
        raise BadRow(f"a picture is over {MAX_RATIO} times as long as it is wide; cut it into parts")
    return width, height


def _decoded_size(image: Any) -> tuple[int, int]:
    if image.format not in ("JPEG", "MPO"):
        ImageOps.exif_transpose(image, in_place=True)
        return image.size
    width, height = image.size
    image.draft(None, (1, 1))  # at an eighth of its size, which still reads every byte
    image.load()
    return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE else (width, height)


def as_seen(file: BinaryIO, page: int = 0) -> Image.Image:
    """Return a page's pixels, upright and in RGB."""
    if _is_a_pdf(file):
        with _pdf(file) as pdf:
            return pdf[page].render(_scale_of(pdf[page])).to_pil().convert("RGB")
    with _header(file, page) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)


def as_in_its_sheet(picture: Embedded) -> bytes:
    """Return the file of a workbook's picture. If the sheet crops, mirrors or turns it, that is done to it."""
    if not (any(picture.cropped) or any(picture.mirrored) or picture.degrees):
        return picture.content
    image = as_seen(io.BytesIO(picture.content))
    left, top, right, bottom = (max(0.0, share) for share in picture.cropped)
    box = (left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height)
    if box[2] - box[0] < 1 or box[3] - box[1] < 1:
        raise BadRow("a picture is cropped to nothing")
    image = image.crop(box)
    image = ImageOps.mirror(image) if picture.mirrored[0] else image
    image = ImageOps.flip(image) if picture.mirrored[1] else image
    return encoded(image.rotate(-picture.degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white"))


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    """Return the bytes of a file with these pixels, and with none of the source's metadata."""
    out = io.BytesIO()
    image.info.clear()
    image.save(out, kind, compress_level=1)
    return out.getvalue()


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would make white of every value above 255
        values = np.asarray(image, np.float32)
        white = next((level for level in (1, 255) if values.max() <= level and ";16" not in image.mode), 65_535)
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer too passes over a profile that it can't use
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(inks), screen, outputMode="RGB") or image
    return image.convert("RGB")


@contextlib.contextmanager
def _header(file: BinaryIO, page: int) -> Iterator[Any]:
    """Yield a page that is not yet decoded. Whatever goes wrong with it in the block raises `BadRow`."""
    warnings.filterwarnings("ignore", module="PIL")  # about sizes, which are checked here, and about odd metadata
    try:
        image = Image.open(file, formats=_FORMATS)
        image.seek(page)
        if image.width * image.height > MAX_PIXELS:
            raise BadRow(TOO_MANY_PIXELS)
        yield image
    except Image.DecompressionBombError:
        raise BadRow(TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise BadRow(UNREADABLE) from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each decoder raises what it likes
        raise BadRow(DAMAGED, first_line(error)) from None


def _is_a_pdf(file: BinaryIO) -> bool:
    file.seek(0)
    start = file.read(5)
    file.seek(0)
    return start == b"%PDF-"


@contextlib.contextmanager
def _pdf(file: BinaryIO) -> Iterator[Any]:
    if missing := missing_extra("documents", "pypdfium2"):
        raise UserError(f"A row's picture is a PDF, and reading it {missing}")
    import pypdfium2

    with _PDFIUM:
        try:
            with pypdfium2.PdfDocument(file) as pdf:
                pdf.init_forms()  # or what was filled into a form would not be drawn
                yield pdf
        except pypdfium2.PdfiumError as error:
            raise BadRow("a PDF is damaged, or needs a password", first_line(error)) from None


def _scale_of(page: Any) -> float:
    return math.sqrt(_PIXELS_OF_A_PAGE / max(1.0, math.prod(page.get_size())))
