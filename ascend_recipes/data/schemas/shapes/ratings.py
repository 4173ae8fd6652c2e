"""Whether a rated answer was preferred. A rating may be a boolean, a number or a word."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ascend_recipes.base.console import some
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.shapes.values import (
    NO_PREFERENCE,
    NOT_PREFERRED,
    Unclear,
    UnclearColumn,
    is_empty,
    structure_in,
    text_of,
    truth_of,
)

_KINDS = {
    # These hold a rating, whatever is in them.
    "rating": """ktotag rating ratings score userrating userscore thumbs thumb thumbsup liked like vote reaction isgood
        ishelpful helpful desirable preferred accepted reward
        评价 用户评价 客户评价 满意度 是否满意 点赞 是否采纳 是否正确""",
    # The same, but a 1 may be the lowest of five.
    "scale": "stars 评分 用户评分 客户评分 打分 得分 分数 星级",
    # These may hold a rating, a class or a remark. Only true, false and thumbs are taken for one without asking.
    "doubtful": """label labels tag feedback feedbacks userfeedback annotation responses quality correct iscorrect good
        标签 标注 反馈 用户反馈 质量 审核 审核结果 审核状态 质检结果""",
    # These keep a whole row out of training: with 0 or false; and with 1 or true.
    "mask": "weight lossweight lossmask loss lossscale train",
    "veto": "masked thumbsdown disliked dislike downvoted iswrong haserror 点踩 差评 有误 是否有误 是否错误",
    # Among the answers to one question, the lowest may be the best.
    "rank": "rank 排名",
}
_NO_RATING = ("n/a", "na", "none", "null", "", "/", "无", "未评价")
_GOOD = """true yes y good great like liked up thumbsup upvote positive chosen accept accepted correct right helpful
    desirable 👍 ✓ ✔ √ 是 好 好评 赞 点赞 满意 很满意 非常满意 正确 对 采纳 有用 有帮助 合格 通过 优 优秀"""
_BAD = """false no n bad poor dislike disliked down thumbsdown downvote negative reject rejected incorrect wrong
    unhelpful undesirable 👎 ✗ ✘ × 否 差 坏 不好 差评 踩 点踩 不满意 很不满意 非常不满意 错误 错 未采纳 不采纳 无用
    没用 没帮助 不合格 不通过 未通过 驳回"""
_WORDS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_BEYOND_DOUBT = ("true", "false", "👍", "👎", "thumbsup", "thumbsdown", "赞", "踩", "点赞", "点踩")
_LIKES = ("点赞", "thumbsup", "liked", "like")  # beside a column of dislikes, a 0 here only says that nobody clicked
_DEGREE = re.compile("^(很|较|比较|基本|挺|太|特别|非常|十分|极|very)")
_NEGATION = re.compile("^(不太|不够|不很|不大|不怎么)")
_NUMBERS = {1: True, 0: False, -1: False}
_ARGILLA = ".responses"  # ends the name of the column that lists each person's answer to a question
_MOST_VALUES = 200
_SCALES = {1: 0.5, 5: 4, 10: 7, 100: 60}  # the top of each usual scale, and its lowest good rating

Met = dict[str, dict[str, None]]  # the values that each column has had so far, for the advice


@dataclass(frozen=True)
class Rule:
    """How one column's values are judged.

    `--columns rating=` takes `NAME`, `NAME>=4`, `NAME==WORD+WORD` for the good ones, or `NAME!=WORD+WORD` for those
    that are neither good nor bad.
    """

    column: str
    kind: str = "rating"  # a key of `_KINDS`, or "likes"
    lowest: float | None = None
    words: tuple[str, ...] = ()
    neutral: tuple[str, ...] = ()
    met: Met = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Raises `ValueError` if what follows >= is no number."""
        text = text.replace("＞", ">").replace("！", "!")
        column, *rest = (word.strip() for word in re.split("(>=|==|!=)", text, maxsplit=1))
        if not rest:
            return cls(column)
        if rest[0] == ">=":
            return cls(column, lowest=float(rest[1]))
        words = tuple(re.split("[+＋](?=[^+＋])", rest[1]))
        return cls(column, words=words) if rest[0] == "==" else cls(column, neutral=words)

    def is_preferred(self, value: Any) -> bool | None:
        """Judge a value. None means that it is no rating. Stops at one that may or may not be."""
        value = structure_in(value)
        if is_empty(value) or isinstance(value, bytes):
            return None
        if isinstance(value, dict | list):
            return self._of_several(value)
        shown = text_of(value)
        word, number = _word(shown), _number(shown)
        if word in _NO_RATING:
            return None
        if len(met := self.met.setdefault(self.column, {})) < _MOST_VALUES:
            met[shown] = None
        if self.words:
            return is_among(shown, self.words)
        if self.neutral and is_among(shown, self.neutral):
            raise BadRow(NO_PREFERENCE, f"{self.column} is {shown[:40]}")
        if self.lowest is not None and number is not None:
            return number >= self.lowest
        verdict = _usual_verdict(shown)
        if self.kind == "veto":
            return False if verdict is True or word in ("👎", "踩") or (number or 0) > 0 else None
        if self.kind == "likes":
            return True if verdict is True or (number or 0) > 0 else None
        if self.kind == "rank":
            if number is None:
                return None
            raise Unclear(
                f'"{self.column}" holds {shown}, which could rank the answers to one question.',
                ("To take the first of each as good, and the others as bad", {"rating": f"{self.column}==1"}),
                ("If it is no rating", {"ignore": self.column}),
            )
        if self.kind == "mask":
            if number == 0 and normalise(self.column) == "weight":
                raise Unclear(
                    f'"{self.column}" holds {shown}, which could mark a row that must not be trained.',
                    ("To leave out such rows", {"rating": f"{self.column}>=0.001"}),
                    ("If it is no rating", {"ignore": self.column}),
                )
            return False if verdict is False else None
        if self.kind == "scale" and number is not None:
            verdict = None
        if self.kind == "doubtful" and word not in _BEYOND_DOUBT:
            if verdict is None and number is None:
                return None
            raise UnclearColumn(lambda: self._doubt(shown, "which could be a class, or a rating of the answer"))
        if verdict is None:
            raise UnclearColumn(lambda: self._doubt(shown, "and it is not clear which ratings are good"))
        return verdict

    def _of_several(self, value: dict[str, Any] | list[Any]) -> bool | None:
        """Judge an object by its keys that rate, and a list by its items, which must agree."""
        if isinstance(value, dict):
            rules = rules_for((f"{self.column}.{key}" for key in value), None, self.met)
            judged = [(rule, value[rule.column.removeprefix(f"{self.column}.")]) for rule in rules]
            if not judged and "value" in value:  # as one person's answer in Argilla
                judged = [(self, value["value"])]
        elif self.kind in ("rating", "scale") or any(isinstance(item, dict) for item in value):
            judged = [(self, item) for item in value]
        else:  # tags or token ids, unless each is a word such as "dislike"
            judged = [(self, item) for item in value] if all(_word(str(item)) in _WORDS for item in value) else []
        verdicts = {rule.is_preferred(item) for rule, item in judged} - {None}
        if len(verdicts) == 1:
            return verdicts.pop()
        items = value if isinstance(value, list) else []
        if verdicts and (self.column.endswith(_ARGILLA) or None in map(truth_of, items) or not items):
            raise BadRow(NOT_PREFERRED, f"{self.column} rates it as both good and bad")
        if verdicts or False in map(truth_of, items) or (not judged and self.kind in ("rating", "scale")):
            raise Unclear(
                f'"{self.column}" holds several values, which may rate the answer or mark its turns. Give each row one '
                'rating, or write "weight": 0 in the messages that must not be learnt.',
                ("If it is no rating", {"ignore": self.column}),
            )
        return None

    def _doubt(self, value: str, why: str) -> Unclear:
        """Return the doubt about a value. Its ways on keep each rating good or bad that plainly is."""
        ways_on = _ways_to_rate(list(self.met[self.column]), is_a_scale=self.kind == "scale")
        return Unclear(
            f'"{self.column}" holds {value[:40]}, {why}.',
            *((case, {"rating": self.column + rule}) for case, rule in ways_on),
            ("If it is no rating", {"ignore": self.column}),
        )


def _ways_to_rate(values: list[str], is_a_scale: bool) -> list[tuple[str, str]]:
    """Return each way to read a column that has these values, with the rule that follows its name in `rating=`."""
    numbers = {value: number for value in values if (number := _number(value)) is not None}
    unknown = [value for value in values if value not in numbers and _usual_verdict(value) is None]
    good = [value for value in values if _usual_verdict(value)]
    others = some(unknown, 12)
    ways = [(f"To leave out the rows rated {others}", f"!={'+'.join(unknown)}")]
    if numbers and (is_a_scale or not set(numbers.values()) <= _NUMBERS.keys()):
        least, most = min(numbers.values()), max(numbers.values())
        lowest = _lowest_good(least, most)
        if lowest > most and len(numbers) == len(values):  # none would be good
            return []
        if not unknown:
            return [(f"They go from {least:g} to {most:g}. To take those from {lowest:g} up as good", f">={lowest:g}")]
        good = [value for value in values if (numbers[value] >= lowest if value in numbers else value in good)]
        ways = []
    elif not unknown:
        return [("If it says whether the answer is good", "")]
    elif unknown == values:
        return [(f"Its values are {others}. Name the good ones, joined by +", "==WORD+WORD")]
    if good:
        ways.append((f"To take {others} as bad", f"=={'+'.join(good)}"))
    return [*ways, (f"To take {others} as good", f"=={'+'.join(good + unknown)}")]


def _lowest_good(least: float, most: float) -> float:
    """Return the lowest good rating of the usual scale that ends near `most`, or else the middle of the range."""
    usual = next((good for top, good in _SCALES.items() if most <= top), None)
    if usual is None or least < 0 or least < most < usual:
        return (least + most) / 2
    return usual


def rules_for(unused: Iterable[str], named: str | None, met: Met | None = None) -> list[Rule]:
    """Return a rule for each of a row's other columns that may rate it. `named` is the user's own rule for one."""
    own, rules = Rule.parse(named or ""), []
    met = {} if met is None else met
    for name in unused:
        if named and normalise(name) == normalise(own.column):
            rules.append(replace(own, column=name, met=met))
        else:
            key = normalise(name).removesuffix(_ARGILLA).rpartition(".")[2]
            rules += [Rule(name, kind, met=met) for kind, names in _KINDS.items() if key in names.split()]
    if any(rule.kind == "veto" for rule in rules):
        likes = set(_LIKES) - {normalise(own.column)}
        return [replace(rule, kind="likes") if normalise(rule.column) in likes else rule for rule in rules]
    return rules


def is_plainly_good_or_bad(value: Any) -> bool:
    """Whether a value is a number or a word that needs no rule, such as 1, 0 or good."""
    return not isinstance(value, dict | list) and (_word(str(value)) in _WORDS or _number(str(value)) in _NUMBERS)


def yes_or_no(value: Any) -> bool | None:
    """Read a cell that only says yes or no. Anything else is None."""
    return {"yes": True, "是": True, "no": False, "否": False}.get(str(value).strip().lower(), truth_of(value))


def _usual_verdict(text: str) -> bool | None:
    number = _number(text)
    if number is not None:
        return _NUMBERS.get(number)  # type: ignore[call-overload]
    word = _word(text)
    if _NEGATION.match(word):
        return False if _WORDS.get(_NEGATION.sub("", word)) else None
    return _WORDS.get(word, _WORDS.get(_DEGREE.sub("", word)))


def is_among(text: str, words: tuple[str, ...]) -> bool:
    """Whether a rating is one of these words or numbers, however it is written."""
    number = _number(text)
    return _word(text) in map(_word, words) if number is None else number in map(_number, words)


def _word(text: str) -> str:
    without_variants = re.sub("[\ufe0f\U0001f3fb-\U0001f3ff]", "", text)  # of an emoji
    return normalise(unicodedata.normalize("NFKC", without_variants))


def _number(text: str) -> float | None:
    found = re.fullmatch(r"\s*([-+]?\d+(?:\.\d+)?)\s*[分星]?\s*", unicodedata.normalize("NFKC", text))
    return float(found[1]) if found else None
