"""`predict.py` and `make_pairs.py` on a server, while the account, the server, the files and the disk change."""

import resource
import shutil
import stat
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from ascend_recipes.answers.generation.endpoint import TRIAL_QUESTION
from tests.helpers import results, tickets
from tests.helpers.support import ROOT, read_jsonl, refusal, run_script, write_jsonl
from tests.stand_ins import chat_servers
from tests.stand_ins.chat_servers import completion, stand_in
from tests.stand_ins.hosted_services import DashScope, DeepSeek, MindIE, Service, asked_in

pytestmark = pytest.mark.usefixtures("no_pauses")

QUESTIONS = [f"q{number}" for number in range(6)]
KEPT_BY_THE_RELEASE = ROOT / "tests/stored/kept-answers-v1"


@dataclass
class Job:
    """One of the two tools, with its input and output in `folder`."""

    start: list
    column: str
    folder: Path

    def __post_init__(self):
        self.data, self.out = self.folder / "asked.jsonl", self.folder / "out.jsonl"
        self.scratch = self.folder / ".out.jsonl.unfinished"
        self.ask(QUESTIONS)

    def ask(self, questions):
        write_jsonl(self.data, [{"question": text} for text in questions])

    def command(self, address, *more):
        return [*self.start, self.data, "--output", self.out, "--endpoint", address, "--batch_size", 1, *more]

    def answers(self, path=None):
        return {row["question"]: row[self.column] for row in read_jsonl(path or self.out) if row[self.column]}

    def files(self):
        return sorted(path.name for path in self.folder.iterdir())


@pytest.fixture(params=["predict", "make_pairs"])
def job(request, labeller, tmp_path):
    if request.param == "predict":
        return Job([results.PREDICT, labeller, "--free_answers"], "prediction", tmp_path)
    return Job([ROOT / "tools/make_pairs.py", "--questions"], "answer", tmp_path)


def echoes(questions):
    return {text: text + "!" for text in questions}


def test_an_empty_account_stops_the_job_and_later_only_what_is_missing_is_asked(job):
    with (service := DashScope(balance=2)).running() as address:
        assert "Top it up" in refusal(*job.command(address))
        assert (job.out.exists(), stat.S_IMODE(job.scratch.stat().st_mode)) == (False, 0o700)
        assert "Top it up" in refusal(*job.command(address))  # and still nothing is lost
        job.ask(["new", *reversed(QUESTIONS)])
        service.balance = 99
        run_script(*job.command(address))
    assert sorted(service.answered) == ["new", *QUESTIONS]
    assert list(job.answers().items()) == list(echoes(["new", *reversed(QUESTIONS)]).items())
    assert job.files() == ["asked.jsonl", "out.jsonl"]


def test_a_refused_row_is_named_and_passed_over_and_can_be_asked_alone(job, capsys):
    job.ask(questions := ["q0", "late " * 500 + "parcel", "q2"])
    with (service := MindIE()).running() as address:
        run_script(*job.command(address))
        assert job.answers() == echoes(["q0", "q2"])
        if job.column == "answer":
            assert "asked.jsonl:2: the server answered 424" in capsys.readouterr().err
        else:
            assert "the server answered 424" in read_jsonl(job.out)[1]["reason"]
        service.quirk = lambda body: None  # the limit was raised
        run_script(*job.command(address, "--overwrite"))
    assert (job.answers(), service.answered) == (echoes(questions), ["q0", "q2", questions[1]])
    assert job.files() == ["asked.jsonl", "out.jsonl"]


@pytest.mark.parametrize("other", [[], ["--endpoint_model", "bigger"]], ids=["other rows", "another model"])
def test_another_command_with_the_same_output_leaves_a_stopped_jobs_answers(other, job):
    with (service := DashScope(balance=2)).running() as address:
        refusal(*job.command(address))
        service.balance = 99
        job.ask(["meanwhile"])
        run_script(*job.command(address, *other))
        job.ask(QUESTIONS)
        run_script(*job.command(address, "--overwrite"))
    assert (job.answers(), service.answered) == (echoes(QUESTIONS), ["q0", "q1", "meanwhile", *QUESTIONS[2:]])
    assert job.files() == ["asked.jsonl", "out.jsonl"]


def test_after_a_cut_answer_our_advice_asks_for_that_row_alone(job, capsys):
    def quirk(body):
        return completion("length", content="q") if asked_in(body) == "q1" and body["max_tokens"] == 8 else None

    (service := Service()).quirk = quirk
    with service.running() as address:
        run_script(*job.command(address, "--max_new_tokens", 8))
        assert f"move {job.out} to another folder and repeat the command, with a higher" in capsys.readouterr().err
        job.out.unlink()
        run_script(*job.command(address, "--max_new_tokens", 16))
    assert (job.answers(), service.answered) == (echoes(QUESTIONS), ["q0", *QUESTIONS[2:], "q1"])
    assert job.files() == ["asked.jsonl", "out.jsonl"]


def test_a_private_output_stays_private_when_it_is_written_again(job):
    job.out.touch(mode=0o600)
    with Service().running() as address:
        run_script(*job.command(address, "--overwrite"))
    assert (job.answers(), stat.S_IMODE(job.out.stat().st_mode)) == (echoes(QUESTIONS), 0o600)


@pytest.mark.parametrize("typed", ["./in.box", "in.box/", "in.box/asked.jsonl"])
def test_the_default_output_stands_beside_the_file_or_folder(typed, labeller, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.box").mkdir()
    write_jsonl(Path("in.box/asked.jsonl"), [{"question": "q"}])
    with Service().running() as address:
        run_script(results.PREDICT, labeller, typed, "--endpoint", address, "--free_answers")
    expected = "in.box/asked-answered.xlsx" if typed.endswith("jsonl") else "in.box-answered.xlsx"
    assert list(Path().rglob("*.xlsx")) == [Path(expected)]


def test_a_second_table_with_its_columns_in_another_order_is_refused_before_anything_is_sent(labeller, tmp_path):
    (data := tmp_path / "in.csv").write_text("id,question,phone\n1,a,138001\nid,phone,question\n2,138002,b\n")
    with (service := Service()).running() as address:
        said = refusal(results.PREDICT, labeller, data, "--endpoint", address)
    assert ("in.csv:3 starts a second table" in said, service.bodies) == (True, [])


def test_a_fragment_is_never_written_and_a_job_with_no_answer_fails(job):
    with DeepSeek().running() as address:
        job.ask(["forbidden"])
        assert "content_filter" in refusal(*job.command(address, "--max_new_tokens", 200))
        assert job.files() == ["asked.jsonl"]
        job.ask(["forbidden", "q1"])
        run_script(*job.command(address, "--max_new_tokens", 200))
    assert job.answers() == echoes(["q1"])


@pytest.mark.parametrize("change", ["address", "model", "body"])
def test_kept_answers_belong_to_one_address_model_and_body(change, job, capsys):
    with (first := DashScope(balance=2)).running() as address, (second := Service()).running() as other:
        refusal(*job.command(address))
        first.balance, first.answered = 99, second.answered
        flags = {"address": [], "model": ["--endpoint_model", "bigger"], "body": ["--endpoint_body", '{"top_k": 1}']}
        run_script(*job.command(other if change == "address" else address, *flags[change]))
    assert second.answered == QUESTIONS
    assert "its answers are not used" in capsys.readouterr().err


@pytest.mark.parametrize("was_there", [False, True])
def test_what_someone_writes_at_the_output_meanwhile_is_not_replaced(was_there, job):
    def reply(_, body):
        if asked_in(body) == "q3":
            job.out.write_text("corrected by hand")
        return completion(content=asked_in(body) + "!")

    (job.folder / "out-2.jsonl").write_text("taken too")
    if was_there:
        job.out.write_text("old")
    with stand_in(reply) as address:
        said = refusal(*job.command(address, "--endpoint_model", "m", *["--overwrite"] * was_there))
    assert f"The whole result is in {job.folder / 'out-3.jsonl'}" in said
    assert (job.out.read_text(), (job.folder / "out-2.jsonl").read_text()) == ("corrected by hand", "taken too")
    assert job.answers(job.folder / "out-3.jsonl") == echoes(QUESTIONS)


def test_a_limit_on_file_size_is_explained_and_the_answers_so_far_are_kept(job, capsys):
    service, limits = Service(), resource.getrlimit(resource.RLIMIT_FSIZE)

    def reply(path, body):
        if len(service.answered) == 4:  # this answer will be cut short in the file
            size = next(job.scratch.glob("*.answers")).stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20, limits[1]))
        return service.reply(path, body)

    with stand_in(reply) as address:
        try:
            said = refusal(*job.command(address))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "can't be written" in said and "ulimit -f" in said
        assert "The answers so far are kept" in capsys.readouterr().err
        run_script(*job.command(address))
    assert (job.answers(), service.answered) == (echoes(QUESTIONS), QUESTIONS[:5] + QUESTIONS[4:])


def test_a_full_disk_under_the_result_is_explained_and_no_answer_is_asked_again(job):
    def reply(path, body):
        if path.endswith("completions") and asked_in(body) == QUESTIONS[-1]:
            (job.scratch / "draft").symlink_to("/dev/full")
        return service.reply(path, body)

    service = Service()
    with stand_in(reply) as address:
        assert "The disk is full" in refusal(*job.command(address))
        run_script(*job.command(address))
    assert (job.answers(), service.answered) == (echoes(QUESTIONS), QUESTIONS)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--endpoint_body", "{top_k: 1}"], "is no JSON object"),
        (["--endpoint_body", "[]"], "is no JSON object"),
        (["--endpoint_body", '{"stream": true}'], '"stream" is set by the command'),
        (["--endpoint_body", '{"chat_template_kwargs": 1}'], "must be an object"),
    ],
)
def test_a_bad_body_is_refused_before_anything_is_sent(flags, said, job):
    assert said in refusal(*job.command("127.0.0.1:9", *flags))


def test_answers_that_were_kept_in_format_1_are_used_and_its_refusals_are_asked_again(job, monkeypatch):
    """The release kept these two files, against a server at 127.0.0.1:8000 whose account ran out after two rows."""
    shutil.copytree(KEPT_BY_THE_RELEASE, job.scratch)
    monkeypatch.setattr("ascend_recipes.base.fetching.model_files.sample_of_weights", lambda *_: "any")
    identity = {"url": "http://127.0.0.1:8000/v1", "model": "big", "body": {}}
    monkeypatch.setattr("ascend_recipes.answers.generation.endpoint.Endpoint.identity", lambda _: identity)
    if job.column == "prediction":
        job.start[1] = ROOT / "tests/stored/release-0.1/finished"
    with (service := Service()).running() as address:
        run_script(*job.command(address, "--max_new_tokens", 8))
    assert job.answers() == {"q0": "kept q0", "q1": "kept q1"} | echoes(QUESTIONS[2:])
    assert service.answered == QUESTIONS[2:]


@pytest.mark.slow
def test_killed_halfway_on_the_real_llama_server_it_asks_for_no_kept_answer_again(job, labeller, laptop_programs):
    questions = list(dict.fromkeys(text for _, text, _ in tickets.rows(12, 1)))
    job.ask(questions)
    run_script(results.GGUF, labeller, job.folder / "gguf")
    answered, halfway, killed = [], threading.Event(), threading.Event()

    def relay(path, body):
        """Pass each request on to the real server, and hold the seventh row back until the kill."""
        is_a_row = asked_in(body) != TRIAL_QUESTION
        if is_a_row and len(answered) == 6 and not killed.is_set():
            halfway.set()
            killed.wait()
            return 503, ""
        answered.extend([asked_in(body)] * is_a_row)
        return 200, chat_servers.post(llama + path, body)

    with (
        chat_servers.llama_server(laptop_programs, job.folder / "gguf/model.gguf") as llama,
        stand_in(relay) as address,
    ):
        command = job.command(address, "--endpoint_model", "any", "--max_new_tokens", 8)
        with subprocess.Popen([sys.executable, *map(str, command)]) as first:
            assert halfway.wait(120)
            first.kill()
        killed.set()
        run_script(*command)
        resumed = job.answers()
        run_script(*job.command(llama, "--overwrite", "--max_new_tokens", 8, "--batch_size", 4))
    assert answered == questions
    assert resumed == job.answers() and list(resumed) == questions


@pytest.mark.parametrize("content", [None, "", " \n"])
def test_an_empty_answer_gets_a_reason(content, labeller, tmp_path):
    job, service = Job([results.PREDICT, labeller, "--free_answers"], "prediction", tmp_path), Service()
    service.quirk = lambda body: completion(content=content) if asked_in(body) == "q1" else None
    with service.running() as address:
        run_script(*job.command(address))
    reasons = {row["question"]: row["reason"] for row in read_jsonl(job.out) if row["reason"]}
    assert reasons == {"q1": "the answer is empty"}
