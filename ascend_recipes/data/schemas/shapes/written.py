"""Conversations that are written as text: as JSON or Python in a cell, or with the marks of a chat template."""

import re
from typing import Any

from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.column_names import ColumnChoice
from ascend_recipes.data.schemas.shapes.messages import is_conversation, is_message, role_of
from ascend_recipes.data.schemas.shapes.values import Unclear, structure_in

RENDERED = "a conversation written out as text, which is read as its turns"
THOUGHT_BLOCK = "reasoning in <|begin_of_thought|>, which is read as reasoning"

ANTHROPIC_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ")  # as in the HH-RLHF data
TEMPLATE_MARK = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|(?:im_start|start_header_id|system|user)\|>|\[INST\]|<start_of_turn>)"
)
_CHATML_TURN = re.compile(r"\s*<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>\s*(?:<\|endoftext\|>\s*)?", re.DOTALL)
_CHATML_CUE = re.compile(r"<\|im_start\|>assistant\s*(?:<think>\s*(?:</think>\s*)?)?\Z")
_ANTHROPIC_CUE = re.compile(r"\n\nAssistant:\s*\Z")
_THOUGHT = re.compile(
    r"\s*<\|begin_of_thought\|>(.*)<\|end_of_thought\|>\s*<\|begin_of_solution\|>(.*)<\|end_of_solution\|>\s*",
    re.DOTALL,
)
_ANSWERS = ("response", "chosen", "rejected")


def transcript(text: Any, speaker: re.Pattern[str] | None = None) -> list[dict[str, str]]:
    """Return the turns of a text that is a whole conversation, in ChatML or with `speaker`'s marks. Else nothing."""
    if not isinstance(text, str):
        return []
    if speaker and speaker.match(text):
        _, *words = speaker.split(text)
        return [{"role": role, "content": said.strip()} for role, said in zip(words[::2], words[1::2], strict=True)]
    turns, end = [], 0
    while found := _CHATML_TURN.match(text, end):
        turns.append({"role": found[1], "content": found[2]})
        end = found.end()
    return turns if end == len(text) else []


def as_turns(cells: dict[str, Any], choices: dict[str, ColumnChoice]) -> dict[str, Any]:
    """Return those of a row's cells that hold a conversation as text, as its turns. `json(NAME)` keeps one as text."""
    if not any(map(_may_be_written, cells.values())):  # as in nearly all rows
        return {}
    free = {part: cell for part, cell in cells.items() if part in choices and not choices[part].function}
    found: dict[str, Any] = {}
    asked = "prompt" if cells.get("prompt") else "input"
    if turns := _prompt_turns(free.get(asked), asked, choices):
        found[asked] = turns
        for part in _ANSWERS:  # a template leaves the space before an answer, or the end of its turn, to the answer
            if isinstance(answer := free.get(part), str):
                found[part] = answer.strip().removesuffix("<|im_end|>")
    prompt = structure_in(free.get(asked))
    answers = {part: turns for part in _ANSWERS if (turns := _answer_turns(free.get(part)))}
    if prompt is not free.get(asked) and _awaits_an_answer(prompt):
        found[asked] = prompt
    # Beside a plain question, a message in JSON may be the very answer that is asked for.
    is_repeated = any(turn.get("content") == prompt for turn in answers.get("response", ()))
    if asked in found or "chosen" in answers or is_repeated or is_conversation(prompt):
        found |= answers
    return found


def _may_be_written(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lstrip().startswith(("[", "{", "<", "Human: "))
    return isinstance(cell, list)


def _prompt_turns(prompt: Any, part: str, choices: dict[str, ColumnChoice]) -> list[dict[str, str]]:
    """Return the turns of a prompt that a chat template has written, up to where it cues the answer."""
    if is_conversation(prompt) and len(prompt) == 1:
        prompt = prompt[0].get("content")
    if not isinstance(prompt, str):
        return []
    if "\n\nAssistant:" in prompt and (cue := _ANTHROPIC_CUE.search(prompt)):
        return transcript(prompt[: cue.start()], ANTHROPIC_SPEAKER)
    if not (mark := TEMPLATE_MARK.match(prompt)):
        return []
    if turns := transcript(_CHATML_CUE.sub("", prompt)):
        return turns
    if "<|im_end|>" in prompt and transcript(prompt.rpartition("<|im_start|>assistant")[0]):
        raise BadRow("the prompt ends with the start of an answer, and an answer can't be continued")
    raise Unclear(
        f"The question starts with {mark[1]}, so a chat template seems to have written it, and the model's own would "
        'be put around it. Give the bare question, or its turns as "messages".',
        ("If those marks belong to the question", {part: f"json({choices[part].columns[0]})"}),
    )


def _awaits_an_answer(prompt: Any) -> bool:
    """Whether a value is a prompt's messages. A chat that is over may be a text to classify or to sum up."""
    turns: Any = prompt.get("messages") if isinstance(prompt, dict) else prompt
    return is_conversation(turns) and is_message(turns[-1]) and role_of(turns[-1].get("role")) in ("user", "tool")


def _answer_turns(cell: Any) -> list[dict[str, Any]]:
    """Return the messages that a text holds in JSON or Python, perhaps inside a server's whole reply."""
    value = structure_in(cell)
    if value is cell:
        return []
    if isinstance(value, dict) and isinstance(choices := value.get("choices"), list) and len(choices) == 1:
        value = choices[0].get("message") if isinstance(choices[0], dict) else None
    turns = value if isinstance(value, list) else [value]
    return turns if all(map(is_message, turns)) else []


def read_thought_blocks(messages: list[dict[str, Any]]) -> bool:
    """Move OpenThoughts' blocks out of the answers into their reasoning, and return whether there were any.

    Where a prompt asks for those marks, they are the answer's form, and stay.
    """
    marked = [message for message in messages if "<|begin_of_thought|>" in message["content"]]
    if not marked or any(message["role"] != "assistant" for message in marked):
        return False
    blocks = [(message, found) for message in marked if (found := _THOUGHT.fullmatch(message["content"]))]
    for message, found in blocks:
        message["content"], message["reasoning_content"] = found[2].strip(), found[1].strip()
    return bool(blocks)
