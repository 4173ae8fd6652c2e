"""`--add_tokens`: giving the tokenizer new tokens, and the model a row for each in its embedding and its head.

PEFT trains just those rows, as `trainable_token_indices`, and saves them with the adapter.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import PeftModel
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ascend_recipes.base import patches
from ascend_recipes.base.console import UserError, count, say, some
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.samples.vocabulary import written_by_the_template
from ascend_recipes.fast import model_parts


@dataclass(frozen=True)
class NewToken:
    text: str
    id: int
    pieces: list[int]  # the ids that spelt it before


@dataclass(frozen=True)
class NewTokens:
    """The tokens that a run adds, in the order of their ids."""

    tokens: list[NewToken] = field(default_factory=list)

    @property
    def indices(self) -> dict[str, list[int]] | None:
        """LoraConfig's `trainable_token_indices`. PEFT gives a tied head the embedding's rows."""
        ids = [token.id for token in self.tokens]
        return {"embed_tokens": ids, "lm_head": ids} if ids else None

    def give_rows(self, model: PreTrainedModel) -> PreTrainedModel:
        """Start each token's rows at the mean of its pieces' rows, in place, and return the model.

        Qwen's matrices have a few hundred spare rows. Those of other models grow.
        """
        if not self.tokens:
            return model
        set_rows(model, max(rows_of(model), self.tokens[-1].id + 1))
        for weight in _matrices(model):
            for token in self.tokens:
                weight[token.id] = weight[token.pieces].float().mean(0)
        return model

    def say_if_unused(self, samples: Samples) -> None:
        """Warn of a token that no training row holds, since it would keep the rows that it starts with."""
        if not self.tokens:
            return
        used = samples.token_ids()
        say(f"Added {count(len(self.tokens), 'token')}: {some(token.text for token in self.tokens)}.")
        if unused := [token.text for token in self.tokens if token.id not in used]:
            say(f"Warning: no training row holds {some(unused)}, so the model won't learn it. Check the spelling.")


def add(tokenizer: PreTrainedTokenizerBase, texts: list[str] | None) -> tuple[PreTrainedTokenizerBase, NewTokens]:
    """Return a tokenizer that reads each of `texts` as one token. They are ordinary text, so answers show them."""
    if not texts:
        return tokenizer, NewTokens()
    pieces = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}
    vocabulary, of_the_template = tokenizer.get_vocab(), written_by_the_template(tokenizer)
    for text in texts:
        if len(pieces[text]) == 1 or text in vocabulary:
            raise UserError(f"--add_tokens: {text} is a token of this model already. Leave it out, or spell it anew.")
        if text in of_the_template or any(token.strip() and token in text for token in tokenizer.get_added_vocab()):
            raise UserError(
                f"--add_tokens: {text} overlaps the chat template's own text or tokens, so it would change how every "
                "prompt is read. Choose a spelling that no other text has, such as <ticket_id>."
            )
    extended = copy.deepcopy(tokenizer)
    extended.add_tokens([AddedToken(text, normalized=False, special=False) for text in texts])
    return extended, NewTokens([NewToken(text, extended.convert_tokens_to_ids(text), pieces[text]) for text in texts])


def rows_of(model: PreTrainedModel) -> int:
    return model.get_input_embeddings().num_embeddings


def set_rows(model: PreTrainedModel, rows: int) -> None:
    """Resize the embedding and the head. A new row is the mean of the others, so it is never the likeliest token."""
    earlier = rows_of(model)
    if rows == earlier:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    for weight in _matrices(model):
        weight[earlier:] = weight[:earlier].mean(0)


def save_only_the_new_rows(model: PeftModel) -> None:
    """Keep both whole matrices out of each checkpoint. PEFT would add them once the vocabulary has grown."""

    def save_pretrained(model: PeftModel, *args: Any, **kwargs: Any) -> None:
        type(model).save_pretrained(model, *args, **{"save_embedding_layers": False, **kwargs})

    patches.bind(model, "save_pretrained", save_pretrained)


def _matrices(model: PreTrainedModel) -> list[torch.Tensor]:
    return [model.get_input_embeddings().weight.data, model_parts.of(model).head.weight.data]
