"""How a Word file stores its text: its XML parts, and the settings that its styles give."""

import functools
import io
import re
import zipfile
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ascend_recipes.data.files.documents.markup.numbering import integer, value_of

Settings = dict[str, str]  # by the names of Word's elements; a switch that is off has ""

_SWITCHES = ("vanish", "strike", "dstrike", "b")
_LONGEST_CHAIN = 50  # of styles that are based on each other


class WordParts:
    """A Word file's XML, with tags and attributes under their names alone. Both of its dialects then read alike."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._names = sorted(self._archive.namelist())

    def all(self, stem: str) -> list[Element]:
        """Return the parts such as word/header.xml and word/header2.xml."""
        return [self._parsed(name) for name in self._names if re.fullmatch(rf"word/{stem}\d*\.xml", name)]

    def first(self, stem: str) -> Element:
        """Return a part, which is empty if the file lacks it."""
        return next(iter(self.all(stem)), Element(stem))

    def _parsed(self, name: str) -> Element:
        with self._archive.open(name) as part:
            root = ElementTree.parse(part).getroot()
        for element in root.iter():
            element.tag = _local_name(element.tag)
            if attributes := element.items():
                element.attrib = {_local_name(key): value for key, value in attributes}
        return root


@functools.lru_cache(4096)
def _local_name(name: str) -> str:
    return name.rpartition("}")[2]


def is_on(element: Element | None) -> bool:
    """Return whether a switch is there, and is not turned off."""
    return element is not None and element.get("val") not in ("0", "false", "off")


def own_settings(properties: Element | None) -> Settings:
    """Return what a paragraph's or a run's properties say themselves."""
    settings = {}
    for setting in () if properties is None else properties:
        if setting.tag in _SWITCHES:
            settings[setting.tag] = "on" if is_on(setting) else ""
        elif setting.tag == "numPr":
            settings |= own_settings(setting)
        elif setting.tag == "rFonts":
            if font := setting.get("ascii") or setting.get("asciiTheme"):
                settings["font"] = font
        elif setting.tag == "shd":
            is_plain = setting.get("val", "clear") in ("clear", "nil")
            is_white = is_plain and setting.get("fill", "auto").upper() in ("AUTO", "FFFFFF")
            settings["shd"] = "" if is_white else "on"
        else:
            settings[setting.tag] = setting.get("val", "")
    return settings


class WordStyles:
    """Works out the settings that hold for a paragraph or a run: the defaults, then its styles', then its own."""

    def __init__(self, styles: Element) -> None:
        self._styles = {style.get("styleId", ""): style for style in styles.iterfind("style")}
        normal = styles.find("style[@type='paragraph'][@default='1']")
        self._normal = "" if normal is None else normal.get("styleId", "")
        self._run_defaults = own_settings(styles.find("docDefaults/rPrDefault/rPr"))
        self._inherited = functools.cache(self._inherit)

    def of_paragraph(self, paragraph: Element) -> Settings:
        own = own_settings(paragraph.find("pPr"))
        style = own.get("pStyle", self._normal)
        return {"pStyle": style} | self._inherited(style, "pPr") | own

    def of_run(self, properties: Element | None, paragraph_style: str) -> Settings:
        own = own_settings(properties)
        by_paragraph = self._inherited(paragraph_style, "rPr")
        by_character = self._inherited(own.get("rStyle", ""), "rPr")
        # A switch that both styles turn on is off again.
        toggled = {name: "" for name in ("vanish", "strike", "b") if by_paragraph.get(name) and by_character.get(name)}
        return self._run_defaults | by_paragraph | by_character | toggled | own

    def _inherit(self, style_id: str, kind: str) -> Settings:
        settings: Settings = {}
        for _ in range(_LONGEST_CHAIN):
            if (style := self._styles.get(style_id)) is None:
                break
            own = own_settings(style.find(kind))
            if kind == "pPr":
                own = _implied_by_name(value_of(style, "name").lower()) | own
            settings = own | settings
            style_id = value_of(style, "basedOn")
        return settings


def _implied_by_name(name: str) -> Settings:
    if heading := re.fullmatch(r"heading ?([1-9])", name):
        return {"outlineLvl": str(int(heading[1]) - 1), "name": name}
    return {"outlineLvl": "0", "name": name} if name == "title" else {"name": name}


def heading_level(settings: Settings) -> int:
    """Return a paragraph's level as a heading, from 1 to 6, or 0 if it is none."""
    level = integer(settings.get("outlineLvl"), 9) + 1
    return level if 1 <= level <= 6 else 0
