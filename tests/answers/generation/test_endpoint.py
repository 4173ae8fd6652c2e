"""Asking a server for answers: which are whole, whose fault a failure is, and what each kind of server is sent."""

import contextlib
import math
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest

from ascend_recipes.answers.generation import client
from ascend_recipes.answers.generation.answers import Answer, Request
from ascend_recipes.answers.generation.endpoint import TRIAL_QUESTION, Endpoint
from ascend_recipes.base.console import UserError
from tests.helpers.support import ROOT
from tests.stand_ins import hosted_services
from tests.stand_ins.chat_servers import completion, stand_in
from tests.stand_ins.hosted_services import VLLM, DashScope, DeepSeek, MindIE, Ollama, Strict, asked_in

pytestmark = pytest.mark.usefixtures("no_pauses")


def requests(*questions, thinking=None):
    return [Request(n, [], [{"role": "user", "content": text}], thinking=thinking) for n, text in enumerate(questions)]


def answers_of(service, asked, max_new_tokens=8, **options):
    with service.running() as address:
        return dict(Endpoint(address, None, 1, **options).answer(asked, max_new_tokens))


SIX = requests(*"012345")


@pytest.mark.parametrize(
    "fault",
    [
        (429, "slow down", {"Retry-After": "0.01"}),
        (503, "loading"),
        (500, "cut", {"Content-Length": "99"}),
        (200, '{"choices": [', {"Content-Length": "99"}),
        completion("abort", content="half"),
        completion("insufficient_system_resource", content="half"),
    ],
    ids=["429", "503", "500 with a cut body", "200 with a cut body", "vLLM's abort", "DeepSeek's overload"],
)
def test_a_fault_that_passes_loses_nothing(fault):
    tries = Counter()

    def reply(_, body):
        tries[asked_in(body)] += 1
        return fault if asked_in(body) == "3" and tries["3"] < 3 else completion(content=asked_in(body))

    with stand_in(reply) as address:
        answers = dict(Endpoint(address, "m", 2).answer(SIX, 4))
    assert answers == {number: Answer(str(number)) for number in range(6)}
    assert [tries[str(number)] for number in range(6)] == [1, 1, 1, 3, 1, 1]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((400, "too long"), "the server answered 400: too long"),
        ((403, "blocked"), "the server answered 403: blocked"),
        (hosted_services.error(429, "Request too large for m", "rate_limit_exceeded"), "Request too large"),
        ((500, "it broke"), "the server answered 500: it broke"),
        ((200, "<html>"), "did not answer with JSON"),
        ((200, {"choices": []}), "no chat completion"),
        (completion("content_filter", content="The refund takes"), "broke the answer off (content_filter)"),
        (completion("repetition", content="a a a"), "broke the answer off (repetition)"),
        (completion(None, content="The refund takes"), "broke the answer off (it gave no reason)"),
        (completion("abort", content="The refund takes"), "gave up in the middle of an answer (abort)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_always_fails_gets_its_problem_and_none_of_the_text(fault, said):
    with stand_in(lambda _, body: fault if asked_in(body) == "1" else completion(content="a")) as address:
        answers = dict(Endpoint(address, "m", 2).answer(SIX, 4))
    failed = answers.pop(1)
    assert (failed.text, failed.stopped, list(answers.values())) == ("", False, [Answer("a")] * 5)
    assert said in failed.problem


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((400, "account is overdue"), "Check the account"),
        ((401, "expired"), "ENDPOINT_API_KEY"),
        ((402, "no money"), "Top it up"),
        ((403, "suspended"), "the account is paid"),
        (hosted_services.error(429, "You exceeded your quota", "insufficient_quota"), "quota is not used up"),
        (hosted_services.error(403, "user quota is not enough", "insufficient_user_quota"), "Top it up"),
        (completion(None, content="a"), "Even for a trial request"),
        ((502, "gone"), "502"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_server_that_comes_to_refuse_everything_stops_the_job_and_blames_no_row(fault, said):
    answered, got = [], []

    def reply(_, body):
        if len(answered) == 2:
            return fault
        answered.extend({asked_in(body)} - {TRIAL_QUESTION})
        return completion(content="a")

    with stand_in(reply) as address, pytest.raises(UserError, match=said):
        got.extend(Endpoint(address, "m", 1).answer(SIX, 4))
    assert got == [(0, Answer("a")), (1, Answer("a"))]


def test_an_account_that_can_pay_for_one_token_and_no_answer_stops_the_job():
    def reply(_, body):
        return completion(content="a") if body["max_tokens"] == 1 else (403, "too little left for max_tokens")

    with stand_in(reply) as address, pytest.raises(UserError, match="too little left"):
        list(Endpoint(address, "m").answer(SIX, 4))


@pytest.mark.parametrize("is_the_account", [True, False])
def test_after_many_failures_in_a_row_an_answered_row_tells_whose_fault_they_are(is_the_account):
    asked = []

    def reply(_, body):
        if asked_in(body) == TRIAL_QUESTION:
            return completion(content="a")
        asked.append(asked_in(body))
        is_answered = len(asked) == 1 or (asked_in(body) == "0" and not is_the_account)
        return completion(content="a") if is_answered else (403, "not for this prompt")

    with stand_in(reply) as address:
        answers = Endpoint(address, "m", 1).answer(requests(*"0123456789"), 4)
        if is_the_account:
            with pytest.raises(UserError, match="the account is paid"):
                list(answers)
        else:
            assert sum(bool(answer.problem) for _, answer in answers) == 9
    assert "".join(asked) == ("0123450" if is_the_account else "01234506789")


@pytest.mark.parametrize(("listed", "answered"), [("other", 2), ("m", 6)], ids=["a restart", "a gateway's alias"])
def test_a_server_that_comes_to_serve_another_model_stops_the_job(listed, answered):
    got = []

    def reply(path, body):
        if path.endswith("/models"):
            return 200, {"data": [{"id": listed}]}
        return 200, completion(content="a")[1] | {"model": "m" if len(got) < 2 else "other"}

    stop = pytest.raises(UserError, match="now serves other") if listed == "other" else contextlib.nullcontext()
    with stand_in(reply) as address, stop:
        got.extend(Endpoint(address, "m", 1).answer(SIX, 4))
    assert len(got) == answered


def test_answers_that_are_under_way_when_the_job_stops_are_still_given():
    refused, got = threading.Event(), []

    def reply(_, body):
        if asked_in(body) == "0":
            threading.Timer(0.2, refused.set).start()
            return 402, "no money"
        assert asked_in(body) == TRIAL_QUESTION or refused.wait(60)
        return completion(content="a")

    with stand_in(reply) as address, pytest.raises(UserError, match="402"):
        got.extend(number for number, _ in Endpoint(address, "m", 3).answer(SIX, 4))
    assert sorted(got) == [1, 2]


def test_a_server_that_comes_back_just_after_the_last_try_costs_no_row():
    tries = Counter()

    def reply(_, body):
        tries[asked_in(body)] += 1
        return (503, "down") if asked_in(body) == "0" and tries["0"] <= client.RETRIES + 1 else completion(content="a")

    with stand_in(reply) as address:
        assert list(Endpoint(address, "m").answer(SIX[:1], 4)) == [(0, Answer("a"))]


@pytest.mark.parametrize("kind", [VLLM, DashScope, DeepSeek, Ollama, MindIE, Strict])
def test_thinking_is_off_with_no_flag(kind, capsys):
    assert answers_of(kind(), requests("a", "b", thinking=False)) == {0: Answer("a!"), 1: Answer("b!")}
    said = capsys.readouterr().err
    assert "serves big" in said and "reasons although" not in said


@pytest.mark.parametrize("kind", [VLLM, DeepSeek, Ollama])
def test_thinking_is_on_where_it_is_asked_for(kind):
    asked = [*requests("a", thinking=True), requests("a", "b", thinking=False)[1]]
    assert answers_of(kind(), asked, 200) == {0: Answer("a!", reasoning="Let me see."), 1: Answer("b!")}


def test_dashscope_is_told_not_to_think_even_unasked_and_cannot_be_asked_to():
    assert answers_of(DashScope(), requests("a")) == {0: Answer("a!")}
    with pytest.raises(UserError, match="reasons only in a streamed call"):
        answers_of(service := DashScope(), requests("a", thinking=True))
    assert not service.bodies


def test_dashscopes_filter_is_the_rows_problem_and_its_arrears_are_the_accounts():
    answers = answers_of(DashScope(), requests("forbidden", "b"))
    assert ("400 DataInspectionFailed" in answers[0].problem, answers[1]) == (True, Answer("b!"))
    with pytest.raises(UserError, match=r"Arrearage.*\nThe account has run out of money"):
        answers_of(DashScope(balance=1), requests("a", "b"))


def test_deepseeks_overload_is_asked_again_and_its_empty_account_stops_the_job():
    assert answers_of(DeepSeek(overloaded=2), requests("a", thinking=False)) == {0: Answer("a!")}
    assert answers_of(DeepSeek(), requests("forbidden", thinking=False))[0].text == ""
    with pytest.raises(UserError, match="Insufficient Balance\nThe account has run out of money"):
        answers_of(DeepSeek(balance=1), requests("a", "b"))


def test_mindies_adapter_is_found_and_its_long_row_is_passed_over():
    answers = answers_of(service := MindIE(), requests("a" * 2049, "b"))
    assert (answers[0].problem, answers[1]) == ("the server answered 424: The input is longer than 2048", Answer("b!"))
    assert [body["model"] for body in service.bodies] == ["big", "big"]


def test_reasoning_that_no_switch_stops_is_reported_once_and_the_users_own_switch_stops_it(capsys):
    class Stubborn(hosted_services.Service):
        def thinks(self, body):
            return body.get("think", True)

    assert answers_of(Stubborn(), requests("a", "b", thinking=False))[0] == Answer("", [], "Let me", stopped=False)
    assert capsys.readouterr().err.count("reasons although it was told not to") == 1
    assert answers_of(Stubborn(), requests("a", thinking=False), body={"think": False}) == {0: Answer("a!")}


def test_the_users_fields_join_replace_and_remove_ours():
    body = {"chat_template_kwargs": {"tone": "dry"}, "temperature": None, "logprobs": False, "top_k": 1}
    answers_of(service := VLLM(), requests("a", thinking=False), body=body)
    (sent,) = service.bodies
    assert sent["chat_template_kwargs"] == {"enable_thinking": False, "tone": "dry"}
    assert ("temperature" in sent, sent["logprobs"], sent["top_k"]) == (False, False, 1)
    answers = answers_of(DeepSeek(), requests("a", thinking=False), 200, body={"reasoning_effort": "low"})
    assert answers[0].reasoning  # so we sent no switch against the user's
    answers = answers_of(DeepSeek(), requests("a", thinking=False), 200, body={"reasoning_effort": None})
    assert not answers[0].reasoning  # the other switches are still sent
    with pytest.raises(UserError, match=r"top_k.*\n.*--endpoint_body"):
        answers_of(Strict(), requests("a"), body={"top_k": 1})


def test_confidence_leaves_out_the_reasoning_and_a_server_without_logprobs_is_asked_for_none():
    tokens = [{"token": token, "logprob": -0.5} for token in ("so", "</think>", "a", "<|im_end|>")]
    with stand_in(lambda *_: completion(content="a", logprobs={"content": tokens})) as address:
        assert dict(Endpoint(address, "m").answer(SIX[:1], 4))[0].confidence == math.exp(-1)
    with stand_in(lambda _, body: (400, "no") if "logprobs" in body else completion(content="a")) as address:
        assert list(Endpoint(address, "m").answer(SIX[:1], 4)) == [(0, Answer("a"))]


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_server_that_hangs():
    hanging, released = threading.Event(), threading.Event()

    def reply(_, body):
        if body["max_tokens"] > 1:
            hanging.set()
            released.wait()
        return completion(content="a")

    program = (
        "import signal, sys; from ascend_recipes.answers.generation.endpoint import Endpoint, Request\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "list(Endpoint(sys.argv[1], 'm').answer([Request(0, [], [])], 4))"
    )
    with stand_in(reply) as address, subprocess.Popen([sys.executable, "-c", program, address], cwd=ROOT) as process:
        try:
            assert hanging.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == -signal.SIGINT
        finally:
            released.set()
