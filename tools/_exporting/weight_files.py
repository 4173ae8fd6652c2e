"""A model's weight files, read and written one tensor at a time."""

import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.models import weight_names

SHARD_BYTES = 2 * 2**30
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Weights:
    """The safetensors files of a model, from which a tensor is read only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.shapes = folder, dict[str, tuple[int, ...]]()
        self._files: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self.dtypes: dict[str, torch.dtype] = {}  # of those that are floating-point numbers
        files = [folder / name for name in sorted(model_files.weight_files(folder))]
        if any(file.suffix != ".safetensors" for file in files):
            raise UserError(f"The weights in {folder} are not safetensors. Load and save the model with transformers.")
        for file in files:
            with model_files.loading(str(folder)), safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    stored = opened.get_slice(name)
                    self._files[name], self.shapes[name] = (file, name), tuple(stored.get_shape())
                    if stored.get_dtype() in _DTYPES:
                        self.dtypes[name] = _DTYPES[stored.get_dtype()]
        self.sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}

    def add_the_tower_of(self, base: "Weights") -> None:
        """Name this text model's weights as `base` does, and add all that `base` has beside its own text model."""
        in_base = {name: name for name in base.shapes if name == weight_names.text_only(name) and name != HEAD}
        own = {weight_names.beside_a_tower(weight_names.text_only(name)): name for name in self.shapes}
        sources = [(new, part, old) for part, names in ((base, in_base), (self, own)) for new, old in names.items()]
        self._files = {new: part._files[old] for new, part, old in sources}
        self.shapes = {new: part.shapes[old] for new, part, old in sources}
        self.dtypes = {new: part.dtypes[old] for new, part, old in sources if old in part.dtypes}
        self.sizes = {new: part.sizes[old] for new, part, old in sources}

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the largest weight."""
        return self.dtypes[max(self.dtypes, key=self.sizes.__getitem__)]

    @property
    def rows(self) -> int:
        """The size of the vocabulary that the weights have, or 0 if their embedding has a name that we don't know."""
        embedding = self.find(EMBEDDING)
        return self.shapes[embedding][0] if embedding else 0

    def __getitem__(self, name: str) -> Tensor:
        file, stored_as = self._files[name]
        with safe_open(file, "pt") as opened:  # each time, so that its pages don't stay mapped
            return opened.get_tensor(stored_as).clone()

    def find(self, name: str) -> str | None:
        """Return the name under which the files hold the weight `name`, or None if they lack it.

        A checkpoint may hold its text model beside a vision tower, as Qwen or as SmolVLM names that, or have no prefix.
        """
        beside_a_tower = weight_names.beside_a_tower(name), name.replace("model.", "model.text_model.", 1)
        spellings = (name, *beside_a_tower, weight_names.text_only(name), name.partition(".")[2])
        return next((spelling for spelling in spellings if spelling in self._files), None)

    def experts(self, name: str) -> list[list[str]]:
        """Return, for each expert, the names of its matrices that make up the stacked weight `name`, or else [].

        transformers stacks the routed experts in one weight. Most files hold each one's matrices apart.
        """
        block, _, weight = name.rpartition(".")
        parts = EXPERT_PARTS.get(weight, ()) if block.endswith(".experts") else ()
        if not (parts and (first := self.find(f"{block}.0.{parts[0]}.weight"))):
            return []
        block = first.removesuffix(f".0.{parts[0]}.weight")
        each = ([f"{block}.{number}.{part}.weight" for part in parts] for number in itertools.count())
        return list(itertools.takewhile(lambda names: names[0] in self._files, each))

    def stacked(self, name: str) -> Tensor:
        """Return the routed experts' matrices as the one weight that transformers calls `name`."""
        return torch.stack([torch.cat([self[part] for part in parts]) for parts in self.experts(name)])


def with_mean_rows(weight: Tensor, rows: int) -> Tensor:
    """Return an embedding or a head grown to `rows` rows. Each new one is the mean of the others, as in training."""
    return torch.cat([weight, weight.mean(0).expand(rows - len(weight), -1)])


def write(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the tensors as safetensors shards, with an index if there are several. One shard is in memory at a time."""
    shards, held, total, written = list[list[str]](), dict[str, Tensor](), 0, 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.shard", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if not torch.isfinite(tensor).all():
            raise UserError(
                f"{name} is not all numbers. If --dtype fp16 is the cause, use bf16; else a file is damaged."
            )
        if held and total - written + tensor.nbytes > SHARD_BYTES:
            flush()
            written = total
        held[name], total = tensor.contiguous(), total + tensor.nbytes
    flush()
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / f"{number}.shard").replace(folder / file)
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors writes for its owner alone
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
