"""What a column's name says: the usual names of each part, and how names are compared."""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ascend_recipes.base.commands import quoted
from ascend_recipes.data.files.rows import BadRow

# Of two names in one group, neither is the likelier; a later group counts only when the earlier ones are absent.
USUAL_NAMES = {
    "messages": ["messages conversations conversation", "dialog dialogue chat contextmessages 对话"],
    "prompt": [
        "instruction question prompt query problem 指令 问题 提问 问",
        "instructions questions q user human 用户 客户 用户问题 客户问题 标准问 标准问题 问句",
    ],
    "input": ["input inputs 输入", "context 上下文 背景"],
    "response": [
        "output answer response completion reply 输出 答案 回答 回复 答",
        "outputs answers a assistant solution target targets 助手 客服 答复 客服回复 客服回答 标准答案 标准回答",
    ],
    "reasoning": ["reasoningcontent reasoning thinking 思考 思考过程 推理过程"],
    "system": ["system systemprompt systemmessage metainstruction 系统提示 系统提示词"],
    "history": ["history 历史 历史对话"],
    "tools": ["tools functions 工具"],
    "text": ["text 文本", "content document 正文 内容"],
    "chosen": [
        "chosen chosenresponse responsechosen chosenmessages 好回答 好的回答",
        "preferredoutput preferredcompletion responsej",
    ],
    "rejected": [
        "rejected rejectedresponse responserejected rejectedmessages reject 差回答 差的回答",
        "nonpreferredoutput nonpreferredcompletion responsek",
    ],
    "candidates": ["responses generations completions candidates 候选回答"],
}
_CANDIDATE = re.compile(r"(response|answer|output|completion|reply|model|assistant|回答|回复|答案|模型)?([0-2ab])")
_PEOPLE = {"user", "human", "assistant", "用户", "客户", "助手", "客服"}
_SAID = {
    "prompt": "(content|text|message|body|内容|留言|咨询|描述)$",
    "response": "(resolution|方案|处理结果|处理意见)$",
}
_SUMMARY = {"summary", "摘要"}
ROW_NUMBER = re.compile(r"id|uid|uuid|idx|index|no\.?|#|序号|编号|unnamed\d*")


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that `--columns` gives one part: `A`, `A+B`, `json(A)` or `first(A)`."""

    columns: tuple[str, ...]
    function: str = ""
    is_unopened: bool = False  # whether `A.key` has found only the column A, as in a table's header


def candidate_label(name: str) -> str:
    """Return the number or letter of a name such as `response_1` or `model_a`, or else nothing."""
    found = _CANDIDATE.fullmatch(normalise(name).rpartition(".")[2])
    return found[2] if found else ""


def numbered_answers(names: Iterable[str]) -> list[str]:
    """Return the columns such as `response_0` and `response_1`, in the order of their labels."""
    answers = [name for name in names if candidate_label(name) and not re.match("model|模型|.$", normalise(name))]
    return sorted(answers, key=candidate_label)


def by_usual_names(names: list[str], named: Collection[str]) -> dict[str, list[str]]:
    """Return the columns that could play each part which `--columns` has left open."""
    found: dict[str, list[str]] = {}
    if "b" in map(normalise, names):  # then A is an option of a multiple-choice question, and not its answer
        names = [name for name in names if normalise(name) != "a"]
    for part, groups in USUAL_NAMES.items():
        for group in groups if part not in named else ():
            if matches := [name for name in names if normalise(name) in group.split()]:
                found[part] = matches
                break
    _add_rivals_of_people(found, names)
    present = {*found, *named}
    # ERNIE's names. `src` alone is as likely to tell where a row came from.
    if {"src", "tgt"} <= set(names) and not present & {"messages", "prompt", "input"}:
        return {"prompt": ["src"], "response": ["tgt"]} | found
    if "text" in found and "messages" not in present:
        has_question, has_answer = present & {"prompt", "input"}, present & {"response", "chosen"}
        summaries = [name for name in names if normalise(name) in _SUMMARY]
        is_a_pair = sum(not ROW_NUMBER.fullmatch(normalise(name)) for name in names) == 2
        if has_answer and not has_question and is_a_pair and not _names_a_person(found.get("response", [])):
            found["prompt"] = found.pop("text")
        elif has_question and not has_answer and "reasoning" in present:  # as a reasoning model's server names them
            found["response"] = found.pop("text")
        elif summaries and present == {"text"} and is_a_pair:  # ChatGLM's; among more columns, it may describe a page
            found = {"prompt": found["text"], "response": summaries}
    return found


def _names_a_person(columns: list[str]) -> bool:
    return any(normalise(name) in _PEOPLE for name in columns)


def _add_rivals_of_people(found: dict[str, list[str]], names: list[str]) -> None:
    """Let a column such as 留言 compete with one such as 客户, which may hold who spoke and not what was said."""
    people = [part for part in _SAID if _names_a_person(found.get(part, []))]
    for part in people if len(people) == 1 else ():  # `user` beside `assistant` is a pair of texts
        taken = [name for other in ("prompt", "input", "response") for name in found.get(other, [])]
        found[part] += [name for name in names if name not in taken and re.search(_SAID[part], normalise(name))][:1]


def only_choice(part: str, candidates: list[str]) -> ColumnChoice:
    """Return the one column that could play a part. Raise `BadRow` if there are several."""
    if len(candidates) > 1:
        alike = normalise(candidates[0]) == normalise(candidates[1])
        remedy = "rename one" if alike else f"choose with {flag({part: candidates[0]})}"
        raise BadRow(f"{' or '.join(candidates)} could be the {part}; {remedy}")
    return ColumnChoice((candidates[0],))


def flag(named: dict[str, str]) -> str:
    """Return `--columns` with these parts, ready to paste into a shell."""
    text = ",".join(f"{part}={name}" for part, name in named.items())
    return f"--columns {quoted(text)}"


@functools.lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """Return a column's name without its case, spacing and decoration."""
    return re.sub(r"[\s_\-:：*\ufeff\u200b]", "", name).casefold()
