"""What a tokenizer's files say: the tokens that a model stops on, and whether two tokenizers give the same ids."""

import contextlib
import copy
import hashlib
import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ascend_recipes.base.fetching.model_files import read_json
from ascend_recipes.data.pictures import formats

_PLACEHOLDER = "\ufdd0"  # a Unicode noncharacter, so no template holds it
_LEARNT_STOPS = "learnt_stop_tokens"  # the attribute that `also_stopping_on` sets


def stop_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the tokens that end generation, according to the model's files in the tokenizer's folder."""
    folder = Path(tokenizer.name_or_path)
    config, generation = (read_json(folder / name) for name in ("config.json", "generation_config.json"))
    listed = generation.get("eos_token_id") or config.get("text_config", config).get("eos_token_id") or []
    added = tokenizer.added_tokens_decoder
    stops = [added[i].content for i in (listed if isinstance(listed, list) else [listed]) if i in added]
    # Qwen3.5's chat models list only the end of text in their config, as base models do. Their tokenizer is right.
    if not stops or config.get("model_type", "").startswith("qwen3_5"):
        stops.insert(0, tokenizer.eos_token)
    return list(dict.fromkeys([*learnt_stops(tokenizer), *stops]))


def learnt_stops(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the stop tokens that `also_stopping_on` has added."""
    return getattr(tokenizer, _LEARNT_STOPS, [])


def also_stopping_on(token: str, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer with a further stop token, for a run that will teach the model that token."""
    changed = copy.copy(tokenizer)
    setattr(changed, _LEARNT_STOPS, [token])
    return changed


def stop_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer.convert_tokens_to_ids(stop_tokens(tokenizer))


def written_by_the_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return what the chat template writes around messages of each role. It may put a token together from parts."""
    written = []
    for roles in (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool")):
        with contextlib.suppress(Exception):  # it may refuse a role, with any error
            chat = [{"role": role, "content": _PLACEHOLDER} for role in roles]
            written.append(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    return _PLACEHOLDER.join(written)


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a hash that is equal for tokenizers that give the same ids.

    It depends neither on their folder nor on the library version that saved them.
    """
    probe = tokenizer.encode("Don't  split 12345,\n\n这句话 or e\u0301!", add_special_tokens=False)
    facts = [sorted(tokenizer.get_vocab().items()), probe, tokenizer.chat_template, stop_tokens(tokenizer)]
    facts += formats.as_settings(formats.of(tokenizer)).values()
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
