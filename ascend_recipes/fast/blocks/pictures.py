"""Pictures in a forward pass: their features take the place of their tokens' embeddings, on three axes of position.

The tower is no part of the model that is trained, so ZeRO never gathers it, and a rank with only text needs no dummy.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ascend_recipes.base import patches, upstream
from ascend_recipes.data.pictures.tokens import Picture, PictureToken
from ascend_recipes.fast import model_parts


class FeatureSource(Protocol):
    def features(self, pictures: list[Picture]) -> list[Tensor]:
        """Return each picture's [levels, tokens, width]: its embeddings, and then what the first layers add."""


@dataclass
class Stretch:
    """Tokens of one picture that follow each other. A piece may hold only some of them."""

    picture: Picture
    start: int
    end: int


def model_inputs(rows: list[list[int]], positions: Any) -> dict[str, Any]:
    """Return `input_ids` and `position_ids`, and what else a model needs for the pictures among the ids."""
    ids, positions = np.array(rows), np.array(positions).reshape(len(rows), -1)
    places = np.flatnonzero(ids < 0)
    if not len(places):
        return {"input_ids": torch.from_numpy(ids), "position_ids": torch.from_numpy(positions)}
    tokens = [token for row in rows for token in row if isinstance(token, PictureToken)]
    if len(tokens) != len(places):
        raise ValueError("A picture's tokens have become plain numbers, as they do in an array. Keep them in a list.")
    if tokens[0].picture.columns:
        offsets = np.zeros((3, ids.size), positions.dtype)
        offsets[:, places] = np.array([token.offsets for token in tokens]).T
        positions = positions + offsets.reshape(3, *ids.shape)
    return {
        "input_ids": torch.from_numpy(ids.clip(min=0)),
        "position_ids": torch.from_numpy(positions),
        "picture_places": torch.from_numpy(places),
        "picture_stretches": _stretches(tokens),
    }


def without_default_positions(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the inputs of whole sequences without `position_ids`, which not every model takes. Pictures need them."""
    if "picture_places" in inputs:
        return inputs
    return {name: value for name, value in inputs.items() if name != "position_ids"}


def _stretches(tokens: list[PictureToken]) -> list[Stretch]:
    found: list[Stretch] = []
    for token in tokens:
        if found and found[-1].end == token.index and found[-1].picture == token.picture:
            found[-1].end += 1
        else:
            found.append(Stretch(token.picture, token.index, token.index + 1))
    return found


def accept_pictures(model: Any, source: FeatureSource) -> None:
    """Let the model take what `model_inputs` makes. Call it after the fast path is switched on or off."""
    decoder = model_parts.of(model).decoder
    decoder.picture_source = source
    patches.replace_forward(decoder, _forward)
    if getattr(model.config.vision_config, "deepstack_visual_indexes", None):
        upstream.require(decoder, "_deepstack_process")
        patches.bind(decoder, "_deepstack_process", _add_at_places)


def _forward(
    decoder: Any,
    input_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    picture_places: Tensor | None = None,
    picture_stretches: list[Stretch] | None = None,
    **kwargs: Any,
) -> Any:
    # With or without pictures, the same modules run in the same order, as ZeRO-3 needs of all ranks.
    embedded = decoder.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
    if picture_stretches:
        pictures = list(dict.fromkeys(one.picture for one in picture_stretches))
        by_picture = dict(zip(pictures, decoder.picture_source.features(pictures), strict=True))
        parts = [by_picture[one.picture][:, one.start : one.end] for one in picture_stretches]
        first, *deeper = torch.cat(parts, 1).to(embedded.device, embedded.dtype)
        embedded = embedded.flatten(0, 1).index_put((picture_places,), first).view_as(embedded)
        if deeper:
            kwargs |= {"visual_pos_masks": picture_places, "deepstack_visual_embeds": deeper}
    return patches.earlier_forward(decoder)(inputs_embeds=embedded, **kwargs)


def _add_at_places(decoder: Any, hidden: Tensor, places: Tensor, features: Tensor) -> Tensor:
    """Add a deeper level of features. Stock code selects by a mask, which makes the host wait for the card."""
    places, features = places.to(hidden.device), features.to(hidden.device, hidden.dtype)
    return hidden.flatten(0, 1).index_add(0, places, features).view_as(hidden)
