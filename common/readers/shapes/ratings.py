"""Whether a rated answer was preferred. A rating may be a boolean, a number or a word."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from common.readers.columns import normalise
from common.readers.shapes.values import Unclear, is_empty, text_of, truth_of

_KINDS = {
    # These hold a rating, whatever is in them.
    "rating": """ktotag rating ratings score userrating userscore thumbs thumb thumbsup liked like vote reaction isgood
        ishelpful helpful desirable preferred accepted reward
        评价 用户评价 客户评价 满意度 是否满意 点赞 是否采纳 是否正确""",
    # The same, but a 1 may be the lowest of five.
    "scale": "stars 评分 用户评分 客户评分 打分 得分 分数 星级",
    # These may hold a rating, a class or a remark. Only true, false and thumbs are taken for one without asking.
    "doubtful": "label labels tag feedback userfeedback quality correct iscorrect good 标签 标注 反馈 用户反馈 质量",
    # These keep a whole row out of training: with 0 or false; and with 1 or true.
    "mask": "weight lossweight lossmask loss lossscale train",
    "veto": "masked thumbsdown disliked dislike downvoted 点踩",
}
_NO_RATING = ("n/a", "na", "none", "null", "", "/", "无", "未评价")
_GOOD = """true yes y good great like liked up thumbsup upvote positive chosen accept accepted correct right helpful
    desirable 👍 ✓ ✔ √ 是 好 好评 赞 点赞 满意 很满意 非常满意 正确 对 采纳 有用 有帮助 合格 通过 优 优秀"""
_BAD = """false no n bad poor dislike disliked down thumbsdown downvote negative reject rejected incorrect wrong
    unhelpful undesirable 👎 ✗ ✘ × 否 差 坏 不好 差评 踩 点踩 不满意 很不满意 非常不满意 错误 错 未采纳 不采纳 无用
    没用 没帮助 不合格 不通过"""
_WORDS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_BEYOND_DOUBT = ("true", "false", "👍", "👎", "thumbsup", "thumbsdown", "赞", "踩", "点赞", "点踩")
_NUMBERS = {1: True, 0: False, -1: False}


@dataclass(frozen=True)
class Rule:
    """How one column's values are judged. `--columns rating=` takes `NAME`, `NAME>=4` or `NAME==WORD+WORD`."""

    column: str
    kind: str = "rating"  # a key of `_KINDS`
    lowest: float | None = None
    words: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Raises `ValueError` if what follows >= is no number."""
        column, *rest = (word.strip() for word in re.split("(>=|==)", text.replace("＞", ">"), maxsplit=1))
        if not rest:
            return cls(column)
        if rest[0] == ">=":
            return cls(column, lowest=float(rest[1]))
        return cls(column, words=tuple(re.split("[+＋](?=[^+＋])", rest[1])))

    def is_preferred(self, value: Any) -> bool | None:
        """Judge a value. None means that it is no rating. Stops at one that may or may not be."""
        if is_empty(value):
            return None
        if isinstance(value, dict | list | bytes):
            self._require_harmless(value)
            return None
        shown = text_of(value)
        word, number = _word(shown), _number(shown)
        if word in _NO_RATING:
            return None
        if self.words:
            return word in map(_word, self.words) if number is None else number in map(_number, self.words)
        if self.lowest is not None and number is not None:
            return number >= self.lowest
        verdict = _WORDS.get(word) if number is None else _NUMBERS.get(number)  # type: ignore[call-overload]
        if self.kind == "veto":
            return False if verdict is True or word in ("👎", "踩") or (number or 0) > 0 else None
        if self.kind == "mask":
            if number == 0 and normalise(self.column) == "weight":
                raise self._doubt(shown, "which could mark a row that must not be trained", False, None, ">=0.001")
            return False if verdict is False else None
        if self.kind == "scale" and number is not None:
            verdict = None
        if self.kind == "doubtful" and word not in _BEYOND_DOUBT:
            if verdict is None and number is None:
                return None
            raise self._doubt(shown, "which could be a class, or a rating of the answer", verdict, number)
        if verdict is None:
            raise self._doubt(shown, "and it is not clear which ratings are good", verdict, number)
        return verdict

    def _require_harmless(self, value: Any) -> None:
        """Stop at a list or an object that may rate the answer, or mark some of its turns."""
        marks_turns = isinstance(value, list) and False in map(truth_of, value)
        holds_a_rating = isinstance(value, dict) and bool(rules_for(map(str, value), None))
        if marks_turns or holds_a_rating or self.kind in ("rating", "scale"):
            raise Unclear(
                f'"{self.column}" holds several values, which may rate the answer or mark its turns. Give each row one '
                'rating, or write "weight": 0 in the messages that must not be learnt.',
                ("To train without it", {"ignore": self.column}),
            )

    def _doubt(self, value: str, why: str, verdict: bool | None, number: float | None, rule: str = "") -> Unclear:
        if verdict is not None:
            case = "If it says whether the answer is good, to train only the good ones"
        elif number is not None:
            case, rule = "To train only answers rated at least that, or any number that you put", f">={number:g}"
        else:
            case, rule = (
                "To train only answers rated so, or with any words that you put, joined by +",
                f"=={value[:40]}",
            )
        ways_on = (case, {"rating": self.column + rule}), ("To train every row", {"ignore": self.column})
        return Unclear(f'"{self.column}" holds {value[:40]}, {why}.', *ways_on)


def rules_for(unused: Iterable[str], named: str | None) -> list[Rule]:
    """Return a rule for each of a row's other columns that may rate it. `named` is the user's own rule for one."""
    own, rules = Rule.parse(named or ""), []
    for name in unused:
        if named and normalise(name) == normalise(own.column):
            rules.append(Rule(name, "rating", own.lowest, own.words))
        else:
            rules += [Rule(name, kind) for kind, names in _KINDS.items() if normalise(name) in names.split()]
    return rules


def is_plainly_good_or_bad(value: Any) -> bool:
    """Whether a value is a number or a word that needs no rule, such as 1, 0 or good."""
    return not isinstance(value, dict | list) and (_word(str(value)) in _WORDS or _number(str(value)) in _NUMBERS)


def yes_or_no(value: Any) -> bool | None:
    """Read a cell that only says yes or no. Anything else is None."""
    return {"yes": True, "是": True, "no": False, "否": False}.get(str(value).strip().lower(), truth_of(value))


def _word(text: str) -> str:
    return normalise(re.sub("[\ufe0f\U0001f3fb-\U0001f3ff]", "", text))  # an emoji's variants


def _number(text: str) -> float | None:
    found = re.fullmatch(r"\s*([-+]?\d+(?:\.\d+)?)\s*[分星]?\s*", text)
    return float(found[1]) if found else None
