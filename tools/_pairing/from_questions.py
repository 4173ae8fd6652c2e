"""The teacher's answers to the user's own questions."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.base.console import UserError, printable, say
from ascend_recipes.data import reading
from ascend_recipes.data.files import sources
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.preference_rows import as_context
from ascend_recipes.data.schemas.question_rows import QuestionCleaner, QuestionColumns

from _pairing.teacher import Ask

EMPTY = "the answer is empty"
NO_REASONING = "the teacher gave no reasoning"


class FromQuestions:
    unit = "question"

    def __init__(self, options: Namespace) -> None:
        self._options, self._has_a_system = options, False
        self.paths = sources.find(options.questions, hub=options.hub)
        self.max_new_tokens = options.max_new_tokens or (4096 if options.reasoning else 1024)

    @property
    def columns(self) -> tuple[str, ...]:
        system, reasoning = ("system",) if self._has_a_system else (), ("reasoning",) if self._options.reasoning else ()
        return (*system, "question", *reasoning, "answer", "source")

    def items(self) -> Iterator[dict[str, Any]]:
        options, bad = self._options, list[reading.Entry]()
        cleaner = QuestionCleaner(QuestionColumns(options.columns), options.system, options.tools)
        for path in self.paths:
            for row in reading.rows_of(path, cleaner, options.encoding, say):
                try:
                    record = reading.record_of(row, cleaner)
                except BadRow as fault:
                    bad.append(reading.Entry(row.file, row.line, "", reason=printable(fault.reason)))
                    continue
                if not _fits_a_sheet(record) and options.output.suffix.lower() != ".jsonl":
                    raise UserError(
                        f"{row.file}:{row.line} has earlier turns or tools, which a sheet can't hold. Give --output "
                        "a .jsonl file."
                    )
                self._has_a_system |= record["messages"][0]["role"] == "system"
                yield {"messages": record["messages"], "tools": record["tools"], "source": f"{row.file}:{row.line}"}
        reading.require_named_columns(cleaner)
        reading.say_changes({}, bad)

    def source(self, item: dict[str, Any]) -> str:
        return item["source"]

    def ask(self, item: dict[str, Any]) -> Ask:
        return Ask(item["messages"], item["tools"], reasons=self._options.reasoning)

    def rows(self, item: dict[str, Any], reply: Answer) -> Iterator[dict[str, Any] | str]:
        """Yield the row, or the reason why there is none."""
        reasoning = reply.reasoning if self._options.reasoning else ""
        if not reply.text and not (reply.calls and item["tools"]):
            yield EMPTY
        elif self._options.reasoning and not reasoning:
            yield NO_REASONING
        elif _fits_a_sheet(item):
            *system, question = (message["content"] for message in item["messages"])
            row = {"system": "".join(system), "question": question, "reasoning": reasoning, "answer": reply.text}
            yield {name: text for name, text in row.items() if text} | {"source": item["source"]}
        else:
            calls = [{"type": "function", "function": call} for call in reply.calls]
            more = {name: value for name, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}
            chat = [*as_context(item["messages"]), {"role": "assistant", "content": reply.text, **more}]
            yield {name: value for name, value in (item | {"messages": chat}).items() if value}


def _fits_a_sheet(record: dict[str, Any]) -> bool:
    roles = [message["role"] for message in record["messages"]]
    return roles in (["user"], ["system", "user"]) and not record["tools"]
