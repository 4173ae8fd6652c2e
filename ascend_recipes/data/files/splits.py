"""Choosing the files of a hub data set: one config and one split, as its card declares them.

The user writes `owner/name`, `owner/name:CONFIG`, `owner/name:SPLIT` or `owner/name:CONFIG/SPLIT`. Any other text after
the colon is a part of the files' paths. Where the card declares nothing, the files' names tell the splits.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ascend_recipes.base.console import UserError, first_line, some

Splits = dict[str, list[str]]  # each split's files, by the split's name

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_UNNAMED = "other"  # the split of the files whose names show no split
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")  # as `push_to_hub` names a split's files


@dataclass(frozen=True)
class Card:
    """What a data set's README declares."""

    configs: dict[str, Splits] = field(default_factory=dict)
    default: str | None = None
    fault: str = ""  # why it could not be read


def read_card(text: str, files: list[str]) -> Card:
    """Match the `configs:` block at the top of a README against the data set's files."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        declared = MetadataConfigs.from_dataset_card_data(DatasetCard(text, ignore_metadata_errors=True).data)
        configs = {str(name): _declared_splits(config, files) for name, config in declared.items()}
        default = declared.get_default_config_name()
    except Exception as error:  # YAML's errors, and those of a block with the wrong shape
        return Card(fault=first_line(error))
    return Card(configs, None if default is None else str(default))


def choose(name: str, files: list[str], card: Card, heldout: bool = False) -> list[str]:
    """Return the files that `name` stands for: rows to train on or, with `heldout`, rows to evaluate on."""
    repository, _, wanted = name.partition(":")
    config, _, split = wanted.rstrip("/").rpartition("/")
    if not config and split in card.configs:
        config, split = split, ""
    if not wanted and card.fault:
        raise UserError(
            f"The card of {repository} can't be read ({card.fault}), so its splits are not known. Name a file or a "
            f"folder of it, as in {repository}:{files[0]}"
        )
    if not wanted and card.configs and not card.default:
        raise UserError(f"{repository} has several configs. Name one: {_list_choices(f'{repository}:', card.configs)}")

    splits = card.configs.get(config or card.default or "")
    if splits is not None and split in splits:
        return splits[split]
    if splits is not None and not split:
        return _usual_split(splits, f"{repository}:{config or card.default}/", wanted, heldout)
    return _choose_by_path(repository, wanted, files, card, heldout)


def _declared_splits(config: dict, files: list[str]) -> Splits:
    from datasets.data_files import sanitize_patterns
    from fsspec.utils import glob_translate

    def matching(patterns: list[str]) -> list[str]:
        paths = [posixpath.normpath(posixpath.join(config.get("data_dir") or "", pattern)) for pattern in patterns]
        return [file for file in files if any(re.match(glob_translate(path), file) for path in paths)]

    given = config.get("data_files") or "**"
    patterns = sanitize_patterns(given)
    if isinstance(given, str) or isinstance(given[0], str):  # the card names no split
        splits = _splits_by_name(matching(patterns["train"]), {})
        return {"train": splits[_UNNAMED]} if list(splits) == [_UNNAMED] else splits
    return {split: matching(own) for split, own in patterns.items()}


def _choose_by_path(repository: str, wanted: str, files: list[str], card: Card, heldout: bool) -> list[str]:
    if wanted in files:
        return [wanted]
    matches = [file for file in files if (wanted in file if wanted != "./" else "/" not in file)]
    if not matches:
        known = [f"{config}/{split}" for config, splits in card.configs.items() for split in splits] or files
        raise UserError(
            f"{repository} has no config, split or file {wanted}. Name one: {_list_choices(f'{repository}:', known)}"
        )
    splits = _splits_by_name(matches, _split_of_each_file(card))
    names = usual_names(splits, wanted, heldout)
    if len(names) != 1:
        starts = [posixpath.commonprefix(splits[name]) or splits[name][0] for name in names or splits]
        raise _no_usual_split(names, _list_choices(f"{repository}:", starts))

    chosen = splits[names[0]]
    in_that_folder = [file for file in chosen if f"{posixpath.dirname(file)}/" == wanted]
    chosen = in_that_folder or chosen
    folders = sorted({f"{posixpath.dirname(file) or '.'}/" for file in chosen})
    if len(folders) > 1:
        raise UserError(f"{repository} has several subsets. Name one: {_list_choices(f'{repository}:', folders)}")
    owners = [config for config, own in card.configs.items() if any(set(part) & set(chosen) for part in own.values())]
    if len(owners) > 1 and not any(set(chosen) <= set(part) for own in owners for part in card.configs[own].values()):
        raise UserError(f"{wanted} is in several configs. Name one: {_list_choices(f'{repository}:', owners)}")
    return chosen


def _split_of_each_file(card: Card) -> dict[str, str]:
    """Map each file to the split that the card declares. If configs disagree, a training split wins."""
    declared = [(split, files) for splits in card.configs.values() for split, files in splits.items()]
    declared.sort(key=lambda pair: _kind(pair[0]) == "train")
    return {file: split for split, files in declared for file in files}


def _splits_by_name(files: list[str], declared: dict[str, str]) -> Splits:
    """Group files into splits by their names. A file in `declared` gets the split that the card names for it."""
    splits = defaultdict(list)
    for file in files:
        shard = _SHARD.search(file)
        if file in declared:
            splits[declared[file]].append(file)
        elif shard and _kind(shard[1]) != _UNNAMED:
            splits[shard[1]].append(file)
        else:  # the file's own name counts before its folders'
            kinds = [_kind(part) for part in reversed(file.split("/"))]
            splits[next((kind for kind in kinds if kind != _UNNAMED), _UNNAMED)].append(file)
    return dict(splits)


def _kind(name: str) -> str:
    """Return `train`, `validation` or `test` if the name holds such a word, or else `_UNNAMED`."""
    for kind, words in _WORDS.items():
        if re.search(rf"(?<![a-z])({words})(set|data)?(?![a-z])", name, re.IGNORECASE):
            return kind
    return _UNNAMED


def usual_names(splits: Collection[str], wanted: str, heldout: bool) -> list[str]:
    """Return the names of the splits that best suit training or, with `heldout`, evaluation.

    A split for testing is trained on only if the user's text names its kind.
    """
    kinds = ["validation", "test", "train", _UNNAMED] if heldout else ["train", _UNNAMED]
    for kind in [*kinds, _kind(posixpath.basename(wanted.rstrip("/"))), _kind(wanted)]:
        if kind in splits and kind != _UNNAMED:
            return [kind]
        if names := [name for name in splits if _kind(name) == kind]:
            return names
    return []


def _usual_split(splits: Splits, prefix: str, wanted: str, heldout: bool) -> list[str]:
    names = usual_names(splits, wanted, heldout)
    if splits and len(names) != 1:
        raise _no_usual_split(names, _list_choices(prefix, names or splits))
    return splits[names[0]] if splits else []


def _no_usual_split(candidates: list[str], choices: str) -> UserError:
    if candidates:
        return UserError(f"The data set has several splits that could be meant. Name one: {choices}")
    return UserError(f"The data set has only splits for testing. To train on one all the same, name it: {choices}")


def _list_choices(prefix: str, names: list[str] | dict) -> str:
    return some((f"{prefix}{name}" for name in names), 20)
