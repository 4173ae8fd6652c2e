"""Rollouts from a server. `test_vllm.py` holds the requests and the stand-in against vLLM's own code."""

import contextlib
import os
import re
import subprocess
from itertools import pairwise

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict

from ascend_recipes.answers.rollouts.vllm_start import _address_flags
from ascend_recipes.base.host import free_port
from common.rollouts.trainer import MISMATCH
from tests.common.rollouts import runs
from tests.common.rollouts.runs import RATE, SGD, SHORT, metrics, train
from tests.helpers import proof, support, warm
from tests.helpers.reference import assert_close
from tests.helpers.support import GRPO, recipe_flags
from tests.stand_ins.rollout_server import RolloutServer

pytestmark = pytest.mark.usefixtures("no_pauses")


@pytest.fixture
def case(tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(3))
    return rows, tmp_path / "out", *SGD, *SHORT, "--reward", f"{mine}checksum", "--eval_fraction", 0


def test_the_update_is_corrected_for_the_servers_own_probabilities(model, start, case, capsys):
    server, out = RolloutServer(model, sharpness=0.6), case[1]
    with server.running() as address:
        train(model, *case, "--adapter", start, "--temperature", 0.8, "--rollout_endpoint", address)
    replies = {tuple(body["prompt"]): sent for path, body, sent in server.exchanges if path == "/v1/completions"}
    stock, terms, weights = PeftModel.from_pretrained(proof.stock_model(model), start, is_trainable=True), [], []
    for prompt, lines in runs.rollouts(out)[1].items():
        for line, choice in zip(lines, replies[prompt]["choices"], strict=True):
            ids = choice["token_ids"]
            assert line["completion_ids"] == ids
            logits = stock(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1] / 0.8
            logprobs = logits.log_softmax(-1)[range(len(ids)), ids]
            weights.append((logprobs.detach() - torch.tensor(choice["logprobs"]["token_logprobs"])).exp())
            terms.append(-line["advantage"] * weights[-1].clamp(max=2) * logprobs)
    assert torch.cat(weights).max() > 2
    torch.cat(terms).mean().backward()
    want = get_peft_model_state_dict(
        stock, {name: -RATE * w.grad for name, w in stock.named_parameters() if w.requires_grad}
    )
    before = support.adapter(start)
    assert_close({name: weight - before[name] for name, weight in support.adapter(out).items()}, want, 1e-3)
    said = capsys.readouterr().err
    assert "the server's log-probabilities differ" in said
    assert f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {model} --host 127.0.0.1 --port {address[10:]}" in said


def test_a_server_on_another_machine_needs_a_key(model, case, tmp_path, monkeypatch, capsys):
    flags = [*case, "--plan", "--rollout_endpoint", "http://rollouts.test:8001"]  # a plan sends nothing
    monkeypatch.delenv("ENDPOINT_API_KEY", raising=False)
    assert "export it as ENDPOINT_API_KEY on both machines" in runs.refusal(model, *flags)

    monkeypatch.setenv("ENDPOINT_API_KEY", "a secret")
    with contextlib.suppress(SystemExit):
        support.run_script(GRPO / "train.py", *recipe_flags(model, *flags))
    said = capsys.readouterr().err
    assert "a secret" not in said
    support.script(tmp_path / "bin/vllm", 'printf "%s\\0" "$VLLM_API_KEY" "$(ls "$PYTHONPATH")" "$@"')
    command, env = re.search(".*vllm serve.*", said)[0], {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    keyless, started = (
        subprocess.run(["bash", "-c", command], env=env | more, capture_output=True, text=True, check=False)
        for more in ({}, {"ENDPOINT_API_KEY": "a secret"})
    )
    key, importable, *words = started.stdout.split("\0")
    assert (keyless.stdout, key, importable) == ("", "a secret", "require_key.py")
    given = dict(pairwise(words))
    assert (given["--host"], given["--middleware"]) == ("rollouts.test", "require_key.RequireKey")


@pytest.mark.parametrize(
    ("host", "listens_on"), [("0.0.0.0", "127.0.0.1"), ("[::]", "::1"), ("127.0.0.2", "127.0.0.2")]
)
def test_a_server_on_this_machine_stays_on_the_loopback(host, listens_on):
    assert _address_flags(f"http://{host}:8001/v1") == ["--host", listens_on, "--port", "8001"]


def test_a_server_with_raw_log_probabilities_is_used_only_at_temperature_1(model, case):
    server = RolloutServer(model, raw_logprobs=True)
    with server.running() as address:
        said = runs.refusal(model, *case, "--temperature", 0.9, "--rollout_endpoint", address)
        assert "from before the temperature" in said and "--temperature 1" in said
        assert not case[1].exists()
        train(model, *case, "--rollout_endpoint", address)
    assert max(line[MISMATCH] for line in metrics(case[1])) < 1e-4


def test_an_id_beyond_the_vocabulary_is_asked_for_again_and_never_trained(model, case):
    server, spoilt = RolloutServer(model), []

    def spoil_the_first(choice):
        spoilt.append(choice)
        return choice | {"token_ids": [10**6, *choice["token_ids"][1:]]} if len(spoilt) == 1 else choice

    server.spoil = spoil_the_first
    with server.running() as address:
        train(model, *case, "--rollout_endpoint", address)
    groups = runs.rollouts(case[1])[1].values()
    assert max(token for lines in groups for line in lines for token in line["completion_ids"]) < 10**6


def test_each_step_has_its_own_weights_and_a_death_leaves_a_checkpoint(model, case):
    server, out, longer = RolloutServer(model), case[1], ["--max_steps", 4, "--save_steps", 100]
    server.dies_at_load = 3
    with server.running() as address:
        said = runs.refusal(model, *case, *longer, "--rollout_endpoint", address)
        assert "EngineCore" in said and "vllm serve" in said and "the same command goes on" in said
        assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-2"]
        server.dies_at_load = 4  # again before a step is done
        assert "the same command goes on" in runs.refusal(model, *case, *longer, "--rollout_endpoint", address)
        train(model, *case, *longer, "--rollout_endpoint", address)
    assert len(set(server.loaded)) == 6 and list(server.adapters) == server.loaded[2:4]  # which it died with
    assert [line["step"] for line in metrics(out)] == list(runs.rollouts(out)) == [1, 2, 3, 4]
    assert max(line[MISMATCH] for line in metrics(out)) < 1e-4
    assert not (out / "rollout_adapters").exists()


@pytest.mark.slow
def test_two_ranks_share_one_adapter_on_the_server(model, case, tmp_path):
    server, (rows, out, *flags) = RolloutServer(model), case
    with server.running() as address:
        flags += ["--max_steps", 2, "--eval_fraction", 0.3, "--eval_steps", 100, "--rollout_endpoint", address]
        flags += ["--reward", "stopped"]
        ended = support.launch(recipe_flags(model, rows, out, *flags), recipe=GRPO, NPROC="2", **warm.variables())
        assert ended.returncode == 0, ended.stderr
        assert (len(server.loaded), server.adapters) == (4, {})  # two steps, and two evaluations
        train(model, rows, tmp_path / "one", *flags)
    assert runs.rollouts(out) == runs.rollouts(tmp_path / "one")
    assert_close(support.adapter(out), support.adapter(tmp_path / "one"))


@pytest.mark.parametrize(
    ("options", "spoil", "said"),
    [
        ({"loads_adapters": False}, None, "started without the variable"),
        ({"max_model_len": 20}, None, "The server takes 20 tokens"),
        ({}, lambda choice: choice | {"token_ids": None}, "must be a vLLM that returns token ids"),
        ({}, lambda choice: choice | {"token_ids": [7, *choice["token_ids"]]}, "log-probabilities"),
        ({}, lambda choice: choice | {"token_ids": [10**6] * len(choice["token_ids"])}, "token ids beyond the model's"),
    ],
)
def test_a_server_that_cannot_serve_is_named(options, spoil, said, model, case):
    server = RolloutServer(model, **options)
    server.spoil = spoil or server.spoil
    with server.running() as address:
        refusal = runs.refusal(model, *case, "--rollout_endpoint", address)
    assert said in refusal and "vllm serve" in refusal


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "does not answer"),
        (["--rollout_endpoint", "localhost:80OO"], "no number"),
        (["--lora_variant", "dora"], "with DoRA"),
        (["--yarn_factor", 2], "--yarn_factor"),
    ],
)
def test_what_is_refused_before_the_weights(flags, said, model, case):
    assert said in runs.refusal(model, *case, "--rollout_endpoint", f"127.0.0.1:{free_port()}", *flags)
    assert not case[1].exists()
