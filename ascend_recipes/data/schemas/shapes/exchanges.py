"""From a row's question and answer, its preference pair or its transcript, to turns."""

import re
from collections.abc import Collection
from typing import Any

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.shapes.cells import Several
from ascend_recipes.data.schemas.shapes.dialects import PART_TYPES
from ascend_recipes.data.schemas.shapes.messages import Conversation, is_conversation, is_message, only_item, role_of
from ascend_recipes.data.schemas.shapes.values import Unclear, is_empty, json_text, list_of, require_known, text_of
from ascend_recipes.data.schemas.shapes.written import ANTHROPIC_SPEAKER, transcript

_MOSS_MARKS = re.compile(r"^<\|[\w ]+\|>:\s*|\s*<eo[hmtcr]>\s*$")


def text_cell(value: Any, ignored: Collection[str]) -> str:
    """Return a cell's text, which may be given as a message's parts."""
    if not isinstance(value, list) or not value:
        return text_of(value)
    return "".join(one["content"] for one in Conversation([{"role": "user", "content": value}], ignored).messages)


def turns_of(cells: dict[str, Any], ignored: Collection[str]) -> list[Any]:
    """Return the turns of a row that has a conversation, or a question and an answer. Of a pair, the preferred ones."""
    chosen: Any = cells.get("chosen")
    answer: Any = cells.get("response")
    if "messages" in cells:
        turns = _from_moss(cells["messages"]) or list_of(cells["messages"], "the conversation")
        turns = turns if is_empty(chosen) else _continued(turns, chosen, ignored)
        return _with_reasoning(turns, cells.get("reasoning"))
    if not is_empty(chosen):
        if not is_empty(answer) and answer != chosen:
            raise Unclear(
                "A row has an answer, and another that is marked as chosen. Name the one to train with --columns "
                "response=NAME,ignore=NAME."
            )
        answer = transcript(chosen, ANTHROPIC_SPEAKER) or chosen
    if isinstance(answer, Several):
        return _side_by_side(cells.get("prompt", cells.get("input")), answer, cells.get("masks"))
    answer = [answer] if is_message(answer) else answer
    if not is_conversation(answer):
        reply = {"role": "assistant", "content": json_text(answer) if _is_data(answer) else answer}
        if "reasoning" in cells:
            reply["reasoning_content"] = cells["reasoning"]
        return [*_history(cells), *_question(cells, ignored), reply]
    if (not is_empty(chosen) or _repeats(answer, cells.get("prompt"))) and _has_a_question(answer, ignored):
        return _only_the_difference(answer, cells.get("rejected"))  # it repeats the prompt
    return _with_reasoning([*_history(cells), *_question(cells, ignored), *answer], cells.get("reasoning"))


def _with_reasoning(turns: list[Any], reasoning: Any) -> list[Any]:
    """Return a conversation whose last answer has the reasoning of a column beside it."""
    if is_empty(reasoning):
        return turns
    last = turns[-1] if turns and isinstance(turns[-1], dict) else {}
    if role_of(last.get("role") or last.get("from")) not in ("assistant", "call"):
        raise BadRow("the conversation does not end with an answer that the reasoning could belong to")
    return [*turns[:-1], last | {"reasoning_content": reasoning}]


def turns_to_answer(cells: dict[str, Any], ignored: Collection[str]) -> list[Any]:
    """Return the turns of a row that awaits its answer. A text is taken for the question."""
    if "messages" in cells:
        return turns_of(cells, ignored)
    if "text" in cells:
        return transcript(cells["text"]) or _question({"prompt": cells["text"]}, ignored)
    return [*_history(cells), *_question(cells, ignored)]


def xtuner_document(turns: list[Any], ignored: Collection[str]) -> str:
    """Return the text of XTuner's pre-training row, which is one turn with no question. Else nothing."""
    if len(turns) != 1 or not isinstance(turns[0], dict):
        return ""
    filled = {key: value for key, value in turns[0].items() if not is_empty(value)}
    if filled.get("role") == "pretrain":
        require_known(filled, ("role", "content"), "A message", ignored)
        return text_cell(filled.get("content"), ignored)
    return text_of(filled["output"]) if "input" in turns[0] and filled.keys() == {"output"} else ""


def _history(cells: dict[str, Any]) -> list[Any]:
    """Return Alpaca's earlier exchanges. Before a preferred answer, or a prompt of messages, they are only context."""
    turns: list[Any] = []
    for exchange in list_of(cells.get("history"), "the history"):
        if isinstance(exchange, list) and len(exchange) == 2:
            turns += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
        elif isinstance(exchange, dict):
            turns.append(exchange)
        else:
            raise BadRow("the history is not a list of [question, answer] pairs")
    is_context = is_conversation(cells.get("prompt")) or not is_empty(cells.get("chosen"))
    return _as_context(turns) if is_context else turns


def _question(cells: dict[str, Any], ignored: Collection[str]) -> list[Any]:
    prompt, more = only_item(cells.get("prompt")), only_item(cells.get("input"))
    if is_empty(prompt):
        prompt, more = more, None
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference rows
        require_known(prompt, ("messages", "tools", "parallel_tool_calls"), "The prompt", ignored)
        prompt = [{"role": "system", "tools": prompt.get("tools")}, *list_of(prompt["messages"], "the conversation")]
    elif not is_conversation(prompt):
        texts = [text_cell(prompt, ignored), text_cell(more, ignored)]
        return [{"role": "user", "content": "\n".join(text for text in texts if text.strip())}]
    if not is_empty(more):
        raise BadRow("the prompt is a list of messages, and has no place for the input beside it")
    return _as_context(prompt)  # TRL's prompt and completion may each be a list of messages


def _side_by_side(questions: Any, answers: Several, masks: list[Any] | None) -> list[Any]:
    """Return the turns of a list of questions beside a list of their answers, as ERNIE's `src` and `tgt` are."""
    if not (isinstance(questions, list) and len(questions) == len(answers)):
        raise answers.doubt
    exchanges = zip(questions, answers, masks or [1] * len(answers), strict=True)
    return [{"question": question, "answer": answer, "weight": weight} for question, answer, weight in exchanges]


def _from_moss(chat: Any) -> list[Any]:
    """Return the turns of MOSS's `{"turn_1": {...}, ...}`, without its marks and its fields that say None."""
    if not (isinstance(chat, dict) and "turn_1" in chat and all(isinstance(turn, dict) for turn in chat.values())):
        return []
    turns = []
    for name in sorted(chat, key=lambda name: (len(name), name)):
        bare = {key: _MOSS_MARKS.sub("", text) if isinstance(text, str) else text for key, text in chat[name].items()}
        turns.append({key: text for key, text in bare.items() if text != "None" or key in ("Human", "MOSS")})
    return turns


def _continued(turns: list[Any], chosen: Any, ignored: Collection[str]) -> list[Any]:
    """Return a conversation with the preferred answer at its end."""
    if isinstance(chosen, Several):
        raise chosen.doubt
    if is_message(chosen):
        chosen = [chosen]
    elif not is_conversation(chosen):
        chosen = [{"role": "assistant", "content": chosen}]
    so_far, preferred = (Conversation(one, ignored).messages for one in (turns, chosen))
    if so_far[-1:] == preferred[-1:]:
        return turns
    if _has_a_question(chosen, ignored):  # it repeats the prompt
        return _only_the_difference(chosen, turns)
    if so_far and so_far[-1]["role"] == "assistant":
        raise Unclear(
            "A conversation ends with an answer, and the row has another that is marked as chosen. Remove the one that "
            "should not be trained."
        )
    return [*_as_context(turns), *chosen]


def _only_the_difference(chosen: list[Any], rejected: Any) -> list[Any]:
    """Return a preferred conversation, with the turns that the rejected one has too as context."""
    other = transcript(rejected, ANTHROPIC_SPEAKER) or (rejected if is_conversation(rejected) else chosen)
    shared = next((i for i, (one, two) in enumerate(zip(chosen, other, strict=False)) if one != two), len(chosen) - 1)
    return [*_as_context(chosen[:shared]), *chosen[shared:]]


def _repeats(answer: list[Any], prompt: Any) -> bool:
    """Whether an answer's messages begin with the prompt, given as a text."""
    return isinstance(prompt, str) and any(is_message(turn) and turn.get("content") == prompt for turn in answer[:2])


def _has_a_question(turns: list[Any], ignored: Collection[str]) -> bool:
    return any(message["role"] == "user" for message in Conversation(turns, ignored).messages)


def _as_context(turns: list[Any]) -> list[Any]:
    return [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in turns]


def _is_data(answer: Any) -> bool:
    """Whether an answer column holds entities, such as `[{"type": "city", "text": "Oban"}]`, and no message's parts."""
    if not (isinstance(answer, list) and answer and all(isinstance(item, dict) for item in answer)):
        return False
    is_one_text = len(answer) == 1 and answer[0].keys() == {"text"}
    return not is_one_text and not any(str(item.get("type")) in PART_TYPES for item in answer)
