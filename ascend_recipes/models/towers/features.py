"""Each picture's features, computed once and then read from the disk or from memory."""

import contextlib
import hashlib
import json
import os
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ascend_recipes.base import private
from ascend_recipes.base.console import UserError, first_line, say
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.pictures import store
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.pictures.tokens import Picture
from ascend_recipes.data.samples import cache
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast.blocks import pictures as pictures_in_a_pass
from ascend_recipes.models.towers.tower import Tower

_TOKENS_IN_MEMORY = 16_384  # of the last pictures that are not on the disk: a batch's, which may be read again
_DECODED_AT_ONCE = 4  # on other threads, while the tower runs


class Features:
    """Gives the features of pictures, on the host. With a `folder`, they are kept there."""

    def __init__(self, tower: Tower, picture_format: PictureFormat, folder: Path | None = None) -> None:
        self._tower, self._format, self._folder = tower, picture_format, folder
        self._recent = OrderedDict[str, Tensor]()
        self._can_write = bool(folder)
        self.computed = 0  # how often the tower has run

    def features(self, pictures: list[Picture]) -> list[Tensor]:
        found = {picture: self._kept(picture) for picture in pictures}
        for picture, pixels in self._pixels([picture for picture, kept in found.items() if kept is None]):
            found[picture] = self._compute(picture, pixels)
        return [features for features in found.values() if features is not None]

    def _pixels(self, pictures: list[Picture]) -> Iterator[tuple[Picture, Any]]:
        def pixels_of(picture: Picture) -> Any:
            return self._format.processor(images=[store.read(picture.file, picture.page)], return_tensors="pt")

        with ThreadPoolExecutor(_DECODED_AT_ONCE) as threads:
            for start in range(0, len(pictures), _DECODED_AT_ONCE):
                some = pictures[start : start + _DECODED_AT_ONCE]
                yield from zip(some, threads.map(pixels_of, some), strict=True)

    def _compute(self, picture: Picture, pixels: Any) -> Tensor:
        features = self._tower(pixels).cpu()
        self.computed += 1
        if features.shape[1] != picture.tokens:
            raise RuntimeError(f"{picture} was counted at another size than its features have: {features.shape}.")
        if not features.isfinite().all():
            raise UserError(
                f"The vision tower's result for {picture.file.resolve()} is not a number. Under fp16 that is an "
                "overflow: use --dtype bf16 or fp32."
            )
        if not self._write(picture, features):
            self._recent[picture.name] = features
            while sum(one.shape[1] for one in self._recent.values()) > _TOKENS_IN_MEMORY:
                self._recent.popitem(last=False)
        return features

    def _kept(self, picture: Picture) -> Tensor | None:
        if picture.name in self._recent:
            self._recent.move_to_end(picture.name)
            return self._recent[picture.name]
        with contextlib.suppress(OSError, SafetensorError):  # it is not there yet, or a crash has cut it short
            return load((self._folder / picture.name).read_bytes())["features"] if self._folder else None
        return None

    def _write(self, picture: Picture, features: Tensor) -> bool:
        """Keep a picture's features on the disk, and return whether that was done."""
        if not (self._folder and self._can_write):
            return False
        draft = self._folder / f"{picture.name}.{os.getpid()}.tmp"  # another rank may write the same
        try:
            with private.open_for_writing(draft, "wb") as out:
                out.write(save({"features": features.contiguous()}))
            draft.replace(self._folder / picture.name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            self._can_write = False
            say(f"No more features can be kept in {self._folder} ({first_line(error)}), so the tower runs more often.")
        return self._can_write


def give_sight(
    model: Any, tower: Tower, picture_format: PictureFormat, device: Device, plain: bool, kept_for: Path | None
) -> Features:
    """Let a model take pictures. With `kept_for`, the folder of its weights, the features are kept in the cache."""
    tower.move_to(device, plain)
    folder = _folder_for(kept_for, picture_format, device) if kept_for else None
    features = Features(tower, picture_format, folder)
    if folder:
        cache.open_for_files(folder, features)
    pictures_in_a_pass.accept_pictures(model, features)
    return features


def _folder_for(weights: Path, picture_format: PictureFormat, device: Device) -> Path | None:
    """Return the cache's entry for all that the features depend on, or None for weights that can't be told apart."""
    if not (first_shard := model_files.sample_of_weights(weights)):
        return None
    files = sorted((path.name, path.stat().st_mtime_ns) for path in weights.glob("model*.safetensors"))
    model = [first_shard, files, model_files.read_json(weights / "config.json"), asdict(picture_format)]
    code = [cache.hash_of_the_code(Path(store.__file__).parent, Path(__file__).parent)]
    how = [device.name, device.precision, *map(version, ("torch", "transformers", "pillow"))]
    return cache.root() / hashlib.sha256(json.dumps([model, code, how]).encode()).hexdigest()[:32]
