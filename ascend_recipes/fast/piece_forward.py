"""The forward pass over a piece: the model takes the piece's targets, and returns their log-probabilities."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_outputs import CausalLMOutput

from ascend_recipes.base import patches
from ascend_recipes.data.batches.packing import Piece
from ascend_recipes.fast import model_parts
from ascend_recipes.fast.attention import SegmentLayout
from ascend_recipes.fast.blocks import pictures
from ascend_recipes.fast.loss import mean_loss, token_logprobs
from ascend_recipes.fast.trunk import Past

# Keywords that Trainer, PEFT or a trainer's own `compute_loss` pass on, and that change nothing here.
_HARMLESS = ("use_cache", "return_dict", "num_items_in_batch", "loss_of")


class PieceInputs(TypedDict):
    """The keywords with which a model on the fast path scores a piece. `Piece` says what they mean."""

    input_ids: Tensor  # [1, tokens], or a row for each sequence
    position_ids: Tensor
    sources: Tensor
    targets: Tensor
    segments: NotRequired[tuple[list[int], list[int], Tensor]]  # if packed: query lengths, key lengths and key index
    attention_mask: NotRequired[Any]  # if not packed
    temperature: NotRequired[float]
    picture_places: NotRequired[Tensor]  # see `pictures.model_inputs`
    picture_stretches: NotRequired[list[pictures.Stretch]]
    # For a piece of a tree.
    past: NotRequired[Past]
    runs_again: NotRequired[bool]  # in a trunk's first pass
    calls: NotRequired[list[int]]  # see `TreePiece.attention_calls`


@dataclass
class PieceOutput(CausalLMOutput):
    """`loss` is the mean over the piece's targets. There are no logits."""

    logprobs: Tensor | None = None  # of each target, in fp32


def model_inputs(piece: Piece, packed: bool) -> PieceInputs:
    """Turn a piece into the tensors that the model takes."""
    inputs: Any = pictures.model_inputs([piece.input_ids], piece.position_ids) | {
        "sources": torch.tensor(piece.sources, dtype=torch.long),
        "targets": torch.tensor(piece.targets, dtype=torch.long),
    }
    if packed:
        inputs["segments"] = (piece.query_lengths, piece.key_lengths, torch.tensor(piece.key_index))
    return inputs


def padded_inputs(piece: Piece) -> PieceInputs:
    """Turn a piece whose sequences have one length into a row for each. They need no mask."""
    inputs, rows = model_inputs(piece, packed=False), len(piece.query_lengths)
    inputs["input_ids"] = inputs["input_ids"].view(rows, -1)
    inputs["position_ids"] = inputs["position_ids"].squeeze(-2).unflatten(-1, (rows, -1))
    inputs["attention_mask"] = {"full_attention": None, "linear_attention": None}
    return inputs


def accept_pieces(model: PreTrainedModel, own_backward: bool = True) -> None:
    """Let the model take `PieceInputs`. Without `targets`, as in generation, it runs as before.

    The scoring runs inside the model's own forward, so that DDP and autocast wrap it as they would the stock loss.
    """

    @functools.wraps(type(model).forward)  # `generate` reads the signature
    def forward(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if "targets" in kwargs:
            return _score_piece(model, **kwargs)
        return patches.earlier_forward(model)(*args, **kwargs)

    def head_forward(head: Any, hidden: Tensor, *args: Any, targets: Tensor | None = None, **kwargs: Any) -> Tensor:
        # All chunks are in one call of the head, for which ZeRO-3 gathers its weights once.
        if targets is None:
            return patches.earlier_forward(head)(hidden, *args, **kwargs)
        return token_logprobs(head, hidden, targets, own_backward=own_backward, **kwargs)

    head = model_parts.of(model).head
    patches.replace_forward(model, forward)
    patches.replace_forward(head, head_forward)
    if is_deepspeed_zero3_enabled():  # fewer collectives, and fused code may read a child's weight
        adapted_head = [head] if hasattr(head, "base_layer") else []
        gather_whole(model, *adapted_head)


def _score_piece(
    model: PreTrainedModel,
    input_ids: Tensor,
    position_ids: Tensor,
    sources: Tensor,
    targets: Tensor,
    segments: tuple[list[int], list[int], Tensor] | None = None,
    attention_mask: Any = None,
    temperature: float = 1.0,
    past: Past | None = None,
    runs_again: bool = False,
    calls: list[int] | None = None,
    picture_places: Tensor | None = None,
    picture_stretches: list[pictures.Stretch] | None = None,
    **others: Any,
) -> PieceOutput:
    """Run the decoder and the head over a piece. Raise for an unknown input, which would be left out of training."""
    if unknown := [name for name, value in others.items() if value is not None and name not in _HARMLESS]:
        raise TypeError(
            f"The fast path's forward pass does not take {', '.join(unknown)}. Leave that input out, or pass --plain."
        )
    parts = model_parts.of(model)
    keywords: dict[str, Any] = {"attention_mask": attention_mask}
    if segments:
        query_lengths, key_lengths, key_index = segments
        if past:
            key_lengths, key_index = past.paths(key_lengths, key_index)
        layout = SegmentLayout(query_lengths, key_lengths, key_index, read=sources, past=past, calls=calls)
        # transformers takes a 4-D mask as final, so an empty one stops it from building a square one over the piece.
        keywords = {"layout": layout, "attention_mask": key_index.new_empty(1, 1, 0, 0, dtype=torch.bool)}
    if picture_stretches:
        keywords |= {"picture_places": picture_places, "picture_stretches": picture_stretches}
    with past.repeating_dropout(input_ids.device, runs_again) if past else contextlib.nullcontext():
        decoded = parts.decoder(input_ids, position_ids=position_ids, use_cache=False, **keywords)
        hidden = decoded.last_hidden_state.flatten(0, 1)
        if not segments:  # with them, the last layer has selected the sources already
            hidden = hidden.index_select(0, sources)
        logprobs = parts.head(hidden, targets=targets, temperature=temperature)
    return PieceOutput(loss=mean_loss(logprobs), logprobs=logprobs)


def gather_whole(model: Any, *more: Any) -> None:
    """Make ZeRO-3 gather each layer's weights together, whichever are used, and likewise those of `more` modules."""
    from deepspeed.utils import set_z3_leaf_module

    for leaf in (*model_parts.of(model).layers, *more):
        set_z3_leaf_module(leaf, True)
    model.enable_input_require_grads()  # a leaf's gradients are sent when that of its input arrives
