"""Why a teacher's pair is dropped. These checks find what is plainly wrong, and can't tell that an answer is right."""

import hashlib
import re
import unicodedata

from ascend_recipes.data.files.documents.text import HAN

from _pairing import numbers
from _pairing.passages import Passage, length

NO_QUOTE = "the quote is not in the passage"
NEW_NUMBER = "a number in the answer is not in the passage"
NEEDS_THE_PASSAGE = "the question or its answer makes no sense without the passage"
OFF_THE_SUBJECT = "the question is on another subject, or in another language"
REPEATED = "the question repeats another"
INCOMPLETE = "the question or the answer is missing"

_SHORTEST_QUOTE = 10  # as `length` counts
_THE_TEXT = "passage|text|excerpt|paragraph|section|article|document|context|table|author|list"
_POINTS_AT_THE_PASSAGE = re.compile(
    rf"\b(this|the (given|provided|following)) ({_THE_TEXT})\b|\bthe (passage|excerpt|above)\b"
    r"|\b(according to|based on|in|from|does) the (text|paragraph|section|article|document|context|table)\b"
    r"(?! (of|on))"
    r"|\b(mentioned|described|listed|stated|shown) (above|below|here)\b"
    r"|[本上该此][文段表]|(?<![中英日原正论])文中|[这该]段|上述|上面提到|(根据|依据)(以上|材料|文本|文章|段落|原文|文档)",
    re.IGNORECASE,
)
_PRONOUN = re.compile(r"\b(it|its|they|them|their|this|these|those|he|she)\b|它|他们|这[个些种项]|^该", re.IGNORECASE)
_EMPTY_WORDS = """a about an and any are at be can could did do does for from has have how i if in is it its long many
    may mean much must my of on or our should that the their them there these they this those to us was we were what
    when where which who why will with would you your"""
_EMPTY_HAN = "什么|多少|多久|怎么|怎样|如何|是否|哪些|哪里|可以|需要|他们|这[个些种项]|[的了是吗呢有在我你它该]"


class Checker:
    """Checks pairs against their passage, and against the questions that were kept before."""

    def __init__(self) -> None:
        self._asked: set[bytes] = set()

    def fault(self, question: str, answer: str, passage: Passage) -> str:
        """Return why a pair whose quote was found is dropped, or nothing. A question that passes is remembered."""
        context = "\n".join([*passage.headings, passage.text])
        asked, answered = _letters(question)[0], _letters(answer)[0]
        if not asked or not answered or asked == answered:
            return INCOMPLETE
        if numbers.has_a_new_one(answer, context):
            return NEW_NUMBER
        subjects = _subjects(question)
        is_vague = len(subjects) < (2 if _PRONOUN.search(question) else 1)
        if is_vague or _POINTS_AT_THE_PASSAGE.search(question) or _POINTS_AT_THE_PASSAGE.search(answer):
            return NEEDS_THE_PASSAGE
        if not subjects & _subjects(context) or (_is_chinese(context) and not re.search(f"[{HAN}]", question)):
            return OFF_THE_SUBJECT
        digest = hashlib.blake2b(asked.encode(), digest_size=8).digest()
        if digest in self._asked:
            return REPEATED
        self._asked.add(digest)
        return ""


def find_quote(quote: str, text: str) -> tuple[int, int] | None:
    """Return where the text has the quote, whatever the case, the spaces and the punctuation between words."""
    wanted, (letters, places) = _letters(quote)[0], _letters(text)
    start = letters.find(wanted)
    if start < 0 or length(wanted) < _SHORTEST_QUOTE:
        return None
    if not numbers.mentioned(quote) <= numbers.mentioned(text):  # 1.5 has the letters of 15, and 15 some of 150
        return None
    return places[start], places[start + len(wanted) - 1] + 1


def _letters(text: str) -> tuple[str, list[int]]:
    """Return the text's letters and digits in one form, and the place of each."""
    forms = ((place, unicodedata.normalize("NFKD", one).casefold()) for place, one in enumerate(text))
    kept = [(place, letter) for place, form in forms for letter in form if letter.isalnum()]
    return "".join(letter for _, letter in kept), [place for place, _ in kept]


def _subjects(text: str) -> set[str]:
    """Return what a text is about: the first letters of its words that say anything, or pairs of Chinese characters."""
    words = set(re.findall(f"[^\\W{HAN}]+", text.casefold())) - set(_EMPTY_WORDS.split())
    runs = re.findall(f"[{HAN}]+", re.sub(_EMPTY_HAN, " ", text))
    return {word[:4] for word in words} | {run[start : start + 2] for run in runs for start in range(len(run) - 1)}


def _is_chinese(text: str) -> bool:
    return length(text) > 1.6 * len(text)
