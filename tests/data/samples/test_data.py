"""From files to the samples of a run: limits, the split, the cache and prepared folders."""

import json
import os
import random
import shutil
from unittest import mock

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.files import sources
from ascend_recipes.data.samples import arrow_files, cache, workers
from common.tokenization.encoder import Tokenization
from tests.data.files.test_files import FORMS
from tests.data.schemas.test_records import SAME
from tests.helpers import tiny
from tests.helpers.support import ROOT, chat, conversations, prepare, run_script, write_jsonl


def records(samples):
    return [json.loads(record) for record in samples.records()]


def test_bad_rows_are_skipped_up_to_the_limit_even_from_the_cache(tokenizer, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [*conversations(19), chat("q", "")])
    assert [entry.line for entry in prepare(tokenizer, path).rejected] == [20]
    assert f"1 row: the answer is empty\n    {path}:20" in capsys.readouterr().err
    with pytest.raises(UserError, match="1 of 20 rows can't be used"):
        prepare(tokenizer, path, argv=["--max_bad_fraction", 0.04])


def test_long_rows_are_counted_by_case_and_the_advice_holds(tokenizer, tmp_path, capsys):
    long = "late " * 100
    rows = [chat(f"q{i}", "a") for i in range(96)] + [
        chat(long, "a"),
        chat("q", long),
        chat("q", "a", "q", long),
        chat("q", long * 9),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    found = prepare(tokenizer, path, argv=["--max_length", 100, "--max_bad_fraction", 0])
    said = capsys.readouterr().err
    for case in ("2 rows: too long: the answer is cut", "1 row: too long: the last turns", "1 row: the prompt fills"):
        assert case in said
    assert ([entry.line for entry in found.rejected], found.longest) == ([97], 100)
    enough = sorted(len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) - 1 for row in rows)[98]
    assert f"--max_length {enough} would keep 99%" in said


def test_no_trainable_token_at_all(tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("where " * 200, "late")])
    with pytest.raises(UserError, match=r"(?s)no token to train on.*a\.jsonl:1.*--max_length \d+"):
        prepare(tokenizer, path, argv=["--max_length", 32])


@pytest.mark.parametrize("seed", range(8))
def test_the_split_ignores_order_and_duplicates_never_straddle_it(seed, tokenizer, tmp_path, capsys):
    rng = random.Random(seed)
    distinct = [*conversations(rng.randint(2, 40), seed), {"text": "late " * 300}]
    rows, flags = distinct + rng.choices(distinct, k=20), {"argv": ["--max_length", 200], "eval_fraction": 0.3}
    found = prepare(tokenizer, write_jsonl(tmp_path / "a.jsonl", rows), **flags)
    assert "20 duplicates" in capsys.readouterr().err
    train, heldout = records(found.train), records(found.heldout)
    assert train and heldout and not any(row in train for row in heldout)
    assert sorted(map(str, train + heldout)) == sorted(map(str, rows))
    again = prepare(tokenizer, write_jsonl(tmp_path / "b.jsonl", rows[::-1]), **flags)
    assert records(again.heldout)[::-1] == heldout


@pytest.mark.parametrize(
    ("rows", "fraction", "held"), [(100, 0.05, 5), (3, 0.05, 1), (1, 0.5, 0), (2, 0.9, 1), (9, 0, 0)]
)
def test_how_many_rows_are_held_out(rows, fraction, held, tokenizer, tmp_path):
    found = prepare(tokenizer, write_jsonl(tmp_path / "a.jsonl", conversations(rows)), eval_fraction=fraction)
    assert (len(found.train), len(found.heldout)) == (rows - held, held)


def test_eval_data_replaces_the_split_and_an_overlap_is_left_out(tokenizer, chats, tmp_path, capsys):
    other = write_jsonl(tmp_path / "other.jsonl", [*conversations(2), chat("new", "row")])
    found = prepare(tokenizer, chats, eval_data=[str(other)])
    assert (len(found.train), len(found.heldout)) == (20, 1)
    assert "since their questions are trained on: 2 rows" in capsys.readouterr().err


def test_a_folder_is_its_data_files(tokenizer, tmp_path, capsys):
    (tmp_path / "sub").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "linked").symlink_to(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")])
    for name in (
        "sub/" + os.fsdecode("问.CSV".encode("gbk")),
        "run/run.json",
        "README.md",
        "~$b.xlsx",
        ".hidden.csv",
        "logo.png",
    ):
        (tmp_path / name).write_text("question,answer\nr,b\n")
    assert records(prepare(tokenizer, tmp_path, tmp_path / "a.jsonl", eval_fraction=0).train) == [
        chat("q", "a"),
        chat("r", "b"),
    ]
    assert "as not data: README.md, linked, logo.png, run" in capsys.readouterr().err


def test_the_cache_follows_content_tokenizer_and_settings(tokenizer, tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_bytes("问题,答案\n颜色是什么,蓝色\n".encode("gbk"))
    folder = prepare(tokenizer, path).train.source.folder
    capsys.readouterr()
    path.touch()
    assert prepare(tokenizer, path).train.source.folder == folder
    said = capsys.readouterr().err
    assert "cached" in said and "read as gb18030" in said and "Tokenising" not in said

    others = [
        prepare(tiny.tokenizer("qwen3"), path),
        *(prepare(tokenizer, path, argv=[flag, 999]) for flag in ("--max_length", "--system")),
    ]
    path.write_bytes("问题,答案\n颜色是什么,红色\n".encode("gbk"))
    assert len({folder, *(other.train.source.folder for other in [*others, prepare(tokenizer, path)])}) == 5


def test_the_cache_follows_the_code_that_reads_and_tokenises_and_no_other(tokenizer, chats, tmp_path, monkeypatch):
    """Each file is found by what it defines, so the test holds wherever the modules lie."""
    source = tmp_path / "source"
    for package in ("ascend_recipes", "common"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "LIBRARY", source / cache.LIBRARY.relative_to(ROOT))
    monkeypatch.setattr(Tokenization, "source_folder", source / Tokenization.source_folder.relative_to(ROOT))

    def is_prepared_anew_after_an_edit_of(definition):
        before = prepare(tokenizer, chats).train.source.folder
        (path,) = [path for path in source.rglob("*.py") if f"\n{definition}" in path.read_text()]
        path.write_text(path.read_text() + "# edited\n")
        return prepare(tokenizer, chats).train.source.folder != before

    readers = [
        "def as_text(",
        "class JsonNumber(",
        "def find_delimiter(",
        "def xlsx_rows(",
        "class BadRow(",
        "class Columns:",
    ]
    encoders = [
        "class Cleaner:",
        "class Entry:",
        "class Template:",
        "class Tokens:",
        "class Encoder:",
        "class Prepared:",
        "class PreferenceRows(",
    ]
    assert [name for name in readers + encoders if not is_prepared_anew_after_an_edit_of(name)] == []
    assert not is_prepared_anew_after_an_edit_of("class PackedTrainer(")


def test_a_damaged_cache_is_built_again(tokenizer, chats):
    first = prepare(tokenizer, chats)
    samples, shard = list(first.train), first.train.source.folder / "samples.arrow"
    half = shard.read_bytes()[:2_000]
    shard.unlink()
    shard.write_bytes(half)
    assert list(prepare(tokenizer, chats).train) == samples


def test_several_processes_give_the_samples_of_one(tokenizer, tmp_path, monkeypatch):
    rows = [*conversations(300), {"text": "late " * 3_000}, *conversations(30, seed=1)]
    one = prepare(tokenizer, write_jsonl(tmp_path / "a.jsonl", rows))
    monkeypatch.setattr(arrow_files, "_ROWS_FOR_EACH_PROCESS", 20)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(workers, "ProcessPoolExecutor", pools := mock.Mock(wraps=workers.ProcessPoolExecutor))
    several = prepare(tokenizer, write_jsonl(tmp_path / "b.jsonl", rows))
    assert pools.call_args.args[0] == 2
    assert (list(several.train), several.fingerprint()) == (list(one.train), one.fingerprint())


def test_a_saved_folder_stands_alone_and_only_under_its_tokenizer(model_folder, tokenizer, chats, tmp_path):
    saved, flags = tmp_path / "saved", ["--max_length", 300, "--system", "s"]
    run_script(ROOT / "tools/preview.py", chats, "--model", model_folder, "--save", saved, *flags)
    direct = prepare(tokenizer, chats, argv=flags)
    chats.unlink()
    moved = model_files.load_tokenizer(str(shutil.copytree(model_folder, tmp_path / "moved")))
    found = prepare(moved, saved)
    assert (list(found.train), records(found.heldout)) == (list(direct.train), records(direct.heldout))
    assert found.settings["system"] == "s"

    with pytest.raises(UserError, match="prepared with the tokenizer of"):
        prepare(tiny.tokenizer("qwen3"), saved)
    for argv, said in ((["--system", "t"], "another --system"), (["--max_length", 99], "Pass --max_length 300")):
        with pytest.raises(UserError, match=said):
            prepare(tokenizer, saved, argv=argv)
    manifest = saved / sources.MANIFEST
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 4}))
    with pytest.raises(UserError, match="newer Ascend Recipes"):
        prepare(tokenizer, saved)


def damaged(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(content) + 1)
        new = rng.choice(
            [b"", rng.randbytes(rng.randint(1, 4)), rng.choice([b'"', b"\n", b",", b"[", b"{", b"}", b"\0", b"\\"])]
        )
        content[at : at + rng.choice([0, 1, 1, 10, 10_000])] = new
    return bytes(content)


def misshapen(rng, value):
    if rng.random() < 0.12:
        return rng.choice(
            [None, 0, 1.5, True, "", "[", "[1]", "{}", [], [[]], [None], {}, {"a": 1}, [{"role": 1}], "\ud800"]
        )
    if isinstance(value, dict):
        return {key: misshapen(rng, inner) for key, inner in value.items() if rng.random() > 0.05}
    return [misshapen(rng, inner) for inner in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", FORMS)
def test_a_file_damaged_at_random_never_gives_a_traceback(name, tokenizer, tmp_path):
    content = FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name]
    for seed in range(15):
        (tmp_path / name).write_bytes(damaged(random.Random(f"{name}{seed}"), content))
        try:
            found = prepare(tokenizer, tmp_path / name, argv=["--max_bad_fraction", 1])
        except UserError as error:
            assert name in str(error)
        else:
            assert all(sequence.supervised for sample in found.train for sequence in sample)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think", "deepseek_r1_distill", "smollm2"])
def test_every_misshapen_row_is_either_trained_or_rejected(template, tmp_path):
    rng, path = random.Random(0), tmp_path / "a.jsonl"
    rows = [{"text": "t"}] + [misshapen(rng, row) or {} for row, _ in SAME * 60]
    rows = [row for row in rows if isinstance(row, dict)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = prepare(tiny.tokenizer(template), path, argv=["--max_bad_fraction", 1], eval_fraction=0)
    lines = found.train.column("line").tolist() + [entry.line for entry in found.rejected]
    assert sorted(lines) == list(range(1, len(rows) + 1))
