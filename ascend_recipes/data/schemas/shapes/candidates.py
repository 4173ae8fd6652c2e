"""The best and the worst of several answers to one question, by their scores, their ranks or a named winner."""

import re
from dataclasses import dataclass
from typing import Any

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import ColumnChoice, candidate_label, normalise
from ascend_recipes.data.schemas.shapes.values import NO_PREFERENCE, Unclear, is_empty, structure_in, text_of

_SCORES = ("sort", "score", "scores", "rating", "ratings", "reward", "rewards", "overallscore", "得分", "评分")
_RANKS = ("rank", "ranks", "排名")  # here the lowest is the best
_TEXTS = ("text", "answer", "response", "content", "completion", "output")
_TIE = re.compile(r"(tie|draw|both|neither|same|equal|none|平|都|一样|持平|相同|差不多).{0,20}")
_POSITIONS = {"left": 0, "first": 0, "左": 0, "right": 1, "second": 1, "右": 1}


@dataclass(frozen=True)
class RankedAnswers:
    best: Any
    worst: Any  # None if all are as good
    columns: tuple[str, ...] = ()  # that gave the order, beside those of the answers
    count: int = 0  # of the answers in a list


def in_a_row(row: dict[str, Any], choices: dict[str, ColumnChoice]) -> RankedAnswers | None:
    """Return the ranking of a row's answers, or None if it has no several answers with an order."""
    if "winner" in choices:
        return _by_winner(row, choices["candidates"].columns, choices["winner"].columns[0])
    choice = choices.get("candidates") or choices.get("response")
    if "candidates" in choices and len(choices["candidates"].columns) > 1:
        raise Unclear("Which of the candidates is the better one? Add winner=NAME to --columns.")
    if not choice or choice.function or len(choice.columns) > 1:
        return None
    cell = row[choice.columns[0]]
    answers = structure_in(cell) if "candidates" in choices else cell
    if not isinstance(answers, list) or not answers:
        return RankedAnswers(cell, None) if "candidates" in choices else None
    lists_answers = "candidates" in choices or normalise(choice.columns[0]) == "answers"  # and no entities with scores
    ranking = _by_a_list_beside(answers, row) or (_of_objects(answers) if lists_answers else None)
    if ranking or "candidates" not in choices:
        return ranking or (of_texts(answers) if has_candidates(answers) else None)
    if len(answers) == 1 and isinstance(answers[0], str):
        return RankedAnswers(answers[0], None)
    raise Unclear(
        f'"{choice.columns[0]}" lists several answers, and nothing tells the best. Add a list of their "scores".',
        (
            "If the best one comes first, to train only that in a supervised recipe",
            {"response": f"first({choice.columns[0]})"},
        ),
    )


def of_texts(candidates: list[list[str]], scores: Any = None) -> RankedAnswers:
    """Rank Qianfan's candidate answers, `[["one"], ["another"]]`. Without `scores`, they stand best first."""
    texts = [candidate[0] for candidate in candidates]
    return _ranked(texts, list(range(len(texts), 0, -1)) if is_empty(scores) else scores)


def best_candidate(value: Any, scores: Any = None) -> Any:
    """Return the best of Qianfan's candidate answers. Any other value stays."""
    return of_texts(value, scores).best if has_candidates(value) else value


def has_candidates(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(one, list) and len(one) == 1 and isinstance(one[0], str) for one in value)


def is_scored_text(item: Any) -> bool:
    """Whether this is one of Volcengine's candidate answers."""
    return isinstance(item, dict) and item.keys() - {"lm_loss_mask"} == {"text", "score"}


def _ranked(answers: list[Any], scores: Any, are_ranks: bool = False, columns: tuple[str, ...] = ()) -> RankedAnswers:
    if not (isinstance(scores, list) and len(scores) == len(answers)):
        raise BadRow("the candidate answers do not have one score each")
    try:
        merits = [-float(score) if are_ranks else float(score) for score in scores]
    except (TypeError, ValueError, OverflowError):
        raise BadRow("the candidate answers do not have one score each") from None
    worst = answers[merits.index(min(merits))] if min(merits) < max(merits) else None
    return RankedAnswers(answers[merits.index(max(merits))], worst, columns, len(answers))


def _by_a_list_beside(answers: list[Any], row: dict[str, Any]) -> RankedAnswers | None:
    """Rank a list of texts by another column's list of as many scores or ranks."""
    texts = [one[0] for one in answers] if has_candidates(answers) else answers
    if not all(isinstance(text, str) for text in texts):
        return None
    for name, cell in row.items():
        if normalise(name) in (*_SCORES, *_RANKS):
            scores = structure_in(cell)
            if isinstance(scores, list) and len(scores) == len(texts) > 1:
                return _ranked(texts, scores, normalise(name) in _RANKS, (name,))
    return None


def _of_objects(answers: list[Any]) -> RankedAnswers | None:
    """Rank a list such as `[{"answer": "one", "rank": 1}, ...]`."""
    if not all(isinstance(answer, dict) for answer in answers):
        return None
    text = next((key for key in answers[0] if normalise(key) in _TEXTS), None)
    order = next((key for key in answers[0] if normalise(key) in (*_SCORES, *_RANKS)), None)
    if not (text and order):
        return None
    return _ranked([one.get(text) for one in answers], [one.get(order) for one in answers], normalise(order) in _RANKS)


def _by_winner(row: dict[str, Any], columns: tuple[str, ...], winner: str) -> RankedAnswers:
    """Rank two answers by a column that gives the better one's name, number, letter or side."""
    if len(columns) != 2:
        raise Unclear(f'"{winner}" can choose between two answers. Name both, as in --columns candidates=NAME+NAME.')
    shown = text_of(row[winner])
    word = normalise(shown).removesuffix(".0")
    if not word or _TIE.fullmatch(word):
        raise BadRow(NO_PREFERENCE, f"{winner} is {shown[:40] or 'empty'}")
    labels = [candidate_label(name) for name in columns]
    label = candidate_label(re.sub("(is)?better$|更好$|较好$|好$", "", word))
    position = _POSITIONS.get(word)
    if word in map(normalise, columns):
        position = [normalise(name) for name in columns].index(word)
    elif label and label in labels and not shown.strip().startswith("-"):
        position = labels.index(label)
    if position is None:
        raise Unclear(
            f'"{winner}" holds {shown[:40]}, and it is not clear whether that is "{columns[0]}" or "{columns[1]}". '
            "Write the better answer's column name in it, or tie."
        )
    return RankedAnswers(row[columns[position]], row[columns[1 - position]])
