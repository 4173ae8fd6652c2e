"""The rows that a model is evaluated on, as questions with their expected answers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ascend_recipes.answers.generation.answers import Answer, Request, Tools
from ascend_recipes.answers.judging.reward_prompts import Prompt
from ascend_recipes.answers.judging.task import LABELS, Task
from ascend_recipes.data.batches.packing import IGNORE, Sample, Side
from ascend_recipes.data.pictures import in_messages
from ascend_recipes.data.pictures.store import Stored
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.labels import are_numbers
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.schemas.answer_text import NO_REASONING, REST_OF_NO_REASONING
from ascend_recipes.data.schemas.records import Message, trained_turns


@dataclass(frozen=True)
class Question:
    """One trained answer of a row, behind the row's own earlier turns. Its tokens stay on disk."""

    row: int
    history: list[Message]
    tools: Tools
    expected: Answer
    sample: int
    sequence: int
    start: int  # the prompt is the sequence up to here
    length: int  # of the expected answer

    @property
    def pictures(self) -> list[Stored]:
        return in_messages.pictures_in(self.history)

    def turns_as_text(self) -> list[tuple[str, str]]:
        """Return each earlier turn's role and text. An assistant's text has its tool calls."""
        return [
            (turn["role"], str(Answer.of(turn)) if turn["role"] == "assistant" else turn["content"])
            for turn in self.history
        ]


class EvalSet:
    """The rows to evaluate on: a question for each trained answer of a chat, and the plain texts.

    Of a pair, the chosen answer is the expected one. A prompt for a reward may have none.
    """

    def __init__(self, samples: Samples, trained_labels: Mapping[str, int], may_reason: bool = False) -> None:
        """Make the rows' questions. With `may_reason`, as after learning from a reward, the base may reason too."""
        self.may_reason = may_reason
        self.closes_reasoning: bool = samples.source.manifest["settings"].get("closes_reasoning", False)
        self.samples, starts = samples, samples.source.starts_row[samples.lines]
        self.row_of_sample = np.cumsum(starts) - 1  # a long text is several samples
        self.keys = samples.rows().split_keys()
        field = samples.kind.ranking_field
        self.answer_tokens = samples.targets_split_by(field) if field else None
        self.tokens = np.bincount(self.row_of_sample, [_preferred_targets(sample) for sample in samples])
        self.questions, self.texts = list[Question](), dict[int, str]()
        self.prompts = list[Prompt]()  # one for each question, if the rows were read for a reward
        self.rejected = dict[int, Answer]()  # by row, of pairs
        for row, (sample, line) in enumerate(zip(np.flatnonzero(starts).tolist(), samples.records(), strict=True)):
            record = json.loads(line)
            if "text" in record:
                self.texts[row] = record["text"][:1000]
            elif samples.kind.model_answers:
                self._add_prompt(row, sample)
            elif preferred := samples.kind.to_imitate(record):  # an answer that was rated as bad is not one to expect
                self._add_questions(row, sample, samples.source.located(preferred["messages"]), record.get("tools"))
            if worse := samples.kind.to_avoid(record):
                self.rejected[row] = Answer.of(worse, record.get("tools"))
        expected = [question.expected.text for question in self.questions]
        is_free_text = self.prompts and (are_numbers(expected) or not all(prompt.expected for prompt in self.prompts))
        task = Task() if is_free_text else Task.of(expected, trained_labels)
        self.task = replace(task, has_tools=any(one.tools or one.expected.calls for one in self.questions))

    def _add_prompt(self, row: int, sample: int) -> None:
        prompt = Prompt.of(self.samples[sample])
        expected = prompt.expected or Answer.none("the row has no expected answer")
        self.prompts.append(prompt)
        start, length = len(prompt.ids), self.samples[sample][0].supervised
        self.questions.append(Question(row, prompt.messages, prompt.tools, expected, sample, 0, start, length))

    def _add_questions(self, row: int, sample: int, messages: list[Message], tools: Tools) -> None:
        """Add a question for each stretch of trained tokens in one chat."""
        turns = iter(trained_turns(messages))
        for number, sequence in enumerate(self.samples[sample]):
            is_trained = np.array(sequence.labels) != IGNORE
            edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False))
            for (start, end), turn in zip(edges.reshape(-1, 2).tolist(), turns, strict=False):
                expected = Answer.of(messages[turn], tools)
                self.questions.append(
                    Question(row, messages[:turn], tools, expected, sample, number, start, end - start)
                )

    def enough_tokens(self, longest_trained: int) -> int:
        """Return the default token limit: 1.5 times the 99th percentile of the expected lengths, and at least 64.

        An answer that is longer than every label is wrong already, so there it is little more than the longest.
        """
        lengths = [question.length for question in self.questions] or [0]
        if self.task.kind == LABELS and not any(question.expected.reasoning for question in self.questions):
            return max(*lengths, longest_trained) + 4
        return max(64, int(1.5 * np.quantile(lengths, 0.99)))

    def requests(self, chat_format: ChatFormat, is_tuned: bool = True) -> Iterator[Request]:
        """Yield a request for each question, with the very tokens that its answer is trained behind.

        Where an answer without reasoning is trained to begin with an empty block, a model that is not tuned gets that
        block in its prompt. Otherwise it would use up its tokens on reasoning, and any tuned model would beat it.
        """
        template = chat_format.template(self.closes_reasoning) if self.questions else None
        skipped = () if is_tuned or self.may_reason else (NO_REASONING, REST_OF_NO_REASONING)
        skips = [chat_format.tokenizer.encode(text, add_special_tokens=False) for text in skipped]
        for number, question in enumerate(self.questions):
            ids, end = list(self.samples[question.sample][question.sequence].input_ids), question.start
            end += next((len(skip) for skip in skips if ids[end : end + len(skip)] == skip), 0)
            thinking = template.thinking_switch(bool(question.expected.reasoning)) if template else None
            yield Request(number, ids[:end], question.history, question.tools, thinking)


def of_side(sample: Sample, side: Side) -> Sample:
    """Return a sample's sequences of one side. All those of a chat or a text are preferred ones."""
    return [sequence for sequence in sample if sequence.extras.get("side", Side.PREFERRED) == side]


def _preferred_targets(sample: Sample) -> int:
    return sum(sequence.supervised for sequence in of_side(sample, Side.PREFERRED))
