"""How a web page's elements are shown, by the browser's defaults and by the page's own style elements.

Style sheets in other files are never opened. The page is taken to be on a wide screen.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any
from xml.etree.ElementTree import Element

import cssselect2
import tinycss2

Style = dict[str, str]

# `content-role` is our own property. It marks what is no text at all, and what lies around the content.
_DEFAULTS = """
address, article, aside, blockquote, body, caption, center, dd, details, dialog, div, dl, dt, fieldset, figcaption,
figure, footer, form, h1, h2, h3, h4, h5, h6, header, hgroup, hr, legend, main, menu, ol, p, pre, section, summary,
table, td, th, tr, ul { display: block }
li { display: list-item }
button, input, label, select, textarea { display: inline-block }
[hidden][hidden], dialog { display: none }
s, strike, del { text-decoration: line-through }
b, strong { font-weight: bold }
pre, textarea { white-space: pre }
ol { list-style-type: decimal }
ul, menu { list-style-type: disc }
head, title, script, style, noscript, template, datalist, rp, input[type=hidden], a.headerlink, a.anchor,
sup.reference, .katex-html, .MathJax_Preview, .material-icons, .material-symbols-outlined { content-role: none }
nav, [role=navigation], header ul, body > header:not(:has(h1)), body > footer { content-role: navigation }
"""
# The common frameworks' own rules, since those are in files that we don't open.
_FRAMEWORKS = """
.sr-only, .visually-hidden, .screen-reader-text, .hide, .layui-hide, .d-none:not([class*=-block], [class*=-flex],
[class*=-inline], [class*=-table]), .hidden:not([class*=":"]) { display: none }
.invisible { visibility: hidden }
.line-through, .text-decoration-line-through { text-decoration: line-through }
.list-unstyled, .list-none { list-style-type: none }
.d-block, .block { display: block }
.d-flex, .flex { display: flex }
"""
_ALIASES = {"text-decoration-line": "text-decoration", "list-style": "list-style-type"}
_ALIASES |= dict.fromkeys(["background-color", "background-image"], "background")
_PROPERTIES = """display visibility text-decoration vertical-align font-weight font-family font-size white-space opacity
    list-style-type left text-indent content content-role counter-reset counter-increment color background"""
_READ = frozenset(_PROPERTIES.split())
_PANEL = re.compile(r"(?i)(accordion|tab|faq|fold)s?[-_]*(pane|content|body)|collaps|answer")
_HANDLE = re.compile(r"(?i)question|toggle|trigger|collapsible|(accordion|faq|collapse)[-_]*(head|title|button|btn)")
_MESSAGE = re.compile(r"(?i)error|success|alert|toast|loading")  # which a form's button shows
_LOOKS_AT_SIBLINGS = re.compile(r"~(?!=)|-of-type|:has\(")
_FARTHEST_SIBLING = 500
_POINTERS = ("aria-controls", "data-target", "data-bs-target", "href", "onclick")


class Node(cssselect2.ElementWrapper):
    """An element as selectors see it. The library would keep a list of all earlier siblings for each one."""

    @property
    def previous_siblings(self) -> Iterator["Node"]:
        sibling = self.previous
        while sibling is not None and self.index - sibling.index <= _FARTHEST_SIBLING:
            yield sibling
            sibling = sibling.previous


@dataclass(frozen=True)
class _Declaration:
    rank: int  # the highest holds, before specificity counts
    name: str
    value: str


def _declarations(source: Any, rank: int) -> list[_Declaration]:
    found = []
    for one in tinycss2.parse_blocks_contents(source):
        if one.type == "declaration" and (name := _ALIASES.get(one.lower_name, one.lower_name)) in _READ:
            value = tinycss2.serialize(token for token in one.value if token.type != "comment").strip()
            keeps_case = name.startswith(("content", "counter"))
            found.append(_Declaration(rank + 2 * one.important, name, value if keeps_case else value.lower()))
    return found


def _holds_on_a_wide_screen(media: str) -> bool:
    queries = media.lower().split(",")
    return any(not re.search(r"print|speech|max-|width\s*<|portrait|prefers-|not\s+screen", one) for one in queries)


def _is_a_group_that_holds(rule: Any) -> bool:
    is_a_group = rule.type == "at-rule" and rule.content and rule.lower_at_keyword in ("media", "layer", "supports")
    return bool(is_a_group) and _holds_on_a_wide_screen(tinycss2.serialize(rule.prelude))


class PageStyles:
    """Gives each element's style, and tells whether a person can get to see it."""

    def __init__(self, page: Element) -> None:
        self._matcher = cssselect2.Matcher()
        self._shown_in_some_state: set[str] = set()  # classes and ids, as in `.open .text { display: block }`
        self._add(tinycss2.parse_stylesheet(_DEFAULTS + _FRAMEWORKS), rank=0)
        self._pointed_at: set[str] = set()
        self._has_scripts = False
        self._length = _length_of(page)
        # Without these, we know what lies behind each text.
        self.has_other_sheets = any("stylesheet" in link.get("rel", "").lower() for link in page.iter("link"))
        for element in page.iter():
            if element.tag == "style" and _holds_on_a_wide_screen(element.get("media", "")):
                self._add(tinycss2.parse_stylesheet(element.text or ""), rank=1)
            self._has_scripts |= element.tag == "script" or "onclick" in element.attrib
            for name in _POINTERS:
                if (target := element.get(name)) and (name != "href" or target.startswith("#")):
                    self._pointed_at.update(re.findall(r"[\w-]+", target))

    def _add(self, rules: Iterable[Any], rank: int) -> None:
        for rule in rules:
            if rule.type == "qualified-rule":
                self._add_rule(tinycss2.serialize(rule.prelude), _declarations(rule.content, rank), rank)
            elif _is_a_group_that_holds(rule):
                self._add(tinycss2.parse_rule_list(rule.content), rank)

    def _add_rule(self, selectors: str, declarations: list[_Declaration], rank: int) -> None:
        style = {one.name: one.value for one in declarations}
        is_only_about_type = all(name.startswith("font") for name in style)
        if not style or (is_only_about_type and _LOOKS_AT_SIBLINGS.search(selectors)):  # slow, and of no use to us
            return
        if rank and (style.get("display", "none") != "none" or style.get("visibility") == "visible"):
            self._note_states(selectors)
        with contextlib.suppress(cssselect2.SelectorError):  # a browser, too, passes over what it does not understand
            for selector in cssselect2.compile_selector_list(selectors):
                self._matcher.add_selector(selector, declarations)

    def _note_states(self, selectors: str) -> None:
        for selector in selectors.split(","):
            if re.search(r"(?i)active|open|show|expand|current|selected|:checked|:target|:hover|\.(in|on)\b", selector):
                subject = re.split(r"[\s>+~]+", selector.strip())[-1]
                self._shown_in_some_state.update(re.findall(r"[.#]([\w-]+)", subject))

    def of(self, element: Node) -> dict[str | None, Style]:
        """Return the styles of an element, under None, and of its `before` and `after`. Nothing is inherited yet."""
        matches = self._matcher.match(element)
        found = [(one, pseudo) for _, _, pseudo, declarations in matches for one in declarations]
        if inline := element.etree_element.get("style"):
            found += [(one, None) for one in _declarations(inline, rank=2)]
        styles: dict[str | None, Style] = {None: {}}
        for one, pseudo in sorted(found, key=lambda pair: pair[0].rank):
            styles.setdefault(pseudo, {})[one.name] = one.value
        return styles

    def a_script_shows(self, element: Element, style: Style) -> bool:
        """Return whether a hidden element is the page's article, which is veiled until it has loaded."""
        is_veiled = style.get("visibility") == "hidden" and style.get("display") != "none"
        is_wechats = element.get("id") == "js_content"  # also on a page that was saved without its scripts
        return is_veiled and (is_wechats or (self._has_scripts and 2 * _length_of(element) > self._length))

    def a_click_shows(self, element: Node) -> bool:
        """Return whether a hidden element is a folded panel or a tab."""
        attributes = element.etree_element.attrib
        if attributes.get("role") in ("tabpanel", "region") or attributes.get("hidden") == "until-found":
            return True
        if _MESSAGE.search(f"{attributes.get('class')} {element.id} {attributes.get('role')}"):
            return False
        if element.id in self._pointed_at or _PANEL.search(attributes.get("class", "")):
            return True
        if not self._shown_in_some_state.isdisjoint([*element.classes, element.id]):
            return True
        return self._has_scripts and element.previous is not None and _is_a_handle(element.previous.etree_element)


def _length_of(element: Element) -> int:
    texts = (one.text for one in element.iter() if one.tag not in ("script", "style"))
    return sum(len(text.strip()) for text in chain(texts, (one.tail for one in element.iter())) if text)


def _is_a_handle(element: Element) -> bool:
    """Return whether an element looks like one that unfolds the next: a button, or a question."""
    if element.tag in ("button", "dt") or "onclick" in element.attrib or "aria-expanded" in element.attrib:
        return True
    if _HANDLE.search(element.get("class", "")):
        return True
    return bool(re.search(r"[?？]\W{0,9}$", "".join(element.itertext()).rstrip()[-10:]))


def is_hidden(element: Element, style: Style) -> bool:
    """Return whether a style hides an element with all that it holds."""
    if element.tag in ("html", "body"):  # only until a script has run
        return False
    if style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse"):
        return True
    if any(re.match(r"-\d{4,}", style.get(name, "")) for name in ("left", "text-indent")):  # off the screen
        return True
    # On a box, these only close the gaps between its children, or are the start of fading in.
    sizes = [style.get("font-size", ""), style.get("opacity", "") if "opacity" in element.get("style", "") else ""]
    return len(element) == 0 and any(re.fullmatch(r"0[a-z%]*", size) for size in sizes)
