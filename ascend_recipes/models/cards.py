"""One model on each of several cards, each in a process of its own, which gets a batch whenever it is free."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import psutil
import torch

from ascend_recipes.answers.generation.answers import Answer, Answerer, Request
from ascend_recipes.answers.generation.local import FIRST_STAGE, Batching
from ascend_recipes.answers.holding.held_model import AnswerTokens, HeldModel
from ascend_recipes.base.console import UserError
from ascend_recipes.base.ranks import Ranks
from ascend_recipes.models.run_models import Models
from ascend_recipes.runs.results.finished_run import FinishedRun


def wanted() -> int:
    """Return the number of cards that NPROC or a launcher asks for."""
    if (ranks := Ranks.current()).is_launched:
        return ranks.local_world_size
    text = os.environ.get("NPROC") or "1"
    if text in ("auto", "gpu"):
        return max(1, (torch.npu if hasattr(torch, "npu") else torch.cuda).device_count())
    if not (text.isdecimal() and int(text)):
        raise UserError(f"NPROC={text} is no number of cards. Give a whole number, as in NPROC=8.")
    return int(text)


def positions_of(run: FinishedRun) -> int:
    """Return the most tokens that the model reads. Only its config is fetched for that."""
    return getattr(run.config().get_text_config(), "max_position_embeddings", sys.maxsize)


def answerer(
    run: FinishedRun, options: Namespace, batching: Batching, held_to: Callable[[], AnswerTokens] | None = None
) -> Answerer:
    """Return the run's model, in this process or on as many cards as are wanted.

    `held_to` makes what its answers are held to. It is sent to each card's process.
    """
    if (cards := wanted()) == 1:
        return _load(Models(run, options), run, batching, held_to)
    if run.is_adapter:
        run.base_folder()  # fetched once, and not by every card
    return SeveralCards(cards, run, options, batching, positions_of(run), held_to)


def _load(
    models: Models, run: FinishedRun, batching: Batching, held_to: Callable[[], AnswerTokens] | None = None
) -> Answerer:
    models.use(tuned=True)
    free = models.answerer(batching)
    return HeldModel(free, held_to(), run.may_reason) if held_to else free


@dataclass(frozen=True)
class SeveralCards:
    """An `Answerer` with a process for each card. This one only hands out the batches, and never touches a card."""

    cards: int
    run: FinishedRun
    options: Namespace
    batching: Batching
    positions: int
    held_to: Callable[[], AnswerTokens] | None

    def answer(self, requests: Iterable[Request], max_new_tokens: int) -> Iterator[tuple[int, Answer]]:
        batches = self.batching.batches(requests, min(max_new_tokens, FIRST_STAGE), self.positions)
        context = multiprocessing.get_context("spawn")  # a fork would inherit the card's runtime, half started
        pools = [ProcessPoolExecutor(1, context, _start, (self, card)) for card in range(self.cards)]
        others = set(multiprocessing.active_children())
        free, busy = pools[::-1], dict[Future[list[tuple[int, Answer]]], ProcessPoolExecutor]()
        try:
            if any(future.result() > 1 for future in [pool.submit(_cards_needed) for pool in pools]):
                for pool in pools[1:]:  # the first process spreads the model over their cards
                    pool.shutdown()
                free = pools[:1]
            while True:
                while free and (batch := next(batches, None)):
                    pool = free.pop()
                    busy[pool.submit(_answer, batch, max_new_tokens)] = pool
                if not busy:
                    return
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    yield from future.result()
                    free.append(busy.pop(future))
        except BrokenProcessPool:
            raise UserError(
                "The process of a card was killed. Unless someone did that, the host's memory ran out (see `dmesg`): "
                "lower NPROC."
            ) from None
        finally:
            for process in set(multiprocessing.active_children()) - others if busy else ():
                process.kill()  # or Ctrl-C would wait for their batches
            for pool in pools:
                pool.shutdown()


_owner: SeveralCards  # in a card's process, the one that started it


def _start(owner: SeveralCards, card: int) -> None:
    """Set a new process up for the card of that number."""
    global _owner
    _owner = owner
    os.environ.update(LOCAL_RANK=str(card), LOCAL_WORLD_SIZE=str(owner.cards))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them all
    torch.set_num_threads(max(1, min(torch.get_num_threads(), (psutil.cpu_count() or 1) // owner.cards)))
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """Exit when the parent does. After `kill -9`, a process that lived on would keep its card."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@functools.cache
def _models() -> Models:
    return Models(_owner.run, _owner.options)


def _cards_needed() -> int:
    return _models().cards_needed()


@functools.cache
def _model() -> Answerer:
    """Load the model for the first batch, and not in `_start`, whose errors would not reach the parent."""
    return _load(_models(), _owner.run, _owner.batching, _owner.held_to)


def _answer(batch: list[Request], max_new_tokens: int) -> list[tuple[int, Answer]]:
    return list(_model().answer(batch, max_new_tokens))
