"""Labels and JSON from servers that constrain an answer in different ways, or not at all."""

import json

import pytest

from ascend_recipes.answers.generation.answers import Request
from ascend_recipes.answers.generation.endpoint import TRIAL_QUESTION, Endpoint
from ascend_recipes.answers.holding.held_server import HeldServer
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from tests.helpers import results, support, tickets
from tests.stand_ins import chat_servers
from tests.stand_ins.chat_servers import completion, stand_in

LABELS = AnswerSet(("refund", 'say "no"'))
SURE = {"content": [{"token": "x", "logprob": -0.5}]}


def answers_of(reply, answer_set, questions):
    requests = [Request(number, [], support.chat(text)["messages"]) for number, text in enumerate(questions)]
    with stand_in(reply) as address:
        found = dict(HeldServer(Endpoint(address, "m"), answer_set).answer(requests, 9))
    return [found[number] for number in range(len(questions))]


@pytest.mark.parametrize("refuses_others", [False, True])
@pytest.mark.parametrize("field", ["structured_outputs", "grammar", "response_format"])
def test_only_a_reply_outside_the_labels_is_asked_again(field, refuses_others):
    asked = []

    def reply(_, body):
        if refuses_others and body.keys() & {"structured_outputs", "grammar", "response_format"} - {field}:
            return 400, {"error": {"message": "unknown field"}}
        asked.append(question := body["messages"][-1]["content"])
        if field not in body:
            return completion(content=question, logprobs=SURE)
        return completion(content=json.dumps('say "no"') if field == "response_format" else 'say "no"', logprobs=SURE)

    free, *mended = answers_of(reply, LABELS, ["refund", *(f"made up {n}" for n in range(8))])
    assert (free.text, round(free.confidence, 3), asked.count("refund")) == ("refund", 0.607, 1)
    assert [(answer.text, answer.confidence) for answer in mended] == [('say "no"', None)] * 8
    assert asked.count("made up 0") + asked.count("made up 7") <= 8
    assert len([question for question in asked if question != TRIAL_QUESTION]) <= 9 + 8 + 2 * 3


def test_a_server_that_ignores_every_constraint_gives_no_answer_and_never_a_wrong_one():
    def echo(_, body):
        return completion(content=body["messages"][-1]["content"])

    good, bad = answers_of(echo, LABELS, ["refund", "refunds"])
    assert (good.text, bad.text) == ("refund", "")
    assert "none of the run's labels" in bad.problem


def test_json_outside_the_schema_is_asked_for_with_it():
    schema = {"type": "object", "properties": {"a": {"type": "number"}}, "additionalProperties": False}

    def reply(_, body):
        is_held = body.get("response_format", {}).get("json_schema", {}).get("schema") == schema
        return completion(content='{"a": 2}' if is_held else body["messages"][-1]["content"])

    answers = answers_of(reply, AnswerSet(schema=schema), ['{"a":1}', '{"b": 1}', "prose"])
    assert [answer.text for answer in answers] == ['{"a":1}', '{"a": 2}', '{"a": 2}']


@pytest.mark.slow
def test_no_prediction_of_the_real_llama_cpp_or_ollama_lies_outside_the_labels(laptop_programs, tmp_path):
    run = tickets.train(
        "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "--max_steps", 1, "--learning_rate", 1e-4, "--eval_fraction", 0
    )
    support.run_script(results.GGUF, run, tmp_path / "gguf", "--dtype", "f32")
    assert sorted(results.read(tmp_path / "gguf/answer_labels.json")) == sorted(tickets.TEAMS.values())
    rows = support.write_jsonl(tmp_path / "new.jsonl", [{"question": row[1]} for row in tickets.rows(5, 1)])

    def predictions(address, *flags):
        out = tmp_path / "out.jsonl"
        support.run_script(results.PREDICT, run, rows, "--output", out, "--overwrite", "--endpoint", address, *flags)
        return {row["prediction"] for row in support.read_jsonl(out)}

    with chat_servers.llama_server(laptop_programs, tmp_path / "gguf/model.gguf") as llama:
        assert predictions(llama) <= set(tickets.TEAMS.values())
        assert not predictions(llama, "--free_answers") & set(tickets.TEAMS.values())
    with chat_servers.ollama(laptop_programs, tmp_path) as ollama:
        chat_servers.create_in_ollama(laptop_programs, ollama, "tickets", tmp_path / "gguf")
        assert predictions(ollama, "--endpoint_model", "tickets") <= set(tickets.TEAMS.values())
