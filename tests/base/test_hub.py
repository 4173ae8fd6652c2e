"""The real clients of both hubs against stand-in servers on this machine."""

import io
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import clients, model_files
from ascend_recipes.data.files import sources
from tests.base.test_hub_splits import LAYOUTS, card_text
from tests.helpers import support, tiny
from tests.helpers.support import RECIPE, ROOT, chat, read, recipe_flags, refusal, train
from tests.stand_ins import hub_servers
from tests.stand_ins.hub_servers import HuggingFaceMirror, ModelScope, files_of, serving, users_environment


@pytest.fixture
def modelscope(server, tmp_path, monkeypatch):
    with serving(ModelScope, {name: dict(files) for name, files in server.repositories.items()}) as other:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", other.address)
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
        yield other


@pytest.fixture
def blocked(server, monkeypatch):
    """Hugging Face takes the request, and never answers."""
    released = threading.Event()
    monkeypatch.setattr(HuggingFaceMirror, "do_HEAD", lambda _: released.wait())
    monkeypatch.setattr(clients, "SECONDS_TO_ANSWER", 1)
    yield
    released.set()


@pytest.fixture
def server(model_folder, tmp_path, monkeypatch):
    """A mirror, and this process's client as it would be with only HF_ENDPOINT set."""
    with serving(HuggingFaceMirror, {"acme/tiny": files_of(model_folder)}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


def as_a_user(program, home, **variables):
    env = users_environment(home, **variables)
    return subprocess.run(
        [sys.executable, "-c", program], env=env, cwd=ROOT, capture_output=True, text=True, check=False
    )


def test_weights_come_through_a_mirror_without_xet_whose_pages_link_elsewhere(server, tmp_path):
    with serving(HuggingFaceMirror, {}) as out_of_reach:
        server.links_to = out_of_reach.address
        ended = as_a_user(
            "from ascend_recipes.base.fetching.model_files import fetch; print(fetch('acme/tiny'))",
            tmp_path,
            HF_ENDPOINT=server.address,
        )
    assert ended.returncode == 0, ended.stderr
    assert files_of(Path(ended.stdout.strip())) == server.repositories["acme/tiny"]
    assert len(server.repositories["acme/tiny"]) > hub_servers.PAGE
    assert (out_of_reach.asked, "/storage/acme/tiny/model.safetensors" in server.asked) == ([], True)


def test_a_mirror_that_lists_only_the_main_branch_is_enough(server):
    server.lists_commits = False
    assert not (Path(model_files.fetch("acme/tiny", weights=False)) / "model.safetensors").exists()
    assert (Path(model_files.fetch("acme/tiny")) / "model.safetensors").is_file()


def test_xet_stays_on_if_the_user_says_so_and_its_failure_names_the_way_out(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    with pytest.raises(UserError, match="no Xet storage, so set HF_HUB_DISABLE_XET=1"):
        model_files.fetch("acme/tiny")


@pytest.mark.slow
def test_a_cache_that_stock_transformers_made_works_offline(server, tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    files = server.repositories["acme/tiny"]
    del files["model.safetensors"]
    files |= {**files_of(tmp_path / "shards"), "preprocessor_config.json": b"{}", "LICENSE": b"terms"}
    stock = (
        "import transformers as t; [c.from_pretrained('acme/tiny') for c in (t.AutoTokenizer, t.AutoModelForCausalLM)]"
    )
    variables = {"HF_ENDPOINT": server.address, "HF_HUB_DISABLE_XET": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    assert (ended := as_a_user(stock, tmp_path, **variables)).returncode == 0, ended.stderr
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached = files_of(Path(model_files.fetch("acme/tiny")))
    assert sum(name.endswith(".safetensors") for name in cached) > 1
    assert "preprocessor_config.json" not in cached


@pytest.mark.parametrize("name", list(clients.HUBS))
def test_one_set_of_weights_is_fetched_with_the_licence(name, server, modelscope):
    others = dict.fromkeys(("consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"), b"unused")
    wanted = server.repositories["acme/tiny"] | {"LICENSE": b"terms"}
    server.repositories["acme/tiny"] = modelscope.repositories["acme/tiny"] = wanted | others
    assert {
        file for file in files_of(Path(model_files.fetch("acme/tiny", hub=name))) if not file.startswith(".")
    } == set(wanted)


@pytest.mark.parametrize("name", list(clients.HUBS))
def test_a_download_draws_no_bar_into_a_log_file(name, modelscope, capfd):
    model_files.fetch("acme/tiny", hub=name)
    said = capfd.readouterr().err
    assert said.startswith(f"Fetching acme/tiny from {clients.HUBS[name].title}.\n")
    assert said.replace("\n", "").isprintable()


def test_a_model_with_only_bin_weights_trains_and_says_first_what_merging_needs(server, chats, tmp_path, capsys):
    files = server.repositories["acme/tiny"]
    torch.save(load(files.pop("model.safetensors")), buffer := io.BytesIO())
    with pytest.raises(UserError, match="no weights in transformers' format"):
        model_files.fetch("acme/tiny")
    server.repositories["acme/old"] = files | {"pytorch_model.bin": buffer.getvalue()}
    assert train("acme/old", chats, tmp_path / "out", "--max_steps", 1)["steps"] == 1
    said = capsys.readouterr().err
    assert said.count("save_pretrained") == 1


def test_a_dead_mirror_is_named_without_its_password(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.address.replace("//", "//me:secret@"))
    server.refusal = 403, {}
    with pytest.raises(UserError, match=r"mirror at 127\.0\.0\.1.*set HF_ENDPOINT to another") as refused:
        model_files.fetch("acme/tiny")
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("name", list(clients.HUBS))
def test_a_data_set_gives_its_cards_splits_also_offline(name, server, modelscope, tokenizer, monkeypatch):
    monkeypatch.setattr(clients, "allowed", lambda _: [clients.HUBS[name]])
    configs, paths = LAYOUTS["misnamed"]
    files = {
        path: json.dumps([chat(f"{path} {i}", "yes") for i in range(size)]).encode()
        for path, size in zip(paths, (2, 3, 4), strict=True)
    }
    files["README.md"] = card_text(configs).encode("utf-8-sig")
    server.repositories["acme/faq"] = modelscope.repositories["acme/faq"] = files
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        prepared = support.prepare(tokenizer, "acme/faq:all", eval_data=["acme/faq:all"])
        assert (len(prepared.train), len(prepared.heldout)) == (2 + 3, 4)


def test_a_listing_of_several_pages_is_read_to_its_end_on_modelscope(modelscope):
    modelscope.has_hashes = False
    modelscope.repositories["acme/faq"] = {f"images/{i}.png": b"" for i in range(199)} | {"rows.json/train.csv": b"1"}
    assert [path.read_bytes() for path in sources.find(["acme/faq"], hub="modelscope")] == [b"1"]


def test_a_model_that_only_modelscopes_international_site_has(modelscope, monkeypatch):
    monkeypatch.delenv("MODELSCOPE_ENDPOINT")
    with serving(ModelScope, {}) as chinese:
        for module in ("constants", "config"):
            monkeypatch.setattr(f"modelscope_hub.{module}.DEFAULT_ENDPOINT", chinese.address)
        monkeypatch.setattr("modelscope_hub.constants.DEFAULT_INTL_ENDPOINT", modelscope.address)
        assert clients.HUBS["modelscope"].address("acme/tiny", "model").startswith(chinese.address)
        assert Path(model_files.fetch("acme/tiny", hub="modelscope"), "model.safetensors").is_file()
    assert chinese.asked


def test_a_stale_file_that_modelscope_then_withholds_is_an_error_and_not_a_missing_path(modelscope):
    modelscope.repositories["acme/faq"] = {"train.csv": b"old"}
    sources.find(["acme/faq"], hub="modelscope")
    modelscope.repositories["acme/faq"], modelscope.withheld = {"train.csv": b"new"}, ["train.csv"]
    with pytest.raises(UserError, match="MODELSCOPE_API_TOKEN"):
        sources.find(["acme/faq"], hub="modelscope")


def test_weights_come_only_after_the_checks_and_only_once(server, chats, tmp_path):
    refusal(RECIPE / "train.py", *recipe_flags("acme/tiny", chats, tmp_path / "out", "--max_length", 8))
    assert any(path.endswith("tokenizer.json") for path in server.asked)
    assert not any(path.endswith("safetensors") for path in server.asked)
    model_files.fetch("acme/tiny")
    server.asked.clear()
    train("acme/tiny", chats, tmp_path / "out", "--max_steps", 1)
    assert server.asked == []
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == "acme/tiny"
    assert "base_model: acme/tiny\n" in (tmp_path / "out/README.md").read_text()


def test_an_unknown_model_and_a_hub_out_of_reach(server, chats, tmp_path, monkeypatch):
    assert "no such model" in refusal(RECIPE / "train.py", *recipe_flags("acme/tinny", chats, tmp_path / "out"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_ENDPOINT" in refusal(RECIPE / "train.py", *recipe_flags("acme/tiny", chats, tmp_path / "out"))


def test_a_data_set_is_its_training_files_as_text_and_works_offline_later(server, monkeypatch):
    rows = b"question,answer\nPad 7,007\n"
    server.repositories["acme/faq.v2"] = {"README.md": b"# FAQ", "data/train-0.csv": rows, "data/test-0.csv": b"no"}
    (path,) = sources.find(["acme/faq.v2"])
    assert read(path)[0] == [chat("Pad 7", "007")]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sources.find(["acme/faq.v2"]) == [path]


def test_subsets_are_not_mixed_unasked(server):
    server.repositories["acme/sums"] = {f"{subset}/train.csv": subset.encode() for subset in ("main", "socratic")}
    with pytest.raises(UserError, match="Name one: acme/sums:main/"):
        sources.find(["acme/sums"])
    assert [path.read_bytes() for path in sources.find(["acme/sums:main/"])] == [b"main"]
    with pytest.raises(UserError, match="no such data set"):
        sources.find(["acme/nothing"])


@pytest.mark.slow
def test_with_hugging_face_blocked_a_run_takes_modelscope_and_resumes_offline(
    modelscope, blocked, chats, tmp_path, capsys, monkeypatch
):
    modelscope.repositories["Qwen/tiny"] = modelscope.repositories["acme/tiny"]
    train("Qwen/tiny", chats, tmp_path / "out", "--max_steps", 1)
    said = capsys.readouterr().err
    assert "Fetching Qwen/tiny from ModelScope." in said
    assert "where it has the same owner" in said
    assert model_files.fetch("Qwen/tiny").startswith(str(tmp_path / "modelscope"))
    modelscope.asked.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert train("Qwen/tiny", chats, tmp_path / "out", "--max_steps", 2)["steps"] == 2
    assert "OFFLINE is set" in refusal(RECIPE / "train.py", *recipe_flags("acme/other", chats, tmp_path / "new"))
    assert modelscope.asked == []


def test_a_config_from_one_hub_and_weights_from_the_other_still_resume(server, modelscope, chats, tmp_path, request):
    server.repositories["Qwen/tiny"] = modelscope.repositories["Qwen/tiny"] = server.repositories["acme/tiny"]
    model_files.fetch("Qwen/tiny", weights=False)
    assert modelscope.asked == []
    request.getfixturevalue("blocked")
    train("Qwen/tiny", chats, tmp_path / "out", "--max_steps", 1)
    assert train("Qwen/tiny", chats, tmp_path / "out", "--max_steps", 2)["steps"] == 2


@pytest.mark.parametrize("name", ["acme/tiny", "Qwen-fans/tiny", "acme/Qwen"])
def test_a_name_that_may_be_a_strangers_is_taken_from_modelscope_only_when_asked(name, server, modelscope, tmp_path):
    server.repositories[name] = modelscope.repositories[name] = server.repositories["acme/tiny"]
    server.refusal = 503, {}
    for find in (model_files.fetch, lambda name: sources.find([name])):
        with pytest.raises(UserError, match=r"may belong to someone else.*--hub modelscope"):
            find(name)
    assert name not in str(modelscope.asked)
    assert not [path for path in (tmp_path / "modelscope").rglob("*") if path.is_file()]
    asked_for = model_files.fetch(name, hub="modelscope")
    assert clients.is_from_modelscope(Path(asked_for)) and not clients.is_from_modelscope(tmp_path / "hub")
    assert model_files.fetch(name) == asked_for  # so that a run which began with it goes on


def test_the_flag_names_the_hub(server, modelscope, chats, tmp_path):
    flags = recipe_flags("acme/tinny", chats, tmp_path / "out", "--hub", "modelscope")
    assert "has no such model. Check the spelling, or try --hub huggingface" in refusal(RECIPE / "train.py", *flags)
    assert server.asked == []


def test_one_of_many_downloads_and_goes_on_after_a_break(modelscope):
    weights = modelscope.repositories["acme/tiny"]["model.safetensors"] = random.Random(0).randbytes(2**23)
    modelscope.breaks = 1
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda name: model_files.fetch(name, hub="modelscope"), ["acme/tiny"] * 3))
    assert Path(folder, "model.safetensors").read_bytes() == weights
    first, again = (start for file, start in modelscope.asked if file == "model.safetensors")
    assert 0 == first < again <= len(weights) // 2


def test_a_data_set_from_modelscope_works_offline_later(modelscope, blocked, monkeypatch):
    modelscope.repositories["Qwen/faq"] = {"README.md": b"# FAQ", "train.csv": b"question,answer\nPad 7,007\n"}
    (path,) = sources.find(["Qwen/faq"])
    assert read(path)[0] == [chat("Pad 7", "007")]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sources.find(["Qwen/faq"]) == [path]


def test_half_of_a_models_small_files_are_not_taken_for_all(modelscope):
    modelscope.withheld = ["generation_config.json"]
    with pytest.raises(UserError, match="MODELSCOPE_API_TOKEN"):
        model_files.fetch("acme/tiny", hub="modelscope")
    modelscope.withheld = []
    assert Path(model_files.fetch("acme/tiny", hub="modelscope"), "generation_config.json").is_file()


@pytest.mark.parametrize("name", list(clients.HUBS))
def test_half_of_a_data_set_is_not_taken_for_all(name, server, modelscope, monkeypatch):
    server.repositories["acme/faq"] = modelscope.repositories["acme/faq"] = {"train-0.csv": b"0", "train-1.csv": b"1"}
    sources.find(["acme/faq"], hub=name)[1].unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="could not be downloaded"):
        sources.find(["acme/faq"], hub=name)


@pytest.mark.parametrize("status", [401, 403, 429])
def test_a_cached_data_set_comes_before_the_other_hubs(status, server, modelscope, capsys):
    server.repositories["acme/faq"], modelscope.repositories["acme/faq"] = {"train.csv": b"1"}, {"train.csv": b"2"}
    first = sources.find(["acme/faq"])
    server.refusal = status, {}
    assert (sources.find(["acme/faq"]), modelscope.asked) == (first, [])
    assert "acme/faq comes from the cache" in capsys.readouterr().err


def test_a_data_set_that_changed_on_modelscope_is_fetched_again(modelscope):
    for content in (b"old", b"new"):
        modelscope.repositories["acme/faq"] = {"train.csv": content}
        assert sources.find(["acme/faq"], hub="modelscope")[0].read_bytes() == content


def test_a_gated_model_is_not_sought_on_the_other_hub(server, modelscope):
    server.refusal = 403, {"X-Error-Code": "GatedRepo"}
    with pytest.raises(UserError, match=r"is gated.*HF_TOKEN"):
        model_files.fetch("acme/tiny")
    assert modelscope.asked == []


@pytest.mark.parametrize("find", [model_files.fetch, lambda name: sources.find([name])])
def test_an_id_that_no_hub_allows(find, server):
    with pytest.raises(UserError, match="Check the spelling"):
        find("acme/a--b")
