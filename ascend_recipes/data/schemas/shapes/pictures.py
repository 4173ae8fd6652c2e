"""Whether a row brings a picture, a sound or a film. Trained without it, the model would learn to invent its answer."""

import re
from typing import Any

from ascend_recipes.data.files.rows import WPS_PICTURE
from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.shapes.values import is_empty, means_nothing, structure_in

_COLUMN = re.compile(
    r"""(image|img|picture|photo|screenshot|audio|video)s?(path|file|url|name|bytes|base64)?s?\d*
    |.{0,4}(图片|圖片|图像|圖像|照片|截图|截圖|画像)(路径|地址|链接|文件|文件名|名称)?\d*""",
    re.VERBOSE,
)
_DECORATION = re.compile("avatar|icon|logo|头像|图标")
_SUFFIX = r"\.(?:png|jpe?g|jfif|gif|bmp|webp|tiff?|heic|avif|wav|mp3|m4a|flac|ogg|amr|mp4|mov|avi|mkv|webm)"
# A name may have spaces and brackets, as in "IMG 001 (2).jpg". A sentence's marks show that it is only mentioned.
_FILE = rf"[^\n,;|，；。？！?!<>\"]{{1,1000}}{_SUFFIX}(?:\?\S*| ?\(http[^)]*\))?"
_FILES = re.compile(rf"\[?(?:[\s\"']*(?>{_FILE})[\s\"']*[,;|，；、]?)+\]?", re.IGNORECASE)
_HAS_A_SUFFIX = re.compile(_SUFFIX, re.IGNORECASE)
# As an address; as PNG and JPEG in base64; and as the formula that a sheet leaves in a CSV file.
_ENCODED = re.compile(f"data:(image|audio|video)/|iVBORw0KGgo|/9j/4|{WPS_PICTURE.pattern}")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*", b"ID3", b"fLaC", b"OggS")
_MEDIA_TYPE = re.compile("(image|audio|video)($|[/_])")
_PLACES = {"url", "path", "source", "data", "upload_file_id"}
_PLACEHOLDER = re.compile(
    rf"""\A\s*<(image|audio|video)>(?!\s*(标签|元素|tag|element)) | <(image|audio|video)>\s*\Z
    | <img>[^<>]{{1,500}}{_SUFFIX}</img> | \A\s*<img\s[^<>]*src= | <img\s[^<>]{{0,2000}}>\s*\Z
    | !\[[^][\n]{{0,200}}\]\(\S | \[(图片|圖片|语音|视频)\]""",
    re.VERBOSE,
)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)  # in which such a mark is what the question is about
_LONGEST_LIST = 5_000  # characters of a cell that lists files
_MOST_WORDS = 4  # in a bare file name that stands for a question; with more, it is a sentence that ends in one


def is_named_for_them(column: str) -> bool:
    """Whether a column's name says that it holds pictures, sounds or films."""
    return bool(_COLUMN.fullmatch(normalise(column).rpartition(".")[2]))


def is_named_for_sound_or_film(column: str) -> bool:
    return is_named_for_them(column) and bool(re.match("audio|video", normalise(column).rpartition(".")[2]))


def is_decoration(column: str) -> bool:
    """Whether a column's name shows that its pictures have nothing to do with the answer."""
    return bool(_DECORATION.search(normalise(column)))


def is_filled(value: Any) -> bool:
    return not (is_empty(value) or means_nothing(value) or value in ("[]", False, "否"))


def holds_one(value: Any) -> bool:
    """Whether a cell is such a file's path, address or content, or is a list or an object that holds one."""
    if isinstance(value, str):
        if _ENCODED.match(value):
            return True
        if (inner := structure_in(value)) is not value:
            return holds_one(inner)
        return len(value) < _LONGEST_LIST and bool(_HAS_A_SUFFIX.search(value) and _FILES.fullmatch(value))
    if isinstance(value, dict):
        if _MEDIA_TYPE.match(str(value.get("type") or value.get("mime_type"))) and value.keys() & _PLACES:
            return True
        return any(holds_one(inner) for key, inner in value.items() if not is_decoration(str(key)))
    if isinstance(value, list):
        return any(map(holds_one, value))
    return isinstance(value, bytes) and value.startswith(_SIGNATURES)


def is_the_question(value: Any) -> bool:
    """Whether a question's cell is nothing but such a file. "How do I open a.png" is a question."""
    if not isinstance(value, str) or not holds_one(value):
        return False
    if _ENCODED.match(value) or re.match(r"[^\s/\\]{0,12}[/\\]", value):
        return True
    return len(value.split()) < _MOST_WORDS and not re.search("怎|如何|什么|为何|打开|请|能否|无法|失败|[把将]", value)


def has_a_placeholder(question: str) -> bool:
    """Whether a question marks the place of a picture, as trainers, ticket systems and chats' exports do."""
    if "<" not in question and "[" not in question:
        return False
    return bool(_PLACEHOLDER.search(_CODE.sub("code", question)))
