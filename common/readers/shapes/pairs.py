"""From a row with a chosen and a rejected answer to two whole conversations."""

from collections.abc import Collection
from typing import Any

from common.readers.shapes import exchanges
from common.readers.shapes.candidates import is_scored_text
from common.readers.shapes.messages import Conversation, Message, is_message
from common.readers.shapes.values import is_empty


def rejected_turns(cells: dict[str, Any], ignored: Collection[str]) -> list[Any]:
    """Return the conversation that ends with the rejected answer, or nothing if the row has no such answer.

    `exchanges.turns_of` gives the one that ends with the chosen answer.
    """
    rejected = cells.get("rejected")
    if is_empty(rejected):
        turns = exchanges.turns_of(cells, ignored)
        return [_other_way_round(turn) for turn in turns] if Conversation(turns, ignored).has_pair else []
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


def _other_way_round(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn with the worst of the answers that it holds in place of the best."""
    turn = {key.strip().lower(): value for key, value in turn.items()}
    if not is_empty(turn.get("rejected")):
        return turn | {"chosen": turn["rejected"], "rejected": turn.get("chosen")}
    texts = turn.get("content")
    if isinstance(texts, list) and texts and all(map(is_scored_text, texts)):
        return turn | {"content": [text | {"score": -text["score"]} for text in texts]}
    return turn
