import functools
import gc
import os
import shutil
import subprocess
import tempfile
from unittest import mock

import jinja2
import pytest
from filelock import FileLock

pytest.register_assert_rewrite("tests.helpers")  # so that a failed check there shows its values

# Before anything imports the libraries that read these. Tests never touch the user's cache of prepared data.
CACHE = os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="ascend-recipes-tests-")
os.environ["MODELSCOPE_CACHE"], os.environ["MODELSCOPE_ENDPOINT"] = CACHE, "http://127.0.0.1:9"  # nor the real hub
os.environ["MODELSCOPE_DOWNLOAD_INTRA_CLOUD"] = "false"  # or its client would ask which cloud this is
os.environ["MPLCONFIGDIR"] = CACHE  # or matplotlib would list the fonts anew for each HOME that a test makes
for name in ("NPROC", "NNODES", "NO_COLOR", "FORCE_COLOR"):
    os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    """The demo comes first: it takes minutes, in which the other worker must have tests left to run."""
    items.sort(key=lambda item: "demo" not in item.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing torch and transformers makes a million objects, and no garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # in place of 700 new objects, which one model has
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _spare_the_garbage_collector():
    """Each Trainer asks for a full collection, which would go through every object of every library imported so far."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _compile_pefts_model_card_once():
    """Each save of an adapter would compile that template anew, which takes longer than a tiny model's step."""
    with mock.patch("jinja2.Template", functools.cache(jinja2.Template)):
        yield


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny random Qwen2, with Qwen2.5's real chat template."""
    from tests.helpers import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tiny-qwen2"))


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    from ascend_recipes.base.fetching import model_files

    return model_files.load_tokenizer(str(model_folder))


@pytest.fixture
def no_pauses(monkeypatch):
    """A failed request to a server is tried again twice, at once."""
    monkeypatch.setattr("openai._base_client.MAX_RETRY_DELAY", 0)
    monkeypatch.setattr("ascend_recipes.answers.generation.client.RETRIES", 2)
    monkeypatch.setattr("ascend_recipes.answers.generation.client.PAUSES_AFTER_GIVING_UP", (0, 0))


@pytest.fixture
def chats(tmp_path):
    from tests.helpers import support

    return support.write_jsonl(tmp_path / "chats.jsonl", support.conversations(20))


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """`runs("lora")`, `"qlora"` or `"full"`: a finished run on one tiny base. A test that changes it takes a copy."""
    from tests.helpers import results, tiny

    base = tiny.save_model(tmp_path_factory.mktemp("base"), **tiny.IN_WHOLE_BLOCKS)
    return functools.cache(lambda kind="lora": results.finished(base, tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def labeller(model_folder, tmp_path_factory):
    """A finished run that has learnt to label tickets."""
    from tests.helpers import tickets

    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]  # a random head learns little
    return tickets.train(model_folder, tmp_path_factory.mktemp("labeller"), "--lora_targets", *targets)


@pytest.fixture(scope="session")
def laptop_programs(tmp_path_factory):
    """A folder with conda-forge's llama.cpp and Ollama, for both workers. In one environment, their libraries clash."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, which installs llama.cpp and Ollama")
    folder = tmp_path_factory.getbasetemp().parent / "laptop-programs"
    with FileLock(f"{folder}.lock"):
        for name, version in (("llama.cpp", "9222"), ("ollama", "0.24.0")):
            if not (folder / name / "conda-meta/history").exists():
                command = ["micromamba", "create", "-qy", "-p", folder / name, "--override-channels"]
                subprocess.run([*command, "-c", "conda-forge", f"{name}={version}=cpu*"], check=True)
    return folder


@pytest.fixture
def earlier_split(monkeypatch):
    """A new run holds out the rows that earlier releases did, so that its losses can be compared with theirs."""
    monkeypatch.setattr("ascend_recipes.runs.folder.began_with.DATA_VERSION", 1)
