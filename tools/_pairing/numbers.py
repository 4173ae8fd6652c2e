"""Whether the numbers in a teacher's text come from the passage, however each of them writes them."""

import re

from ascend_recipes.answers.judging import numbers, numerals
from ascend_recipes.answers.judging.final_number import LIST_MARK
from ascend_recipes.answers.judging.notation import plain
from ascend_recipes.answers.judging.numbers import NumberInText, Value


def mentioned(text: str) -> set[Value]:
    """Return all that may be a number in a passage: each value, also without its sign, and its parts."""
    values: set[Value] = set()
    written = plain(text)
    indices = re.findall(r"(?<=[a-z)])_\(?(\d+)", written)  # CO_2 may be copied as CO2
    for number in numbers.find("; ".join([written, *indices])):
        values |= _readings(number) | _parts(number)
        if not isinstance(number.value, str):
            values.add(abs(number.value))  # -5 may be told as "5 below zero"
    return values


def has_a_new_one(answer: str, passage: str) -> bool:
    """Whether the answer surely has a number that the passage lacks. A date may be put together from its parts."""
    known = mentioned(passage)
    for number in numbers.find(LIST_MARK.sub("", plain(answer))):
        is_known = _readings(number) & known or (number.is_series and _parts(number) <= known)
        if number.is_sure and not is_known:
            return True
    return False


def _readings(number: NumberInText) -> set[Value]:
    return {number.value} if number.bare is None else {number.value, number.bare}


def _parts(number: NumberInText) -> set[Value]:
    """Return each run of digits by itself, such as the 1.5 of 1.5万 and the 10 of 10:30."""
    runs = re.findall(r"\d+" if number.is_series else numerals.DIGITS, number.written, re.ASCII)
    return {part.value for run in runs for part in numbers.find(run)}
