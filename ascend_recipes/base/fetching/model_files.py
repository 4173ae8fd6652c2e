"""Finding a model: a local folder, then the hubs' caches, then a hub."""

import contextlib
import glob
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ascend_recipes.base import known_errors
from ascend_recipes.base.console import UserError, first_line, say, some
from ascend_recipes.base.fetching import clients, revisions
from ascend_recipes.base.fetching.revisions import TrainedOn

_METADATA = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "LICENSE*", "NOTICE*"]
# Of those, what stock transformers fetches too. A cache that lacks one which the hub lists is half a download.
_ESSENTIAL = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
]
# In the order in which transformers prefers them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# What changes a model's output, and not the shape of any weight.
_DECISIVE = """rope_theta rope_scaling rope_parameters partial_rotary_factor rms_norm_eps hidden_act tie_word_embeddings
    use_sliding_window num_hidden_layers num_attention_heads num_experts_per_tok norm_topk_prob routed_scaling_factor"""
# In the chat template of a model that we have written, what stands before this gives a request the run's prompt.
END_OF_DEFAULTS = "{#- The defaults of Ascend Recipes end here, and the maker's template follows. #}"


@dataclass(frozen=True)
class ModelSource:
    """A model as `--model` and `--hub` name it. If it is an earlier run's base, `trained_on` says which copy."""

    name: str
    hub: str | None = None
    trained_on: TrainedOn = field(default_factory=TrainedOn)

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def folder(self, weights: bool = False) -> Path:
        """Return its folder, with the config and the tokenizer. With `weights`, those are fetched too, and checked."""
        folder = self.unchecked_folder(weights)
        if weights:
            self.require_unchanged(folder)
        return folder

    def unchecked_folder(self, weights: bool = False) -> Path:
        return Path(fetch(self.name, weights, *self._hub_and_revision()))

    def require_unchanged(self, folder: Path) -> None:
        """Refuse a folder whose weights or config are not those that the earlier run was trained on."""
        if not self._has_the_trained_weights(folder):
            raise UserError(
                f"The weights in {self.name} are not the files that the run was trained on, so its result would be "
                "wrong on them. Say where those files are with --model FOLDER, or train again on these."
            )
        then, now = self.trained_on.config, decisive_config(folder)
        if then and (changed := [name for name in _DECISIVE.split() if then.get(name) != now.get(name)]):
            values = some(f"{name} was {json.dumps(then.get(name))}" for name in changed)
            raise UserError(
                f"{folder / 'config.json'} has changed since the run was trained on it ({values}), so the result would "
                "be wrong. Change it back, or say where the earlier files are with --model FOLDER."
            )

    def _has_the_trained_weights(self, folder: Path) -> bool:
        """Whether the folder has the earlier run's weights, as far as that has recorded them."""
        earlier = self.trained_on
        if earlier.weights and sample_of_weights(folder) != earlier.weights:
            return False
        return not earlier.later_shards or sample_of_later_shards(folder) == earlier.later_shards

    def bytes_to_fetch(self, weight_bytes: int) -> int:
        """Estimate how many bytes of a hub model's weights are not in the cache yet."""
        folder = _find(self.name, False, *self._hub_and_revision())
        if self.is_local or has_weights(folder):
            return 0
        present = [folder / name for name in weight_files(folder) if (folder / name).exists()]
        return max(0, weight_bytes - sum(path.stat().st_size for path in present))

    def describe(self) -> dict[str, Any]:
        """Return what a summary records, so that `TrainedOn` finds these very files, from any working folder."""
        folder = self.folder()
        files = {"weights": sample_of_weights(folder), "later_shards": sample_of_later_shards(folder)}
        record: dict[str, Any] = {**files, "config": decisive_config(folder)}
        if self.is_local:
            return {"name": str(folder), **record}
        hub, revision = revisions.origin(self.name, folder)
        return {"name": self.name, **record, "hub": hub, "revision": revision}

    def _hub_and_revision(self) -> tuple[str | None, str | None]:
        """Return where to look for it: where the earlier run did, unless a cache has the same weights already."""
        earlier = self.trained_on
        if self.is_local or self.name != earlier.name or not earlier.hub:
            return self.hub, None
        cached = _cached(self.name, True, self.hub)
        is_the_same = cached and earlier.weights and self._has_the_trained_weights(cached)
        if cached and is_the_same and earlier.config in ({}, decisive_config(cached)):
            return self.hub, None
        return earlier.hub if self.hub in (None, "auto") else self.hub, earlier.revision


def fetch(model: str, weights: bool = True, hub: str | None = None, revision: str | None = None) -> str:
    """Return the model's folder, downloading it if needed. Without `weights`, fetch only config and tokenizer."""
    folder = _find(model, weights, hub, revision)
    with loading(str(folder)):
        if weights and (missing := _missing_weights(folder)):
            raise UserError(
                f"{folder} lacks its weights: {some(missing, 3)} is missing, or is a Git LFS pointer. Download "
                "the model again, or run `git lfs pull` there."
            )
        if weights and any(name.endswith(".bin") for name in weight_files(folder)):
            say(
                f"Warning: {model} has only .bin weights. They train, but merging and exporting need safetensors: load "
                "the model with transformers, and give the folder that its save_pretrained writes."
            )
    return str(folder)


def on_this_machine(model: str) -> Path | None:
    """Return the model's folder if it is one, or if a hub's cache has it with its weights."""
    folder = Path(model).expanduser()
    return folder if folder.is_dir() else _cached(model, True, None)


def sample_of_an_adapter(folder: str | Path) -> str:
    """Return `sample_of_weights` for the adapter in a folder."""
    return sample_of_weights(Path(folder).expanduser(), "adapter_model.safetensors")


def sample_of_weights(model: Path, pattern: str = "model*.safetensors") -> str:
    """Return a hash of bytes sampled from the first weight file, or "" before the download.

    It tells two fine-tunes of one base model apart, without reading gigabytes.
    """
    if not (files := sorted(model.glob(pattern))):
        return ""
    digest, size = hashlib.sha256(), files[0].stat().st_size
    with files[0].open("rb") as file:
        for offset in range(0, size, size // 256 + 1):
            file.seek(offset)
            digest.update(file.read(256))
    return digest.hexdigest()


def sample_of_later_shards(model: Path) -> str:
    """Return one hash of bytes sampled from each weight file but the first, or "" if there are no others."""
    samples = [sample_of_weights(model, shard.name) for shard in sorted(model.glob("model*.safetensors"))[1:]]
    return hashlib.sha256("".join(samples).encode()).hexdigest() if samples else ""


def read_json(path: Path) -> dict[str, Any]:
    """Return the contents of a JSON file, or {} if it is missing."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def decisive_config(model: Path) -> dict[str, Any]:
    """Return the settings of a model's config that could be edited without any error, and would change its answers."""
    with loading(str(model)):
        config = json.loads((model / "config.json").read_bytes())
        config |= config.get("text_config") or {}
    return {name: config[name] for name in _DECISIVE.split() if config.get(name) is not None}


def _find(model: str, weights: bool, hub: str | None, revision: str | None) -> Path:
    folder = Path(model).expanduser()
    if folder.is_file():
        raise UserError(f"--model {model} is a file. Give the folder that holds config.json and the weights.")
    if folder.is_dir():
        return folder.resolve()
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII):
        raise UserError(f"There is no model folder {model}. Give a folder, or an id such as Qwen/Qwen2.5-7B-Instruct.")
    # Before any hub, which is slow to fail when it is out of reach.
    if cached := _cached(model, weights, hub, revision):
        return cached
    with clients.one_at_a_time(model):
        if cached := _cached(model, weights, hub, revision):  # another process has just fetched it
            return cached
        with clients.downloading(model, "model", choice=hub) as newest:
            source = revisions.pinned(newest, revision)
            say(f"Fetching {model} from {source.title}.")
            folder = source.snapshot(model, _METADATA)
            if not weights:
                return folder
            if names := _weights_among(source.files(model, "model"), folder):
                return source.snapshot(model, _METADATA + [glob.escape(name) for name in sorted(names)])
    raise UserError(f"{model} has no weights in transformers' format on {source.title}. Give the original model's id.")


def _cached(model: str, weights: bool, hub: str | None, revision: str | None = None) -> Path | None:
    """Return the model's folder in a hub's cache, or None.

    A folder that has the weights too is preferred, so that the config and the weights come from one copy.
    """
    partial = None
    for source in (revisions.pinned(newest, revision) for newest in clients.allowed(hub)):
        with contextlib.suppress(Exception):  # each client has its own errors for what it lacks
            folder = source.snapshot(model, _ESSENTIAL, cached=True)
            if not (folder / "tokenizer.json").is_file():
                source.snapshot(model, ["vocab.json", "merges.txt", "tokenizer.model"], cached=True)
            if _has_tokenizer(folder) and (folder / "config.json").is_file():
                if has_weights(folder):
                    return folder
                partial = partial or folder
    return None if weights else partial


def load_tokenizer(folder: str) -> PreTrainedTokenizerBase:
    """Return the tokenizer with its maker's chat template, without any defaults that a run has put before that."""
    if not _has_tokenizer(Path(folder)):  # transformers would make an empty one from the config
        raise UserError(f"{folder} has no tokenizer.json. Give the model's own folder, with all its files.")
    with loading(folder):
        for path in Path(folder).glob("*config.json"):
            json.loads(path.read_bytes())
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # A model for pictures keeps its template here. That in Qwen2.5-VL's tokenizer can't write one.
        if not Path(folder, "chat_template.jinja").is_file():
            of_the_processor = read_json(Path(folder, "chat_template.json")).get("chat_template")
            tokenizer.chat_template = of_the_processor or tokenizer.chat_template
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: makers_template(one) for name, one in tokenizer.chat_template.items()}
    elif tokenizer.chat_template:
        tokenizer.chat_template = makers_template(tokenizer.chat_template)
    return tokenizer


def makers_template(source: str) -> str:
    """Return a chat template without the defaults that a run has put before it."""
    return source.rpartition(END_OF_DEFAULTS)[2]


def weight_files(folder: Path) -> set[str]:
    """Return the names of the files that transformers would load the weights from."""
    return _weights_among([name for name in _WEIGHTS if (folder / name).exists()], folder) or {"model.safetensors"}


def _weights_among(files: list[str], folder: Path) -> set[str]:
    """Return the files of one set of weights, since a model may have several formats. `folder` holds their index."""
    for name in _WEIGHTS:
        if name in files:
            return set(json.loads((folder / name).read_bytes())["weight_map"].values()) if ".json" in name else {name}
    return set()


def has_weights(folder: Path) -> bool:
    return not _missing_weights(folder)


def _missing_weights(folder: Path) -> list[str]:
    """Return the weight files that are absent, or too small to be more than a Git LFS pointer."""
    names = weight_files(folder)
    return sorted(name for name in names if not (folder / name).exists() or (folder / name).stat().st_size < 200)


@contextlib.contextmanager
def loading(folder: str, is_a_bug: Callable[[Exception], bool] = lambda error: False) -> Iterator[None]:
    """Turn the errors of a `from_pretrained` call in the block into a `UserError` about the model's files.

    For a damaged file, the libraries raise errors of every type. One that `is_a_bug` keeps its traceback.
    """
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        # A known error, such as a full memory, is the card's fault and not the files'.
        if is_a_bug(error) or known_errors.explain(known_errors.chain(error)):
            raise
        raise UserError(
            f"The model in {folder} can't be loaded: {first_line(error)}. Check that it is a text-generation model in "
            "the transformers format, and download it again if a file is damaged."
        ) from None


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)
