"""One held-out prompt, answered before and after training."""

import json
import textwrap

from peft import PeftModel
from transformers import PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from ascend_recipes.answers.generation.decoding import Decoder
from ascend_recipes.base.console import count, say
from ascend_recipes.data.pictures.in_messages import pictures_in
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.data.schemas.records import trained_turns
from ascend_recipes.models import adapters


def show(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, heldout: Samples, start: str | None, most_tokens: int
) -> None:
    """Print the first held-out prompt, and its answers by the model with the adapter `start`, or none, and as it is."""
    rows = heldout.rows()
    record = json.loads(next(rows.records(), "{}"))
    if "messages" not in record or is_deepspeed_zero3_enabled():  # where one rank alone can't run the model
        return
    sequence = rows[0][0]
    prompt = list(sequence.input_ids[: sequence.target_offsets()[0]])
    history = record["messages"][: trained_turns(record["messages"])[0]]
    question = [message["content"] for message in history if message["role"] == "user"][-1]
    if pictures := pictures_in(history):
        question = f"({count(len(pictures), 'picture')}) {question}"
    _print("A held-out prompt, answered freely", question if len(question) <= 400 else f"{question[:400]} ...")
    with adapters.swapped_in(model, start) if start else model.disable_adapter():
        _print("Before", _answer(model, tokenizer, prompt, most_tokens))
    _print("After", _answer(model, tokenizer, prompt, most_tokens))


def _answer(model: PeftModel, tokenizer: PreTrainedTokenizerBase, prompt: list[int], most_tokens: int) -> str:
    (written,) = Decoder(model, stop_ids(tokenizer)).complete([prompt], most_tokens)
    return tokenizer.decode(written.ids) if written.stopped else f"{tokenizer.decode(written.ids)} ..."


def _print(title: str, text: str) -> None:
    say(f"\n{title}:\n{textwrap.indent(text.strip(), '  ')}")
