"""Whether a text column holds documents to learn whole, or is half of a pair, or a rendered conversation."""

import re
from typing import Any

from ascend_recipes.data.schemas.column_names import normalise
from ascend_recipes.data.schemas.shapes import proposals
from ascend_recipes.data.schemas.shapes.values import Unclear, is_empty
from ascend_recipes.data.schemas.shapes.written import TEMPLATE_MARK

# Where a document came from. Such columns are never its answer, and they show that the file is a corpus.
_PROVENANCE = re.compile(
    r"""meta|metadata|source|dump|added|created|updated|version|license|licence|repo|reponame|file|filename|site|subset
    |dataset|.*(url|uri|link|path|hash|md5|sha1|sha256|timestamp|date|createdat|updatedat)|来源|链接|网址|文件名|日期|时间""",
    re.VERBOSE,
)
_BOOKKEEPING = re.compile(
    r"""[ugd]?u?id|idx|index|no|split|page|line|time|year|ext|size|.*(length|count|tokens|key)|(n|num)(words|chars)
    |(doc|document|page|text|file|article|chunk|wiki|row|sample)(id|idx|index)|unnamed\d*|indexlevel\d*|序号|编号|字数""",
    re.VERBOSE,
)
# In a corpus these describe a document. Without a sign of one, they are as likely to be what should be predicted.
_TITLES = ("title", "标题")
_DESCRIPTIONS = (
    "language lang author domain type datatype topic category tags keywords section 语言 作者 类型 类别 栏目"
)
_LIKELY_ANSWERS = re.compile(r"label|summary|class|intent|sentiment|标签|摘要|分类|情感|意图|结果")
_MOST_WAYS = 3


def require_document(column: str, text: str, others: dict[str, Any]) -> None:
    """Stop unless `text`, in `column` and beside the `others`, can only be a document."""
    if mark := TEMPLATE_MARK.match(text):
        raise Unclear(
            f"The text starts with {mark[1]}, so it seems to be a conversation that a chat template has written. "
            'Trained as text, it would teach the questions and those marks too. Give its turns as "messages".',
            ("To train it as text all the same", {"text": column}),
        )
    others = {name: value for name, value in others.items() if not is_empty(value)}
    if answers := _possible_answers(others) if others else []:
        answers.sort(key=lambda name: not _LIKELY_ANSWERS.search(normalise(name)))
        is_plain = len(answers) == 1 or _LIKELY_ANSWERS.search(normalise(answers[0]))
        offered = answers[:1] if is_plain else answers[:_MOST_WAYS]
        ways_on = [_way_to_learn(column, text, answer, answers, others) for answer in offered]
        if not is_plain:
            ways_on.append(
                ("To learn to answer with all of them, as JSON", {"prompt": column, "response": "+".join(answers)})
            )
        raise Unclear(
            f'"{column}" stands beside "{answers[0]}", which could be its answer.',
            *ways_on,
            ("To learn the text itself, as in pre-training", {"text": column}),
        )


def _way_to_learn(
    column: str, text: str, answer: str, answers: list[str], others: dict[str, Any]
) -> tuple[str, dict[str, str]]:
    sample = {column: text} | {name: others[name] for name in answers if name != answer} | {answer: others[answer]}
    question = "+".join(proposals.whole_question(column, answer, sample))
    return f'To learn to answer "{question}" with "{answer}"', {"prompt": question, "response": answer}


def _possible_answers(others: dict[str, Any]) -> list[str]:
    is_corpus = any(_PROVENANCE.fullmatch(normalise(name)) for name in others)
    has_ids = any(_BOOKKEEPING.fullmatch(normalise(name)) for name in others)
    answers = []
    for name, value in others.items():
        plain = normalise(name)
        is_a_documents_title = plain in _TITLES and (is_corpus or has_ids)
        if _PROVENANCE.fullmatch(plain) or _BOOKKEEPING.fullmatch(plain) or is_a_documents_title:
            continue
        is_statistic = not isinstance(value, str | list) and not _LIKELY_ANSWERS.search(plain)
        if not (is_corpus and (is_statistic or plain in _DESCRIPTIONS.split())):
            answers.append(name)
    return answers
