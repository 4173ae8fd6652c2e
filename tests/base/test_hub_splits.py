"""Which files of a hub data set are read. The layouts are those of well-known public data sets."""

import json
import re

import pytest
import yaml

from ascend_recipes.base.console import UserError
from ascend_recipes.data.files.splits import Card, choose, read_card


def splits(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


# For each: its card's configs, and its files.
LAYOUTS = {
    "languages": (  # several configs in one folder, of which some contain others
        [{"config_name": name, "data_files": f"sft_{name}.json"} for name in ("en", "zh", "en_mix")],
        ["sft_en.json", "sft_en_mix.json", "sft_zh.json"],
    ),
    "stages": (
        [
            {
                "config_name": "default",
                "data_files": splits(**{n: f"data/{n}-*" for n in ("train_sft", "test_sft", "train_gen")}),
            }
        ],
        [f"data/{name}-00000-of-00001.json" for name in ("train_sft", "test_sft", "train_gen")],
    ),
    "sums": (
        [
            {"config_name": name, "data_files": splits(train=f"{name}/train-*", test=f"{name}/test-*")}
            for name in ("main", "socratic")
        ],
        [f"{name}/{split}-00000-of-00001.json" for name in ("main", "socratic") for split in ("train", "test")],
    ),
    "misnamed": (  # only the card tells which is which
        [
            {"config_name": "all", "data_files": splits(train=["v2/a.json", "v2/b*"], test="v2/train.json")},
            {"config_name": "small", "default": True, "data_files": splits(train="v2/a.json", validation="v2/b.json")},
        ],
        ["v2/a.json", "v2/b.json", "v2/train.json"],
    ),
    "folders": (
        [{"config_name": name, "data_dir": name} for name in ("old", "new")],
        [f"{name}/{split}.json" for name in ("old", "new") for split in ("train", "test")],
    ),
    "exam": ([{"config_name": "default", "data_files": splits(test="rows.json")}], ["rows.json"]),
    "bare-exam": (None, ["dev.jsonl", "test.jsonl"]),
    "bare": (None, ["latest.jsonl", "more.jsonl", "test.jsonl"]),
    "nested": (None, ["top.csv", "data/a.csv", "data/old/b.csv"]),
}


def card_text(configs):
    return f"---\n{yaml.safe_dump({'configs': configs})}---\n# Title\n" if configs else "# Title\n"


def chosen(name, heldout=False):
    configs, files = LAYOUTS[name.partition(":")[0]]
    return choose(f"acme/{name}", files, read_card(card_text(configs), files), heldout)


@pytest.mark.parametrize(
    ("name", "heldout", "files"),
    [
        ("languages:zh", False, ["sft_zh.json"]),
        ("languages:en", False, ["sft_en.json"]),
        ("stages:train_sft", False, ["data/train_sft-00000-of-00001.json"]),
        ("stages", True, ["data/test_sft-00000-of-00001.json"]),
        ("sums:main", False, ["main/train-00000-of-00001.json"]),
        ("sums:main/", False, ["main/train-00000-of-00001.json"]),
        ("sums:main/", True, ["main/test-00000-of-00001.json"]),
        ("sums:main/test", False, ["main/test-00000-of-00001.json"]),
        ("misnamed", False, ["v2/a.json"]),
        ("misnamed", True, ["v2/b.json"]),
        ("misnamed:all", False, ["v2/a.json", "v2/b.json"]),
        ("exam:test", False, ["rows.json"]),
        ("exam", True, ["rows.json"]),
        ("bare-exam", True, ["dev.jsonl"]),
        ("bare-exam:test", False, ["test.jsonl"]),
        ("bare", False, ["latest.jsonl", "more.jsonl"]),
        ("nested:./", False, ["top.csv"]),
        ("nested:data/", False, ["data/a.csv"]),
    ],
)
def test_a_name_stands_for_one_config_and_one_split(name, heldout, files):
    assert chosen(name, heldout) == files


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("languages", "several configs"),
        ("languages:sft_en", "several configs"),
        ("languages:fr", "no config, split or file fr"),
        ("stages", "several splits"),
        ("sums", "several configs"),
        ("exam", "only splits for testing"),
        ("exam:rows", "only splits for testing"),
        ("bare-exam", "only splits for testing"),
        ("nested", "several subsets"),
    ],
)
def test_what_is_ambiguous_or_for_testing_is_refused_and_each_name_that_is_offered_works(name, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        chosen(name)
    offers = re.findall(r"acme/([\w-]+:[^\s,]+)", str(refusal.value).rpartition(": ")[2])
    assert offers
    assert all(chosen(offer) for offer in offers)


@pytest.mark.parametrize("name", [name for name, (configs, _) in LAYOUTS.items() if configs])
def test_each_declared_split_has_the_files_that_stock_datasets_loads(name, tmp_path):
    from datasets import load_dataset_builder

    configs, files = LAYOUTS[name]
    (tmp_path / "README.md").write_text(card_text(configs))
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(json.dumps([{"text": file}]))
    for config in (config["config_name"] for config in configs):
        for split, paths in load_dataset_builder(str(tmp_path), config).config.data_files.items():
            assert [str(tmp_path / file) for file in chosen(f"{name}:{config}/{split}")] == list(paths)


@pytest.mark.parametrize("saved", [lambda text: text.replace("\n", "\r\n"), lambda text: f"\n{text}"])
def test_a_card_as_people_save_it_reads_the_same(saved):
    configs, files = LAYOUTS["sums"]
    assert read_card(saved(card_text(configs)), files) == read_card(card_text(configs), files) != Card()


def test_a_broken_card_is_not_guessed_past():
    card = read_card("---\nconfigs: [\n---\n", ["a.json"])
    with pytest.raises(UserError, match=r"can't be read.*acme/x:a\.json"):
        choose("acme/x", ["a.json"], card)
    assert choose("acme/x:a.json", ["a.json"], card) == ["a.json"]
