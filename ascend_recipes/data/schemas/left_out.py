"""Stopping at a column that plays no part, and yet bears on what should be learnt."""

import re
from typing import Any

from ascend_recipes.data.schemas.column_names import ColumnChoice, candidate_label, normalise, numbered_answers
from ascend_recipes.data.schemas.shapes.values import Unclear, is_empty

_OPTION = re.compile(r"options|choices|[a-f]|(option|choice|选项)[a-f1-6]?|[a-f]选项")
_PASSAGE = re.compile("passage|paragraph|article|材料|文章|段落")
_OF_THE_CONVERSATION = ("toolcalls", "functioncall", "history")
_WINNER = re.compile("better|winner|prefer|overallresponse|更好|胜")
_REASONING = re.compile(
    "(?<![a-z])cot(?![a-z])|think|thought|reasoning|rationale|^(analysis|explanation)$"
    "|解析$|思考|思维|思路|推理|(解题|分析)过程"
)
_ABOUT_REASONING = re.compile(r"(id|type|effort|level|mode|tokens|count|length|time|model|类型|时间|模式)$")
_SHORTEST_REASONING = 8  # characters; less is a class or a setting
_ANSWERS = ("response", "answer", "output", "completion", "回答", "答案")


def require_nothing_lost(row: dict[str, Any], choices: dict[str, ColumnChoice], others: list[str]) -> None:
    """Stop at one of the `others` that belongs to the exchange: a question's options or passage, calls or history."""
    filled = [name for name in others if not is_empty(row[name])]
    if part := next((part for part in ("prompt", "input") if part in choices), None):
        options = [name for name in filled if _OPTION.fullmatch(normalise(name))]
        if options and not (len(options) == 1 and len(options[0]) == 1):
            raise _belongs_to_the_question("the options", options, part, choices[part])
        passages = [name for name in filled if _PASSAGE.fullmatch(normalise(name)) and len(str(row[name])) > 30]
        if passages and not ("input" in choices and "prompt" in choices):
            raise _belongs_to_the_question("the text", passages, part, choices[part])
    for name in filled:
        if normalise(name) in _OF_THE_CONVERSATION and row[name] != "[]":
            raise Unclear(
                f'"{name}" would be lost: it is not read beside these columns. Write it into a list of "messages".',
                ("To leave it out", {"ignore": name}),
            )
        if name == "instances" and isinstance(row[name], list):
            raise Unclear(
                '"instances" holds the rest of the question.',
                ("If each row has one", {"input": "instances.input"}),
                ("To leave it out", {"ignore": name}),
            )


def _belongs_to_the_question(what: str, names: list[str], part: str, choice: ColumnChoice) -> Unclear:
    return Unclear(
        f'"{names[0]}" seems to hold {what} of the question, which would be trained without that.',
        ("To add that to it", {part: "+".join([*choice.columns, *names])}),
        ("To leave that out", {"ignore": "+".join(names)}),
    )


def require_no_winner(choices: dict[str, ColumnChoice], others: list[str]) -> None:
    """Stop if one of two numbered answers is always trained, while a column says which of them is better."""
    named = [choices[part].columns[0] for part in ("chosen", "response", "rejected") if part in choices]
    if not (named and candidate_label(named[0])):
        return
    answers = numbered_answers([*named, *others])
    winner = next((name for name in others if _WINNER.search(normalise(name))), None)
    if winner and len(answers) == 2:
        by_winner = {"chosen": "", "rejected": "", "response": "", "candidates": "+".join(answers), "winner": winner}
        raise Unclear(
            f'"{winner}" seems to say which of "{answers[0]}" and "{answers[1]}" is better, row by row.',
            ("To go by that", by_winner),
            (f'If "{named[0]}" is always the better one', {"ignore": winner}),
        )


def require_no_reasoning(row: dict[str, Any], choices: dict[str, ColumnChoice], others: list[str]) -> None:
    """Stop at a column that seems to hold the answer's reasoning. Without it, a model would be taught not to think."""
    for name in others if "reasoning" not in choices else ():
        text = row[name]
        if not isinstance(text, str) or len(text) < _SHORTEST_REASONING or re.fullmatch(r"[!-~]+", text):
            continue
        words = re.sub("(?<=[a-z])(?=Co[Tt])", "_", name).lower()
        if _REASONING.search(words) and not _ABOUT_REASONING.search(normalise(name)):
            raise Unclear(
                f'"{name}" seems to hold the reasoning behind the answer, which would be trained without it.',
                ("To train the reasoning too", {"reasoning": name}),
                ("To train the bare answer", {"ignore": name}),
            )


def require_no_answer(row: dict[str, Any], others: list[str]) -> None:
    """Stop at a column that could answer the question with which a conversation ends."""
    for name in others:
        if normalise(name) in _ANSWERS and not is_empty(row[name]):
            raise Unclear(
                f'A conversation ends with a question, and "{name}" could be its answer.',
                ("To train that answer", {"chosen": name}),
                ("To leave the question out", {"ignore": name}),
            )
