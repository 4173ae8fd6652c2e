"""The cache of prepared data stays within its bounds, and never loses what is in use."""

import os
import shutil
import subprocess
import sys

import datasets
import pytest

from ascend_recipes.data.samples import cache, prepared
from common.tokenization.encoder import Tokenization
from tests.helpers.support import chat, read_options, write_jsonl


@pytest.fixture
def load(tokenizer, tmp_path, monkeypatch):
    """`load(name)` prepares a file of that name, in a cache that starts empty."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    options = read_options()
    return lambda name: prepared.load(
        [str(write_jsonl(tmp_path / name, [chat("q", "a")]))], options, Tokenization(tokenizer)
    )


def folders():
    return {path for path in cache.root().iterdir() if path.is_dir()}


@pytest.mark.parametrize("bound", ["MAX_BYTES", "MAX_ENTRIES"])
def test_the_least_recently_used_entry_goes(bound, load, monkeypatch, capsys):
    first, second = load("a").folder, load("b").folder
    for time, folder in enumerate([first, second]):
        os.utime(folder / "prepared.json", (time, time))
    entry_bytes = sum(path.stat().st_size for path in first.iterdir())
    monkeypatch.setattr(cache, bound, 2 if bound == "MAX_ENTRIES" else 2.5 * entry_bytes)
    load("a")
    third = load("c").folder
    assert folders() == {first, third}
    assert not list(cache.root().glob(f"{second.name}*"))
    assert "least recently used" in capsys.readouterr().err


def test_an_entry_stays_for_as_long_as_it_is_open(load, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    first, second = load("a"), load("b")
    assert folders() == {first.folder, second.folder}
    del first
    cache.trim()
    assert folders() == {second.folder}


def test_an_entry_stays_until_the_process_that_uses_it_dies(load, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    folder = load("a").folder
    hold = "import fcntl, sys; file = open(sys.argv[1]); fcntl.flock(file, fcntl.LOCK_SH); print(flush=True); input()"
    command = [sys.executable, "-c", hold, folder / "prepared.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        cache.trim()
        assert folders() == {folder}
        user.kill()
    cache.trim()
    assert folders() == set()


def test_leftovers_go_but_a_build_under_way_stays(load):
    entry = load("a").folder
    killed, building = cache.root() / ("0" * 32), cache.root() / ("1" * 32)
    for folder in (killed, building):
        folder.mkdir()
        (folder / "records.tmp").touch()
    for key in ("0" * 32, "2" * 32):
        (cache.root() / f"{key}.lock").touch()
    with cache.lock(building):
        load("a")
        assert {path.stem for path in cache.root().iterdir()} == {entry.name, building.name}
        assert (building / "records.tmp").exists()


def test_a_saved_folder_is_never_touched_even_inside_the_cache(load, tmp_path, monkeypatch):
    entry = load("a").folder
    inside, outside = shutil.copytree(entry, cache.root() / "saved"), shutil.copytree(entry, tmp_path / "saved")
    (cache.root() / ("0" * 32)).symlink_to(outside)
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    load("b")
    assert not entry.exists()
    assert [len(prepared.open_folder(folder).table) for folder in (inside, outside)] == [1, 1]
