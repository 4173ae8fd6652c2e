"""Which of the numbers in an answer is its result: a marked one, and otherwise the last."""

import re
from itertools import pairwise

from ascend_recipes.answers.judging import numbers
from ascend_recipes.answers.judging.notation import plain
from ascend_recipes.answers.judging.numbers import HAN_UNIT, NumberInText

# These limits keep the time linear, even in a text that is full of marks.
_REACH = 200  # characters that are read behind a mark
_MOST_MARKS = 20  # of each kind, from the end
_NEAR = 30  # characters on each side of a number that tell whether it is part of a formula

# Every pattern reads a text that `plain` has returned.
LIST_MARK = re.compile(r"(?m)^[ #]{0,8}\d{1,2}(?:[.)] (?=\S)|[.、](?=[^\d\s.]))")
_REMARK = re.compile(r"(\d[^\d()\n.,;:。=≈+×*/÷-]{1,12})\([^()\n]{1,60}\)")  # as in "42 (to 2 places)"

# The marks of a result
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{|<answer>")
_HASHES = re.compile(r"(?<!#)####(?!#)")
_PHRASE = re.compile(r"answer(?: is| would be| will be| should be| ?[:=])|答案(?:应该|应|就)?[是为:]|最终结果[是为:]")
_CLOSING_LINE = re.compile(r"(?<=[\n。 ])答:")  # which ends a worked problem in Chinese, as a whole sentence
_LEADS_TO_A_NUMBER = re.compile(r"^(?:[\s:$\"'“≈~]|about|approximately|exactly|therefore|大?约|一?共|[a-z] ?=)*+")
_END_OF_SENTENCE = re.compile(r"[\n。;]|[.!?] ")
_A_REASON = re.compile(r"\b(?:because|since|check)\b|因为|由于|验算|验证")  # what follows only supports the result

# What makes a number only a part of the result
_FORMULA_BEFORE = re.compile(
    r"(?:[a-z_{^√±]|\S ?[+×*/÷] ?|(?:[\d)}%]|\b[a-z]) ?- ?|[a-z]-|\d[,:]|\bnot |不是 ?"
    r"|\\[a-z]+[ (]{0,2}|(?:sqrt|√|\^) ?\(|\b\w ?[<>≤≥≠]=? ?)\Z",
    re.ASCII,
)
_FORMULA_AFTER = re.compile(
    r"[abcijknxyz]\b|\^|\([-\d\\xy]| ?(?:[π√]|pi\b|\\(?!\\|end|mu|omega)[a-z])|,\d"
    r"| ?[-+×*/÷~] ?(?:\$?\d|[(\\π√]|[xyn]\b)",
    re.ASCII,
)
_PROSE = re.compile(r"(?<![\\a-z])(?!and\b|or\b)[a-z]{2,}|[一-鿿\n]")
_VARIABLE_IN_A_TERM = re.compile(r"(?<![a-z])[a-z] ?[-+^/]|[-+/\d] ?[a-z] ?[=)]")
_ALGEBRA = re.compile(rf"\\[a-z]|[<>≤≥≠]|{_VARIABLE_IN_A_TERM.pattern}")
_EITHER = re.compile(r"[ $]*(?:or|或者?|~)[ $]*(?:[a-z] ?= ?)?")
_LISTED = re.compile(r"[ $]*(?:[,;、和到至]|,? ?and|to)[ $]*(?:[a-z]\w{0,2} ?= ?)?")

# What may follow a result: a word or two, as in "square metres", "km/h" and "元每千克"
_WORD = r"[^\W\d一-鿿]+\.?(?:\^\S{1,4})?"
_UNIT = (
    rf"[ °$]*+(?:[一-鿿]{{1,5}}|{_WORD}(?: {_WORD})?)?(?:(?: ?[/·×] ?| per | an? |每)(?:[一-鿿]{{1,3}}|{_WORD})){{0,2}}"
)
_ONLY_A_UNIT = re.compile(rf"{_UNIT}\W*")
_ONLY_A_KNOWN_UNIT = re.compile(rf"(?:{HAN_UNIT})?\W*")


def given_in(answer: str) -> NumberInText | None:
    """Return the result of a model's answer, or None if it has none, or if that is a formula and no number."""
    text = _without_asides(answer)
    is_marked, number = _marked(text)
    return number if is_marked else _last(text)


def expected_in(answer: str) -> NumberInText | None:
    """Return the result of an expected answer. If it is not marked, only its unit may follow, and it ends no list."""
    text = _without_asides(answer)
    is_marked, number = _marked(text)
    if is_marked:
        return number
    number = _last(text, _LISTED)
    if not number or (not number.is_sure and number.start > 0):
        return None
    if _ALGEBRA.search(_PROSE.split(text[max(0, number.start - _REACH) : number.start])[-1]):  # 2x + y = 0 is not 0
        return None
    rest = text[number.end :].rstrip()
    return number if len(rest) <= _NEAR and _ONLY_A_UNIT.fullmatch(rest) else None


def _without_asides(answer: str) -> str:
    return _REMARK.sub(r"\1", LIST_MARK.sub("", plain(answer))).strip()


def _marked(text: str) -> tuple[bool, NumberInText | None]:
    """Return whether the text marks a result, and that result. Of the surest kind of mark, the last one counts."""
    for _, behind in _marks(_BOX, text):
        if content := _content_of_box(behind).strip():
            return True, _in_box(content)
    for mark, behind in _marks(_HASHES, text) + _marks(_PHRASE, text):
        sentence = _END_OF_SENTENCE.split(_LEADS_TO_A_NUMBER.sub("", behind))[0]
        sentence = _A_REASON.split(sentence)[0]
        found = numbers.find(sentence)
        if found and not found[0].is_sure and not sentence.startswith(",", found[0].end):  # as in 答案是一共18个
            found = _candidates(sentence)
        if not found or found[0].start > 0:  # a heading, or "the answer is not easy"
            continue
        is_alone = _stands_alone(sentence, found, 0)
        is_working = "=" in sentence and (mark.endswith(":") or not is_alone)  # "Answer:" may open the whole solution
        if not is_working:
            return True, found[0] if is_alone else None
        if behind.count("=") == sentence.count("="):  # otherwise the working goes on
            return True, _last(sentence)
    for _, behind in _marks(_CLOSING_LINE, text):
        if number := _last(behind.partition("\n")[0]):
            return True, number
    return False, None


def _marks(kind: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """Return each mark of one kind with what follows it, the last one first."""
    marks = list(kind.finditer(text))[-_MOST_MARKS:]
    return [(mark[0], text[mark.end() : mark.end() + _REACH]) for mark in reversed(marks)]


def _content_of_box(behind: str) -> str:
    """Return the text up to the brace or the tag that closes a box, or all of it if nothing does."""
    depth = 1
    for found in re.finditer("[{}]|</answer>", behind):
        depth += 1 if found[0] == "{" else -1
        if depth == 0:
            return behind[: found.start()]
    return behind


def _in_box(content: str) -> NumberInText | None:
    """Return the one number that a box holds, perhaps with a unit, or at the end of an equation."""
    *working, result = (side.strip() for side in re.split("[=≈]", content))
    has_several_solutions = any(re.search(r", |;|\bor\b|或", side) for side in working[1:])
    if has_several_solutions or any(_VARIABLE_IN_A_TERM.search(f"{side}=") for side in working):
        return None
    found = _candidates(result)
    if len(found) != 1 or "\\infty" in result:
        return None
    return found[0] if _stands_alone(result, found, 0) else None


def _last(text: str, *joiners: re.Pattern[str]) -> NumberInText | None:
    found = _candidates(text)
    return found[-1] if found and _stands_alone(text, found, len(found) - 1, *joiners) else None


def _candidates(text: str) -> list[NumberInText]:
    """Return the numbers that may be a result. Words count only where there are no digits: "18 for the two of them"."""
    found = numbers.find(text)
    if in_digits := [number for number in found if not number.is_in_words]:
        return in_digits
    end = len(text.rstrip())
    return [
        number
        for number in found
        if number.is_sure or (end - number.end <= _NEAR and _ONLY_A_KNOWN_UNIT.fullmatch(text, number.end, end))
    ]


def _stands_alone(text: str, found: list[NumberInText], index: int, *joiners: re.Pattern[str]) -> bool:
    """Whether a number is no part of a name, a formula or a range, and no other value is joined to it, as by "or"."""
    number = found[index]
    before, after = text[max(0, number.start - _NEAR) : number.start], text[number.end : number.end + _NEAR]
    if _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(after):
        return False
    neighbours = found[max(0, index - 1) : index + 2]
    for first, second in pairwise(neighbours):
        between = text[first.end : second.start]
        is_joined = len(between) <= _NEAR and any(joiner.fullmatch(between) for joiner in (_EITHER, *joiners))
        if is_joined and not first.equals(second):
            return False
    return True
