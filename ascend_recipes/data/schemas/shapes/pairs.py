"""From a row with a chosen and a rejected answer to two whole conversations."""

from collections.abc import Collection
from typing import Any

from ascend_recipes.data.schemas.shapes import exchanges
from ascend_recipes.data.schemas.shapes.candidates import has_candidates, is_scored_text, of_texts
from ascend_recipes.data.schemas.shapes.messages import Conversation, Message, is_message
from ascend_recipes.data.schemas.shapes.values import is_empty


def rejected_turns(cells: dict[str, Any], ignored: Collection[str]) -> list[Any]:
    """Return the conversation that ends with the rejected answer, or nothing if the row has no such answer.

    `exchanges.turns_of` gives the one that ends with the chosen answer.
    """
    if "worst" in cells:
        return exchanges.turns_of(cells | {"response": cells["worst"]}, ignored)
    rejected = cells.get("rejected")
    if is_empty(rejected):
        turns = exchanges.turns_of(cells, ignored)
        if not Conversation(turns, ignored).has_pair:
            return []
        return [*map(_other_way_round, turns[:-1]), _other_way_round(_with_the_worst_candidate(turns[-1]))]
    if "messages" not in cells:
        swapped = cells | {"chosen": rejected, "rejected": cells.get("chosen"), "response": None}
        return exchanges.turns_of(swapped, ignored)
    answer = _as_messages(rejected, ignored)
    if any(message["role"] == "user" for message in answer):  # it repeats the prompt
        return answer
    conversation = Conversation(exchanges.turns_of({"messages": cells["messages"]}, ignored), ignored).messages
    if not conversation or conversation[-1]["role"] != "assistant":
        return conversation + answer
    return conversation[: after_the_last_question(conversation)] + answer  # as in ms-swift, tool calls go too


def after_the_last_question(messages: list[Message]) -> int:
    """Return the index that follows the user's last message."""
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def _as_messages(answer: Any, ignored: Collection[str]) -> list[Message]:
    turns = answer if isinstance(answer, list) else [answer]
    if not any(map(is_message, turns)):
        turns = [{"role": "assistant", "content": answer}]
    return Conversation(turns, ignored).messages


def _with_the_worst_candidate(turn: dict[str, Any]) -> dict[str, Any]:
    """Return an exchange with only the worst of its ranked answers. Those of earlier exchanges are context."""
    key = next((key for key, value in turn.items() if has_candidates(value)), None)
    if key is None:
        return turn
    ranking = of_texts(turn[key], turn.get("score"))
    return turn | {key: [[ranking.best if ranking.worst is None else ranking.worst]], "score": None}


def _other_way_round(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn with the worst of the answers that it holds in place of the best."""
    turn = {key.strip().lower(): value for key, value in turn.items()}
    if not is_empty(turn.get("rejected")):
        return turn | {"chosen": turn["rejected"], "rejected": turn.get("chosen")}
    texts = turn.get("content")
    if isinstance(texts, list) and texts and all(map(is_scored_text, texts)):
        return turn | {"content": [text | {"score": -text["score"]} for text in texts]}
    return turn
