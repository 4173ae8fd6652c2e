"""What a run's pictures take: the tower's memory and work, and the disk for their features."""

import json
import shutil
from dataclasses import dataclass
from typing import Any

from ascend_recipes.base.console import count, size
from ascend_recipes.data.samples import cache
from ascend_recipes.data.samples.run_data import Data

_MOST_OF_THE_FREE_DISK = 0.5


@dataclass(frozen=True)
class TowerShape:
    """A vision tower's sizes. Its weights are whole on every card."""

    weights: int
    width: int
    inner: int  # of its MLP
    heads: int
    layers: int
    levels: int  # of features that a token has
    patches_in_a_token: int
    tile_patches: int  # that attend to each other, or 0 if all of a picture's do

    @classmethod
    def of(cls, config: Any, weights: int) -> "TowerShape":
        vision = config.vision_config
        side = getattr(vision, "spatial_merge_size", None) or config.scale_factor
        tile = (vision.image_size // vision.patch_size) ** 2 if hasattr(config, "scale_factor") else 0
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
        layers = getattr(vision, "depth", None) or vision.num_hidden_layers
        sizes = vision.hidden_size, vision.intermediate_size, vision.num_attention_heads, layers
        return cls(weights, *sizes, levels, side**2, tile)

    def bytes_while_running(self, tokens: int, width: int, has_fused_attention: bool) -> int:
        """Return the most that one picture of so many tokens takes. `width` is the bytes of a number."""
        patches = self.tile_patches or tokens * self.patches_in_a_token
        in_attention = 7 * width * self.width + 6 * 4 * self.width  # rotary positions work in fp32
        in_the_mlp = width * (4 * self.width + 3 * self.inner)
        scores = 0 if has_fused_attention else 2 * 4 * self.heads * patches
        return patches * max(in_attention + scores, in_the_mlp)

    def flops(self, tokens: float) -> float:
        """Return the work for one picture of so many tokens."""
        patches = tokens * self.patches_in_a_token
        in_a_layer = 2 * self.width * (4 * self.width + 2 * self.inner) + 4 * self.width * (
            self.tile_patches or patches
        )
        return patches * self.layers * in_a_layer


@dataclass(frozen=True)
class PictureCounts:
    """A run's pictures, counted from the sizes in their headers."""

    different: int = 0
    tokens: int = 0  # of those
    largest: int = 0  # in tokens
    in_an_epoch: int = 0  # with each as often as a training row has it

    @classmethod
    def of(cls, data: Data) -> "PictureCounts":
        tokens, uses = dict[str, int](), []
        for part in (data.train, data.heldout):
            uses.append(0)
            for record in part.records() if part.source.picture_format else ():
                for picture in part.source.pictures_of(json.loads(record)):
                    tokens[picture.name] = picture.tokens
                    uses[-1] += 1
        return cls(len(tokens), sum(tokens.values()), max(tokens.values(), default=0), uses[0])


@dataclass(frozen=True)
class KeptFeatures:
    """Whether the features of a run's pictures are kept on the disk."""

    counts: PictureCounts
    bytes: int
    why_not: str

    @classmethod
    def decide(cls, counts: PictureCounts, token_bytes: int, epochs: float, other_files: int | None) -> "KeptFeatures":
        """Keep them if a picture is seen again, and there is room. For another machine, `other_files` is None."""
        needed, why_not = counts.tokens * token_bytes, ""
        if epochs * counts.in_an_epoch <= counts.different:
            why_not = "each is trained on once"
        elif other_files is not None:
            free = shutil.disk_usage(next(one for one in (cache.root(), *cache.root().parents) if one.exists())).free
            if needed > _MOST_OF_THE_FREE_DISK * (free - other_files):
                why_not = f"{cache.root()} has too little room for their {size(needed)}; HF_DATASETS_CACHE moves it"
        return cls(counts, needed, why_not)

    def sentence(self) -> str:
        pictures = f"{count(self.counts.different, 'picture')}, of up to {self.counts.largest:,} tokens"
        if self.why_not:
            return f"{pictures}. Their features are not kept, since {self.why_not}."
        return f"{pictures}. The tower runs once for each, and their features take {size(self.bytes)} of the cache."
