"""The `--columns` to propose for columns that are not known. Following it must lose no column of text."""

import re
from collections.abc import Mapping
from typing import Any

from ascend_recipes.data.schemas.column_names import ROW_NUMBER, flag, normalise, numbered_answers
from ascend_recipes.data.schemas.shapes.values import is_empty

# Words that hint at a part, the likeliest first. They are too loose to act on, and good enough to propose.
_HINTS = {
    "prompt": """question prompt query instruction 问题 提问 指令 ask request input 输入 咨询 留言 问 message mail
        sentence premise review comment text content body source title 文本 评论 描述 内容 原文 标题""",
    "response": """answer response reply 回答 答案 回复 output target completion 输出 答 result solution summary label
        category class topic intent sentiment translation 结果 摘要 标签 分类 类别 意图 情感 译文""",
}
# Such a column belongs to the question, even if another is likelier to be the question itself.
_OF_THE_QUESTION = re.compile("premise|hypothesis|passage|paragraph|context|subject|title|主题|标题|正文|材料|背景")
# A name such as question_id or 回复时间 tells of a part, and is not it.
_ABOUT_A_PART = re.compile(r"(id|time|date|type|时间|日期|编号|人)$")
_LONGEST_TAG = 3  # characters; a title that is never longer only sorts the rows
_PROSE = re.compile(r"[^\W\d_]+[ ,]+[^\W\d_]+[ ,]+[^\W\d_]|[\u3400-\u9fff]{5}")

Sample = Mapping[str, Any]  # one row's cells by column; None where only the header is known


def likely_flag(sample: Sample) -> str:
    """Return a `--columns` to propose for a row whose columns are not known, or "" if nothing hints at a sound one."""
    if any(re.search(r"[。，？！?!]|\.$|.{41}", name) for name in sample):  # sentences, so the file has no header
        return ""
    names = [name for name in sample if name and not ROW_NUMBER.fullmatch(normalise(name))]
    if len(numbered_answers(names)) > 1:  # either may be the worse one
        return ""
    response = _hinted("response", names)
    prompt = _hinted("prompt", [name for name in names if name != response and _may_be_text(sample[name])])
    others = [name for name in names if name not in (prompt, response)]
    if len(names) == 2:  # whatever their names, there is no other choice
        prompt, response = prompt or others.pop(0), response or others.pop()
    if not (prompt and response and _may_be_text(sample[prompt])):
        return ""
    question = whole_question(prompt, response, sample)
    is_lost = any(_is_prose(sample[name]) for name in others if name not in (*question, response))
    return "" if is_lost else flag({"prompt": "+".join(question), "response": response})


def how_to_name_the_question(sample: Sample) -> str:
    """Return the remedy for rows to answer in which no column is known to be the question."""
    names = [name for name in sample if name and not ROW_NUMBER.fullmatch(normalise(name))]
    texts = [name for name in names if _may_be_text(sample[name])]
    likely = _hinted("prompt", texts) or (texts[0] if len(names) == 1 and texts else None)
    if not likely:
        return "name it with --columns prompt=NAME"
    question = whole_question(likely, _hinted("response", [name for name in names if name != likely]), sample)
    return f"name it with --columns prompt=NAME; perhaps {flag({'prompt': '+'.join(question)})}"


def whole_question(prompt: str, response: str | None, sample: Sample) -> list[str]:
    """Return the columns that make up the question with `prompt`, in the row's order.

    Prose after the answer's column may explain the answer, so it counts only if its name says otherwise.
    """
    names = list(sample)
    before_the_answer = names[: names.index(response)] if response else names

    def belongs(name: str) -> bool:
        if name == response or not _may_be_text(sample[name]) or _ABOUT_A_PART.search(normalise(name)):
            return False
        is_a_tag = len(str(sample[name] or "")) <= _LONGEST_TAG
        if _stem(name) == _stem(prompt) or (_OF_THE_QUESTION.search(normalise(name)) and not is_a_tag):
            return True
        return _is_prose(sample[name]) and (name in before_the_answer or bool(_hinted("prompt", [name])))

    return [name for name in names if name == prompt or belongs(name)]


def _stem(name: str) -> str:
    """Return a name without what tells two of a kind apart, as in `sentence1` or `text_a`."""
    return normalise(re.sub(r"(?:[_ ]?\d+|[_ ](?:[a-d]|pair)|[一二三四])$", "", name, flags=re.IGNORECASE))


def _may_be_text(value: Any) -> bool:
    return is_empty(value) or not isinstance(value, dict | list | bytes)


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and bool(_PROSE.search(value[:200]))


def _hinted(part: str, names: list[str]) -> str | None:
    names = [name for name in names if not _ABOUT_A_PART.search(normalise(name))]
    return next((name for hint in _HINTS[part].split() for name in names if hint in normalise(name)), None)
