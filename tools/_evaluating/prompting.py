"""The prompt that tells the task to a model that was not trained on it: the labels or keys, and some training rows."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ascend_recipes.answers.generation.answers import Request
from ascend_recipes.answers.judging.task import JSON, LABELS, Task
from ascend_recipes.base.console import UserError
from ascend_recipes.data.answer_sets.json_schema import Schema
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.samples import row_files
from ascend_recipes.data.schemas.records import Message
from ascend_recipes.runs.results.finished_run import FinishedRun
from common.tokenization.encoder import Encoder

from _evaluating.wording import Words

_TOKENS_OF_LABELS, _TOKENS_OF_EXAMPLES = 4_096, 1_024
_FEWEST_EXAMPLES = 3  # which are shown even if they are long, if the model has room for them
_TOKENS_AROUND_AN_EXAMPLE = 16  # that a template adds, at most
_SPARE_TOKENS = 96  # for the instruction's own words, and for a label


@dataclass(frozen=True)
class TaskPrompt:
    instruction: str
    examples: list[Message]  # questions and answers in turn
    labels_left_out: int = 0

    @classmethod
    def of(cls, run: FinishedRun, task: Task, words: Words, room: int) -> "TaskPrompt":
        """Return a prompt of up to `room` tokens. If not all labels fit, it names the commonest."""
        tokenizer, instruction, left_out = run.tokenizer(), "", 0
        room -= _SPARE_TOKENS

        def tokens_of(text: str) -> int:
            return len(tokenizer.encode(text, add_special_tokens=False))

        if task.kind == LABELS:
            labels = list(run.training_rows_fact("labels", {}) or task.labels)
            fitting = _how_many_fit((tokens_of(label) + 1 for label in labels), min(_TOKENS_OF_LABELS, room // 2))
            instruction, left_out = words("task of labels", labels="\n".join(labels[:fitting])), len(labels) - fitting
        elif task.kind == JSON:
            keys = words("task of keys", keys=json.dumps(_outline(run.answer_set.schema or {}), ensure_ascii=False))
            has_keys = run.answer_set.has_keys and tokens_of(keys) <= min(_TOKENS_OF_LABELS, room // 2)
            instruction = words("task of json") + (keys if has_keys else "")
        room -= tokens_of(instruction)
        exchanges = [record["messages"] for record in row_files.read_examples(run.folder)]
        sizes = [sum(tokens_of(turn["content"]) for turn in turns) + _TOKENS_AROUND_AN_EXAMPLE for turns in exchanges]
        shown = _how_many_fit(sizes, min(room, max(_TOKENS_OF_EXAMPLES, sum(sizes[:_FEWEST_EXAMPLES]))))
        return cls(instruction, [turn for turns in exchanges[:shown] for turn in turns], left_out)

    @property
    def example_count(self) -> int:
        return len(self.examples) // 2

    def requests(self, requests: Iterable[Request], encoder: Encoder) -> Iterator[Request]:
        """Yield each request with the instruction after its system prompt, and the examples before its question."""
        for request in requests:
            text = "\n\n".join(filter(None, [request.system, self.instruction]))
            system = [{"role": "system", "content": text}] if text else []
            messages = [*system, *self.examples, *request.messages[bool(request.system) :]]
            try:
                ids = encoder.prompt({"messages": messages, "tools": request.tools}, bool(request.thinking))
            except BadRow as fault:
                raise UserError(
                    f"The start model can't be told the task: {fault.reason}. Use --against base."
                ) from None
            yield replace(request, ids=ids, messages=messages, thinking=bool(request.thinking))


def _how_many_fit(sizes: Iterable[int], room: int) -> int:
    fitting = 0
    for size in sizes:
        room -= size
        if room < 0:
            break
        fitting += 1
    return fitting


def _outline(schema: Schema) -> object:
    """Return a schema in the shape of an answer, with each value's type or choices in its place."""
    if "properties" in schema:
        return {key: _outline(inner) for key, inner in schema["properties"].items()}
    if "items" in schema:
        return [_outline(schema["items"])]
    choices = schema.get("enum") or schema.get("type") or "any"
    return choices if isinstance(choices, str) else " | ".join("null" if one is None else one for one in choices)
