"""How a model takes a picture: at which size, and as which tokens. transformers' image processor makes the pixels."""

import copy
import functools
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.pictures.store import Stored
from ascend_recipes.data.pictures.tokens import Picture

USUAL_TOKENS = 1_280  # with which Qwen3-VL sees an A4 page at 116 dots an inch
USUAL_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
_WITH_A_GRID = ("qwen3_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe")
MODEL_TYPES = (*_WITH_A_GRID, "idefics3")
ONLY_WITH_A_TOWER = ("qwen3_vl", "qwen2_5_vl", "idefics3")  # transformers has no class for their text model alone
_ATTRIBUTE = "picture_format"  # of a tokenizer


@dataclass(frozen=True)
class PictureFormat:
    """The settings of a model's image processor, with a limit on the tokens of a picture. Its fields are JSON."""

    model_type: str
    placeholder: int  # the id that the tokenizer gives every token of a picture
    settings: dict[str, Any]  # of the image processor
    tile_tokens: int = 0  # SmolVLM cuts a picture into square tiles of so many tokens. Qwen has one grid instead

    @classmethod
    def of_a_model(cls, folder: str | Path, most_tokens: int) -> "PictureFormat":
        """Return the format of the model in `folder`. Refuse a model that takes no pictures, or none that we know."""
        from transformers import AutoConfig, AutoImageProcessor  # only now, since they are slow to import

        model_type = model_files.read_json(Path(folder, "config.json")).get("model_type")
        if model_type not in MODEL_TYPES:
            raise UserError(
                f"The model in {folder} ({model_type}) can't be given pictures here. Choose a --model of Qwen3-VL, "
                f"Qwen2.5-VL, Qwen3.5 or SmolVLM with its vision tower, such as {USUAL_MODEL}."
            )
        if not any(Path(folder).glob("*processor_config.json")):
            raise UserError(f"{folder} lacks preprocessor_config.json. Download the model again, with all its files.")
        with model_files.loading(str(folder)):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        settings, vision = json.loads(processor.to_json_string()), config.vision_config
        if model_type in _WITH_A_GRID:
            most_pixels = most_tokens * (processor.patch_size * processor.merge_size) ** 2
            settings["size"] = {
                "shortest_edge": min(settings["size"]["shortest_edge"], most_pixels),  # both are areas
                "longest_edge": most_pixels,
            }
            return cls(model_type, config.image_token_id, settings)
        tile_tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        if most_tokens < tile_tokens:
            raise UserError(
                f"This model takes {tile_tokens} tokens for the smallest picture. Raise --max_image_tokens."
            )
        # A picture of several tiles gets one more, which shows the whole. The tokenizer can name six in a row.
        tiles_in_a_side = min(6, max(1, math.isqrt(most_tokens // tile_tokens - 1)))
        size = {"longest_edge": tiles_in_a_side * settings["max_image_size"]["longest_edge"]}
        return cls(
            model_type, config.image_token_id, settings | {"size": size, "do_image_splitting": True}, tile_tokens
        )

    @functools.cached_property
    def processor(self) -> Any:
        from transformers import Idefics3ImageProcessorPil, Qwen2VLImageProcessorPil

        kind = Idefics3ImageProcessorPil if self.tile_tokens else Qwen2VLImageProcessorPil
        return kind.from_dict(copy.deepcopy(self.settings))

    @property
    def areas(self) -> dict[str, int]:
        """Qwen's limits on a picture's pixels, under their earlier names."""
        return {
            "min_pixels": self.settings["size"]["shortest_edge"],
            "max_pixels": self.settings["size"]["longest_edge"],
        }

    def shown_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and the height that a picture is scaled to."""
        if self.tile_tokens:
            from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

            shaped = np.empty((0, height, width))  # of which it reads only the shape
            return get_resize_output_image_size(shaped, self.settings["size"]["longest_edge"])[::-1]
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        return smart_resize(height, width, self._token_side, **self.areas)[::-1]

    def picture(self, stored: Stored, folder: Path) -> Picture:
        """Return a record's picture, which is kept in `folder`, with its tokens counted from its size alone."""
        width, height = stored["size"]
        if self.tile_tokens:
            tiles = max(1, self.processor.get_number_of_image_patches(height, width)[0])
            return Picture(folder / stored["digest"], stored["page"], tiles * self.tile_tokens, 0)
        columns, rows = (side // self._token_side for side in self.shown_size(width, height))
        return Picture(folder / stored["digest"], stored["page"], rows * columns, columns)

    def with_pictures_written_out(self, prompt: str, messages: list[dict[str, Any]], tokenizer: Any) -> str:
        """Return a prompt with all tokens of each picture, where the chat template has written one mark."""
        parts = (part for one in messages if isinstance(one["content"], list) for part in one["content"])
        sizes = [part["size"] for part in parts if part["type"] == "image"]
        mark = tokenizer.convert_ids_to_tokens(self.placeholder)
        first, *others = prompt.split(mark)
        if len(others) != len(sizes):
            raise BadRow("the chat template does not write its pictures")
        return first + "".join(self._as_text(*size, mark=mark) + text for size, text in zip(sizes, others, strict=True))

    def _as_text(self, width: int, height: int, *, mark: str) -> str:
        if not self.tile_tokens:
            return mark * (math.prod(self.shown_size(width, height)) // self._token_side**2)
        _, rows, columns = self.processor.get_number_of_image_patches(height, width)
        border, tile = "<fake_token_around_image>", mark * self.tile_tokens
        lines = [
            "".join(f"{border}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        return "".join([*lines, "\n" if lines else "", f"{border}<global-img>{tile}{border}"])

    @property
    def _token_side(self) -> int:
        return self.settings["patch_size"] * self.settings["merge_size"]


def is_only_with_a_tower(folder: str | Path) -> bool:
    """Whether the model in `folder` is one for pictures, which no recipe for text takes."""
    return model_files.read_json(Path(folder, "config.json")).get("model_type") in ONLY_WITH_A_TOWER


def attach(tokenizer: Any, picture_format: PictureFormat | None) -> Any:
    """Give a tokenizer the format in which it writes pictures, and return it."""
    setattr(tokenizer, _ATTRIBUTE, picture_format)
    return tokenizer


def of(tokenizer: Any) -> PictureFormat | None:
    """Return the format that `attach` gave the tokenizer, or None if it is for text alone."""
    return getattr(tokenizer, _ATTRIBUTE, None)


def recorded_in(settings: dict[str, Any]) -> PictureFormat | None:
    """Return the format that the `settings` of a prepared folder or a summary hold, if they are of pictures."""
    return PictureFormat(**fields) if (fields := settings.get(_ATTRIBUTE)) else None


def as_settings(picture_format: PictureFormat | None) -> dict[str, Any]:
    """Return the entry that `recorded_in` reads, or none."""
    return {_ATTRIBUTE: asdict(picture_format)} if picture_format else {}
