"""What `chat.py` does: keep the turns, and stream each answer."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import torch
from transformers import TextStreamer

from ascend_recipes.answers.generation.answers import Request
from ascend_recipes.answers.generation.local import read_completion
from ascend_recipes.answers.generation.sampling import GREEDY, USUAL_TOP_K, Sampling
from ascend_recipes.base import console
from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, printable, say
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.records import Message
from ascend_recipes.models import run_models
from ascend_recipes.runs.results import finished_run, opening
from common.tokenization.encoder import Encoder

from _inspecting.attachments import Attachments

_COMMANDS = """/switch  between the tuned model and the base, which answers the last question again
/image   FILE shows a picture to a model that takes them
/clear   forget the conversation
/exit    or Ctrl-D. Ctrl-C stops an answer. End a line with \\ to go on in the next"""
_USUAL_LIMIT = 1024  # tokens of an answer without reasoning


class _Screen(TextStreamer):
    """Prints an answer as it is generated."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


class Chat:
    """The turns so far, and the model, tuned or base, that answers the next one."""

    def __init__(self, run: finished_run.FinishedRun, options: Namespace, attachments: Attachments) -> None:
        self._options, self._models = options, run_models.Models(run, options)
        self._attachments, self._picture_question = attachments, run.picture_question
        self._encoders: dict[bool, Encoder] = {}  # of the tuned model and of the base, which may lack some tokens
        self._is_raw = options.raw or not self._models.tokenizer.chat_template
        self._is_thinking, self._closes_reasoning = run.reasons, run.chat_settings.closes_reasoning
        if not self._is_raw and not run.training_rows_fact("has_chats", True):
            say("This run was trained on plain text. To have the model continue a text, pass --raw.")
        system, self._tools = options.system or run.prompt["system"], options.tools or run.prompt["tools"]
        self._start = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._is_tuned = not options.base
        self._models.use(self._is_tuned)
        self._sampling, self._limit = GREEDY, _USUAL_LIMIT
        if run.starts_by_reasoning and not self._is_raw:
            self._sampling = run_models.reasoning_of(run).sampling
            self._limit = run.chat_settings.room_to_reason(self._models.decoder.positions)
        if options.temperature is not None:
            self._sampling = Sampling(options.temperature, USUAL_TOP_K)
        if system and not self._is_raw:
            ellipsis = " ..." if len(system) > 300 else ""
            say(f"System prompt: {system[:300]}{ellipsis}")
        if self._tools and not self._is_raw:
            say(f"Tools: {console.some((tool['function']['name'] for tool in self._tools), 20)}.")

    @property
    def name(self) -> str:
        return "tuned" if self._is_tuned else "base"

    @property
    def awaits_a_result(self) -> bool:
        """Whether the last answer called a tool whose result has not been given yet."""
        for results, turn in enumerate(reversed(self._turns)):
            if turn["role"] != "tool":
                return len(turn.get("tool_calls", [])) > results
        return False

    @property
    def has_begun(self) -> bool:
        return bool(self._turns)

    def tell(self, text: str) -> None:
        """Add a user's message or a tool's result, and answer it unless more results are due.

        If answering fails or is interrupted, the conversation stays as it was.
        """
        is_a_result = self.awaits_a_result
        turns = [*self._turns, {"role": "tool", "content": text} if is_a_result else self._attachments.message(text)]
        earlier, self._turns = self._turns, turns
        try:
            if not self.awaits_a_result:
                self._turns.append(self._answer(turns))
        except BaseException:
            self._turns = earlier
            raise
        if not is_a_result:
            self._attachments.waiting = []

    def show(self, typed: str) -> None:
        """Take the pictures that a line names. If the run always asked the same, ask that in a new conversation."""
        if self._is_raw or not typed:
            raise UserError("Name a picture, as in /image scan.jpg. With --raw, the model takes none.")
        self._attachments.add(self._attachments.names_in(typed))
        if self._picture_question is None:
            say("It goes with your next message.")
            return
        self._turns = []
        try:
            self.tell(self._picture_question)
        finally:
            self._attachments.waiting = []

    def switch(self) -> None:
        """Change between the tuned model and the base, and answer the last question again."""
        self._models.use(not self._is_tuned)
        self._is_tuned = not self._is_tuned
        say(f"Now talking to the {self.name} model.")
        if self._turns and self._turns[-1]["role"] == "assistant":
            self._turns[-1] = self._answer(self._turns[:-1])

    def clear(self) -> None:
        self._turns, self._attachments.waiting = [], []

    def _answer(self, turns: list[Message]) -> Message:
        """Stream the model's answer to `turns`, and return it as a message."""
        self._models.use(self._is_tuned)  # a switch may have been interrupted
        record = (
            {"text": turns[-1]["content"]} if self._is_raw else {"messages": self._start + turns, "tools": self._tools}
        )
        if self._is_tuned not in self._encoders:
            tokenizer = self._models.tokenizer_in_use
            self._encoders[self._is_tuned] = Encoder(tokenizer, sys.maxsize, closes_reasoning=self._closes_reasoning)
        try:
            prompt = self._encoders[self._is_tuned].prompt(record, self._is_thinking)
        except BadRow as fault:
            raise UserError(f"This conversation can't be sent: {fault.reason}. /clear starts a new one.") from None
        decoder, tokenizer = self._models.decoder, self._models.tokenizer
        if len(prompt) >= decoder.positions:
            raise UserError(f"The model reads {decoder.positions:,} tokens, and this is more. Shorten it, or /clear.")
        screen, limit = _Screen(tokenizer), self._options.max_new_tokens or self._limit
        (written,) = decoder.complete(
            [prompt], limit, self._sampling, on_token=lambda token: screen.put(torch.tensor([token]))
        )
        screen.end()
        if not written.stopped:
            say(f"(Cut after {console.count(len(written.ids), 'token')}: --max_new_tokens.)")
        answer = read_completion(tokenizer, Request(0, prompt, turns, self._tools), written)
        calls = [{"type": "function", "function": call} for call in answer.calls if isinstance(call["arguments"], dict)]
        message = {
            "role": "assistant",
            "content": answer.text,
            "tool_calls": calls,
            "reasoning_content": answer.reasoning,
        }
        return {key: value for key, value in message.items() if value or key == "content"}


def talk(options: Namespace) -> None:
    """Answer --prompt, or the run's own question about --image. With neither, hold a conversation."""
    if options.prompt is None:
        raise UserError("--prompt is empty. Give a question, or leave the flag out for a conversation.")
    if options.image and options.raw:
        raise UserError("--raw continues a text, and takes no picture. Leave out --raw or --image.")
    run = opening.open_result(options.run, options, or_any_model=True)
    with tempfile.TemporaryDirectory() as folder:
        attachments = Attachments(run, Path(folder))
        if options.image:
            attachments.add(options.image)
        conversation = Chat(run, options, attachments)
        question = options.prompt or (run.picture_question if options.image else None)
        if question is None:
            _converse(conversation)
        else:
            conversation.tell(question)


def _converse(conversation: Chat) -> None:
    """Read messages and commands from standard input until the user leaves."""
    if sys.stdin.isatty():
        import readline  # noqa: F401  # without it, Backspace removes a third of a Chinese character
    say(f"\n{_COMMANDS}")
    commands = {"/switch": conversation.switch, "/clear": conversation.clear, "/help": lambda: say(_COMMANDS)}
    may_be_a_list = not sys.stdin.isatty()
    while True:
        try:
            text = input(
                "\nthe tool's result> " if conversation.awaits_a_result else f"\nyou, to {conversation.name}> "
            )
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('> ')}"
        except EOFError:
            return print()
        word = text.strip().lower().replace("／", "/")
        if word in ("/exit", "/quit"):
            return None
        try:
            if word.partition(" ")[0] == "/image":
                conversation.show(text.strip().partition(" ")[2].strip())
            elif word.startswith("/") and word[1:].isascii() and word[1:].isalpha():
                commands.get(word, commands["/help"])()
            elif word:
                if may_be_a_list and conversation.has_begun and not conversation.awaits_a_result:
                    may_be_a_list = False
                    say(
                        "\nThese lines are one conversation, so each answer depends on those before it. To answer each "
                        f"line by itself: {tool('predict', 'RUN lines.txt --output answered.xlsx')}"
                    )
                conversation.tell(printable(text))
        except KeyboardInterrupt:
            say("\n(Stopped.)")
        except UserError as error:
            say(f"Error: {error}")
