"""`serve.sh` and our requests in the makers' own vLLM wheel, which is downloaded, and used without its kernels."""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile

import pytest
from filelock import FileLock
from transformers import AutoTokenizer

from tests.common.rollouts import runs as reward_runs
from tests.helpers import results, serving, uv
from tests.helpers.support import ROOT, run_script
from tests.stand_ins.rollout_server import RolloutServer

pytestmark = pytest.mark.slow

VLLM = "vllm==0.23.0"  # the release that vllm-ascend builds on
VLLM_ASCEND = "vllm-ascend==0.23.0"
# What its front end imports and we lack. Its full list would replace torch.
IMPORTED = """aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 apache-tvm-ffi==0.1.16 attrs==26.1.0
    blake3==1.0.12 cachetools==8.0.5 cbor2==6.3.0 frozenlist==1.8.0 ijson==3.6.0 jmespath==1.1.0 jsonschema==4.26.0
    jsonschema-specifications==2025.9.1 llguidance==1.7.6 mistral-common==1.13.1 msgspec==0.23.0 multidict==7.3.0
    model-hosting-container-standards==0.1.16 openai-harmony==0.0.8 partial-json-parser==0.2.1.1.post7
    prometheus-client==0.27.0 prometheus-fastapi-instrumentator==8.1.1 propcache==0.5.4 pybase64==1.6.0
    pycountry==26.2.16 pydantic-extra-types==2.11.1 python-multipart==0.0.37 pyzmq==27.3.0 referencing==0.37.0
    rpds-py==2026.9.1 sentencepiece==0.2.3 tiktoken==0.14.0 uvloop==0.24.0 watchfiles==1.3.0 xgrammar==0.2.9
    yarl==1.25.1"""
ADAPTER, ROLLOUTS = "unmerged", "rollouts"


def install_without_kernels(tmp_path_factory):
    """A folder with the Python of vLLM and of vllm-ascend, for both workers."""
    folder = tmp_path_factory.getbasetemp().parent / f"vllm-{os.environ.get('PYTEST_XDIST_TESTRUNUID', os.getpid())}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            download = [sys.executable, "-m", "pip", "-q", "download", "--no-deps", "--only-binary=:all:"]
            subprocess.run([*download, "-d", folder, VLLM, VLLM_ASCEND], check=True)
            for path in folder.glob("*.whl"):
                with zipfile.ZipFile(path) as wheel:  # without its entry points, vLLM does not start the plug-in
                    left_out = (".so", "entry_points.txt") if "ascend" in path.name else ".so"
                    wheel.extractall(folder, [name for name in wheel.namelist() if not name.endswith(left_out)])
            uv.install(folder, IMPORTED.split())
    return folder


def case_for(trained, folder):
    """Each row as we send it, then as a client that knows nothing of the training."""
    requests, written = trained.our_requests(), [text for _, text in trained.last_answers()]
    exchanges = [*zip(requests, written, strict=True), *zip(map(serving.bare, requests), written, strict=True)]
    return {"argv": serving.command(folder)[1:], "exchanges": exchanges}


def case_of_rollouts(folder):
    """The command that a run prints for its server, and what it then sends in a step and an evaluation."""
    model, (rows, _) = reward_runs.stopping_model(folder / "model"), reward_runs.files(folder, reward_runs.prompts(2))
    server, flags = RolloutServer(model), [*reward_runs.SHORT, "--reward", "stopped", "--temperature", 0.8]
    with server.running() as address, contextlib.redirect_stderr(io.StringIO()) as said:
        reward_runs.train(model, rows, folder / "run", *flags, "--lora_rank", 9, "--rollout_endpoint", address)
    argv = shlex.split(re.search("vllm serve (.*)", said.getvalue())[1])
    return {"argv": argv, "exchanges": [], "rollouts": [one for one in server.exchanges if one[0] != "/v1/models"]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """For each kind of run: the run, and what vLLM made of it."""
    folder, runs, cases = tmp_path_factory.mktemp("vllm"), {}, {}
    for name, kind in serving.KINDS.items():
        runs[name] = kind.train(folder / name)
        run_script(results.MERGE, runs[name].run, folder / name / "merged", "--dtype", "fp16")
        cases[name] = case_for(runs[name], folder / name / "merged")
    flags = [
        "--lora_variant",
        "rslora",
        "--lora_rank",
        25,
        "--lora_alpha",
        10,
        "--yarn_factor",
        4,
        "--max_length",
        8000,
    ]
    runs[ADAPTER] = serving.KINDS["qwen2.5-tools"].train(folder / ADAPTER, *flags)
    cases[ADAPTER] = case_for(runs[ADAPTER], runs[ADAPTER].run)
    runs[ROLLOUTS] = cases[ROLLOUTS] = case_of_rollouts(tmp_path_factory.mktemp(ROLLOUTS))
    (folder / "cases.json").write_text(json.dumps(cases))

    site = install_without_kernels(tmp_path_factory)
    env = {**os.environ, "PYTHONPATH": str(site), "VLLM_CACHE_ROOT": str(folder / "cache")}
    env |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    program = [sys.executable, ROOT / "tests/programs/inside_vllm.py", folder / "cases.json", folder / "results.json"]
    ended = subprocess.run(program, env=env, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return {name: (runs[name], result) for name, result in results.read(folder / "results.json").items()}


@pytest.mark.parametrize("name", [*serving.KINDS, ADAPTER])
def test_each_row_is_served_behind_the_prompt_that_it_was_trained_behind(name, served):
    trained, result = served[name]
    tokenizer = AutoTokenizer.from_pretrained(trained.run)
    want = [ids for ids, _ in trained.last_answers()]
    # A bare request is asked as most rows were.
    bare = want if name != "qwen3.5-mixed" else [None, *want[1:]]
    for exchange, ids in zip(result["exchanges"], want + bare, strict=True):
        if ids:
            assert tokenizer.decode(exchange["prompt"]) == tokenizer.decode(ids)
            assert exchange["prompt"] == ids


@pytest.mark.parametrize("name", [*serving.KINDS, ADAPTER])
def test_the_parsers_give_back_what_was_trained(name, served):
    trained, result = served[name]
    for row, exchange in zip(trained.rows, result["exchanges"], strict=False):
        answer = row["messages"][-1]
        assert exchange["calls"] == [call["function"] for call in answer.get("tool_calls", [])]
        assert (exchange["content"], exchange["reasoning"]) == (answer["content"], answer.get("reasoning_content", ""))


def test_the_makers_sampling_and_the_merges_precision_are_kept(served):
    _, result = served["qwen2.5"]
    assert result["exchanges"][-1]["sampling"] == {
        "temperature": 0.7,
        "top_p": 0.8,
        "top_k": 20,
        "repetition_penalty": 1,
    }
    assert result["dtype"] == "torch.float16"


def test_an_unmerged_adapter_keeps_its_scale_and_its_long_context(served):
    _, result = served[ADAPTER]
    assert (result["adapters"], result["length"]) == ({"run": 10 / 25**0.5}, 16000)


def test_a_request_for_rollouts_reaches_the_sampler_as_it_was_meant(served):
    case, result = served[ROLLOUTS]
    pairs = [(body, got) for (_, body, _), got in zip(case["rollouts"], result["rollouts"], strict=True) if got]
    assert [body["temperature"] for body, _ in pairs[:2]] == [0.1, 2]  # which show what its log-probabilities are
    assert all(got[name] == body[name] for body, got in pairs[:2] for name in got.keys() & body.keys())
    assert {body["n"] for body, _ in pairs[2:]} == {1, 4}
    assert all(got == {name: body[name] for name in got} for body, got in pairs[2:])
    assert result["logprobs_mode"] == "processed_logprobs"
    assert result["length"] == max(len(body["prompt"]) + body["max_tokens"] for body, _ in pairs)
