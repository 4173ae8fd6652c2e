"""The client of an OpenAI-style server, and the journal that keeps its answers."""

import math
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest

from common.base.console import UserError
from common.generation import client
from common.generation.answers import Answer, Request
from common.generation.endpoint import Endpoint
from common.generation.journal import Journal
from tests.helpers.support import ROOT
from tests.stand_ins.chat_servers import completion, stand_in

REQUESTS = [Request(number, [], [{"role": "user", "content": str(number)}]) for number in range(6)]


def asked_in(body):
    return body["messages"][-1]["content"]


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(client, "sleep", taken.append)
    return taken


@pytest.mark.parametrize(
    ("fault", "waited"),
    [
        ((429, "slow down", {"Retry-After": "7"}), [7, 7]),
        ((503, "loading"), [1, 2]),
        ((500, "cut", {"Content-Length": "99"}), [1, 2]),
        ((200, '{"choices": [', {"Content-Length": "99"}), [1, 2]),
        (completion("abort", content="half"), [1, 2]),
    ],
    ids=["429", "503", "500 with a cut body", "200 with a cut body", "abort"],
)
def test_a_fault_that_passes_loses_nothing(fault, waited, pauses):
    tries = Counter()

    def reply(_, body):
        tries[asked_in(body)] += 1
        return fault if asked_in(body) == "3" and tries["3"] < 3 else completion(content=asked_in(body))

    with stand_in(reply) as address:
        answers = dict(Endpoint(address, "m", 2).answer(REQUESTS, 4))
    assert answers == {number: Answer(str(number)) for number in range(6)}
    assert (pauses, tries.total()) == (waited, 1 + 6 + 2)


def test_answers_before_a_lasting_fault_are_kept_and_a_cut_line_is_asked_again(pauses, tmp_path):
    path = tmp_path / "answers"
    with (
        stand_in(lambda _, body: (502, "gone") if asked_in(body) == "4" else completion(content="a")) as address,
        pytest.raises(UserError, match="502"),
    ):
        Journal(path, 6).keep(Endpoint(address, "m", 1).answer(REQUESTS, 4))
    assert (len(Journal(path, 6)), pauses) == (4, list(client.PAUSES))
    path.write_bytes(path.read_bytes()[:-9])
    kept = Journal(path, 6)
    kept.keep((number, Answer("b")) for number in reversed(range(6)) if number not in kept)
    assert [[answer.text for answer in one] for one in (kept, Journal(path, 6))] == [list("aaabbb")] * 2


def test_a_refused_row_gets_its_reason_and_the_others_their_confidence():
    tokens = [{"token": token, "logprob": -0.5} for token in ("so", "</think>", "a", "<|im_end|>")]

    def reply(_, body):
        return (400, "too long") if asked_in(body) == "1" else completion(content="a", logprobs={"content": tokens})

    with stand_in(reply) as address:
        answers = dict(Endpoint(address, "m").answer(REQUESTS[:2], 4))
    assert (answers[0].confidence, answers[1].text) == (math.exp(-1), "")
    assert "too long" in answers[1].problem


def test_a_server_without_logprobs_is_asked_for_none_and_is_told_whether_to_reason():
    bodies = []

    def reply(_, body):
        bodies.append(body)
        return (400, "no logprobs") if "logprobs" in body else completion(content="a")

    with stand_in(reply) as address:
        plain = Request(0, [], REQUESTS[0].messages, thinking=False)
        assert list(Endpoint(address, "m").answer([plain], 4)) == [(0, Answer("a"))]
    assert bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_server_that_hangs():
    hanging, released = threading.Event(), threading.Event()

    def reply(_, body):
        if body["max_tokens"] > 1:
            hanging.set()
            released.wait()
        return completion(content="a")

    program = (
        "import signal, sys; from common.generation.endpoint import Endpoint, Request\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "list(Endpoint(sys.argv[1], 'm').answer([Request(0, [], [])], 4))"
    )
    with stand_in(reply) as address, subprocess.Popen([sys.executable, "-c", program, address], cwd=ROOT) as client:
        try:
            assert hanging.wait(120)
            client.send_signal(signal.SIGINT)
            assert client.wait(120) == -signal.SIGINT
        finally:
            released.set()
