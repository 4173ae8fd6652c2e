"""A few training rows that show the task, for a model that was not trained on it."""

from collections import Counter
from collections.abc import Iterable

from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.records import Record

MOST_EXAMPLES = 20


def choose(records: Iterable[Record]) -> list[Record]:
    """Return the first exchange of some of these conversations, with as many different answers as there are."""
    times_seen, ranked = Counter[str](), list[tuple[int, Record]]()
    for record in records:
        turns = [message for message in record.get("messages", []) if message["role"] != "system"][:2]
        if [turn["role"] for turn in turns] != ["user", "assistant"] or turns[1].keys() & {"tool_calls", "weight"}:
            continue
        if "pictures" in turns[0]:  # without them, its answer would show how to invent one
            continue
        answer = split_reasoning(turns[1])[1].strip()
        exchange = [{"role": "user", "content": turns[0]["content"]}, {"role": "assistant", "content": answer}]
        ranked.append((times_seen[answer], {"messages": exchange}))
        times_seen[answer] += 1
    return [example for _, example in sorted(ranked, key=lambda pair: pair[0])[:MOST_EXAMPLES]]
